"""Short, distinct names for rows, datasets and files."""

import re
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from itertools import chain, count
from pathlib import PurePosixPath
from typing import Any

from featmix.report.recipes import Flat, values_of
from featmix.settings import as_typed

# A number with more significant digits than people type was drawn or computed.
TYPED_DIGITS, MIN_DIGITS, ALL_DIGITS = 6, 3, 17
MAX_LABEL_WITH_WHOLE_KEYS = 40
MAX_NAMES_IN_MESSAGE = 40


def as_overrides(flat: Flat, keys: Sequence[str]) -> str:
    return " ".join(f"{key}={as_typed(flat[key])}" for key in keys if flat.get(key) is not None)


def short_labels(rows: Sequence[Flat], keys: Sequence[str]) -> tuple[list[str], str]:
    """Return a label for each row, and a note on what was shortened, if anything was."""
    exact = [values_of(row, keys) for row in rows]
    values, notes = rounded(exact), []
    labels = [as_overrides(dict(zip(keys, row, strict=True)), keys) for row in values]
    if max(map(len, labels)) > MAX_LABEL_WITH_WHOLE_KEYS:
        names = _key_endings(keys)
        labels = [as_overrides(dict(zip(names, row, strict=True)), names) for row in values]
        if meanings := [f"{a} is {b}" for a, b in zip(names, keys, strict=True) if a != b]:
            notes.append(f"In the labels, {', '.join(meanings)}.")
    if values != exact:
        notes.append("Labels are rounded; table.csv has the exact values.")
    return labels, " ".join(notes)


def rounded(values: Sequence[Any]) -> list[Any]:
    """Round each long number to the fewest digits that keep different values different."""
    for digits in range(MIN_DIGITS, ALL_DIGITS):
        short = [_round(value, digits) for value in values]
        if len(set(short)) == len(set(values)):
            return short
    return list(values)


def is_long_number(value: Any) -> bool:
    return isinstance(value, float) and float(f"{value:.{TYPED_DIGITS}g}") != value


def _round(value: Any, digits: int) -> Any:
    if isinstance(value, tuple):
        return tuple(_round(item, digits) for item in value)
    return float(f"{value:.{digits}g}") if is_long_number(value) else value


def _key_endings(keys: Sequence[str]) -> list[str]:
    """Return each key's shortest ending that no other key has. `backbone.name` is `backbone`."""
    paths = [key.removesuffix(".name").split(".") for key in keys]
    endings = [[".".join(path[start:]) for start in reversed(range(len(path)))] for path in paths]
    uses = Counter(chain(*endings))
    return [
        next((ending for ending in own if uses[ending] == 1), key)
        for key, own in zip(keys, endings, strict=True)
    ]


def path_endings(root: str) -> list[str]:
    """Return the names that a folder can go by, the shortest first."""
    parts = PurePosixPath(root).parts
    return [str(PurePosixPath(*parts[start:])) for start in reversed(range(len(parts)))] or [root]


def folder_names(seen: Iterable[tuple[str, Hashable]]) -> dict[str, str]:
    """Name each dataset folder by the shortest end of its path that no other dataset shares.

    `seen` holds each run's dataset.root, with its data's fingerprint or None if that is unknown.
    """
    data: dict[str, set[Hashable]] = {}
    for root, fingerprint in seen:
        data.setdefault(root, set()).update({fingerprint} - {None})
    endings, names = {root: path_endings(root) for root in data}, {}
    for root, own in endings.items():
        others = (other for other in data if other != root and not data[other] & data[root])
        taken = {ending for other in others for ending in endings[other]}
        names[root] = next((ending for ending in own if ending not in taken), root)
    return names


def unique_slug(text: str, taken: set[str]) -> str:
    """Return a name for a file or a LaTeX label, and add it to `taken`. Some disks ignore case."""
    slug = re.sub(r"[^A-Za-z0-9_]+", "-", text)[:60].strip("-") or "runs"
    tries = chain([slug], (f"{slug}-{number}" for number in count(2)))
    name = next(name for name in tries if name.lower() not in taken)
    taken.add(name.lower())
    return name


def name_list(names: Sequence[str]) -> str:
    """Join names for a message, but not so many that they bury it."""
    more = len(names) - MAX_NAMES_IN_MESSAGE
    return ", ".join(names[:MAX_NAMES_IN_MESSAGE]) + (f" and {more:,} more" if more > 0 else "")


def sections_in_words(keys: Iterable[str]) -> str:
    return " and ".join(sorted({key.partition(".")[0].replace("_", " ") for key in keys}))
