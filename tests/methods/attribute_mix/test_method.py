"""Attribute Mix's equations, against values worked out by hand."""

import numpy as np
import pytest
import torch
from torch import nn

import featmix
from featmix.augment.augmented import Plan
from featmix.augment.batch import Batch
from featmix.methods.attribute_mix.masks import erase
from featmix.methods.attribute_mix.method import least_lambda

SWAP = torch.tensor([1, 0])
# Sample a is all zeros; in sample b the pixel at row r and column c is 10 · (r + 1) + c.
A = torch.zeros(4, 4)
B = 10 * torch.arange(1.0, 5)[:, None] + torch.arange(4.0)


def grid(*rows):
    return torch.tensor([[int(cell) for cell in row] for row in rows], dtype=torch.uint8)


def mix(mask_a, mask_b, *, lam=0.75, slot=0, depth=(0, 0), beside=(), **settings):
    """a (class 0) and b (class 1) of three classes, each the other's partner, with k = 2."""
    model = nn.Sequential(nn.Conv2d(3, 3, 1), nn.Flatten())
    net = featmix.Augmented(model, [featmix.AttributeMix(k=2, **settings), *beside], num_classes=3)
    images = torch.stack([A, B])[:, None].repeat(1, 3, 1, 1)
    depth = torch.tensor(depth)
    draw = {
        "on": torch.ones(2, dtype=torch.bool),
        "blended": depth == 0,
        "depth": depth,
        "slot": torch.full((2,), slot),
        "lam": torch.full((2,), lam, dtype=torch.float64),
    }
    plan = Plan(SWAP, net.draw((), images.shape, coin=True).draws | {"attribute_mix": draw})
    return net.run(images, torch.tensor([0, 1]), plan, torch.stack([mask_a, mask_b]))


def test_the_preview_outlines_where_the_patch_lands():
    masks = torch.stack(
        [grid("0000", "0000", "0011", "0200"), grid("1100", "0000", "0000", "2000")]
    )
    unmixed = torch.zeros(2).bool()
    batch = Batch(torch.zeros(2, 3, 4, 4), torch.zeros(2, 3, 2), unmixed, {"masks": masks})
    draw = {"on": torch.ones(2).bool(), "blended": SWAP.bool(), "slot": torch.zeros(2).long()}
    regions = featmix.AttributeMix(k=2).plot_region(batch, draw, SWAP)
    assert torch.equal(regions, torch.stack([masks[0] == 1, torch.zeros(4, 4).bool()]))


def test_the_partners_part_lands_on_the_own_part():
    out = mix(grid("0000", "0000", "0011", "0200"), grid("1100", "0000", "0000", "2000"))
    # b's pixels 10 and 11 move two down and two right, and a quarter of them is blended in.
    expected_a = torch.zeros(4, 4)
    expected_a[2, 2:] = torch.tensor([2.5, 2.75])
    expected_b = B.clone()
    expected_b[0, :2] = torch.tensor([7.5, 8.25])
    assert torch.equal(out.images[0], expected_a.expand(3, 4, 4))
    assert torch.equal(out.images[1], expected_b.expand(3, 4, 4))
    assert out.mixed.tolist() == [True, True]


def test_the_shape_is_the_partners_and_what_leaves_the_frame_is_dropped():
    out = mix(grid("0000", "0000", "0000", "0002"), grid("0200", "2220", "0200", "0000"), slot=1)
    # The cross's centre (21) lands in the corner; its lower and right arms do not wrap around.
    expected = torch.zeros(4, 4)
    expected[2, 3], expected[3, 2], expected[3, 3] = 11 / 4, 20 / 4, 21 / 4
    assert torch.equal(out.images[0, 0], expected)


def test_the_centre_is_the_centroid_and_the_shift_whole_pixels():
    # a's centroid is in column (0 + 0 + 0 + 0 + 3) / 5 = 0.6 and row 1.2; its box's centre is not.
    out = mix(grid("1001", "1000", "1000", "1000"), grid("0000", "0000", "0000", "0001"), lam=0)
    assert out.images[0, 0].nonzero().tolist() == [[1, 1]]
    assert out.images[0, 0, 1, 1] == 43


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        ("all", [[0.75, 0.75], [0.25, 0.25], [0, 0]]),
        ("slot", [[1, 0.75], [0, 0.25], [0, 0]]),
    ],
)
def test_the_labels(labels, expected):
    masks = grid("1000", "0200", "0000", "0000")
    assert mix(masks, masks, slot=1, labels=labels).targets[0].tolist() == expected


