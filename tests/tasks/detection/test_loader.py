from contextlib import closing

import numpy as np
import pytest
import torch
from PIL import Image

from featmix.tasks.detection.task import Detection
from featmix.tasks.detection.voc import VocSettings
from tests.data.copies import opened, write_lines
from tests.tasks import scenes
from tests.tasks.tiny_tasks import task_loader


@pytest.fixture
def data(tmp_path):
    return scenes.voc(tmp_path)


def batch_of(data, view, indices, epoch=0, workers=0):
    images, settings = opened("voc", data).train, VocSettings(name="voc", image_size=60)
    loader = task_loader(Detection(), settings, images, view, workers=workers)
    with closing(loader):
        (batch,) = loader.batches([np.array(indices)], epoch)
    return batch


@pytest.mark.parametrize("resized_copy", [False, True])
def test_boxes_follow_their_objects_through_scale_and_flip(data, resized_copy):
    for path in data.rglob("*.jpg") if resized_copy else ():
        Image.open(path).resize((96, 64), Image.Resampling.NEAREST).save(path, "PNG")
    flipped, heights = set(), set()
    for epoch in range(4):
        batch = batch_of(data, "train", range(5), epoch)
        for image, objects in zip(batch.images, batch.objects, strict=True):
            rows, columns = (image[0] > 0).nonzero().T
            seen = [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]
            np.testing.assert_allclose(objects.boxes[0], seen, atol=0.55)
            height, width = objects.size
            assert not image[:, height:].any() and not image[:, :, width:].any()
            flipped.add(bool(objects.boxes[0, 0] > width / 2))
            heights.add(height)
    assert flipped == {False, True} and len(heights) > 5 and 36 <= min(heights) < max(heights) <= 60


def test_a_test_image_has_the_short_side_unless_its_long_side_would_pass_five_thirds(data):
    Image.new("RGB", (200, 20)).save(data / "VOC2007/JPEGImages/000007.jpg")
    write_lines(data / "VOC2007/Annotations/000007.xml", scenes.annotation([], (200, 20)))
    batch = batch_of(data, "test", [0, 1])
    assert [each.size for each in batch.objects] == [(60, 90), (10, 100)]
    assert batch.images.shape == (2, 3, 64, 128) and batch.objects[1].boxes.shape == (0, 4)


def test_an_image_does_not_depend_on_its_batch_or_the_threads(data):
    alone, together = batch_of(data, "train", [3]), batch_of(data, "train", [0, 3], workers=2)
    height, width = alone.objects[0].size
    assert torch.equal(alone.images[0, :, :height, :width], together.images[1, :, :height, :width])
    assert torch.equal(alone.objects[0].boxes, together.objects[1].boxes)
