"""Which of a user's images belong together, as several photos of one patient do."""

import os
import re
from collections.abc import Iterator

from featmix.data.locate import plain
from featmix.datasets.class_folders import IMAGE_FOLDERS, SHARD, words_of
from featmix.datasets.folder_reading import FolderReading
from featmix.datasets.list_files import single_match
from featmix.datasets.list_tables import GROUP_WORDS, NUMBER, determines, index_of
from featmix.errors import FeatmixError

SPLIT_WORDS = {"split", "partition", "fold", "kfold", "subset", "holdout", "train", "test", "val"}
# These headers describe the images or their labelling, and not which images belong together.
NO_GROUPS = re.compile(
    r"label|class|categor|breed|species|colou?r"
    r"|annotator|worker|rater|review|licen[cs]e|project|atedat$"
)
# Roboflow names the augmented copies of one photo PHOTO_jpg.rf.DIGEST.jpg.
ROBOFLOW_PHOTO = re.compile(r".+(?=\.rf\.[0-9a-f]{32}\.)")


def read_groups(reading: FolderReading) -> dict[str, str]:
    """Return each image's group, as `dataset.group_column` gives it."""
    asked = reading.settings.group_column
    if asked is None:
        train = reading.splits["train"].labels if "train" in reading.splits else {}
        return {path: photo[0] for path in train if (photo := ROBOFLOW_PHOTO.match(path))}
    if asked == "none":
        return {}
    groups: dict[str, str] = {}
    for found in reading.lists:
        # A number counts the columns of the lists that give the labels, if any do.
        is_meant = not (asked.isdecimal() and reading.used) or found.path in reading.used
        if is_meant and (at := index_of(found.table, asked)) is not None:
            for row, paths in enumerate(found.matches):
                if len(paths) > 1:
                    single_match(paths, found.names[row], found.table.place(row))  # This raises.
            groups |= found.cells(at)
    if asked == "folder" and not groups:
        groups = _subfolders(reading)
    if not any(groups.get(path) for path in reading.labels):
        headers = {header: None for found in reading.lists for header in found.table.header[:20]}
        raise FeatmixError(
            f"dataset.group_column={asked} gives no image in {reading.folder} a group. The columns "
            f"of its lists are: {', '.join(headers) or 'none'}."
        )
    return groups


def unread_columns(reading: FolderReading) -> Iterator[str]:
    """Yield a message for each column that seems to give groups or a split."""
    for found in reading.lists:
        for at in found.others:
            # The one column of a list without a header goes by the list's name.
            key, is_bare = found.table.header[at], len(found.others) == 1 and not any(found.splits)
            header = found.path.stem if is_bare and not found.table.has_header else key
            count, is_clear = _groups_in(found.cells(at), header, reading)
            if reading.is_test_drawn and 0 < count <= 20 and SPLIT_WORDS & set(words_of(header)):
                yield (
                    f"The column {key} of {found.path} seems to give a split. Call it split, with "
                    "train, val or test in each row, or set dataset.group_column=none to draw one."
                )
            elif is_clear:
                yield (
                    f"The column {key} of {found.path} puts the images into {count:,} groups. Set "
                    f"dataset.group_column={plain(key) if ' ' in key else key} to keep each "
                    "group on one side of a split, or dataset.group_column=none."
                )


def unread_level(reading: FolderReading) -> Iterator[str]:
    """Folders within the classes may be groups, or the classes themselves."""
    if not (cells := {path: name for path, name in _subfolders(reading).items() if name}):
        return
    path, names, classes = min(cells), set(cells.values()), set(reading.labels.values())
    count, is_clear = _groups_in(cells, cells[path].rstrip("0123456789"), reading)
    # Every class has the same subfolders, as in photo/cat/ and art/cat/.
    is_crossed = len({(cells[p], reading.labels[p]) for p in cells}) == count * len(classes)
    is_crossed = is_crossed and not re.search(r"\d", "".join(names))
    is_nested = reading.is_test_drawn and count > 0 and len(cells) > len(reading.labels) / 2
    is_drawn = reading.is_test_drawn or reading.settings.val_fraction
    if (reading.trees and (is_nested or is_crossed)) or (is_drawn and is_clear):
        yield (
            f"{reading.folder} has a level of folders that is not read: {path} has the class "
            f"{reading.labels[path]}, and also lies in {cells[path]}/. Set dataset.group_column="
            "folder to keep each such folder on one side of a split, or dataset.group_column=none. "
            "If these folders are the classes, set dataset.root lower, or give a list of labels."
        )


def _groups_in(cells: dict[str, str], header: str, reading: FolderReading) -> tuple[int, bool]:
    """Return the number of values, and whether they are clearly groups.

    The number is 0 if no value repeats, or if the label determines the value, as for a superclass.
    """
    held = [path for path, cell in cells.items() if cell and path in reading.labels]
    values, labels = [cells[path] for path in held], [reading.labels[path] for path in held]
    count, words = len(set(values)), ["", *words_of(header)]
    if count == len(held) or determines(labels, values):
        return 0, False
    is_named = count > 2 and any(GROUP_WORDS.fullmatch("".join(words[-n:])) for n in (1, 2, 3))
    is_id = count >= 5 and (words[-1] in ("id", "uid", "uuid") or plain(header) == "group")
    # Many small groups, each within one class, need no header. Numbers may be ages or sizes.
    is_small = max(10, 3 * len(set(labels)), len(held) / 20) <= count <= len(held) / 1.5
    is_small = is_small and not NUMBER.fullmatch(values[0]) and determines(values, labels)
    return count, (is_named or is_id or is_small) and not NO_GROUPS.search(plain(header))


def _subfolders(reading: FolderReading) -> dict[str, str]:
    """Return each image's first folder that tells more than its split and class, if it has one."""
    groups: dict[str, str] = {}
    for split in reading.splits.values():
        folders = {path.rpartition("/")[0]: label for path, label in split.labels.items()}
        shared = len(os.path.commonprefix([folder.split("/") for folder in folders]))  # noqa: RUF071
        skipped = shared if split.prefix is None else split.prefix.count("/") + 1
        names = {}
        for folder, label in folders.items():
            parts = folder.split("/")[skipped:]
            parts = [p for p in parts if p.lower() not in IMAGE_FOLDERS and not SHARD.fullmatch(p)]
            names[folder] = next((part for part in parts if part != label), "")
        groups |= {path: names[path.rpartition("/")[0]] for path in split.labels}
    return groups
