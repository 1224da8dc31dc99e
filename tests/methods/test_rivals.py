"""SaliencyMix, PuzzleMix, TransMix, AutoMix and SAMix, each against a computation of its own."""

import copy
from itertools import permutations, product

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scipy import ndimage
from timm.models import VisionTransformer

from featmix import (
    Augmented,
    AutoMix,
    CutMix,
    FeatmixError,
    LabelSmoothing,
    Mixup,
    MoEx,
    PuzzleMix,
    SaliencyMix,
    SAMix,
    TransMix,
)
from featmix.config.compose import config_from
from featmix.methods.puzzlemix import minimum_cut
from featmix.methods.saliencymix import saliency_maps
from featmix.testing import check_method
from featmix.training.prepare import prepare_run
from tests.augment.nets import CLASSES, batch, residual_net, run_forced

PLAIN = {"mean": (0, 0, 0), "std": (1, 1, 1)}


def augmented(*methods, model=None, **options):
    return Augmented(model or residual_net(), methods, num_classes=CLASSES, **options)


def vit(**options):
    torch.manual_seed(0)
    shape = {"img_size": 16, "patch_size": 4, "embed_dim": 16, "depth": 2, "num_heads": 2}
    model = VisionTransformer(num_classes=CLASSES, **shape | options)
    for block in model.blocks:  # A new network attends almost evenly.
        torch.nn.init.normal_(block.attn.qkv.weight, std=0.5)
    return model


def plan_of(net, images, step=0):
    return net.draw((step,), images.shape, coin=True, perm=torch.arange(len(images)).roll(-1))


def test_the_saliency_map_equals_one_from_loops():
    image = np.random.default_rng(0).random((3, 30, 41))
    grey = np.tensordot([0.299, 0.587, 0.114], image, 1)
    for _ in range(2):
        grey = ndimage.convolve(grey, np.outer([1, 2, 1], [1, 2, 1]) / 16, mode="mirror")
    parts = np.zeros((2, *grey.shape))
    for radius, (y, x) in product((12, 24, 28, 48, 56, 112), np.ndindex(grey.shape)):
        square = grey[max(y - radius, 0) : y + radius + 1, max(x - radius, 0) : x + radius + 1]
        difference = grey[y, x] - (square.sum() - grey[y, x]) / (square.size - 1)
        parts[int(difference < 0), y, x] += abs(difference)
    expected = parts[0] / parts[0].max() + parts[1] / parts[1].max()
    np.testing.assert_allclose(saliency_maps(torch.tensor(image)[None])[0], expected, atol=1e-10)


@pytest.mark.parametrize("step", range(4))
def test_saliencymix_pastes_the_box_around_each_partners_spot(step):
    spots, images = [(3, 4), (15, 9), (12, 27)], torch.zeros(3, 3, 24, 32)
    for n, (y, x) in enumerate(spots):
        images[n] = 0.3 + n / 10
        # The brightest and the darkest spot tie, and the first one wins.
        images[n, :, y, x], images[n, :, 20, 20] = 1, 0
    net = augmented(SaliencyMix(), **PLAIN)
    plan = plan_of(net, images, step)
    out, (_, dy, _, dx) = net.run(images, torch.arange(3), plan), plan.draws["saliencymix"]["reach"]
    for n, partner in enumerate(plan.perm):
        (y, x), expected = spots[partner], images[n].clone()
        box = np.s_[:, max(y - dy, 0) : y + dy, max(x - dx, 0) : x + dx]
        expected[box] = images[partner][box]
        assert out.images[n].equal(expected)
        assert out.targets[n, partner] == pytest.approx(expected[box].numel() / expected.numel())


