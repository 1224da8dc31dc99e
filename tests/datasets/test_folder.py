import shutil
import unicodedata

import pytest

from featmix.errors import FeatmixError
from tests.data import copies
from tests.data.copies import class_folders, opened, write_image

CLASSES = ["=1+1", "cat", "great dane"]


@pytest.fixture
def root(tmp_path):
    class_folders(tmp_path / "train", CLASSES)
    class_folders(tmp_path / "test", CLASSES, each=1)
    return tmp_path


@pytest.mark.parametrize(
    ("train", "test"),
    [("train", "test"), ("train", "val"), ("Training", "Valid"), ("train/train", "test/test")],
)
def test_layouts_with_junk(tmp_path, capsys, train, test):
    class_folders(tmp_path / train, CLASSES)
    class_folders(tmp_path / test, CLASSES, each=1)
    write_image(tmp_path / train / "cat" / "more" / "A.JPG", 1)
    (tmp_path / train / "an empty folder").mkdir()
    copies.litter(tmp_path)
    dataset = opened("folder", tmp_path)
    assert (dataset.classes, dataset.counts(), dataset.val) == (CLASSES, (7, 3, 3), None)
    assert dataset.train.name(4) == "cat/more/A.JPG"
    copies.assert_labels_match_images(dataset)
    assert dataset.shortfalls == [] and capsys.readouterr().err == ""


def test_with_both_val_is_held_out_and_test_is_tested(root):
    class_folders(root / "val", CLASSES, each=3)
    dataset = opened("folder", root)
    assert (len(dataset.train), len(dataset.val), len(dataset.test)) == (6, 9, 3)
    with pytest.raises(FeatmixError, match=r"Remove dataset\.val_fraction"):
        opened("folder", root, val_fraction=0.5)


@pytest.mark.parametrize("unlabelled", ["test", "test/images"])
def test_an_unlabelled_test_folder_gives_way_to_val(root, capsys, unlabelled):
    (root / "test").rename(root / "val")
    write_image(root / unlabelled / "a.jpg")
    dataset = opened("folder", root)
    assert (len(dataset.test), dataset.val) == (3, None)
    assert "val is the test set" in capsys.readouterr().err


@pytest.mark.parametrize("split", ["train", "test"])
def test_one_class_map_for_all_splits(root, split):
    shutil.rmtree(root / split / CLASSES[0])
    dataset = opened("folder", root)
    assert dataset.classes == CLASSES
    copies.assert_labels_match_images(dataset)


def test_an_accent_is_the_same_from_macos_and_linux(root):
    for split, form in (("train", "NFC"), ("test", "NFD")):
        write_image(root / split / unicodedata.normalize(form, "héron") / "a.jpg", 3)
    dataset = opened("folder", root)
    assert dataset.classes == [*CLASSES, "héron"]
    copies.assert_labels_match_images(dataset)


@pytest.mark.parametrize("spelling", ["Great Dane", "great_dane", "great dane "])
def test_one_class_under_two_spellings_is_refused(root, spelling):
    (root / "test" / "great dane").rename(root / "test" / spelling)
    with pytest.raises(FeatmixError, match="seem to be one class"):
        opened("folder", root)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (["train/a/1.jpg", "train/b/1.jpg"], "test_fraction=0.2 holds out none"),
        (["train/a/1.jpg", "train/b/1.jpg", "val/1.jpg"], "outside any class folder"),
        (["train/a/1.jpg", "train/b/1.jpg", "val/c/1.jpg"], "shares no class"),
        (["train/images/1.jpg", "train/labels/1.jpg"], "images does not look like a class"),
        (["train/images/a/1.jpg", "train/images/b/1.jpg", "val/images/a/1.jpg"], "only one class"),
        (["train/a/1.txt"], "has no images"),
        (["pets/train/a/1.jpg", "birds/a/1.jpg"], "such as .*pets"),
    ],
)
def test_other_trees_are_refused(tmp_path, files, message):
    for file in files:
        write_image(tmp_path / file)
    with pytest.raises(FeatmixError, match=message):
        opened("folder", tmp_path)


def test_a_linked_class_counts_and_a_dead_link_is_named(root):
    (root / "train" / "cat").rename(root / "disk")
    (root / "train" / "cat").symlink_to(root / "disk")
    assert opened("folder", root).counts() == (6, 3, 3)
    shutil.rmtree(root / "disk")
    with pytest.raises(FeatmixError, match="cat leads nowhere"):
        opened("folder", root)


def test_no_test_image_is_skipped_in_silence(root, capsys):
    write_image(root / "test" / "cat" / "download")
    opened("folder", root)
    assert "test/cat/download" in capsys.readouterr().err
    (root / "test" / "cat" / "empty.heic").touch()
    with pytest.raises(FeatmixError, match=r"empty\.heic"):
        opened("folder", root)


