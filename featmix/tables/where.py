"""`--where KEY=A,B`: chooses runs by their settings."""

import re
from collections.abc import Callable, Iterable
from typing import Any

from featmix.errors import FeatmixError, did_you_mean
from featmix.tables.results import Flat, as_typed

# A comma within brackets belongs to a list.
COMMA = re.compile(r",(?![^\[]*\])")


def where(conditions: Iterable[str], runs: Iterable[Flat]) -> Callable[[Flat], bool]:
    """Return a test of whether settings meet every condition. A condition takes any of its values,
    and `null` for a key that is absent. A key that none of `runs` has is refused."""
    known, tests = set[str]().union(*runs), []
    for condition in conditions:
        key, _, values = (part.strip() for part in condition.partition("="))
        if not key or not values:
            raise FeatmixError(f"--where {condition} must be KEY=VALUE or KEY=A,B.")
        if key not in known:
            raise FeatmixError(f"No run has the setting {key}.{did_you_mean(key, known)}")
        tests.append((key, {_comparable(key, value) for value in COMMA.split(values)}))
    return lambda run: all(_comparable(k, as_typed(run.get(k))) in wanted for k, wanted in tests)


def _comparable(key: str, typed: str) -> Any:
    """1e-3 is 0.001, and the order of methods does not count."""
    typed = typed.strip().strip("'\"")
    if key == "aug":
        return frozenset(re.findall(r"[^\s\[\],+]+", typed))
    if typed.startswith("[") and typed.endswith("]"):
        return tuple(_comparable("", part) for part in COMMA.split(typed[1:-1]))
    try:
        return float(typed)
    except ValueError:
        return typed.lower() if typed.lower() in ("true", "false", "null") else typed
