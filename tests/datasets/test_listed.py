import json
import re
import shutil

import pytest

from featmix.errors import FeatmixError
from tests.data import copies
from tests.data.copies import edit, names, opened, write_image, write_lines

CLASSES = ["ant", "cat", "great dane"]
COUNTS = {"train": 15, "val": 3, "test": 6}


def images(folder, split, name="{n:04}.png"):
    """Each image's name and label. The splits reuse names, with other labels."""
    rows = []
    for n in range(COUNTS[split]):
        label = (n + len(split)) % 3
        rows.append((name.format(n=n, split=split, cls=CLASSES[label]), label))
        write_image(folder / rows[-1][0], label)
    return rows


def kaggle(
    root, header="file_name,label", row="{name},{cls}", splits=("train", "test"), at="{}.csv"
):
    for split in splits:
        rows = [
            row.format(name=name, stem=name[:-4], cls=CLASSES[k], k=k, n=n, split=split, hot=hot(k))
            for n, (name, k) in enumerate(images(root / split, split))
        ]
        write_lines(root / at.format(split), [header, *rows] if header else rows)
    return root


def hot(label):
    return ", ".join(str(int(label == each)) for each in range(3))


def assert_read(root, sizes=(15, 6), **settings):
    dataset = opened("folder", root, split_by="position", **settings)
    assert tuple(map(len, dataset.splits().values())) == sizes
    assert len(dataset.classes) == 3
    copies.assert_labels_match_images(dataset)
    return dataset


@pytest.mark.parametrize(
    ("header", "row", "at"),
    [
        ("file_name,label", "{name},{cls}", "{}.csv"),
        ("id,has_pet", "{stem},{k}", "{}_labels.csv"),
        ("Bild;Tier", "{stem};{cls}", "{}.csv"),
        (",Width,ClassId,Path", "{n},8,{k},{split}/{name}", "{}.csv"),
        ("id,image,label,class_name", "{n},{name},{k},{cls}", "{}.csv"),
        ("id,label", "{n},{k}.0", "{}.csv"),
        ("id,a,b,c", "{n},{hot}", "{}.csv"),
        ("id,animal,kfold", "{n},{k}.000e+00,{n}", "{}.csv"),
        ("path,label", "C:\\Users\\me\\{split}\\{name},{cls}", "{}.csv"),
        ("filename, ant, cat, great dane", "{name}, {hot}", "{}/_classes.csv"),
        ("file_name,text,label", '{name},"a photo,\nof {n}",{cls}', "{}/metadata.csv"),
        ("", '{{"file_name": "{name}", "label": {k}}}', "{}/metadata.jsonl"),
        ("", "{split}/{name} {k}", "{}.txt"),
        ("", "{name} {cls}", "{}_list.txt"),
        ("", "{cls},{name}", "{}.csv"),
        ("", "{stem},{k}", "{}.csv"),
    ],
)
def test_a_list_for_each_split(tmp_path, capsys, header, row, at):
    copies.litter(kaggle(tmp_path, header, row, at=at))
    assert_read(tmp_path)
    said = capsys.readouterr()
    assert at.format("test") in said.out and said.err == ""


@pytest.mark.parametrize(
    "change",
    [
        *copies.RESAVED.values(),
        lambda text: "sep=;\n" + text.replace(",", ";"),
        lambda text: text.replace(",", "\t"),
        lambda text: "Labels,\nMade on 3 May, by me\n,\n" + text + ",\n",
        lambda text: text.replace("\n", ",,\n"),
        lambda text: text.replace("file_name,label", "File Name,LABEL").replace(".png", ".PNG"),
        lambda text: re.sub(r"(.+),(.+)", r'"\2","\1"', text),
        lambda text: text + text,
        lambda text: "\n".join([text.split("\n")[0], *text.split("\n")[:0:-1]]),
    ],
)
def test_a_list_as_people_save_it(tmp_path, change):
    clean = assert_read(kaggle(tmp_path)).fingerprint()
    for path in tmp_path.glob("*.csv"):
        path.write_bytes(change(path.read_text()).encode())
    assert assert_read(tmp_path).fingerprint() == clean


