"""The jobs that a sweep's overrides stand for."""

import math
import random
from collections.abc import Sequence
from itertools import product
from typing import Any

from hydra.core.override_parser.types import Glob, IntervalSweep, Override, RangeSweep

from featmix.config.overrides import parse
from featmix.errors import FeatmixError

MOST_JOBS = 10_000
MOST_CHECKED_CHOICES = 32


def count_values(override: Override) -> float:
    """Without listing a range, which may hold any number of them."""
    if isinstance(value := override.value(), RangeSweep):
        assert value.start is not None and value.stop is not None
        try:
            return max(0, math.ceil((value.stop - value.start) / value.step))
        except (ArithmeticError, ValueError):  # a step of 0, or an end that is not finite
            return math.inf
    return len(list(override.sweep_iterator())) if override.is_discrete_sweep() else 1


def refuse_too_many(jobs: float) -> None:
    if jobs > MOST_JOBS:
        count = f"{jobs:,.0f}" if jobs < 1e15 else "endlessly many"
        raise FeatmixError(
            f"This sweep has {count} jobs, and the limit is {MOST_JOBS:,}. Sweep fewer values, or "
            "search with hydra/sweeper=optuna."
        )


def grid_jobs(overrides: Sequence[str], config_loader: Any = None) -> list[list[str]]:
    """The overrides of each job of a grid, in Hydra's order."""
    by_key = _by_key(overrides, config_loader)
    for override in by_key:
        if override.is_interval_sweep():
            raise FeatmixError(
                f"{override.input_line} needs a search. Add hydra/sweeper=optuna, or list values."
            )
        if not count_values(override):
            raise FeatmixError(f"{override.input_line} has no values.")
    refuse_too_many(math.prod(map(count_values, by_key)))
    return [list(job) for job in product(*map(_lines, by_key))]


def search_jobs(overrides: Sequence[str]) -> tuple[list[list[str]], bool]:
    """A few jobs to check a search by, and whether they hold every combination of its choices.

    Each combination comes with all ranges at their start, and with all at their end.
    """
    by_key = _by_key(overrides)
    for override in by_key:
        _refuse_unsearchable(override)
    ranges = [each for each in by_key if each.is_range_sweep() or each.is_interval_sweep()]
    choices = [_lines(each) for each in by_key if each not in ranges]
    complete = math.prod(map(len, choices)) <= MOST_CHECKED_CHOICES
    if complete:
        combinations = list(product(*choices))
    else:
        draw = random.Random(0).choice
        combinations = [tuple(map(draw, choices)) for _ in range(MOST_CHECKED_CHOICES)]
    ends = list(zip(*map(_ends, ranges), strict=True)) or [()]
    return [[*combination, *end] for combination in combinations for end in ends], complete


def _refuse_unsearchable(override: Override) -> None:
    sweep, line = override.value(), override.input_line
    if isinstance(sweep, Glob):
        raise FeatmixError(f"A search cannot expand {line}. List the options.")
    if isinstance(sweep, RangeSweep) and sweep.shuffle and count_values(override) > MOST_JOBS:
        raise FeatmixError(f"{line} lists more than the limit of {MOST_JOBS:,}. Drop shuffle().")
    if isinstance(sweep, IntervalSweep):
        assert sweep.start is not None and sweep.end is not None
        if sweep.start > sweep.end:
            raise FeatmixError(f"{line} has no values. Put the lower end first.")
        if "log" in sweep.tags and sweep.start <= 0:
            raise FeatmixError(f"{line} is on a log scale, so it must start above 0.")


def _by_key(overrides: Sequence[str], config_loader: Any = None) -> list[Override]:
    """The last override of each key."""
    return list({each.get_key_element(): each for each in parse(overrides, config_loader)}.values())


def _lines(override: Override) -> list[str]:
    if not override.is_sweep_override():
        return [str(override.input_line)]
    return [f"{override.get_key_element()}={each}" for each in override.sweep_string_iterator()]


def _ends(override: Override) -> list[str]:
    sweep: Any = override.value()
    if isinstance(sweep, IntervalSweep):
        start: Any = sweep.start
        end: Any = sweep.end
        if isinstance(start, float):  # no draw falls on an end, which a setting may exclude
            start, end = math.nextafter(start, end), math.nextafter(end, start)
    elif 0 < (count := count_values(override)) < math.inf:
        start, end = sweep.start, sweep.start + (count - 1) * sweep.step
        end = round(end, 12)
    else:
        raise FeatmixError(f"{override.input_line} has no values, or no end.")
    return [f"{override.get_key_element()}={value}" for value in (start, end)]
