import random

import numpy as np
import pytest
import torch
from scipy.stats import binomtest, ks_2samp, kstest
from timm.data.random_erasing import RandomErasing

from featmix.data.images import ArrayImages
from tests.data.test_device_loader import loader

SHAPE = [24, 40]


def erased(count, epoch=0, **settings):
    """A batch of white images, and where it differs from white."""
    white = ArrayImages(np.full((count, *SHAPE, 3), 255, np.uint8), np.zeros(count))
    common = {"masks": np.ones((count, 2, 2), np.uint8), "image_size": SHAPE, "padding": 0}
    (batch,), (plain,) = (
        loader(white, **common, **each).batches([np.arange(count)], epoch)
        for each in (settings, {})
    )
    return batch, (batch.images != plain.images).any(1)


def boxes(changed):
    """(4, N): top, left, height, width."""
    rows, columns = changed.any(2).byte(), changed.any(1).byte()
    assert torch.equal(changed.sum((1, 2)), rows.sum(1) * columns.sum(1))
    return rows.argmax(1), columns.argmax(1), rows.sum(1), columns.sum(1)


def test_boxes_have_timms_distribution():
    random.seed(0)
    theirs = RandomErasing(1, device="cpu")(torch.ones(2000, 3, *SHAPE))[:, 0] == 0
    for a, b in zip(boxes(erased(2000, random_erasing=1)[1]), boxes(theirs), strict=True):
        assert ks_2samp(a, b, method="asymp").pvalue > 0.001


def test_the_probability_holds_and_each_epoch_draws_anew():
    first, second = (erased(1000, at, random_erasing=0.25)[1].any((1, 2)) for at in (0, 1))
    assert binomtest(int(first.sum()), 1000, 0.25).pvalue > 0.001
    assert binomtest(int((first & second).sum()), 1000, 0.25**2).pvalue > 0.001


@pytest.mark.parametrize("mode", ["pixel", "rand", "const"])
def test_the_filling_is_timms_and_hides_the_mask(mode):
    batch, changed = erased(100, random_erasing=1, erasing_mode=mode)
    assert torch.equal(batch.masks == 0, changed)
    colours = [x[:, box].unique(dim=1) for x, box in zip(batch.images, changed, strict=True)]
    values = torch.cat(colours, 1)
    assert values.shape[1] == (changed.sum() if mode == "pixel" else 100)
    if mode == "const":
        assert not values.any()
    else:
        assert kstest(values.flatten(), "norm").pvalue > 0.001


def test_an_image_too_small_for_a_box_stays_whole():
    (batch,), (plain,) = (
        loader(image_size=1, random_erasing=p).batches([np.arange(12)], 0) for p in (1, 0)
    )
    assert torch.equal(batch.images, plain.images)
