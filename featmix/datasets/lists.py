"""Reads the lists in a user's folder, and joins them into each split's images and labels."""

import os
import re
from collections import Counter
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from featmix.data.lists import read_lines
from featmix.data.locate import choose, plain
from featmix.data.samples import Unreadable
from featmix.data.settings import DatasetSettings
from featmix.datasets.class_folders import (
    IMAGE_FOLDERS,
    NAMES,
    spelling,
    split_of,
)
from featmix.datasets.list_files import (
    ImagePaths,
    asked_lists,
    base_of,
    find_lists,
    first_partition,
    has_usual_name,
    holds_predictions,
    single_match,
    split_of_list,
    split_of_path,
    text_files,
)
from featmix.datasets.list_tables import (
    GROUP_WORDS,
    NUMBER,
    ONE_LABEL,
    ListTable,
    cell_value,
    class_names,
    file_column,
    is_label_header,
    labels_of,
    names_labels,
    parse_table,
    split_column,
)
from featmix.errors import FeatmixError

CHOOSE = "Name the lists to read, as in dataset.lists=[train.csv,test.csv]."
NO_LIST = "If it is no list of images, name those that are in dataset.lists, or [] for none."
# More decimal labels than this are measurements, not grades.
MAX_GRADES = 20


class ImageList(NamedTuple):
    """A table whose rows have been matched with images."""

    table: ListTable
    names: list[str]
    matches: list[list[str]]  # the paths that each name may stand for
    splits: list[str | None]
    others: list[int]  # the columns that hold neither the names nor the splits

    @property
    def path(self) -> Path:
        return self.table.path

    def images(self) -> set[str]:
        return {path for paths in self.matches for path in paths}

    def by_image(self, cells: list[str]) -> dict[str, str]:
        rows = zip(self.matches, cells, strict=True)
        return {paths[0]: cell for paths, cell in rows if len(paths) == 1}

    def cells(self, column: int) -> dict[str, str]:
        cells = self.table.column(column)
        values = {cell: cell_value(cell) for cell in set(cells)}
        return self.by_image([values[cell] for cell in cells])


class ListEntry(NamedTuple):
    """One row of a list."""

    path: str  # below the dataset's folder; as listed if it is missing
    is_found: bool
    label: str
    split: str | None
    table: ListTable
    row: int

    @property
    def place(self) -> str:
        return self.table.place(self.row)


class LabelList(NamedTuple):
    """A list that gives labels or splits."""

    path: Path
    column: str | None  # the column of labels
    entries: list[ListEntry]


