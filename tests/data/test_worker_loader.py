import gc
import multiprocessing
import os
import signal
import time
from contextlib import closing
from multiprocessing.connection import wait
from multiprocessing.util import _exit_function

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.transforms import functional as classic

from featmix.data.image_loader import make_loader
from featmix.data.images import ImageSet
from featmix.data.settings import DatasetSettings
from featmix.errors import FeatmixError

SIZE = 14  # resized to 16 at the default crop_fraction
SHAPES = [(30, 45), (47, 31), (16, 16), (5, 9), (20, 400), (900, 3), (1, 1)] * 3
ALL = [np.arange(len(SHAPES))]
MASKS = np.random.default_rng(0).integers(1, 4, (len(SHAPES), 5, 3), np.uint8)


class Pictures(ImageSet):
    noun = "image"

    def __init__(self, pixels=None, on_last=None):
        random = np.random.default_rng(0)
        self.pixels = pixels or [random.integers(0, 256, (*s, 3), np.uint8) for s in SHAPES]
        self.labels = np.arange(len(self.pixels))
        self.on_last = on_last

    def load(self, index):
        if self.on_last and index == len(self) - 1:
            self.on_last()
        return Image.fromarray(self.pixels[index])

    name = subset = fingerprint = None


def loader(images=None, view="train", workers=0, masks=None, device="cpu", **settings):
    """It leaves pixels in the range 0 to 255."""
    settings = DatasetSettings(**{"image_size": SIZE, "crop": "resized"} | settings)
    common = {"mean": [0] * 3, "std": [1 / 255] * 3, "seed": 1, "device": device}
    return make_loader(
        images or Pictures(), settings, view=view, workers=workers, masks=masks, **common
    )


def assert_pixels(found, image):
    torch.testing.assert_close(found, classic.pil_to_tensor(image).float(), rtol=0, atol=2)


@pytest.mark.parametrize("crop", ["resized", "window"])
@pytest.mark.parametrize("squash", [False, True])
def test_the_test_view_is_torchvisions_resize_and_centre_crop(crop, squash):
    (batch,) = loader(view="test", crop=crop, squash=squash).batches(ALL, 0)
    for index, found in enumerate(batch.images):
        resized = classic.resize(Pictures().load(index), [16, 16] if squash else 16)
        assert_pixels(found, classic.center_crop(resized, SIZE))


@pytest.mark.parametrize("interpolation", ["nearest", "bilinear", "bicubic"])
@pytest.mark.parametrize(
    ("stored", "resized"), [((31, 31), (24, 24)), ((61, 19), (25, 8)), ((29, 493), (24, 408))]
)
def test_an_oblong_test_view_is_the_centre_of_the_least_cover(interpolation, stored, resized):
    images = Pictures([np.random.default_rng(0).integers(0, 256, (*stored, 3), np.uint8)])
    ours = loader(images, "test", image_size=[21, 7], interpolation=interpolation)
    (batch,) = ours.batches([np.arange(1)], 0)
    cover = classic.resize(images.load(0), resized, classic.InterpolationMode(interpolation))
    assert_pixels(batch.images[0], classic.center_crop(cover, [21, 7]))


@pytest.mark.parametrize("crop", ["pad", "resized", "window"])
def test_the_whole_view_is_squashed(crop):
    (batch,) = loader(view="whole", crop=crop).batches(ALL, 0)
    for index, found in enumerate(batch.images):
        assert_pixels(found, classic.resize(Pictures().load(index), [SIZE, SIZE]))


@pytest.mark.parametrize("crop", ["resized", "window"])
def test_the_training_view_is_torchvisions_at_the_drawn_box(crop):
    ours = loader(crop=crop)
    (batch,) = ours.batches(ALL, 2)
    for index, (down, across, flip) in enumerate(ours.transform.placements(2, len(SHAPES))):
        rows, columns = ours.transform.crop(*SHAPES[index], down, across, 2, index)
        image = ours.images.load(index)
        image = classic.resize(image, 16) if crop == "window" else image
        box = (rows.start, columns.start, rows.length, columns.length)
        image = classic.resized_crop(image, *box, [SIZE, SIZE])
        assert_pixels(batch.images[index], classic.hflip(image) if flip else image)


@pytest.mark.parametrize("view", ["train", "test", "whole"])
@pytest.mark.parametrize("crop", ["pad", "resized", "window"])
@pytest.mark.parametrize(("size", "mode"), [(56, "constant"), ([48, 80], "reflect")])
def test_a_mask_stays_on_its_pixels(view, crop, size, mode):
    painted = [(60 * mask).repeat(24, 0).repeat(60, 1)[..., None].repeat(3, 2) for mask in MASKS]
    settings = {"view": view, "crop": crop, "image_size": size, "padding": 20, "padding_mode": mode}
    (batch,) = loader(Pictures(painted), masks=MASKS, **settings).batches(ALL, 0)
    assert batch.masks.dtype == torch.uint8
    # Resampling blends the cells' edges, so compare where a pixel and its neighbours agree.
    red = batch.images[:, 0]
    flat = torch.max_pool2d(red, 3, 1, 1) == -torch.max_pool2d(-red, 3, 1, 1)
    assert flat.float().mean() > 0.6
    assert torch.equal(red[flat], 60.0 * batch.masks[flat])
    assert ((red - 60.0 * batch.masks).abs() < 31).float().mean() > 0.96


