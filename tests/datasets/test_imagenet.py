import os
import re
import shutil

import pytest

from featmix.errors import FeatmixError
from tests.data import copies
from tests.data.copies import WNIDS, edit, opened

SOLUTION = "LOC_val_solution.csv"
FIRST = "ILSVRC2012_val_00000001.JPEG"


def assert_is_whole(dataset):
    assert dataset.classes == sorted(WNIDS)
    assert (len(dataset.train), dataset.test.labels.tolist()) == (6, [0, 0, 1, 2])
    copies.assert_labels_match_images(dataset)


@pytest.mark.parametrize("flat", [False, True])
@pytest.mark.parametrize("below", ["", "imagenet", "ImageNet-1K/ILSVRC2012"])
def test_layouts(tmp_path, below, flat):
    copies.imagenet(tmp_path / below, flat)
    copies.litter(tmp_path)
    dataset = opened("imagenet", tmp_path)
    assert_is_whole(dataset)
    assert ("flat" in dataset.layout) == flat


def test_kaggles_layout_from_any_of_its_folders(tmp_path):
    images = copies.imagenet(tmp_path / "imagenet/ILSVRC/Data/CLS-LOC", flat=True)
    (images / SOLUTION).rename(tmp_path / "imagenet" / SOLUTION)
    (tmp_path / "imagenet/ILSVRC/Annotations/CLS-LOC/train").mkdir(parents=True)
    copies.write_image(images / "test" / "unlabelled.JPEG")
    for root in (images, *images.parents[:4]):
        assert_is_whole(opened("imagenet", root))


@pytest.mark.parametrize(
    "moves",
    [
        [("train", "ILSVRC2012_img_train"), ("val", "ILSVRC2012_img_val")],
        [("val", "moving"), ("moving", "val/images")],
        [("val", "moving"), ("moving", "val/val")],
        [(f"val/{FIRST}", f"val/{WNIDS[2]}/{FIRST}")],
        [(SOLUTION, f"val/{SOLUTION}")],
    ],
)
def test_rearranged_copies(tmp_path, moves):
    copies.imagenet(tmp_path, flat=True)
    for old, new in moves:
        os.renames(tmp_path / old, tmp_path / new)
    assert_is_whole(opened("imagenet", tmp_path))


@pytest.mark.parametrize(
    "change",
    [
        *copies.RESAVED.values(),
        lambda text: text.replace(",", ";"),
        lambda text: text.replace(",", "\t"),
        lambda text: "Validation labels\n\n" + text + ",\n",
        lambda text: re.sub(r"(.+),(.+)", r'"\2","\1"', text),
        lambda text: re.sub(r"(.+)", r"0,\1", text),
        lambda text: re.sub(r"(\d),", r"\1.JPEG,", text),
    ],
)
def test_the_csv_as_people_save_it(tmp_path, change):
    file = copies.imagenet(tmp_path, flat=True) / SOLUTION
    file.write_bytes(change(file.read_text()).encode())
    assert_is_whole(opened("imagenet", tmp_path))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("ImageId", "Id", "lacks the header"),
        ("00000001", "00000009", f"no label for .*{FIRST}"),
        ("ILSVRC2012_val_00000002", "", "line 3"),
        ("00000002", "00000001", "two different labels"),
        (f"{WNIDS[2]} 1 2 3 4 {WNIDS[2]}", "490", "line 2"),
        (WNIDS[2], WNIDS[1], "line 2"),
    ],
)
def test_an_invalid_csv_is_refused(tmp_path, old, new, message):
    edit(copies.imagenet(tmp_path, flat=True) / SOLUTION, old, new)
    with pytest.raises(FeatmixError, match=message):
        opened("imagenet", tmp_path)


@pytest.mark.parametrize("val", ["val", "val/images", "val/490"])
def test_a_val_without_labels_is_refused_with_the_remedy(tmp_path, val):
    copies.class_folders(tmp_path / "train", WNIDS)
    copies.write_image(tmp_path / val / FIRST)
    copies.write_lines(tmp_path / "ILSVRC2012_validation_ground_truth.txt", ["490"])
    with pytest.raises(FeatmixError, match=f"without labels.*{SOLUTION}"):
        opened("imagenet", tmp_path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda root: (root / "val" / FIRST).unlink(), f"{FIRST}: it is missing"),
        (
            lambda root: copies.write_image(root / "val" / WNIDS[0] / FIRST),
            f"is {WNIDS[2]} according",
        ),
        (lambda root: copies.write_image(root / "val" / WNIDS[2] / FIRST), "one image twice"),
        (lambda root: (root / "train" / "n01443537.tar").touch(), "still packed"),
        (lambda root: copies.write_image(root / "train" / "490" / "a.JPEG"), "not named by a WNID"),
        (lambda root: copies.write_image(root / "train" / "a.JPEG"), "outside any class folder"),
        (lambda root: shutil.rmtree(root / "val"), "no val/"),
    ],
)
def test_invalid_trees_are_refused(tmp_path, change, message):
    change(copies.imagenet(tmp_path, flat=True))
    with pytest.raises(FeatmixError, match=message):
        opened("imagenet", tmp_path)


@pytest.mark.parametrize(("split", "flat"), [("train", False), ("val", False), ("train", True)])
def test_a_class_missing_from_one_split_shifts_no_label(tmp_path, capsys, split, flat):
    shutil.rmtree(copies.imagenet(tmp_path, flat) / split / WNIDS[0])
    dataset = opened("imagenet", tmp_path)
    assert dataset.classes == list(WNIDS)
    copies.assert_labels_match_images(dataset)
    assert ("without training images" in capsys.readouterr().err) == (split == "train")


def test_a_subset_of_the_classes_may_keep_the_whole_csv(tmp_path):
    file = copies.imagenet(tmp_path, flat=True) / SOLUTION
    file.write_text(file.read_text() + "ILSVRC2012_val_00000005,n01443537 1 2 3 4\n")
    assert_is_whole(opened("imagenet", tmp_path))
