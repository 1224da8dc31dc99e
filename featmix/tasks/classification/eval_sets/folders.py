"""Test sets of class folders: a user's own, and ImageNet-A and -R."""

import copy
import unicodedata
from collections import Counter
from collections.abc import Collection, Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch

from featmix.console import complain
from featmix.data.images import FileImages, ImageSet
from featmix.data.settings import DatasetSettings
from featmix.data.splits import balanced
from featmix.datasets.class_folders import ClassFolders
from featmix.datasets.folder_reading import FolderReading, LabelledPaths
from featmix.datasets.leftovers import require_explained
from featmix.datasets.lists import ListReader
from featmix.errors import FeatmixError, did_you_mean
from featmix.tasks.classification.eval_sets.classified import ClassifiedSet
from featmix.tasks.classification.task import Classification

OFFICIAL_IMAGES = {"imagenet_a": 7_500, "imagenet_r": 30_000}


def read_folder(
    name: str, folder: Path, task: Classification, overrides: Mapping[str, Any]
) -> ClassifiedSet:
    classes = task.context.dataset.classes
    split = LabelledPaths.of_folders(ClassFolders(folder), folder)
    # No split is drawn, so groups do not matter.
    settings = DatasetSettings(name="folder", root=str(folder), group_column="")
    reading = FolderReading({"test": split}, ListReader(folder, settings, {"test"}))
    try:
        require_explained(reading)
    except FeatmixError as error:
        raise FeatmixError(
            f"{error}\nThose keys are for a dataset=folder. From a --test-set, move the files out."
        ) from error
    images = split.images(folder, labels_by_name(split.classes, classes, folder))
    images.prepared()
    left_out = Counter(reading.left_out.values())
    for note in [*split.notes, *(f"Left out {n:,} {what}." for what, n in left_out.items())]:
        complain(note)
    if (present := len(images.present_classes())) < len(classes):
        complain(f"{folder} has {present:,} of the {len(classes):,} classes. All can be predicted.")
    return ClassifiedSet(name=name, task=task, samples=limited(images, overrides), folder=folder)


def read_imagenet_subset(
    name: str, folder: Path, task: Classification, overrides: Mapping[str, Any]
) -> ClassifiedSet:
    """The benchmark's list says which 200 logits count, so a lost folder makes it no easier."""
    wnids, tree, classes = (
        set(imagenet_wnids(name)),
        ClassFolders(folder),
        task.context.dataset.classes,
    )
    for other in sorted(tree.classes - wnids):
        raise FeatmixError(
            f"{folder / other} is none of the {len(wnids)} classes of {name}, which are named by "
            "WordNet ids. Is this the right folder?"
        )
    images = labelled_images(tree, classes)
    is_scored = np.isin(classes, sorted(wnids))
    shortfalls = [
        *shortfall("images", len(images), OFFICIAL_IMAGES[name]),
        *shortfall("classes", len(tree.classes), len(wnids)),
    ]
    if is_scored.sum() < len(wnids):
        shortfalls.append(f"The network knows {is_scored.sum()} of its {len(wnids)} classes.")
    task = copy.copy(task)
    task.absent_classes = torch.from_numpy(~is_scored).to(task.context.runtime.device)
    return ClassifiedSet(
        name=name,
        task=task,
        samples=limited(images, overrides),
        folder=folder,
        shortfalls=shortfalls,
        subset=np.flatnonzero(is_scored),
    )


def imagenet_wnids(name: str) -> list[str]:
    """From timm's file, without the seconds that importing timm takes."""
    timm = find_spec("timm")
    assert timm is not None and timm.origin is not None
    path = Path(timm.origin).with_name("data") / "_info" / f"{name}_synsets.txt"
    return path.read_text(encoding="utf-8").split()


def labelled_images(tree: ClassFolders, classes: list[str]) -> FileImages:
    """Of a benchmark, which is decoded as stored. Refuses damaged files as a run does."""
    tree.require_classes()
    images = tree.images(labels_by_name(tree.classes, classes, tree.root))
    images.set_decoding(as_stored=True)
    images.prepared()
    return images


def labels_by_name(names: Collection[str], classes: list[str], folder: Path) -> dict[str, int]:
    """The network's logit for each name. A folder writes the / of a class as - or _."""
    known = [unicodedata.normalize("NFC", name) for name in classes]
    spellings = [{name, name.replace("/", "-"), name.replace("/", "_")} for name in known]
    label_of = {name: label for label, each in enumerate(spellings) for name in each}
    # ImageNetV2 numbers ImageNet's classes from 0. The devkit's other order counts from 1.
    if "0" in names and set(known) <= set(wnids := imagenet_wnids("imagenet")):
        label_of |= {str(n): label_of[wnid] for n, wnid in enumerate(wnids) if wnid in label_of}
    if unknown := sorted(set(names) - label_of.keys()):
        raise FeatmixError(
            f"The network does not know {len(unknown):,} of the {len(names):,} classes in "
            f"{folder}, such as {unknown[0]!r}.{did_you_mean(unknown[0], known)} Its own start at "
            f"{', '.join(known[:3])}. Give the folder that holds CLASS/IMAGE, with those names."
        )
    counts = Counter(name for each in spellings for name in each)
    for name in (name for name in sorted(names) if counts[name] > 1):
        raise FeatmixError(f"{name!r} in {folder} names {counts[name]} of the network's classes.")
    return {name: label_of[name] for name in names}


def limited(images: ImageSet, overrides: Mapping[str, Any]) -> ImageSet:
    """Only the command's `dataset.test_size` applies; the run's was for its own test split."""
    if (size := overrides.get("dataset.test_size")) is None:
        return images
    if size > len(images):
        raise FeatmixError(
            f"dataset.test_size={size} is more than the {len(images):,} images that there are."
        )
    return images.subset(balanced(images.labels, size))


def shortfall(noun: str, found: int, official: int) -> list[str]:
    message = f"The copy has {found:,} {noun}; the official set has {official:,}."
    return [message] if found != official else []