class ListReader:
    """`read` fills `labels`. The splits in `in_folders` have class folders, and need no list."""

    def __init__(self, root: Path, settings: DatasetSettings, in_folders: set[str]) -> None:
        self.root, self.settings, self.in_folders = root, settings, in_folders
        self.labels: dict[str, dict[str, str]] = {}  # by split, then by path
        self.sources: dict[str, str] = {}  # by split
        self.notes: list[str] = []
        self.faults: list[Unreadable] = []
        self.used: list[LabelList] = []
        # Whether the user, or a benchmark's numbered partitions, say which lists count.
        self.is_chosen = settings.lists is not None
        self._opened: dict[Path, ImageList | None] = {}

    @cached_property
    def images(self) -> ImagePaths:
        return ImagePaths(self.root)

    @property
    def label_header(self) -> str | None:
        """Further lists must take their labels from the same column as the first."""
        named = (used.column for used in self.used if used.entries[0].table.has_header)
        return self.settings.label_column or next(filter(None, named), None)

    def read(self) -> None:
        asked = self.settings.lists
        groups = find_lists(self.root) if asked is None else {}
        if not (asked or groups) or not self.images.sizes:
            return
        if first := first_partition(groups):
            asked, self.is_chosen = [str(path) for path in first], True
        if asked:
            self._read_asked(asked_lists(self.root, asked))
        else:
            self._read_best(groups)
        entries = _joined(self.used, takes_folders="train" in self.in_folders)
        _require_classes(entries, self.label_header, bool(self.settings.label_column))
        for split in NAMES:
            self._add(split, [entry for entry in entries if entry.split == split])
        _require_one_spelling(entries)

    def all_lists(self, folders: Iterable[Path]) -> list[ImageList]:
        """Return every file in these folders that names images, and the lists that were read."""
        for folder in folders:
            for path in text_files(folder):
                try:
                    self._open(path, is_used=False)
                except FeatmixError:
                    # A note or a log need not be a table.
                    is_table = path.suffix.lower() in (".csv", ".tsv")
                    if is_table and not (self.is_chosen or holds_predictions(path)):
                        raise
        return [found for found in self._opened.values() if found]

    def _read_asked(self, paths: list[Path]) -> None:
        splits = {path: split_of_list(path, self.root) for path in paths}
        for path in sorted(paths, key=lambda path: splits[path] in ("val", "test")):
            if found := self._read(path, splits[path], rivals=paths):
                self.used.append(found)
            else:
                self._lacks_images(path, splits[path])

    def _read_best(self, groups: dict[str | None, list[list[Path]]]) -> None:
        for split in ("train", None, "val", "test"):
            if split is None and any(used.column for used in self.used):
                continue
            for group in groups.get(split, []):
                found = {path: read for path in group if (read := self._read(path, split, group))}
                labelled = [path for path in found if found[path].column]
                # A list of all images without labels says nothing, unless it has their splits.
                with_splits = [path for path in found if any(e.split for e in found[path].entries)]
                if path := choose(labelled or with_splits, (), CHOOSE):
                    self._refuse_predictions(found[path])
                    self.used.append(found[path])
                    break
                if split and split not in self.in_folders:
                    self._lacks_images(group[0], split)
                    break

    def _refuse_predictions(self, found: LabelList) -> None:
        """A list of test images under any other name may be a model's output."""
        splits = {entry.split or split_of_path(entry.path) for entry in found.entries}
        is_usual = has_usual_name(found.path, self.root, [used.path for used in self.used])
        if found.column and splits <= {"val", "test"} and not is_usual:
            raise FeatmixError(
                f"{found.path} labels test images, but its name does not say that the labels are "
                "true. Name the lists to read in dataset.lists, or set dataset.lists=[] for none."
            )

    def _lacks_images(self, path: Path, split: str | None) -> None:
        message = (
            f"{path} names no image below {self.root}, where {next(iter(self.images.sizes))} is "
            "one. Unpack its images there, or choose other lists with dataset.lists."
        )
        if split != "train":
            raise FeatmixError(message)
        self.notes.append(message)  # Scoring needs no training images.
        self.labels["train"] = {}

    def _open(self, path: Path, is_used: bool = True) -> ImageList | None:
        """Return None if the file names no image. A list that is not used may have any encoding."""
        if path in self._opened:
            return self._opened[path]
        try:
            lines = (
                read_lines(path) if is_used else path.read_text("utf-8-sig", "replace").split("\n")
            )
            table = parse_table(path, lines, self.images)
        except FeatmixError as error:
            raise FeatmixError(f"{error} {NO_LIST}") from None
        if table is None:
            self._opened[path] = None
            return None
        asked = self.settings.file_column
        if asked and not is_used and asked not in table.header:
            asked = None
        names_at = file_column(table, self.images, asked)
        names = table.column(names_at)
        others = [at for at in range(len(table.header)) if at != names_at]
        split = split_of_list(path, self.root)
        splits: list[str | None] = [split] * len(names)
        if in_column := split_column(table, others):
            others.remove(in_column[0])
            splits = [*in_column[1]]
        matches: dict[int, list[str]] = {}
        for part in set(splits):
            rows = [row for row in range(len(names)) if splits[row] == part]
            found = self.images.find([names[row] for row in rows], split or part, path.parent)
            matches.update(zip(rows, found, strict=True))
        if not is_used:  # Such a list may give an image another split than its folder does.
            matches = {row: matches[row] or self.images.matches(names[row]) for row in matches}
        in_order = [matches[row] for row in range(len(names))]
        self._opened[path] = ImageList(table, names, in_order, splits, others)
        return self._opened[path]

    def _label_score(self, found: ImageList) -> int:
        """Return 2 for a list with a column of labels, 0 for one with only groups, or else 1."""
        table, asked = found.table, self.settings.group_column
        if names_labels(table, found.others, self.settings.label_column):
            return 2
        headers = [plain(table.header[at]) for at in found.others]
        return int(not any(GROUP_WORDS.fullmatch(h) or h == plain(asked or "-") for h in headers))

    def _is_metadata(self, found: ImageList, rivals: list[Path]) -> bool:
        """Return True if the list's images have their labels elsewhere, as ISIC's metadata do."""
        score, images = self._label_score(found), found.images()
        if score == 0 and not self.settings.label_column and _folder_labels(images):
            return True
        return any(
            self._label_score(rival) > score and not images.isdisjoint(rival.images())
            for rival in map(self._open, rivals)
            if rival and rival is not found
        )

    def _read(self, path: Path, split: str | None, rivals: list[Path]) -> LabelList | None:
        if (found := self._open(path)) is None:
            return None
        table, names, matches, splits, others = found
        is_optional = split in ("val", "test") and (
            self.label_header is not None or "train" not in self.in_folders or len(others) != 1
        )
        asked = (
            self.label_header if table.has_header and is_optional else self.settings.label_column
        )
        has_labels = not self._is_metadata(found, rivals)
        read = has_labels and labels_of(table, others, asked, is_optional)
        column, labels = read or (None, [""] * len(names))
        # In a list of classes, such as `0,cat`, the numbers may happen to be the names of images.
        names_classes = len(set(labels)) == len(labels) > 1 or not (column or any(splits))
        is_asked = self.settings.lists or (asked and not names[0].isdecimal())
        if names_classes and split is None and not is_asked:
            return None
        entries = []
        for row, paths in enumerate(matches):
            image = single_match(paths, names[row], table.place(row)) if paths else names[row]
            entries.append(ListEntry(image, bool(paths), labels[row], splits[row], table, row))
        is_guessed = asked is None and not (self.settings.lists and len(table.header) == 2)
        if column in table.header and table.has_header and is_guessed:
            _require_folders_agree(entries, str(column))
        return LabelList(path, column, entries)

    def _add(self, split: str, entries: list[ListEntry]) -> None:
        if not entries:
            return
        path = entries[0].table.path
        distinct = {entry.label for entry in entries}
        # Competitions leave the test labels empty, or fill in one value.
        if split == "test" and (distinct == {""} or len(distinct) == 1 < len(entries)):
            where = f" (column {self.label_header})" if self.label_header else ""
            filler = f"the one label {min(distinct)}" if min(distinct) else f"no labels{where}"
            self.notes.append(f"The test images of {path} have {filler}, and are not scored.")
            return
        if not any(entry.is_found for entry in entries):
            self._lacks_images(path, split)
            return
        column = next(used.column for used in self.used if used.path == path)
        if distinct == {""}:
            raise FeatmixError(
                f"{path} has no labels for its {split} images. Set dataset.label_column, or add "
                "a list with their labels to dataset.lists."
            )
        if split == "train" and len(distinct) == len(entries) > 20:
            raise FeatmixError(
                f"In {path}, no two images share a label, so the column {column} holds no "
                "classes. Set dataset.label_column."
            )
        # Hugging Face marks a hidden label with -1.
        trained = set(self.labels.get("train", {}).values())
        blanks = {"", "-1"} - trained if trained else {""}
        for entry in entries:
            if entry.label in blanks:
                raise FeatmixError(
                    f"{entry.place}: {entry.path} has no label. Add one, or remove the row."
                )
            if not entry.is_found:
                self.faults.append(_missing(entry, self.root))
        self.labels[split] = {entry.path: entry.label for entry in entries if entry.is_found}
        source = os.path.relpath(path, self.root)
        self.sources[split] = source + (f" (labels: column {column})" if column else "")


