"""Filters such as `aug=none,moex`, which choose a table's runs and its baselines."""

import re
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar

from featmix.errors import FeatmixError, did_you_mean
from featmix.report.labels import name_list, path_endings
from featmix.report.recipes import (
    EXTENDS,
    OPTIONAL_KEYS,
    ROOT,
    UNHASHED_KEYS,
    UNHASHED_SECTIONS,
    Flat,
    has_effect,
    is_method_setting,
    methods_in,
    value_order,
)
from featmix.runs.result import is_folder_dataset
from featmix.settings import as_typed, flatten

GROUPS = ("dataset", "backbone", "optim", "task")  # `dataset=` stands for `dataset.name=`
COMMA_OUTSIDE_BRACKETS = re.compile(r",(?![^\[]*\])")

Item = TypeVar("Item")


class Filter(NamedTuple):
    key: str
    values: list[str]  # as typed; one of them must hold

    @classmethod
    def parse(cls, typed: str) -> "Filter":
        key, _, text = (part.strip() for part in typed.partition("="))
        values = [value.strip() for value in COMMA_OUTSIDE_BRACKETS.split(text)]
        if not key or not all(values):
            raise FeatmixError(f"{typed} is not KEY=VALUE, as in aug=moex or optim.lr=0.1,0.2.")
        return cls(f"{key}.name" if key in GROUPS else key, values)

    def __str__(self) -> str:
        return f"{self.key}={','.join(self.values)}"


class Candidate(NamedTuple):
    """A run, or a cell of a table file, as filters see it."""

    settings: Flat
    read_config: Callable[[], dict[str, Any]]  # slow, and needed only for unhashed keys

    def values(self, key: str) -> Sequence[Any]:
        """Return the key's value, or None if it has no effect here.

        Only tags and the names of a dataset's folder have several values.
        """
        if key in self.settings:
            value = self.settings[key]
            if key == "dataset.name" and is_folder_dataset(value) and ROOT in self.settings:
                return [value, *path_endings(self.settings[ROOT])]
            return [value]
        if is_method_setting(key) and not has_effect(key, self.settings):
            return [None]
        if key in UNHASHED_KEYS or key.startswith(UNHASHED_SECTIONS):
            value = flatten(self.read_config()).get(key)
            return (value or [None]) if key == "run.tags" else [value]
        return [OPTIONAL_KEYS.get(key)]

    def matches(self, filters: Sequence[Filter]) -> bool:
        return all(
            any(_spells(typed, key, value) for value in self.values(key) for typed in values)
            for key, values in filters
        )


def select(
    candidates: dict[Item, Candidate], filters: Sequence[Filter], option: str, noun: str = "run"
) -> list[Item]:
    """Return the items that match. A filter that matches nothing is refused as a likely mistake."""
    for key, values in filters:
        found = list(dict.fromkeys(v for one in candidates.values() for v in one.values(key)))
        if found == [None]:
            hint = _known_keys(key, candidates.values())
            raise FeatmixError(f"{option}: no {noun} has {key}.{hint}")
        for typed in values:
            if not any(_spells(typed, key, value) for value in found):
                known = [as_typed(value) for value in sorted(found, key=value_order)]
                raise FeatmixError(
                    f"{option}: no {noun} has {key}={typed}.{did_you_mean(typed, known)} "
                    f"Its values are: {name_list(known)}."
                )
    if chosen := [item for item, candidate in candidates.items() if candidate.matches(filters)]:
        return chosen
    raise FeatmixError(f"{option}: no {noun} has {' and '.join(map(str, filters))} at once.")


def _spells(typed: str, key: str, value: Any) -> bool:
    """Return True if `typed` is the value, as 1e-3 is 0.001 and [moex,cutmix] is cutmix+moex."""
    if key == "aug":
        parts = re.split(r"[+,\s]+", typed.strip("[] "))
        parts += [EXTENDS[part] for part in parts if part in EXTENDS]
        stack = {frozenset(methods_in(part)) for part in value.split("+")}
        return stack == {frozenset(methods_in(part)) for part in parts}
    if isinstance(value, tuple):
        items = [item.strip() for item in typed.strip("[]").split(",") if item.strip()]
        return len(items) == len(value) and all(map(_spells, items, [key] * len(items), value))
    if isinstance(value, str):
        return value in (typed, typed.strip("'\""))
    if value is None or isinstance(value, bool):
        return as_typed(value) == typed.lower()
    with suppress(ValueError):
        return bool(value == (int(typed) if typed.isdecimal() else float(typed)))
    return False


def _known_keys(typed: str, candidates: Collection[Candidate]) -> str:
    keys = {key for candidate in candidates for key in candidate.settings}
    keys |= {key for key in flatten(next(iter(candidates)).read_config()) if key.startswith("run.")}
    keys -= {typed}
    endings = sorted(key for key in keys if key.endswith(f".{typed}"))
    hint = f" Did you mean {endings[0]}?" if endings else did_you_mean(typed, keys)
    return f"{hint} The keys are: {', '.join(sorted(keys))}."
