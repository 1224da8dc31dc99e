import pickle
import random
import threading
from contextlib import closing

import numpy as np
import pytest
import torch
from PIL import Image
from timm.data import create_transform
from torchvision.transforms import AutoAugmentPolicy, InterpolationMode, v2

from featmix.data.images import ArrayImages
from featmix.data.policies import Policy
from featmix.data.samples import Concat
from featmix.data.settings import DatasetSettings
from featmix.errors import FeatmixError
from tests.data.test_device_loader import ALL, IMAGES, MASKS, MEAN, loader

DEIT = "rand-m9-mstd0.5-inc1"
TIMM = [DEIT, "rand-n3-m20-mmax25-p0.9-mstd101-t3aw", "rand", "original-mstd0.5", "v0r", "3a"]
TORCHVISION = ["trivial", "cifar10", "imagenet", "svhn"]
PIXELS = np.random.default_rng(0).integers(0, 256, (20, 28, 3), np.uint8)


def policy(name, for_masks=False, interpolation="bicubic"):
    settings = DatasetSettings(auto_augment=name, image_size=[20, 28], interpolation=interpolation)
    settings.check()
    return Policy(settings, MEAN, for_masks)


def global_states():
    return random.getstate(), np.random.get_state()[1:3], torch.get_rng_state().numpy()


@pytest.mark.parametrize("name", TIMM)
def test_timms_strings_give_the_pixels_of_timms_own_pipeline(name):
    options = {"interpolation": "bicubic", "mean": MEAN, "color_jitter": None, "separate": True}
    _, theirs, _ = create_transform((3, 20, 28), True, auto_augment=name, **options)
    ours = policy(name)
    for seed in range(60):
        random.seed(seed)
        np.random.seed(random.getrandbits(32))
        assert np.array_equal(ours(PIXELS, seed), theirs(Image.fromarray(PIXELS)))


@pytest.mark.parametrize("name", TORCHVISION)
def test_plain_names_give_torchvisions_pixels(name):
    mode, ours = InterpolationMode.BICUBIC, policy(name)
    theirs = v2.TrivialAugmentWide(interpolation=mode)
    if name != "trivial":
        theirs = v2.AutoAugment(AutoAugmentPolicy(name), mode)
    for seed in range(60):
        torch.manual_seed(seed)
        assert np.array_equal(ours(PIXELS, seed), theirs(Image.fromarray(PIXELS)))


@pytest.mark.parametrize("name", [*TIMM, *TORCHVISION])
def test_global_generators_are_left_alone(name):
    before, ours = global_states(), policy(name)
    assert len({ours(PIXELS, seed).tobytes() for seed in range(40)}) > 2
    np.testing.assert_equal(global_states(), before)


@pytest.mark.parametrize("name", [DEIT, "trivial"])
def test_a_thread_that_draws_changes_nothing(name):
    def draw():
        while not done.wait(1e-5):
            random.random(), np.random.random(), torch.rand(())

    ours, done = policy(name), threading.Event()
    alone = [ours(PIXELS, seed) for seed in range(200)]
    (thread := threading.Thread(target=draw)).start()
    try:
        beside = [ours(PIXELS, seed) for seed in range(200)]
    finally:
        done.set()
        thread.join()
    assert np.array_equal(alone, beside)


@pytest.mark.parametrize("name", [DEIT, "cifar10"])
def test_a_spawned_worker_gets_the_same_policy(name):
    ours = policy(name)
    copy = pickle.loads(pickle.dumps(ours))
    assert all(np.array_equal(copy(PIXELS, seed), ours(PIXELS, seed)) for seed in range(9))