@pytest.mark.parametrize(
    "methods",
    [
        (SaliencyMix(), CutMix()),
        (SaliencyMix(), Mixup(), CutMix()),
        (PuzzleMix(transport="none"), SaliencyMix(center="random"), Mixup(), CutMix()),
    ],
)
def test_in_a_stack_each_label_weighs_its_pixels(methods):
    images = torch.eye(3)[:, :, None, None] * torch.ones(16, 16)
    for step in range(6):
        out = run_forced(augmented(*methods), images, torch.arange(3), step)
        torch.testing.assert_close(out.targets[:, :3], out.images.mean((2, 3)))


def total_costs(levels, down, right):
    """Of every labelling of one sample's grid."""
    grid = len(levels)
    states = np.array(list(product(range(3), repeat=grid**2))).reshape(-1, grid, grid)
    costs = levels[(*np.indices((grid, grid)), states)].sum((1, 2))
    for axis, weights in ((1, down), (2, right)):
        costs += (weights * np.diff(states / 2, axis=axis) ** 2).sum((1, 2))
    return states, costs


@pytest.mark.parametrize("grid", [1, 2, 3])
def test_puzzlemixs_cut_is_the_brute_force_minimum(grid):
    rng = np.random.default_rng(grid)
    costs = [rng.normal(size=(20, grid, grid, 3))]
    costs += [3 * rng.random((20, grid - 1, grid)), 3 * rng.random((20, grid, grid - 1))]
    for found, *own in zip(minimum_cut(*costs), *costs, strict=True):
        states, totals = total_costs(*own)
        assert (found == states[totals.argmin()]).all()


def test_puzzlemixs_costs_are_the_hidden_saliency_the_seams_and_the_prior():
    """For whole blocks, the costs equal the paper's sum over blocks and edges, up to a constant."""
    torch.manual_seed(0)
    pixels, saliency, lam = torch.rand(2, 3, 8, 8), torch.rand(2, 2, 2).double(), 0.3
    costs = PuzzleMix().costs(saliency, pixels, torch.tensor([1, 0]), lam)
    states, totals = total_costs(*(cost[0].numpy() for cost in costs))
    colours, beta, gaps = F.avg_pool2d(pixels, 4), 1.2 / 32, []
    for state, total in zip(states, totals, strict=True):
        if (state == 1).any():
            continue
        z = torch.tensor(state == 2)
        shown, expected = colours[0].where(z, colours[1]), saliency[1].where(z, saliency[0]).sum()
        expected -= 0.2 / 4 * torch.where(z, lam**2, (1 - lam) ** 2).log().sum()
        for axis in (-1, -2):
            expected += beta * z.diff(dim=axis).sum()
            expected += beta * 0.5 * shown.diff(dim=axis).abs().mean(0).sum()
        gaps.append(total - float(expected))
    assert len(gaps) == 16 and np.ptp(gaps) < 1e-5


@pytest.mark.parametrize("transport", ["exact", "released"])
def test_puzzlemix_moves_a_hidden_salient_block_to_where_it_shows(transport):
    method = PuzzleMix(transport=transport, transport_grid=1, transport_cost=0.1)
    images = torch.arange(1.0, 5).view(1, 1, 2, 2)
    saliency, z = torch.tensor([[[[0.9, 0.04], [0.03, 0.03]]]]), torch.tensor([[[0.0, 1], [0, 0]]])
    assert method._moved(images, saliency, z)[0, 0, 0, 1] == 1


def test_puzzlemixs_exact_transport_is_the_cheapest_permutation():
    rng, method = np.random.default_rng(0), PuzzleMix(transport_grid=1, transport_cost=0.1)
    saliency, z = (
        torch.tensor(rng.dirichlet([0.3] * 4, 9)),
        torch.tensor(rng.integers(2, size=(9, 4))),
    )
    blocks = torch.arange(4.0).expand(9, 4).reshape(9, 1, 2, 2)
    moved = method._moved(blocks, saliency.view(9, 1, 2, 2), z.view(9, 2, 2).double())
    for sources, shares, shown in zip(moved.flatten(1).long().tolist(), saliency, z, strict=True):
        costs = {
            order: sum(
                0.1 * (block ^ place).bit_count() - float(shares[block] * shown[place])
                for place, block in enumerate(order)
            )
            for order in permutations(range(4))
        }
        assert costs[tuple(sources)] == pytest.approx(min(costs.values()), abs=1e-6)


