"""A reading of a user's folder explains all that is there, or is refused with keys that work."""

import re

import numpy as np
import pytest
from PIL import Image

from featmix import Dataset, FileImages, register_dataset
from featmix.errors import FeatmixError
from tests.data import copies
from tests.data.copies import names, opened, write_image, write_lines

CLASSES = ["ant", "cat", "dog"]


def put(root, path, count=24, start=0):
    """Images whose class is `n` % 3. Returns the fields of each, for the rows of a list."""
    rows = []
    for n in range(start, start + count):
        row = {"n": n, "k": n % 3, "cls": CLASSES[n % 3], "pair": n % 3 + n // 6 * 3, "odd": n % 2}
        row["hot"] = ",".join(str(int(n % 3 == k)) for k in range(3))
        row["path"] = path.format(**row)
        row["name"] = row["path"].rpartition("/")[2]
        write_image(root / row["path"], row["k"])
        rows.append(row)
    return rows


def table(path, header, row, rows):
    write_lines(path, [*filter(None, [header]), *(row.format(**fields) for fields in rows)])


def whole(root):
    return put(root, "train/{cls}/p{n}.png") + put(root, "test/{cls}/p{n}.png", 6, start=24)


def read(root, count, **settings):
    dataset = opened("folder", root, **settings)
    assert sum(map(len, dataset.splits().values())) == count and len(dataset.classes) == 3
    copies.assert_labels_match_images(dataset)
    return dataset


def refused(root, *words, **settings):
    with pytest.raises(FeatmixError, match=".*".join(map(re.escape, words))):
        opened("folder", root, **settings)


@pytest.mark.parametrize(
    ("folder", "at", "header", "row"),
    [
        ("{odd}/{odd}f00ba5{n:03}", "train.csv", "id,landmark_id", "{name},{k}"),
        ("{odd}/{odd}f00ba5{n:03}", "landmarks.csv", "id,landmark_id", "{name},{k}"),
        ("shard_{odd}/p{n}", "train/metadata.csv", "file_name,label", "shard_{odd}/{name},{k}"),
        ("day{odd}/p{n}", "train.txt", "", "{path} {k}"),
    ],
)
def test_folders_that_a_list_contradicts_are_no_classes(tmp_path, folder, at, header, row):
    table(tmp_path / at, header, row, put(tmp_path, f"train/{folder}.png"))
    put(tmp_path, f"test/{folder}.png", 6, start=24)
    refused(tmp_path, at, f"dataset.lists=[{at}]", "dataset.lists=[]")
    assert read(tmp_path, 24, lists=[at]).is_test_drawn
    assert len(opened("folder", tmp_path, lists=[]).classes) == 2


@pytest.mark.parametrize(
    ("at", "header", "row"),
    [
        ("labels.csv", "file,label", "{path},{cls}"),
        ("labels.txt", "", "{path} {k}"),
        ("metadata.csv", "file,sex,age,annotator_id,kingdom_id", "{name},{odd},{n},{n},1"),
        ("metadata.csv", "file_name,text", "{name},a photo of {n}"),
        ("boxes.csv", "file,x,y", "{name},{k},{odd}"),
        ("labels_old.csv", "file,label", "{path},ant"),
        ("log.csv", "epoch,loss", "{n},0.{n}"),
        ("log.jsonl", "", "[{n}]"),
        ("notes.txt", "", "{name} is, I think, blurred"),
    ],
)
def test_a_list_that_fits_the_folders_changes_nothing(tmp_path, at, header, row):
    rows = whole(tmp_path)
    before = read(tmp_path, 30).fingerprint()
    table(tmp_path / at, header, row, rows)
    assert read(tmp_path, 30).fingerprint() == before


@pytest.mark.parametrize(
    ("at", "header", "row"),
    [
        ("corrections.csv", "file,label", "{name},cat"),
        ("official.csv", "file,split", "{name},train"),
        ("lists/val.txt", "", "{path}"),
    ],
)
def test_a_list_with_other_labels_or_splits_is_named(tmp_path, at, header, row):
    table(tmp_path / at, header, row, whole(tmp_path)[20:])
    refused(tmp_path, at, "dataset.lists=[]")
    read(tmp_path, 30, lists=[])


def test_a_column_that_names_the_shards_does_not_make_them_classes(tmp_path):
    rows = put(tmp_path, "train/part{odd}/p{n}.png") + put(
        tmp_path, "val/part{odd}/p{n}.png", 6, 24
    )
    table(tmp_path / "entries.csv", "image,finding,part", "{name},{cls},{odd}", rows)
    refused(tmp_path, "entries.csv")
    read(tmp_path, 30, label_column="finding")


def test_test_labels_beside_complete_folders_are_not_passed_over(tmp_path):
    put(tmp_path, "train/{cls}/p{n}.png"), put(tmp_path, "val/{cls}/v{n}.png", 3)
    table(tmp_path / "test.csv", "file,label", "{name},{cls}", put(tmp_path, "test/t{n}.png", 6))
    refused(tmp_path, "dataset.lists=[test.csv]")
    assert len(read(tmp_path, 33, lists=["test.csv"]).test) == 6


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ("p ({n}).png", "p ({n})_mask.png"),
        ("images/p{n}.png", "masks/p{n}.png"),
        ("images/p{n}.jpg", "lung masks/p{n}_seg.png"),
        ("img_{n}.png", "Mask_{n}.png"),
        ("p{n}_scan.png", "p{n}_gt.png"),
    ],
)
@pytest.mark.parametrize("top", ["train/", ""])
def test_masks_are_left_out(tmp_path, top, image, mask):
    put(tmp_path, f"{top}{{cls}}/{image}")
    before = read(tmp_path, 24).fingerprint()
    put(tmp_path, f"{top}{{cls}}/{mask}", 20)
    dataset = read(tmp_path, 24)
    assert dataset.fingerprint() == before and "20 masks" in dataset.layout
    read(tmp_path, 44, ignore=[], group_column="none")


