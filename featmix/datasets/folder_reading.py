"""How a user's folder was read: its splits, the images left out, and the lists beside them."""

import random
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, Self

import numpy as np

from featmix.data.decode import opened
from featmix.data.images import FileImages
from featmix.data.listing import pack, spread
from featmix.data.locate import is_backup_name, plain
from featmix.data.samples import Unreadable
from featmix.data.settings import TEST_FRACTION, DatasetSettings
from featmix.datasets.class_folders import ClassFolders, folders_in, spelling, words_of
from featmix.datasets.list_files import holds_predictions
from featmix.datasets.lists import ImageList, ListReader
from featmix.errors import FeatmixError, did_you_mean

DECIMAL = re.compile(r"-?\d{1,18}(\.\d+)?")
ROLES = {"train": "training", "val": "validation", "test": "testing"}
UNLABELLED = re.compile(r"nolabels?|(un|not|tobe)(labell?ed|annotated)|tolabel|unsorted")
SAMPLED_MASKS = 9
MASK_WORD = r"(masks?|seg|segmentations?|gt|ground.?truths?|trimaps?)"
# The word may be a folder, or the first or the last word of a file's name.
MASK = re.compile(
    rf"(?i)/([^/]*[_. -])?{MASK_WORD}(?=/)|(?<=/){MASK_WORD}[_-]|[_. -]*{MASK_WORD}(_\d)?$"
)
# This word marks the photo of a pair, as in img_1 beside depth_1.
IMAGE_WORD = re.compile(r"(?i)/(images?|imgs?|rgb)(?=/)|(?<=/)(image|img)[_-]|[_-](image|img|rgb)$")
# Every camera counts from 1, so DSC_0001 is not a partner of IMG_0001.
CAMERA_PREFIXES = ("DSC_", "DJI_", "PXL_", "SAM_")
# These match any first word, last word or last folder, and give its pattern for dataset.ignore.
TAGS = {
    re.compile(r"(?<=/)[^\W\d_]+[_ -](?=[^/]+$)"): "*/{}*",
    re.compile(r"[_. -]+[^\W\d_]+\d*$"): "*{}.*",
    re.compile(r"/[^/]+(?=/[^/]+$)"): "*{}/*",
}
SAMPLED_FILES = 2000


@dataclass
class LabelledPaths:
    """The labelled paths of one split."""

    source: str  # for messages
    labels: dict[str, str]  # by path below the dataset's folder, in the split's order
    sizes: Mapping[str, int]  # in bytes, by path
    prefix: str | None = None  # the path above the class folders; None for lists
    notes: list[str] = field(default_factory=list)

    @classmethod
    def of_folders(cls, tree: ClassFolders, folder: Path) -> Self:
        prefix = f"{tree.root.relative_to(folder).as_posix()}/".removeprefix("./")
        labels = {prefix + path: label for path, label in tree.class_by_path().items()}
        sizes = dict(zip(labels, tree.listing.sizes.tolist(), strict=True))
        return cls(f"{prefix}CLASS/", labels, sizes, prefix, tree.notes)

    @property
    def classes(self) -> set[str]:
        return set(self.labels.values())

    def images(self, folder: Path, label_of: Mapping[str, int]) -> FileImages:
        prefix = self.prefix or ""
        names = pack(path.removeprefix(prefix) for path in self.labels)
        labels = np.array([label_of[label] for label in self.labels.values()])
        sizes = np.array([self.sizes[path] for path in self.labels], dtype=np.int64)
        return FileImages.from_names(folder / prefix, names, labels, sizes=sizes)


class FolderReading:
    """Removes masks, unlabelled and ignored images from the splits, and opens all lists."""

    def __init__(self, splits: dict[str, LabelledPaths], reader: ListReader) -> None:
        self.splits, self.reader = splits, reader
        self.folder, self.settings = reader.root, reader.settings
        self.is_test_drawn = list(splits) == ["train"]
        self.left_out: dict[str, str] = {}  # what each path is, such as "masks"
        if self.settings.ignore != []:
            for split in splits.values():
                self.left_out.update(self._not_samples(split))
                split.labels = {p: c for p, c in split.labels.items() if p not in self.left_out}
        self.labels = {path: label for s in splits.values() for path, label in s.labels.items()}
        self.trees = [split for split in splits.values() if split.prefix is not None]
        self.used = [found.path for found in reader.used]
        # Lists may lie in the top folders, and on the way down to the class folders.
        above = {parent for split in self.trees for parent in Path(f"{split.prefix}_").parents}
        self.places = sorted(
            {self.folder, *folders_in(self.folder), *map(self.folder.joinpath, above)}
        )
        self.all_lists = reader.all_lists(self.places)
        self.lists = [found for found in self.all_lists if self._is_relevant(found)]

    def _not_samples(self, split: LabelledPaths) -> Iterator[tuple[str, str]]:
        unlabelled = {name for name in split.classes if UNLABELLED.fullmatch(plain(name))}
        if any("label" in name.lower() for name in split.classes - unlabelled):
            unlabelled = set()  # Beside torn_label, no_label is a class.
        for path, label in split.labels.items():
            if label in unlabelled:
                yield path, f"images under {label}"
            elif self.settings.ignore and is_ignored(path, self.settings):
                yield path, "images in dataset.ignore"
        named = masks(split.labels if split.prefix is not None else ())
        paths = [path for path, image in named.items() if split.labels[path] == split.labels[image]]
        # The name alone would take GT_1.jpg for the mask of Focus_1.jpg.
        sampled = [_is_flat(self.folder / paths[at]) for at in spread(len(paths), SAMPLED_MASKS)]
        if 2 * sum(sampled) > len(sampled):
            yield from ((path, "masks") for path in paths)

    def _is_relevant(self, found: ImageList) -> bool:
        """Return False for predictions, old versions, and tables of something else.

        The numbers in a table of something else may happen to be the names of some images.
        """
        path, is_numbered = found.path, all(name.isdecimal() for name in found.names)
        return path in self.used or not (
            holds_predictions(path)
            or is_old_version(path.stem, [used.stem for used in self.used])
            or (is_numbered and 2 * len(found.images()) * len(self.splits) < len(self.labels))
        )


