"""A list of images as rows of cells, whatever its separator and whatever stands above it."""

import csv
import json
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from featmix.data.listing import IMAGE_SUFFIXES, spread
from featmix.data.locate import plain
from featmix.datasets.listed.paths import ImagePaths, image_suffix
from featmix.errors import FeatmixError

# Headers, without case and punctuation. An earlier pattern beats a later one.
FILE_HEADERS = (
    r"(image|img)?(file|path|filename|filepath)s?|image|img|fname",
    r"(image|img)?(id|name)|idcode",
)
LABEL_HEADERS = (
    r"(label|class|classlabel|category|target)(s|es|id|name|idx|index)?",
    r"breed|species|diagnosis|dx|choice|y",
)
# At white space, but not within a file name at the line's start.
AFTER_NAME = "name"
SEPARATORS = (",", ";", "\t", "|", " ", AFTER_NAME)
LEADING_NAME = re.compile(rf"\"?(.+?\.(?:{'|'.join(IMAGE_SUFFIXES)}))\"?(\s.*)?", re.IGNORECASE)
TOP_ROWS, SAMPLED_ROWS = 30, 300

Row = tuple[int, list[str]]  # the line's number, and its cells


@dataclass
class Table:
    path: Path
    header: list[str]  # 1, 2, ... where the list has none
    has_header: bool
    rows: list[Row]

    def column(self, index: int) -> list[str]:
        return [cells[index] for _, cells in self.rows]

    def place(self, row: int) -> str:
        return f"{self.path}, line {self.rows[row][0]}"


def read_table(path: Path, lines: list[str], images: ImagePaths) -> Table | None:
    """None if it names none of the images."""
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
    separator = max(SEPARATORS, key=lambda each: max(counts[each].values(), default=0))
    if not counts[separator]:
        return None
    ((names_at, _),) = counts[separator].most_common(1)
    rows = list(_rows(path, lines, separator, strict=True))
    header, rows = _without_top(rows, names_at, images)
    widths = Counter(len(cells) for _, cells in rows)
    if separator in (" ", AFTER_NAME) and names_at == 0 and (len(widths) > 1 or len(header) == 2):
        rows = [(number, [cells[0], " ".join(cells[1:])]) for number, cells in rows]
        widths = Counter({2: len(rows)})  # labels with spaces
    width = len(header) or max(widths, key=widths.__getitem__, default=1)
    for number, cells in rows:
        if len(cells) > width:
            raise FeatmixError(
                f"{path}, line {number}: {len(cells)} cells where the list has {width} columns. "
                "An image takes one label, and a cell that holds the separator needs quotes."
            )
        cells += [""] * (width - len(cells))
    return Table(path, header or [str(n + 1) for n in range(width)], bool(header), rows)


def count_images(rows: list[Row], images: ImagePaths) -> Counter[int]:
    """By column, how many different images a sample of the rows names."""
    cells = {cell for at in spread(len(rows), 2 * SAMPLED_ROWS) for cell in enumerate(rows[at][1])}
    return Counter(column for column, cell in sorted(cells) if images.matches(cell))


def _rows(path: Path, lines: list[str], separator: str, strict: bool = False) -> Iterator[Row]:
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
            # An open quote would swallow the rows below it without a word.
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


def _without_top(rows: list[Row], names_at: int, images: ImagePaths) -> tuple[list[str], list[Row]]:
    """The header, if there is one, and the rows of data: no titles, comments or further headers."""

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
    # An unknown header differs from the row of a missing image: none of its cells comes again.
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


def _json_lines(path: Path, lines: list[str]) -> Table:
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
    return Table(path, header, True, rows)


def _text(value: Any) -> str:
    if isinstance(value, list):
        return "|".join(map(str, value))
    return "" if value is None else str(value).strip()
