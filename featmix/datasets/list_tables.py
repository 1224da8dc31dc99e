"""Parses a list of images into cells, and finds its columns of file names, splits and labels."""

import csv
import json
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import permutations
from pathlib import Path
from typing import Any

from featmix.data.listing import IMAGE_SUFFIXES, spread
from featmix.data.locate import plain
from featmix.datasets.class_folders import split_of
from featmix.datasets.list_files import ImagePaths, image_suffix
from featmix.errors import FeatmixError

# These match headers without their case and punctuation. An earlier pattern wins.
FILE_HEADERS = (
    r"(image|img)?(file|path|filename|filepath)s?|image|img|fname",
    r"(image|img)?(id|name)|idcode",
)
LABEL_HEADERS = (
    r"(label|class|classlabel|category|target)(s|es|id|name|idx|index)?",
    r"breed|species|diagnosis|dx|choice|y",
)
SPLIT_HEADERS = ("split", "partition")
# A column with one of these headers gives the split only if its cells name splits.
LOOSE_SPLIT_HEADERS = ("set", "subset", "dataset", "phase", "usage", "mode", "stage")
# These words name something of which there are usually several images.
GROUP_WORDS = re.compile(
    r"(patient|subject|participant|person|identity|individual|lesion|case|study|series|exam|visit"
    r"|specimen|slide|video|clip|sequence|session)s?(u?id|name|number|no|nr|code|instanceuid)?"
)
# pandas and spreadsheets write these into an empty cell.
BLANKS = (
    *("nan", "NaN", "NA", "N/A", "n/a", "<NA>", "null", "NULL", "?"),
    *("#N/A", "#DIV/0!", "#VALUE!", "#REF!", "#NAME?"),
)
FLAGS = {"1": True, "true": True, "0": False, "false": False, "": False}
NUMBER = re.compile(r"-?\d+([.,]\d+)?([eE][+-]\d\d)?")
ONE_LABEL = "featmix trains on one label an image"

# This separator splits at white space, but not within a file name at the start of the line.
AFTER_NAME = "name"
SEPARATORS = (",", ";", "\t", "|", " ", AFTER_NAME)
LEADING_NAME = re.compile(rf"\"?(.+?\.(?:{'|'.join(IMAGE_SUFFIXES)}))\"?(\s.*)?", re.IGNORECASE)
TOP_ROWS, SAMPLED_ROWS = 30, 300

# This is a line's number, and its cells.
Line = tuple[int, list[str]]


@dataclass
class ListTable:
    path: Path
    header: list[str]  # 1, 2, ... where the list has none
    has_header: bool
    rows: list[Line]

    def column(self, index: int) -> list[str]:
        return [cells[index] for _, cells in self.rows]

    def place(self, row: int) -> str:
        return f"{self.path}, line {self.rows[row][0]}"


def parse_table(path: Path, lines: list[str], images: ImagePaths) -> ListTable | None:
    """Parse a list, whatever its separator and its title. Return None if it names no image."""
    if path.suffix.lower() == ".jsonl":
        table = _json_lines(path, lines)
        return table if any(count_images(table.rows, images).values()) else None
    # The right separator is the one that leaves the most names of images.
    sample = lines[:TOP_ROWS] + [lines[at] for at in spread(len(lines), SAMPLED_ROWS)]
    counts = {
        separator: count_images(
            [r for line in sample for r in _rows(path, [line], separator)], images
        )
        for separator in SEPARATORS
    }
    separator = max(SEPARATORS, key=lambda candidate: max(counts[candidate].values(), default=0))
    if not counts[separator]:
        return None
    ((names_at, _),) = counts[separator].most_common(1)
    rows = list(_rows(path, lines, separator, strict=True))
    header, rows = _without_top(rows, names_at, images)
    widths = Counter(len(cells) for _, cells in rows)
    if separator in (" ", AFTER_NAME) and names_at == 0 and (len(widths) > 1 or len(header) == 2):
        rows = [(number, [cells[0], " ".join(cells[1:])]) for number, cells in rows]
        widths = Counter({2: len(rows)})  # The labels contain spaces.
    width = len(header) or max(widths, key=widths.__getitem__, default=1)
    for number, cells in rows:
        if len(cells) > width:
            raise FeatmixError(
                f"{path}, line {number}: {len(cells)} cells where the list has {width} columns. "
                "An image takes one label, and a cell that holds the separator needs quotes."
            )
        cells += [""] * (width - len(cells))
    return ListTable(path, header or [str(n + 1) for n in range(width)], bool(header), rows)


