"""A table as plain text in rows and columns, which every format only has to escape and frame."""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from itertools import count, groupby, product
from string import ascii_lowercase
from typing import NamedTuple

from featmix.report import entries
from featmix.report.entries import DASH, Styled, printable
from featmix.report.measures import BEST, EPOCH_SPLITS, MEDIAN, STATISTICS, Measure, metric_in_words
from featmix.report.published import RULE, STANDINGS, PublishedResult
from featmix.report.table import REDUCED, BestRow, Cell, Remark, Table

TEXT_COLUMNS = ("", "Published", "Verdict", "Notes")
BETTER = {"min": ", lower is better", "max": ", higher is better", "": ""}

Marks = dict[Cell, list[tuple[str, str]]]  # each remark's tag and letter


class Block(NamedTuple):
    heading: str
    lines: list[list[str]]


class Grid(NamedTuple):
    header: list[str]
    blocks: list[Block]

    @property
    def numeric(self) -> list[bool]:
        return [name not in TEXT_COLUMNS for name in self.header]


class Sheet(NamedTuple):
    title: str
    grids: list[Grid]  # with several columns, an overview comes before the details
    notes: list[str]
    label: str = ""
    best_rows: Sequence[BestRow] = ()


def lay_out(table: Table) -> Sheet:
    remarks = {cell: cell.all_remarks() for cell in table.cells}
    uses = Counter(remark for listed in remarks.values() for remark in listed)
    trained = sum(not cell.is_quoted for cell in table.cells)
    common = [remark for remark in uses if uses[remark] == trained]
    names = ("".join(name) for size in count(1) for name in product(ascii_lowercase, repeat=size))
    letters = {remark: next(names) for remark in uses if remark not in common}
    marks = {
        cell: [(remark.tag, letters[remark]) for remark in listed if remark in letters]
        for cell, listed in remarks.items()
    }
    sources = list(dict.fromkeys(source_of(r) for cell in table.cells for r in cell.published))

    title = table.title
    if len(table.measures) == 1:
        title += f": {table.measures[0].title}{BETTER[table.measures[0].direction]}"
    if any(remark.tag == REDUCED for remark in common):
        title += " (reduced)"
    overview = [_overview(table, marks)] if len(table.by_column()) > 1 else []
    notes = [
        *(_sentence(remark) for remark in common),
        *(f"({letter}) {_sentence(remark)}" for remark, letter in letters.items()),
        *(f"[{number}] {source}" for number, source in enumerate(sources, 1)),
        *table.notes,
        *method_notes(table),
    ]
    grids = [_printable_grid(grid) for grid in (*overview, _details(table, marks, sources))]
    best_rows = [BestRow(*map(printable, each)) for each in table.best_rows]
    return Sheet(printable(title), grids, list(map(printable, notes)), table.label, best_rows)


def _printable_grid(grid: Grid) -> Grid:
    blocks = [
        Block(printable(heading), [list(map(printable, line)) for line in lines])
        for heading, lines in grid.blocks
    ]
    return Grid(list(map(printable, grid.header)), blocks)


def _overview(table: Table, marks: Marks) -> Grid:
    columns, most = table.by_column(), entries.most_seeds(table)
    labels = {cell.row: entries.row_label(table, cell) for cell in table.cells}
    blocks = []
    for measure in table.measures_or_none:
        best = entries.best_cells(table, measure)
        texts = {
            (cell.row, cell.column): Styled(
                entries.spread(cell, measure, of=most)
                + "".join(f" ({letter})" for _, letter in marks[cell]),
                cell in best,
            )
            for cell in table.cells
        }
        lines: list[list[str]] = [
            [labels[row], *(texts.get((row, column), "") for column in columns)]
            for row in entries.row_order(table)
        ]
        name = f", {measure.title}" if measure and len(table.measures) > 1 else ""
        blocks.append(Block(_statistic(table, measure) + name, lines))
    return Grid(["", *(entries.column_label(table, column) for column in columns)], blocks)


def _details(table: Table, marks: Marks, sources: list[str]) -> Grid:
    ours = _own_columns(table)
    shown = {
        "Published": table.has_published,
        "Verdict": bool(sources),
        "Notes": any(marks.values()),
    }
    blocks = []
    for column, cells in table.by_column().items():
        groups = groupby(cells, lambda cell: table.is_sorted or cell.baseline)
        for number, (_, alike) in enumerate(groups):
            lines = []
            for cell in alike:
                texts = [entry(cell) for _, entry in ours]
                notes = ", ".join(f"{tag} ({letter})" for tag, letter in marks[cell])
                compared = [_published(table, cell, each, sources) for each in cell.published]
                for published in compared or [[DASH, ""]]:
                    others = zip([*published, notes], shown.values(), strict=True)
                    lines.append([*texts, *(text for text, is_shown in others if is_shown)])
                    texts, notes = [""] * len(texts), ""
            blocks.append(Block("" if number else entries.column_label(table, column), lines))
    return Grid([*(name for name, _ in ours), *(name for name in shown if shown[name])], blocks)


