import os
import shutil

import numpy as np
import pytest
from scipy.io import savemat

from featmix.data.catalog import read_dataset
from featmix.data.dataset import annotations
from featmix.data.settings import DatasetSettings
from featmix.errors import FeatmixError
from tests.data import copies
from tests.data.copies import opened

CLASS_NAMES = np.array([f"Car {number} 2012" for number in range(1, 197)], dtype=object)
LABELS = {"train": [2, 0, 1], "test": [1, 2]}
BOX = {"bbox_x1": 3, "bbox_y1": 1, "bbox_x2": 6, "bbox_y2": 3}
WITH_LABELS = "cars_test_annos_withlabels.mat"


def save(path, rows, **variables):
    """A MATLAB struct array, with numbers as uint8 like the official files."""
    cells = [tuple(v if isinstance(v, str) else np.uint8(v) for v in row.values()) for row in rows]
    path.parent.mkdir(parents=True, exist_ok=True)
    savemat(path, {"annotations": np.array(cells, [(key, "O") for key in rows[0]]), **variables})


def devkit(folder):
    for split, file in (("train", "devkit/cars_train_annos.mat"), ("test", WITH_LABELS)):
        rows = []
        for number, label in enumerate(LABELS[split], start=1):
            copies.write_image(folder / f"cars_{split}" / f"{number:05d}.jpg", label)
            rows.append({**BOX, "class": label + 1, "fname": f"{number:05d}.jpg"})
        save(folder / file, rows)
    save(folder / "devkit/cars_test_annos.mat", [{**BOX, "fname": "00001.jpg"}])
    savemat(folder / "devkit/cars_meta.mat", {"class_names": CLASS_NAMES})
    return folder


def merged(folder):
    rows = []
    for split, labels in LABELS.items():
        for label in labels:
            path = f"car_ims/{len(rows) + 1:06d}.jpg"
            copies.write_image(folder / path, label)
            is_test = split == "test"
            rows.append({"relative_im_path": path, **BOX, "class": label + 1, "test": is_test})
    save(folder / "cars_annos.mat", rows, class_names=CLASS_NAMES)
    return folder


def doubled(name):
    return [(name, "moving"), ("moving", f"{name}/{name}")]


@pytest.mark.parametrize(
    ("make", "moves"),
    [
        (devkit, []),
        (devkit, doubled("cars_train") + doubled("cars_test")),
        (devkit, [(WITH_LABELS, f"devkit/{WITH_LABELS}")]),
        (devkit, [(WITH_LABELS, "cars_test_annos_withlabels (1).mat")]),
        (devkit, [(WITH_LABELS, "devkit/cars_test_annos.mat")]),
        (devkit, [("devkit", "car_devkit/devkit")]),
        (merged, []),
        (merged, doubled("car_ims")),
        (lambda folder: merged(devkit(folder)), []),
        (lambda folder: merged(devkit(folder)), [("car_ims", "elsewhere")]),
        (lambda folder: merged(devkit(folder)), [("cars_annos.mat", "elsewhere")]),
    ],
)
def test_layouts(tmp_path, make, moves):
    folder = make(tmp_path / "stanford_cars")
    for old, new in moves:
        os.renames(folder / old, folder / new)
    copies.litter(folder)
    dataset = opened("cars", tmp_path)
    assert {split: part.labels.tolist() for split, part in dataset.splits().items()} == LABELS
    assert dataset.classes == CLASS_NAMES.tolist()
    copies.assert_labels_match_images(dataset)
    np.testing.assert_allclose(
        annotations(dataset)[dataset.train.name(0)].box, [0.25, 0, 0.75, 0.5]
    )


@pytest.mark.parametrize(
    ("removed", "message"),
    [
        (["devkit", "car_ims"], "these labels belong to other images"),
        (["cars_train", "cars_test", "cars_annos.mat"], "labels belong to other images"),
        (["car_ims", WITH_LABELS], f"no test labels.*{WITH_LABELS}"),
        (["car_ims", "cars_test"], "lacks cars_test/"),
        (["car_ims", "cars_annos.mat", "devkit"], "lacks devkit/cars_train_annos.mat"),
        (["car_ims", "cars_train", "cars_test", "devkit"], "no car_ims/"),
    ],
)
def test_halves_that_do_not_fit_are_refused(tmp_path, removed, message):
    merged(devkit(tmp_path))
    for path in (tmp_path / name for name in removed):
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    with pytest.raises(FeatmixError, match=message):
        opened("cars", tmp_path)


@pytest.mark.parametrize(
    ("source", "target", "message"),
    [
        ("devkit/cars_test_annos.mat", WITH_LABELS, "no test labels"),
        ("cars_annos.mat", "devkit/cars_train_annos.mat", "no 'fname'"),
        ("devkit/cars_meta.mat", WITH_LABELS, "no variable 'annotations'"),
        ("cars_train/00001.jpg", WITH_LABELS, f"Cannot read .*{WITH_LABELS}"),
    ],
)
def test_a_file_under_anothers_name_is_refused(tmp_path, source, target, message):
    shutil.rmtree(merged(devkit(tmp_path)) / "car_ims")
    shutil.copy(tmp_path / source, tmp_path / target)
    with pytest.raises(FeatmixError, match=message):
        opened("cars", tmp_path)


@pytest.mark.parametrize("stored", [0, 196, 197])
def test_classes_count_from_one(tmp_path, stored):
    save(devkit(tmp_path) / WITH_LABELS, [{"class": stored, "fname": "00001.jpg"}])
    if stored == 196:
        assert opened("cars", tmp_path).test.labels.tolist() == [195]
    else:
        with pytest.raises(FeatmixError, match=f"class {stored}, outside 1 to 196"):
            opened("cars", tmp_path)


def test_the_official_lists_give_the_official_counts_in_both_layouts(real_data, tmp_path):
    (tmp_path / "devkit").symlink_to(real_data / "annotations" / "cars")
    sizes = []
    for folders in (["cars_train", "cars_test"], ["car_ims"]):
        for folder in folders:
            (tmp_path / folder).mkdir()
        dataset = read_dataset(DatasetSettings(name="cars", root=str(tmp_path)))
        assert dataset.layout.startswith(folders[0])
        assert (dataset.counts(), dataset.shortfalls) == ((8144, 8041, 196), [])
        sizes.append([np.bincount(part.labels).tolist() for part in dataset.splits().values()])
    assert sizes[0] == sizes[1]