def count_images(rows: list[Line], images: ImagePaths) -> Counter[int]:
    """Count, by column, the different images that a sample of the rows names."""
    cells = {cell for at in spread(len(rows), 2 * SAMPLED_ROWS) for cell in enumerate(rows[at][1])}
    return Counter(column for column, cell in sorted(cells) if images.matches(cell))


def _rows(path: Path, lines: list[str], separator: str, strict: bool = False) -> Iterator[Line]:
    if separator in (" ", AFTER_NAME):
        for number, line in enumerate(lines, start=1):
            name = separator == AFTER_NAME and LEADING_NAME.fullmatch(line.strip())
            if cells := [name[1], *(name[2] or "").split()] if name else line.split():
                yield number, cells
        return
    ended = (f"{line}\n" for line in lines)
    reader, last = csv.reader(ended, delimiter=separator, skipinitialspace=True), 0
    try:
        for row in reader:
            # An open quote would silently swallow the rows below it.
            if strict and reader.line_num == len(lines) > last + 1 and row[-1].endswith("\n"):
                raise csv.Error("a quote is never closed")
            cells = [cell.strip() for cell in row]
            while cells and not cells[-1]:
                cells.pop()
            if cells:
                yield last + 1, cells
            last = reader.line_num
    except csv.Error as error:
        if strict:
            raise FeatmixError(f"{path}, line {last + 1}: {error}. Check its quotes.") from None


def _without_top(
    rows: list[Line], names_at: int, images: ImagePaths
) -> tuple[list[str], list[Line]]:
    """Return the header, if any, and the rows of data, without titles and comments."""

    def name(cells: list[str]) -> str:
        return cells[names_at] if names_at < len(cells) else ""

    def is_data(cells: list[str]) -> bool:
        return bool(image_suffix(name(cells)) or images.matches(name(cells)))

    # CelebA's first line is the number of images, which may happen to be the name of one.
    if rows[0][1] == [str(len(rows) - 2)] and len(rows[-1][1]) > 1:
        rows = rows[1:]
    first = next((at for at, (_, cells) in enumerate(rows) if is_data(cells)), 0)
    width = sum(map(bool, rows[first][1]))
    # A title has fewer cells than the rows below it.
    top = [at for at in range(min(first, TOP_ROWS)) if sum(map(bool, rows[at][1])) >= min(width, 2)]
    # CelebA and R write no header for the first column, which holds the names.
    above = rows[first - 1][1] if first else []
    if names_at == 0 and 2 < len(above) == len(rows[first][1]) - 1 and above[0][:1] != "#":
        above.insert(0, "file")
    known = re.compile("|".join((*FILE_HEADERS, *LABEL_HEADERS)))
    wide = [at for at in top if len(rows[at][1]) >= len(rows[first][1])]
    headers = [at for at in wide if known.fullmatch(plain(name(rows[at][1])))]
    # Unlike the row of a missing image, an unknown header has no cell that comes again.
    below = {cell for _, cells in rows[first:] for cell in cells}
    headers = headers or [
        at
        for at in wide
        if any(known.fullmatch(plain(cell)) for cell in rows[at][1])
        or not (below & set(rows[at][1]) - {""} or re.search(r"[\d/]", name(rows[at][1])))
    ]
    header = rows[headers[-1]][1] if headers else []
    start = headers[-1] + 1 if headers else min(wide, default=first)
    data = [
        (number, cells)
        for number, cells in rows[start:]
        if cells != header and (not cells[0].startswith("#") or is_data(cells))
    ]
    return header, data


def _json_lines(path: Path, lines: list[str]) -> ListTable:
    records: dict[int, dict[str, Any]] = {}
    for number, line in enumerate(lines, start=1):
        if line.strip():
            try:
                records[number] = {**json.loads(line)}
            except (ValueError, TypeError, RecursionError):
                raise FeatmixError(
                    f"{path}, line {number}: expected a JSON object, found {line[:80]!r}."
                ) from None
    header = list(dict.fromkeys(key for record in records.values() for key in record))
    rows = [(n, [_text(record.get(key)) for key in header]) for n, record in records.items()]
    return ListTable(path, header, True, rows)


def _text(value: Any) -> str:
    if isinstance(value, list):
        return "|".join(map(str, value))
    return "" if value is None else str(value).strip()


