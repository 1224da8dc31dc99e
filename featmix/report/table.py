"""What a table asks for (`TableSpec`), and what it holds once it has its runs (`Table`).

There is one way to a table. `results.read_runs` scans the run folders. The spec comes from a table
file (`cells.table_spec`), or from the runs themselves (`infer.infer_specs`). `fill.fill` makes a
`Table` of it, and `render.render` prints that and writes it in every format.
"""

from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from featmix.report.cost import Cost
from featmix.report.measures import MEDIAN, MEDIAN_EPOCHS, Measure
from featmix.report.options import TableOptions
from featmix.report.recipes import ACCUMULATION, PRETRAINING, SET_BY_OVERRIDE, WEIGHTS, Flat, frozen
from featmix.report.results import FinishedRun
from featmix.report.statistics import (
    Difference,
    PublishedResult,
    Summary,
    Verdict,
    paired_difference,
    summarise,
)
from featmix.settings import flatten

# A cell with a remark of one of these tags gets no verdict.
REDUCED, GUESS = "reduced", "our guess"

Place = tuple[str, str]  # a cell's row and column; a table without columns has one, named ""


class Remark(NamedTuple):
    tag: str
    text: str

    def __str__(self) -> str:
        return f"{self.tag.capitalize()}: {self.text}"


class Ablation(NamedTuple):
    """Cells to plot over one or two factors, by their levels in the order of the axes."""

    title: str
    factors: Sequence[str]
    places: dict[tuple[str, ...], Place]


class BestRow(NamedTuple):
    text: str
    to_paste: str  # its overrides, or the command that exports it, quoted for a shell


@dataclass(frozen=True, kw_only=True, eq=False)
class CellSpec:
    row: str
    column: str = ""
    short_row: str = ""  # in place of a `row` that is too long to read
    settings: Flat = field(default_factory=dict)  # its recipe without the seed
    # What else it asks for, such as a weights file, the precision and the methods' revisions.
    setup: Flat = field(default_factory=dict)
    changes: Sequence[str] = ()  # by the command line, to the table file's settings
    # The runs that are known to be its own. None if only its settings can tell.
    hashes: Collection[str] | None = None
    states: Mapping[int, str] = field(default_factory=dict)  # by seed: "failed" and so on
    is_baseline: bool = False
    group: Hashable = None  # Without `--baseline`, it is compared with a baseline of its group.
    remarks: Sequence[Remark] = ()
    published: Sequence[PublishedResult] = ()
    is_quoted: bool = False  # It has only published results, and is never trained.
    is_ema: bool = False  # It shows the scores of the averaged weights.

    @property
    def place(self) -> Place:
        return self.row, self.column

    @property
    def short(self) -> str:
        return self.short_row or self.row

    @property
    def label(self) -> str:
        return f"{self.short}, {self.column}" if self.column else self.short

    @cached_property
    def key(self) -> Hashable:
        """Equal for cells that are the same runs."""
        return frozen(self.settings), frozen(self.setup)

    def owns(self, run: FinishedRun) -> bool:
        return run.hash in (self.hashes or ())

    def mismatches(self, run: FinishedRun) -> Flat:
        """Return the run's own values for the keys in which it differs from `setup`."""
        if self.owns(run):
            return {}
        had = flatten(run.stored.config) | run.conditions
        had |= {key: had.get(condition) for condition, key in SET_BY_OVERRIDE.items()}
        had[PRETRAINING + ACCUMULATION] = had.get("pretraining.batch_split.accumulation")
        keys = [*self.setup, WEIGHTS, PRETRAINING + WEIGHTS]
        return {key: had.get(key) for key in keys if had.get(key) != self.setup.get(key)}