def test_the_labels_beside_moex():
    masks = grid("1000", "0200", "0000", "0000")
    out = mix(masks, masks, beside=[featmix.MoEx(lam=0.5, layer="0")], lam=0.75, labels="slot")
    assert out.targets[0].tolist() == [[0.5, 0.5], [0.5, 0.5], [0, 0]]
    out = mix(masks, masks, beside=[featmix.MoEx(lam=0.75, layer="0")], lam=0.75, labels="slot")
    # Slot 0: 3/4 · 3/4 + 1/4 · 1/4 of the own class. Slot 1: MoEx's weights alone.
    assert out.targets[0].tolist() == [[0.625, 0.75], [0.375, 0.25], [0, 0]]


def test_a_part_that_was_cropped_away_leaves_both_samples_unmixed():
    out = mix(grid("0200", "0000", "0000", "0000"), grid("1200", "0000", "0000", "0000"))
    assert torch.equal(out.images[:, 0], torch.stack([A, B]))
    assert out.targets[:, :, 0].tolist() == [[1, 0, 0], [0, 1, 0]]
    assert not out.mixed.any()


def test_an_erased_sample_is_unmixed_and_still_lends_its_part():
    masks = grid("1200", "0000", "0000", "0000")
    out = mix(masks, masks, depth=(0, 1))
    assert out.images[1, 0, 0].tolist() == [0, 11, 12, 13]
    assert out.targets[1].tolist() == [[0, 0], [0, 1], [0, 0]]
    assert out.images[0, 0, 0, 0] == 2.5
    assert out.mixed.tolist() == [True, False]


def test_erasure_takes_the_first_attributes():
    masks = grid("0123").repeat(4, 1, 1)
    images, targets = erase(torch.ones(4, 3, 1, 4), torch.ones(4, 1, 3), masks, torch.arange(4))
    assert images[:, 0, 0].tolist() == [[1, 1, 1, 1], [1, 0, 1, 1], [1, 0, 0, 1], [1, 0, 0, 0]]
    assert targets[:, 0].tolist() == [[1, 1, 1], [0, 1, 1], [0, 0, 1], [0, 0, 0]]


def drawn(progress=0.0, **settings):
    method = featmix.AttributeMix(**settings)
    return method.draw(np.random.default_rng(0), (40_000, 3, 8, 8), progress)


@pytest.mark.parametrize(
    ("progress", "gamma"), [(0, 0), (1 / 3, 0.25), (0.5, 0.5), (2 / 3, 0.75), (1, 1)]
)
def test_the_chance_of_mixing_falls_along_a_cosine(progress, gamma):
    assert least_lambda(progress) == pytest.approx(gamma)
    draw = drawn(progress, erased=0)
    assert draw["blended"].float().mean() == pytest.approx(1 - gamma, abs=0.01)
    assert (draw["lam"][draw["blended"]] >= gamma).all()
    assert drawn(progress, erased=0, decay="none")["blended"].all()


def test_alpha_shapes_lambda():
    # For Beta(2, 2), P(λ ≥ 1/4) = 1 − 3/16 + 2/64.
    blended = drawn(1 / 3, erased=0, alpha=2)["blended"]
    assert blended.float().mean() == pytest.approx(27 / 32, abs=0.01)


def test_a_quarter_is_erased_and_the_control_erases_the_same_samples():
    draw, control = drawn(), drawn(mix=False)
    assert (draw["depth"].bincount() / 40_000).tolist() == pytest.approx(
        [0.75, 0.125, 0.125], abs=0.01
    )
    assert (draw["slot"].bincount() / 40_000).tolist() == pytest.approx([1 / 3] * 3, abs=0.01)
    assert torch.equal(draw["blended"], draw["depth"] == 0)
    assert torch.equal(control["depth"], draw["depth"]) and not control["blended"].any()
    assert not drawn(k=1)["depth"].any()


def test_the_batched_blend_equals_a_loop_over_pixels():
    generator = torch.Generator().manual_seed(0)
    images = torch.randn(9, 3, 5, 7, generator=generator, dtype=torch.float64)
    masks = torch.randint(12, (9, 5, 7), generator=generator, dtype=torch.uint8)
    masks[masks > 3] = 0
    method = featmix.AttributeMix(erased=0)
    net = featmix.Augmented(nn.Flatten(), [method], num_classes=9)
    plan = net.draw((0,), images.shape, 0.0)
    draw, expected = plan.draws["attribute_mix"], images.clone()
    for a, b in enumerate(plan.perm):
        own, partners = ((masks[i] == draw["slot"][a] + 1).nonzero() for i in (a, b))
        if len(own) and len(partners):
            shift = (own.double().mean(0) - partners.double().mean(0)).round().long()
            for (row, column), (y, x) in zip(partners, partners + shift, strict=True):
                if 0 <= y < 5 and 0 <= x < 7:
                    lam, x_b = draw["lam"][a], images[b, :, row, column]
                    expected[a, :, y, x] = lam * images[a, :, y, x] + (1 - lam) * x_b
    assert not torch.equal(expected, images)
    assert torch.allclose(net.run(images, torch.arange(9), plan, masks).images, expected)
