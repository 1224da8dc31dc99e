"""Stanford Cars. Its two releases number the same images differently, and must not be mixed."""

from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from featmix.data.dataset import Annotation, Counts, Dataset
from featmix.data.images import FileImages
from featmix.data.locate import candidates, choose, find_folder, image_folder
from featmix.data.settings import DatasetSettings, register_dataset
from featmix.errors import FeatmixError

FOLDERS = ("stanford_cars", "stanford-cars-dataset", "cars196", "cars")
SIGNS = ("cars_train", "cars_test", "car_ims", "cars_annos.mat", "cars_train_annos.mat")
TEST_LABELS = "cars_test_annos_withlabels.mat"
ONE_FILE = "They differ: keep the official one, and move the other away."
HOW_TO_GET = (
    "The official links are dead. From a mirror, get cars_train/, cars_test/, devkit/ and "
    f"{TEST_LABELS} (or car_ims/ and cars_annos.mat), and put them in stanford_cars/ under "
    "dataset.root."
)


class _CarsSplit(NamedTuple):
    images: Path
    labels_file: Path
    rows: np.ndarray  # the file's `annotations` for this split


@register_dataset("cars")
def read(settings: DatasetSettings) -> Dataset:
    folder = find_folder(settings, FOLDERS, SIGNS, HOW_TO_GET)
    merged_images, merged_labels = image_folder(folder, "car_ims"), _find(folder, "cars_annos.mat")
    if merged_images and merged_labels:
        layout = "car_ims/ with cars_annos.mat"
        classes, train, test = _read_merged(merged_images, merged_labels)
    elif merged_images and not image_folder(folder, "cars_train"):
        raise FeatmixError(
            f"{folder} has car_ims/ but no cars_annos.mat. Get that file; the devkit's labels "
            "belong to other images."
        )
    else:
        layout = "cars_train/ and cars_test/ with the devkit"
        classes, train, test = _read_devkit(folder)
    return Dataset(
        name=settings.name,
        classes=classes,
        train=_images(train, len(classes)),
        test=_images(test, len(classes)),
        layout=layout,
        folder=folder,
        official=Counts(8144, 8041, 196),
        read_annotations=partial(_annotations, train),
    )


def _find(folder: Path, name: str) -> Path | None:
    return choose(_label_files(folder, name), (), ONE_FILE)


def _label_files(folder: Path, pattern: str) -> list[Path]:
    """Label files lie beside the devkit or inside it."""
    places = candidates(folder, ("devkit", "cardevkit", "carsdevkit"))
    return [path for place in places for path in sorted(place.glob(pattern))]


def _read_merged(images: Path, path: Path) -> tuple[list[str], _CarsSplit, _CarsSplit]:
    rows, names = _load(path, "annotations", "class_names")
    is_test = _numbers(path, rows, "test", range(2)) == 1
    return (
        _texts(names),
        _CarsSplit(images, path, rows[~is_test]),
        _CarsSplit(images, path, rows[is_test]),
    )


def _read_devkit(folder: Path) -> tuple[list[str], _CarsSplit, _CarsSplit]:
    train_images = image_folder(folder, "cars_train")
    test_images = image_folder(folder, "cars_test")
    train_file, merged = _find(folder, "cars_train_annos.mat"), _find(folder, "cars_annos.mat")
    if merged and not train_file:
        if not train_images and not test_images:
            raise FeatmixError(f"{folder} has cars_annos.mat but no car_ims/. Unpack it there.")
        raise FeatmixError(
            f"{merged} lists car_ims/, which is numbered differently from cars_train/ and "
            f"cars_test/: these labels belong to other images. Get devkit/ and {TEST_LABELS}, "
            "or car_ims/."
        )
    name_file = _find(folder, "cars_meta.mat") or merged
    if not (test_images and train_file and name_file):
        needed = {
            "cars_test/": test_images,
            "devkit/cars_train_annos.mat": train_file,
            "devkit/cars_meta.mat": name_file,
        }
        lacking = " and ".join(name for name, found in needed.items() if not found)
        raise FeatmixError(f"{folder} lacks {lacking}. {HOW_TO_GET}")

    classes = _texts(*_load(name_file, "class_names"))
    train_images = train_images or folder / "cars_train"  # Scoring does not need them.
    train = _CarsSplit(train_images, train_file, *_load(train_file, "annotations"))
    # Mirrors rename the labelled file, so its content decides.
    for pattern in (TEST_LABELS, "cars_test_annos*.mat"):
        rows = {path: _load(path, "annotations")[0] for path in _label_files(folder, pattern)}
        labelled = [path for path in rows if "class" in (rows[path].dtype.names or ())]
        if path := choose(labelled, (), ONE_FILE):
            return classes, train, _CarsSplit(test_images, path, rows[path])
    raise FeatmixError(
        f"{folder} has no test labels: the devkit's cars_test_annos.mat holds only boxes. "
        f"Get {TEST_LABELS} and put it beside devkit/."
    )


def _load(path: Path, *variables: str) -> list[np.ndarray]:
    from scipy.io import loadmat  # The import is slow.

    try:
        content = loadmat(path, squeeze_me=True, variable_names=variables)
        return [np.atleast_1d(content[variable]) for variable in variables]
    except KeyError as error:
        raise FeatmixError(f"{path} has no variable {error}. Get the original file.") from error
    except Exception as error:  # scipy raises many kinds of error on a damaged file.
        raise FeatmixError(f"Cannot read {path} ({error}). Get the original file.") from error


def _texts(values: np.ndarray) -> list[str]:
    return [str(value).strip() for value in values]


def _column(path: Path, rows: np.ndarray, field: str) -> np.ndarray:
    if field not in (rows.dtype.names or ()):
        raise FeatmixError(f"The annotations in {path} have no {field!r}. Get the original file.")
    return rows[field]


def _numbers(path: Path, rows: np.ndarray, field: str, allowed: range) -> np.ndarray:
    values = _column(path, rows, field)
    for value in values:
        if np.ndim(value) or value not in allowed:
            raise FeatmixError(
                f"{path} has {field} {value}, outside {allowed[0]} to {allowed[-1]}. "
                "Get the original file."
            )
    return values.astype(np.int64)


def _names(split: _CarsSplit) -> list[str]:
    # Each release has its own field, so a file renamed after the other's is caught too.
    field = "relative_im_path" if split.labels_file.name == "cars_annos.mat" else "fname"
    paths = _texts(_column(split.labels_file, split.rows, field))
    return [path.replace("\\", "/").rpartition("/")[2] for path in paths]


def _images(split: _CarsSplit, classes: int) -> FileImages:
    labels = _numbers(split.labels_file, split.rows, "class", range(1, classes + 1)) - 1
    return FileImages.from_names(split.images, _names(split), labels)


def _annotations(split: _CarsSplit) -> dict[str, Annotation]:
    fields = ("bbox_x1", "bbox_y1", "bbox_x2", "bbox_y2")
    if not set(fields) <= set(split.rows.dtype.names or ()):
        return {}
    # The file counts pixels from 1, and includes both ends.
    boxes = np.stack([split.rows[field].astype(float) for field in fields], axis=1) - (1, 1, 0, 0)
    return {name: Annotation(box, None) for name, box in zip(_names(split), boxes, strict=True)}
