import numpy as np
import pytest
import torch
from scipy.stats import chisquare
from torchvision.transforms.v2 import functional as TF

from featmix.data.image_loader import DeviceLoader, make_loader
from featmix.data.images import ArrayImages
from featmix.data.samples import Concat
from featmix.data.settings import DatasetSettings
from featmix.errors import FeatmixError

MEAN, STD = [0.5, 0.4, 0.3], [0.2, 0.25, 0.3]
RANDOM = np.random.default_rng(0)
IMAGES = ArrayImages(RANDOM.integers(1, 256, (12, 8, 8, 3), np.uint8), np.arange(12) % 5)
MASKS = RANDOM.integers(1, 4, (12, 4, 2), np.uint8)
ALL = [np.arange(12)]


def loader(images=IMAGES, view="train", masks=None, device="cpu", seed=3, workers=0, **settings):
    settings = DatasetSettings(**{"image_size": 8, "padding": 2} | settings)
    common = {"mean": MEAN, "std": STD, "seed": seed, "workers": workers}
    return make_loader(images, settings, view=view, device=device, masks=masks, **common)


def normalised(pixels):
    return TF.normalize(pixels / 255, MEAN, STD)


def every_crop(image, padding=2, mode="constant"):
    padded = TF.pad(image, [padding], padding_mode=mode)
    crops = [TF.crop(padded, *at, 8, 8) for at in np.ndindex(2 * padding + 1, 2 * padding + 1)]
    return torch.stack(crops + [TF.horizontal_flip(crop) for crop in crops])


def chw(index):
    return torch.from_numpy(IMAGES.pixels[index]).permute(2, 0, 1)


def which(candidates, image):
    (match,) = ((normalised(candidates) - image).abs().amax((1, 2, 3)) < 1e-5).nonzero()
    return int(match)


def test_batches_have_the_promised_form():
    order = [np.array([7, 2, 2]), np.array([], dtype=int), np.array([11], dtype=np.int32)]
    assert isinstance(loader(), DeviceLoader)
    for batch, indices in zip(loader().batches(order, 0), order, strict=True):
        assert batch.images.shape == (len(indices), 3, 8, 8)
        assert batch.images.is_contiguous(memory_format=torch.channels_last)
        assert [part.dtype for part in batch[:3]] == [torch.float32, torch.int64, torch.int64]
        assert batch.indices.tolist() == indices.tolist()
        assert batch.labels.tolist() == (indices % 5).tolist()
        assert batch.masks is None
    assert list(loader().batches([], 0)) == []


@pytest.mark.parametrize("mode", ["constant", "reflect"])
def test_an_image_and_its_mask_are_one_of_torchvisions_crops(mode):
    (batch,) = loader(masks=MASKS, padding_mode=mode).batches(ALL, 0)
    for index in range(12):
        stretched = torch.from_numpy(MASKS[index].repeat(2, 0).repeat(4, 1))[None]
        crop = which(every_crop(chw(index), mode=mode), batch.images[index])
        assert torch.equal(batch.masks[index], every_crop(stretched, mode=mode)[crop, 0])


def test_every_shift_and_flip_is_equally_likely():
    copies = IMAGES.subset(np.zeros(3000, dtype=int))
    (batch,) = loader(copies).batches([np.arange(3000)], 0)
    distances = torch.cdist(batch.images.flatten(1), normalised(every_crop(chw(0))).flatten(1))
    counts = np.bincount(distances.argmin(1), minlength=50)
    assert chisquare(counts).pvalue > 0.001


@pytest.mark.parametrize("view", ["test", "whole"])
@pytest.mark.parametrize("size", [8, 16])
def test_other_views_show_the_whole_image(view, size):
    (batch,) = loader(view=view, image_size=size, masks=MASKS, color_jitter=0.4).batches(ALL, 5)
    expected = TF.resize(torch.from_numpy(IMAGES.pixels).permute(0, 3, 1, 2), [size, size])
    torch.testing.assert_close(batch.images, normalised(expected))
    assert np.array_equal(batch.masks, MASKS.repeat(size // 4, 1).repeat(size // 2, 2))


def test_a_sample_depends_on_epoch_but_not_on_batch_order_or_masks():
    colours = {"color_jitter": 0.4, "lighting": 0.1}
    state = torch.get_rng_state()
    (whole,) = loader(**colours).batches(ALL, 1)
    for batch in loader(masks=MASKS, **colours).batches([np.array([9, 0, 4]), np.array([3])], 1):
        assert torch.equal(batch.images, whole.images[batch.indices])
    assert not torch.equal(next(loader(**colours).batches(ALL, 2)).images, whole.images)
    assert not torch.equal(next(loader().batches(ALL, 1)).images, whole.images)
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("mode", ["constant", "reflect"])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"padding": 0},
        {"padding": 9},
        {"image_size": 13},
        {"image_size": [4, 13], "interpolation": "bicubic", "random_erasing": 0.5},
    ],
)
def test_the_worker_loader_pads_alike(settings, mode):
    settings = settings | {"padding_mode": mode}
    oblong = ArrayImages(IMAGES.pixels[:, :, : 7 if "image_size" in settings else 8], IMAGES.labels)
    (ours,) = loader(oblong, masks=MASKS, **settings).batches(ALL, 0)
    (theirs,) = loader(Concat([oblong]), masks=MASKS, **settings).batches(ALL, 0)
    one_level = 1.01 / 255 / min(STD) if "image_size" in settings else 0
    torch.testing.assert_close(ours.images, theirs.images, rtol=0, atol=one_level)
    assert torch.equal(ours.masks, theirs.masks)


def test_masks_of_another_set_are_refused():
    with pytest.raises(FeatmixError, match="12 images need uint8 masks"):
        loader(masks=MASKS[:5])


@pytest.mark.gpu
@pytest.mark.parametrize(
    "settings",
    [
        {"image_size": 8},
        {"image_size": 16},
        {"image_size": [12, 16], "padding_mode": "reflect", "random_erasing": 0.9},
        {"auto_augment": "trivial", "random_erasing": 0.9, "erasing_mode": "rand"},
    ],
)
def test_on_a_gpu_steps_match_and_never_wait(settings):
    settings = {"masks": MASKS, "color_jitter": 0.4} | settings
    order = np.split(ALL[0], 3)
    batches = loader(device="cuda", **settings).batches(order, 0)
    found = [next(batches)]
    torch.cuda.set_sync_debug_mode("error")
    try:
        found += batches
    finally:
        torch.cuda.set_sync_debug_mode("default")
    for ours, on_cpu in zip(found, loader(**settings).batches(order, 0), strict=True):
        torch.testing.assert_close(ours.images.cpu(), on_cpu.images, rtol=0, atol=0.1)
        assert torch.equal(ours.masks.cpu(), on_cpu.masks)
