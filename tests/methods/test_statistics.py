"""MixStyle, pAdaIN, EFDMix and DSU. The expected values were worked out by hand."""

from collections import OrderedDict
from dataclasses import replace
from unittest.mock import patch

import pytest
import torch
from torch import nn

from featmix import DSU, Augmented, EFDMix, FeatmixError, MixStyle, PermutedAdaIN, create_backbone
from featmix.methods.dsu import normal_noise
from featmix.training.fast_paths import free_blocks
from tests.augment.nets import CLASSES, batch, run_forced
from tests.augment.test_layers import network
from tests.training.test_launch_counts import after_one_step, never_waiting
from tests.training.trainers import trained, trainer

KINDS = (MixStyle, EFDMix, DSU, PermutedAdaIN)
# Means 1 and 4; deviations 2 and 4; normalised, (−½, −½, −½, 1½) and (½, ½, −1½, ½).
MAPS = [[0, 0, 0, 4], [6, 6, -2, 6]]


def alone(kind, **draws):
    """The method as a function of two 2 × 2 maps, which are each other's partners."""
    stem = nn.Conv2d(1, 1, 1, bias=False).double()
    nn.init.ones_(stem.weight)
    net = Augmented(nn.Sequential(OrderedDict(stem=stem)), [kind(sites=["stem"])], num_classes=2)
    plan = net.draw((), (2, 1, 2, 2), coin=True, perm=torch.tensor([1, 0]))
    plan.draws[kind.method_name()].update({key: torch.tensor([v]) for key, v in draws.items()})

    def changed(maps):
        result = net.run(maps.view(2, 1, 2, 2), torch.arange(2), plan)
        assert result.targets.tolist() == [[1, 0], [0, 1]]
        assert result.mixed.tolist() == [kind is not DSU] * 2
        return result.logits.flatten(1)

    return changed


def leaf(rows):
    return torch.tensor(rows, dtype=torch.float64, requires_grad=True)


def assert_values(found, expected):
    torch.testing.assert_close(found, leaf(expected), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("kind", "maps", "values", "gradient"),
    [
        # New means 1¾ and 2½, and deviations 2½ and 3. Only the scale 2½ / 2 has a gradient.
        (MixStyle, MAPS, [[0.5, 0.5, 0.5, 5.5], [4, 4, -2, 4]], [[1.25, 0, 0, 0], [0, 0, 0, 0]]),
        (
            PermutedAdaIN,
            MAPS,
            [[2, 2, 2, 10], [2, 2, -2, 2]],
            [[4 / 3, -2 / 3, -2 / 3, 0], [0] * 4],
        ),
        (
            EFDMix,
            [[3, 1, 4, 2], [10, 40, 20, 30]],
            [[9.75, 3.25, 13, 6.5], [5.5, 22, 11, 16.5]],
            [[1, 0, 0, 0], [0, 0, 0, 0.25]],
        ),
        # Equal values are ranked by their position.
        (EFDMix, MAPS, [[-0.5, 1.5, 1.5, 4.5], [3, 3, -1, 5]], [[1, 0, 0, 0], [0, 0, 0.25, 0]]),
    ],
)
def test_the_values_and_the_first_ones_gradient(kind, maps, values, gradient):
    x = leaf(maps)
    out = alone(kind, lam=[0.75, 0.5])(x)
    assert_values(out, values)
    assert_values(torch.autograd.grad(out[0, 0], x)[0], gradient)


def test_dsus_values_and_that_it_detaches_nothing():
    # The means spread by 3 / √2 and the deviations by √2. They become 4 and 2, and 3 and 2.
    noise = 2**0.5 * torch.tensor([[1, -2 / 3], [1 / 2, -1]]).view(2, 2, 1, 1, 1)
    with patch("featmix.methods.dsu.normal_noise", return_value=noise):
        assert_values(alone(DSU)(leaf(MAPS)), [[2.5, 2.5, 2.5, 8.5], [3, 3, -1, 3]])
    assert torch.autograd.gradcheck(alone(DSU), leaf(MAPS))


@pytest.mark.parametrize("seed", [0, 2**32 - 2])
def test_dsus_noise_is_standard_normal_and_uncorrelated(seed):
    noise = normal_noise(torch.tensor(seed), torch.Size([2, 128, 256]))
    even = (torch.arange(noise.numel()) + 0.5) / noise.numel()
    # Kolmogorov and Smirnov's bound at 1 %, and four standard errors of a correlation.
    assert (torch.special.ndtr(noise).flatten().sort().values - even).abs().max() < 0.0064
    for axis in range(3):
        assert (noise * noise.roll(1, axis)).mean().abs() < 0.022


@pytest.mark.parametrize("kind", KINDS)
def test_each_site_has_its_own_coin_and_its_own_draws(kind):
    method = kind(p=0.3, sites=["stage1", "stage2"])
    net = Augmented(network("cifar resnet"), [method], num_classes=CLASSES)
    draws = [net.draw((step,), (8, 3, 8, 8)).draws[kind.method_name()] for step in range(600)]
    drawn = {key: torch.stack([each[key] for each in draws]) for key in draws[0]}
    acting = drawn.pop("acts") & drawn.pop("on")[:, None]
    assert acting.float().mean(0).tolist() == pytest.approx([0.3, 0.3], abs=0.06)
    assert acting.all(1).float().mean() == pytest.approx(0.09, abs=0.04)
    for values in drawn.values():
        assert (values[:, 0] == values[:, 1]).float().mean() < 0.15
    if "perms" in drawn:
        assert (drawn["perms"].sort().values == torch.arange(8)).all()
    if "lam" in drawn:  # Beta(0.1, 0.1) has the variance 1 / 4.8
        assert drawn["lam"].var(2).mean() == pytest.approx(1 / 4.8, abs=0.01)


