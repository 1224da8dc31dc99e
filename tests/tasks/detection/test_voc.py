import shutil

import numpy as np
import pytest
from PIL import Image

from featmix.data.check import check_dataset
from featmix.data.splits import without_seen
from featmix.errors import FeatmixError
from featmix.tasks.detection.voc import CLASSES, VocSettings
from tests.data import copies
from tests.data.copies import edit, opened, write_lines
from tests.tasks import scenes

FIRST = "VOC2007/Annotations/000005.xml"


@pytest.fixture
def data(tmp_path):
    return scenes.voc(tmp_path / "VOCdevkit")


def test_the_usual_sets_are_07_and_12_against_07_test(data):
    for root in (data, data.parent):
        dataset = opened("voc", root)
        assert copies.names(dataset.train)[1:3] == ["000007.jpg", "2008_000008.jpg"]
        assert copies.names(dataset.test) == ["000001.jpg", "000002.jpg"]
        assert dataset.counts() == (5, 2, 2) and dataset.official == (16551, 4952, 20)
        assert not dataset.notes


def test_archives_that_were_unpacked_apart_give_the_same_set(data, tmp_path):
    apart = tmp_path / "apart"
    for archive, year, without in (
        ("VOCtrainval_06-Nov-2007", "VOC2007", "test.txt"),
        ("VOCtest_06-Nov-2007", "VOC2007", "trainval.txt"),
        ("VOCtrainval_11-May-2012", "VOC2012", "test.txt"),
    ):
        target = apart / archive / "VOCdevkit" / year
        shutil.copytree(data / year, target, ignore=shutil.ignore_patterns(without))
    assert opened("voc", apart).fingerprint() == opened("voc", data).fingerprint()


@pytest.mark.parametrize(
    ("year", "layout"),
    [
        ("VOC2007", "2007/trainval for training, 2007/test for testing"),
        ("VOC2012", "2012/train for training, 2012/val for testing"),
    ],
)
def test_one_year_alone_is_used_and_marked_as_short(data, tmp_path, year, layout):
    dataset = opened("voc", shutil.copytree(data / year, tmp_path / "renamed"))
    assert dataset.layout == layout and dataset.announces_layout
    assert "16,551" in dataset.shortfalls[0]


def test_chosen_splits(data):
    dataset = opened("voc", data, train_split="2012/trainval", test_split="2012/val")
    assert dataset.official == (11540, 5823, 20)
    with pytest.raises(FeatmixError, match="No test image can be scored"):
        without_seen(dataset)
    same = opened("voc", data, train_split="2012/val", test_split="2012/val")
    assert len(without_seen(same).test) == 1 and "training images" in same.shortfalls[0]
    for split, message in (
        ("2012/train+2012/trainval", "2008_000008.jpg is listed twice"),
        ("2012/test", "no VOC2012/ImageSets/Main/test.txt"),
    ):
        with pytest.raises(FeatmixError, match=message):
            opened("voc", data, train_split=split)


def test_a_box_counts_from_one_and_includes_both_ends(data):
    head = "<part><name>head</name><bndbox><xmin>1</xmin></bndbox></part><name>person"
    objects = [("person", (1, 1, 48, 32), 1), ("bus", (13, 9, 13, 9), 0)]
    write_lines(data / FIRST, scenes.annotation(objects))
    edit(data / FIRST, "<name>person", head)
    boxes = opened("voc", data).train.boxes[0]
    np.testing.assert_allclose(boxes.corners * (48, 32, 48, 32), [(0, 0, 48, 32), (12, 8, 13, 9)])
    assert [CLASSES[label] for label in boxes.classes] == ["person", "bus"]
    assert boxes.difficult.tolist() == [True, False]


@pytest.mark.parametrize("how", copies.RESAVED)
def test_resaved_files_give_the_same_set(data, how):
    clean = opened("voc", data).fingerprint()
    copies.resave([*data.rglob("*.txt"), *data.rglob("*.xml")], how)
    assert opened("voc", data).fingerprint() == clean


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("<name>cat", "<name> Cat "),
        ("<xmin>3", "<xmin>3.0"),
        ("<difficult>0</difficult>", ""),
        ("<width>48", "<width>0"),
    ],
)
def test_what_labelling_tools_write_gives_the_same_set(data, old, new):
    clean = opened("voc", data).fingerprint()
    edit(data / FIRST, old, new)
    assert opened("voc", data).fingerprint() == clean


@pytest.mark.parametrize(("old", "new"), [("cat", "cow"), (">3<", ">4<"), (">0<", ">1<")])
def test_another_annotation_is_another_set(data, old, new):
    clean = opened("voc", data).fingerprint()
    edit(data / FIRST, old, new)
    assert opened("voc", data).fingerprint() != clean


@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [
        ("cat", "airplane", "'airplane' is none of VOC's 20 classes"),
        ("<xmin>3", "<xmin>30", r"the box \(30, 5, 20, 28\) is empty"),
        ("<xmax>20", "<xmax>200", "not inside 48 × 32"),
        ("<xmin>3", "<xmin>3,5", "holds '3,5', not a number"),
        ("<xmin>3", "<xmin>nan", "not a number"),
        ("<xmin>3</xmin>", "", "<bndbox/xmin> holds ''"),
        ("</annotation>", "", "not well-formed XML"),
        pytest.param("</annotation>", " " * (10 << 20), "limit of 10 MiB", id="large"),
    ],
)
def test_an_invalid_annotation_is_named_with_its_error(data, old, new, reason):
    edit(data / FIRST, old, new)
    with pytest.raises(FeatmixError, match=f"000005.xml: .*{reason}"):
        opened("voc", data)


def test_a_class_list_is_not_taken_for_a_split(data):
    write_lines(data / "VOC2007/ImageSets/Main/cat_train.txt", ["000005  1", "000007 -1"])
    with pytest.raises(FeatmixError, match="one image's name a line"):
        opened("voc", data, train_split="2007/cat_train")


def test_the_check_lists_every_invalid_file(data):
    (data / FIRST).unlink()
    Image.new("RGB", (32, 48)).save(data / "VOC2007/JPEGImages/000001.jpg")
    Image.new("RGB", (24, 16)).save(data / "VOC2007/JPEGImages/000002.jpg")  # resized: sound
    missing, turned = check_dataset(VocSettings(name="voc", root=str(data))).problems
    assert missing.endswith("000005.xml: it is missing")
    assert turned.endswith("000001.jpg: it is 32 × 48 pixels, but its boxes were drawn on 48 × 32")


def test_the_real_sample(real_data):
    dataset = opened("voc", real_data)
    assert dataset.counts() == (70, 30, 20)
    texts = [path.read_text() for path in real_data.glob("VOCdevkit/*/Annotations/*.xml")]
    boxes = [*dataset.train.boxes, *dataset.test.boxes]
    assert sum(len(each.classes) for each in boxes) == "".join(texts).count("<object>")
    assert sum(each.difficult.sum() for each in boxes) == "".join(texts).count("<difficult>1")
