"""CIFAR-10 and CIFAR-100: the python archive, the binary archive, or class folders."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from featmix import console
from featmix.data.dataset import Counts, Dataset
from featmix.data.download import SOURCES
from featmix.data.images import ArrayImages, FileImages, ImageSet
from featmix.data.locate import (
    absent,
    candidates,
    choose_copy,
    image_folder,
    plain,
    root_of,
    subfolders,
)
from featmix.data.samples import Unreadable
from featmix.data.settings import DatasetSettings
from featmix.datasets import cifar_archives
from featmix.datasets.cifar_archives import ARCHIVES, CLASSES, SIDE, Archive
from featmix.datasets.class_folders import (
    TEST,
    TRAIN,
    VAL,
    ClassFolders,
    numbered,
)
from featmix.errors import FeatmixError, did_you_mean

MEAN = (125.3 / 255, 123.0 / 255, 113.9 / 255)
STD = (63.0 / 255, 62.1 / 255, 66.7 / 255)
FOLDER_ENDINGS = (
    "-batches-py",
    "-python",
    "-batches-bin",
    "-binary",
    "",
    "-dataset",
    "-images",
    "-png",
)


class CifarFiles(FileImages):
    def load(self, index: int) -> Image.Image:
        image = super().load(index)
        if image.size != (SIDE, SIDE):
            reason = f"it has {image.width} × {image.height} pixels, not CIFAR's {SIDE} × {SIDE}"
            raise Unreadable.at(self.path(index), reason)
        return image

    def prepared(self) -> ArrayImages:
        self.require_files()
        pixels = np.empty((len(self), SIDE, SIDE, 3), dtype=np.uint8)
        with console.progress(f"Reading {self.root}", len(self)) as advance:
            for index in range(len(self)):
                pixels[index] = np.asarray(self.load(index))
                advance(1)
        return ArrayImages(pixels, self.labels)


class _Copy(NamedTuple):
    layout: str
    classes: list[str]
    train: ImageSet
    test: ImageSet
    notes: list[str]


def read(settings: DatasetSettings) -> Dataset:
    name = settings.name
    official, folder = CLASSES[name].split(), _locate(settings)
    if archive := _archive_in(folder, name):
        copy = _read_archive(folder, archive, official)
    else:
        copy = _read_folders(folder, official, name)
    return Dataset(
        name=name,
        folder=folder,
        mean=MEAN,
        std=STD,
        official=Counts(50_000, 10_000, len(official)),
        **copy._asdict(),
    )


def _locate(settings: DatasetSettings) -> Path:
    """The layouts hold the same images, and are tried in a fixed order."""
    name, root = settings.name, root_of(settings)
    dashed = name.replace("cifar", "cifar-")
    names = [*(dashed + ending for ending in FOLDER_ENDINGS), name, "cifar"]
    folders = list(candidates(root, names))
    layouts = [[each for each in folders if _archive_in(each, name) == a] for a in ARCHIVES[name]]
    layouts.append([each for each in folders if subfolders(each, TRAIN)])
    # A mere test/ in a root of many datasets is no reason not to download.
    layouts.append(
        [each for each in folders if "cifar" in plain(each.name) and subfolders(each, TEST)]
    )
    for copies in layouts:
        if folder := choose_copy(copies, names):
            return folder
    for folder in folders:
        if any((folder / known.names).is_file() for known in ARCHIVES[name]):
            raise FeatmixError(
                f"{folder} has {name}'s class names but none of its batch files. Restore them, "
                "or move the folder away to download it."
            )
    for other in ARCHIVES:
        if _archive_in(root, other):
            raise FeatmixError(f"{root} holds {other}, not {name}. Change dataset or dataset.root.")
    raise absent(settings, "batch files or train/", SOURCES[name])


def _archive_in(folder: Path, name: str) -> Archive | None:
    for archive in ARCHIVES[name]:
        if any((folder / file).is_file() for file in (*archive.train, archive.test)):
            return archive
    return None


def _read_archive(folder: Path, archive: Archive, official: list[str]) -> _Copy:
    classes = official
    if (folder / archive.names).is_file():
        classes = cifar_archives.read_class_names(archive, folder / archive.names)
    batches, errors = [], []
    train_files = archive.train if any((folder / file).exists() for file in archive.train) else ()
    for file in (*train_files, archive.test):
        try:
            batches.append(cifar_archives.read_batch(archive, folder / file, len(classes)))
        except FeatmixError as error:
            errors.append(str(error))
    if errors:
        raise FeatmixError("\n".join(errors))

    relabel = np.arange(len(classes))
    label_of = numbered([plain(name) for name in official])
    if all(plain(name) in label_of for name in classes):
        relabel, classes = np.array([label_of[plain(name)] for name in classes]), official
    elif len(classes) > len(official):
        raise FeatmixError(
            f"{folder / archive.names} names {len(classes)} classes, not {len(official)}. "
            "Restore it, or remove it to use the official names."
        )

    def joined(batches: list[tuple[np.ndarray, np.ndarray]]) -> ArrayImages:
        pixels, labels = zip(*batches, strict=True)
        return ArrayImages(np.concatenate(pixels), relabel[np.concatenate(labels)])

    layout = f"the {archive.kind} archive"
    test = joined(batches[-1:])
    if not train_files:
        note = f"{folder / archive.train[0]} is missing."
        return _Copy(layout, classes, test.subset(np.arange(0)), test, [note])
    return _Copy(layout, classes, joined(batches[:-1]), test, [])


def _read_folders(folder: Path, official: list[str], name: str) -> _Copy:
    train = image_folder(folder, *TRAIN)
    test = image_folder(folder, *TEST) or image_folder(folder, *VAL)
    if test is None:
        raise FeatmixError(f"{folder} has train/ but no test/. Restore test/CLASS/.")
    splits, notes = [], []
    for root in filter(None, (train, test)):
        # The innermost folder, since some copies of CIFAR-100 have SUPERCLASS/CLASS/.
        tree = ClassFolders(root, level=-1)
        tree.require_classes()
        labels = tree.labels(_official_labels(tree, official, name))
        splits.append(
            CifarFiles.from_names(root, tree.listing.names, labels, sizes=tree.listing.sizes)
        )
        notes += tree.notes
    train_images = splits[0] if train else splits[0].subset(np.arange(0))
    return _Copy("class folders", official, train_images, splits[-1], notes)


def _official_labels(tree: ClassFolders, official: list[str], name: str) -> dict[str, int]:
    """A folder is named after its class, or after its label."""
    by_name = numbered([plain(known) for known in official])
    labels = {}
    for found in sorted(tree.classes):
        label = int(found) if found.isdecimal() else by_name.get(plain(found))
        if label is None or label >= len(official):
            raise FeatmixError(
                f"{tree.root} has a folder {found}, which is no class of {name}."
                f"{did_you_mean(found, official)} Rename it, correct dataset.root, "
                "or use dataset=folder."
            )
        labels[found] = label
    return labels
