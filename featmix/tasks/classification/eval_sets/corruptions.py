"""CIFAR-10-C, CIFAR-100-C and ImageNet-C (Hendrycks and Dietterich, 2019, arXiv:1903.12261)."""

import copy
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from featmix.data.images import ArrayImages, ImageSet
from featmix.data.locate import ONE_COPY, choose, packed_hint, subfolders
from featmix.datasets.cifar import CLASSES, SIDE
from featmix.datasets.class_folders import ClassFolders
from featmix.errors import FeatmixError
from featmix.inference.eval_sets import OutputsOf, Scored
from featmix.runs.identity import digest
from featmix.tasks.classification.eval_sets import folders
from featmix.tasks.classification.eval_sets.classified import ClassifiedSet, predictions_in
from featmix.tasks.classification.eval_sets.outputs import write_csv, write_outputs
from featmix.tasks.classification.task import Classification

# The 15 standard corruptions, with AlexNet's top-1 error on ImageNet-C over the five severities.
ALEXNET_ERRORS = {
    "gaussian_noise": 88.6428,
    "shot_noise": 89.4468,
    "impulse_noise": 92.2640,
    "defocus_blur": 81.9880,
    "glass_blur": 82.6268,
    "motion_blur": 78.5948,
    "zoom_blur": 79.8360,
    "snow": 86.6816,
    "frost": 82.6572,
    "fog": 81.9324,
    "brightness": 56.4592,
    "contrast": 85.3204,
    "elastic_transform": 64.6056,
    "pixelate": 71.7840,
    "jpeg_compression": 60.6500,
}
STANDARD = tuple(ALEXNET_ERRORS)
EXTRA = ("speckle_noise", "gaussian_blur", "spatter", "saturate")
SEVERITIES = (1, 2, 3, 4, 5)
# ImageNet-C's archives, each of which may have been unpacked into a folder of its name.
ARCHIVES = ("noise", "blur", "weather", "digital", "extra")
IMAGENET_CLASSES = 1000

Part = tuple[str, int]  # a corruption and a severity


@dataclass(kw_only=True)
class CorruptedSet(ClassifiedSet):
    """`samples` is one of the parts, which all have the same labels."""

    parts: dict[Part, ImageSet]
    # By corruption, the error that mCE counts as 100. None if there is no such mean.
    reference: Mapping[str, float] | None

    def digests(self) -> dict[str, str | None]:
        """Of the standard corruptions, so that a copy may gain the extra ones."""
        parts = (images for (name, _), images in self.parts.items() if name in STANDARD)
        return {"fingerprint": digest({"parts": [images.fingerprint() for images in parts]})}

    def score(self, outputs_of: OutputsOf) -> Scored:
        metrics, predictions = {}, {}
        for number, (part, images) in enumerate(self.parts.items(), start=1):
            outputs = outputs_of(images, f"{self.name}, part {number} of {len(self.parts)}")
            metrics[part], found = (
                self.task.compute_metrics(outputs),
                predictions_in(outputs, images),
            )
            if found is None or "top1_error" not in metrics[part]:
                raise self.own_step_error("gives no top-1 error of each image")
            predictions[part] = found

        def write(folder: Path) -> None:
            names = list(metrics[STANDARD[0], 1])
            rows = ([*part, *(own[name] for name in names)] for part, own in metrics.items())
            write_csv(folder / "corruptions.csv", ["corruption", "severity", *names], rows)
            write_outputs(
                folder,
                title=f"{self.name}, {len(STANDARD)} corruptions pooled",
                classes=self.task.context.dataset.classes,
                parts=predictions,
                columns=("corruption", "severity"),
                pooled=[part for part in predictions if part[0] in STANDARD],
            )

        return Scored(summary(metrics, self.reference), write)


def summary(
    metrics: Mapping[Part, Mapping[str, float]], reference: Mapping[str, float] | None
) -> dict[str, float]:
    """mCE = 100 · mean over standard corruptions c of (mean over s of E[c, s]) / reference[c]."""

    def mean(name: str, corruptions: Collection[str], severities: Collection[int]) -> float:
        return fmean(metrics[each, s][name] for each in corruptions for s in severities)

    errors = {name: mean("top1_error", [name], SEVERITIES) for name, s in metrics if s == 1}
    means = {name: mean(name, STANDARD, SEVERITIES) for name in metrics[STANDARD[0], 1]}
    if reference:
        means = {"mce": fmean(100 * errors[name] / reference[name] for name in STANDARD), **means}
    if errors.keys() >= set(EXTRA):
        means["extra_error"] = mean("top1_error", EXTRA, SEVERITIES)
    means |= {f"severity{s}_error": mean("top1_error", STANDARD, [s]) for s in SEVERITIES}
    return means | {f"{name}_error": error for name, error in errors.items()}