def file_column(table: ListTable, images: ImagePaths, asked: str | None) -> int:
    if asked is not None:
        return _require(table, asked, "file_column")
    counts = count_images(table.rows, images)
    # Labels and row numbers may happen to be the names of some images.
    found = [at for at in counts if 2 * counts[at] > max(counts.values())]
    found = _named(table, found, FILE_HEADERS) or [at for at in found if table.header[at]] or found
    if not table.has_header:
        found = [at for at in found if counts[at] == max(counts.values())]
    if not found or len({tuple(images.matches(table.rows[0][1][at])) for at in found}) > 1:
        raise _ambiguous(table, found, "file names", "file_column")
    # Of a path and a bare name, the path says more.
    return max(found, key=lambda at: len(table.rows[0][1][at]))


def split_column(table: ListTable, others: Iterable[int]) -> tuple[int, list[str]] | None:
    """Return the column of splits and each row's split, or None if there is no such column."""
    found = {}
    for at in others:
        if plain(table.header[at]) not in SPLIT_HEADERS and len(set(table.column(at))) > 100:
            continue
        header, cells = table.header[at], [cell_value(cell) for cell in table.column(at)]
        values, flagged = set(cells), split_of(header)
        splits = {v: "val" if v.lower() == "dev" else split_of(v) for v in values}
        is_flag = {value.lower() for value in values} <= FLAGS.keys()
        if flagged and is_flag and plain(header).startswith("is"):
            rest = "test" if flagged == "train" else "train"
            found[at] = [flagged if FLAGS[cell.lower()] else rest for cell in cells]
        elif (
            plain(header) in SPLIT_HEADERS
            or (plain(header) in LOOSE_SPLIT_HEADERS and any(splits.values()))
            or (all(splits.values()) and len(values) <= 4 and not is_label_header(header))
        ):
            for row, cell in enumerate(cells):
                if not splits[cell]:
                    raise FeatmixError(
                        f"{table.place(row)}: the column {header} has {cell!r}. Write train, val "
                        "or test, or rename the column if it is not the split."
                    )
            found[at] = [str(splits[cell]) for cell in cells]
    best = [at for at in found if plain(table.header[at]) == "split"] or list(found)
    if any(found[at] != found[best[0]] for at in best):
        headers = " and ".join(table.header[at] for at in best)
        raise FeatmixError(f"{table.path} has splits in {headers}. Name the one to use `split`.")
    return (best[0], found[best[0]]) if best else None


def labels_of(
    table: ListTable, others: list[int], asked: str | None, is_optional: bool
) -> tuple[str, list[str]] | None:
    """Return the label column's name and each row's label, or None for a list without labels.

    `others` are the columns to choose from. A test list may lack labels, and its further columns
    may then be anything; `is_optional` says so.
    """
    others = [at for at in others if table.header[at] and not _is_bookkeeping(table, at)]
    if asked is not None and (not is_optional or index_of(table, asked) is not None):
        found = [_require(table, asked, "label_column")]
    elif not others:
        return None
    elif found := _named(table, others, LABEL_HEADERS):
        # A class's number and its name are one choice.
        if not all(determines(*pair) for pair in permutations(map(table.column, found), 2)):
            raise _ambiguous(table, found, "labels", "label_column")
        found.sort(key=lambda at: plain(table.header[at]))
    elif one_hot := _one_hot(table, others):
        return "one-hot", one_hot
    elif table.has_header and is_optional:
        return None
    elif len(others) == 1 or (not table.has_header and _first_is_label(table, others)):
        found = others
    else:
        raise _ambiguous(table, others, "labels", "label_column")
    return table.header[found[0]], [cell_value(cell) for cell in table.column(found[0])]


def names_labels(table: ListTable, others: list[int], asked: str | None) -> bool:
    """Return True if the table itself says which columns hold labels, so that none is a guess."""
    if asked is not None:
        return index_of(table, asked) is not None
    # Beside a column x, a column y is a coordinate.
    named = [at for at in others if table.header[at] != "y" or "x" not in table.header]
    return bool(_named(table, named, LABEL_HEADERS) or _one_hot(table, others, strict=False))


def class_names(labels: set[str]) -> dict[str, str]:
    """Map labels to classes. 1.000 means 1000 beside plain whole numbers, and otherwise 1."""
    grouped = {label for label in labels if re.fullmatch(r"[1-9]\d{0,2}([.,]\d{3})+", label)}
    rest = labels - grouped - {""}
    if rest and all(label.isdecimal() for label in rest):
        return {label: re.sub("[.,]", "", label) for label in labels}
    return {label: re.sub(r"^(-?\d+)[.,]000$", r"\1", label) for label in labels}


