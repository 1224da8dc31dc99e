"""What a reader returns: the splits, their classes, and how complete the copy is."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from featmix import console
from featmix.data.images import FileImages
from featmix.data.samples import SampleSet, Unreadable

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)

Samples = TypeVar("Samples", bound=SampleSet)


class Counts(NamedTuple):
    train: int
    test: int
    classes: int


class Annotation(NamedTuple):
    """Positions in one image. A field is None if this copy of the dataset lacks it."""

    box: np.ndarray | None  # (4,) left, top, right, bottom
    parts: np.ndarray | None  # (P, 2) x, y of the visible parts
    part_ids: np.ndarray | None = None  # (P,) which part each is, numbered alike in all images


@dataclass(kw_only=True)
class Dataset(Generic[Samples]):
    """The splits and classes that a reader returns.

    A split is a `FileImages`, another `SampleSet`, or a torch `Dataset` of (image, class index)
    pairs without a transform. The fields that are not listed here are for featmix's own readers.

    Args:
        name: The dataset's name.
        classes: The class names, in the order of their indices.
        train: The training split.
        test: The test split.
        val: The validation split, if there is one.
        layout: A description of the files, for `featmix data check` to print.
        mean: The channel means, from 0 to 1. The default is ImageNet's.
        std: The channel standard deviations. The default is ImageNet's.
    """

    name: str
    classes: list[str]
    train: Samples
    test: Samples
    val: Samples | None = None
    layout: str = ""
    # Whether the reader chose a split or a column, so that a run should state the layout.
    announces_layout: bool = False
    # A reader that has no labelled test samples sets this, and featmix then draws them.
    is_test_drawn: bool = False
    folder: Path | None = None
    mean: tuple[float, ...] = IMAGENET_MEAN
    std: tuple[float, ...] = IMAGENET_STD
    official: Counts | None = None
    # How the copy on disk differs from the official counts. Subsets taken later do not count.
    shortfalls: list[str] = field(default_factory=list)
    # The fraction of a held-out split that may have been seen in training, and still be scored.
    tolerated_overlap: float = 0.0
    # By split, how many samples are not scored because they were seen.
    left_out: dict[str, int] = field(default_factory=dict)
    # Warnings about the copy.
    notes: list[str] = field(default_factory=list)
    # Files that the reader could not use, and left out. No run starts while there are any.
    faults: list[Unreadable] = field(default_factory=list)
    # Positions in pixels, by training image. They are read late, so training never needs them.
    read_annotations: Callable[[], dict[str, Annotation]] = dict

    def splits(self) -> dict[str, Samples]:
        splits = {"train": self.train, "val": self.val, "test": self.test}
        return {name: images for name, images in splits.items() if images is not None}

    def counts(self) -> Counts:
        """Only classes with training images count."""
        return Counts(len(self.train), len(self.test), len(self.train.present_classes()))

    def fingerprint(self) -> dict[str, str]:
        return {name: images.fingerprint() for name, images in self.splits().items()}

    def contents(self) -> dict[str, str]:
        """Return the digest of each split's files, where it is known."""
        digests = {name: images.contents() for name, images in self.splits().items()}
        return {name: digest for name, digest in digests.items() if digest}


def annotations(dataset: Dataset) -> dict[str, Annotation] | None:
    """Return each training image's box and parts, by name, as fractions of the loaded image."""
    in_pixels, images = dataset.read_annotations(), dataset.train
    if not in_pixels or not isinstance(images, FileImages):
        return None
    fractions, misfits, cut_bottom = {}, 0, images.decode.cut_bottom
    for index in range(len(images)):
        box, parts, part_ids = Annotation(*in_pixels.get(images.name(index), (None, None)))
        width, height = images.size(index)
        if box is not None:
            misfits += bool(box[2] > 1.1 * width or box[3] > 1.1 * (height + cut_bottom))
            box = np.clip(box / (width, height, width, height), 0, 1)
        if parts is not None:
            parts = np.clip(parts / (width, height), 0, 1)
        fractions[images.name(index)] = Annotation(box, parts, part_ids)
    # A few official boxes overshoot. Many do when a copy's images were scaled down or cropped.
    if misfits > 0.05 * len(images):
        console.warn(
            f"{misfits:,} boxes in {dataset.folder} lie outside their images, which may have been "
            "resized. The annotations are not used."
        )
        return None
    return fractions