def test_puzzlemix_refuses_images_that_no_grid_divides():
    with pytest.raises(FeatmixError, match=r"aug.puzzlemix.grids.*15 × 15"):
        augmented(PuzzleMix())(*batch(4, 15, 15))


@pytest.mark.parametrize("options", [{}, {"reg_tokens": 2, "qk_norm": True}])
@pytest.mark.parametrize("step", range(3))
def test_transmixs_labels_follow_the_attention_that_timm_computes(options, step):
    model, (images, _) = vit(**options), batch(4, 16, 16)
    net = augmented(TransMix(), LabelSmoothing(), model=model)
    plan = plan_of(net, images, step)
    out = net.run(images, torch.arange(4), plan)
    seen, attention = [], model.blocks[-1].attn
    attention.fused_attn = False
    attention.attn_drop.register_forward_hook(lambda _, inputs, weights: seen.append(weights))
    model(out.images)
    weights = seen[0][:, :, 0, -16:].mean(1).detach()
    mask = (out.images != images).any(1, keepdim=True).float()
    in_box = (weights * F.interpolate(mask, 4).flatten(1)).sum(1) / weights.sum(1)
    share = ((in_box + mask.mean()) / 2)[:, None]
    smoothed = 0.9 * torch.eye(CLASSES)[:4] + 0.1 / CLASSES
    torch.testing.assert_close(out.targets, smoothed.lerp(smoothed[plan.perm], share))
    assert not out.targets.requires_grad


def test_transmix_holds_what_is_asked_of_every_method():
    assert check_method(TransMix, model=vit()) is None


@pytest.mark.parametrize(
    ("method", "model", "words"),
    [
        (TransMix, residual_net, "class token"),
        (TransMix, lambda: vit(global_pool="avg"), "class token"),
        (AutoMix, vit, "convolutional"),
        (SAMix, vit, "convolutional"),
    ],
)
def test_a_backbone_that_does_not_suit_is_refused_at_once(method, model, words):
    with pytest.raises(FeatmixError, match=words):
        augmented(method(), model=model())


@pytest.mark.parametrize(
    "task", ["task=s3n", "task=mge_cnn aug.automix.layer=experts.0.backbone.stage2"]
)
def test_automix_refuses_a_network_with_several_classifiers(task):
    config = config_from(["aug=automix", "backbone.depth=8", *task.split()])
    with pytest.raises(FeatmixError, match=r"aug\.automix copies the classifier"):
        prepare_run(config)


def learned_mask(method, mixer, own, partner, lam):
    """One pair's mask, from features (C, h, w), one position at a time."""
    if method is AutoMix:
        own = torch.cat([own, torch.full_like(own[:1], lam)])
        partner = torch.cat([partner, torch.full_like(own[:1], 1 - lam)])
        queries, keys, values = mixer.key(own), mixer.key(partner), mixer.value(partner)
    else:
        r = (4 * lam**3 / 3 - 2 * lam**2 + 1.25 * lam) / (0.25 + 1 / 3)
        both = torch.cat([own * (1 + r), partner * (2 - r)])
        queries, keys = mixer.query(both), mixer.key(both)
        values = mixer.value(partner[None] * (2 - r))
    mask = torch.zeros(own.shape[1:])
    for y, x in np.ndindex(mask.shape):
        scores = (queries[:, y, x, None, None] * keys).sum(0) / len(keys) ** 0.5
        mask[y, x] = (scores.exp() * values).sum() / scores.exp().sum()
    return mask.sigmoid()