def test_only_a_sample_with_another_partner_at_an_acting_site_counts_as_mixed():
    net = Augmented(network("cifar resnet"), [MixStyle(alpha=2)], num_classes=CLASSES)
    images, labels = batch(3)
    plan = net.draw((), images.shape, coin=True)
    plan.draws["mixstyle"].update(
        acts=torch.tensor([False, True]), perms=torch.tensor([[1, 2, 0], [0, 2, 1]])
    )
    result = net.run(images, labels, plan)
    assert result.mixed.tolist() == [False, True, True]
    assert torch.isclose(result.logits, net.model(images)).all(1).tolist() == [True, False, False]


@pytest.mark.parametrize(
    ("build", "stem", "stages", "convolutions"),
    [
        (lambda: network("timm resnet"), ["conv1", "maxpool"], 4, 9),
        (lambda: network("tv resnet"), ["conv1", "maxpool"], 4, 13),
        (lambda: create_backbone("resnet18_cifar", CLASSES), ["conv1", "maxpool"], 4, 17),
        (lambda: network("cifar resnet"), ["conv1", "act1"], 3, 7),
        (lambda: network("pyramidnet"), ["conv1", "bn1"], 3, 10),
        (lambda: create_backbone("wide_resnet", CLASSES, depth=10, width=1), ["conv1"], 3, 7),
        (lambda: create_backbone("cifar_densenet", CLASSES, depth=10, growth=4), ["conv1"], 3, 9),
    ],
)
def test_the_default_sites(build, stem, stages, convolutions):
    model, ends = build(), [f"layer{n + 1}" for n in range(stages)]
    net = Augmented(model, [kind() for kind in KINDS], num_classes=CLASSES)
    paths = {name: [layer.path for layer in each] for name, each in net.method_layers.items()}
    assert len(paths.pop("padain")) == convolutions
    assert paths == {"mixstyle": ends[:2], "efdmix": ends[:-1], "dsu": [*stem, *ends]}
    side = 33 if isinstance(getattr(model, "maxpool", None), nn.MaxPool2d) else 9
    assert run_forced(net, *batch(2, side, side)).logits.isfinite().all()


@pytest.mark.parametrize("kind", KINDS)
def test_other_networks_need_sites_that_are_maps(kind):
    def run(name, **options):
        net = Augmented(network(name), [kind(**options)], num_classes=CLASSES)
        return run_forced(net, *batch(2, 32, 32)).logits

    for name in ("timm vit", "timm convnext", "timm efficientnet"):
        with pytest.raises(FeatmixError, match=r"only in ResNets.* in aug\.\w+\.sites"):
            run(name)
    for name, site in (("timm vit", "stage1"), ("timm resnet", "stage4")):
        with pytest.raises(FeatmixError, match=f"sites={site} .* not a map of several positions"):
            run(name, sites=[site])
    assert run("timm swin", sites=["stage1"]).isfinite().all()


def test_padain_passes_over_the_convolutions_that_give_one_position():
    net = Augmented(network("timm resnet"), [PermutedAdaIN(p=1)], num_classes=CLASSES)
    assert run_forced(net, *batch(2, 32, 32)).logits.isfinite().all()


@pytest.mark.parametrize("kind", KINDS)
def test_a_graph_of_one_image_has_the_plain_gradients(kind):
    net, (images, labels) = (
        Augmented(network("pyramidnet"), [kind()], num_classes=CLASSES),
        batch(1),
    )
    plan = net.draw((), images.shape)
    found = net.run(images, labels, replace(plan, skips=False)).logits
    gradients = (torch.autograd.grad(y.sum(), net.model.conv1.weight) for y in (found, net(images)))
    torch.testing.assert_close(*gradients, atol=0, rtol=0)


def test_folding_and_recomputing_leave_alone_a_block_with_a_site_inside():
    model = create_backbone("pyramidnet", 4, depth=11, alpha=6)
    methods = [MixStyle(), PermutedAdaIN(p=1, sites=["layer2.0.conv1"]), DSU()]
    fast = trainer(model, methods, recompute=True)
    assert free_blocks(fast.net) == [fast.net.model.layer1[0], fast.net.model.layer3[0]]
    with patch("featmix.training.fast_paths.is_folded", return_value=False):
        plain = trained(trainer(model, methods))
    torch.testing.assert_close(trained(fast), plain, atol=2e-4, rtol=2e-3)


@pytest.mark.slow
@pytest.mark.gpu
@pytest.mark.parametrize("switch", ["runtime.cuda_graph=true", "runtime.cuda_graph=false"])
def test_a_training_step_with_these_and_the_pixel_rivals_never_waits(switch):
    names = ["resizemix", "fmix", *(kind.method_name() for kind in KINDS)]
    recipe = (f"aug=[{','.join(names)}]", *(f"aug.{name}.p=1" for name in names), switch)
    with after_one_step(*recipe, "backbone.depth=8") as (ours, batches):
        before = ours.net.model.conv1.weight.clone()
        with never_waiting():
            ours.step([next(batches)], [1.0], 1, 0.0)
    after = ours.net.model.conv1.weight
    assert after.isfinite().all() and not torch.equal(before, after)
