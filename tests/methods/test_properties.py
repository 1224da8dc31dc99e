"""What holds for every method and for stacks. A method joins by registering."""

import copy
from dataclasses import replace
from itertools import combinations, product

import pytest
import torch
import torch.nn.functional as F

from featmix import Augmented, FeatmixError
from featmix.augment.batch import Batch
from featmix.testing import check_method
from tests.augment.nets import (
    CLASSES,
    ON_RESNETS,
    WIDTH,
    batch,
    defaults,
    masks_for,
    residual_net,
    run_forced,
)

# tests/methods/test_rivals.py stacks the others, which need a transformer or the host.
METHODS = {name: method for name, method in ON_RESNETS.items() if method.capturable}
RIVALS = [(name, other) for name in METHODS for other in METHODS[name].excludes]


def without_rivals(names):
    """The largest stacks that can be made of these methods."""
    clashes = [pair for pair in RIVALS if set(pair) <= set(names)]
    return [tuple(name for name in names if name not in left) for left in product(*clashes)]


def lines_of_a_grid():
    """On a grid whose side is a prime, any two methods lie on one line. So all pairs meet in short
    stacks, whose number grows like that of the methods and not like its square."""
    side = next(prime for prime in (5, 7, 11) if prime**2 >= len(METHODS))
    points = {name: divmod(n, side) for n, name in enumerate(METHODS)}
    for a, b in [(1, 0), *((slope, 1) for slope in range(side))]:
        for c in range(side):
            yield [name for name, (x, y) in points.items() if (a * x + b * y) % side == c]


# Beside SnapMix targets need not sum to 1, so the others of its lines also meet without it.
SHORT = {
    names
    for line in lines_of_a_grid()
    for part in (line, [name for name in line if name != "snapmix"])
    for names in without_rivals(part)
    if len(names) > 1
}
LARGEST = without_rivals(METHODS)
STACKS = [*((name,) for name in METHODS), *LARGEST]
every_stack = pytest.mark.parametrize("names", STACKS, ids="+".join)


def stack(names, **options):
    return Augmented(residual_net(), defaults(names), num_classes=CLASSES, **options)


def plain_targets(names, labels):
    one_hot = F.one_hot(labels, CLASSES).float()
    return one_hot[..., None].expand(-1, -1, 3) if "attribute_mix" in names else one_hot


@pytest.mark.parametrize("name", ON_RESNETS)
def test_what_is_asked_of_an_outside_method_holds(name):
    assert check_method(ON_RESNETS[name]) is None


def test_every_pair_meets_in_a_short_stack_and_in_a_largest_one():
    pairs = {pair for pair in combinations(METHODS, 2) if set(pair) not in map(set, RIVALS)}
    for stacks in (SHORT, LARGEST):
        assert {pair for names in stacks for pair in combinations(names, 2)} == pairs


@pytest.mark.parametrize("names", [*STACKS, *sorted(SHORT)], ids="+".join)
def test_targets_keep_their_sums_and_shapes_at_any_batch_size(names):
    net = stack(names)
    for step, shape in enumerate([(1, 8, 8), (2, 5, 9), (3, 8, 64), (7, 3, 3), (16, 8, 8)]):
        images, labels = batch(*shape, seed=step)
        inputs = images, labels, masks_for(images)
        before = copy.deepcopy(inputs)
        result = net.run(images, labels, net.draw((step,), images.shape, coin=True), inputs[2])
        assert result.logits.shape == (len(images), CLASSES) and result.logits.isfinite().all()
        assert result.targets.shape == plain_targets(names, labels).shape
        assert result.images.shape == images.shape
        assert result.mixed.shape == labels.shape and result.mixed.dtype == torch.bool
        torch.testing.assert_close(inputs, before, atol=0, rtol=0)
        sums = result.targets.sum(1).reshape(len(images), -1)
        assert (result.targets >= 0).all()
        if "snapmix" in names:  # two weights, each from 0 to 1
            assert (sums <= 2).all()
        else:  # erasure lowers an attribute's sum, but never the last one's
            assert (sums <= 1 + 1e-6).all()
            torch.testing.assert_close(sums[:, -1], torch.ones(len(images)))


@every_stack
def test_every_weight_gets_a_finite_gradient_under_autocast(names):
    net = stack(names)
    with torch.autocast("cpu"):
        run_forced(net, *batch()).logits.square().sum().backward()
    assert all(weight.grad.isfinite().all() for weight in net.parameters())


@every_stack
def test_types_and_memory_format_are_kept(names):
    images, labels = batch()
    for dtype in (torch.float32, torch.float64, torch.bfloat16):
        for memory_format in (torch.contiguous_format, torch.channels_last):
            x = images.to(dtype, memory_format=memory_format)
            result = run_forced(stack(names).to(dtype), x, labels)
            assert result.images.dtype == result.logits.dtype == dtype
            assert result.images.stride() == x.stride()
            assert result.targets.dtype == torch.promote_types(dtype, torch.float32)


@every_stack
def test_evaluation_is_plain_but_for_the_methods_that_are_part_of_the_network(names):
    net = stack(names)
    images, labels = batch()
    run_forced(net, images, labels)
    state = copy.deepcopy(net.eval().state_dict())
    logits, targets = net(images, labels)
    plain = residual_net().eval()
    plain.load_state_dict(net.model.state_dict())
    is_plain = not any(METHODS[name].acts_in_eval for name in names)
    assert torch.equal(logits, plain(images)) == is_plain
    assert torch.equal(net(images), logits)
    torch.testing.assert_close(net(images[2:3]), logits[2:3])
    assert torch.equal(targets, plain_targets(names, labels))
    torch.testing.assert_close(net.state_dict(), state, atol=0, rtol=0)


