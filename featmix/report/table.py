"""A table with its runs, before it takes any format."""

import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import chain, combinations, count
from typing import Any, NamedTuple

from featmix.registry import METHODS
from featmix.report.measures import LAST, MEDIAN, MEDIAN_EPOCHS, Measure
from featmix.report.published import PublishedResult, Verdict
from featmix.report.results import Flat, RunResult, differing, methods_in
from featmix.report.statistics import Difference, Summary, paired_difference, summarise
from featmix.runs.provenance import changed_contents, changes_between, every_version

REDUCED, GUESS, MIXED_CODE = "reduced", "our guess", "other code or device"


class Remark(NamedTuple):
    tag: str
    text: str


@dataclass(eq=False)
class Cell:
    row: str
    column: str
    runs: list[RunResult]  # one a seed, all under the same conditions
    settings: Flat
    short_row: str = ""  # where `row` is too long to read
    baseline: "Cell | None" = None
    published: list[PublishedResult] = field(default_factory=list)
    remarks: list[Remark] = field(default_factory=list)
    is_quoted: bool = False  # it has only published results, and is never trained

    @property
    def short(self) -> str:
        return self.short_row or self.row

    @property
    def label(self) -> str:
        return f"{self.short}, {self.column}" if self.column else self.short

    @property
    def seeds(self) -> set[int]:
        return {run.seed for run in self.runs}

    @property
    def conditions(self) -> Flat:
        return self.runs[0].conditions if self.runs else {}

    def levels(self, keys: Sequence[str]) -> tuple[Any, ...]:
        return tuple(map(self.settings.get, keys))

    def by_seed(self, measure: Measure, statistic: str = "") -> dict[int, float]:
        """Without the runs that have not recorded it."""
        values = {run.seed: measure.value(run, statistic) for run in self.runs}
        return {seed: value for seed, value in values.items() if value is not None}

    def summary(self, measure: Measure, statistic: str = "") -> Summary | None:
        values = list(self.by_seed(measure, statistic).values())
        return summarise(values) if values else None

    def mean(self, measure: Measure) -> float | None:
        return summary.mean if (summary := self.summary(measure)) else None

    def difference(self, measure: Measure) -> Difference | None:
        if self.baseline is None or self.baseline is self:
            return None
        return paired_difference(self.by_seed(measure), self.baseline.by_seed(measure))

    def verdict(self, result: PublishedResult) -> Verdict:
        if not self.runs or (measure := result.measure) is None:
            return Verdict("none: only quoted" if self.is_quoted else "none: not run")
        for tag in (REDUCED, GUESS):
            if any(remark.tag == tag for remark in self.all_remarks()):
                return Verdict(f"none: {tag}")
        if result.epoch is None:
            return Verdict("none: statistic not stated")
        if measure.split in ("val", "train"):
            return Verdict("none: not a test split")
        if result.epoch == MEDIAN and any(
            len(measure.late_values(run)) < MEDIAN_EPOCHS for run in self.runs
        ):
            return Verdict(f"none: needs {MEDIAN_EPOCHS} scored epochs")
        return result.compare(list(self.by_seed(measure, result.epoch).values()), measure.direction)

    def all_remarks(self) -> list[Remark]:
        """Those that it was given, and those that follow from its runs."""
        if not self.runs:
            return self.remarks
        run, remarks = self.runs[0], list(self.remarks)
        if run.shortfalls:
            remarks.append(Remark(REDUCED, f"The data is incomplete. {' '.join(run.shortfalls)}"))
        for prefix, where in (("", ""), ("pretraining.", " in pre-training")):
            splits = (f"{prefix}batch_split.{way}" for way in ("accumulation", "devices"))
            if (micro_batches := math.prod(run.conditions.get(key, 1) for key in splits)) > 1:
                text = f"BatchNorm and mixing saw 1/{micro_batches} of a batch{where}."
                remarks.append(Remark("split batch", text))
        if edited := [key for key in run.conditions if key.startswith("edited_files.")]:
            names = " and ".join(key.partition(".")[2] for key in edited)
            remarks.append(Remark(REDUCED, f"Made with an edited {names}."))
        stages = sorted({each for run in self.runs for each in run.other_code.items()})
        for stage, changes in stages:
            remarks.append(Remark(MIXED_CODE, f"Other code made its {stage} stage ({changes})."))
        if own := _made_differently(self.runs):
            parts = "Its runs" if len(self.runs) > 1 else "The parts of its resumed run"
            remarks.append(Remark(MIXED_CODE, f"{parts} were not all made alike: {own}."))
        if self.baseline is not None and self.baseline.runs:
            # A baseline that is mixed in itself has a remark of its own, and so has this cell.
            together = _made_differently([*self.runs, *self.baseline.runs])
            if together not in (own, _made_differently(self.baseline.runs)):
                text = f"These runs and their baseline's were not made alike: {together}."
                remarks.append(Remark("unlike its baseline", text))
            ours, theirs = run.conditions, self.baseline.runs[0].conditions
            # A method's revision, or its extra data, exists only where the method is used.
            keys = [key for key in differing([ours, theirs]) if key in ours and key in theirs]
            if keys := keys + ["weights"] * (("weights" in ours) != ("weights" in theirs)):
                text = f"These runs and their baseline's differ in {conditions_in_words(keys)}."
                remarks.append(Remark("unlike its baseline", text))
        return remarks


