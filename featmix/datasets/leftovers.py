"""Refuses a user's folder if something that bears on labels or splits was left unread.

Each check yields a message with what it found, and with the keys that settle the matter.
"""

import os
import re
from collections.abc import Iterator
from contextlib import suppress

from featmix.data.listing import is_junk
from featmix.data.locate import plain, subfolders
from featmix.datasets.class_folders import SHARD, TEST, VAL, folders_in, split_of, words_of
from featmix.datasets.folder_reading import (
    FolderReading,
    is_ignored,
    is_old_version,
    masks,
    other_pairs,
)
from featmix.datasets.groups import unread_columns, unread_level
from featmix.datasets.list_files import SUFFIXES, base_of
from featmix.datasets.list_tables import determines, labels_of, names_labels
from featmix.datasets.lists import ImageList
from featmix.errors import FeatmixError

LIST_FORMATS = (*SUFFIXES, ".xlsx", ".xls", ".ods", ".json", ".mat", ".npy", ".pkl", ".parquet")
# Oxford Pets' own lists leave out 41 of its 7,390 images.
MAX_UNLISTED = 0.1


def require_explained(reading: FolderReading) -> None:
    settings, checks = reading.settings, []
    if not reading.reader.is_chosen:
        checks += [_unread_lists, _unread_formats, _unlisted_images]
    if settings.ignore != []:
        checks += [_odd_classes, _paired_images, _unread_folders]
    if settings.group_column is None:
        checks += [unread_columns, unread_level]
    for check in checks:
        if message := next(check(reading), None):
            raise FeatmixError(message)


def _as_read(reading: FolderReading) -> str:
    """Return the override that accepts the lists that were read, and declines all others."""
    return f"dataset.lists=[{','.join(os.path.relpath(p, reading.folder) for p in reading.used)}]"


def _ignoring(reading: FolderReading, patterns: list[str]) -> str:
    quoted = (f"'{pattern}'" for pattern in (*(reading.settings.ignore or []), *patterns))
    return f'"dataset.ignore=[{",".join(quoted)}]"'


def _unread_lists(reading: FolderReading) -> Iterator[str]:
    for found in (found for found in reading.lists if found.path not in reading.used):
        if conflict := _other_labels(found, reading) or _other_splits(found, reading):
            read = reading.used[0] if reading.used else f"The class folders in {reading.folder}"
            yield (
                f"{read} and {found.path} disagree: the second {conflict}. Name the lists to read, "
                f"as in dataset.lists=[{found.path.relative_to(reading.folder)}], or set "
                f"{_as_read(reading)} to do without it."
            )


def _other_labels(found: ImageList, reading: FolderReading) -> str | None:
    """Describe a conflict of labels. Without a header for labels, any column that fits will do."""
    table, words = found.table, set(words_of(found.path.stem))
    is_called_labels = words & {"label", "labels", "gt", "truth"} or all(map(split_of, words))
    has_shards = _has_shards(reading)
    candidates = found.others if is_called_labels or has_shards else []
    labellings = [found.cells(at) for at in candidates]
    for asked in (reading.settings.label_column, reading.reader.label_header):
        if names_labels(table, found.others, asked):
            with suppress(FeatmixError):
                named = labels_of(table, found.others, asked, is_optional=False)
                labellings = [found.by_image(named[1])] if named else []
    # With several rows for an image, as for its boxes, a list gives no classes.
    if len(set(found.names)) < 0.8 * len(found.names):
        return None
    conflicts = [_conflict(labels, reading) for labels in labellings]
    return None if "" in conflicts and not has_shards else next(filter(None, conflicts), None)


def _conflict(labels: dict[str, str], reading: FolderReading) -> str | None:
    """Describe the conflict. Return "" if the labels fit, and None if they are not classes."""
    labels = {path: cell for path, cell in labels.items() if cell and path not in reading.left_out}
    values = set(labels.values())
    is_alike = values <= set(reading.labels.values())
    is_tags = any(" " in value and values.issuperset(value.split()) for value in values)
    if not is_alike and (is_tags or not 1 < len(values) <= len(labels) / 2):
        return None
    held = [path for path in labels if path in reading.labels]
    # The splits may hold copies of the listed images.
    copies = set() if held else {path.rpartition("/")[2] for path in reading.labels}
    unheld = [p for p in labels.keys() - held if p.rpartition("/")[2] not in copies]
    # One value is a filler, and all different values are one example of each class.
    if unheld and 1 < len(values) < len(labels):
        return f"labels {len(unheld):,} images that no split holds, such as {min(unheld)}"
    own, read = [labels[path] for path in held], [reading.labels[path] for path in held]
    # Other names for the classes fit, and so do finer and coarser classes.
    if own == read or (not is_alike and (determines(own, read) or determines(read, own))):
        return ""
    path = next(path for path in held if labels[path] != reading.labels[path])
    return f"gives {path} the label {labels[path]}, not {reading.labels[path]}"


