"""The test sets that have a name: CIFAR-10-C, CIFAR-100-C, ImageNet-C, -A and -R.

The corruptions are from Hendrycks and Dietterich, 2019 (arXiv:1903.12261). To add a test set,
write a function from `AskedSet` to `ClassifiedSet`, and list it in `NAMED_SETS`.
"""

import copy
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean

import numpy as np

from featmix.augment.augmented import Augmented
from featmix.data.images import ArrayImages, FileImages, ImageSet
from featmix.data.locate import ONE_COPY, choose, packed_hint, subfolders
from featmix.datasets.cifar import CLASSES, SIDE
from featmix.datasets.class_folders import ClassFolders
from featmix.errors import FeatmixError
from featmix.inference.eval_sets import Scored
from featmix.inference.predict import write_csv
from featmix.runs.identity import digest
from featmix.tasks.classification.eval_sets import (
    AskedSet,
    ClassifiedSet,
    imagenet_wnids,
    labels_by_name,
)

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
# Each of ImageNet-C's archives may have been unpacked into a folder of its name.
ARCHIVES = ("noise", "blur", "weather", "digital", "extra")
IMAGENET_CLASSES = 1000
SUBSET_IMAGES = {"imagenet_a": 7_500, "imagenet_r": 30_000}

Part = tuple[str, int]  # a corruption and a severity


