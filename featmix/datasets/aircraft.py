"""FGVC-Aircraft's 100 variants: trained on trainval, tested on test."""

from functools import partial
from pathlib import Path

import numpy as np

from featmix.data.dataset import Annotation, Counts, Dataset
from featmix.data.download import SOURCES
from featmix.data.images import FileImages
from featmix.data.lists import read_names, read_table, records, words
from featmix.data.locate import find_folder, image_folder
from featmix.data.settings import DatasetSettings, register_dataset
from featmix.datasets.class_folders import numbered
from featmix.errors import FeatmixError, did_you_mean

OFFICIAL = Counts(6667, 3333, 100)
BANNER_ROWS = 20
FOLDERS = ("fgvc-aircraft-2013b", "fgvc-aircraft", "aircraft", "aircrafts", "fgvc", "data")
SIGNS = ("variants.txt", "images_variant_trainval.txt", "images_variant_test.txt")


@register_dataset("aircraft")
def read(settings: DatasetSettings) -> Dataset:
    folder = find_folder(settings, FOLDERS, SIGNS, SOURCES["aircraft"])
    classes = read_names(folder / "variants.txt")
    if len(classes) > OFFICIAL.classes:
        raise FeatmixError(
            f"{folder / 'variants.txt'} has {len(classes)} lines, but there are "
            f"{OFFICIAL.classes} variants. Remove any heading or comment: it would shift labels."
        )
    label_of = numbered(classes)
    images = image_folder(folder, "images") or folder / "images"
    seen: dict[str, Path] = {}
    banner = BANNER_ROWS if settings.cut_banner else 0

    def split(*parts: str) -> FileImages:
        names, labels = [], []
        for part in parts:
            path = _list_file(folder, part)
            for image, variant in read_table(path, id=_image_id, variant=words).items():
                if variant not in label_of:
                    raise FeatmixError(
                        f"{path} gives image {image} the variant {variant!r}, which is not in "
                        f"variants.txt.{did_you_mean(variant, classes)}"
                    )
                if seen.setdefault(image, path) != path:
                    raise FeatmixError(
                        f"Image {image} is in both {seen[image]} and {path.name}. "
                        "Restore the lists from the dataset's archive."
                    )
                names.append(f"{image}.jpg")
                labels.append(label_of[variant])
        return FileImages.from_names(images, names, labels, banner)

    in_halves = _list_file(folder, "val").exists() and not _list_file(folder, "trainval").exists()
    return Dataset(
        name=settings.name,
        classes=classes,
        train=split("train", "val") if in_halves else split("trainval"),
        test=split("test"),
        layout="the official variant lists beside images/",
        folder=folder,
        official=OFFICIAL,
        read_annotations=partial(_annotations, folder / "images_box.txt"),
    )


def _list_file(folder: Path, part: str) -> Path:
    return folder / f"images_variant_{part}.txt"


def _image_id(text: str) -> str:
    """An id stays text, because it has leading zeros."""
    return text.removesuffix(".jpg")


def _annotations(path: Path) -> dict[str, Annotation]:
    if not path.is_file():
        return {}
    rows = records(path, id=_image_id, xmin=float, ymin=float, xmax=float, ymax=float)
    # The file counts pixels from 1, and includes both ends.
    return {
        f"{image}.jpg": Annotation(np.array([left - 1, top - 1, right, bottom]), None)
        for _, (image, left, top, right, bottom) in rows
    }
