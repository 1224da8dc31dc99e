"""A table with its runs, before it takes any format."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import combinations
from typing import NamedTuple

from featmix.registry import METHODS
from featmix.runs.provenance import changed_contents, changes_between, every_version
from featmix.tables.published import PublishedResult, Verdict
from featmix.tables.results import Metric, RunResult, differing
from featmix.tables.statistics import Difference, Summary, paired_difference, summarise

REDUCED, GUESS, MIXED_CODE = "reduced", "our guess", "other code or device"


class Remark(NamedTuple):
    tag: str
    text: str


@dataclass(eq=False)
class Cell:
    row: str
    column: str
    runs: list[RunResult]  # one a seed, all under the same conditions
    baseline: "Cell | None" = None
    published: list[PublishedResult] = field(default_factory=list)
    remarks: list[Remark] = field(default_factory=list)

    @property
    def label(self) -> str:
        return f"{self.row}, {self.column}" if self.column else self.row

    def by_seed(self, epoch: str = "last") -> dict[int, float]:
        return {run.seed: run.last if epoch == "last" else run.best for run in self.runs}

    def summary(self, epoch: str = "last") -> Summary | None:
        return summarise(list(self.by_seed(epoch).values())) if self.runs else None

    def difference(self) -> Difference | None:
        if self.baseline is None or self.baseline is self:
            return None
        return paired_difference(self.by_seed(), self.baseline.by_seed())

    def verdict(self, result: PublishedResult) -> Verdict:
        if not self.runs:
            return Verdict("none: not run")
        for tag in (REDUCED, GUESS):
            if any(remark.tag == tag for remark in self.all_remarks()):
                return Verdict(f"none: {tag}")
        if result.epoch is None:
            return Verdict("none: statistic not stated")
        return result.compare(
            list(self.by_seed(result.epoch).values()), self.runs[0].metric.direction
        )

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
            remarks.append(Remark(MIXED_CODE, f"Its runs were not all made alike: {own}."))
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


@dataclass(kw_only=True)
class Table:
    title: str
    metric: Metric | None  # unknown until a run has finished
    cells: list[Cell]
    seeds: list[int] | None = None  # those that every cell should have
    has_published: bool = False
    ablations: list[Ablation] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def runs(self) -> list[RunResult]:
        return [run for cell in self.cells for run in cell.runs]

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


def method_remarks(methods: str) -> list[Remark]:
    known = (METHODS[name].target for name in methods.split("+") if name in METHODS)
    return [Remark(*method.table_remark) for method in known if method.table_remark]


def conditions_in_words(keys: Iterable[str]) -> str:
    return " and ".join(sorted({key.partition(".")[0].replace("_", " ") for key in keys}))
