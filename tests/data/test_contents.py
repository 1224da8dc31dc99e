import os
import shutil

import numpy as np
import pytest
from PIL import Image

from featmix.data.images import FileImages
from tests.data import copies
from tests.data.copies import opened


def bitmaps(root):
    """Files of one size and one date, all different."""
    for number in range(12):
        path = root / ("train", "test")[number % 2] / "ab"[number // 6] / f"{number:02}.bmp"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (4, 4), (number, 0, 0)).save(path)
        os.utime(path, (1e9, 1e9))
    return root


def swap(root):
    first, second, spare = root / "test/a/03.bmp", root / "test/b/09.bmp", root / "spare"
    first.rename(spare)
    second.rename(first)
    spare.rename(second)


@pytest.fixture
def reads(monkeypatch):
    """The files that were read for a digest. New files are trusted at once."""
    paths, inspect = [], FileImages.inspect
    monkeypatch.setattr("featmix.data.cache.SETTLED_AFTER_NS", 0)
    monkeypatch.setattr(
        FileImages, "inspect", lambda self, file: paths.append(file.name) or inspect(self, file)
    )
    return paths


def test_a_copy_has_the_same_contents(tmp_path):
    contents = opened("folder", bitmaps(tmp_path / "a")).contents()
    shutil.copytree(tmp_path / "a", tmp_path / "b", copy_function=shutil.copy)
    assert opened("folder", tmp_path / "b").contents() == contents
    assert len({contents["train"], contents["test"]}) == 2
    assert opened("digits", tmp_path).contents() == {}


def test_a_swap_that_keeps_sizes_and_mtimes_is_seen(tmp_path):
    before = opened("folder", bitmaps(tmp_path)).contents()
    swap(tmp_path)
    after = opened("folder", tmp_path).contents()
    assert after["train"] == before["train"] and after["test"] != before["test"]


def test_only_changed_files_are_read_again(tmp_path, reads):
    dataset = opened("folder", bitmaps(tmp_path))
    part = dataset.test.subset(np.array([4, 1])).contents()
    before = dataset.contents()
    assert len(reads) == 12
    dataset = opened("folder", tmp_path)
    assert (dataset.contents(), dataset.test.subset(np.array([4, 1])).contents()) == (before, part)
    assert len(reads) == 12
    Image.new("RGB", (4, 4), "blue").save(tmp_path / "test/a/03.bmp")
    assert opened("folder", tmp_path).contents()["test"] != before["test"]
    assert reads[12:] == [f"{tmp_path}/test/a/03.bmp"]


def test_a_damaged_or_unwritable_cache_changes_nothing(tmp_path, monkeypatch, reads):
    monkeypatch.setenv("FEATMIX_CACHE", str(tmp_path / "cache"))
    dataset = opened("folder", bitmaps(tmp_path / "set"))
    before, records = dataset.contents(), list((tmp_path / "cache").rglob("*.npz"))
    for path in records:
        path.write_bytes(path.read_bytes()[:-30])
    assert opened("folder", tmp_path / "set").contents() == before
    monkeypatch.setenv("FEATMIX_CACHE", str(records[0]))
    reads.clear()
    dataset = opened("folder", tmp_path / "set")
    assert dataset.contents() == dataset.contents() == before
    assert len(reads) == 12


def test_detection_has_contents(task_data):
    assert opened("voc", task_data).contents().keys() == {"train", "test"}


def test_only_a_large_official_split_goes_unread(tmp_path, monkeypatch, reads):
    monkeypatch.setattr("featmix.data.images.MAX_OFFICIAL_FILES", 5)
    assert opened("folder", bitmaps(tmp_path / "own")).contents().keys() == {"train", "test"}
    reads.clear()
    assert opened("cub", copies.cub(tmp_path / "cub")).contents().keys() == {"test"}
    assert len(reads) == 3
