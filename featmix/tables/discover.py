"""Tables for any runs: finds the settings that vary, and groups the seeds."""

from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any

from featmix.registry import METHODS
from featmix.tables.results import Flat, RunResult, as_typed, differing, frozen
from featmix.tables.table import Ablation, Cell, Remark, Table, method_remarks

# Conditions that these settings account for, so that a row's label tells them already.
CAUSES = {
    "data": ("dataset.train_size", "dataset.val_fraction", "dataset.train_split"),
    "normalisation": ("dataset.", "backbone."),
    "weights": ("backbone.name", "backbone.depth"),
    "pretraining": ("pretraining.", "backbone."),
}


def discover_tables(runs: Collection[RunResult]) -> list[Table]:
    """One table for each dataset, test split and metric, since only those runs can be compared."""
    kinds: dict[Any, list[RunResult]] = {}
    for run in runs:
        test = run.conditions.get("data.test", "")
        kinds.setdefault((run.dataset, run.metric, test), []).append(run)
    splits = Counter(kind[:2] for kind in kinds)
    tables = []
    for (dataset, metric, test), alike in sorted(kinds.items()):
        cells = _cells(alike)
        notes = [_common_settings(cells)]
        title = dataset if splits[dataset, metric] == 1 else f"{dataset}, test split {test}"
        tables.append(
            Table(title=title, metric=metric, cells=cells, ablations=_plots(cells), notes=notes)
        )
    return tables


def _cells(runs: Sequence[RunResult]) -> list[Cell]:
    groups: dict[Any, list[RunResult]] = {}
    for run in sorted(runs, key=lambda run: run.seed):
        key = (frozen(run.settings), frozen(run.conditions))
        # The same seed twice means that the stages differ, in a way that their folders would tell.
        clash = key in groups and groups[key][-1].seed == run.seed
        groups.setdefault((key, run.hash) if clash else key, []).append(run)
    cells = [Cell("", "", group) for group in groups.values()]
    keys = _varying(cells)
    outer = [key for key in keys if not _is_method_setting(key)]
    inner = [key for key in keys if _is_method_setting(key)]
    cells.sort(key=lambda cell: [_rank(_settings(cell).get(key)) for key in outer + inner])
    _label(cells, keys)

    # Each row is compared with the row without methods that has its other settings.
    plain: dict[Any, list[Cell]] = {}
    conditions = _unexplained_conditions(cells, keys)
    for cell in cells:
        cell.remarks = method_remarks(_settings(cell)["aug"])
        if conditions:
            own = cell.runs[0].conditions
            made_with = (f"{key}={as_typed(own.get(key))}" for key in conditions)
            cell.remarks.append(Remark("conditions", f"Made with {', '.join(made_with)}."))
        if "aug" in keys and _settings(cell)["aug"] == "none":
            plain.setdefault(_levels(cell, outer), []).append(cell)
    for cell in cells:
        ours = frozen(cell.runs[0].conditions)
        cell.baseline = max(
            plain.get(_levels(cell, outer), []) if plain else cells[:1],
            key=lambda other: len(ours & frozen(other.runs[0].conditions)),
            default=None,
        )
    return cells


def _varying(cells: Sequence[Cell]) -> list[str]:
    """Without the settings that are only absent or present along with another: a method's come
    with the method."""
    keys = differing(map(_settings, cells))
    rows = len({_levels(cell, keys) for cell in cells})
    single = [key for key in keys if len({_settings(c).get(key) for c in cells} - {None}) == 1]
    for key in filter(_is_method_setting, single):
        rest = [other for other in keys if other != key]
        if len({_levels(cell, rest) for cell in cells}) == rows:
            keys = rest
    return keys