@pytest.mark.parametrize(
    ("header", "cells", "sizes"),
    [
        ("split", ("train", "valid", "test"), (15, 3, 6)),
        ("data set", ("Training", "Training", "PublicTest"), (18, 6)),
        ("is_valid", ("False", "TRUE", "TRUE"), (15, 9)),
    ],
)
def test_a_split_column(tmp_path, header, cells, sizes):
    rows = [
        f"{name},{label},{cell}"
        for split, cell in zip(COUNTS, cells, strict=True)
        for name, label in images(tmp_path / "images", split, "{split}{n}.jpg")
    ]
    write_lines(tmp_path / "pets.csv", [f"image,label,{header}", *rows])
    assert_read(tmp_path, sizes)
    write_lines(tmp_path / "pets.csv", ["image,label,split", "train0.jpg,2,spare", *rows[1:]])
    with pytest.raises(FeatmixError, match="line 2: the column split has 'spare'"):
        opened("folder", tmp_path)


@pytest.mark.parametrize("at", ["train.csv", "labels.csv"])
@pytest.mark.parametrize(
    ("file", "header", "row"),
    [
        ("sample_submission.csv", "file_name,label", "{name},{cls}"),
        ("test_predictions.csv", "file_name,label", "{name},{cls}"),
        ("test.csv", "file_name", "{name}"),
        ("test.csv", "file_name,width", "{name},{n}"),
        ("test.csv", "file_name,label", "{name},"),
        ("test.csv", "file_name,label", "{name},cat"),
    ],
)
def test_made_up_test_labels_are_never_scored(tmp_path, capsys, at, file, header, row):
    kaggle(kaggle(tmp_path, splits=["train"], at=at), header, row, ["test"], file)
    assert all(name.startswith("train/") for name in names(assert_read(tmp_path, (12, 3)).test))
    said = capsys.readouterr()
    assert "12 training and 3 test images" in said.out and "not scored" in said.err


def test_tiny_imagenet(tmp_path):
    images(tmp_path / "train", "train", "{cls}/images/{cls}_{n}.JPEG")
    write_lines(tmp_path / "train/ant/ant_boxes.txt", ["ant_1.JPEG\t0\t0\t5\t5"])
    rows = images(tmp_path / "val/images", "val", "val_{n}.JPEG")
    lines = (f"{name}\t{CLASSES[label]}\t0\t{label}\t5\t5" for name, label in rows)
    write_lines(tmp_path / "val/val_annotations.txt", lines)
    images(tmp_path / "test/images", "test", "test_{n}.JPEG")
    assert assert_read(tmp_path, (15, 3)).classes == CLASSES


def test_food_101(tmp_path):
    for split in ("train", "test"):
        listed = [
            name[:-4] for name, _ in images(tmp_path / "images", split, "{cls}/{split}{n}.jpg")
        ]
        write_lines(tmp_path / f"meta/{split}.txt", listed)
        write_lines(tmp_path / f"meta/{split}.json", [json.dumps(listed)])
    for name in ("classes", "labels"):
        write_lines(tmp_path / f"meta/{name}.txt", CLASSES)
    assert assert_read(tmp_path).classes == CLASSES


def test_dtd_takes_its_first_partition_unless_told(tmp_path):
    parts = [images(tmp_path / "images", split, "{cls}/{split}_{n}.jpg") for split in COUNTS]
    for number, order in ((1, parts), (2, parts[::-1]), (10, parts[::-1])):
        for split, rows in zip(COUNTS, order, strict=True):
            write_lines(tmp_path / f"labels/{split}{number}.txt", (name for name, _ in rows))
    write_lines(tmp_path / "labels/labels_joint_anno.txt", [f"{parts[0][0][0]} ant cat"])
    assert "train1.txt" in assert_read(tmp_path, (15, 3, 6)).layout
    assert_read(tmp_path, (6, 15), lists=["labels/train2.txt", "labels/test2.txt"])


def test_oxford_pets(tmp_path):
    lines = {}
    for split in ("train", "test"):
        images(tmp_path / "annotations/trimaps", split, "Pet_{split}{n}.png")
        rows = images(tmp_path / "images", split, "Pet_{split}{n}.jpg")
        lines[split] = [f"{name[:-4]} {k + 9} {k // 2 + 1} {k % 2 + 1}" for name, k in rows]
    write_lines(tmp_path / "annotations/trainval.txt", lines["train"])
    write_lines(tmp_path / "annotations/test.txt", lines["test"])
    top = ["#Image CLASS-ID SPECIES BREED ID", "#ID: 1:37 Class ids"]
    write_lines(tmp_path / "annotations/list.txt", top + lines["train"] + lines["test"])
    dataset = assert_read(tmp_path)
    assert dataset.classes == ["9", "10", "11"] and dataset.test.name(0).startswith("images/")