def is_ignored(path: str, settings: DatasetSettings) -> bool:
    patterns = (pattern.rstrip("/") for pattern in settings.ignore or [])
    return any(fnmatchcase(path, own) or fnmatchcase(path, f"{own}/*") for own in patterns)


def settle_splits(splits: dict[str, Any], folder: Path, settings: DatasetSettings) -> bool:
    """Without a test split, make `val` the test split. Return True if one must still be drawn."""
    if "test" not in splits and "val" in splits:
        splits["test"] = splits.pop("val")
    if "train" in splits and "test" in splits and settings.test_fraction != TEST_FRACTION:
        raise FeatmixError(f"{folder} has test images of its own. Remove dataset.test_fraction.")
    return "train" in splits and "test" not in splits


def require_same_names(train: set[str], train_source: str, other: set[str], source: str) -> None:
    """One class under two spellings would be scored as two."""
    unmatched = {spelling(name): name for name in train - other}
    for name in sorted(other - train):
        if twin := unmatched.get(spelling(name)):
            raise FeatmixError(
                f"{name!r} in {source} and {twin!r} in {train_source} seem to be one class. "
                "Give both the same name."
            )
    if not other & train:
        name = min(other)
        raise FeatmixError(
            f"{source} shares no class with {train_source}: it has {name}, for example. "
            f"Name the classes alike.{did_you_mean(name, train)}"
        )


def _is_flat(path: Path) -> bool:
    """Return True if most pixels equal the next one, as in a mask and in no photo."""
    try:
        with opened(path) as image:
            values = np.asarray(image)
    except Unreadable:
        return True
    return bool((values[:, 1:] == values[:, :-1]).mean() > 0.75)


def is_old_version(name: str, taken: Collection[str]) -> bool:
    """Return True for names such as _test, test_old, or Test beside test."""
    is_twin = name not in taken and name.lower() in taken
    is_old = not {"old", "copy", "backup", "bak"}.isdisjoint(words_of(name))
    return is_twin or is_old or is_backup_name(name.replace("_classes", "classes"))


def masks(paths: Collection[str]) -> dict[str, str]:
    """Return each mask's image: x_mask.png belongs to x.jpg or x_scan.jpg."""
    if not re.search(MASK_WORD, "\n".join(paths).lower()):
        return {}
    stems = {path: path.rpartition(".")[0] for path in paths}
    bare = {path: MASK.sub("", stem) for path, stem in stems.items() if MASK.search(stem)}
    images = {stem: path for path, stem in stems.items() if path not in bare}
    images = {tag.sub("", stem): path for tag in TAGS for stem, path in images.items()} | images
    return {path: images[stem] for path, stem in bare.items() if stem in images}


def other_pairs(paths: Collection[str]) -> dict[str, tuple[str, str]]:
    """Find the tags and suffixes that give most images a partner, such as x_depth.png for x.png.

    Return one such pair for each, by its pattern for `dataset.ignore`.
    """
    has_word = re.search("image|img|rgb", "\n".join(paths).lower())
    stems = {path: path.rpartition(".")[0] for path in paths}
    stems = {path: IMAGE_WORD.sub("", stem) for path, stem in stems.items()} if has_word else stems
    by_stem = {stem: path for path, stem in reversed(stems.items())}
    sample = random.Random(0).sample(list(paths), min(len(paths), SAMPLED_FILES))
    found = defaultdict(list)
    for path in sample:
        stem, suffix = stems[path], path.rpartition(".")[2]
        if not by_stem[stem].endswith(suffix):
            found[f"*.{suffix}"].append((path, by_stem[stem]))
        for tag, pattern in TAGS.items():
            added, image = tag.search(stem), by_stem.get(tag.sub("", stem))
            if added and image and added[0] not in CAMERA_PREFIXES:
                found[pattern.format(added[0])].append((path, image))
    least = max(2, (len(sample) - sum(map(len, found.values()))) / 2)
    return {
        pattern: min(found[pattern]) for pattern in sorted(found) if len(found[pattern]) > least
    }
