"""Which columns of a list hold the file names, the splits and the labels."""

import re
import unicodedata
from collections.abc import Iterable, Sequence

from featmix.data.locate import plain
from featmix.datasets.listed.paths import ImagePaths
from featmix.datasets.listed.table import (
    FILE_HEADERS,
    LABEL_HEADERS,
    Table,
    count_images,
)
from featmix.datasets.split_names import split_of
from featmix.errors import FeatmixError

SPLIT_HEADERS = ("split", "partition")
# Headers that name the split only if their cells do.
LOOSE_SPLIT_HEADERS = ("set", "subset", "dataset", "phase", "usage", "mode", "stage")
# Words for something of which there are usually several images.
GROUP_WORDS = re.compile(
    r"(patient|subject|participant|person|identity|individual|lesion|case|study|series|exam|visit"
    r"|specimen|slide|video|clip|sequence|session)s?(u?id|name|number|no|nr|code|instanceuid)?"
)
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
        if plain(table.header[at]) not in SPLIT_HEADERS and len(set(table.column(at))) > 100:
            continue
        header, cells = table.header[at], [value(cell) for cell in table.column(at)]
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
    if asked is not None and (not is_optional or index_of(table, asked) is not None):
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
    return table.header[found[0]], [value(cell) for cell in table.column(found[0])]


def names_labels(table: Table, others: list[int], asked: str | None) -> bool:
    """Whether the table itself says which columns hold labels, so that none is a guess."""
    if asked is not None:
        return index_of(table, asked) is not None
    # Beside x, y is a place.
    named = [at for at in others if table.header[at] != "y" or "x" not in table.header]
    return bool(_named(table, named, LABEL_HEADERS) or _one_hot(table, others, strict=False))


def class_names(labels: set[str]) -> dict[str, str]:
    """1.000 is a thousand beside plain whole numbers, and 1 where all have three decimals."""
    grouped = {label for label in labels if re.fullmatch(r"[1-9]\d{0,2}([.,]\d{3})+", label)}
    rest = labels - grouped - {""}
    if rest and all(label.isdecimal() for label in rest):
        return {label: re.sub("[.,]", "", label) for label in labels}
    return {label: re.sub(r"^(-?\d+)[.,]000$", r"\1", label) for label in labels}


def is_label_header(header: str) -> bool:
    return any(re.fullmatch(pattern, plain(header)) for pattern in LABEL_HEADERS)


def value(cell: str) -> str:
    """pandas writes 3 as 3.0 in a column with a gap, and NumPy as 3.0e+00."""
    if cell in BLANKS:
        return ""
    if cell.isascii() and cell.isalnum():  # most cells, in little time
        return cell
    if re.fullmatch(r"-?\d(\.\d+)?[eE][+-]\d\d", cell):
        cell = str(float(cell))
    whole = re.fullmatch(r"(-?\d+)[.,]0+", cell)
    if whole and not cell.endswith((".000", ",000")):  # these are left to `class_names`
        return whole[1]
    return unicodedata.normalize("NFC", " ".join(cell.split()))


def _one_hot(table: Table, others: list[int], strict: bool = True) -> list[str] | None:
    """If `strict`, a table of nothing but flags is refused for a row with several marks."""
    flags = {}
    for at in others:
        values = {
            cell: FLAGS.get(value(cell).lower().removesuffix(".000"))
            for cell in set(table.column(at))
        }
        if None not in values.values():
            flags[at] = [values[cell] for cell in table.column(at)]
    if len(flags) < 2:
        return None
    # Where the whole header is in capitals, they are no part of the classes' names.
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
    return [value("".join(names)) for names in marked]


def _first_is_label(table: Table, others: list[int]) -> bool:
    """Without a header, a label may be followed by a box, or by coarser labels."""
    first, *rest = others
    is_number = [bool(NUMBER.fullmatch(table.rows[0][1][at])) for at in others]
    return is_number == [False, *[True] * 4] or all(_decides(table, first, at) for at in rest)


def _decides(table: Table, one: int, other: int) -> bool:
    return decides(table.column(one), table.column(other))


def decides(one: Sequence[str], other: Sequence[str]) -> bool:
    """Whether rows that agree in `one` also agree in `other`."""
    return len(set(zip(one, other, strict=True))) == len(set(one))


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


def index_of(table: Table, asked: str) -> int | None:
    found = [at for at, header in enumerate(table.header) if header == asked]
    found = found or [at for at, header in enumerate(table.header) if plain(header) == plain(asked)]
    if not found and asked.isdecimal() and 1 <= int(asked) <= len(table.header):
        return int(asked) - 1
    return found[0] if len(found) == 1 else None


def _require(table: Table, asked: str, key: str) -> int:
    if (index := index_of(table, asked)) is None:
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
