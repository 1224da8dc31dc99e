"""What a classifier's test sets share, and the test set of a user's own class folders."""

import os
import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Self

import numpy as np

from featmix.augment.augmented import Augmented
from featmix.console import complain
from featmix.data.catalog import balanced_subset
from featmix.data.images import ImageSet
from featmix.data.locate import plain, subfolder
from featmix.data.samples import SampleSet
from featmix.data.settings import DatasetSettings
from featmix.datasets.class_folders import ClassFolders
from featmix.datasets.folder_reading import FolderReading, LabelledPaths
from featmix.datasets.leftovers import require_explained
from featmix.datasets.lists import ListReader
from featmix.datasets.shards import find_shards, read_shards
from featmix.errors import FeatmixError, did_you_mean
from featmix.inference.eval_sets import EvalSet, Scored, split_of
from featmix.runs.scores import PLAIN
from featmix.tasks.classification.metrics import Predictions, predictions_in
from featmix.training.task import Task

OWN_NAMES = ("test", "val", "occlusion", "fgsm")


@dataclass(kw_only=True)
class ClassifiedSet(EvalSet):
    """A test set whose scoring also gives each image's prediction."""

    absent_classes: np.ndarray | None = None  # (C,) bool, the classes that must not be predicted

    def score(self, net: Augmented) -> Scored:
        outputs, absent = self.outputs(net, self.samples, self.name), self.absent_classes
        metrics, found = self.task.compute_metrics(outputs), predictions_in(outputs, self.samples)
        if absent is not None and (found is None or absent[found.predicted].any()):
            raise self.eval_step_error("does not keep to a subset of the classes")
        if found is None:
            return Scored(metrics)
        return Scored(metrics, partial(self.write, title=self.name, parts={(): found}))

    def score_part(
        self, net: Augmented, images: SampleSet, description: str
    ) -> tuple[dict[str, float], Predictions]:
        """Score one part of a test set that has several."""
        outputs = self.outputs(net, images, f"{self.name}, {description}")
        metrics, found = self.task.compute_metrics(outputs), predictions_in(outputs, images)
        if found is None or "top1_error" not in metrics:
            raise self.eval_step_error("gives no top-1 error of each image")
        return metrics, found

    def write(self, folder: Path, **options: Any) -> None:
        from featmix.tasks.classification.score_files import write_outputs  # imports matplotlib

        write_outputs(folder, classes=self.task.context.dataset.classes, **options)

    def directions(self, metrics: Mapping[str, float]) -> dict[str, str]:
        lower = {name: "min" for name in metrics if name.endswith(("_error", "loss", "mce"))}
        higher = {name: "max" for name in metrics if name.endswith(("_accuracy", "_f1", "_auc"))}
        return lower | higher | super().directions(metrics)

    def eval_step_error(self, fault: str) -> FeatmixError:
        return FeatmixError(
            f"The eval_step of task={self.task.context.config.task.name} {fault}, which "
            f"{self.name} needs. Override class_logits in its place."
        )


@dataclass(frozen=True)
class AskedSet:
    """One `--test-set NAME`, `NAME=PATH` or `PATH`, with all that its reader needs."""

    name: str
    path: Path | None
    task: Task
    overrides: Mapping[str, Any]  # the settings that the command changed

    @classmethod
    def parse(
        cls, text: str, names: Collection[str], task: Task, overrides: Mapping[str, Any]
    ) -> Self:
        """A folder that has one of the known `names`, in any spelling, is that test set."""
        known = {plain(name): name for name in names}
        name, is_named, path = text.partition("=")
        # Unlike Path's methods, those of os.path do not raise for a name that is too long.
        if not is_named or os.path.isdir(text):  # noqa: PTH112
            name, path = "", text
        folder = Path(os.path.abspath(os.path.expanduser(path)))  # noqa: PTH100, PTH111
        if not (path and os.path.isdir(folder)):  # noqa: PTH112
            if not name and os.sep not in path and plain(path) in known:
                return cls(known[plain(path)], None, task, overrides)
            choices = [*OWN_NAMES, *names]
            advice = " For a step of 2/255, give fgsm_2." if "fgsm" in text.lower() else ""
            raise FeatmixError(
                f"--test-set {text} is neither a folder nor one of {', '.join(choices)}."
                + (advice or did_you_mean(text, choices))
            )
        name = name or re.sub(r"[^\w.-]+", "_", folder.name).strip("_.-")
        if name.lower() == "train" or split_of(name.lower()) or not PLAIN.fullmatch(name):
            raise FeatmixError(
                f"{name!r} cannot name the scores on {folder}. Give --test-set NAME=PATH, with a "
                "NAME of up to 40 letters, digits, _, - and dots, and none of train, "
                f"{', '.join(OWN_NAMES)}."
            )
        return cls(known.get(plain(name), name), folder, task, overrides)

    @property
    def classes(self) -> list[str]:
        return self.task.context.dataset.classes

    def locate(self, usual_name: str) -> Path:
        """Find a benchmark's folder. Its archive unpacks as `usual_name`."""
        root = Path(self.task.context.config.dataset.root).expanduser().absolute()
        places = [root, root.parent]  # The root may be the dataset's own folder.
        if "FEATMIX_DATA" in os.environ:
            places.append(Path(os.environ["FEATMIX_DATA"]).expanduser().absolute())
        found = (subfolder(place, self.name) for place in places)
        if (folder := self.path or next(filter(None, found), None)) is None:
            raise FeatmixError(
                f"There is no {usual_name}/ in {' or '.join(map(str, dict.fromkeys(places)))}. "
                f"Unpack it there, or give --test-set {self.name}=PATH."
            )
        while inner := subfolder(folder, self.name):  # Its parent was given, or it is doubled.
            folder = inner
        return folder

    def limited(self, images: ImageSet) -> ImageSet:
        """Only the command's `dataset.test_size` applies; the run's was for its own test split."""
        return balanced_subset(images, self.overrides.get("dataset.test_size"), "test_size")