@pytest.mark.parametrize("method", [AutoMix, SAMix])
@torch.no_grad()
def test_the_learned_mix_and_its_losses_follow_the_formulas(method):
    net, (images, labels) = augmented(method()), batch(4, 5, 5)
    name, model = method.method_name(), copy.deepcopy(net.model)
    mixer = net.weights[name].mixer.eval()
    for weight in mixer.parameters():
        weight.normal_(std=0.4)
    net.weights[name].clean_head.weight.normal_()
    plan = plan_of(net, images)
    plan.draws[name]["lams"] = torch.tensor([0.3, 0.9]).double()
    out, features, mixes = net.run(images, labels, plan), model[:2](images), []
    for perm, lam in ((plan.perm, 0.3), (plan.draws[name]["second_perm"], 0.9)):
        pairs = zip(features, features[perm], strict=True)
        mask = torch.stack([learned_mask(method, mixer, *pair, lam) for pair in pairs])[:, None]
        mixes.append((1 - mask) * images + mask * images[perm])
    torch.testing.assert_close(out.images, mixes[0])
    one_hot = F.one_hot(labels, CLASSES).float()
    torch.testing.assert_close(out.targets, 0.3 * one_hot + 0.7 * one_hot[plan.perm])
    logits, variance = model(mixes[1]), mask.var() if method is SAMix else 0
    expected = {
        "clean_loss": F.cross_entropy(net.weights[name].clean_head(model[:-1](images)), labels),
        "mixer_loss": F.cross_entropy(logits, labels).lerp(
            F.cross_entropy(logits, labels[perm]), 0.1
        ),
        "mask_loss": 0.1 * (max(abs(mask.mean() - 0.1) - 0.1, 0) - 2 * variance),
    }
    torch.testing.assert_close(out.losses, expected)


def test_each_of_automixs_losses_trains_only_its_own_part():
    net = augmented(AutoMix())
    out = run_forced(net, *batch())
    named = {name: weight for name, weight in net.named_parameters() if weight.requires_grad}
    parts = {
        "own": {"model.stem", "model.first", "model.second", "model.head"},
        "clean_loss": {"model.stem", "model.first", "model.second", "automix.clean_head"},
        "mixer_loss": {"automix.mixer"},
        "mask_loss": {"automix.mixer"},
    }
    for key, loss in {"own": F.cross_entropy(out.logits, out.targets), **out.losses}.items():
        gradients = torch.autograd.grad(loss, named, retain_graph=True, allow_unused=True)
        reached = [name for name, gradient in gradients.items() if gradient is not None]
        assert {".".join(n.removeprefix("weights.").split(".")[:2]) for n in reached} == parts[key]


@pytest.mark.parametrize(("progress", "momentum"), [(0.05, 0.5), (0.5, 0.7), (1.0, 0.9)])
def test_automixs_teacher_follows_the_network(progress, momentum):
    net = augmented(AutoMix(momentum=0.5, final_momentum=0.9))
    before = net.model.head.bias.detach().clone()
    net.model.head.bias.data += 1
    net.after_step(progress)
    torch.testing.assert_close(net.weights.automix.teacher.head.bias, before + 1 - momentum)


@pytest.mark.gpu
@pytest.mark.parametrize("method", [SaliencyMix, PuzzleMix, TransMix, AutoMix, SAMix])
def test_in_a_stack_cuda_agrees_with_the_cpu(method):
    model = vit() if method is TransMix else residual_net()
    others = Mixup(), CutMix(), MoEx(norm="instance"), LabelSmoothing()
    net, (images, labels) = augmented(method(), *others, model=model).double(), batch(6, 16, 16)
    on_gpu = run_forced(copy.deepcopy(net).cuda(), images.double().cuda(), labels.cuda())
    on_cpu = run_forced(net, images.double(), labels)
    torch.testing.assert_close(on_gpu, on_cpu, check_device=False)
    torch.testing.assert_close(on_cpu.targets.sum(1), torch.ones(6).double())