@pytest.mark.parametrize("words", [("GT", "Focus"), ("mask", "nomask")])
def test_photos_that_are_only_named_like_masks_stay(tmp_path, words):
    photos = iter(np.random.default_rng(0).integers(256, size=(24, 8, 8, 3), dtype=np.uint8))
    for name in CLASSES:
        (tmp_path / name).mkdir()
        for n in range(8):
            Image.fromarray(next(photos)).save(tmp_path / name / f"{words[n % 2]}_{n // 2}.png")
    assert sum(map(len, opened("folder", tmp_path).splits().values())) == 24


def test_faces_with_and_without_a_mask_are_classes(tmp_path):
    for label, name in enumerate(["face/{}.png", "mask/{}.png", "with_mask/{}_mask.png"]):
        for n in range(8):
            write_image(tmp_path / "train" / name.format(n), label)
    read(tmp_path, 24)


@pytest.mark.parametrize(
    ("other", "pattern"),
    [
        ("p{n}_depth.png", "*_depth.*"),
        ("thumbs/p{n}.png", "*/thumbs/*"),
        ("flipped_p{n}.png", "*/flipped_*"),
        ("p{n}.tif", "*.tif"),
    ],
)
def test_other_images_that_pair_up_are_named(tmp_path, other, pattern):
    whole(tmp_path), put(tmp_path, "train/{cls}/" + other)
    refused(tmp_path, f"dataset.ignore=['{pattern}']", "dataset.ignore=[]")
    read(tmp_path, 30, ignore=[pattern]), read(tmp_path, 54, ignore=[])


def test_photos_from_two_cameras_are_no_pairs(tmp_path):
    put(tmp_path, "{cls}/IMG_{n:04}.png"), put(tmp_path, "{cls}/DSC_{n:04}.png")
    read(tmp_path, 48)
    put(tmp_path, "{cls}/depth_{n:04}.png")
    refused(tmp_path, "'*/depth_*'", ignore=["*/DSC_*"])


