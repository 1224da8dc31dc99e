"""A table as text in rows and columns, which each format only has to escape and frame."""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import count, groupby, product
from string import ascii_lowercase
from typing import NamedTuple

from featmix.report.labels import name_list
from featmix.report.measures import BEST, EPOCH_SPLITS, MEDIAN, STATISTICS, Measure, metric_in_words
from featmix.report.ranking import RANKING_RULE
from featmix.report.statistics import AGREEMENT_RULE, PublishedResult
from featmix.report.table import REDUCED, BestRow, Cell, Remark, Table

DASH, QUOTED = "–", "†"
ARROWS = {"min": " ↓", "max": " ↑", "": ""}
BETTER = {"min": ", lower is better", "max": ", higher is better", "": ""}
TEXT_COLUMNS = ("", "Published", "Verdict", "Notes")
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
    """Replace a line break or tab by a space, and another control character by its escape."""
    if isinstance(text, Styled):
        return text
    return UNPRINTABLE.sub(lambda sign: " " if sign[0].isspace() else ascii(sign[0])[1:-1], text)


class RowGroup(NamedTuple):
    heading: str
    lines: list[list[str]]


class Grid(NamedTuple):
    header: list[str]
    groups: list[RowGroup]

    @property
    def numeric(self) -> list[bool]:
        return [name not in TEXT_COLUMNS for name in self.header]


class Sheet(NamedTuple):
    title: str
    grids: list[Grid]  # With several columns, an overview comes before the details.
    notes: list[str]
    label: str = ""
    best_rows: Sequence[BestRow] = ()


class PaperSheet(NamedTuple):
    """The values alone, for a float of the author's own."""

    grid: Grid
    spans: list[tuple[str, int]]  # headings above the header, each with its number of columns
    comments: list[str]  # what the caption should say


def lay_out(table: Table) -> Sheet:
    # A remark that all cells share stands alone. Any other gets a letter, to mark its cells.
    uses = Counter(remark for cell in table.cells for remark in cell.remarks)
    trained = sum(not cell.spec.is_quoted for cell in table.cells)
    common = [remark for remark in uses if uses[remark] == trained]
    names = ("".join(name) for size in count(1) for name in product(ascii_lowercase, repeat=size))
    letters = {remark: next(names) for remark in uses if remark not in common}
    sources = list(dict.fromkeys(one.citation for cell in table.cells for one in cell.published))

    title = table.spec.title
    if len(table.measures) == 1:
        title += f": {table.measures[0].title}{BETTER[table.measures[0].direction]}"
    if any(remark.tag == REDUCED for remark in common):
        title += " (reduced)"
    grids = [_overview(table, letters)] if len(table.columns) > 1 else []
    grids.append(_details(table, letters, sources))
    notes = [
        *map(str, common),
        *(f"({letter}) {remark}" for remark, letter in letters.items()),
        *(f"[{number}] {source}" for number, source in enumerate(sources, 1)),
        *table.spec.notes,
        *_how_measured(table),
        *_on_costs(table),
    ]
    if table.spec.options.rank and table.best_rows:
        notes.append(RANKING_RULE)
    if table.runs and sources:
        notes.append(AGREEMENT_RULE)
    best_rows = [BestRow(*map(printable, best)) for best in table.best_rows]
    return Sheet(printable(title), grids, list(map(printable, notes)), table.label, best_rows)


