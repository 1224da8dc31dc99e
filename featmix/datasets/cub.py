"""CUB-200-2011. Its lists decide what belongs to it, since copies carry extra files."""

from collections import Counter
from functools import partial
from pathlib import Path

import numpy as np

from featmix.data.dataset import Annotation, Counts, Dataset
from featmix.data.download import SOURCES
from featmix.data.images import FileImages
from featmix.data.lists import read_table, records, words
from featmix.data.locate import find_folder, image_folder
from featmix.data.settings import DatasetSettings, register_dataset
from featmix.errors import FeatmixError

FOLDERS = ("CUB_200_2011", "cub2011", "cub200", "cub")
LISTS = ("images.txt", "image_class_labels.txt", "train_test_split.txt")


@register_dataset("cub")
def read(settings: DatasetSettings) -> Dataset:
    folder = find_folder(settings, FOLDERS, LISTS, SOURCES["cub"])
    names, class_ids, is_train, classes = _read_lists(folder)
    label_of = {class_id: label for label, class_id in enumerate(sorted(classes))}
    images = image_folder(folder, "images") or folder / "images"

    def split(train: bool) -> FileImages:
        ids = [image for image in sorted(names) if is_train[image] == train]
        labels = [label_of[class_ids[image]] for image in ids]
        return FileImages.from_names(images, [names[image] for image in ids], labels)

    return Dataset(
        name=settings.name,
        classes=[classes[class_id] for class_id in label_of],
        train=split(True),
        test=split(False),
        layout="the official lists beside images/",
        folder=folder,
        official=Counts(5994, 5794, 200),
        read_annotations=partial(_annotations, folder),
    )


def _read_names(folder: Path) -> dict[int, str]:
    return read_table(folder / "images.txt", id=int, path=lambda path: path.replace("\\", "/"))


def _read_lists(
    folder: Path,
) -> tuple[dict[int, str], dict[int, int], dict[int, int], dict[int, str]]:
    """Return the path, class id and training flag by image id, and the names by class id."""
    labels_file, split_file = folder / "image_class_labels.txt", folder / "train_test_split.txt"
    names = _read_names(folder)
    class_ids = read_table(labels_file, id=int, class_id=int)
    is_train = read_table(split_file, id=int, is_train=int)
    classes = read_table(folder / "classes.txt", class_id=int, name=words)

    remedy = "Restore the lists from the dataset's archive."
    if twice := [name for name, times in Counter(names.values()).items() if times > 1]:
        raise FeatmixError(f"{folder / 'images.txt'} lists {twice[0]} twice. {remedy}")
    class_names = set(classes.values())
    for image, name in names.items():
        for path, table in ((labels_file, class_ids), (split_file, is_train)):
            if image not in table:
                raise FeatmixError(f"{path} has no line for image {image} ({name}). {remedy}")
        if is_train[image] not in (0, 1):
            raise FeatmixError(
                f"{split_file} has {is_train[image]} for image {image}: 1 is train and 0 is test."
            )
        if class_ids[image] not in classes:
            raise FeatmixError(
                f"{labels_file} gives image {image} the class {class_ids[image]}, which is not in "
                f"classes.txt. {remedy}"
            )
        class_folder, labelled = name.partition("/")[0], classes[class_ids[image]]
        if class_folder in class_names and class_folder != labelled:
            raise FeatmixError(
                f"{labels_file} labels {name} as {labelled}: these labels belong to other "
                f"images. {remedy}"
            )
    return names, class_ids, is_train, classes


def _annotations(folder: Path) -> dict[str, Annotation]:
    boxes: dict[int, np.ndarray] = {}
    if (path := folder / "bounding_boxes.txt").is_file():
        rows = records(path, id=int, x=float, y=float, width=float, height=float)
        boxes = {image: np.array([x, y, x + w, y + h]) for _, (image, x, y, w, h) in rows}
    parts: dict[int, list[tuple[float, float, int]]] = {}
    if (path := folder / "parts" / "part_locs.txt").is_file():
        rows = records(path, id=int, part=int, x=float, y=float, visible=int)
        for _, (image, part, x, y, visible) in rows:
            parts.setdefault(image, []).extend([(x, y, part)] if visible else [])
    tables = {image: np.array(visible).reshape(-1, 3) for image, visible in parts.items()}
    places = {image: (table[:, :2], table[:, 2].astype(int)) for image, table in tables.items()}
    return {
        name: Annotation(boxes.get(image), *places.get(image, (None, None)))
        for image, name in _read_names(folder).items()
        if image in boxes or image in parts
    }
