"""The best row of a search, and the overrides that train it again."""

import re
import shlex
from collections.abc import Callable, Iterator, Sequence
from dataclasses import fields, replace
from typing import Any

from featmix.registry import METHODS
from featmix.report.measures import MEDIAN, Measure, find_measure
from featmix.report.results import differing, methods_in
from featmix.report.selection import unset_values
from featmix.report.table import BestRow, Cell, Table, conditions_in_words
from featmix.settings import as_typed

# The conditions that an override sets, with its key.
SET_BY = {"precision": "runtime.precision", "batch_split.accumulation": "train.accumulation"}
# Those that follow from settings.
FOLLOWING = ("revisions.", "data.", "normalisation", "pretraining.", "weights")
EARLIER = "pretraining."
GROUP_OF = {"task.name": "task", f"{EARLIER}dataset.name": f"{EARLIER}dataset"}

Overrides = Callable[[Cell, Sequence[Cell]], Sequence[str]]


def best_rows(table: Table, overrides_of: Overrides) -> Iterator[BestRow]:
    """One for each column in which several rows have a validation split, which alone chooses."""
    for column, cells in table.by_column().items():
        if not (measure := _criterion(table, cells)):
            continue
        of_ema = replace(measure, name=f"ema_{measure.name}")
        means = {cell: mean for cell in cells if (mean := cell.mean(measure)) is not None}
        ema_means = {cell: mean for cell in cells if (mean := cell.mean(of_ema)) is not None}
        means |= ema_means
        if len(means) < 2:
            continue
        best = min(means, key=lambda cell: measure.rank(means[cell]))
        text = f"{column}: best" if column else "Best"
        text += f" of {len(means)} rows by {measure.title}"
        if ema_means:
            text += ", of the EMA where there is one"
        if measure.statistic == MEDIAN:
            text += ", median of the last 10 epochs"
        text += f": {best.short}, with {means[best]:.{measure.decimals}f}."
        yield BestRow(text + _unset(list(means)), shlex.join(overrides_of(best, list(means))))


def differing_overrides(best: Cell, rivals: Sequence[Cell]) -> list[str]:
    """What sets a row apart from the others, at full precision and as Hydra reads it."""
    settings = best.settings
    varying = differing(cell.settings for cell in rivals)
    # A search's `backbone=` or `optim=` also set keys in which its options happen to agree.
    groups = tuple(f"{name}." for name in ("backbone", "optim") if f"{name}.name" in varying)
    keys = [key for key in settings if key in varying or key.startswith(groups)]
    overrides = [
        _override(key, settings[key])
        for key in keys
        if not _is_unsearched_default(key, settings[key], rivals) and not _is_inherited(key)
    ]
    # The search's experiment may switch on what the best row has switched off.
    has_start = "weights" in best.conditions or f"{EARLIER}methods" in settings
    unset = unset_values(settings, [key for key in varying if key not in settings], has_start)
    overrides += [_override(key, value) for key, value in unset.items()]
    conditions = differing(cell.conditions for cell in rivals)
    overrides += [
        _override(SET_BY[key], best.conditions[key]) for key in SET_BY if key in conditions
    ]
    if "weights" in conditions:
        weights = best.runs[0].stored.config.get("backbone", {}).get("weights")
        overrides += [_override("backbone.weights", weights)] if weights else []
    return overrides


def _criterion(table: Table, cells: Sequence[Cell]) -> Measure | None:
    """The table's first metric on validation, if it is one to choose by; else the runs' own."""
    first, runs = table.measures[0], [run for cell in cells for run in cell.runs]
    if first.split in ("test", "val") and first.direction:
        return replace(first, split="val")
    return find_measure("val/", runs, first.statistic)


def _unset(rivals: Sequence[Cell]) -> str:
    keys = differing(cell.conditions for cell in rivals)
    keys = [key for key in keys if key not in SET_BY and not key.startswith(FOLLOWING)]
    words = conditions_in_words(keys)
    return f" The rows also differ in {words}, which these overrides do not set." if keys else ""


def _is_unsearched_default(key: str, value: Any, rivals: Sequence[Cell]) -> bool:
    """Whether a method's setting differs only because other rows lack the method."""
    section, _, name = key.rpartition(".")
    method = METHODS.get(section.removeprefix(EARLIER).removeprefix("aug."))
    defaults = {each.name: each.default for each in fields(method.target)} if method else {}
    return defaults.get(name) == value and all(c.settings.get(key, value) == value for c in rivals)


def _is_inherited(key: str) -> bool:
    """A pre-training has the network of the run that builds on it."""
    return key.startswith(f"{EARLIER}backbone.") and not key.endswith((".pretrained", ".freeze"))


def _override(key: str, value: Any) -> str:
    if key in ("aug", f"{EARLIER}methods"):
        names = methods_in(value)
        option = f"[{','.join(names)}]" if len(names) > 1 else value
        return f"{key.replace('methods', 'aug')}={option}"
    if key in GROUP_OF:
        key = GROUP_OF[key]
    elif key.startswith(EARLIER):
        key = f"++{EARLIER}overrides.{key.removeprefix(EARLIER)}"
    elif ".options." in key:
        return f"++{key}={'null' if value == 'null' else _for_hydra(value)}"
    return f"{key}={_for_hydra(value)}"


def _for_hydra(value: Any) -> str:
    if isinstance(value, tuple):
        return f"[{','.join(map(_for_hydra, value))}]"
    if not isinstance(value, str):
        return repr(value) if isinstance(value, float) else as_typed(value)
    is_word = re.fullmatch(r"[a-z_/][\w./-]*", value, re.ASCII | re.IGNORECASE)
    if is_word and value.lower() not in ("null", "true", "false", "inf", "nan"):
        return value
    return '"{}"'.format(value.replace('"', r"\""))