@dataclass(kw_only=True)
class CorruptedSet(ClassifiedSet):
    """`samples` is one of the parts, which all have the same labels."""

    parts: dict[Part, ImageSet]
    # By corruption, the error that mCE counts as 100. None if there is no such mean.
    reference: Mapping[str, float] | None

    def digests(self) -> dict[str, str | None]:
        """Only the standard corruptions count, so that a copy may gain the extra ones."""
        parts = (images for (name, _), images in self.parts.items() if name in STANDARD)
        return {"fingerprint": digest({"parts": [images.fingerprint() for images in parts]})}

    def score(self, net: Augmented) -> Scored:
        metrics, predictions = {}, {}
        for number, (part, images) in enumerate(self.parts.items(), start=1):
            description = f"part {number} of {len(self.parts)}"
            metrics[part], predictions[part] = self.score_part(net, images, description)

        def write(folder: Path) -> None:
            names = list(metrics[STANDARD[0], 1])
            rows = ([*part, *(own[name] for name in names)] for part, own in metrics.items())
            write_csv(folder / "corruptions.csv", ["corruption", "severity", *names], rows)
            self.write(
                folder,
                title=f"{self.name}, {len(STANDARD)} corruptions pooled",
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
        return fmean(metrics[c, s][name] for c in corruptions for s in severities)

    errors = {name: mean("top1_error", [name], SEVERITIES) for name, s in metrics if s == 1}
    means = {name: mean(name, STANDARD, SEVERITIES) for name in metrics[STANDARD[0], 1]}
    if reference:
        means = {"mce": fmean(100 * errors[name] / reference[name] for name in STANDARD), **means}
    if errors.keys() >= set(EXTRA):
        means["extra_error"] = mean("top1_error", EXTRA, SEVERITIES)
    means |= {f"severity{s}_error": mean("top1_error", STANDARD, [s]) for s in SEVERITIES}
    return means | {f"{name}_error": error for name, error in errors.items()}


def read_cifar_c(asked: AskedSet) -> CorruptedSet:
    """CORRUPTION.npy holds the test images five times, by rising severity; labels.npy likewise."""
    name = asked.name
    folder = asked.locate(name.replace("cifar", "CIFAR-").replace("_c", "-C"))
    files = {corruption: folder / f"{corruption}.npy" for corruption in (*STANDARD, *EXTRA)}
    files = {corruption: path for corruption, path in files.items() if path.is_file()}
    _require_corruptions(files, folder, ".npy")
    official = CLASSES[name.removesuffix("_c")].split()
    labels = _cifar_labels(folder / "labels.npy", name, len(official))
    present = [official[label] for label in np.unique(labels)]
    label_of = labels_by_name(present, asked.classes, folder)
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
            parts[corruption, severity] = asked.limited(ArrayImages(own, labels))
    return CorruptedSet(
        name=name,
        task=asked.task,
        samples=parts[STANDARD[0], 1],
        folder=folder,
        shortfalls=_shortfall("images a severity", len(labels), 10_000),
        parts=parts,
        reference=dict.fromkeys(STANDARD, 100.0),
    )


def _cifar_labels(path: Path, name: str, classes: int) -> np.ndarray:
    """Return the labels of one severity."""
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
    """Read the .npy format alone, which rules out pickles."""
    try:
        return np.lib.format.open_memmap(path, mode="r")
    except ValueError as error:
        raise FeatmixError(
            f"{path} is no whole .npy file of numbers ({error}). Restore it."
        ) from error


def read_imagenet_c(asked: AskedSet) -> CorruptedSet:
    """CORRUPTION/SEVERITY/WNID/IMAGE, where each image is already the centre crop."""
    folder, classes, roots = asked.locate("ImageNet-C"), asked.classes, {}
    places = [folder, *subfolders(folder, ARCHIVES)]
    for corruption in (*STANDARD, *EXTRA):
        copies = (path for place in places for path in subfolders(place, [corruption]))
        if root := choose(copies, [corruption], ONE_COPY):
            roots[corruption] = root
    _require_corruptions(roots, folder, "/")
    paths = {(name, s): root / str(s) for name, root in roots.items() for s in SEVERITIES}
    if missing := [path for path in paths.values() if not path.is_dir()]:
        raise FeatmixError(f"{missing[0]} is missing, and a corruption needs all five severities.")
    parts = {part: _labelled_images(ClassFolders(path), classes) for part, path in paths.items()}
    fullest = max(parts.values(), key=len)
    for images in parts.values():
        if not np.array_equal(images.labels, fullest.labels):
            raise FeatmixError(
                f"{images.root} has {len(images):,} images and {fullest.root} has "
                f"{len(fullest):,}, but every part needs as many of each class. Unpack them again."
            )
    shortfalls = _shortfall("images a severity", len(fullest), 50_000)
    if len(classes) != IMAGENET_CLASSES:
        shortfalls.append(f"The network has {len(classes):,} of its classes, so there is no mce.")
    task, context = copy.copy(asked.task), asked.task.context
    if "dataset.crop_fraction" not in asked.overrides:
        task.context = context.with_config(dataset=replace(context.config.dataset, crop_fraction=1))
    scored = {part: asked.limited(images) for part, images in parts.items()}
    return CorruptedSet(
        name=asked.name,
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


def read_imagenet_subset(asked: AskedSet) -> ClassifiedSet:
    """The benchmark's list says which 200 logits count, so a lost folder makes it no easier."""
    name, folder = asked.name, asked.locate(asked.name.replace("_", "-"))
    wnids, tree = set(imagenet_wnids(name)), ClassFolders(folder)
    if others := tree.classes - wnids:
        raise FeatmixError(
            f"{folder / min(others)} is none of the {len(wnids)} classes of {name}, which are "
            "named by WordNet ids. Is this the right folder?"
        )
    images, is_scored = _labelled_images(tree, asked.classes), np.isin(asked.classes, sorted(wnids))
    shortfalls = _shortfall("images", len(images), SUBSET_IMAGES[name])
    shortfalls += _shortfall("classes", len(tree.classes), len(wnids))
    if is_scored.sum() < len(wnids):
        shortfalls.append(f"The network knows {is_scored.sum()} of its {len(wnids)} classes.")
    return ClassifiedSet(
        name=name,
        task=asked.task,
        samples=asked.limited(images),
        folder=folder,
        shortfalls=shortfalls,
        absent_classes=~is_scored,
    )


def _labelled_images(tree: ClassFolders, classes: list[str]) -> FileImages:
    """A benchmark's images are decoded as they are stored. Damaged files are refused."""
    tree.require_classes()
    images = tree.images(labels_by_name(tree.classes, classes, tree.root))
    images.set_decoding(as_stored=True)
    images.prepared()
    return images


def _shortfall(noun: str, found: int, official: int) -> list[str]:
    message = f"The copy has {found:,} {noun}; the official set has {official:,}."
    return [message] if found != official else []


NAMED_SETS: dict[str, Callable[[AskedSet], ClassifiedSet]] = {
    "cifar10_c": read_cifar_c,
    "cifar100_c": read_cifar_c,
    "imagenet_c": read_imagenet_c,
    "imagenet_a": read_imagenet_subset,
    "imagenet_r": read_imagenet_subset,
}
