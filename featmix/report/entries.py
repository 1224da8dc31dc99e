"""The text of a table's labels and values, and which of them are in bold."""

import re
from collections.abc import Sequence

from featmix.report.measures import Measure
from featmix.report.table import Cell, Table

DASH = "–"
ARROWS = {"min": " ↓", "max": " ↑", "": ""}
# Control characters, and what else XML and UTF-8 cannot hold.
UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]")


class Styled(str):
    """Text that a format may set in bold, or replace by the LaTeX that a table file gives."""

    is_bold: bool
    latex: str

    def __new__(cls, text: str, is_bold: bool = False, latex: str = "") -> "Styled":
        styled = super().__new__(cls, printable(text))
        styled.is_bold, styled.latex = is_bold, latex
        return styled


def printable(text: str) -> str:
    """With a space for each line break or tab, and an escape such as \\x07 for the like."""
    if isinstance(text, Styled):
        return text
    return UNPRINTABLE.sub(lambda sign: " " if sign[0].isspace() else ascii(sign[0])[1:-1], text)


def heading(measure: Measure) -> str:
    """A test set's name keeps its case."""
    title = measure.title[0].upper() + measure.title[1:] if measure.has_epochs else measure.title
    return title + ARROWS[measure.direction]


def row_label(table: Table, cell: Cell) -> Styled:
    return Styled(cell.short, latex=table.latex_rows.get(cell.row, ""))


def column_label(table: Table, column: str) -> Styled:
    return Styled(column, latex=table.latex_columns.get(column, ""))


def spread(cell: Cell, measure: Measure | None, statistic: str = "", of: int = 0) -> str:
    """The mean ± standard deviation, with n if that is below `of` or the cell's runs."""
    if measure is None or not cell.runs:
        return "only quoted" if cell.is_quoted else "not run"
    if (summary := cell.summary(measure, statistic)) is None:
        return DASH
    std = "" if summary.std is None else f" ± {summary.std:.{measure.decimals}f}"
    fewer = f", n = {summary.n}" if summary.n < max(of, len(cell.runs)) else ""
    return f"{summary.mean:z.{measure.decimals}f}{std}{fewer}".replace("-", "−")


def difference(cell: Cell, measure: Measure | None) -> str:
    if measure is None or not cell.runs:
        return ""
    if cell.baseline is None:
        return DASH
    counts = [len(each.by_seed(measure)) for each in (cell, cell.baseline)]
    if not all(counts):
        return DASH
    if (found := cell.difference(measure)) is None:
        return "baseline" if cell.baseline is cell else "no common seed"
    mean, *ends = (f"{v:+z.{measure.decimals}f}" for v in (found.mean, *(found.interval or ())))
    text = f"{mean} [{', '.join(ends)}]" if ends else mean
    if found.pairs < max(counts):
        text += f", {found.pairs} paired"
    return text.replace("-", "−")


def best_cells(table: Table, measure: Measure | None, statistic: str = "") -> set[Cell]:
    """The best among the rows that compete, with those that tie as they are printed."""
    if measure is None or not measure.direction:
        return set()
    best: set[Cell] = set()
    for cells in table.by_column().values():
        for group in competing(table, cells):
            ranks = {
                cell: round(measure.rank(summary.mean), measure.decimals)
                for cell in group
                if (summary := cell.summary(measure, statistic))
            }
            if len(ranks) > 1:
                least = min(ranks.values())
                best |= {cell for cell in ranks if ranks[cell] == least}
    return best


def competing(table: Table, cells: Sequence[Cell]) -> list[list[Cell]]:
    """A column's rows by baseline, where each baseline has rows of its own; else all together."""
    groups: dict[Cell | None, list[Cell]] = {}
    for cell in cells:
        groups.setdefault(cell.baseline, []).append(cell)
    if table.is_sorted or None in groups or any(len(group) < 2 for group in groups.values()):
        return [list(cells)]
    return list(groups.values())


def row_order(table: Table) -> list[str]:
    """Every row once, as the fullest column has them."""
    fullest = max(table.by_column().values(), key=len)
    return list(dict.fromkeys(cell.row for cell in (*fullest, *table.cells)))


def most_seeds(table: Table) -> int:
    return len(table.seeds or max((cell.runs for cell in table.cells), key=len))
