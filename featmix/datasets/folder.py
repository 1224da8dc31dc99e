"""A user's own images: in class folders or in lists, with or without a split."""

import gc
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from decimal import Decimal
from pathlib import Path

from featmix.data.dataset import Dataset
from featmix.data.images import FileImages
from featmix.data.listing import listing_of
from featmix.data.locate import MAX_DEPTH, DatasetAbsent, packed_hint, root_of, subfolders
from featmix.data.settings import DatasetSettings, register_dataset
from featmix.data.splits import group_ids
from featmix.datasets.class_folders import (
    NAMES,
    TRAIN,
    ClassFolders,
    folders_in,
    numbered,
    split_folders,
    split_of,
)
from featmix.datasets.folder_reading import (
    DECIMAL,
    ROLES,
    FolderReading,
    LabelledPaths,
    require_same_names,
    settle_splits,
)
from featmix.datasets.groups import read_groups
from featmix.datasets.leftovers import LIST_FORMATS, require_explained
from featmix.datasets.list_files import find_lists
from featmix.datasets.list_tables import determines
from featmix.datasets.lists import ListReader
from featmix.datasets.shards import find_shards, read_shards
from featmix.errors import FeatmixError


@contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """A long list becomes millions of small objects. Scanning them makes reading 45 % slower."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@register_dataset("folder")
@_without_garbage_collection()
def read(settings: DatasetSettings) -> Dataset:
    folder = root_of(settings)
    if not folder.is_dir():
        raise DatasetAbsent(f"{folder} does not exist. Set dataset.root to your images' folder.")
    if not settings.lists and (shards := find_shards(folder)):
        return read_shards(folder, shards, settings)
    if settings.subset:
        raise FeatmixError(f"{folder} has no shards. Remove dataset.subset.")
    if not any((folder / Path(name).expanduser()).exists() for name in settings.lists or []):
        folder = _unwrapped(folder)
    splits, listed = _find_splits(folder, settings)
    if not listed.labels and (settings.file_column or settings.label_column):
        raise FeatmixError(f"A column is set, but {folder} has no list. Set dataset.lists.")
    reading = FolderReading(splits, listed)
    splits = {name: split for name, split in splits.items() if split.labels or name == "train"}
    train = splits.get("train")
    if train and len(train.classes) < 2:
        keep = " Or set dataset.ignore=[] to leave out no image." if reading.left_out else ""
        raise FeatmixError(
            f"{folder}/{train.source} has only one class, {min(train.classes, default='if any')}, "
            f"and there must be two or more. Class folders must lie directly in it.{keep}"
        )
    require_explained(reading)
    for split in splits.values():
        if train and split is not train:
            require_same_names(train.classes, train.source, split.classes, split.source)
    is_test_drawn = settle_splits(splits, folder, settings)

    classes = sorted(set(reading.labels.values()))
    first = train or splits.get("test")
    # Numbers in a list are sorted by value. Class folders are sorted as torchvision sorts them.
    if first and first.prefix is None and all(map(DECIMAL.fullmatch, classes)):
        classes.sort(key=Decimal)
    images = {name: split.images(folder, numbered(classes)) for name, split in splits.items()}
    if groups := read_groups(reading):
        for name, split in splits.items():
            images[name].groups = group_ids([groups.get(path, "") for path in split.labels])
    layout = [
        splits[name].source + ("" if is_test_drawn else f" for {ROLES[name]}")
        for name in ROLES
        if name in splits
    ]
    layout += [f"without {n:,} {what}" for what, n in Counter(reading.left_out.values()).items()]
    nothing = FileImages.from_names(folder, [], [])
    return Dataset(
        name=settings.name,
        classes=classes,
        train=images.get("train", nothing),
        test=images.get("test", nothing),
        val=images.get("val"),
        layout=", ".join(layout),
        announces_layout=bool(listed.labels or reading.left_out)
        or "test" not in splits
        or folder != root_of(settings),
        is_test_drawn=is_test_drawn,
        folder=folder,
        notes=listed.notes + [note for split in splits.values() for note in split.notes],
        faults=listed.faults,
    )


def _unwrapped(folder: Path) -> Path:
    """Descend into a lone subfolder that has the splits or the lists, as an archive leaves it."""
    inner = folder
    for _ in range(MAX_DEPTH):
        below = folders_in(inner)
        if len(below) != 1 or split_of(below[0].name) or find_lists(inner):
            break
        inner = below[0]
        if find_lists(inner) or any(folders_in(path) for path in subfolders(inner, TRAIN)):
            return inner
    return folder


def _find_splits(
    folder: Path, settings: DatasetSettings
) -> tuple[dict[str, LabelledPaths], ListReader]:
    """Take each split from the lists, or else from its class folders."""
    trees = {name: ClassFolders(root) for name, root in split_folders(folder).items()}
    known = trees["train"].classes if "train" in trees else set()
    labelled = {
        name
        for name, tree in trees.items()
        if len(tree.classes) > 1 or (len(known) > 1 and tree.classes & known)
    }
    is_whole = any(trees[name].classes & known for name in labelled - {"train"})
    listed = ListReader(folder, settings, labelled)
    is_asked = settings.lists or settings.file_column or settings.label_column
    if is_asked or not is_whole or "train" not in labelled:
        listed.read()
    # The images are sorted, so that the order of the rows changes nothing.
    splits = {
        name: LabelledPaths(listed.sources[name], dict(sorted(labels.items())), listed.images.sizes)
        for name, labels in listed.labels.items()
        if labels
    }
    if not listed.labels and (not trees or _has_a_class_named_train(folder, trees)):
        is_held_out = folder.name.lower() in (*NAMES["val"], *NAMES["test"])
        split = LabelledPaths.of_folders(_unsplit(folder), folder)
        return {"test" if is_held_out else "train": split}, listed

    used = {path for labels in listed.labels.values() for path in labels}
    has_shards = "train" in labelled and _are_shards(trees["train"], folder, listed)
    for name in NAMES:
        if name not in trees or name in listed.labels:
            continue
        tree, prefix = trees[name], trees[name].root.relative_to(folder).as_posix()
        if any(path.startswith(f"{prefix}/") for path in used):
            if name == "train" and name in labelled:  # A list takes the test images from it.
                whole = LabelledPaths.of_folders(tree, folder)
                if rest := {p: label for p, label in sorted(whole.labels.items()) if p not in used}:
                    splits[name] = LabelledPaths(f"the rest of {prefix}/", rest, whole.sizes)
            continue
        is_named = any(tree.classes & split.classes for split in splits.values())
        if has_shards or (name == "test" and splits and name not in labelled and not is_named):
            # Competitions come with an unlabelled test/.
            if not len(tree.listing.names) and packed_hint(tree.root):
                tree.require_classes()  # This raises an error that names the packed files.
            val = trees["val"].root if "val" in trees else listed.sources.get("val")
            instead = f"; {val} is the test set" if val and "test" not in listed.labels else ""
            listed.notes.append(f"{tree.root} has no class folders, and is not scored{instead}.")
        elif name == "train" and not len(tree.listing.names) and len(trees) > 1:
            listed.notes.append(f"{tree.root} has no images.{packed_hint(tree.root)}")
        else:
            if tree.listing.counts[0] and not tree.classes:
                raise _no_labels(tree.root, folder)
            splits[name] = LabelledPaths.of_folders(tree, folder)
    return splits, listed


def _are_shards(train: ClassFolders, folder: Path, listed: ListReader) -> bool:
    """Return True if a list shows that the folders in train/, and so in test/, are not classes."""
    prefix = f"{train.root.relative_to(folder).as_posix()}/"
    labels = {
        p: label for p, label in listed.labels.get("train", {}).items() if p.startswith(prefix)
    }
    folders = [path.removeprefix(prefix).partition("/")[0] for path in labels]
    alike = sum(map(str.__eq__, folders, labels.values()))
    return alike < 0.75 * len(labels) and not determines(folders, list(labels.values()))


def _has_a_class_named_train(folder: Path, trees: dict[str, ClassFolders]) -> bool:
    """A train/ beside bus/ and car/ is a class."""
    if list(trees) != ["train"] or trees["train"].classes:
        return False
    return len(trees["train"].listing.names) > 0 and len(folders_in(folder)) > 2


def _unsplit(folder: Path) -> ClassFolders:
    """Return the class folders, which may lie in one wrapping folder such as images/."""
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
        tree = ClassFolders(inner)
    if not tree.classes:
        raise _no_labels(tree.root, folder)
    return tree


def _no_labels(images: Path, folder: Path) -> FeatmixError:
    unread = sorted(path.name for path in folder.iterdir() if path.suffix.lower() in LIST_FORMATS)
    hint = f" None of {', '.join(unread[:5])} is a CSV or text file with their names and labels."
    return FeatmixError(
        f"{images} has images outside any class folder, and no list in {folder} labels them. "
        "Move each into its CLASS/ folder, or name a list of labels in dataset.lists."
        f"{hint if unread else packed_hint(folder)}"
    )