def _joined(lists: list[LabelList], takes_folders: bool) -> list[ListEntry]:
    """Return one entry for each image. Its label and its split may come from different lists."""
    entries: dict[object, ListEntry] = {}
    takes_folders = takes_folders or not any(found.column for found in lists)
    names = class_names({entry.label for found in lists for entry in found.entries})
    labelled = {entry.path for found in lists if found.column for entry in found.entries}
    is_renamed = any(label != name for label, name in names.items())
    for found in lists:
        rows = found.entries
        if is_renamed:
            rows = [entry._replace(label=names[entry.label]) for entry in rows]
        is_bare = not found.column and not labelled.issuperset(entry.path for entry in rows)
        for entry in _by_folder(rows) if takes_folders and is_bare else rows:
            key = entry.path if entry.is_found else (entry.path, entry.split)
            if (first := entries.setdefault(key, entry)) is entry:
                continue
            for what in ("label", "split"):
                one, other = getattr(first, what), getattr(entry, what)
                if one and other and one != other:
                    raise FeatmixError(
                        f"{entry.place}: {entry.path} has the {what} {other}, but {one} in "
                        f"{first.place}. An image takes one {what}: remove one of the rows."
                    )
            newest = entry if entry.split and not first.split else first
            entries[key] = newest._replace(label=first.label or entry.label)
    # Where no list gives a split, an image's folder may.
    bases = {base_of(entry.path) for entry in entries.values() if entry.is_found}
    in_folders = {split_of_path(f"{base}/") for base in bases}
    return [
        entry._replace(split=(None not in in_folders and split_of_path(entry.path)) or "train")
        if entry.split is None
        else entry
        for entry in entries.values()
    ]