def lay_out_for_paper(table: Table) -> PaperSheet:
    measures, seeds = table.measures_or_none, _most_seeds(table)
    best = {measure: _best_cells(table, measure) for measure in measures}

    def entry(cell: Cell | None, measure: Measure | None) -> str:
        if cell is None:
            return ""
        if not cell.spec.is_quoted:
            return Styled(_spread(cell, measure, of=seeds), cell in best[measure])
        printed = [result.printed for result in cell.published if result.measure == measure]
        return " / ".join(printed) + QUOTED if printed else DASH

    has_costs = any(cost.ratios for cost in table.costs.values())

    def entries(cell: Cell | None) -> list[str]:
        cost = [_cost(table, cell) if cell else ""] if has_costs else []
        return [*(entry(cell, measure) for measure in measures), *cost]

    # Rules part the rows that compete, and the quoted rows.
    competing = _competing(table, max(table.columns.values(), key=len))
    quoted = [cell for cell in table.cells if cell.spec.is_quoted]
    group_of = {cell.spec.row: n for n, cells in enumerate([*competing, quoted]) for cell in cells}
    groups: dict[int, RowGroup] = {}
    number = 0
    for row, label in _row_labels(table).items():
        number = group_of.get(row, number)
        cells = [table.cell_at.get((row, column)) for column in table.columns]
        line = [label, *(text for cell in cells for text in entries(cell))]
        groups.setdefault(number, RowGroup("", [])).lines.append(line)

    metrics = [_heading(measure) if measure else "" for measure in measures]
    if has_costs:
        metrics.append("Cost")
    names = [_column_label(table, column) for column in table.columns]
    if names == [""]:
        header, spans = metrics, []
    elif len(metrics) == 1:
        header, spans = names, [(metrics[0], len(names))]
    else:
        header, spans = metrics * len(names), [(name, len(metrics)) for name in names]
    comments = [
        table.spec.title,
        *table.spec.notes,
        *_how_measured(table),
        *_on_costs(table),
        *(
            f"{cell.spec.label}: {tag}. {text}"
            for cell in table.cells
            for tag, text in cell.remarks
        ),
        *dict.fromkeys(f"{QUOTED} Quoted from {r.citation}" for c in quoted for r in c.published),
    ]
    grid = Grid(["", *header], list(groups.values()))
    return PaperSheet(grid, spans, list(map(printable, comments)))


def _overview(table: Table, letters: dict[Remark, str]) -> Grid:
    groups, seeds = [], _most_seeds(table)
    for measure in table.measures_or_none:
        best, texts = _best_cells(table, measure), {}
        for cell in table.cells:
            marks = "".join(f" ({letters[remark]})" for remark in cell.remarks if remark in letters)
            texts[cell.spec.place] = Styled(_spread(cell, measure, of=seeds) + marks, cell in best)
        lines = [
            [label, *(texts.get((row, column), "") for column in table.columns)]
            for row, label in _row_labels(table).items()
        ]
        name = f", {measure.title}" if measure and len(table.measures) > 1 else ""
        groups.append(RowGroup(printable(_statistic(table, measure) + name), lines))
    return Grid(["", *(_column_label(table, column) for column in table.columns)], groups)


def _details(table: Table, letters: dict[Remark, str], sources: list[str]) -> Grid:
    ours = list(_own_columns(table))
    # A paper's table without figures shows dashes. One whose figures are of other metrics does not.
    has_no_figures = table.spec.is_published and not any(c.published for c in table.spec.cells)
    shown = {"Published": bool(sources) or has_no_figures, "Verdict": bool(sources)}
    shown["Notes"] = bool(letters)
    groups = []
    for column, cells in table.columns.items():
        heading = _column_label(table, column)
        for _, alike in groupby(cells, lambda cell: table.is_sorted or cell.baseline):
            lines = []
            for cell in alike:
                texts = [entry(cell) for _, entry in ours]
                notes = ", ".join(f"{r.tag} ({letters[r]})" for r in cell.remarks if r in letters)
                compared = [_published(table, cell, result, sources) for result in cell.published]
                for published in compared or [[DASH, ""]]:
                    others = zip([*published, notes], shown.values(), strict=True)
                    lines.append([*texts, *(printable(text) for text, kept in others if kept)])
                    texts, notes = [""] * len(texts), ""
            groups.append(RowGroup(heading, lines))
            heading = ""
    header = [*(printable(name) for name, _ in ours), *(name for name in shown if shown[name])]
    return Grid(header, groups)


