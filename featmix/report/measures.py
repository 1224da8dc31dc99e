"""What a column shows: one metric on one split, read from a run's epochs or its kept scores."""

import math
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import numpy as np

from featmix.errors import FeatmixError, did_you_mean
from featmix.report.labels import name_list
from featmix.report.results import FinishedRun

LAST, BEST, MEDIAN = "last", "best", "median_of_last_10"
MEDIAN_EPOCHS = 10
STATISTICS = {LAST: "Last epoch", MEDIAN: "Median of last 10"}
# The splits that training records. Any other is a test set of `featmix eval`.
EPOCH_SPLITS = {"test": "test", "val": "validation", "train": "training"}
# The metrics whose titles do not follow from their names.
TITLES = {
    "bleu": "tokenised BLEU",
    "map07": "11-point mAP at IoU 0.5 (%)",
    "mce": "mCE (%)",
    "macro_f1": "macro F1 (%)",
    "roc_auc": "ROC AUC (%)",
}
# For metrics whose direction no file states. The first match counts.
DIRECTIONS = {
    r"^map_correlation$": "min",  # Here "map" is a feature map.
    r"^m?ap\d*(_|$)": "max",
    r"(^|_)(error|loss|nll|ece|mce|perplexity)(_|$)": "min",
    r"(^|_)(accuracy|acc|precision|recall|f1|auc|m?iou|per_second)(_|$)": "max",
}


@dataclass(frozen=True)
class Measure:
    split: str
    name: str
    direction: str  # "min", "max", or "" where it is not known
    statistic: str = LAST
    decimals: int = 2

    @property
    def title(self) -> str:
        return f"{EPOCH_SPLITS.get(self.split, self.split)} {metric_in_words(self.name)}"

    @property
    def has_epochs(self) -> bool:
        return self.split in EPOCH_SPLITS

    @property
    def of_ema(self) -> "Measure":
        """The same measure of the averaged weights. Training metrics have no such form."""
        if not self.has_epochs:
            return self if "@" in self.split else replace(self, split=f"{self.split}@ema")
        name = f"ema_{self.name.removeprefix('ema_')}"
        return self if self.split == "train" else replace(self, name=name)

    def value(self, run: FinishedRun, statistic: str = "") -> float | None:
        """Return the run's value, or None. `statistic` replaces the measure's own."""
        statistic = statistic or self.statistic
        if statistic == MEDIAN:
            late = self.late_values(run)
            return float(np.median(late)) if len(late) else None
        recorded = _recorded(run, self.split, statistic)
        source = _recorded_name(self.name, recorded, run)
        if source is None or not math.isfinite(value := recorded[source]):
            return None
        return value if source == self.name else 100 - value

    def curve(self, run: FinishedRun) -> tuple[np.ndarray, np.ndarray]:
        """Return the epochs in which the metric was recorded, and its values."""
        recorded = run.history.get(self.split, {})
        if (source := _recorded_name(self.name, recorded, run)) is None:
            return np.empty(0), np.empty(0)
        values = recorded[source] if source == self.name else 100 - recorded[source]
        return run.history_epochs[np.isfinite(values)], values[np.isfinite(values)]

    def late_values(self, run: FinishedRun) -> np.ndarray:
        """Return the values of the last ten epochs, as far as those were scored."""
        epochs, values = self.curve(run)
        return values[epochs > run.epochs - MEDIAN_EPOCHS]

    def is_uneven(self, run: FinishedRun) -> bool:
        """Return True if the classes that were scored differ much in size."""
        if self.has_epochs:
            return self.split in run.result.uneven_splits
        return run.scores(self.split).has_uneven_classes

    def unscored_samples(self, run: FinishedRun) -> int:
        """Count the samples that were not scored, because the weights had been trained on them."""
        if self.has_epochs:
            return run.result.left_out.get(self.split, 0)
        return run.scores(self.split).left_out

    def rank(self, value: float | None) -> float:
        """A sort key that puts the best value first, and a missing one last."""
        return math.inf if value is None else -value if self.direction == "max" else value


