"""A published result, and whether our runs agree with it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from featmix.report.measures import Measure
from featmix.report.statistics import FEWEST_FOR_VERDICT, mean_best_of, prediction_margin

STANDINGS = {
    "authors": "from the authors",
    "replication": "someone else's run of the authors' code or recipe",
    "second-hand": "from a summary of the paper, and not checked against the paper",
}
# In points. The margin grows with the seeds' spread, so one bad run would agree with any result.
WIDEST_MARGIN = 5
RULE = (
    "A published result agrees if it is within the margin of the same statistic of our runs. The "
    "margin is the 95 % prediction interval from our seeds, t × s × sqrt(1/n + 1/m) for a mean of "
    "m runs (otherwise m = 1), plus half of the result's last digit. "
    f"Within a margin of over {WIDEST_MARGIN} points, there is no verdict."
)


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
    measure: Measure | None = None  # the table's for that metric, once a run has finished
    statistic: str  # in words; the next three say the same
    epoch: str | None  # "best", "last" or "median_of_last_10"
    mean_of: int = 1
    best_of: int = 1

    def compare(self, values: Sequence[float], direction: str) -> Verdict:
        """`values` are our runs' at this result's epoch."""
        if len(values) < (needed := max(FEWEST_FOR_VERDICT, self.best_of)):
            return Verdict(f"none: needs {needed} seeds")
        ours = mean_best_of(values, self.best_of, direction)
        rounding = 10.0 ** -len(self.printed.partition(".")[2]) / 2
        margin = prediction_margin(values, self.mean_of) + rounding
        if abs(ours - float(self.printed)) > margin:
            return Verdict("differs", ours, margin)
        if margin > WIDEST_MARGIN:
            return Verdict("none: seeds too far apart")
        return Verdict("agrees", ours, margin)
