"""A dataset's lists, joined into each split's images and labels."""

import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from featmix.data.decode import UnreadableImage
from featmix.data.locate import choose
from featmix.data.samples import Unreadable
from featmix.data.settings import DatasetSettings
from featmix.errors import FeatmixError
from featmix.tasks.classification.readers.class_folders import spelling
from featmix.tasks.classification.readers.listed import columns, files
from featmix.tasks.classification.readers.listed.paths import ImagePaths, only, split_of_path
from featmix.tasks.classification.readers.listed.table import Table, read_table
from featmix.tasks.classification.readers.split_names import IMAGE_FOLDERS, NAMES, split_of

CHOOSE = "Name the lists to read, as in dataset.lists=[train.csv,test.csv]."
NO_LIST = "If it is no list of images, name those that are in dataset.lists, or [] for none."


class Entry(NamedTuple):
    path: str  # below the dataset's folder; as listed if it is missing
    is_found: bool
    label: str
    split: str | None
    table: Table
    row: int

    @property
    def place(self) -> str:
        return self.table.place(self.row)


class ImageList(NamedTuple):
    path: Path
    column: str | None  # of the labels
    entries: list[Entry]


@dataclass
class Listed:
    labels: dict[str, dict[str, str]] = field(default_factory=dict)  # by split, then by path
    sources: dict[str, str] = field(default_factory=dict)  # by split
    sizes: dict[str, int] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    faults: list[Unreadable] = field(default_factory=list)


