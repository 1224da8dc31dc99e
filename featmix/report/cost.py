"""A row's training time against its baseline's, where the two were measured alike."""

from collections.abc import Sequence
from statistics import median
from typing import NamedTuple

from featmix.report.recipes import Flat, differing
from featmix.report.results import FinishedRun
from featmix.runs.provenance import every_version

MIN_SECONDS = 1.0  # A shorter run is mostly warm-up.
MAX_SPREAD = 1.5  # of the highest ratio over the lowest


class Cost(NamedTuple):
    ratios: Sequence[float] = ()  # one for each seed that both rows have
    why_blank: str = ""

    @property
    def figures(self) -> tuple[float, float, float]:
        return median(self.ratios), min(self.ratios), max(self.ratios)

    def __str__(self) -> str:
        """Timings do not repeat to a second decimal."""
        middle, low, high = (f"{x:.1g}" if x < 0.1 else f"{x:.1f}" for x in self.figures)
        if len(self.ratios) == 1:
            return f"≈{middle}×"
        return f"{middle}×" if low == high else f"{middle}× ({low}–{high})"


def relative_cost(runs: Sequence[FinishedRun], baseline: Sequence[FinishedRun]) -> Cost:
    """Runs are paired by seed, since a table trains one seed's runs at about the same time."""
    pairs = [(ours, theirs) for ours in runs for theirs in baseline if ours.seed == theirs.seed]
    if reason := _why_not_comparable(pairs):
        return Cost(why_blank=reason)
    ratios = [_seconds(ours) / _seconds(theirs) for ours, theirs in pairs]
    if max(ratios) > MAX_SPREAD * min(ratios):
        return Cost(why_blank="the times vary too much between seeds, as on a busy machine")
    return Cost(ratios)


def _seconds(run: FinishedRun) -> float:
    """A stage counts in full, also if other runs share it."""
    return sum(result.seconds or 0 for result in (run.result, *run.stages.values()) if result)


def _why_not_comparable(pairs: Sequence[tuple[FinishedRun, FinishedRun]]) -> str:
    if not pairs:
        return "no seed has a finished run of the baseline too"
    for pair in pairs:
        setups: list[Flat] = []
        for run in pair:
            for name, result in {"training": run.result, **run.stages}.items():
                if result is None:
                    return f"the folder of the {name} stage is missing"
                starts = every_version(result.provenance)  # A resumed run has several.
                if not result.seconds or not all("setup" in start for start in starts):
                    return f"the time of a {name} was not recorded in full"
                setups += [{"device": s["device"], **s["setup"], **s["versions"]} for s in starts]
        if any(setup.get("jobs_per_gpu", 1) > 1 for setup in setups):
            return "several runs shared a device"
        if unlike := differing(setups) + differing(map(_kind_of_step, pair)):
            return f"the runs and the baseline's differ in {' and '.join(unlike)}"
        if min(map(_seconds, pair)) < MIN_SECONDS:
            return "the runs are too short to time"
    return ""


def _kind_of_step(run: FinishedRun) -> Flat:
    fast_paths = {"compile": run.result.compiled, "cuda_graph": run.result.cuda_graph}
    return fast_paths | {"accumulation": run.conditions.get("batch_split.accumulation")}