@every_stack
def test_attribute_rows_keep_their_sums_and_mix_like_classes(names):
    images, labels = batch()
    sums = torch.tensor([1, 0.5, 0], dtype=torch.float64)
    one_hot = F.one_hot(labels, CLASSES).double()
    attributes = run_forced(stack(names), images, one_hot[..., None] * sums).targets
    classes = run_forced(stack(names), images, one_hot).targets.reshape(6, CLASSES, -1)
    torch.testing.assert_close(attributes, classes * sums, atol=1e-14, rtol=0)


@every_stack
def test_draws_depend_on_neither_the_other_methods_nor_the_global_generator(names):
    net = stack(reversed(names), seed=3)
    images, labels = batch()
    state = torch.get_rng_state()
    plan = net.draw((5, 1), images.shape, 0.5)
    assert torch.equal(state, torch.get_rng_state())
    net(images, labels, masks=masks_for(images), progress=0.5)
    assert torch.equal(state, torch.get_rng_state()) == ("dropblock" not in names)
    assert tuple(plan.draws) == names
    for name in names:
        alone = stack([name], seed=3).draw((5, 1), images.shape, 0.5)
        assert torch.equal(alone.perm, plan.perm)
        torch.testing.assert_close(alone.draws[name], plan.draws[name], atol=0, rtol=0)


@every_stack
def test_nothing_is_read_back_from_the_device(names):
    # A meta tensor has no values, so any read-back raises.
    images, labels = (tensor.to("meta") for tensor in batch())
    net = stack(names)
    net.check(batch()[0])
    assert run_forced(net.to("meta"), images, labels).mixed.is_meta


@pytest.mark.parametrize("name", METHODS)
def test_apply_is_exact_when_the_method_is_off(name):
    net = stack([name])
    method = net.methods[name]
    images, _ = batch()
    targets = method.widen_targets(torch.rand(6, CLASSES))
    before = Batch(images, targets, torch.zeros(6, dtype=torch.bool), {"masks": masks_for(images)})
    plan = net.draw((0,), images.shape, coin=False, perm=torch.arange(6).roll(1))
    context = net.contexts(plan.draws, plan.perm, images.device)[name]
    after = replace(method.apply(before, context), regions=(), partners=None)
    torch.testing.assert_close(vars(after), vars(before), atol=0, rtol=0)
    features = torch.randn(6, WIDTH, 8, 8)
    for layer in method.layers(net.model):
        assert torch.equal(method.at_layer(features, layer, context), features)


def test_masks_of_another_size_are_refused():
    with pytest.raises(FeatmixError, match=r"masks \(6, 4, 4\)"):
        stack(["attribute_mix"])(*batch(), masks=torch.zeros(6, 4, 4), progress=0.0)


@pytest.mark.parametrize("name", [name for name in ON_RESNETS if hasattr(ON_RESNETS[name], "p")])
def test_p_is_the_probability_of_applying(name):
    (method,) = defaults([name])
    one_site = {"sites": ["stem"]} if hasattr(method, "sites") else {}  # each may have its own coin
    net = Augmented(residual_net(), [replace(method, p=0.25, **one_site)], num_classes=CLASSES)
    applied = [net.draw((step,), (4, 3, 8, 8)).draws[name]["on"] for step in range(600)]
    assert torch.stack(applied).float().mean() == pytest.approx(0.25, abs=0.06)


@pytest.mark.parametrize(
    ("name", "strength"),
    [(name, key) for name in ON_RESNETS for key in ("p", "rate") if hasattr(ON_RESNETS[name], key)],
)
def test_a_strength_of_zero_trains_the_baseline(name, strength):
    (method,) = defaults([name])
    ends = []
    for methods in ([], [replace(method, **{strength: 0})]):
        net = Augmented(residual_net(), methods, num_classes=CLASSES)
        optimiser = torch.optim.SGD(net.parameters(), lr=0.1)
        for step in range(3):
            F.cross_entropy(*net(*batch(seed=step))).backward()
            optimiser.step()
        ends.append((net.model.state_dict(), net.eval()(batch()[0])))
    torch.testing.assert_close(*ends, atol=0, rtol=0)


@pytest.mark.parametrize("name", [m.method_name() for m in defaults(ON_RESNETS) if m.needs_partner])
def test_a_single_image_is_left_unmixed(name):
    images, labels = batch(1)
    result = run_forced(stack([name]), images, labels)
    assert torch.equal(result.logits, residual_net()(images)) and not result.mixed.any()
    assert torch.equal(result.targets, plain_targets([name], labels))


@pytest.mark.gpu
@every_stack
def test_cuda_agrees_with_the_cpu_and_never_waits(names):
    net = stack(names).double()
    images, labels = batch()
    on_gpu = copy.deepcopy(net).cuda(), images.double().cuda(), labels.cuda()
    run_forced(*on_gpu)
    run_forced(net, images.double(), labels)  # SnapMix reads the running statistics
    torch.cuda.set_sync_debug_mode("error")
    try:
        result = run_forced(*on_gpu)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    on_cpu = run_forced(net, images.double(), labels)
    if "dropblock" in names:  # each device has its own generator, so the squares differ
        result, on_cpu = result.mixed, on_cpu.mixed
    torch.testing.assert_close(result, on_cpu, check_device=False)
