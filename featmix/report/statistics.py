"""Means over seeds, paired differences, and the rule for agreeing with a published result."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from featmix.report.measures import Measure

CONFIDENCE = 0.95
# With two runs Student's t is 12.7, and nearly any result would agree.
MIN_SEEDS_FOR_VERDICT = 3
# In points. The margin grows with the seeds' spread, so one bad run would agree with any result.
MAX_MARGIN = 5
AGREEMENT_RULE = (
    "A published result agrees if it is within the margin of the same statistic of our runs. The "
    "margin is the 95 % prediction interval from our seeds, t × s × sqrt(1/n + 1/m) for a mean of "
    "m runs (otherwise m = 1), plus half of the result's last digit. "
    f"Within a margin of over {MAX_MARGIN} points, there is no verdict."
)
STANDINGS = {
    "authors": "from the authors",
    "replication": "someone else's run of the authors' code or recipe",
    "second-hand": "from a summary of the paper, and not checked against the paper",
}


class Summary(NamedTuple):
    mean: float
    std: float | None  # with n − 1; None for one run
    n: int


class Difference(NamedTuple):
    mean: float
    interval: tuple[float, float] | None  # None for one pair
    pairs: int


def summarise(values: Sequence[float]) -> Summary:
    std = float(np.std(values, ddof=1)) if len(values) > 1 else None
    return Summary(float(np.mean(values)), std, len(values))


def paired_difference(
    ours: Mapping[int, float], baseline: Mapping[int, float], comparisons: int = 1
) -> Difference | None:
    """d̄ ± t · s_d / √n, over the seeds that both have.

    The interval is widened, so that all of `comparisons` such intervals hold together.
    """
    differences = [ours[seed] - baseline[seed] for seed in ours if seed in baseline]
    if not differences:
        return None
    mean, std, n = summarise(differences)
    if std is None:
        return Difference(mean, None, n)
    half = _student_t(n, comparisons) * std / math.sqrt(n)
    return Difference(mean, (mean - half, mean + half), n)


def prediction_margin(values: Sequence[float], further_runs: int) -> float:
    """t · s · √(1/n + 1/m): how far the mean of m further runs may lie from the mean of these n."""
    n = len(values)
    return _student_t(n) * float(np.std(values, ddof=1)) * math.sqrt(1 / n + 1 / further_runs)


def mean_best_of(values: Sequence[float], runs: int, direction: str) -> float:
    """Return the best of `runs` values, averaged over every way to choose them."""
    ranked = sorted(values, reverse=direction == "max")
    wins = [math.comb(len(ranked) - 1 - rank, runs - 1) for rank in range(len(ranked))]
    return sum(value * (count / sum(wins)) for value, count in zip(ranked, wins, strict=True))


def _student_t(n: int, comparisons: int = 1) -> float:
    from scipy.special import stdtrit  # scipy.stats takes a second longer to import

    return float(stdtrit(n - 1, 1 - (1 - CONFIDENCE) / (2 * comparisons)))


class Verdict(NamedTuple):
    word: str  # "agrees", "differs", or "none: " and the reason
    ours: float | None = None
    margin: float | None = None


@dataclass(frozen=True, kw_only=True)
class PublishedResult:
    printed: str  # as text, since its digits tell how it was rounded
    source: str
    standing: str
    metric: str = "test/"  # SPLIT/METRIC, as the table file has it
    measure: Measure | None = None  # the table's measure of that metric, once a run has finished
    statistic: str  # in words; the next three fields are parsed from it
    epoch: str | None  # "best", "last" or "median_of_last_10"
    mean_of: int = 1
    best_of: int = 1

    @property
    def citation(self) -> str:
        return f"{self.source}: {STANDINGS[self.standing]}. Statistic: {self.statistic}."

    def compare(self, values: Sequence[float], direction: str) -> Verdict:
        """`values` are the scores of our runs at this result's epoch."""
        if len(values) < (needed := max(MIN_SEEDS_FOR_VERDICT, self.best_of)):
            return Verdict(f"none: needs {needed} seeds")
        ours = mean_best_of(values, self.best_of, direction)
        rounding = 10.0 ** -len(self.printed.partition(".")[2]) / 2
        margin = prediction_margin(values, self.mean_of) + rounding
        if abs(ours - float(self.printed)) > margin:
            return Verdict("differs", ours, margin)
        if margin > MAX_MARGIN:
            return Verdict("none: seeds too far apart")
        return Verdict("agrees", ours, margin)
