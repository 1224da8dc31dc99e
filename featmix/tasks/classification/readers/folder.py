"""A user's own images: in class folders or in lists, with or without a split."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from featmix.data.dataset import Dataset
from featmix.data.file_images import FileImages
from featmix.data.index import listing_of
from featmix.data.listing import pack
from featmix.data.locate import MAX_DEPTH, DatasetAbsent, root_of, subfolders
from featmix.data.packed import packed_hint
from featmix.data.settings import TEST_FRACTION, DatasetSettings
from featmix.data.subsets import train_and_test
from featmix.errors import FeatmixError, did_you_mean
from featmix.tasks.classification.readers.class_folders import (
    TRAIN,
    ClassFolders,
    numbered,
    spelling,
)
from featmix.tasks.classification.readers.listed.files import find_lists
from featmix.tasks.classification.readers.listed.paths import image_suffix
from featmix.tasks.classification.readers.listed.splits import Listed, ListReader
from featmix.tasks.classification.readers.split_names import (
    NAMES,
    folders_in,
    split_folders,
    split_of,
    words_of,
)

ROLES = {"train": "training", "val": "validation", "test": "testing"}
OTHER_TEST_NAMES = ("eval", "dev", "holdout")
SAVE_AS_CSV = (".xlsx", ".xls", ".ods", ".json", ".mat")


@dataclass
class ListedImages:
    """A split from lists. It stands in for `ClassFolders`."""

    root: Path
    source: str
    labels: dict[str, str]  # by path below the root
    sizes: Mapping[str, int]
    notes: list[str] = field(default_factory=list)

    @property
    def classes(self) -> set[str]:
        return set(self.labels.values())

    def images(self, label_of: Mapping[str, int]) -> FileImages:
        paths = sorted(self.labels)  # so that the order of the rows changes nothing
        labels = np.array([label_of[self.labels[path]] for path in paths])
        sizes = np.array([self.sizes[path] for path in paths], dtype=np.int64)
        return FileImages(self.root, pack(paths), labels, sizes)


Split = ClassFolders | ListedImages


def read(settings: DatasetSettings) -> Dataset:
    folder = root_of(settings)
    if not folder.is_dir():
        raise DatasetAbsent(f"{folder} does not exist. Set dataset.root to your images' folder.")
    folder = folder if settings.lists else _unwrapped(folder)
    splits, listed = _find_splits(folder, settings)
    if not listed.labels and (settings.file_column or settings.label_column):
        raise FeatmixError(f"A column is set, but {folder} has no list. Set dataset.lists.")
    if "test" not in splits and "val" in splits:
        splits["test"] = splits.pop("val")
    train = splits.get("train")
    if train and len(train.classes) < 2:
        raise FeatmixError(
            f"{_source(train, Path())} has only one class, {min(train.classes)}, and there must "
            "be two or more. Class folders must lie directly in it."
        )
    for split in splits.values():
        if train and split is not train:
            _require_same_names(train, split)

    classes = sorted({name for split in splits.values() for name in split.classes})
    is_listed = isinstance(train or splits.get("test"), ListedImages)
    if is_listed and all(re.fullmatch(r"-?\d{1,18}", name) for name in classes):
        classes.sort(key=int)
    images = {name: split.images(numbered(classes)) for name, split in splits.items()}
    layout = ", ".join(
        f"{_source(splits[name], folder)} for {ROLES[name]}" for name in ROLES if name in splits
    )
    if train and "test" not in splits:
        _refuse_other_test_folders(folder, train)
        listed.notes += [n for n in _unread_lists(folder, SAVE_AS_CSV) if n not in listed.notes]
        drawn = train_and_test(images["train"].labels, settings.test_fraction, folder, "image")
        images["train"], images["test"] = map(images["train"].subset, drawn)
        layout = (
            f"{_source(train, folder)}, split into {len(images['train']):,} training and "
            f"{len(images['test']):,} test images (dataset.test_fraction="
            f"{settings.test_fraction:g} of each class, the same for every seed)"
        )
    elif train and settings.test_fraction != TEST_FRACTION:
        raise FeatmixError(f"{folder} has test images of its own. Remove dataset.test_fraction.")
    nothing = FileImages.from_names(folder, [], [])
    return Dataset(
        name=settings.name,
        classes=classes,
        train=images.get("train", nothing),
        test=images.get("test", nothing),
        val=images.get("val"),
        layout=layout,
        announces_layout=bool(listed.labels) or "test" not in splits or folder != root_of(settings),
        is_test_drawn=bool(train) and "test" not in splits,
        folder=folder,
        notes=listed.notes + [note for split in splits.values() for note in split.notes],
        faults=listed.faults,
    )


def _unwrapped(folder: Path) -> Path:
    """The only folder in it, if that has the splits or the lists, as where an archive unpacked."""
    inner = folder
    for _ in range(MAX_DEPTH):
        below = folders_in(inner)
        if len(below) != 1 or split_of(below[0].name) or find_lists(inner):
            break
        inner = below[0]
        if find_lists(inner) or any(folders_in(each) for each in subfolders(inner, TRAIN)):
            return inner
    return folder


def _find_splits(folder: Path, settings: DatasetSettings) -> tuple[dict[str, Split], Listed]:
    trees = {name: ClassFolders(root) for name, root in split_folders(folder).items()}
    known = trees["train"].classes if "train" in trees else set()
    labelled = {
        name
        for name, tree in trees.items()
        if len(tree.classes) > 1 or (len(known) > 1 and tree.classes & known)
    }
    is_asked = settings.lists or settings.file_column or settings.label_column
    is_whole = "train" in labelled and len(labelled) > 1
    listed = (
        Listed() if is_whole and not is_asked else ListReader(folder, settings, labelled).read()
    )
    splits: dict[str, Split] = {
        name: ListedImages(folder, listed.sources[name], labels, listed.sizes)
        for name, labels in listed.labels.items()
        if labels
    }
    if not listed.labels and (not trees or _has_a_class_named_train(folder, trees)):
        tree = _unsplit(folder, listed)
        is_held_out = folder.name.lower() in (*NAMES["val"], *NAMES["test"])
        return {"test" if is_held_out else "train": tree}, listed

    used = {path for labels in listed.labels.values() for path in labels}
    for name in (name for name in NAMES if name in trees and name not in listed.labels):
        tree, prefix = trees[name], trees[name].root.relative_to(folder).as_posix()
        paths = (f"{prefix}/{os.fsdecode(path)}" for path in tree.listing.names)
        if used and not used.isdisjoint(paths):
            if name == "train" and name in labelled:  # a list takes its test images out of it
                rest = {f"{prefix}/{path}": label for path, label in tree.class_by_path().items()}
                rest = {path: label for path, label in rest.items() if path not in used}
                if rest:
                    splits[name] = ListedImages(
                        folder, f"the rest of {prefix}/", rest, listed.sizes
                    )
            continue
        is_named = any(tree.classes & split.classes for split in splits.values())
        if name == "test" and splits and name not in labelled and not is_named:
            # Competitions come with an unlabelled test/.
            if not len(tree.listing.names) and packed_hint(tree.root):
                tree.require_classes()
            val = trees["val"].root if "val" in trees else listed.sources.get("val")
            instead = f"; {val} is the test set" if val and "test" not in listed.labels else ""
            listed.notes.append(f"{tree.root} has no class folders, and is not scored{instead}.")
        elif name == "train" and not len(tree.listing.names) and len(trees) > 1:
            listed.notes.append(f"{tree.root} has no images.{packed_hint(tree.root)}")
        else:
            if tree.listing.counts[0] and not tree.classes:
                raise _no_labels(tree.root, folder)
            tree.require_classes()
            splits[name] = tree
    return splits, listed


def _has_a_class_named_train(folder: Path, trees: dict[str, ClassFolders]) -> bool:
    """As beside bus/ and car/."""
    if list(trees) != ["train"] or trees["train"].classes:
        return False
    return len(trees["train"].listing.names) > 0 and len(folders_in(folder)) > 2


def _unsplit(folder: Path, listed: Listed) -> ClassFolders:
    """The class folders, which may lie in one wrapping folder such as images/."""
    for below in folders_in(folder):
        if subfolders(below, TRAIN) and len(split_folders(below)) + 1 >= len(folders_in(below)):
            raise DatasetAbsent(
                f"There is no train/ in {folder}. Set dataset.root to the folder with "
                f"train/CLASS/ and test/CLASS/, such as {below}."
            )
    tree = ClassFolders(folder)
    if not len(tree.listing.names):
        raise DatasetAbsent(f"There are no images in dataset.root={folder}.{packed_hint(folder)}")
    while len(tree.classes) == 1:
        (inner,) = [path for path in folders_in(tree.root) if len(listing_of(path).names)]
        if tree.root != folder or not tree.listing.counts[0]:
            listed.notes += _unread_lists(tree.root)
        tree = ClassFolders(inner)
    if not tree.classes:
        raise _no_labels(tree.root, folder)
    tree.require_classes()
    filled = dict(zip(tree.listing.folder_names(), tree.listing.counts.tolist(), strict=True))
    for name in (name for name in filled if name and "/" not in name):
        is_split = split_of(name) and (words_of(name)[-1] != "train" or not filled[name])
        is_nested = not filled[name] and any(
            n and p.startswith(f"{name}/") for p, n in filled.items()
        )
        # A root of several datasets, or of oddly named splits, must not pass for their classes.
        if is_nested or name.lower() in ("images", "imgs") or (is_split and len(tree.classes) <= 4):
            raise FeatmixError(
                f"There is no train/ in {folder}, and {tree.root / name} does not look like a "
                "class. Set dataset.root to a folder with train/CLASS/, with CLASS/IMAGE, or with "
                "a list of labels."
            )
    return tree


def _unread_lists(folder: Path, suffixes: tuple[str, ...] = ("",)) -> list[str]:
    """A published split that featmix cannot read must not be replaced in silence."""
    return [
        f"{path} seems to give a split, but is not read. Export it as a list of file names."
        for place in (folder, *subfolders(folder, ("lists", "meta", "labels", "splits")))
        for path in sorted(place.iterdir())
        if path.name.lower().endswith(suffixes) and not image_suffix(path.name)
        if {"train", "test", "split", "splits"} & set(words_of(path.stem)) and path.is_file()
    ][:1]


def _no_labels(images: Path, folder: Path) -> FeatmixError:
    unread = sorted(path for path in folder.iterdir() if path.suffix.lower() in SAVE_AS_CSV)
    hint = f" {unread[0]} is not read: save it as CSV." if unread else packed_hint(folder)
    return FeatmixError(
        f"{images} has images outside any class folder, and no list in {folder} labels them. "
        f"Move each into its CLASS/ folder, or name a list of labels in dataset.lists.{hint}"
    )


def _refuse_other_test_folders(folder: Path, train: Split) -> None:
    """Class folders under a name such as test_v2/ may be meant as the test set."""
    for path in folders_in(folder):
        is_held_out = split_of(path.name) in ("val", "test") or path.name in OTHER_TEST_NAMES
        if is_held_out and train.classes & {each.name for each in folders_in(path)}:
            if isinstance(train, ListedImages) and any(
                name.startswith(f"{path.name}/") for name in train.labels
            ):
                continue
            others = " and ".join(
                str(p)
                for p in folders_in(folder)
                if p == path or split_of(p.name) in ("val", "test")
            )
            raise FeatmixError(
                f"{folder} has no test/ or val/, but it has {others}. Rename the one to test on "
                "to test, or move it away to test on a part of the training images."
            )


def _source(split: Split, folder: Path) -> str:
    if isinstance(split, ListedImages):
        return split.source
    root = split.root.relative_to(folder) if split.root.is_relative_to(folder) else split.root
    return f"{root}/CLASS/".removeprefix("./")


def _require_same_names(train: Split, other: Split) -> None:
    """One class under two spellings would be scored as two."""

    def place(split: Split, name: str) -> str:
        return (
            f"{name} in {split.source}"
            if isinstance(split, ListedImages)
            else str(split.root / name)
        )

    unmatched = {spelling(name): name for name in train.classes - other.classes}
    for name in sorted(other.classes - train.classes):
        if twin := unmatched.get(spelling(name)):
            raise FeatmixError(
                f"{place(other, name)} and {place(train, twin)} seem to be one class. "
                "Give both the same name."
            )
    if not other.classes & train.classes:
        name = min(other.classes)
        raise FeatmixError(
            f"{_source(other, Path())} shares no class with {_source(train, Path())}: it has "
            f"{name}, for example. Name the classes alike.{did_you_mean(name, train.classes)}"
        )
