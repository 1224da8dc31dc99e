"""Labels that stay short and distinct, also for the random values of a search."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from featmix.report.results import Flat
from featmix.settings import as_typed

# A number with more significant digits than people type was drawn or computed.
TYPED_DIGITS, FEWEST_DIGITS, ALL_DIGITS = 6, 3, 17
LONGEST_WITH_WHOLE_KEYS = 40


def short_labels(rows: Sequence[Flat], keys: Sequence[str]) -> tuple[list[str], str]:
    """Returns a label for each row, and a note on what was shortened, if anything was."""
    exact = [tuple(map(row.get, keys)) for row in rows]
    values = rounded(exact)
    notes = ["Labels are rounded; table.csv has the exact values."] * (values != exact)
    labels = [in_words(dict(zip(keys, row, strict=True)), keys) for row in values]
    if max(map(len, labels)) > LONGEST_WITH_WHOLE_KEYS:
        names = _endings(keys)
        labels = [in_words(dict(zip(names, row, strict=True)), names) for row in values]
        if meanings := [f"{a} is {b}" for a, b in zip(names, keys, strict=True) if a != b]:
            notes.insert(0, f"In the labels, {', '.join(meanings)}.")
    return labels, " ".join(notes)


def rounded(values: Sequence[Any]) -> list[Any]:
    """With the fewest digits in each long number that keep different values different."""
    tries = ([_round(each, n) for each in values] for n in range(FEWEST_DIGITS, ALL_DIGITS))
    return next((each for each in tries if len(set(each)) == len(set(values))), list(values))


def is_long(value: Any) -> bool:
    return isinstance(value, float) and float(f"{value:.{TYPED_DIGITS}g}") != value


def in_words(flat: Flat, keys: Sequence[str]) -> str:
    return " ".join(f"{key}={as_typed(flat[key])}" for key in keys if flat.get(key) is not None)


def _round(value: Any, digits: int) -> Any:
    if isinstance(value, tuple):
        return tuple(_round(each, digits) for each in value)
    return float(f"{value:.{digits}g}") if is_long(value) else value


def _endings(keys: Sequence[str]) -> list[str]:
    """Each key's shortest ending that no other has. `backbone.name` becomes `backbone`."""
    parts = [key.removesuffix(".name").split(".") for key in keys]
    endings = [[".".join(each[start:]) for start in reversed(range(len(each)))] for each in parts]
    uses = Counter(ending for listed in endings for ending in listed)
    return [
        next((ending for ending in listed if uses[ending] == 1), key)
        for key, listed in zip(keys, endings, strict=True)
    ]