def test_unlabelled_images_are_no_class(tmp_path):
    put(tmp_path / "cvat", "{cls}/p{n}.png"), put(tmp_path / "cvat", "no_label/u{n}.png", 5)
    assert "5 images under no_label" in read(tmp_path / "cvat", 24).layout
    rows = put(tmp_path / "export", "train/p{n}.png")
    rows = [row | {"hot": "0,0,0,1" if row["n"] < 4 else row["hot"] + ",0"} for row in rows]
    header = "filename, ant, cat, dog, Unlabeled"
    table(tmp_path / "export/train/_classes.csv", header, "{name},{hot}", rows)
    read(tmp_path / "export", 20)


@pytest.mark.parametrize("name", ["train_extra", "dev"])
def test_class_folders_that_no_split_holds_are_named(tmp_path, name):
    whole(tmp_path), put(tmp_path, name + "/{cls}/e{n}.png", 3)
    refused(tmp_path, f"dataset.ignore=['{name}']")
    read(tmp_path, 30, ignore=[name])


def test_a_list_that_lacks_many_images_is_refused(tmp_path):
    rows = put(tmp_path, "images/p{n}.png")
    table(tmp_path / "train.csv", "file,label", "{name},{cls}", rows[:15])
    refused(tmp_path, "9 images in no list", "dataset.lists=[train.csv]")
    read(tmp_path, 15, lists=["train.csv"])
    table(tmp_path / "sample_submission.csv", "file,label", "{name},ant", rows[15:])
    read(tmp_path, 15)


def test_a_class_folder_that_the_list_lacks_is_named(tmp_path):
    rows = [row for row in put(tmp_path, "{cls}/p{n}.png") if row["cls"] != "dog"]
    table(tmp_path / "labels.csv", "file,label", "{path},{cls}", rows)
    refused(tmp_path, "8 images in no list", "dog/")


@pytest.mark.parametrize(
    ("at", "row"), [("train_test_split.txt", "{n} {odd}"), ("set/images/heldout.txt", "{name}")]
)
def test_a_published_split_is_not_replaced_by_a_drawn_one(tmp_path, at, row):
    table(tmp_path / at, "", row, put(tmp_path, "set/images/{cls}/p{n}.png")[:6])
    refused(tmp_path, at, "dataset.lists=[]")
    read(tmp_path, 24, lists=[])


def test_a_table_with_a_picture_of_each_class_labels_nothing(tmp_path):
    table(tmp_path / "Meta.csv", "Path,ClassId", "{path},{cls}", put(tmp_path, "Meta/{cls}.png", 3))
    whole(tmp_path), read(tmp_path, 30)