def _other_splits(found: ImageList, reading: FolderReading) -> str | None:
    train = reading.splits["train"].labels if "train" in reading.splits else {}
    stated = found.by_image([split or "" for split in found.splits])
    held = stated.keys() & reading.labels.keys()
    moved = [path for path in held if stated[path] and (stated[path] == "train") != (path in train)]
    if moved and "trainval" not in plain(found.path.stem):
        return f"puts {min(moved)} into the split {stated[min(moved)]}"
    # A README may name an image among its other lines.
    is_bare = not found.others and not any(found.splits) and len(held) > len(found.names) / 2
    if reading.is_test_drawn and is_bare and 0 < len(held) < len(train):
        return f"sets {len(held):,} images apart, and its name does not say for which split"
    return None


def _has_shards(reading: FolderReading) -> bool:
    """Return True if the class folders are named like shards, or after their files' ids."""
    return bool(reading.trees) and all(
        SHARD.fullmatch(label.lower()) or re.search(rf"/{re.escape(label)}[0-9a-f]{{7}}", path)
        for split in reading.trees
        for path, label in split.labels.items()
    )


def _unread_formats(reading: FolderReading) -> Iterator[str]:
    """A published split must not be replaced by a drawn one."""
    if not reading.is_test_drawn:
        return
    # An image may have a file of its own beside it, as train_1.json.
    understood = {path.rpartition("/")[2].rpartition(".")[0] for path in reading.labels}
    understood |= {found.path.stem for found in reading.all_lists}
    for place in reading.places:
        for name in sorted(os.listdir(place)):  # noqa: PTH208
            if name.lower().endswith(LIST_FORMATS) and not is_junk(name):
                path, words = place / name, set(words_of(name))
                is_split = words & {"train", "test", "val", "split", "splits"}
                is_other = words & {"config", "args", "log", "history", "metrics", "results"}
                if is_split and not is_other and path.stem not in understood:
                    yield (
                        f"{path} seems to give a split, but is no text list of the images' names. "
                        f"Replace it by one, or set {_as_read(reading)} to draw a split."
                    )


def _unlisted_images(reading: FolderReading) -> Iterator[str]:
    """A list that was cut short would otherwise pass for a smaller set."""
    if not (listed := {path for labels in reading.reader.labels.values() for path in labels}):
        return
    bases = set(map(base_of, listed))
    # Where the listed images fill several folders, such as class folders, another may be missing.
    if sum(not split_of(base) for base in bases) > 1:
        bases |= {path.name for path in folders_in(reading.folder) if not split_of(path.name)}
    others = reading.reader.images.sizes.keys() - reading.labels.keys() - reading.left_out.keys()
    unlisted = {
        path for path in others if base_of(path) in bases and not is_ignored(path, reading.settings)
    }
    unlisted -= {path for found in reading.all_lists for path in found.images()}
    unlisted -= masks(unlisted | listed).keys() if unlisted else set()
    if unlisted:
        found = f"{len(unlisted):,} images in no list, such as {reading.folder / min(unlisted)}"
        if len(unlisted) > MAX_UNLISTED * len(listed):
            yield f"There are {found}. List them, or set {_as_read(reading)} to do without them."
        reading.reader.notes.append(f"Left out {found}.")


def _odd_classes(reading: FolderReading) -> Iterator[str]:
    """A folder of images, or an oddly named split, must not pass for a class."""
    for split in reading.trees:
        is_small = reading.is_test_drawn and len(split.classes) <= 4 and not split_of(split.source)
        for name in sorted(split.classes):
            is_split = is_small and split_of(name) and words_of(name)[-1] != "train"
            if is_split or name.lower() in ("images", "imgs"):
                yield (
                    f"{reading.folder}/{split.prefix}{name} does not look like a class. Set "
                    "dataset.root to a folder with train/CLASS/, with CLASS/IMAGE, or with a list "
                    "of labels. If it is a class, set dataset.ignore=[]."
                )


def _paired_images(reading: FolderReading) -> Iterator[str]:
    """Find an x_depth.png for most x.png, or a depth/x.png for most images/x.png."""
    for split in reading.trees:
        if pairs := other_pairs(split.labels):
            yield (
                f"The images in {reading.folder} pair up, as {' and '.join(min(pairs.values()))}. "
                f"Set {_ignoring(reading, list(pairs))} to leave out the first of each pair, or "
                "dataset.ignore=[] if every image is a sample of its own."
            )


def _unread_folders(reading: FolderReading) -> Iterator[str]:
    """Find class folders under a name such as train_extra or dev. A further test set may stay."""
    classes = set(reading.labels.values())
    read = {path.partition("/")[0] for path in (*reading.labels, *reading.left_out)}
    # An unlabelled test/ may have shards that are named like the classes.
    read |= {path.name for path in subfolders(reading.folder, (*VAL, *TEST))}
    unread = []
    for path in folders_in(reading.folder):
        is_held_out = {"dev", "eval", "holdout", "heldout"} & set(words_of(path.name))
        role = split_of(path.name) or ("val" if is_held_out else None)
        if not role or path.name in read or is_ignored(path.name, reading.settings):
            continue
        is_wanted = role == "train" or (role == "val" and "val" not in reading.splits)
        is_lacking = reading.is_test_drawn and role != "train"
        has_classes = classes & {below.name for below in folders_in(path)}
        if has_classes and (is_lacking or (is_wanted and not is_old_version(path.name, read))):
            unread.append(path)
    if unread:
        yield (
            f"No split holds the class folders in {' and '.join(map(str, unread))}. Move them into "
            f"train/, val/ or test/, or set {_ignoring(reading, [path.name for path in unread])}."
        )
