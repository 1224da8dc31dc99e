"""A reading of a user's own images: its splits, what it leaves out, and the lists beside it."""

import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Self

import numpy as np

from featmix.data.decode import opened
from featmix.data.images import FileImages
from featmix.data.listing import pack, spread
from featmix.data.locate import is_backup_name, plain
from featmix.data.samples import Unreadable
from featmix.datasets.class_folders import ClassFolders
from featmix.datasets.listed import files
from featmix.datasets.listed.splits import ImageList, ListReader
from featmix.datasets.pairs import masks
from featmix.datasets.split_names import folders_in, words_of

UNLABELLED = re.compile(r"nolabels?|(un|not|tobe)(labell?ed|annotated)|tolabel|unsorted")
SAMPLED_MASKS = 9


@dataclass
class Split:
    source: str  # for messages
    labels: dict[str, str]  # by path below the dataset's folder, in the split's order
    sizes: Mapping[str, int]  # likewise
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


class Reading:
    def __init__(self, splits: dict[str, Split], reader: ListReader) -> None:
        self.splits, self.reader = splits, reader
        self.folder, self.settings = reader.root, reader.settings
        self.is_test_drawn = list(splits) == ["train"]
        self.left_out: dict[str, str] = {}  # by path, what it is
        for split in splits.values() if self.settings.ignore != [] else ():
            self.left_out.update(self._not_samples(split))
            split.labels = {p: label for p, label in split.labels.items() if p not in self.left_out}
        self.labels = {path: label for s in splits.values() for path, label in s.labels.items()}
        self.trees = [split for split in splits.values() if split.prefix is not None]
        self.used = [found.path for found in reader.used]
        # Where lists may lie: in the top folders, and on the way down to the class folders.
        above = {parent for split in self.trees for parent in Path(f"{split.prefix}_").parents}
        self.places = sorted(
            {self.folder, *folders_in(self.folder), *map(self.folder.joinpath, above)}
        )
        self.all_lists = reader.all_lists(self.places)
        self.lists = [found for found in self.all_lists if self._has_a_say(found)]

    def is_ignored(self, path: str) -> bool:
        patterns = (pattern.rstrip("/") for pattern in self.settings.ignore or [])
        return any(fnmatchcase(path, own) or fnmatchcase(path, f"{own}/*") for own in patterns)

    def _not_samples(self, split: Split) -> Iterator[tuple[str, str]]:
        unlabelled = {name for name in split.classes if UNLABELLED.fullmatch(plain(name))}
        if any("label" in name.lower() for name in split.classes - unlabelled):
            unlabelled = set()  # beside torn_label, no_label is a class
        for path, label in split.labels.items():
            if label in unlabelled:
                yield path, f"images under {label}"
            elif self.settings.ignore and self.is_ignored(path):
                yield path, "images in dataset.ignore"
        named = masks(split.labels if split.prefix is not None else ())
        paths = [path for path, image in named.items() if split.labels[path] == split.labels[image]]
        # The name alone would take GT_1.jpg for the mask of Focus_1.jpg.
        sampled = [_is_flat(self.folder / paths[at]) for at in spread(len(paths), SAMPLED_MASKS)]
        if 2 * sum(sampled) > len(sampled):
            yield from ((path, "masks") for path in paths)

    def _has_a_say(self, found: ImageList) -> bool:
        """False for predictions and earlier versions, and for a table of
        something else, whose numbers happen to be the names of some images."""
        path, is_numbered = found.path, all(name.isdecimal() for name in found.names)
        return path in self.used or not (
            files.holds_guesses(path)
            or is_put_aside(path.stem, [used.stem for used in self.used])
            or (is_numbered and 2 * len(found.images()) * len(self.splits) < len(self.labels))
        )


def _is_flat(path: Path) -> bool:
    """Whether most pixels equal the next one, as in a mask and in no photo."""
    try:
        with opened(path) as image:
            values = np.asarray(image)
    except Unreadable:
        return True
    return bool((values[:, 1:] == values[:, :-1]).mean() > 0.75)


def is_put_aside(name: str, taken: Collection[str]) -> bool:
    """As _test, test_old, or Test beside test."""
    is_twin = name not in taken and name.lower() in taken
    is_old = not {"old", "copy", "backup", "bak"}.isdisjoint(words_of(name))
    return is_twin or is_old or is_backup_name(name.replace("_classes", "classes"))
