import numpy as np
import pytest

from featmix.data.catalog import read_dataset
from featmix.data.dataset import annotations
from featmix.data.settings import DatasetSettings
from featmix.errors import FeatmixError
from tests.data import copies
from tests.data.copies import edit, opened, write_lines


@pytest.fixture
def data(tmp_path):
    return copies.aircraft(tmp_path / "fgvc-aircraft-2013b") / "data"


def test_ids_keep_their_zeros_and_names_their_spaces_and_slashes(data):
    for root in (data, data.parent, data.parents[1]):
        dataset = opened("aircraft", root)
        assert dataset.classes == ["707-320", "Cessna 172", "F/A-18"]
        assert copies.names(dataset.train) == ["0000010.jpg", "0000011.jpg", "0000012.jpg"]
        copies.assert_labels_match_images(dataset)


def test_the_banner_is_cut_by_default(data):
    cut, whole = opened("aircraft", data), opened("aircraft", data, cut_banner=False)
    for images in cut.splits().values():
        assert images.load(0).size == (10, 10) and np.asarray(images.load(0)).max() < 255
    assert whole.test.load(0).size == (10, 30)
    assert cut.fingerprint() != whole.fingerprint()


@pytest.mark.parametrize("how", copies.RESAVED)
def test_resaved_lists_give_the_same_set(data, how):
    clean = opened("aircraft", data)
    copies.resave(data.glob("*.txt"), how)
    dataset = opened("aircraft", data)
    assert (dataset.fingerprint(), dataset.classes) == (clean.fingerprint(), clean.classes)


def test_train_and_val_stand_in_for_trainval(data):
    clean, trainval = opened("aircraft", data).fingerprint(), data / "images_variant_trainval.txt"
    lines = trainval.read_text().splitlines()
    trainval.unlink()
    write_lines(data / "images_variant_train.txt", lines[:2])
    with pytest.raises(FeatmixError, match=r"trainval\.txt is missing"):
        opened("aircraft", data)
    write_lines(data / "images_variant_val.txt", lines[2:])
    assert opened("aircraft", data).fingerprint() == clean


@pytest.mark.parametrize(
    ("file", "old", "new", "message"),
    [
        ("images_variant_test.txt", "F/A-18", "F_A-18", "Did you mean F/A-18"),
        ("images_variant_test.txt", "0000020", "0000010", "0000010 is in both"),
        ("images_variant_test.txt", "0000020", "20", r"20\.jpg: it is missing"),
        ("images_variant_test.txt", " F/A-18", "", "line 1: expected `ID VARIANT`"),
        ("variants.txt", "F/A-18", "F/A-18\nF/A-18", "line 4: F/A-18 is listed twice"),
        ("variants.txt", "707", "\n".join(map(str, range(98))) + "\n707", "101 lines"),
    ],
)
def test_invalid_lists_are_refused(data, file, old, new, message):
    edit(data / file, old, new)
    with pytest.raises(FeatmixError, match=message):
        opened("aircraft", data)


@pytest.mark.parametrize("file", ["variants.txt", "images_variant_test.txt"])
def test_an_empty_list_is_named(data, file):
    write_lines(data / file, [""])
    with pytest.raises(FeatmixError, match=f"{file} is empty"):
        opened("aircraft", data)


def test_boxes_are_fractions_of_the_image_without_its_banner(data):
    dataset = opened("aircraft", data)
    assert annotations(dataset) is None
    write_lines(data / "images_box.txt", ["0000010 1 3 10 8"])
    np.testing.assert_allclose(annotations(dataset)["0000010.jpg"].box, [0, 0.2, 1, 0.8])


def test_the_official_lists_give_the_official_counts(real_data):
    dataset = read_dataset(DatasetSettings(name="aircraft", root=str(real_data / "annotations")))
    assert (dataset.counts(), dataset.shortfalls) == ((6667, 3333, 100), [])
