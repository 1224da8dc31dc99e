import numpy as np
import pytest

from featmix.data.catalog import read_dataset
from featmix.data.dataset import annotations
from featmix.data.settings import DatasetSettings
from featmix.errors import FeatmixError
from tests.data import copies
from tests.data.copies import edit, opened, write_lines


@pytest.mark.parametrize("below", ["", "CUB_200_2011", "cub/CUB_200_2011/CUB_200_2011"])
def test_the_lists_decide(tmp_path, below):
    folder = copies.cub(tmp_path / below)
    copies.write_image(folder / "images" / copies.BIRDS[0] / "bird 1_rgb.jpg")
    copies.litter(tmp_path)
    dataset = opened("cub", tmp_path)
    assert (len(dataset.train), dataset.classes) == (9, list(copies.BIRDS))
    assert copies.names(dataset.test) == [
        "001.Albatross/bird 4.jpg",
        "002.Auklet/bird 8.jpg",
        "003.Blackbird/bird 12.jpg",
    ]
    copies.assert_labels_match_images(dataset)


@pytest.mark.parametrize("how", copies.RESAVED)
def test_resaved_lists_give_the_same_set(tmp_path, how):
    for image in copies.cub(tmp_path).rglob("*.jpg"):
        image.rename(image.with_name(image.name.replace(" ", "_")))
        edit(tmp_path / "images.txt", image.name, image.name.replace(" ", "_"))
    clean = opened("cub", tmp_path)
    copies.resave(tmp_path.glob("*.txt"), how)
    dataset = opened("cub", tmp_path)
    assert (dataset.fingerprint(), dataset.classes) == (clean.fingerprint(), clean.classes)


def test_lists_are_joined_by_id_and_may_use_backslashes(tmp_path):
    clean = opened("cub", copies.cub(tmp_path)).fingerprint()
    for name in ("images.txt", "train_test_split.txt", "classes.txt"):
        lines = (tmp_path / name).read_text().replace("/", "\\").splitlines()
        write_lines(tmp_path / name, lines[::-1])
    assert opened("cub", tmp_path).fingerprint() == clean


def test_a_subset_of_the_classes_is_numbered_by_its_class_list(tmp_path):
    lines = (copies.cub(tmp_path) / "images.txt").read_text().splitlines()
    write_lines(tmp_path / "images.txt", lines[4:])
    assert opened("cub", tmp_path).test.labels.tolist() == [1, 2]
    edit(tmp_path / "classes.txt", "1 001.Albatross", "")
    assert opened("cub", tmp_path).test.labels.tolist() == [0, 1]


@pytest.mark.parametrize(
    ("file", "old", "new", "message"),
    [
        ("image_class_labels.txt", "\n5 2", "\n5 1", "belong to other images"),
        ("image_class_labels.txt", "1 1", "1 0", "class 0, which is not in"),
        ("image_class_labels.txt", "\n5 2", "", "no line for image 5"),
        ("train_test_split.txt", "\n5 1", "", "no line for image 5"),
        ("train_test_split.txt", "\n5 1", "\n5 2", "1 is train"),
        ("train_test_split.txt", "\n5 1", "\n5", "line 5: expected `ID IS_TRAIN`"),
        ("train_test_split.txt", "\n5 1", "\n5 1\n5 0", "line 6: 5 is listed twice"),
        ("images.txt", "bird 4", "bird 3", "bird 3.jpg twice"),
        ("images.txt", "1 ", "id path\n1 ", "line 1: expected `ID PATH`"),
    ],
)
def test_lists_that_disagree_are_refused(tmp_path, file, old, new, message):
    edit(copies.cub(tmp_path) / file, old, new)
    with pytest.raises(FeatmixError, match=f"{file}.*{message}"):
        opened("cub", tmp_path)


def test_an_empty_split_is_refused(tmp_path):
    write_lines(copies.cub(tmp_path) / "train_test_split.txt", (f"{i} 1" for i in range(1, 13)))
    with pytest.raises(FeatmixError, match="no test images"):
        opened("cub", tmp_path)


def test_a_list_that_cannot_be_read_is_named(tmp_path):
    (copies.cub(tmp_path) / "classes.txt").write_text("1 a", encoding="utf-16")
    with pytest.raises(FeatmixError, match=r"classes\.txt is not UTF-8"):
        opened("cub", tmp_path)
    (tmp_path / "images.txt").unlink()
    with pytest.raises(FeatmixError, match=r"images\.txt is missing"):
        opened("cub", tmp_path)


@pytest.mark.parametrize("image", [1, 4])
def test_a_missing_or_empty_image_is_found_before_training(tmp_path, image):
    path = copies.cub(tmp_path) / "images" / copies.BIRDS[0] / f"bird {image}.jpg"
    path.write_bytes(b"")
    with pytest.raises(FeatmixError, match=rf"bird {image}\.jpg: it is empty"):
        opened("cub", tmp_path)
    path.unlink()
    with pytest.raises(FeatmixError, match=rf"bird {image}\.jpg: it is missing"):
        opened("cub", tmp_path)


def test_boxes_and_visible_parts_are_fractions(tmp_path):
    dataset = opened("cub", copies.cub(tmp_path))
    assert annotations(dataset) is None
    write_lines(tmp_path / "bounding_boxes.txt", ["1 2.0 1.0 10.0 4.0", "2 0 0 21 10"])
    write_lines(tmp_path / "parts" / "part_locs.txt", ["1 1 0 0 0", "1 2 5.0 8.0 1", "2 1 0 0 0"])
    found = annotations(dataset)
    assert list(found) == copies.names(dataset.train)
    first, second, third, *_ = found.values()
    np.testing.assert_allclose(first.box, [0.1, 0.1, 0.6, 0.5])
    np.testing.assert_allclose(first.parts, [[0.25, 0.8]])
    assert first.part_ids.tolist() == [2]
    assert (second.box.tolist(), second.parts.shape) == ([0, 0, 1, 1], (0, 2))
    assert third == (None, None, None)


def test_the_boxes_of_a_scaled_down_copy_are_not_used(tmp_path, capsys):
    write_lines(copies.cub(tmp_path) / "bounding_boxes.txt", ["1 60 27 325 304"])
    assert annotations(opened("cub", tmp_path)) is None
    assert "resized" in capsys.readouterr().err


def test_the_official_lists_give_the_official_counts(real_data):
    dataset = read_dataset(DatasetSettings(name="cub", root=str(real_data / "annotations")))
    assert (dataset.counts(), dataset.shortfalls) == ((5994, 5794, 200), [])