def _folder_labels(paths: Iterable[str]) -> dict[str, str]:
    """Return each folder's label: its path without the part that all share, such as images/.

    The result is empty if the folders tell no more than the split.
    """
    folders = {path.rpartition("/")[0] for path in paths}
    shared = len(os.path.commonprefix([folder.split("/") for folder in folders]))  # noqa: RUF071
    labels = {}
    for folder in folders:
        parts = folder.split("/")[shared:]
        if len(parts) > 1 and split_of(parts[0]):
            parts.pop(0)
        labels[folder] = "/".join(part for part in parts if part.lower() not in IMAGE_FOLDERS)
    return labels if any(label and not split_of(label) for label in labels.values()) else {}


def _by_folder(entries: list[ListEntry]) -> list[ListEntry]:
    if not (labels := _folder_labels(entry.path for entry in entries if entry.is_found)):
        return entries
    # A missing image is reported as missing, whatever its class.
    return [
        entry._replace(label=labels[entry.path.rpartition("/")[0]] if entry.is_found else "?")
        for entry in entries
    ]


def _require_folders_agree(entries: list[ListEntry], column: str) -> None:
    """A column that is taken only because there is no other must not overrule class folders."""
    if is_label_header(column):
        return
    found = [entry for entry in entries if entry.is_found]
    firsts: dict[str, ListEntry] = {}
    by_folder = _by_folder([entry._replace(label="") for entry in found])
    for entry, foldered in zip(found, by_folder, strict=True):
        first = firsts.setdefault(foldered.label, entry)
        if foldered.label and first.label != entry.label:
            raise FeatmixError(
                f"{entry.place}: {entry.path} and {first.path} share a folder, but differ in the "
                f"column {column}. Set dataset.label_column={column} if it holds the labels, or "
                "dataset.lists=[] if the folders are the classes."
            )


def _require_classes(entries: list[ListEntry], column: str | None, is_asked: bool) -> None:
    """Refuse several labels in a cell, measurements, and a stray word among numbers."""
    distinct = Counter(entry.label for entry in entries if entry.label)
    words = [label for label in distinct if not NUMBER.fullmatch(label)]
    has_tags = plain(column or "") == "tags"
    for label, count in distinct.items():
        parts = re.findall(r"[^\s,]+", label)
        are_labels = has_tags or all(part in distinct or part.isdecimal() for part in parts)
        is_grade = len(distinct) <= MAX_GRADES and (is_asked or count > 1)
        if re.fullmatch(r"-?\d+\.\d+", label) and not is_grade:
            problem = "is a measurement, not a class. Round it, or set dataset.label_column"
        elif re.search(r"[|;]|^\[.*,", label) or (len(parts) > 1 and are_labels):
            problem = f"is several labels, and {ONE_LABEL}. Keep one, or join the words with _"
        elif words == [label] and count == 1 < len(label) and len(distinct) > 2:
            problem = "is the only label that is no number. Correct it, or remove the row"
        else:
            continue
        place = next(entry.place for entry in entries if entry.label == label)
        raise FeatmixError(f"{place}: {label[:80]!r} {problem}.")


def _missing(entry: ListEntry, root: Path) -> Unreadable:
    reason = f"{entry.place} lists it, but it is missing from {root}"
    if re.fullmatch(r"\d[.,]?\d*E\+\d+", entry.path):
        reason += " (a spreadsheet has rounded the name; format its column as text)"
    return Unreadable.at(entry.path or "without a name", reason)


def _require_one_spelling(entries: list[ListEntry]) -> None:
    """One class under two spellings would be learnt as two. Single letters may differ by case."""
    firsts = {e.label: e for e in reversed(entries) if len(e.label) > 1 or e.label.isdecimal()}
    seen: dict[str, ListEntry] = {}
    for label, entry in reversed(firsts.items()):
        if (twin := seen.setdefault(spelling(label), entry)) is not entry:
            raise FeatmixError(
                f"{entry.place}: {label!r} and {twin.label!r} in {twin.place} seem to be one "
                "class. Spell them alike."
            )