def _unexplained_conditions(cells: Sequence[Cell], keys: Sequence[str]) -> list[str]:
    """Those that differ between rows, though the rows' settings give no cause."""
    unexplained = []
    for key in differing(cell.runs[0].conditions for cell in cells):
        causes = [each for each in keys if each.startswith(CAUSES.get(key.partition(".")[0], ()))]
        # A method's revision, or its extra data, exists only where the method is used.
        having = [cell for cell in cells if key in cell.runs[0].conditions or key == "weights"]
        if not _follows({cell: cell.runs[0].conditions.get(key) for cell in having}, causes):
            unexplained.append(key)
    return sorted(unexplained)


def _label(cells: Sequence[Cell], keys: list[str]) -> None:
    namesakes: dict[str, list[Cell]] = {}
    for cell in cells:
        cell.row = _in_words(_settings(cell), keys)
        namesakes.setdefault(cell.row, []).append(cell)
    for same in namesakes.values():
        conditions = differing(cell.runs[0].conditions for cell in same)
        for cell in same:
            apart = _in_words(cell.runs[0].conditions, conditions)
            if len(same) > 1 and not conditions:
                apart = f"run={cell.runs[0].hash}"
            cell.row = f"{cell.row} {apart}".strip() or f"aug={_settings(cell)['aug']}"


def _plots(cells: Sequence[Cell], title: str = "") -> list[Ablation]:
    """One plot if one or two factors span all the cells; otherwise a try for each method."""
    factors = varying = _varying(cells)
    for key in reversed(varying):
        # A setting that follows from one other, as lr does from the batch size, is no factor.
        values = {cell: _settings(cell).get(key) for cell in cells}
        if any(_follows(values, [other]) for other in factors if other != key):
            factors = [other for other in factors if other != key]
    methods = dict.fromkeys(_settings(cell)["aug"] for cell in cells)
    own = any(key != "aug" and _is_method_setting(key) for key in varying)
    if len(methods) > 1 and (own or len(factors) > 2):
        return [
            plot
            for aug in methods
            for plot in _plots([c for c in cells if _settings(c)["aug"] == aug], f"aug={aug}")
        ]
    ordered = sorted(cells, key=lambda cell: list(map(_rank, _levels(cell, factors))))
    points = {tuple(map(as_typed, _levels(cell, factors))): cell for cell in ordered}
    drawable = len(factors) in (1, 2) and factors != ["aug"] and len(points) == len(cells)
    if dependent := [key for key in varying if key not in factors]:
        title = f"{title} (also varying: {', '.join(dependent)})".strip()
    return [Ablation(title, factors, points)] if drawable else []


def _follows(values: dict[Cell, Any], keys: Sequence[str]) -> bool:
    """Whether cells that agree in these settings also have one value."""
    pairs = {(_levels(cell, keys), value) for cell, value in values.items()}
    return len(pairs) == len({levels for levels, _ in pairs})


def _common_settings(cells: Sequence[Cell]) -> str:
    varying = differing(map(_settings, cells))
    shown = ("aug", "backbone.name", "backbone.depth", "dataset.train_size", "dataset.test_size")
    keys = [key for key in (*shown, "train.epochs", "train.batch_size") if key not in varying]
    return f"Common to all rows: {_in_words(_settings(cells[0]), keys) or 'the other settings'}."


def _settings(cell: Cell) -> Flat:
    return cell.runs[0].settings


def _levels(cell: Cell, keys: Sequence[str]) -> tuple[Any, ...]:
    return tuple(map(_settings(cell).get, keys))


def _is_method_setting(key: str) -> bool:
    sections = {"aug", *(name for entry in METHODS.values() for name in entry.target.sections)}
    return key.partition(".")[0] in sections or key.startswith("pretraining.aug.")


def _rank(value: Any) -> tuple[int, float, str]:
    """Absent first, then numbers by size, then text."""
    if value in (None, "none"):
        return 0, 0, ""
    return (1, value, "") if isinstance(value, int | float) else (2, 0, as_typed(value))


def _in_words(flat: Flat, keys: Sequence[str]) -> str:
    return " ".join(f"{key}={as_typed(flat[key])}" for key in keys if key in flat)