def _own_columns(table: Table) -> Iterator[tuple[str, Callable[[Cell], str]]]:
    """Yield the heading of each column about our runs, and the function that gives its entries."""

    def count_runs(cell: Cell) -> str:
        if cell.spec.is_quoted:
            return ""
        n, seeds = len(cell.runs), table.spec.seeds
        return str(n) if seeds is None or n == len(seeds) else f"{n} of {len(seeds)}"

    def spreads(measure: Measure | None, statistic: str = "") -> Callable[[Cell], str]:
        best = _best_cells(table, measure, statistic)
        return lambda cell: Styled(
            _spread(cell, measure, statistic) if cell.runs or not statistic else "", cell in best
        )

    yield "", partial(_row_label, table)
    yield "n", count_runs
    if any(run.result.mining_epochs for run in table.runs):
        yield "Epochs", lambda cell: str(cell.runs[0].total_epochs) if cell.runs else ""
    if len(table.measures) > 1:
        yield from ((_heading(measure), spreads(measure)) for measure in table.measures)
        names = [measure.title for measure in table.measures]
    else:
        only = table.measures_or_none[0]
        yield _statistic(table, only), spreads(only)
        if only is None or only.has_epochs:
            yield "Best epoch", spreads(only, BEST)
        names = [f"{_statistic(table, only).split()[0].lower()} [95 % interval]"]
    if len(table.cells) > 1:
        for name, measure in zip(names, table.measures_or_none, strict=True):
            yield f"Δ {name}", partial(_difference, measure=measure)
    if table.costs:
        yield "Cost", partial(_cost, table)


def _row_label(table: Table, cell: Cell) -> str:
    return Styled(cell.spec.short, latex=table.spec.latex_rows.get(cell.spec.row, ""))


def _row_labels(table: Table) -> dict[str, str]:
    """Return every row once, in the order of the fullest column."""
    fullest = max(table.columns.values(), key=len)
    return {cell.spec.row: _row_label(table, cell) for cell in (*fullest, *table.cells)}


def _column_label(table: Table, column: str) -> str:
    return Styled(column, latex=table.spec.latex_columns.get(column, ""))


def _heading(measure: Measure) -> str:
    """The name of a test set keeps its case."""
    title = measure.title[0].upper() + measure.title[1:] if measure.has_epochs else measure.title
    return printable(title + ARROWS[measure.direction])


def _statistic(table: Table, measure: Measure | None) -> str:
    if measure is None:
        return STATISTICS[table.spec.options.statistic]
    return STATISTICS[measure.statistic] if measure.has_epochs else "Score"


def _most_seeds(table: Table) -> int:
    return len(table.spec.seeds or max((cell.runs for cell in table.cells), key=len))


def _spread(cell: Cell, measure: Measure | None, statistic: str = "", of: int = 0) -> str:
    """Return the mean ± standard deviation, with n if that is below `of` or the cell's runs."""
    if measure is None or not cell.runs:
        return "only quoted" if cell.spec.is_quoted else "not run"
    if (summary := cell.summary(measure, statistic)) is None:
        return DASH
    std = "" if summary.std is None else f" ± {summary.std:.{measure.decimals}f}"
    fewer = f", n = {summary.n}" if summary.n < max(of, len(cell.runs)) else ""
    return f"{summary.mean:z.{measure.decimals}f}{std}{fewer}".replace("-", "−")


def _difference(cell: Cell, measure: Measure | None) -> str:
    if measure is None or not cell.runs:
        return ""
    if cell.baseline is None:
        return DASH
    counts = [len(cell.by_seed(measure)), len(cell.baseline.by_seed(measure))]
    if not all(counts):
        return DASH
    if (found := cell.difference(measure)) is None:
        return "baseline" if cell.spec.is_baseline else "no common seed"
    mean, *ends = (f"{v:+z.{measure.decimals}f}" for v in (found.mean, *(found.interval or ())))
    text = f"{mean} [{', '.join(ends)}]" if ends else mean
    if found.pairs < max(counts):
        text += f", {found.pairs} paired"
    return text.replace("-", "−")


def _cost(table: Table, cell: Cell) -> str:
    if cell in table.costs and table.costs[cell].ratios:
        return str(table.costs[cell])
    return "1×" if cell.runs and cell.spec.is_baseline else ""