def read_cifar_c(
    name: str, folder: Path, task: Classification, overrides: Mapping[str, Any]
) -> CorruptedSet:
    """CORRUPTION.npy holds the test images five times, by rising severity; labels.npy likewise."""
    files = {each: folder / f"{each}.npy" for each in (*STANDARD, *EXTRA)}
    files = {each: path for each, path in files.items() if path.is_file()}
    _require_corruptions(files, folder, ".npy")
    official = CLASSES[name.removesuffix("_c")].split()
    labels = _cifar_labels(folder / "labels.npy", name, len(official))
    present = [official[label] for label in np.unique(labels)]
    label_of = folders.labels_by_name(present, task.context.dataset.classes, folder)
    labels = np.array([label_of[official[label]] for label in labels])

    parts: dict[Part, ImageSet] = {}
    shape = (len(SEVERITIES) * len(labels), SIDE, SIDE, 3)
    for corruption, path in files.items():
        if (pixels := _mapped(path)).shape != shape or pixels.dtype != np.uint8:
            raise FeatmixError(
                f"{path} holds {pixels.dtype} of shape {pixels.shape}, and five severities of the "
                f"images in labels.npy are uint8 of shape {shape}. Restore it."
            )
        for severity, own in zip(SEVERITIES, np.split(pixels, len(SEVERITIES)), strict=True):
            parts[corruption, severity] = folders.limited(ArrayImages(own, labels), overrides)
    return CorruptedSet(
        name=name,
        task=task,
        samples=parts[STANDARD[0], 1],
        folder=folder,
        shortfalls=folders.shortfall("images a severity", len(labels), 10_000),
        parts=parts,
        reference=dict.fromkeys(STANDARD, 100.0),
    )


def _cifar_labels(path: Path, name: str, classes: int) -> np.ndarray:
    """Those of one severity."""
    labels = _mapped(path)
    is_list = labels.ndim == 1 and labels.dtype.kind in "iu" and labels.size
    once = np.array(labels[: len(labels) // len(SEVERITIES)] if is_list else [], dtype=np.int64)
    if not is_list or not np.array_equal(labels, np.tile(once, len(SEVERITIES))):
        raise FeatmixError(
            f"{path} does not hold the same class numbers five times, once for each severity. "
            "Restore it."
        )
    # The two sets have the same files, and CIFAR-10's labels would pass for CIFAR-100's.
    if once.min() < 0 or not (classes > once.max() >= (10 if classes > 10 else 0)):
        raise FeatmixError(
            f"The labels in {path} run from {once.min()} to {once.max()}, and those of {name} from "
            f"0 to {classes - 1}. Is this the right folder?"
        )
    return once


def _mapped(path: Path) -> np.ndarray:
    """Reads the .npy format alone, which rules out pickles."""
    try:
        return np.lib.format.open_memmap(path, mode="r")
    except ValueError as error:
        raise FeatmixError(
            f"{path} is no whole .npy file of numbers ({error}). Restore it."
        ) from error


def read_imagenet_c(
    name: str, folder: Path, task: Classification, overrides: Mapping[str, Any]
) -> CorruptedSet:
    """CORRUPTION/SEVERITY/WNID/IMAGE, where each image is already the centre crop."""
    places, classes = [folder, *subfolders(folder, ARCHIVES)], task.context.dataset.classes
    found = {
        each: choose((path for at in places for path in subfolders(at, [each])), [each], ONE_COPY)
        for each in (*STANDARD, *EXTRA)
    }
    roots = {each: root for each, root in found.items() if root}
    _require_corruptions(roots, folder, "/")
    paths = {(each, s): root / str(s) for each, root in roots.items() for s in SEVERITIES}
    for path in (path for path in paths.values() if not path.is_dir()):
        raise FeatmixError(f"{path} is missing, and a corruption needs all five severities.")
    parts = {
        part: folders.labelled_images(ClassFolders(path), classes) for part, path in paths.items()
    }
    fullest = max(parts.values(), key=len)
    for images in parts.values():
        if not np.array_equal(images.labels, fullest.labels):
            raise FeatmixError(
                f"{images.root} has {len(images):,} images and {fullest.root} has "
                f"{len(fullest):,}, but every part needs as many of each class. Unpack them again."
            )
    shortfalls = folders.shortfall("images a severity", len(fullest), 50_000)
    if len(classes) != IMAGENET_CLASSES:
        shortfalls.append(f"The network has {len(classes):,} of its classes, so there is no mce.")
    task, context = copy.copy(task), task.context
    if "dataset.crop_fraction" not in overrides:
        task.context = context.with_config(dataset=replace(context.config.dataset, crop_fraction=1))
    scored = {part: folders.limited(images, overrides) for part, images in parts.items()}
    return CorruptedSet(
        name=name,
        task=task,
        samples=scored[STANDARD[0], 1],
        folder=folder,
        shortfalls=shortfalls,
        parts=scored,
        reference=ALEXNET_ERRORS if len(classes) == IMAGENET_CLASSES else None,
    )


def _require_corruptions(found: Collection[str], folder: Path, ending: str) -> None:
    if missing := [name + ending for name in STANDARD if name not in found]:
        raise FeatmixError(
            f"{folder} lacks {', '.join(missing)}. The mean corruption error needs all "
            f"{len(STANDARD)} standard corruptions.{packed_hint(folder)}"
        )