class ListReader:
    def __init__(self, root: Path, settings: DatasetSettings, in_folders: set[str]) -> None:
        """The splits `in_folders` have class folders, and need no list."""
        self.root, self.settings, self.in_folders = root, settings, in_folders
        self.listed = Listed()
        self.label_column = settings.label_column

    def read(self) -> Listed:
        asked = self.settings.lists
        groups = files.find_lists(self.root) if asked is None else {}
        if not (asked or groups):
            return self.listed
        if not asked and (first := files.first_partition(groups)):
            asked = [str(path) for path in first]
        self.images = ImagePaths(self.root)
        self.listed.sizes = self.images.sizes
        if not self.images.sizes:
            return self.listed
        lists = self._read_asked(asked) if asked else self._read_best(groups)
        entries = _joined(lists, takes_folders="train" in self.in_folders)
        for split in NAMES:
            self._add(split, [entry for entry in entries if entry.split == split], lists)
        _require_one_spelling(entries)
        self._note_unlisted(entries)
        return self.listed

    def _read_asked(self, names: list[str]) -> list[ImageList]:
        paths = files.asked_lists(self.root, names)
        splits = {path: files.split_of_list(path, self.root) for path in paths}
        lists = []
        for path in sorted(paths, key=lambda path: splits[path] in ("val", "test")):
            if found := self._read(path, splits[path]):
                lists.append(found)
                self.label_column = self.label_column or _header_of(found)
            else:
                self._lacks_images(path, splits[path])
        return lists

    def _read_best(self, groups: dict[str | None, list[list[Path]]]) -> list[ImageList]:
        lists: list[ImageList] = []
        for split in ("train", None, "val", "test"):
            has_labels = any(each.column for each in lists)
            for group in groups.get(split, []):
                if split is None and has_labels:
                    self._require_agreement(lists[0], [p for p in group if p.stem == "labels"])
                    continue
                found = {path: each for path in group if (each := self._read(path, split))}
                labelled = [path for path in found if found[path].column]
                # A list of all images without labels says nothing, unless it has their splits.
                telling = [path for path in found if any(e.split for e in found[path].entries)]
                if path := choose(labelled or telling, (), CHOOSE):
                    self._refuse_guesses(found[path], [each.path for each in lists])
                    lists.append(found[path])
                    self.label_column = self.label_column or _header_of(found[path])
                    break
                if split and split not in self.in_folders:
                    self._lacks_images(group[0], split)
                    break
        return lists

    def _refuse_guesses(self, found: ImageList, earlier: list[Path]) -> None:
        """A list of test images under any other name may be a model's output."""
        splits = {entry.split or split_of_path(entry.path) for entry in found.entries}
        is_usual = files.has_usual_name(found.path, self.root, earlier)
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
        self.listed.notes.append(message)  # scoring needs no training images
        self.listed.labels["train"] = {}

    def _require_agreement(self, train: ImageList, paths: list[Path]) -> None:
        labels = {entry.path: entry.label for entry in train.entries}
        for other in filter(None, (self._read(path, None) for path in paths)):
            for entry in other.entries if other.column else []:
                if labels.get(entry.path, entry.label) != entry.label:
                    raise FeatmixError(
                        f"{train.path} and {other.path} label {entry.path} differently. {CHOOSE}"
                    )

    def _read(self, path: Path, split: str | None) -> ImageList | None:
        try:
            table = read_table(path, self.images)
        except FeatmixError as error:
            raise FeatmixError(f"{error} {NO_LIST}") from None
        if table is None:
            return None
        names_at = columns.file_column(table, self.images, self.settings.file_column)
        names = table.column(names_at)
        others = [at for at in range(len(table.header)) if at != names_at]
        splits: list[str | None] = [split] * len(names)
        if in_column := columns.split_column(table, others):
            others.remove(in_column[0])
            splits = [*in_column[1]]
        is_optional = split in ("val", "test") and (
            self.label_column is not None or "train" not in self.in_folders or len(others) != 1
        )
        asked = (
            self.label_column if table.has_header and is_optional else self.settings.label_column
        )
        unlabelled = None, [""] * len(names)
        column, labels = columns.labels_of(table, others, asked, is_optional) or unlabelled
        # A list of classes, as `0` or `0,cat`, whose numbers may happen to be the names of images.
        names_classes = len(set(labels)) == len(labels) > 1 or not (column or in_column)
        if names_classes and split is None and not self.settings.lists:
            return None
        columns.require_classes(table, column or "", labels)

        entries = []
        for part in dict.fromkeys(splits):
            rows = [row for row in range(len(names)) if splits[row] == part]
            found = self.images.find([names[row] for row in rows], split or part, path.parent)
            for row, paths in zip(rows, found, strict=True):
                image = only(paths, names[row], table.place(row)) if paths else names[row]
                entries.append(Entry(image, bool(paths), labels[row], part, table, row))
        if column in table.header and table.has_header and asked is None:
            _require_folders_agree(entries, str(column))
        return ImageList(path, column, entries)

    def _add(self, split: str, entries: list[Entry], lists: list[ImageList]) -> None:
        if not entries:
            return
        listed, path = self.listed, entries[0].table.path
        distinct = {entry.label for entry in entries}
        # Competitions leave the test labels empty, or fill in one value.
        if split == "test" and (distinct == {""} or len(distinct) == 1 < len(entries)):
            where = f" (column {self.label_column})" if self.label_column else ""
            filler = f"the one label {min(distinct)}" if min(distinct) else f"no labels{where}"
            listed.notes.append(f"The test images of {path} have {filler}, and are not scored.")
            return
        if not any(entry.is_found for entry in entries):
            self._lacks_images(path, split)
            return
        column = next(each.column for each in lists if each.path == path)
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
        trained = set(listed.labels.get("train", {}).values())
        blanks = {"", "-1"} - trained if trained else {""}
        for entry in entries:
            if entry.label in blanks:
                raise FeatmixError(
                    f"{entry.place}: {entry.path} has no label. Add one, or remove the row."
                )
            if not entry.is_found:
                listed.faults.append(_missing(entry, self.root))
        listed.labels[split] = {entry.path: entry.label for entry in entries if entry.is_found}
        source = os.path.relpath(path, self.root)
        listed.sources[split] = source + (f" (labels: column {column})" if column else "")

    def _note_unlisted(self, entries: list[Entry]) -> None:
        """A list that was cut short would otherwise pass for a smaller set."""
        folders = {p.rpartition("/")[0] for labels in self.listed.labels.values() for p in labels}
        unlisted = self.images.sizes.keys() - {entry.path for entry in entries}
        if left := [path for path in unlisted if path.rpartition("/")[0] in folders]:
            self.listed.notes.append(
                f"Left out {len(left):,} images in no list, such as {self.root / min(left)}."
            )


