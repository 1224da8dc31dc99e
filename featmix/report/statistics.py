"""Means over seeds, paired differences, and the rule for agreeing with a published result."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

CONFIDENCE = 0.95
# With two runs Student's t is 12.7, and nearly any result would agree.
FEWEST_FOR_VERDICT = 3


class Summary(NamedTuple):
    mean: float
    std: float | None  # the sample's, with n − 1; one run has none
    n: int


class Difference(NamedTuple):
    mean: float
    interval: tuple[float, float] | None  # one pair has none
    pairs: int


def summarise(values: Sequence[float]) -> Summary:
    std = float(np.std(values, ddof=1)) if len(values) > 1 else None
    return Summary(float(np.mean(values)), std, len(values))


def paired_difference(
    ours: Mapping[int, float], baseline: Mapping[int, float]
) -> Difference | None:
    """d̄ ± t · s_d / √n, over the seeds that both have."""
    differences = [ours[seed] - baseline[seed] for seed in ours if seed in baseline]
    if not differences:
        return None
    mean, std, n = summarise(differences)
    if std is None:
        return Difference(mean, None, n)
    half = _student_t(n) * std / math.sqrt(n)
    return Difference(mean, (mean - half, mean + half), n)


def prediction_margin(values: Sequence[float], further_runs: int) -> float:
    """t · s · √(1/n + 1/m): how far the mean of m further runs may lie from the mean of these n."""
    n = len(values)
    return _student_t(n) * float(np.std(values, ddof=1)) * math.sqrt(1 / n + 1 / further_runs)


def mean_best_of(values: Sequence[float], runs: int, direction: str) -> float:
    """The best of `runs` values, averaged over every way to choose them."""
    ranked = sorted(values, reverse=direction == "max")
    wins = [math.comb(len(ranked) - 1 - rank, runs - 1) for rank in range(len(ranked))]
    return sum(value * (count / sum(wins)) for value, count in zip(ranked, wins, strict=True))


def _student_t(n: int) -> float:
    from scipy.special import stdtrit  # scipy.stats takes a second longer to import

    return float(stdtrit(n - 1, (1 + CONFIDENCE) / 2))
