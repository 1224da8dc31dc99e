from contextlib import closing

import numpy as np
import pytest
import torch

from featmix.data.check import check_dataset
from featmix.data.settings import DatasetSettings
from featmix.errors import FeatmixError
from featmix.tasks.shapes.modelnet import TEN
from featmix.tasks.shapes.task import MeshSettings, Shapes
from tests.data import copies
from tests.data.copies import opened, write_lines
from tests.tasks import scenes
from tests.tasks.tiny_tasks import task_loader


@pytest.fixture
def data(tmp_path):
    return scenes.modelnet(tmp_path / "ModelNet10")


def points(shapes, view, indices, *, seed=0, epoch=0, workers=0):
    with closing(task_loader(Shapes(), MeshSettings(points=32), shapes, view, seed, workers)) as it:
        (batch,) = it.batches([np.array(indices)], epoch)
    assert batch.labels.tolist() == shapes.labels[indices].tolist()
    return batch.images


def test_classes_and_splits_come_from_the_folders(data):
    for root in (data, data.parent):
        dataset = opened("modelnet10", root)
        assert dataset.classes == ["bed", "dresser", "table"]
        assert dataset.train.labels.tolist() == [0] * 4 + [1] * 4 + [2] * 4
        assert copies.names(dataset.test)[2] == "dresser/test/dresser_0004.off"
        assert "3,991" in dataset.shortfalls[0]


def test_junk_and_line_ends_leave_the_set_as_it_is(data):
    clean = opened("modelnet10", data).fingerprint()
    copies.resave(data.rglob("*.off"), "crlf")
    for junk in ("bed/train/._bed_0000.off", "bed/train/.DS_Store", "__MACOSX/train/x.off"):
        write_lines(data / junk, ["junk"])
    assert opened("modelnet10", data).fingerprint() == clean
    write_lines(data / "bed/train/bed_0000.off", [scenes.cuboid((1, 1, 1))])
    assert opened("modelnet10", data).fingerprint() != clean


def test_one_set_does_not_pass_for_the_other(data):
    for name in TEN:
        write_lines(data / name / "train" / "a.off", [scenes.cuboid()])
    with pytest.raises(FeatmixError, match="Use dataset=modelnet10"):
        opened("modelnet40", data)
    write_lines(data / "airplane" / "train" / "a.off", [scenes.cuboid()])
    with pytest.raises(FeatmixError, match="11 classes"):
        opened("modelnet10", data)


def test_a_copy_of_points_is_told_from_one_of_meshes(tmp_path):
    write_lines(tmp_path / "modelnet40" / "bed" / "bed_0001.txt", ["0,0,0"])
    with pytest.raises(FeatmixError, match="points in place of meshes"):
        opened("modelnet40", tmp_path)


def test_the_check_lists_every_damaged_mesh(data):
    damaged = [data / "bed/train/bed_0001.off", data / "table/test/table_0005.off"]
    for path in damaged:
        path.write_text(scenes.cuboid()[:60])
    report = check_dataset(DatasetSettings(name="modelnet10", root=str(data)))
    assert [problem.partition(": ")[0] for problem in report.problems] == list(map(str, damaged))


def test_training_points_depend_on_seed_epoch_and_shape_alone(data):
    shapes = opened("modelnet10", data).train
    first = points(shapes, "train", [0, 5, 9])
    assert first.shape == (3, 32, 3) and first.abs().max() < 1
    assert torch.equal(points(shapes, "train", [9, 0], workers=3), first[[2, 0]])
    for other in ({"seed": 1}, {"epoch": 1}):
        assert not torch.equal(points(shapes, "train", [0, 5, 9], **other), first)


def test_every_run_is_tested_on_the_same_points(data):
    shapes = opened("modelnet10", data).test
    later = points(shapes.subset(np.array([4])), "test", [0], seed=1, epoch=7)
    assert torch.equal(later, points(shapes, "test", [4]))


def test_the_real_sample(real_data):
    dataset = opened("modelnet10", real_data)
    assert dataset.counts() == (320, 120, 10) and set(dataset.classes) == TEN
    assert 0.9 < points(dataset.test, "test", [0, 60, 119]).abs().max() < 1
