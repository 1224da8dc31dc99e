"""Which columns of a list hold the file names, the splits and the labels."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence

from featmix.data.locate import plain
from featmix.errors import FeatmixError
from featmix.tasks.classification.readers.listed.paths import ImagePaths
from featmix.tasks.classification.readers.listed.table import (
    FILE_HEADERS,
    LABEL_HEADERS,
    Table,
    count_images,
)
from featmix.tasks.classification.readers.split_names import split_of

SPLIT_HEADERS = ("split", "partition")
# Headers that name the split only if their cells do.
LOOSE_SPLIT_HEADERS = ("set", "subset", "dataset", "phase", "usage", "mode", "stage")
# What pandas and spreadsheets write into an empty cell.
BLANKS = (
    *("nan", "NaN", "NA", "N/A", "n/a", "<NA>", "null", "NULL", "?"),
    *("#N/A", "#DIV/0!", "#VALUE!", "#REF!", "#NAME?"),
)
FLAGS = {"1": True, "true": True, "0": False, "false": False, "": False}
NUMBER = re.compile(r"-?\d+([.,]\d+)?([eE][+-]\d\d)?")
ONE_LABEL = "featmix trains on one label an image"


def file_column(table: Table, images: ImagePaths, asked: str | None) -> int:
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


def split_column(table: Table, others: Iterable[int]) -> tuple[int, list[str]] | None:
    """The column, and each row's split."""
    found = {}
    for at in others:
        header, cells = table.header[at], [_value(cell) for cell in table.column(at)]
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
    table: Table, others: list[int], asked: str | None, is_optional: bool
) -> tuple[str, list[str]] | None:
    """The column's name and each row's label, or None for a list without labels. An optional
    list is one for testing, whose further columns may be anything."""
    others = [at for at in others if table.header[at] and not _is_bookkeeping(table, at)]
    if asked is not None and (not is_optional or _index(table, asked) is not None):
        found = [_require(table, asked, "label_column")]
    elif not others:
        return None
    elif found := _named(table, others, LABEL_HEADERS):
        # A class's number and its name are one choice.
        if not all(_decides(table, a, b) for a in found for b in found if a != b):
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
    return table.header[found[0]], [_value(cell) for cell in table.column(found[0])]


def require_classes(table: Table, column: str, labels: list[str]) -> None:
    """Refuse several labels in a cell, measurements, and a stray word among numbers."""
    distinct = Counter(filter(None, labels))
    words = [label for label in distinct if not NUMBER.fullmatch(label)]
    for label in distinct:
        parts = re.findall(r"[^\s,]+", label)
        if re.fullmatch(r"-?\d+\.\d+", label):
            problem = "is a measurement, not a class. Set dataset.label_column to the classes"
        elif re.search(r"[|;]|^\[.*,", label) or (
            len(parts) > 1
            and (plain(column) == "tags" or all(p in distinct or p.isdecimal() for p in parts))
        ):
            problem = f"is several labels, and {ONE_LABEL}. Keep one, or join the words with _"
        elif words == [label] and distinct[label] == 1 < len(label) and len(distinct) > 2:
            problem = "is the only label that is no number. Correct it, or remove the row"
        else:
            continue
        raise FeatmixError(f"{table.place(labels.index(label))}: {label[:80]!r} {problem}.")


def is_label_header(header: str) -> bool:
    return any(re.fullmatch(pattern, plain(header)) for pattern in LABEL_HEADERS)


def _value(cell: str) -> str:
    """pandas writes 3 as 3.0 in a column with a gap, and NumPy as 3.0e+00."""
    if cell in BLANKS:
        return ""
    if re.fullmatch(r"-?\d(\.\d+)?[eE][+-]\d\d", cell):
        cell = str(float(cell))
    whole = re.fullmatch(r"(-?\d+)[.,]0+", cell)
    return whole[1] if whole else unicodedata.normalize("NFC", " ".join(cell.split()))


def _one_hot(table: Table, others: list[int]) -> list[str] | None:
    flags = {}
    for at in others:
        values = {cell: FLAGS.get(_value(cell).lower()) for cell in set(table.column(at))}
        if None not in values.values():
            flags[at] = [values[cell] for cell in table.column(at)]
    if len(flags) < 2:
        return None
    marked = [
        [table.header[at] for at in flags if flags[at][row]] for row in range(len(table.rows))
    ]
    if len(flags) < len(others) and any(len(names) != 1 for names in marked):
        return None
    for row, names in enumerate(marked):
        if len(names) > 1:
            raise FeatmixError(
                f"{table.place(row)} marks {' and '.join(names)}, and {ONE_LABEL}. Keep one, or "
                "set dataset.label_column to the one column to learn."
            )
    return [_value("".join(names)) for names in marked]


def _first_is_label(table: Table, others: list[int]) -> bool:
    """Without a header, a label may be followed by a box, or by coarser labels."""
    first, *rest = others
    is_number = [bool(NUMBER.fullmatch(table.rows[0][1][at])) for at in others]
    return is_number == [False, *[True] * 4] or all(_decides(table, first, at) for at in rest)


def _decides(table: Table, one: int, other: int) -> bool:
    pairs = {(cells[one], cells[other]) for _, cells in table.rows}
    return len(pairs) == len(set(table.column(one)))


def _is_bookkeeping(table: Table, at: int) -> bool:
    """Row numbers, or the folds of a cross-validation."""
    header = plain(table.header[at])
    if re.fullmatch(r"id|index|unnamed\d+", header):
        return len(set(table.column(at))) == len(table.rows)
    return header in ("fold", "kfold")


def _named(table: Table, columns: Sequence[int], patterns: Sequence[str]) -> list[int]:
    for pattern in patterns:
        if found := [at for at in columns if re.fullmatch(pattern, plain(table.header[at]))]:
            return found
    return []


def _index(table: Table, asked: str) -> int | None:
    found = [at for at, header in enumerate(table.header) if header == asked]
    found = found or [at for at, header in enumerate(table.header) if plain(header) == plain(asked)]
    if not found and asked.isdecimal() and 1 <= int(asked) <= len(table.header):
        return int(asked) - 1
    return found[0] if len(found) == 1 else None


def _require(table: Table, asked: str, key: str) -> int:
    if (index := _index(table, asked)) is None:
        raise FeatmixError(
            f"dataset.{key}={asked} is not one column of {table.path}, which has "
            f"{', '.join(table.header[:20])}."
        )
    return index


def _ambiguous(table: Table, columns: list[int], what: str, key: str) -> FeatmixError:
    headers = ", ".join(table.header[at] for at in columns[:20] or range(len(table.header)))
    return FeatmixError(
        f"Cannot tell which column of {table.path} has the {what}: {headers}. "
        f"Set dataset.{key} to its header or number."
    )