def test_labels_in_one_list_and_splits_in_others(tmp_path):
    rows = []
    for split in ("train", "test"):
        rows += (found := images(tmp_path / "images", split, "{split}{n}.jpg"))
        write_lines(tmp_path / f"{split}.txt", (name for name, _ in found))
    write_lines(tmp_path / "labels.csv", ["image,label", *(f"{n},{k}" for n, k in rows)])
    assert_read(tmp_path)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("0000.png", "0099.png", r"0099.png: .*train.csv, line 2 lists it, but it is missing"),
        ("0003.png", "1.23E+15", "line 5 .*a spreadsheet has rounded"),
        ("0001.png", "0000.png", r"line 3: .* has the label ant, but great dane in .*line 2"),
        ("0001.png", "test/0001.png", "has the (split|label) .*, but"),
        (",cat", ",", "line 4: .* has no label"),
        (",cat", ",#N/A", "line 4: .* has no label"),
        (",cat", ",cat ant", "line 4: 'cat ant' is several labels"),
        (",cat", ",cat|owl", "line 4: .* is several labels"),
        (",cat", ",cat,ant", "line 4: 3 cells"),
        (",cat", ",0.37", "line 4: '0.37' is a measurement"),
        (",cat", ",Cat", "seem to be one class"),
        (",cat", ",cat.", "seem to be one class"),
        (",cat", ',"cat', "line 4: a quote is never closed"),
    ],
)
def test_a_wrong_row_is_named(tmp_path, old, new, message):
    edit(kaggle(tmp_path) / "train.csv", old, new)
    with pytest.raises(FeatmixError, match=message):
        opened("folder", tmp_path)


def test_a_test_image_never_stands_in_for_a_missing_training_image(tmp_path):
    (kaggle(tmp_path) / "train/0002.png").unlink()
    with pytest.raises(FeatmixError, match="line 4 lists it, but it is missing"):
        opened("folder", tmp_path)


def test_two_marks_in_a_one_hot_row_are_named(tmp_path):
    edit(kaggle(tmp_path, "file,a,b,c", "{name},{hot}") / "train.csv", "1, 0, 0", "1, 0, 1")
    with pytest.raises(FeatmixError, match="line 3 marks a and c"):
        opened("folder", tmp_path)


@pytest.mark.parametrize(
    ("header", "row", "key", "value"),
    [
        ("file,site,animal", "{name},{n},{cls}", "label_column", "Animal"),
        ("file,label,class", "{name},{n},{cls}", "label_column", "class"),
        ("", "{name} 7 {k}", "label_column", "3"),
        ("before,after,label", "test/{name},{split}/{name},{cls}", "file_column", "after"),
    ],
)
def test_a_key_settles_ambiguous_columns(tmp_path, header, row, key, value):
    kaggle(tmp_path, header, row)
    for n in range(6, 15) if key == "file_column" else ():
        write_image(tmp_path / f"test/{n:04}.png")
    with pytest.raises(FeatmixError, match=f"Cannot tell which column.*dataset.{key}"):
        opened("folder", tmp_path)
    assert_read(tmp_path, lists=["train.csv", "test.csv"], **{key: value})
    with pytest.raises(FeatmixError, match="typo is not one column"):
        opened("folder", tmp_path, **{key: "typo"})


@pytest.mark.parametrize("other", ["train_old.csv", "_train.csv", "train (1).csv", "Train.csv"])
def test_the_exact_list_wins(tmp_path, other):
    write_lines(tmp_path / other, ["file_name,label", "0000.png,ant", "0001.png,cat"])
    assert_read(kaggle(tmp_path))


@pytest.mark.parametrize("other", ["train.tsv", "train_labels.csv", "labels.csv"])
def test_two_equally_good_lists_are_both_named(tmp_path, other):
    write_lines(kaggle(tmp_path) / other, ["file_name,label", "0000.png,ant", "0001.png,ant"])
    with pytest.raises(FeatmixError, match=rf"train.csv and .*{other}.*dataset.lists"):
        opened("folder", tmp_path)
    assert_read(tmp_path, lists=["train.csv", "test.csv"])


def test_two_folders_with_the_listed_names_are_both_named(tmp_path):
    for folder in ("small", "large"):
        rows = images(tmp_path / folder, "train")
    write_lines(tmp_path / "labels.csv", (f"{name},{label}" for name, label in rows))
    with pytest.raises(FeatmixError, match=r"may be large/0000\.png or small/0000\.png"):
        opened("folder", tmp_path)
    assert_read(tmp_path / "small", (12, 3), lists=["../labels.csv"])


