import runpy
from pathlib import Path

import numpy as np
import pytest

from featmix.augment.tiles import with_masks
from featmix.data.dataset import Annotation
from featmix.data.images import ArrayImages
from featmix.methods.attribute_mix.mask_report import mask_report
from featmix.methods.attribute_mix.masks import MiningSettings
from featmix.methods.attribute_mix.mining import cut_mask
from featmix.methods.attribute_mix.plots import parts_sheet

HEAT = np.array([[10.0, 9, 5, 0, 8, 0, 0, 0, 0, 0]]) - 3
NONE = np.zeros(HEAT.shape, dtype=bool)


def cut(erased=(), **settings):
    gone = NONE.copy()
    gone[0, list(erased)] = True
    return np.flatnonzero(cut_mask(HEAT, gone, MiningSettings(**settings))).tolist()


def test_a_mask_is_the_region_of_the_peak_above_both_levels():
    assert cut(area=1) == [0, 1, 2]  # 5 is half of the range; 8 is not connected
    assert cut(area=1, threshold=0.6) == [0, 1]
    assert cut(area=0.2) == [0, 1]
    assert cut(area=0.1) == [0]


def test_the_peak_is_that_of_the_pixels_that_are_left():
    assert cut(erased=[0, 1], area=1) == [4]
    assert cut(erased=[0, 1, 4], area=1) == [2]
    assert cut(erased=[0, 1, 2, 4], area=1) == []


def test_the_mean_rule():
    assert cut(rule="mean") == [0, 1, 2, 4]
    assert cut(erased=[1], rule="mean") == [0, 2, 4]


def test_the_report_beside_centred_discs():
    masks = np.zeros((1, 4, 4), dtype=np.uint8)
    masks[0, 0], masks[0, 3, :2] = 1, 2
    # The box is the left half. Of four parts, two lie under the masks, and one in the centre.
    parts = np.array([[0.9, 0.1], [0.1, 0.9], [0.4, 0.6], [1.0, 1.0]])
    report = mask_report(masks, 3, [Annotation((0, 0, 0.5, 1), parts)])
    assert report["area"] == [25, 12.5, 0]
    assert report["empty"] == [0, 0, 100]
    assert report["inside_box"] == [50, 100, 0]
    assert report["inside_box_centred"] == [50, 50, 0]
    assert (report["parts"], report["parts_centred"]) == pytest.approx((50, 25))
    assert mask_report(masks, 3, None).keys() == {"area", "empty"}


def test_nmi_and_ari_say_whether_a_mask_is_the_same_part_in_every_image():
    places = Annotation(None, np.array([[0.2, 0.2], [0.2, 0.8]]), np.array([7, 9]))
    mask = np.array([[1, 0], [2, 0]], np.uint8)
    alike = mask_report(np.stack([mask, mask]), 2, [places] * 2)
    assert (alike["nmi"], alike["ari"], alike["parts"]) == pytest.approx((100, 100, 100))
    swapped = mask_report(np.stack([mask, mask[::-1]]), 2, [places] * 2)
    assert (swapped["nmi"], swapped["ari"], swapped["parts"]) == pytest.approx((0, -50, 100))
    background = mask_report(np.stack([mask // 2] * 2), 2, [places] * 2)
    assert (background["nmi"], background["parts"]) == pytest.approx((100, 50))


def test_an_outline_shows_on_an_image_of_the_masks_own_colour():
    red, mask = np.tile([1.0, 0, 0], (112, 112, 1)), np.zeros((4, 4), np.uint8)
    mask[:, 2:] = 1
    assert with_masks(red, mask)[0, 54:58, 0].tolist() == [1, 0, 1, 1]


def test_the_parts_sheet_shows_one_attribute_in_each_block():
    images = ArrayImages(np.full((1, 8, 8, 3), 200, np.uint8), np.zeros(1, int))
    sheet = np.asarray(parts_sheet(images, np.array([[[1, 2], [0, 0]]], np.uint8)))
    assert [block[40, [20, 90], 0].tolist() for block in np.split(sheet, 2)] == [
        [200, 40],
        [40, 200],
    ]


def test_the_controls_random_patches_have_the_areas_of_the_masks():
    script = runpy.run_path(str(Path(__file__).parents[3] / "scripts" / "write_control_masks.py"))
    generator = np.random.default_rng(0)
    mask = generator.choice(4, (12, 12), p=[0.7, 0.2, 0, 0.1]).astype(np.uint8)
    one, other = (script["random_patches"](mask, generator) for _ in range(2))
    assert np.bincount(one.ravel()).tolist() == np.bincount(mask.ravel()).tolist()
    assert (one != other).any()