def is_label_header(header: str) -> bool:
    return any(re.fullmatch(pattern, plain(header)) for pattern in LABEL_HEADERS)


def cell_value(cell: str) -> str:
    """Normalise a cell. pandas writes 3 as 3.0 in a column with a gap, and NumPy as 3.0e+00."""
    if cell in BLANKS:
        return ""
    if cell.isascii() and cell.isalnum():  # Most cells take this fast path.
        return cell
    if re.fullmatch(r"-?\d(\.\d+)?[eE][+-]\d\d", cell):
        cell = str(float(cell))
    whole = re.fullmatch(r"(-?\d+)[.,]0+", cell)
    if whole and not cell.endswith((".000", ",000")):  # `class_names` reads those.
        return whole[1]
    return unicodedata.normalize("NFC", " ".join(cell.split()))


def _one_hot(table: ListTable, others: list[int], strict: bool = True) -> list[str] | None:
    """Return the labels that one-hot columns give, if there are such columns.

    With `strict`, a table that has only flags is refused if a row has several marks.
    """
    flags = {}
    for at in others:
        values = {
            cell: FLAGS.get(cell_value(cell).lower().removesuffix(".000"))
            for cell in set(table.column(at))
        }
        if None not in values.values():
            flags[at] = [values[cell] for cell in table.column(at)]
    if len(flags) < 2:
        return None
    # Where the whole header is in capitals, the capitals are not part of the class names.
    header = (
        [name.lower() for name in table.header] if "".join(table.header).isupper() else table.header
    )
    marked = [[header[at] for at in flags if flags[at][row]] for row in range(len(table.rows))]
    if (len(flags) < len(others) or not strict) and any(len(names) != 1 for names in marked):
        return None
    for row, names in enumerate(marked):
        if len(names) > 1:
            raise FeatmixError(
                f"{table.place(row)} marks {' and '.join(names)}, and {ONE_LABEL}. Keep one, or "
                "set dataset.label_column to the one column to learn."
            )
    return [cell_value("".join(names)) for names in marked]


def _first_is_label(table: ListTable, others: list[int]) -> bool:
    """Without a header, a label may be followed by a box, or by coarser labels."""
    first, *rest = others
    is_number = [bool(NUMBER.fullmatch(table.rows[0][1][at])) for at in others]
    is_boxed = is_number == [False, *[True] * 4]
    return is_boxed or all(determines(table.column(first), table.column(at)) for at in rest)


def determines(one: Sequence[str], other: Sequence[str]) -> bool:
    """Return True if rows that agree in `one` also agree in `other`."""
    return len(set(zip(one, other, strict=True))) == len(set(one))


def _is_bookkeeping(table: ListTable, at: int) -> bool:
    """Return True for row numbers, and for the folds of a cross-validation."""
    header = plain(table.header[at])
    if re.fullmatch(r"id|index|unnamed\d+", header):
        return len(set(table.column(at))) == len(table.rows)
    return header in ("fold", "kfold")


def _named(table: ListTable, columns: Sequence[int], patterns: Sequence[str]) -> list[int]:
    for pattern in patterns:
        if found := [at for at in columns if re.fullmatch(pattern, plain(table.header[at]))]:
            return found
    return []


def index_of(table: ListTable, asked: str) -> int | None:
    found = [at for at, header in enumerate(table.header) if header == asked]
    found = found or [at for at, header in enumerate(table.header) if plain(header) == plain(asked)]
    if not found and asked.isdecimal() and 1 <= int(asked) <= len(table.header):
        return int(asked) - 1
    return found[0] if len(found) == 1 else None


def _require(table: ListTable, asked: str, key: str) -> int:
    if (index := index_of(table, asked)) is None:
        raise FeatmixError(
            f"dataset.{key}={asked} is not one column of {table.path}, which has "
            f"{', '.join(table.header[:20])}."
        )
    return index


def _ambiguous(table: ListTable, columns: list[int], what: str, key: str) -> FeatmixError:
    headers = ", ".join(table.header[at] for at in columns[:20] or range(len(table.header)))
    return FeatmixError(
        f"Cannot tell which column of {table.path} has the {what}: {headers}. "
        f"Set dataset.{key} to its header or number."
    )
