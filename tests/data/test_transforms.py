from itertools import permutations

import numpy as np
import pytest
import torch
from scipy.stats import ks_2samp
from torchvision.transforms import RandomResizedCrop

from featmix.data.settings import DatasetSettings
from featmix.data.transforms import EIGENVALUES, Span, Transform, recolour


def transform(view="train", seed=0, **settings):
    return Transform(DatasetSettings(**settings), view, seed)


def boxes(transform, height, width, count):
    """(count, 4): top, left, height, width."""
    found = []
    for index, (down, across, _) in enumerate(transform.placements(0, count)):
        rows, columns = transform.crop(height, width, down, across, 0, index)
        found.append((rows.start, columns.start, rows.length, columns.length))
    return np.array(found)


@pytest.mark.parametrize(("scale", "stretch"), [([0.08, 1], 1), ([0.5, 0.9], 2)])
@pytest.mark.parametrize("shape", [(75, 100), (200, 20), (3, 300), (300, 3), (1, 1)])
def test_random_resized_crop_has_torchvisions_distribution(shape, scale, stretch):
    torch.manual_seed(0)
    image, count = torch.empty(3, *shape), 1000 if min(shape) > 3 else 20
    ratios = (stretch * 3 / 4, stretch * 4 / 3)
    theirs = np.array([RandomResizedCrop.get_params(image, scale, ratios) for _ in range(count)])
    theirs[:, 2:] = theirs[:, 2:].clip(1)
    settings = {"crop": "resized", "crop_scale": scale, "image_size": [16, 16 * stretch]}
    ours = boxes(transform(**settings), *shape, count)
    assert (ours[:, :2] >= 0).all()
    assert (ours[:, :2] + ours[:, 2:] <= shape).all()
    for a, b in zip(ours.T, theirs.T, strict=True):
        assert ks_2samp(a, b, method="asymp").pvalue > 0.001


def test_a_window_reaches_every_place():
    found = boxes(transform(crop="window", image_size=14), 32, 40, 400)
    assert {(top, left) for top, left, *_ in found} == set(np.ndindex(3, 7))


def test_draws_follow_seed_and_epoch_but_not_the_sets_size():
    settings = {"color_jitter": 0.4, "lighting": 0.1}
    for draw in (Transform.placements, Transform.colours):
        first = draw(transform(**settings), 0, 50)
        assert np.array_equal(draw(transform(**settings), 0, 999)[:50], first)
        assert not np.array_equal(draw(transform(**settings), 1, 50), first)
        assert not np.array_equal(draw(transform(seed=1, **settings), 0, 50), first)


def test_nothing_is_drawn_when_off():
    assert not transform(flip=False).placements(0, 99)[:, 2].any()
    assert transform().colours(0, 9) is None
    for view in ("test", "whole"):
        assert not transform(view).placements(0, 99).any()
        assert transform(view, color_jitter=0.4).colours(0, 9) is None


def test_colour_draws_have_the_recipes_spread():
    colours = transform(color_jitter=0.4, lighting=0.1).colours(0, 20_000)
    np.testing.assert_allclose(colours[:, :3].min(0), 0.6, atol=0.001)
    np.testing.assert_allclose(colours[:, :3].max(0), 1.4, atol=0.001)
    spread = np.sqrt(np.linalg.eigvalsh(np.cov(colours[:, 3:].T / 255)))[::-1]
    np.testing.assert_allclose(spread, 0.1 * EIGENVALUES, rtol=0.03)


@pytest.mark.parametrize("order", list(permutations(range(3))))
def test_recolour_equals_the_three_blends_in_any_order(order):
    pixels = torch.from_numpy(np.random.default_rng(0).integers(0, 256, (1, 5, 4, 3), np.uint8))
    colours = torch.tensor([[1.4, 0.7, 1.3, 5, -6, 7]])
    x = pixels.float()
    for step in order:
        grey = (x @ torch.tensor([0.299, 0.587, 0.114]))[..., None]
        x = x.lerp((0 * grey, grey.mean(), grey)[step], 1 - colours[0, step])
    torch.testing.assert_close(recolour(pixels, colours), x + colours[0, 3:], atol=1e-3, rtol=0)


def test_cells_lie_under_pixel_centres():
    assert Span(0, 6, 6).cells(grid=4, size=3).tolist() == [0, 2, 3]
    assert Span(-2, 4, 4).cells(grid=2, size=4).tolist() == [2, 2, 0, 0]
    assert Span(3, 4, 4).cells(grid=2, size=4).tolist() == [1, 2, 2, 2]


@pytest.mark.parametrize("side", [1, 2, 5])
def test_reflected_cells_are_numpys_padding(side):
    padded = np.pad(np.arange(side), 12, mode="reflect")
    for start in range(-12, 13):
        for zoom in (1, 3):
            found = Span(start, side, side, reflect=True).cells(side, zoom * side)
            assert np.array_equal(found, padded[12 + start :][:side].repeat(zoom))


@pytest.mark.parametrize(("side", "reach"), [(16, 4), (32, 4), (320, 40)])
def test_padding_moves_a_large_image_as_far_as_a_small_one(side, reach):
    transform = Transform(DatasetSettings(image_size=32, padding=4), "train", 0)
    rows, columns = transform.crop(side, side, 0, 0.9999, 0, 0)
    assert (rows.start, columns.start) == (-reach, reach)