def assert_pairs_stay_together(dataset):
    """The images n and n + 3 of each six are one group."""
    sides = [
        {n % 3 + n // 6 * 3 for name in names(images) for n in [int(re.findall(r"\d+", name)[-1])]}
        for images in dataset.splits().values()
    ]
    assert sum(map(len, sides)) == len(set().union(*sides))
    assert all(images.groups is not None for images in dataset.splits().values())


@pytest.mark.parametrize("column", ["lesion_id", "Patient", "treeId", "mouse"])
@pytest.mark.parametrize("labels", ["the list", "another list", "folders"])
def test_a_column_of_groups_is_named_or_declined(tmp_path, labels, column):
    rows = put(tmp_path, "{cls}/p{n}.png" if labels == "folders" else "images/p{n}.png", 48)
    own = (",dx", ",{cls}") if labels == "the list" else ("", "")
    table(
        tmp_path / "metadata.csv",
        f"image,{column},sex{own[0]}",
        "{name},g{pair},{odd}" + own[1],
        rows,
    )
    if labels == "another list":
        table(tmp_path / "truth.csv", "image,ant,cat,dog", "{name},{hot}", rows)
    if (labels, column) not in [("folders", "treeId"), ("folders", "mouse")]:
        refused(tmp_path, f"dataset.group_column={column}", "dataset.group_column=none")
        assert read(tmp_path, 48, group_column="none").train.groups is None
    assert_pairs_stay_together(read(tmp_path, 48, group_column=column, val_fraction=0.3))


def test_groups_beside_a_given_split_keep_validation_apart(tmp_path):
    table(tmp_path / "patients.csv", "image,patient_id", "{name},{pair}", whole(tmp_path))
    refused(tmp_path, "patients.csv", "dataset.group_column=patient_id")
    refused(tmp_path, "dataset.group_column=patient ", "patient_id", group_column="patient")
    assert_pairs_stay_together(read(tmp_path, 30, group_column="patient_id", val_fraction=0.4))


def test_roboflows_copies_of_one_photo_stay_together(tmp_path):
    put(tmp_path, "train/{cls}/p{pair}_jpg.rf.{n:032d}.png", 48)
    assert_pairs_stay_together(read(tmp_path, 48, val_fraction=0.3))


def test_a_readme_and_one_folder_in_each_class_need_no_key(tmp_path):
    put(tmp_path, "{cls}/{cls}_photos/p{n}.png")
    write_lines(tmp_path / "README.txt", ["Pets.", "Example:", "ant/ant_photos/p0.png", "Thanks."])
    read(tmp_path, 24)


def test_ordinary_columns_are_no_groups(tmp_path):
    rows = [row | {"age": row["n"] % 7} for row in put(tmp_path, "images/p{n}.png", 48)]
    header = "image,label,sex,age,species_id,family_id,annotator_id,site,has_person,color_id"
    row = "{name},{cls},{odd},{pair},{k},1,{age},{age},{odd},{age}"
    table(tmp_path / "pets.csv", header, row, rows)
    read(tmp_path, 48)


@pytest.mark.parametrize("column", ["train", "fold"])
def test_a_column_of_splits_that_is_not_understood_is_named(tmp_path, column):
    rows = put(tmp_path, "images/p{n}.png")
    table(tmp_path / "labels.csv", f"file,label,{column}", "{name},{cls},{odd}", rows)
    refused(tmp_path, f"column {column}", "dataset.group_column=none")
    read(tmp_path, 24, group_column="none")


def test_a_level_of_folders_is_named_or_declined(tmp_path):
    put(tmp_path, "train/{cls}/scan{pair}/p{n}.png", 48)
    refused(tmp_path, "dataset.group_column=folder", "dataset.group_column=none")
    assert_pairs_stay_together(read(tmp_path, 48, group_column="folder"))
    put(tmp_path, "test/{cls}/scan{pair}/p{n}.png", 6, start=48)
    read(tmp_path, 54)
    refused(tmp_path, "dataset.group_column=folder", val_fraction=0.2)


def test_classes_within_domains_are_not_passed_over(tmp_path):
    for split in ("train", "test"):
        put(tmp_path, split + "/photo/{cls}/p{n}.png"), put(tmp_path, split + "/art/{cls}/a{n}.png")
    refused(tmp_path, "level of folders")


@pytest.mark.parametrize("at", ["classes.csv", "test.csv", "test/labels.csv"])
@pytest.mark.parametrize(
    ("header", "row"),
    [
        ("file,class,probability", "{path},{cls},0.9"),
        ("file;label;class;probability;correct", "{path};{cls};{cls};0,9;1"),
    ],
)
def test_own_predictions_are_never_labels(tmp_path, at, header, row):
    put(tmp_path, "train/{cls}/p{n}.png")
    table(tmp_path / at, header, row, put(tmp_path, "test/t{n}.png", 6))
    assert read(tmp_path, 24).is_test_drawn
    refused(tmp_path, at, "predictions", lists=[at])


@pytest.mark.parametrize(
    ("cells", "classes"),
    [
        (["1", '"1,000"', '"2,000"'], ["1", "1000", "2000"]),
        (["2", "2.000", "10.000"], ["2", "2000", "10000"]),
        (["0.000", "1.000", "2.000"], ["0", "1", "2"]),
        (["0.0", "2.5", "10.0"], ["0", "2.5", "10"]),
    ],
)
def test_numbers_as_labels(tmp_path, cells, classes):
    rows = [row | {"cell": cells[row["k"]]} for row in put(tmp_path, "images/p{n}.png")]
    table(tmp_path / "labels.csv", "file,label", "{name},{cell}", rows)
    assert read(tmp_path, 24).classes == classes


def test_a_named_column_of_grades_and_one_of_measurements(tmp_path):
    rows = [row | {"grade": row["k"] / 3} for row in put(tmp_path, "images/p{n}.png")]
    table(tmp_path / "labels.csv", "", "{path}  {grade:<18}  0.{n}1", rows)
    read(tmp_path, 24, label_column="2")
    refused(tmp_path, "measurement", label_column="3")


def test_a_header_in_capitals_does_not_rename_the_classes(tmp_path):
    rows = put(tmp_path, "images/p{n}.png")
    table(tmp_path / "labels.csv", "FILE,ANT,CAT,DOG", "{name},{hot}", rows)
    assert read(tmp_path, 24).classes == CLASSES


def test_a_plugins_multi_hot_labels_are_refused_before_training(tmp_path):
    paths = [row["path"] for row in put(tmp_path, "p{n}.png", 2)]
    images = FileImages.from_names(tmp_path, paths, [[1, 0, 1], [0, 1, 1]])
    dataset = Dataset(name="tags", classes=CLASSES, train=images, test=images)
    register_dataset("tags")(lambda settings: dataset)
    with pytest.raises(FeatmixError, match=r"dataset=tags.*\(2, 3\)"):
        opened("tags", tmp_path)


def test_celeba(tmp_path):
    rows = put(tmp_path, "img_align_celeba/{n:06}.png", start=1)
    table(
        tmp_path / "list_attr_celeba.txt", "24\nBald Male Smiling ", "{name} -1 {odd:2} {k}", rows
    )
    read(tmp_path, 24, label_column="Smiling")


@pytest.mark.parametrize(
    "link", ["upload/3/0f1e2d3c-p%20{n}.png", "local-files/?d=images/p%20{n}.png"]
)
def test_label_studio(tmp_path, link):
    header, row = "annotation_id,annotator,choice,id,image", "{n},{odd},{cls},{n},/data/" + link
    table(tmp_path / "project-3.csv", header, row, put(tmp_path, "images/p {n}.png"))
    read(tmp_path, 24)


def test_isic(tmp_path):
    rows = put(tmp_path, "ISIC_2019_Training_Input/ISIC_{n:07}.jpg")
    table(
        tmp_path / "ISIC_2019_Training_GroundTruth.csv", "image,A,B,C,UNK", "{name},{hot},0", rows
    )
    table(tmp_path / "ISIC_2019_Training_Metadata.csv", "image,age,lesion_id", "{name},55.0,", rows)
    assert read(tmp_path, 24).classes == ["A", "B", "C"]


def test_inaturalist(tmp_path):
    put(tmp_path, "train_mini/{cls}/a{n}.jpg"), put(tmp_path, "val/{cls}/b{n}.jpg", 6)
    assert len(read(tmp_path, 30).test) == 6


def test_chexpert(tmp_path):
    for split, start in (("train", 0), ("valid", 24)):
        rows = put(tmp_path, split + "/patient{pair}/study{n}/view1.jpg", start=start)
        table(tmp_path / f"{split}.csv", "Path,Age,Edema", "CheXpert/{path},{n},{k}.0", rows)
    refused(tmp_path, "train.csv", "dataset.label_column")
    read(tmp_path, 48, label_column="Edema")
    refused(tmp_path, "dataset.group_column=folder", label_column="Edema", val_fraction=0.2)


def test_places(tmp_path):
    rows = put(tmp_path, "data_256/a/{cls}/{n:08}.jpg")
    table(tmp_path / "places365_train_standard.txt", "", "/a/{cls}/{name} {k}", rows)
    rows = put(tmp_path, "val_256/Places365_val_{n:08}.jpg", 6)
    table(tmp_path / "places365_val.txt", "", "{name} {k}", rows)
    assert len(read(tmp_path, 30, val_fraction=0.2).test) == 6
