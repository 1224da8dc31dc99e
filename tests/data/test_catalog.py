import subprocess
import sys

import numpy as np
import pytest

from featmix.data.check import check_dataset
from featmix.data.dataset import Counts, annotations
from featmix.data.settings import DatasetSettings
from featmix.datasets import aircraft
from featmix.errors import FeatmixError
from featmix.registry import DATASETS
from tests.data import copies
from tests.data.copies import names, opened


def test_every_dataset_has_a_reader():
    assert len(DATASETS) >= 11 and all(callable(entry.target) for entry in DATASETS.values())


@pytest.mark.slow
def test_reading_imports_no_heavy_library():
    program = (
        "import sys; from featmix.data import catalog, check;"
        "catalog.open_dataset(catalog.DatasetSettings());"
        "sys.exit(bool({'sklearn', 'scipy.io', 'scipy.sparse'} & set(sys.modules)))"
    )
    subprocess.run([sys.executable, "-c", program], check=True)


def test_the_digits_are_scikit_learns():
    from sklearn.datasets import load_digits

    digits, dataset = load_digits(), opened("digits", "unused")
    pixels = np.concatenate([dataset.train.pixels, dataset.test.pixels])
    labels = np.concatenate([dataset.train.labels, dataset.test.labels])
    assert pixels.dtype == np.uint8 and (pixels == pixels[..., :1]).all()
    ours = np.column_stack([np.rint(pixels[..., 0].reshape(-1, 64) / 255 * 16), labels])
    assert sorted(ours.tolist()) == sorted(np.column_stack([digits.data, digits.target]).tolist())
    assert dataset.std[0] == pytest.approx(dataset.train.pixels.std() / 255, abs=1e-4)
    assert dataset.shortfalls == [] and annotations(dataset) is None


def test_splits_and_subsets_stay_as_released():
    """A change here would give every stored run a new hash."""
    assert opened("digits", "unused").fingerprint() == {
        "train": "b6e614dc0dbd9df1",
        "test": "c8b310c4116bf352",
    }
    part = opened("digits", "unused", train_size=100, test_size=30, val_fraction=0.2)
    assert part.fingerprint() == {
        "train": "fd09190c053f1a3d",
        "val": "489684dfec1e8ab4",
        "test": "c9335f9087e6e885",
    }


def test_validation_images_come_out_of_the_training_subset():
    whole = opened("digits", "unused", train_size=100)
    dataset = opened("digits", "unused", train_size=100, test_size=30, val_fraction=0.2)
    counts = {split: set(np.bincount(part.labels)) for split, part in dataset.splits().items()}
    assert counts == {"train": {8}, "val": {2}, "test": {3}}
    assert sorted(names(dataset.train) + names(dataset.val)) == names(whole.train)


def test_first_classes_cut_every_split_and_a_long_tail_only_training():
    whole = opened("digits", "unused")
    dataset = opened("digits", "unused", first_classes=3, train_size=300, imbalance=4)
    assert dataset.classes == ["0", "1", "2"]
    assert np.bincount(dataset.train.labels).tolist() == [100, 50, 25]
    assert np.array_equal(dataset.test.pixels, whole.test.pixels[whole.test.labels < 3])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"train_size": 1349}, "dataset.train_size=1349 is more than the 1,348"),
        ({"test_size": 450}, "dataset.test_size=450 is more than the 449"),
        ({"first_classes": 11}, "dataset.first_classes=11 is more than the 10"),
        ({"imbalance": 200}, "dataset.imbalance=200 leaves the class 9 without"),
        ({"val_fraction": 0.0001}, "holds out none"),
        ({"train_size": 10, "val_fraction": 0.5}, "holds out none"),
    ],
)
def test_impossible_subsets_are_refused(settings, message):
    with pytest.raises(FeatmixError, match=message):
        opened("digits", "unused", **settings)


def test_a_small_copy_opens_with_one_warning(tmp_path, capsys):
    dataset = opened("cub", copies.cub(tmp_path), train_size=3)
    assert dataset.shortfalls == [
        "The copy has 9 training images; the official set has 5,994.",
        "The copy has 3 test images; the official set has 5,794.",
        "The copy has 3 classes; the official set has 200.",
    ]
    (warning,) = capsys.readouterr().err.splitlines()
    assert "not comparable" in warning


def test_a_whole_copy_has_no_shortfall_whatever_the_subset(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(aircraft, "OFFICIAL", Counts(3, 3, 3))
    assert opened("aircraft", copies.aircraft(tmp_path), train_size=1).shortfalls == []
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize("name", ["imagenet", "cub", "aircraft", "cars", "folder"])
def test_a_wrong_root_is_named(tmp_path, name):
    (tmp_path / "set.tgz").touch()
    for root, message in (("", "dataset.root"), ("typo", "does not exist"), ("set.tgz", "a file")):
        with pytest.raises(FeatmixError, match=message):
            opened(name, tmp_path / root)


def test_a_root_may_be_relative_or_start_with_a_tilde(tmp_path, monkeypatch):
    folder = copies.cub(tmp_path / "my data [1]" / "CUB_200_2011")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(folder)
    assert opened("cub", "~/my data [1]").folder == opened("cub", ".").folder == folder


@pytest.mark.parametrize("name", ["cifar", "cub", "aircraft", "imagenet"])
def test_the_users_files_are_left_as_they_are(tmp_path, name):
    getattr(copies, name)(tmp_path)
    name = name.replace("cifar", "cifar10")
    copies.settle(tmp_path)
    before = copies.snapshot(tmp_path)
    opened(name, tmp_path).fingerprint()
    assert check_dataset(DatasetSettings(name=name, root=str(tmp_path))).ok
    assert copies.snapshot(tmp_path) == before


@pytest.mark.parametrize(
    ("name", "below", "counts"),
    [
        ("cifar10", "", (5000, 1000, 10)),
        ("cifar100", "", (12000, 3000, 100)),
        ("cub", "", (600, 515, 20)),
        ("aircraft", "", (4, 2, 100)),
        ("cars", "", (48, 48, 196)),
        ("cars", "other_layouts/cars_merged", (26, 22, 196)),
        ("imagenet", "", (400, 150, 10)),
    ],
)
def test_the_real_samples(real_data, name, below, counts):
    dataset = opened(name, real_data / below)
    assert (len(dataset.train), len(dataset.test), len(dataset.classes)) == counts
    assert dataset.test.load(len(dataset.test) - 1).mode == "RGB"