@pytest.mark.parametrize("workers", [1, 3])
def test_workers_order_and_abandoned_epochs_change_nothing(workers):
    settings = {"masks": MASKS, "color_jitter": 0.4, "lighting": 0.1}
    state = torch.get_rng_state()
    (whole,) = loader(**settings).batches(ALL, 1)
    with closing(loader(workers=workers, **settings)) as ours:
        abandoned = ours.batches([np.arange(2)] * 30, 0)
        next(abandoned)
        started = children()
        order = np.split(np.random.default_rng(0).integers(0, 21, 200), [1, 1, 10, 150])
        found = list(ours.batches(order, 1))
        assert children() == started
        with pytest.raises(RuntimeError, match="ended by a later call"):
            next(abandoned)
    for batch, indices in zip(found, order, strict=True):
        assert batch.labels.tolist() == batch.indices.tolist() == indices.tolist()
        assert torch.equal(batch.images, whole.images[indices])
        assert torch.equal(batch.masks, whole.masks[indices])
        assert batch.images.is_contiguous(memory_format=torch.channels_last)
    assert torch.equal(torch.get_rng_state(), state)


def children():
    return {process.pid for process in multiprocessing.active_children()}


def bad_file():
    raise FeatmixError("a/b.jpg is truncated.")


@pytest.mark.parametrize("workers", [0, 2])
def test_a_bad_file_gives_its_own_message_at_its_own_batch(workers):
    with closing(loader(Pictures(on_last=bad_file), workers=workers)) as ours:
        batches = ours.batches(np.split(ALL[0], 3), 0)
        assert len([next(batches), next(batches)]) == 2
        with pytest.raises(FeatmixError) as caught:
            next(batches)
        assert str(caught.value) == "a/b.jpg is truncated."
        assert len(list(ours.batches([np.arange(3)], 0))) == 1


@pytest.mark.parametrize(
    ("fail", "error", "message"),
    [(lambda: 1 / 0, RuntimeError, "ZeroDivision"), (lambda: os._exit(7), FeatmixError, "code 7")],
)
def test_a_failing_worker_is_reported(fail, error, message):
    with closing(loader(Pictures(on_last=fail), workers=2)) as ours:
        with pytest.raises(error, match=message):
            list(ours.batches(ALL, 0))
        assert len(list(ours.batches([np.arange(3)], 0))) == 1


def test_a_killed_worker_is_reported_by_the_loader_and_not_in_the_middle_of_a_step():
    before = children()
    with closing(loader(workers=2)) as ours:
        batches = ours.batches([np.arange(8)] * 20, 0)
        next(batches)
        worker = min(children() - before)
        os.kill(worker, signal.SIGKILL)
        time.sleep(0.5)  # the step, in which a SIGCHLD handler would raise
        with pytest.raises(FeatmixError, match="code -9"):
            list(batches)


def test_workers_outlive_stop_signals_but_not_close_or_their_loader():
    before = children()
    ours = loader(Pictures(on_last=lambda: time.sleep(1000)), workers=2)
    batches = ours.batches([np.arange(8)] * 20 + ALL, 0)
    next(batches)
    for worker in children() - before:
        for stop in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR2):
            os.kill(worker, stop)
    assert len([next(batches) for _ in range(19)]) == 19
    assert len(children() - before) == 2
    ours.close()  # with a worker stuck in its last job
    assert children() <= before
    assert len(list(ours.batches([np.arange(3)], 0))) == 1
    del ours, batches
    gc.collect()
    assert children() <= before


@pytest.mark.parametrize(
    "end", [lambda: os.kill(os.getpid(), signal.SIGKILL), _exit_function], ids=["killed", "exits"]
)
def test_workers_end_with_their_parent(end):
    def parent():
        torch.set_num_threads(1)
        ours = loader(workers=2)
        list(ours.batches(ALL, 0))
        held.send(len(children()))
        end()

    # The pipe reads as ended only when the parent and both workers have let go of it.
    watched, held = multiprocessing.Pipe(duplex=False)
    process = multiprocessing.get_context("fork").Process(target=parent)
    process.start()
    held.close()
    assert watched.recv() == 2
    assert wait([watched], timeout=60)
    with pytest.raises(EOFError):
        watched.recv()
    process.join()


@pytest.mark.gpu
def test_on_a_gpu_batches_match_and_never_wait():
    order = np.split(np.arange(210) % 21, 30)
    with closing(loader(workers=2, masks=MASKS, device="cuda")) as ours:
        batches = ours.batches(order, 0)
        found = [next(batches)]
        torch.cuda.set_sync_debug_mode("error")
        try:
            found += batches
        finally:
            torch.cuda.set_sync_debug_mode("default")
    for batch, on_cpu in zip(found, loader(masks=MASKS).batches(order, 0), strict=True):
        torch.testing.assert_close(batch.images.cpu(), on_cpu.images)
        assert torch.equal(batch.masks.cpu(), on_cpu.masks)