@pytest.mark.parametrize("other", ["_test", "Test", "test_", "test_old", "test copy"])
def test_the_exact_folder_wins(root, other):
    before = opened("folder", root).fingerprint()
    class_folders(root / other, CLASSES, each=3)
    assert opened("folder", root).fingerprint() == before


@pytest.mark.parametrize(
    "pair", [("val", "valid"), ("Test", "_test"), ("test", "testing"), ("test copy", "test_old")]
)
def test_equally_good_folders_are_both_named(tmp_path, pair):
    for name in ("train", *pair):
        class_folders(tmp_path / name, CLASSES)
    with pytest.raises(FeatmixError, match=f"/{pair[0]} and .*/{pair[1]}"):
        opened("folder", tmp_path)


@pytest.mark.parametrize(
    "pair", [("seg_train/seg_train", "seg_test"), ("training_set", "test_set")]
)
def test_splits_with_longer_names_are_no_classes(tmp_path, pair):
    class_folders(tmp_path / pair[0], CLASSES)
    class_folders(tmp_path / pair[1], CLASSES, each=1)
    dataset = opened("folder", tmp_path)
    assert (dataset.classes, dataset.counts()) == (CLASSES, (6, 3, 3))


@pytest.mark.parametrize("below", ["", "train", "256_Objects", "objects/images"])
def test_class_folders_without_a_split_get_a_stated_one(tmp_path, capsys, below):
    class_folders(tmp_path / below, ["bus", "car", "train"], each=10)
    dataset = opened("folder", tmp_path, split_by="position")
    assert "24 training and 6 test images" in capsys.readouterr().out
    # Stored runs depend on this choice.
    assert copies.names(dataset.test) == [
        "bus/2.jpg",
        "bus/8.jpg",
        "car/2.jpg",
        "car/8.jpg",
        "train/2.jpg",
        "train/5.jpg",
    ]
    assert not set(copies.names(dataset.test)) & set(copies.names(dataset.train))
    copies.assert_labels_match_images(dataset)
    parts = opened(
        "folder", tmp_path, test_fraction=0.5, val_fraction=0.2, split_by="position"
    ).splits()
    assert [len(part) for part in parts.values()] == [12, 3, 15]


def test_a_test_fraction_beside_a_test_set_is_refused(root):
    with pytest.raises(FeatmixError, match=r"Remove dataset\.test_fraction"):
        opened("folder", root, test_fraction=0.5)


def test_a_root_of_several_datasets_is_not_taken_for_classes(tmp_path):
    for name in ("birds", "pets"):
        class_folders(tmp_path / name, CLASSES, each=5)
    with pytest.raises(FeatmixError, match=r"birds/.*set dataset\.root lower"):
        opened("folder", tmp_path)


def test_a_published_split_that_is_not_read_is_named(tmp_path):
    class_folders(tmp_path / "Images", CLASSES, each=5)
    (tmp_path / "train_list.mat").touch()
    with pytest.raises(FeatmixError, match=r"train_list\.mat .*dataset\.lists=\[\]"):
        opened("folder", tmp_path)
    assert opened("folder", tmp_path, lists=[]).is_test_drawn


def test_a_split_that_is_put_aside_is_not_read(root):
    (root / "test").rename(root / "_test")
    with pytest.raises(FeatmixError, match=r"_test .*Rename it to test"):
        opened("folder", root)


@pytest.mark.parametrize("name", ["folder", "imagenet"])
@pytest.mark.parametrize(
    ("file", "kind"),
    [
        ("{}/data-00000-of-00001.arrow", "Arrow"),
        ("{}/train-00000-of-01024", "TFRecord"),
        ("{}_lmdb/data.mdb", "LMDB"),
    ],
)
def test_other_containers_are_named_as_such(tmp_path, name, file, kind):
    for split in ("train", "val"):
        copies.write_lines(tmp_path / file.format(split), ["bytes"])
    with pytest.raises(FeatmixError, match=f"{kind}.*Export the images"):
        opened(name, tmp_path)


@pytest.mark.parametrize(
    ("file", "kind"),
    [("data/{}-00000-of-00002.parquet", "Parquet"), ("{}/shard-000000.tar", "WebDataset")],
)
def test_another_reader_points_shards_to_this_one(tmp_path, file, kind):
    for split in ("train", "val"):
        copies.write_lines(tmp_path / file.format(split), ["bytes"])
    with pytest.raises(FeatmixError, match=f"{kind}.*dataset=folder"):
        opened("imagenet", tmp_path)