def find_measure(
    asked: str, runs: Sequence[FinishedRun], statistic: str = LAST, decimals: int | None = None
) -> Measure | None:
    """Return the measure for `SPLIT/NAME`, or None if no run has recorded it.

    `:min` or `:max` may follow. An empty NAME means the runs' own metric.
    """
    split, name, direction = parse_measure(asked)
    for run in runs:
        own = name or run.metric.name
        if source := _recorded_name(own, _recorded(run, split), run):
            usual_decimals = 3 if own.endswith("loss") else 2
            return Measure(
                split,
                own,
                direction or (_direction(run, split, own) if source == own else "max"),
                statistic if split in EPOCH_SPLITS else LAST,
                usual_decimals if decimals is None else decimals,
            )
    return None


def parse_measure(asked: str) -> tuple[str, str, str]:
    """Return the split, the name and the direction; the last two may be empty."""
    split, _, name = asked.partition("/")
    plain, _, direction = name.rpartition(":")
    return (split, plain, direction) if direction in ("min", "max") and plain else (split, name, "")


def not_recorded(asked: str, runs: Sequence[FinishedRun]) -> FeatmixError:
    """Return the error for a measure that no run has. It lists what the runs do have."""
    split, name, _ = parse_measure(asked)
    splits = sorted({own for run in runs for own in (*run.values[LAST], *run.scored_names)})
    if split not in splits:
        advice = {"val": "Train with dataset.val_fraction=0.1 for it."}.get(
            split, "`featmix eval` adds other test sets."
        )
        return FeatmixError(
            f"No run has the split {split}.{did_you_mean(split, splits)} "
            f"The splits are: {name_list(splits)}. {advice}"
        )
    names = sorted({metric for run in runs for metric in _recorded(run, split)})
    own = runs[0].metric.name
    name = name or own
    elsewhere = [f"{other}/{name}" for other in splits if find_measure(f"{other}/{name}", runs)]
    hint = f" Did you mean {elsewhere[0]}?" if elsewhere else did_you_mean(name, names)
    return FeatmixError(
        f"No run has the metric {name} on the split {split}.{hint} The runs are scored by {own}, "
        f"and that split has: {name_list(names)}."
    )


def check_metric(asked: str, own: str, others: Collection[str], dataset: str) -> None:
    """Before training, refuse a test or validation metric that the task does not compute."""
    split, name, _ = parse_measure(asked)
    name, known = name.removeprefix("ema_"), sorted({own, *others})
    if split in ("test", "val") and name and not {name, _error_of(name, own)} & set(known):
        raise FeatmixError(
            f"The table's metric is {name}, but {dataset} is scored by {own}."
            f"{did_you_mean(name, known)} Its metrics are: {name_list(known)}."
        )


def metric_in_words(name: str) -> str:
    if name.startswith("ema_"):
        return f"EMA {metric_in_words(name.removeprefix('ema_'))}"
    if name in TITLES:
        return TITLES[name]
    words = name.replace("top1_", "top-1 ").replace("top5_", "top-5 ").replace("_", " ")
    return f"{words} (%)" if name.endswith(("_error", "_accuracy")) else words


def _recorded(run: FinishedRun, split: str, epoch: str = LAST) -> dict[str, float]:
    if split in EPOCH_SPLITS:
        return run.values[epoch].get(split, {})
    kept = run.scores(split).metrics if epoch == LAST else {}
    return {name: value for name, value in kept.items() if value is not None}


def _recorded_name(name: str, recorded: Collection[str], run: FinishedRun) -> str | None:
    """Return `name` if it is recorded, or else the error from which that accuracy follows."""
    source = name if name in recorded else _error_of(name, run.metric.name)
    return source if source in recorded else None


def _error_of(accuracy: str, own: str) -> str:
    """Only a share of wrong answers has an accuracy; a calibration error has none."""
    error = accuracy.replace("_accuracy", "_error")
    return error if re.fullmatch(rf"(ema_)?(top\d+_error|{re.escape(own)})", error) else accuracy


def _direction(run: FinishedRun, split: str, name: str) -> str:
    if split not in EPOCH_SPLITS and name in run.scores(split).directions:
        return run.scores(split).directions[name]
    if (name := name.removeprefix("ema_")) == run.metric.name:
        return run.metric.direction
    return next((way for words, way in DIRECTIONS.items() if re.search(words, name.lower())), "")
