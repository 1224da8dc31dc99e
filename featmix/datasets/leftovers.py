"""After a reading of a user's folder, nothing that bears on labels or splits may be left over.

Each finder yields a message with what it found, and the keys that settle it."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress

from featmix.data.listing import is_junk
from featmix.data.locate import plain, subfolders
from featmix.datasets import groups
from featmix.datasets.class_folders import TEST, VAL
from featmix.datasets.listed import columns
from featmix.datasets.listed.files import SUFFIXES
from featmix.datasets.listed.paths import home_of
from featmix.datasets.listed.splits import ImageList
from featmix.datasets.own_reading import Reading, is_put_aside
from featmix.datasets.pairs import masks, other_pairs
from featmix.datasets.split_names import SHARD, folders_in, split_of, words_of
from featmix.errors import FeatmixError

LIST_FORMATS = (*SUFFIXES, ".xlsx", ".xls", ".ods", ".json", ".mat", ".npy", ".pkl", ".parquet")
# Oxford Pets' own lists leave out 41 of its 7,390 images.
MAX_UNLISTED = 0.1


def require_explained(reading: Reading) -> None:
    settings, finders = reading.settings, []
    if not reading.reader.is_chosen:
        finders += [_unread_lists, _unread_formats, _unlisted_images]
    if settings.ignore != []:
        finders += [_odd_classes, _paired_images, _unread_folders]
    if settings.group_column is None:
        finders += [groups.unread_columns, groups.unread_level]
    for finder in finders:
        if message := next(finder(reading), None):
            raise FeatmixError(message)


def _as_read(reading: Reading) -> str:
    """The override that accepts the lists that were read, and declines all others."""
    return f"dataset.lists=[{','.join(os.path.relpath(p, reading.folder) for p in reading.used)}]"


def _ignoring(reading: Reading, patterns: list[str]) -> str:
    quoted = (f"'{pattern}'" for pattern in (*(reading.settings.ignore or []), *patterns))
    return f'"dataset.ignore=[{",".join(quoted)}]"'


def _unread_lists(reading: Reading) -> Iterator[str]:
    for found in (found for found in reading.lists if found.path not in reading.used):
        if conflict := _other_labels(found, reading) or _other_splits(found, reading):
            read = reading.used[0] if reading.used else f"The class folders in {reading.folder}"
            yield (
                f"{read} and {found.path} disagree: the second {conflict}. Name the lists to read, "
                f"as in dataset.lists=[{found.path.relative_to(reading.folder)}], or set "
                f"{_as_read(reading)} to do without it."
            )


def _other_labels(found: ImageList, reading: Reading) -> str | None:
    """Where the list does not name its column of labels, a column that fits the classes will do."""
    table, words = found.table, set(words_of(found.path.stem))
    is_called_labels = words & {"label", "labels", "gt", "truth"} or all(map(split_of, words))
    has_shards = _has_shards(reading)
    candidates = found.others if is_called_labels or has_shards else []
    labellings = [found.cells(at) for at in candidates]
    for asked in (reading.settings.label_column, reading.reader.label_header):
        if columns.names_labels(table, found.others, asked):
            with suppress(FeatmixError):
                named = columns.labels_of(table, found.others, asked, is_optional=False)
                labellings = [found.by_image(named[1])] if named else []
    # With several rows for an image, as for its boxes, a list gives no classes.
    if len(set(found.names)) < 0.8 * len(found.names):
        return None
    conflicts = [_conflict(labels, reading) for labels in labellings]
    return None if "" in conflicts and not has_shards else next(filter(None, conflicts), None)


def _conflict(labels: dict[str, str], reading: Reading) -> str | None:
    """Empty if these labels fit the reading, and None if they are no classes."""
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
    if unheld and 1 < len(values) < len(labels):  # not a filler, nor one picture for each class
        return f"labels {len(unheld):,} images that no split holds, such as {min(unheld)}"
    own, read = [labels[path] for path in held], [reading.labels[path] for path in held]
    # Other names for the classes fit, and so do finer and coarser classes.
    if own == read or (not is_alike and (columns.decides(own, read) or columns.decides(read, own))):
        return ""
    path = next(path for path in held if labels[path] != reading.labels[path])
    return f"gives {path} the label {labels[path]}, not {reading.labels[path]}"


def _other_splits(found: ImageList, reading: Reading) -> str | None:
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


def _has_shards(reading: Reading) -> bool:
    """Whether the class folders are named like shards, or by the start of their files' ids."""
    return bool(reading.trees) and all(
        SHARD.fullmatch(label.lower()) or re.search(rf"/{re.escape(label)}[0-9a-f]{{7}}", path)
        for split in reading.trees
        for path, label in split.labels.items()
    )


