"""ResizeMix and FMix. The expected values were worked out by hand."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from featmix import Augmented, CutMix, FeatmixError, FMix, Mixup, ResizeMix, SnapMix
from featmix.augment.augmented import Plan
from featmix.config.compose import config_from
from featmix.training.prepare import prepare_run
from tests.augment.nets import CLASSES, residual_net

# Two 4 × 4 images: 0 to 15, and 100 to 115.
IMAGES = (torch.arange(16.0) + torch.tensor([[0], [100]])).view(2, 1, 4, 4)


def mixed(method, images=IMAGES, **random):
    """With the generator's answers given, and the two images each other's partners."""
    rng = SimpleNamespace(random=lambda: 0, **random)
    draws = {method.method_name(): method.draw(rng, images.shape, 0.0)}
    net = Augmented(nn.Identity(), [method], num_classes=2)
    return net.run(images, torch.arange(2), Plan(torch.tensor([1, 0]), draws))


def resized(scale, centre, images=IMAGES):
    centre = iter(centre)
    return mixed(ResizeMix(), images, uniform=lambda *_: scale, integers=lambda _: next(centre))


@pytest.mark.parametrize(
    ("scale", "centre", "image", "weight"),
    [
        (0.5, (1, 2), [[0, 100, 102, 3], [4, 108, 110, 7], [8, 9, 10, 11]], 4 / 16),
        # Clipped to one row: the whole partner is shrunk into what is left.
        (0.5, (0, 3), [[0, 1, 100, 102], [4, 5, 6, 7], [8, 9, 10, 11]], 2 / 16),
        (0.25, (1, 1), [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9, 10, 11]], 0),
    ],
)
def test_resizemix_shrinks_the_whole_partner_into_its_box(scale, centre, image, weight):
    result = resized(scale, centre)
    assert result.images[0, 0].tolist() == [*image, [12, 13, 14, 15]]
    assert result.targets.tolist() == [[1 - weight, weight], [weight, 1 - weight]]
    assert result.mixed.tolist() == [weight > 0] * 2


def test_resizemix_shrinks_as_torchs_nearest_does():
    images = torch.arange(2 * 3 * 23 * 37.0).view(2, 3, 23, 37)
    expected = images.clone()
    expected[..., 13:23, 0:16] = F.interpolate(images.flip(0), (10, 16))
    assert torch.equal(resized(0.7, (21, 4), images).images, expected)


def test_resizemix_draws_sides_evenly_between_its_limits():
    rng, method = np.random.default_rng(0), ResizeMix(min_scale=0.02, max_scale=0.04)
    boxes = torch.stack([method.draw(rng, (2, 3, 10_000, 10_000), 0)["box"] for _ in range(400)])
    sides = (boxes[:, 1] - boxes[:, 0]).float()
    assert sides.quantile(torch.tensor([0.25, 1])).tolist() == pytest.approx([250, 400], abs=15)
    with pytest.raises(FeatmixError, match=r"min_scale=0\.9 must be at most"):
        ResizeMix(min_scale=0.9)


def masked(noise, lam, **options):
    """`noise` maps (row frequency, column frequency, real or imaginary) to a value."""
    values = np.zeros((4, 3, 2))
    for index, value in noise.items():
        values[index] = value
    return mixed(FMix(**options), beta=lambda *_: lam, standard_normal=lambda _: values)


@pytest.mark.parametrize(
    ("noise", "lam", "options", "kept"),
    [
        # cos(πy / 2) + 4 · cos(πx / 2): the first column, then the odd columns' tops.
        ({(1, 0, 0): 1, (0, 1, 0): 2}, 6 / 16, {}, [0, 1, 3, 4, 8, 12]),
        # An imaginary part gives −sin(πy / 2), which peaks in the last row.
        ({(1, 0, 1): 1}, 4 / 16, {}, [12, 13, 14, 15]),
        # cos(πy / 2) − 12 / 2^δ · cos(πy) is 1 − a, a, −1 − a, a down the rows, with a = 12 / 2^δ.
        ({(1, 0, 0): 1, (2, 0, 0): -12}, 8 / 16, {}, [4, 5, 6, 7, 12, 13, 14, 15]),
        ({(1, 0, 0): 1, (2, 0, 0): -12}, 4 / 16, {"decay_power": 5}, [0, 1, 2, 3]),
        # What is cos(πx / 2) in the full spectrum becomes cos(πy / 2) in the released code.
        ({(0, 1, 0): 1}, 4 / 16, {}, [0, 4, 8, 12]),
        ({(0, 1, 0): 1}, 4 / 16, {"spectrum": "released"}, [0, 1, 2, 3]),
        ({(1, 1, 0): 1}, 4 / 16, {"spectrum": "released"}, [12, 13, 14, 15]),
        ({(1, 0, 0): 1}, 0, {}, []),
        ({(1, 0, 0): 1}, 1, {}, range(16)),
    ],
)
def test_fmix_keeps_the_pixels_where_the_field_is_highest(noise, lam, options, kept):
    result = masked(noise, lam, **options)
    assert result.images[0].flatten().tolist() == [n + 100 * (n not in kept) for n in range(16)]
    assert result.targets.tolist() == [[lam, 1 - lam], [1 - lam, lam]]


def test_fmix_weighs_the_labels_by_whole_pixels():
    assert masked({(1, 0, 0): 1}, 0.27).targets[0].tolist() == [0.25, 0.75]


@pytest.mark.parametrize("spectrum", ["full", "released"])
@pytest.mark.parametrize("sides", [(1, 1), (1, 6), (7, 1), (5, 9)])
def test_fmix_takes_any_image_size(spectrum, sides):
    draw = FMix(spectrum=spectrum).draw(np.random.default_rng(0), (2, 3, *sides), 0.0)
    assert draw["pasted"].shape == sides


@pytest.mark.parametrize(
    "kinds", [(CutMix, FMix), (CutMix, ResizeMix), (Mixup, CutMix, ResizeMix, FMix)]
)
def test_after_several_pastes_a_label_weighs_its_images_pixels(kinds):
    images = torch.eye(6)[:, :, None, None].repeat(1, 1, 16, 16)  # image i fills channel i
    net = Augmented(nn.Identity(), [kind() for kind in kinds], num_classes=6)
    for step in range(20):
        out = net.run(images, torch.arange(6), net.draw((step,), images.shape, coin=True))
        torch.testing.assert_close(out.targets, out.images.mean((2, 3)))


def test_a_paste_that_covers_snapmixs_box_takes_its_label():
    net = Augmented(residual_net(), [SnapMix(), CutMix()], num_classes=CLASSES)
    images, box = torch.randn(3, 3, 8, 8), torch.tensor([0, 4, 0, 4])
    plan = net.draw((0,), images.shape, coin=True, perm=torch.tensor([1, 2, 0]))
    plan.draws["snapmix"] |= {"box_a": box, "box_b": box}
    plan.draws["cutmix"]["box"] = box
    # Image 0 is left with its own pixels and, by way of image 1, those of image 2.
    assert (net.run(images, torch.arange(3), plan).targets[0, :3] > 0).tolist() == [1, 0, 1]


def test_only_runs_that_paste_twice_have_a_revision_for_that():
    def has_revision(*overrides):
        return "overlapping_pastes" in prepare_run(config_from(overrides)).identity["revisions"]

    assert has_revision("aug=[cutmix,fmix]")
    assert not has_revision("aug=[cutmix,fmix]", "aug.one_of=[cutmix,fmix]")
    assert not has_revision("aug=[mixup,cutmix]")