def test_a_list_cut_short_or_in_another_encoding_is_named(tmp_path, capsys):
    edit(kaggle(tmp_path) / "test.csv", "0005.png,ant\n", "")
    assert_read(tmp_path, (15, 5))
    assert "in no list, such as" in capsys.readouterr().err
    (tmp_path / "test.csv").write_text("file_name,label\n", encoding="utf-16")
    with pytest.raises(FeatmixError, match=r"test\.csv is not UTF-8"):
        opened("folder", tmp_path)


def test_complete_class_folders_are_read_without_their_lists(tmp_path):
    for split in ("train", "test"):
        images(tmp_path / split, split, "{cls}/{n}.jpg")
    before = assert_read(tmp_path).fingerprint()
    write_lines(tmp_path / "train.csv", ["0.jpg,x", "1.jpg,y"])
    assert assert_read(tmp_path).fingerprint() == before


def test_lists_are_scored_without_the_training_images(tmp_path):
    whole = assert_read(kaggle(tmp_path))
    shutil.rmtree(tmp_path / "train")
    assert opened("folder", tmp_path, True).test.fingerprint() == whole.test.fingerprint()
    with pytest.raises(FeatmixError, match=r"no train images.*train\.csv names no image"):
        opened("folder", tmp_path)


@pytest.mark.parametrize("name", ["test_output.csv", "resnet.csv"])
def test_test_labels_under_an_unusual_name_must_be_asked_for(tmp_path, name):
    images(tmp_path / "train", "train", "{cls}/a{n}.jpg")
    kaggle(tmp_path, splits=["test"], at=name)
    with pytest.raises(FeatmixError, match=rf"{name} labels test images.*dataset\.lists"):
        opened("folder", tmp_path)
    assert_read(tmp_path, lists=[name])
    assert_read(tmp_path, (12, 3), lists=[])


def test_a_list_of_class_names_is_no_list_of_images(tmp_path):
    write_lines(tmp_path / "labels.csv", (f"{n},{name}" for n, name in enumerate(CLASSES)))
    assert_read(kaggle(tmp_path, "id,label", "{stem},{k}"))


@pytest.mark.parametrize("lines", [["0", "1", "2"], ["0,ant", "1,cat", "2,dog"]])
def test_a_list_of_class_numbers_leaves_the_class_folders_alone(tmp_path, lines):
    copies.class_folders(tmp_path / "train", CLASSES, each=5)
    write_lines(tmp_path / "classes.txt", lines)
    assert_read(tmp_path, (12, 3))


def test_a_list_may_take_its_images_out_of_the_training_folders(tmp_path):
    rows = images(tmp_path / "train", "train", "{cls}/{n}.jpg")
    write_lines(tmp_path / "val.txt", (name for name, _ in rows[:3]))
    assert_read(tmp_path, (12, 3))


@pytest.mark.parametrize(
    ("cell", "message"),
    [
        ("-1", "has no label"),
        ("#REF!", "has no label"),
        ("maybe 1", "only label that is no number"),
    ],
)
def test_a_stray_cell_among_numbers_is_no_class(tmp_path, cell, message):
    edit(kaggle(tmp_path, row="{name},{k}") / "test.csv", "0000.png,1", f"0000.png,{cell}")
    with pytest.raises(FeatmixError, match=f"test.csv, line 2: .*{message}"):
        opened("folder", tmp_path)


def test_a_column_of_something_else_does_not_overrule_class_folders(tmp_path):
    rows = images(tmp_path, "train", "{cls}/{n}.jpg")
    lines = [f"{name},{n % 2}" for n, (name, _) in enumerate(rows)]
    write_lines(tmp_path / "photos.csv", ["file,camera", *lines])
    with pytest.raises(FeatmixError, match=r"label_column=camera .*dataset.lists=\[\]"):
        opened("folder", tmp_path)
    assert opened("folder", tmp_path, label_column="camera").classes == ["0", "1"]
    assert_read(tmp_path, (12, 3), lists=[])


def test_the_lists_in_an_archives_own_folder_give_the_split(tmp_path):
    clean = assert_read(kaggle(tmp_path / "archive/pets")).fingerprint()
    assert assert_read(tmp_path).fingerprint() == clean


def test_test_labels_in_a_workbook_are_named(tmp_path):
    (kaggle(tmp_path, splits=["train"]) / "test_labels.xlsx").touch()
    with pytest.raises(FeatmixError, match=r"test_labels\.xlsx .*dataset\.lists=\[train\.csv\]"):
        opened("folder", tmp_path)
    assert_read(tmp_path, (12, 3), lists=["train.csv"])
