"""A command line's overrides: whether each has an effect, and the jobs that a sweep makes."""

import math
import random
import re
from collections.abc import Iterable, Sequence
from itertools import accumulate, product
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import (
    Glob,
    IntervalSweep,
    Override,
    Quote,
    QuotedString,
    RangeSweep,
)

from featmix.config.errors import GROUPS, plain_config_errors
from featmix.config.options import text_keys
from featmix.config.schema import Config
from featmix.errors import FeatmixError
from featmix.yaml_files import MAX_LEVELS

STACKING = " Methods stack as a list: 'aug=[cutmix,moex]'."
# Hydra's other settings are about its output folders and log files, which a run does not use.
USED_OF_HYDRA = (
    *("hydra/launcher", "hydra/sweeper", "hydra.launcher", "hydra.sweeper", "hydra.mode"),
    *("hydra.searchpath", "hydra.job.env_"),
)
# One value of a list or a sweep: quoted, an interpolation, or bare.
VALUE = re.compile(r"""'[^']*'|"[^"]*"|[^,\[\]()]*\$\{.*\}[^,\[\]()]*|[^,\[\]()'"]+""")
NUMBER_OR_BOOLEAN = re.compile(r"[+-]?([\d_.]+(e[+-]?[\d_]+)?|inf|nan)|true|false", re.IGNORECASE)


def parse(overrides: Sequence[str], config_loader: Any = None) -> list[Override]:
    """A loader is needed only to expand `glob()`."""
    for line in overrides:
        levels = accumulate((letter in "[{(") - (letter in "]})") for letter in line)
        if max(levels, default=0) > MAX_LEVELS:
            raise FeatmixError(
                f"{line:.40}… is nested too deeply. The limit is {MAX_LEVELS} levels."
            )
    with plain_config_errors():
        return OverridesParser.create(config_loader).parse_overrides(list(overrides))


def quoted(text: str) -> str:
    return QuotedString(text, Quote.single).with_quotes()


def keeping_text(overrides: Sequence[str]) -> list[str]:
    """Put quotes around the values of text settings that Hydra would read as numbers."""
    lines, keys = [], text_keys()
    for line in overrides:
        key, equals, value = line.partition("=")
        if key.lstrip("+").removeprefix("pretraining.overrides.") in keys:
            value = VALUE.sub(lambda found: _quoted_if_number(found[0]), value)
        lines.append(key + equals + value)
    return lines


def _quoted_if_number(value: str) -> str:
    # A plain whole number comes back as it was typed, and `range()` needs it bare.
    is_plain = re.fullmatch(r"0|[1-9]\d*", text := value.strip())
    return f"'{text}'" if NUMBER_OR_BOOLEAN.fullmatch(text) and not is_plain else value


def refuse_ignored(overrides: Sequence[str]) -> None:
    """Refuse the overrides that Hydra would ignore. Call it before anything is composed."""
    parsed = parse(overrides)
    last = {override.get_key_element(): override.input_line for override in parsed}
    for override in parsed:
        key, line = override.key_or_group, override.input_line
        if override.is_hydra_override() and not key.startswith(USED_OF_HYDRA):
            raise FeatmixError(
                f"{line} would have no effect on a run. Choose the runs' folder with run.root, "
                "and name a run with run.name."
            )
        if override.is_hydra_override() and override.is_sweep_override():
            raise FeatmixError(f"{line} has several values, and a sweep has one {key}.")
        # The later of two overrides wins, but here the user may expect to get both.
        winner = last[override.get_key_element()]
        adds_up = key in ("aug", "experiment") or override.is_sweep_override()
        if adds_up and line not in (winner, "aug=none"):
            advice = STACKING if key == "aug" else ""
            raise FeatmixError(f"{winner} would replace {line}. Keep one.{advice}")


def refuse_added_option(overrides: Sequence[str]) -> None:
    """Beside aug=cutmix, Hydra drops +aug=moex without a word."""
    lines = {line.partition("=")[0]: line for line in overrides}
    for group in GROUPS:
        chosen, added = lines.get(group), lines.get(f"+{group}")
        if chosen and added and added != f"+{chosen}":
            raise FeatmixError(
                f"{chosen} and {added} both choose the {group}. Keep one, without the +."
                + (STACKING if group == "aug" else "")
            )


def refuse_unused(overrides: Sequence[str], configs: Iterable[Config]) -> None:
    """Refuse a typed override that has no effect on any job of the command."""
    inactive_by_job = [config.inactive_keys() for config in configs]
    for override in parse(overrides):
        reasons = [_reason(override.key_or_group, inactive) for inactive in inactive_by_job]
        if reasons and all(reasons):
            raise FeatmixError(f"{override.input_line} would have no effect: {reasons[0]}.")


def _reason(key: str, inactive: dict[str, str]) -> str | None:
    found = (why for name, why in inactive.items() if key == name or key.startswith(f"{name}."))
    return next(found, None)


MAX_JOBS = 10_000
MAX_CHECKED_CHOICES = 32


def count_values(override: Override) -> float:
    """Count without listing a range, which may hold any number of values."""
    if isinstance(value := override.value(), RangeSweep):
        assert value.start is not None and value.stop is not None
        try:
            return max(0, math.ceil((value.stop - value.start) / value.step))
        except (ArithmeticError, ValueError):  # a step of 0, or an end that is not finite
            return math.inf
    return len(list(override.sweep_iterator())) if override.is_discrete_sweep() else 1


def refuse_too_many(jobs: float) -> None:
    if jobs > MAX_JOBS:
        count = f"{jobs:,.0f}" if jobs < 1e15 else "endlessly many"
        raise FeatmixError(
            f"This sweep has {count} jobs, and the limit is {MAX_JOBS:,}. Sweep fewer values, or "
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
    ranges = [item for item in by_key if item.is_range_sweep() or item.is_interval_sweep()]
    choices = [_lines(item) for item in by_key if item not in ranges]
    complete = math.prod(map(len, choices)) <= MAX_CHECKED_CHOICES
    if complete:
        combinations = list(product(*choices))
    else:
        draw = random.Random(0).choice
        combinations = [tuple(map(draw, choices)) for _ in range(MAX_CHECKED_CHOICES)]
    ends = list(zip(*map(_ends, ranges), strict=True)) or [()]
    return [[*combination, *end] for combination in combinations for end in ends], complete


def _refuse_unsearchable(override: Override) -> None:
    sweep, line = override.value(), override.input_line
    if isinstance(sweep, Glob):
        raise FeatmixError(f"A search cannot expand {line}. List the options.")
    if isinstance(sweep, RangeSweep) and sweep.shuffle and count_values(override) > MAX_JOBS:
        raise FeatmixError(f"{line} lists more than the limit of {MAX_JOBS:,}. Drop shuffle().")
    if isinstance(sweep, IntervalSweep):
        assert sweep.start is not None and sweep.end is not None
        if sweep.start > sweep.end:
            raise FeatmixError(f"{line} has no values. Put the lower end first.")
        if "log" in sweep.tags and sweep.start <= 0:
            raise FeatmixError(f"{line} is on a log scale, so it must start above 0.")


def _by_key(overrides: Sequence[str], config_loader: Any = None) -> list[Override]:
    """The last override of each key."""
    return list({item.get_key_element(): item for item in parse(overrides, config_loader)}.values())


def _lines(override: Override) -> list[str]:
    if not override.is_sweep_override():
        return [str(override.input_line)]
    return [f"{override.get_key_element()}={value}" for value in override.sweep_string_iterator()]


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
