"""A table as plain text in rows and columns, which every format only has to escape and frame."""

import re
from collections import Counter
from itertools import count, groupby, product
from string import ascii_lowercase
from typing import NamedTuple

from featmix.registry import TASKS
from featmix.tables.published import RULE, STANDINGS, PublishedResult
from featmix.tables.statistics import Summary
from featmix.tables.table import REDUCED, Cell, Remark, Table

DASH = "–"
TEXT_COLUMNS = ("", "Published", "Verdict", "Notes")
# Control characters, and what else XML and UTF-8 cannot hold.
UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]")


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


def lay_out(table: Table) -> Sheet:
    remarks = {cell: cell.all_remarks() for cell in table.cells}
    uses = Counter(remark for listed in remarks.values() for remark in listed)
    common = [remark for remark in uses if uses[remark] == len(table.cells)]
    names = ("".join(name) for size in count(1) for name in product(ascii_lowercase, repeat=size))
    letters = {remark: next(names) for remark in uses if remark not in common}
    marks = {
        cell: [(remark.tag, letters[remark]) for remark in listed if remark in letters]
        for cell, listed in remarks.items()
    }
    sources = list(dict.fromkeys(_source(r) for cell in table.cells for r in cell.published))

    title = table.title
    if table.metric is not None:
        better = "lower" if table.metric.direction == "min" else "higher"
        title += f": {metric_in_words(table.metric.name)}, {better} is better"
    if any(remark.tag == REDUCED for remark in common):
        title += " (reduced)"
    overview = [_overview(table, marks)] if len(table.by_column()) > 1 else []
    notes = [
        *(_sentence(remark) for remark in common),
        *(f"({letter}) {_sentence(remark)}" for remark, letter in letters.items()),
        *(f"[{number}] {source}" for number, source in enumerate(sources, 1)),
        *table.notes,
        *_method_notes(table),
    ]
    grids = [_printable_grid(grid) for grid in (*overview, _details(table, marks, sources))]
    return Sheet(printable(title), grids, list(map(printable, notes)))


def printable(text: str) -> str:
    """With a space for each line break or tab, and an escape such as \\x07 for the like."""
    return UNPRINTABLE.sub(lambda sign: " " if sign[0].isspace() else ascii(sign[0])[1:-1], text)


def _printable_grid(grid: Grid) -> Grid:
    blocks = [
        Block(printable(heading), [list(map(printable, line)) for line in lines])
        for heading, lines in grid.blocks
    ]
    return Grid(list(map(printable, grid.header)), blocks)


def metric_in_words(name: str) -> str:
    for task in TASKS.values():
        if name in task.target.metric_titles:
            return task.target.metric_titles[name]
    words = name.replace("top1_", "top-1 ").replace("top5_", "top-5 ").replace("_", " ")
    return f"{words} (%)" if name.endswith(("_error", "_accuracy")) else words


def _overview(table: Table, marks: dict[Cell, list[tuple[str, str]]]) -> Grid:
    columns = table.by_column()
    most = len(table.seeds or max((cell.runs for cell in table.cells), key=len))
    texts = {
        (cell.row, cell.column): _spread(cell.summary())
        + (f", n = {len(cell.runs)}" if 0 < len(cell.runs) < most else "")
        + "".join(f" ({letter})" for _, letter in marks[cell])
        for cell in table.cells
    }
    fullest = max(columns.values(), key=len)
    rows = dict.fromkeys(cell.row for cell in (*fullest, *table.cells))
    lines = [[row, *(texts.get((row, column), "") for column in columns)] for row in rows]
    return Grid(["", *columns], [Block("Last epoch", lines)])


def _details(table: Table, marks: dict[Cell, list[tuple[str, str]]], sources: list[str]) -> Grid:
    shown = {
        "": True,
        "n": True,
        "Epochs": any(run.stage_epochs for run in table.runs),
        "Last epoch": True,
        "Best epoch": True,
        "Δ last [95 % interval]": len(table.cells) > 1,
        "Published": table.has_published,
        "Verdict": bool(sources),
        "Notes": any(marks.values()),
    }
    blocks = []
    for column, cells in table.by_column().items():
        for number, (_, alike) in enumerate(groupby(cells, lambda cell: cell.baseline)):
            lines = []
            for cell in alike:
                ours = _ours(cell, table.seeds)
                notes = ", ".join(f"{tag} ({letter})" for tag, letter in marks[cell])
                compared = [_published(cell, result, sources) for result in cell.published]
                for published in compared or [[DASH, ""]]:
                    line = zip([*ours, *published, notes], shown.values(), strict=True)
                    lines.append([text for text, is_shown in line if is_shown])
                    ours, notes = [""] * len(ours), ""
            blocks.append(Block("" if number else column, lines))
    return Grid([name for name in shown if shown[name]], blocks)


def _ours(cell: Cell, seeds: list[int] | None) -> list[str]:
    n = len(cell.runs)
    counted = str(n) if seeds is None or n == len(seeds) else f"{n} of {len(seeds)}"
    if not cell.runs:
        return [cell.row, counted, "", _spread(None), "", ""]
    epochs = str(cell.runs[0].total_epochs)
    spreads = [_spread(cell.summary(epoch)) for epoch in ("last", "best")]
    return [cell.row, counted, epochs, *spreads, _difference(cell)]


def _spread(summary: Summary | None) -> str:
    if summary is None:
        return "not run"
    std = "" if summary.std is None else f" ± {summary.std:.2f}"
    return f"{summary.mean:.2f}{std}"


def _difference(cell: Cell) -> str:
    if cell.baseline is None or not cell.baseline.runs:
        return DASH
    if (difference := cell.difference()) is None:
        return "baseline" if cell.baseline is cell else "no common seed"
    text = f"{difference.mean:+z.2f}"
    if difference.interval is not None:
        text += " [{:+z.2f}, {:+z.2f}]".format(*difference.interval)
    if difference.pairs < max(len(cell.runs), len(cell.baseline.runs)):
        text += f", {difference.pairs} paired"
    return text.replace("-", "−")


def _published(cell: Cell, result: PublishedResult, sources: list[str]) -> list[str]:
    word, ours, margin = cell.verdict(result)
    return [
        f"{result.printed} {result.standing} [{sources.index(_source(result)) + 1}]",
        word if ours is None else f"{word}: ours {ours:.2f}, margin {margin:.2f}",
    ]


def _source(result: PublishedResult) -> str:
    return f"{result.source}: {STANDINGS[result.standing]}. Statistic: {result.statistic}."


def _sentence(remark: Remark) -> str:
    return f"{remark.tag.capitalize()}: {remark.text}"


def _method_notes(table: Table) -> list[str]:
    if not (runs := table.runs):
        return []
    seeds = ", ".join(map(str, sorted({run.seed for run in runs})))
    precisions = " or ".join(sorted({str(run.conditions.get("precision")) for run in runs}))
    splits = " or ".join(sorted({"test" if run.best_on_test else "held-out" for run in runs}))
    method = (
        f"Mean ± standard deviation on the test split, over seeds {seeds}, trained in "
        f"{precisions}. The best epoch is chosen on the {splits} split. Δ is the difference from "
        "the baseline, paired by seed, with Student's interval."
    )
    if stages := sorted({stage for run in runs for stage in run.stage_epochs}):
        method += f" Epochs include {' and '.join(stages)}."
    return [method, RULE] if any(cell.published for cell in table.cells) else [method]