def _header_of(found: ImageList) -> str | None:
    """The test list's labels must come from the same column as the training list's."""
    return found.column if found.entries and found.entries[0].table.has_header else None


def _joined(lists: list[ImageList], takes_folders: bool) -> list[Entry]:
    """One entry for each image: its label may come from one list, and its split from another."""
    entries: dict[object, Entry] = {}
    takes_folders = takes_folders or not any(each.column for each in lists)
    for each in lists:
        for entry in (
            _by_folder(each.entries) if takes_folders and not each.column else each.entries
        ):
            key = entry.path if entry.is_found else (entry.path, entry.split)
            first = entries.setdefault(key, entry)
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
    in_folders = {split_of_path(entry.path) for entry in entries.values() if entry.is_found}
    return [
        entry._replace(split=(None not in in_folders and split_of_path(entry.path)) or "train")
        if entry.split is None
        else entry
        for entry in entries.values()
    ]


def _by_folder(entries: list[Entry]) -> list[Entry]:
    """Labelled by their folders, without the part that all share, as in images/CLASS/."""
    folders = {entry.path.rpartition("/")[0] for entry in entries if entry.is_found}
    shared = len(os.path.commonprefix([folder.split("/") for folder in folders]))  # noqa: RUF071
    labels = {}
    for folder in folders:
        parts = folder.split("/")[shared:]
        if len(parts) > 1 and split_of(parts[0]):
            parts.pop(0)
        labels[folder] = "/".join(part for part in parts if part.lower() not in IMAGE_FOLDERS)
    if all(not label or split_of(label) for label in labels.values()):
        return entries
    # A missing image is reported as such, whatever its class.
    return [
        entry._replace(label=labels[entry.path.rpartition("/")[0]] if entry.is_found else "?")
        for entry in entries
    ]


def _require_folders_agree(entries: list[Entry], column: str) -> None:
    """A column that is taken only for want of another must not overrule class folders."""
    if columns.is_label_header(column):
        return
    found = [entry for entry in entries if entry.is_found]
    firsts: dict[str, Entry] = {}
    by_folder = _by_folder([entry._replace(label="") for entry in found])
    for entry, foldered in zip(found, by_folder, strict=True):
        first = firsts.setdefault(foldered.label, entry)
        if foldered.label and first.label != entry.label:
            raise FeatmixError(
                f"{entry.place}: {entry.path} and {first.path} share a folder, but differ in the "
                f"column {column}. Set dataset.label_column={column} if it holds the labels, or "
                "dataset.lists=[] if the folders are the classes."
            )


def _missing(entry: Entry, root: Path) -> Unreadable:
    reason = f"{entry.place} lists it, but it is missing from {root}"
    if re.fullmatch(r"\d[.,]?\d*E\+\d+", entry.path):
        reason += " (a spreadsheet has rounded the name; format its column as text)"
    return UnreadableImage.at(entry.path or "without a name", reason)


def _require_one_spelling(entries: list[Entry]) -> None:
    """One class under two spellings would be learnt as two. Letters may differ by case."""
    firsts = {e.label: e for e in reversed(entries) if len(e.label) > 1 or e.label.isdecimal()}
    seen: dict[str, Entry] = {}
    for label, entry in reversed(firsts.items()):
        if (twin := seen.setdefault(spelling(label), entry)) is not entry:
            raise FeatmixError(
                f"{entry.place}: {label!r} and {twin.label!r} in {twin.place} seem to be one "
                "class. Spell them alike."
            )