class Ablation(NamedTuple):
    """Cells by their levels of one or two factors, in the order of the axes."""

    title: str
    factors: list[str]
    cells: dict[tuple[str, ...], Cell]


class BestRow(NamedTuple):
    text: str
    overrides: str  # quoted for a shell


@dataclass(kw_only=True, eq=False)
class Table:
    title: str
    cells: list[Cell]
    # None until a run has finished. Sorting refers to the first.
    measures: list[Measure] = field(default_factory=list)
    statistic: str = LAST  # as asked for; it heads a table that has no measures
    seeds: list[int] | None = None  # those that every cell should have
    has_published: bool = False
    ablations: list[Ablation] = field(default_factory=list)
    searched: list[str] = field(default_factory=list)  # the keys of a search with random values
    best_rows: list[BestRow] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    is_sorted: bool = False
    name: str = ""  # among several tables, it begins the names of this one's files
    label: str = ""  # for LaTeX's \label
    # LaTeX that a table file gives in place of a label.
    latex_rows: dict[str, str] = field(default_factory=dict)
    latex_columns: dict[str, str] = field(default_factory=dict)

    @property
    def runs(self) -> list[RunResult]:
        return [run for cell in self.cells for run in cell.runs]

    @property
    def measures_or_none(self) -> Sequence[Measure | None]:
        """A table without runs still has a column, to say so."""
        return self.measures or [None]

    def find(self, measure: Measure | None) -> Measure | None:
        """Return the table's own measure of that split and metric, if it shows one."""
        shown = {(own.split, own.name): own for own in self.measures}
        return shown.get((measure.split, measure.name)) if measure else None

    def file_name(self, ending: str) -> str:
        return f"{self.name}-{ending}" if self.name else ending

    def by_column(self) -> dict[str, list[Cell]]:
        columns: dict[str, list[Cell]] = {}
        for cell in self.cells:
            columns.setdefault(cell.column, []).append(cell)
        return columns


def _made_differently(runs: Sequence[RunResult]) -> str:
    """How runs differ in what their hashes do not hold: code, libraries, device, edited files."""
    changes = changes_between([each for run in runs for each in every_version(run.provenance)])
    edited = {
        split
        for one, other in combinations(runs, 2)
        for split in changed_contents(*(run.provenance.get("contents", {}) for run in (one, other)))
        # Other fingerprints have a remark of their own, or a setting that explains them.
        if one.conditions.get(f"data.{split}") == other.conditions.get(f"data.{split}")
        if one.conditions.get(split) == other.conditions.get(split)
    }
    return "; ".join([*changes, *(f"the {split} files were edited" for split in sorted(edited))])


def method_remarks(settings: dict[str, Any]) -> list[Remark]:
    known = (METHODS[name].target for name in methods_in(settings["aug"]) if name in METHODS)
    remarks = [method.table_remark for method in known if method.table_remark]
    remarks += [each for entry in METHODS.values() for each in entry.target.remarks_on(settings)]
    return [Remark(*each) for each in dict.fromkeys(remarks)]


def conditions_in_words(keys: Iterable[str]) -> str:
    return " and ".join(sorted({key.partition(".")[0].replace("_", " ") for key in keys}))


def slug(text: str) -> str:
    """For a file's name or a LaTeX label."""
    return re.sub(r"[^A-Za-z0-9_]+", "-", text)[:60].strip("-")


def unique(name: str, taken: set[str]) -> str:
    """`name`, with a number if it is taken; some disks ignore case. Adds it to `taken`."""
    tries = chain([name], (f"{name}-{number}" for number in count(2)))
    name = next(each for each in tries if each.lower() not in taken)
    taken.add(name.lower())
    return name