def _on_costs(table: Table) -> Iterator[str]:
    if any(cost.ratios for cost in table.costs.values()):
        yield (
            "Cost is the training time, with any stages, over the baseline's: the median of the "
            "seeds' ratios, and their range. ≈ marks a single pair, whose noise is not known."
        )
    for reason in dict.fromkeys(cost.why_blank for cost in table.costs.values() if cost.why_blank):
        labels = [cell.spec.label for cell, cost in table.costs.items() if cost.why_blank == reason]
        which = f" for {name_list(labels)}" if len(labels) < len(table.costs) else ""
        yield f"No cost is given{which}: {reason}."


def _published(table: Table, cell: Cell, result: PublishedResult, sources: list[str]) -> list[str]:
    word, ours, margin = cell.verdict(result)
    text = f"{result.printed} {result.standing} [{sources.index(result.citation) + 1}]"
    if len({other.metric for row in table.cells for other in row.published}) > 1:
        text += f", {result.measure.title if result.measure else result.metric}"
    return [text, word if ours is None else f"{word}: ours {ours:.2f}, margin {margin:.2f}"]


def _best_cells(table: Table, measure: Measure | None, statistic: str = "") -> set[Cell]:
    """Return the best of the rows that compete, with those that tie as they are printed."""
    if measure is None or not measure.direction:
        return set()
    best: set[Cell] = set()
    for group in (g for cells in table.columns.values() for g in _competing(table, cells)):
        ranks = {
            cell: round(measure.rank(summary.mean), measure.decimals)
            for cell in group
            if (summary := cell.summary(measure, statistic))
        }
        if len(ranks) > 1:
            least = min(ranks.values())
            best |= {cell for cell in ranks if ranks[cell] == least}
    return best


def _competing(table: Table, cells: Sequence[Cell]) -> list[list[Cell]]:
    """Group a column's rows by baseline if each baseline has rows of its own. Else all compete."""
    groups: dict[Cell | None, list[Cell]] = {}
    for cell in cells:
        groups.setdefault(cell.baseline, []).append(cell)
    if table.is_sorted or None in groups or any(len(group) < 2 for group in groups.values()):
        return [list(cells)]
    return list(groups.values())


def _how_measured(table: Table) -> list[str]:
    """Return the note that says what the numbers are, if the table has any."""
    if not (runs := table.runs):
        return []
    measures, seeds = table.measures, sorted({run.seed for run in runs})
    precisions = " or ".join(sorted({str(run.conditions.get("precision")) for run in runs}))
    splits = dict.fromkeys(EPOCH_SPLITS.get(measure.split, measure.split) for measure in measures)
    has_spread = any(len(cell.runs) > 1 for cell in table.cells)
    note = "Mean ± standard deviation" if has_spread else "Single runs"
    note += f" on the {' and '.join(splits)} {'splits' if len(splits) > 1 else 'split'}, "
    note += f"{'over seeds' if len(seeds) > 1 else 'with seed'} {', '.join(map(str, seeds))}, "
    note += f"trained in {precisions}."
    if any(measure.statistic == MEDIAN for measure in measures):
        note += " A run's value is the median of its last 10 epochs."
    elif len(measures) > 1 and any(measure.has_epochs for measure in measures):
        note += " A run's value is that of its last epoch."
    if test_sets := dict.fromkeys(measure.split for measure in measures if not measure.has_epochs):
        note += f" The scores on {' and '.join(test_sets)} are from featmix eval."
    elif len(measures) == 1:
        split = " or ".join(sorted({run.best_epoch_split for run in runs}))
        metric = metric_in_words(runs[0].metric.name).removesuffix(" (%)")
        note += f" The best epoch is chosen on the {split} split, by {metric}."
    if len(table.cells) > 1:
        interval = ", with Student's 95 % interval" if has_spread else ""
        note += f" Δ is the difference from the baseline, paired by seed{interval}."
    published = dict.fromkeys(
        r.measure.title for c in table.cells for r in c.published if r.measure
    )
    if len(measures) > 1 and published:
        note += f" Published results are of the {' and the '.join(published)}."
    if any(run.result.mining_epochs for run in runs):
        note += " Epochs include mining."
    return [note]