@dataclass(frozen=True, kw_only=True)
class TableSpec:
    name: str
    title: str
    options: TableOptions
    cells: Sequence[CellSpec]
    # The seeds that every cell should have. None means that each has exactly the runs it owns.
    seeds: Sequence[int] | None = None
    # Return the overrides that train the best of some cells again.
    overrides_of: Callable[["Cell", Sequence["Cell"]], Sequence[str]]
    is_published: bool = False  # It is a paper's table.
    ablations: Sequence[Ablation] = ()
    searched: Sequence[str] = ()  # the keys of a search with random values
    notes: Sequence[str] = ()
    # By label, the LaTeX that a table file gives in its place.
    latex_rows: Mapping[str, str] = field(default_factory=dict)
    latex_columns: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class Cell:
    spec: CellSpec
    runs: Sequence[FinishedRun] = ()  # one for each seed, all under the same conditions
    remarks: Sequence[Remark] = ()
    published: Sequence[PublishedResult] = ()  # those of the metrics that the table shows
    compared_with: "Cell | None" = None

    @property
    def baseline(self) -> "Cell | None":
        return self if self.spec.is_baseline else self.compared_with

    @property
    def conditions(self) -> Flat:
        return self.runs[0].conditions if self.runs else {}

    def shown(self, measure: Measure) -> Measure:
        """Return what this cell shows in the table's column for `measure`."""
        return measure.of_ema if self.spec.is_ema else measure

    def by_seed(self, measure: Measure, statistic: str = "") -> dict[int, float]:
        """Return the values of the runs that have recorded the measure."""
        values = {run.seed: self.shown(measure).value(run, statistic) for run in self.runs}
        return {seed: value for seed, value in values.items() if value is not None}

    def summary(self, measure: Measure, statistic: str = "") -> Summary | None:
        values = list(self.by_seed(measure, statistic).values())
        return summarise(values) if values else None

    def mean(self, measure: Measure) -> float | None:
        return summary.mean if (summary := self.summary(measure)) else None

    def difference(self, measure: Measure) -> Difference | None:
        if self.compared_with is None:
            return None
        return paired_difference(self.by_seed(measure), self.compared_with.by_seed(measure))

    def verdict(self, result: PublishedResult) -> Verdict:
        if not self.runs or (measure := result.measure) is None:
            return Verdict("none: only quoted" if self.spec.is_quoted else "none: not run")
        for tag in (REDUCED, GUESS):
            if any(remark.tag == tag for remark in self.remarks):
                return Verdict(f"none: {tag}")
        if result.epoch is None:
            return Verdict("none: statistic not stated")
        if measure.split in ("val", "train"):
            return Verdict("none: not a test split")
        scored_epochs = min(len(measure.late_values(run)) for run in self.runs)
        if result.epoch == MEDIAN and scored_epochs < MEDIAN_EPOCHS:
            return Verdict(f"none: needs {MEDIAN_EPOCHS} scored epochs")
        return result.compare(list(self.by_seed(measure, result.epoch).values()), measure.direction)


@dataclass(frozen=True, kw_only=True, eq=False)
class Table:
    spec: TableSpec
    columns: Mapping[str, Sequence[Cell]]
    measures: Sequence[Measure]  # none until a run has finished; sorting goes by the first
    best_rows: Sequence[BestRow]
    costs: Mapping[Cell, Cost]  # of the cells that have runs and a baseline
    label: str  # for LaTeX's \label
    prefix: str  # of its files' names, among several tables

    @cached_property
    def cells(self) -> list[Cell]:
        return [cell for column in self.columns.values() for cell in column]

    @cached_property
    def runs(self) -> list[FinishedRun]:
        return [run for cell in self.cells for run in cell.runs]

    @cached_property
    def cell_at(self) -> dict[Place, Cell]:
        return {cell.spec.place: cell for cell in self.cells}

    @property
    def measures_or_none(self) -> Sequence[Measure | None]:
        """A table without runs still has a column, to say so."""
        return self.measures or [None]

    @property
    def is_sorted(self) -> bool:
        return bool(self.measures) and self.spec.options.sorts_by(self.measures[0])
