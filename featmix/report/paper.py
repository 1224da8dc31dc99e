"""A table as a bare `tabular`, for a float of the author's own."""

from featmix.report import entries
from featmix.report.entries import DASH, Styled
from featmix.report.latex import bare_tabular
from featmix.report.layout import Block, Grid, method_notes, source_of
from featmix.report.measures import Measure
from featmix.report.table import Cell, Table

QUOTED = "†"


def tabular(table: Table) -> str:
    """The rows' values alone. What its caption should say stands above it as comments."""
    columns, measures = table.by_column(), table.measures_or_none
    places = [(column, measure) for column in columns for measure in measures]
    cells = {(cell.row, cell.column): cell for cell in table.cells}
    best = {measure: entries.best_cells(table, measure) for measure in measures}
    most = entries.most_seeds(table)
    labels = {cell.row: entries.row_label(table, cell) for cell in table.cells}
    groups = entries.competing(table, max(columns.values(), key=len))
    group_of = {cell.row: number for number, group in enumerate(groups) for cell in group}
    blocks: dict[int, Block] = {}
    number = 0
    quoted = [cell for cell in table.cells if cell.is_quoted]
    for row in entries.row_order(table):
        is_quoted = any(cell.row == row for cell in quoted)
        number = len(groups) if is_quoted else group_of.get(row, number)
        line: list[str] = [labels[row]]
        for column, measure in places:
            cell = cells.get((row, column))
            line.append(Styled(_entry(cell, measure, most), cell in best[measure]))
        blocks.setdefault(number, Block("", [])).lines.append(line)

    metrics = [Styled(entries.heading(measure) if measure else "") for measure in measures]
    names = [entries.column_label(table, column) for column in columns]
    spans: list[tuple[str, int]] = []
    if list(columns) == [""]:
        header = metrics
    elif len(measures) == 1:
        header, spans = names, [(metrics[0], len(names))]
    else:
        header, spans = metrics * len(names), [(name, len(metrics)) for name in names]
    remarks = [
        f"{cell.label}: {tag}. {text}" for cell in table.cells for tag, text in cell.all_remarks()
    ]
    sources = dict.fromkeys(
        f"{QUOTED} Quoted from {source_of(result)}" for cell in quoted for result in cell.published
    )
    comments = [table.title, *table.notes, *method_notes(table)[:1], *remarks, *sources]
    grid = Grid(["", *header], list(blocks.values()))
    return bare_tabular(grid, spans, list(map(entries.printable, comments)))


def _entry(cell: Cell | None, measure: Measure | None, seeds: int) -> str:
    if cell is None:
        return ""
    if not cell.is_quoted:
        return entries.spread(cell, measure, of=seeds)
    printed = [result.printed for result in cell.published if result.measure == measure]
    return " / ".join(printed) + QUOTED if printed else DASH