def read_folder(asked: AskedSet) -> ClassifiedSet:
    """Read PATH/CLASS/IMAGE, or shards, with the checks of a user's own dataset."""
    name, folder, classes = asked.name, asked.path, asked.classes
    assert folder is not None
    if shards := find_shards(folder):
        images = _shard_images(folder, shards, asked.task.context.config.dataset, classes)
    else:
        images = _class_folder_images(folder, classes)
    images.prepared()
    if (present := len(images.present_classes())) < len(classes):
        complain(f"{folder} has {present:,} of the {len(classes):,} classes. All can be predicted.")
    return ClassifiedSet(name=name, task=asked.task, samples=asked.limited(images), folder=folder)


def _shard_images(
    folder: Path, shards: list[str], own: DatasetSettings, classes: list[str]
) -> ImageSet:
    """The columns are those that the run was trained with."""
    settings = replace(own, group_column="none", subset=None, ignore=None)
    dataset = read_shards(folder, shards, settings, as_test_set=True)
    for note in [f"Reading {folder}: {dataset.layout}.", *dataset.notes]:
        complain(note)
    images = dataset.test
    if dataset.classes != classes:  # Equal lists may hold a name twice, as ImageNet's do.
        present = {dataset.classes[label] for label in images.present_classes()}
        label_of = labels_by_name(present, classes, folder)
        images.labels = np.array([label_of.get(name, -1) for name in dataset.classes])[
            images.labels
        ]
    return images


def _class_folder_images(folder: Path, classes: list[str]) -> ImageSet:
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
    left_out = Counter(reading.left_out.values())
    for note in [*split.notes, *(f"Left out {n:,} {what}." for what, n in left_out.items())]:
        complain(note)
    return images


def labels_by_name(names: Collection[str], classes: list[str], folder: Path) -> dict[str, int]:
    """Return the network's logit for each name. A folder writes the / of a class as - or _."""
    known = [unicodedata.normalize("NFC", name) for name in classes]
    spellings = [{name, name.replace("/", "-"), name.replace("/", "_")} for name in known]
    label_of = {name: label for label, forms in enumerate(spellings) for name in forms}
    # ImageNetV2 numbers ImageNet's classes from 0. The devkit's other order counts from 1.
    if "0" in names and set(known) <= set(wnids := imagenet_wnids("imagenet")):
        label_of |= {str(n): label_of[wnid] for n, wnid in enumerate(wnids) if wnid in label_of}
    if unknown := sorted(set(names) - label_of.keys()):
        raise FeatmixError(
            f"The network does not know {len(unknown):,} of the {len(names):,} classes in "
            f"{folder}, such as {unknown[0]!r}.{did_you_mean(unknown[0], known)} Its own start at "
            f"{', '.join(known[:3])}. Give the folder that holds CLASS/IMAGE, with those names."
        )
    counts = Counter(name for forms in spellings for name in forms)
    if name := min((name for name in names if counts[name] > 1), default=""):
        raise FeatmixError(f"{name!r} in {folder} names {counts[name]} of the network's classes.")
    return {name: label_of[name] for name in names}


def imagenet_wnids(name: str) -> list[str]:
    """Read the WordNet ids from timm's file, without the seconds that importing timm takes."""
    timm = find_spec("timm")
    assert timm is not None and timm.origin is not None
    path = Path(timm.origin).with_name("data") / "_info" / f"{name}_synsets.txt"
    return path.read_text(encoding="utf-8").split()