@pytest.mark.parametrize("name", [DEIT, "rand-n4-p1", "v0", *TORCHVISION])
def test_a_mask_goes_where_its_pixels_go(name, monkeypatch):
    """The image's own moves are recorded in Pillow, and replayed on the mask."""
    mask = np.random.default_rng(0).integers(1, 4, PIXELS.shape[:2], np.uint8)
    for_pixels, for_masks, moves, moved = policy(name), policy(name, True), [], 0
    transform = Image.Image.transform

    def recorded(image, size, method, data, *args, **kwargs):
        moves.append((size, method, data))
        return transform(image, size, method, data, *args, **kwargs)

    monkeypatch.setattr(Image.Image, "transform", recorded)
    for seed in range(100):
        moves.clear()
        for_pixels(PIXELS, seed)
        expected = Image.fromarray(mask)
        for move in moves:
            expected = transform(expected, *move, Image.Resampling.NEAREST)
        moved += not np.array_equal(expected, mask)
        assert np.array_equal(for_masks(mask, seed), expected)
    assert moved >= 5


@pytest.mark.parametrize("name", [DEIT, "trivial"])
def test_a_sample_depends_on_seed_epoch_and_index_alone(name):
    settings = {"auto_augment": name, "random_erasing": 0.5, "padding_mode": "reflect"}
    (whole,) = loader(masks=MASKS, **settings).batches(ALL, 1)
    order = [np.array([9, 0, 4]), np.arange(11, 1, -1)]
    with closing(loader(Concat([IMAGES]), masks=MASKS, workers=2, **settings)) as other:
        for batch in other.batches(order, 1):
            assert torch.equal(batch.images, whole.images[batch.indices])
            assert torch.equal(batch.masks, whole.masks[batch.indices])
    assert torch.equal(next(loader(**settings).batches(ALL, 1)).images, whole.images)


def test_each_sample_epoch_and_seed_has_its_own_draw():
    copies = ArrayImages(IMAGES.pixels[[0] * 12], IMAGES.labels)
    settings = {"auto_augment": "rand-n4-p1-mstd101", "padding": 0, "flip": False}
    batches = [
        next(loader(copies, seed=seed, **settings).batches(ALL, epoch)).images
        for seed, epoch in [(0, 0), (0, 1), (1, 0)]
    ]
    assert len(torch.cat(batches).unique(dim=0)) >= 34


def test_the_loader_applies_the_policy_after_the_crop_and_to_masks():
    mask = np.ones((12, 8, 8), np.uint8)
    white = ArrayImages(np.full((12, 8, 8, 3), 255, np.uint8), IMAGES.labels)
    ours = loader(white, masks=mask, auto_augment="trivial", padding=1, interpolation="nearest")
    plain = loader(white, masks=mask, padding=1)
    moved = 0
    for epoch in range(5):
        (batch,), (before,) = ours.batches(ALL, epoch), plain.batches(ALL, epoch)
        changed = (batch.masks != before.masks).flatten(1).any(1)
        assert torch.equal(batch.images[changed, 0] > 0, batch.masks[changed] > 0)
        moved += int(changed.sum())
    assert moved >= 10


@pytest.mark.parametrize("view", ["test", "whole"])
def test_only_training_images_are_augmented(view):
    settings = {"auto_augment": DEIT, "random_erasing": 1, "padding_mode": "reflect"}
    (batch,), (plain,) = (loader(view=view, **each).batches(ALL, 0) for each in (settings, {}))
    assert torch.equal(batch.images, plain.images)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        *(
            (name, "must be null, or begin")
            for name in ("", "none", "Rand", "augmix-m5", "rand_m9")
        ),
        *((f"rand-{part}", f"'-{part}'") for part in ("", "inc", "m9.5", "mstdinf", "tfoo", "w0")),
        *((f"rand-{part}", f"'-{part}'") for part in ("n0", "p1.5", "inc2", "mmax0", "m٣", "m9 ")),
        ("rand-m9-m7", "sets m twice"),
        ("rand-m15", "cut the magnitude to 10"),
        ("original-m9", "takes only mstd"),
        ("trivial-m9", "no further parts"),
    ],
)
def test_what_timm_would_skip_or_misread_is_refused(name, message):
    with pytest.raises(FeatmixError, match=message):
        DatasetSettings(auto_augment=name).check()