def _own_columns(table: Table) -> list[tuple[str, Callable[[Cell], str]]]:
    """The heading and the entries of each column that tells of our runs."""

    def counted(cell: Cell) -> str:
        if cell.is_quoted:
            return ""
        n, seeds = len(cell.runs), table.seeds
        return str(n) if seeds is None or n == len(seeds) else f"{n} of {len(seeds)}"

    def spreads(measure: Measure | None, statistic: str = "") -> Callable[[Cell], str]:
        best = entries.best_cells(table, measure, statistic)
        return lambda cell: Styled(
            entries.spread(cell, measure, statistic) if cell.runs or not statistic else "",
            cell in best,
        )

    columns: list[tuple[str, Callable[[Cell], str]]] = [
        ("", partial(entries.row_label, table)),
        ("n", counted),
    ]
    if any(run.stage_epochs for run in table.runs):
        columns += [("Epochs", lambda cell: str(cell.runs[0].total_epochs) if cell.runs else "")]
    differences: list[tuple[str, Measure | None]]
    if len(table.measures) > 1:
        columns += [(entries.heading(measure), spreads(measure)) for measure in table.measures]
        differences = [(f"Δ {measure.title}", measure) for measure in table.measures]
    else:
        only = table.measures_or_none[0]
        columns += [(_statistic(table, only), spreads(only))]
        if only is None or only.has_epochs:
            columns += [("Best epoch", spreads(only, BEST))]
        differences = [(f"Δ {_statistic(table, only).split()[0].lower()} [95 % interval]", only)]
    if len(table.cells) > 1:
        columns += [(name, partial(entries.difference, measure=m)) for name, m in differences]
    return columns


def _statistic(table: Table, measure: Measure | None) -> str:
    if measure is None:
        return STATISTICS[table.statistic]
    return STATISTICS[measure.statistic] if measure.has_epochs else "Score"


def _published(table: Table, cell: Cell, result: PublishedResult, sources: list[str]) -> list[str]:
    word, ours, margin = cell.verdict(result)
    text = f"{result.printed} {result.standing} [{sources.index(source_of(result)) + 1}]"
    if len({other.metric for row in table.cells for other in row.published}) > 1:
        text += f", {result.measure.title if result.measure else result.metric}"
    return [
        text,
        word if ours is None else f"{word}: ours {ours:.2f}, margin {margin:.2f}",
    ]


def source_of(result: PublishedResult) -> str:
    return f"{result.source}: {STANDINGS[result.standing]}. Statistic: {result.statistic}."


def _sentence(remark: Remark) -> str:
    return f"{remark.tag.capitalize()}: {remark.text}"


def method_notes(table: Table) -> list[str]:
    if not (runs := table.runs):
        return []
    seeds = sorted({run.seed for run in runs})
    precisions = " or ".join(sorted({str(run.conditions.get("precision")) for run in runs}))
    splits = dict.fromkeys(EPOCH_SPLITS.get(each.split, each.split) for each in table.measures)
    has_spread = any(len(cell.runs) > 1 for cell in table.cells)
    method = "Mean ± standard deviation" if has_spread else "Single runs"
    method += f" on the {' and '.join(splits)} {'splits' if len(splits) > 1 else 'split'}, "
    method += f"{'over seeds' if len(seeds) > 1 else 'with seed'} {', '.join(map(str, seeds))}, "
    method += f"trained in {precisions}. "
    if any(measure.statistic == MEDIAN for measure in table.measures):
        method += "A run's value is the median of its last 10 epochs. "
    elif len(table.measures) > 1 and any(measure.has_epochs for measure in table.measures):
        method += "A run's value is that of its last epoch. "
    if kept := dict.fromkeys(each.split for each in table.measures if not each.has_epochs):
        method += f"The scores on {' and '.join(kept)} are from featmix eval. "
    elif len(table.measures) == 1:
        on = " or ".join(sorted({"test" if run.best_on_test else "validation" for run in runs}))
        by = metric_in_words(runs[0].metric.name).removesuffix(" (%)")
        method += f"The best epoch is chosen on the {on} split, by {by}. "
    if len(table.cells) > 1:
        interval = ", with Student's 95 % interval" if has_spread else ""
        method += f"Δ is the difference from the baseline, paired by seed{interval}. "
    published = [result.measure for cell in table.cells for result in cell.published]
    if len(table.measures) > 1 and published:
        titles = dict.fromkeys(measure.title for measure in published if measure)
        method += f"Published results are of the {' and the '.join(titles)}. "
    if stages := sorted({stage for run in runs for stage in run.stage_epochs}):
        method += f"Epochs include {' and '.join(stages)}."
    return [method.strip(), RULE] if published else [method.strip()]