def _unread_formats(reading: Reading) -> Iterator[str]:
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


def _unlisted_images(reading: Reading) -> Iterator[str]:
    """A list that was cut short would otherwise pass for a smaller set."""
    if not (listed := {path for labels in reading.reader.labels.values() for path in labels}):
        return
    homes = set(map(home_of, listed))
    # Where the listed images fill several folders, such as class folders, another may be missing.
    if sum(not split_of(home) for home in homes) > 1:
        homes |= {path.name for path in folders_in(reading.folder) if not split_of(path.name)}
    others = reading.reader.images.sizes.keys() - reading.labels.keys() - reading.left_out.keys()
    unlisted = {path for path in others if home_of(path) in homes and not reading.is_ignored(path)}
    unlisted -= {path for found in reading.all_lists for path in found.images()}
    unlisted -= masks(unlisted | listed).keys() if unlisted else set()
    if unlisted:
        found = f"{len(unlisted):,} images in no list, such as {reading.folder / min(unlisted)}"
        if len(unlisted) > MAX_UNLISTED * len(listed):
            yield f"There are {found}. List them, or set {_as_read(reading)} to do without them."
        reading.reader.notes.append(f"Left out {found}.")


def _odd_classes(reading: Reading) -> Iterator[str]:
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


def _paired_images(reading: Reading) -> Iterator[str]:
    """Such as an x_depth.png for most x.png, or a depth/x.png for most images/x.png."""
    for split in reading.trees:
        if pairs := other_pairs(split.labels):
            yield (
                f"The images in {reading.folder} pair up, as {' and '.join(min(pairs.values()))}. "
                f"Set {_ignoring(reading, list(pairs))} to leave out the first of each pair, or "
                "dataset.ignore=[] if every image is a sample of its own."
            )


def _unread_folders(reading: Reading) -> Iterator[str]:
    """Class folders under a name such as train_extra or dev. A further test set may stay."""
    classes = set(reading.labels.values())
    read = {path.partition("/")[0] for path in (*reading.labels, *reading.left_out)}
    # An unlabelled test/ may have shards that are named like the classes.
    read |= {path.name for path in subfolders(reading.folder, (*VAL, *TEST))}
    unread = []
    for path in folders_in(reading.folder):
        is_held_out = {"dev", "eval", "holdout", "heldout"} & set(words_of(path.name))
        role = split_of(path.name) or ("val" if is_held_out else None)
        if not role or path.name in read or reading.is_ignored(path.name):
            continue
        is_wanted = role == "train" or (role == "val" and "val" not in reading.splits)
        is_lacking = reading.is_test_drawn and role != "train"
        has_classes = classes & {below.name for below in folders_in(path)}
        if has_classes and (is_lacking or (is_wanted and not is_put_aside(path.name, read))):
            unread.append(path)
    if unread:
        yield (
            f"No split holds the class folders in {' and '.join(map(str, unread))}. Move them into "
            f"train/, val/ or test/, or set {_ignoring(reading, [path.name for path in unread])}."
        )
