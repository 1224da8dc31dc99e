"""How a table is shown: the options that `featmix report` and table files share."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import cycle
from typing import Any

from featmix.errors import FeatmixError, did_you_mean
from featmix.report.measures import LAST, STATISTICS
from featmix.report.selection import Condition, parse_condition

MOST_DECIMALS = 8


@dataclass(frozen=True, kw_only=True)
class View:
    metric: Sequence[str] = ()  # none means the runs' own
    split: Sequence[str] = ()  # none means "test"
    statistic: str = LAST
    where: Sequence[Condition] = ()
    baseline: Sequence[Condition] = ()
    sort: bool = False
    decimals: Sequence[int] = ()  # one for all metrics, or one for each
    label: str = ""
    is_metric_typed: bool = False  # on the command line; then no other metric is added

    def columns(self) -> dict[str, int | None]:
        """Each `SPLIT/METRIC` that is asked for, with its decimals."""
        metrics = self.metric or [""]
        if len(self.decimals) not in (0, 1, len(metrics)):
            raise FeatmixError(
                f"There are {len(self.decimals)} decimals for {len(metrics)} metrics. "
                "Give one number, or one for each metric."
            )
        decimals: Sequence[int | None] = self.decimals or [None]
        return {
            metric if "/" in metric else f"{split}/{metric}": places
            for metric, places in zip(metrics, cycle(decimals))
            for split in self.split or ["test"]
        }


def _names(typed: Sequence[str]) -> list[str]:
    names = [name.strip() for text in typed for name in text.split(",") if name.strip()]
    if typed and not names:
        raise FeatmixError("it is empty. Is a shell variable unset?")
    return names


def _statistic(typed: Sequence[str]) -> str:
    if (name := typed[-1].lower()) not in STATISTICS:
        raise FeatmixError(
            f"{name} is not a statistic.{did_you_mean(name, STATISTICS)} "
            f"The statistics are: {', '.join(STATISTICS)}."
        )
    return name


def _conditions(typed: Sequence[str]) -> list[Condition]:
    """One text may hold several, with spaces between them."""
    parts = [part for text in typed for part in re.split(r"\s+(?=[\w.]+=)", text)]
    return list(map(parse_condition, parts))


def _baseline(typed: Sequence[str]) -> list[Condition]:
    for condition in (conditions := _conditions(typed)):
        if len(condition.values) > 1 or condition.key == "seed":
            raise FeatmixError(f"{condition} must give one value of a setting, as in aug=mixup.")
    return conditions


def _decimals(typed: Sequence[str]) -> list[int]:
    names = _names(typed)
    if not set(names) <= set(map(str, range(MOST_DECIMALS + 1))):
        raise FeatmixError(f"decimals are whole numbers from 0 to {MOST_DECIMALS}.")
    return list(map(int, names))


def _label(typed: Sequence[str]) -> str:
    if not re.fullmatch(r"[\w:./+-]+", typed[-1], re.ASCII):
        raise FeatmixError("a LaTeX label has letters, digits and _ : . / + -, as in tab:main.")
    return typed[-1]


# For each option that takes a value: from what was typed, once or several times, to that value.
PARSERS: dict[str, Callable[[Sequence[str]], Any]] = {
    "metric": _names,
    "split": _names,
    "statistic": _statistic,
    "where": _conditions,
    "baseline": _baseline,
    "decimals": _decimals,
    "label": _label,
}
