import shutil

import pytest
from PIL import Image

from featmix.data import file_cache
from featmix.data.check import check_dataset
from featmix.data.dataset import Counts
from featmix.data.leaks import leak_warnings
from featmix.data.settings import DatasetSettings
from tests.data.copies import opened
from tests.data.test_contents import bitmaps


def checked(root, name="folder"):
    return check_dataset(DatasetSettings(name=name, root=str(root)))


def test_distinct_splits_pass_without_a_word(tmp_path):
    assert checked(bitmaps(tmp_path)).warnings == leak_warnings(opened("folder", tmp_path)) == []
    assert leak_warnings(opened("digits", tmp_path)) == []


def test_a_check_counts_equal_pixels_and_a_run_equal_files(tmp_path):
    shutil.copy(bitmaps(tmp_path) / "train/a/02.bmp", tmp_path / "test/b/copy.bmp")
    with Image.open(tmp_path / "train/a/04.bmp") as image:
        image.save(tmp_path / "test/b/resaved.png")
    example = "test images are training images too, such as b/copy.bmp (test) and a/02.bmp (train)."
    (warning,) = leak_warnings(opened("folder", tmp_path))
    assert warning.startswith(f"1 of the 8 {example}")
    report = checked(tmp_path)
    assert report.ok and f"Warning: 2 of the 8 {example}" in report.lines()


def test_validation_images_count_too(tmp_path):
    shutil.copytree(bitmaps(tmp_path) / "test", tmp_path / "val")
    (warning,) = leak_warnings(opened("folder", tmp_path))
    assert warning.startswith("6 of the 6 test images are validation images too")


@pytest.mark.parametrize(("copies", "warnings"), [(1, 0), (3, 1)])
def test_an_official_set_may_have_its_few_duplicates(tmp_path, copies, warnings):
    for number in range(60):
        source = "train/a/00.bmp" if number < copies else "test/a/01.bmp"
        shutil.copy(
            (tmp_path if number else bitmaps(tmp_path)) / source, tmp_path / f"test/a/x{number}.bmp"
        )
    dataset = opened("folder", tmp_path)
    dataset.official = Counts(6, 66, 2)
    assert len(leak_warnings(dataset)) == warnings


def test_a_linked_split_is_noticed_at_any_size(tmp_path, monkeypatch):
    monkeypatch.setattr(file_cache, "MAX_FILES", 2)
    shutil.rmtree(bitmaps(tmp_path) / "test")
    (tmp_path / "test").symlink_to("train")
    (warning,) = leak_warnings(opened("folder", tmp_path))
    assert warning.startswith("The test images are the training images.")
