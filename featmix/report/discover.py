"""Tables for any runs: finds the settings that vary, and groups the seeds."""

from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any

from featmix.report.arrange import most_alike
from featmix.report.dataset_names import folder_names
from featmix.report.labels import in_words, is_long, rounded, short_labels
from featmix.report.results import Flat, RunResult, differing, frozen, methods_in
from featmix.report.selection import is_method_setting, rank
from featmix.report.table import Ablation, Cell, Remark, Table, method_remarks
from featmix.settings import as_typed

FEWEST_DRAWS = 4  # fewer long numbers are a grid's, such as 0.30000000000000004
# Conditions that these settings account for, so that a row's label tells them already.
CAUSES = {
    "data": (
        *("dataset.train_size", "dataset.val_fraction", "dataset.train_split"),
        *("dataset.imbalance", "dataset.group_column"),
    ),
    "normalisation": ("dataset.", "backbone."),
    "weights": ("backbone.name", "backbone.depth"),
    "suited_settings": ("backbone.",),
    "pretraining": ("pretraining.", "backbone."),
}


def discover_tables(runs: Collection[RunResult]) -> list[Table]:
    """One table for each dataset, test split and metric, since only those runs can be compared."""
    kinds: dict[Any, list[RunResult]] = {}
    for run in runs:
        test = run.conditions.get("data.test", "")
        kinds.setdefault((run.dataset, run.metric, test), []).append(run)
    names = _dataset_names(kinds)
    splits = Counter((names[kind], kind[1]) for kind in kinds)
    tables = []
    for kind in sorted(kinds, key=lambda kind: (names[kind], kind)):
        dataset, (_, metric, test) = names[kind], kind
        cells = _cells(kinds[kind])
        keys = _varying(cells)
        notes = list(filter(None, [_common_settings(cells), _label(cells, keys)]))
        title = dataset if splits[dataset, metric] == 1 else f"{dataset}, test split {test}"
        table = Table(title=title, cells=cells, notes=notes)
        if any(_is_drawn_at_random(cells, key) for key in keys):
            table.searched = keys
        else:
            table.ablations = _plots(cells)
        tables.append(table)
    return tables


def _dataset_names(kinds: dict[Any, list[RunResult]]) -> dict[Any, str]:
    """An own dataset is called by its folder's name. Folders with the same test images share a
    table."""
    roots = {kind: {r.dataset_root for r in runs if r.dataset_root} for kind, runs in kinds.items()}
    names = folder_names((root, kind[2]) for kind in kinds for root in roots[kind])
    return {
        kind: " and ".join(sorted({names[root] for root in roots[kind]})) or kind[0]
        for kind in kinds
    }


def _cells(runs: Sequence[RunResult]) -> list[Cell]:
    groups: dict[Any, list[RunResult]] = {}
    for run in sorted(runs, key=lambda run: run.seed):
        key = (frozen(run.settings), frozen(run.conditions))
        # The same seed twice means that the stages differ, in a way that their folders would tell.
        clash = key in groups and groups[key][-1].seed == run.seed
        groups.setdefault((key, run.hash) if clash else key, []).append(run)
    cells = [Cell("", "", group, group[0].settings) for group in groups.values()]
    keys = _varying(cells)
    outer = [key for key in keys if not is_method_setting(key)]
    inner = [key for key in keys if is_method_setting(key)]
    cells.sort(key=lambda cell: [rank(cell.settings.get(key)) for key in outer + inner])

    # Each row is compared with the row without methods that has its other settings.
    plain: dict[Any, list[Cell]] = {}
    conditions = _unexplained_conditions(cells, keys)
    for cell in cells:
        cell.remarks = method_remarks(cell.settings)
        if conditions:
            own = cell.conditions
            made_with = (f"{key}={as_typed(own.get(key))}" for key in conditions)
            cell.remarks.append(Remark("conditions", f"Made with {', '.join(made_with)}."))
        if "aug" in keys and cell.settings["aug"] == "none":
            plain.setdefault(cell.levels(outer), []).append(cell)
    for cell in cells:
        others = plain.get(cell.levels(outer), []) if plain else cells[:1]
        cell.baseline = most_alike(cell, others)
    return cells


def _varying(cells: Sequence[Cell]) -> list[str]:
    """The settings in which rows differ. A method's are compared among the rows that use it."""
    return [
        key
        for key in differing(cell.settings for cell in cells)
        if len({cell.settings.get(key) for cell in cells if _applies(key, cell.settings)}) > 1
    ]


def _applies(key: str, settings: Flat) -> bool:
    """Return False for a setting of a method that the row does not use."""
    if key in settings or not is_method_setting(key):
        return True
    match key.split("."):
        case ["aug", method, *_]:
            return method in methods_in(settings["aug"])
        case ["pretraining", "aug", method, *_]:
            return method in methods_in(settings.get("pretraining.methods", ""))
    section = key.partition(".")[0]  # one that a method brings for its stages
    return any(other.startswith(f"{section}.") for other in settings)


def _unexplained_conditions(cells: Sequence[Cell], keys: Sequence[str]) -> list[str]:
    """Those that differ between rows, though the rows' settings give no cause."""
    unexplained = []
    for key in differing(cell.conditions for cell in cells):
        causes = [each for each in keys if each.startswith(CAUSES.get(key.partition(".")[0], ()))]
        # A method's revision, or its extra data, exists only where the method is used.
        having = [cell for cell in cells if key in cell.conditions or key == "weights"]
        if not _follows({cell: cell.conditions.get(key) for cell in having}, causes):
            unexplained.append(key)
    return sorted(unexplained)


def _label(cells: Sequence[Cell], keys: list[str]) -> str:
    """Returns a note on how the labels were shortened, if they were."""
    labels, note = short_labels([cell.settings for cell in cells], keys)
    namesakes: dict[str, list[Cell]] = {}
    for cell, label in zip(cells, labels, strict=True):
        cell.row, cell.short_row = in_words(cell.settings, keys), label
        namesakes.setdefault(cell.row, []).append(cell)
    for same in namesakes.values():
        conditions = differing(cell.conditions for cell in same)
        for cell in same:
            apart = in_words(cell.conditions, conditions)
            if len(same) > 1 and not conditions:
                apart = f"run={cell.runs[0].hash}"
            cell.row = f"{cell.row} {apart}".strip() or f"aug={cell.settings['aug']}"
            cell.short_row = f"{cell.short_row} {apart}".strip()
    return note


def _is_drawn_at_random(cells: Sequence[Cell], key: str) -> bool:
    """Whether most rows that have the setting have a long number of their own for it."""
    values = [cell.settings[key] for cell in cells if key in cell.settings]
    return len(set(filter(is_long, values))) >= max(FEWEST_DRAWS, len(values) * 0.6)


def _plots(cells: Sequence[Cell], title: str = "") -> list[Ablation]:
    """One plot if one or two factors span all the cells; otherwise a try for each method."""
    factors = varying = _varying(cells)
    for key in reversed(varying):
        # A setting that follows from one other, as lr does from the batch size, is no factor.
        values = {cell: cell.settings.get(key) for cell in cells}
        if any(_follows(values, [other]) for other in factors if other != key):
            factors = [other for other in factors if other != key]
    methods = dict.fromkeys(cell.settings["aug"] for cell in cells)
    own = any(key != "aug" and is_method_setting(key) for key in varying)
    if len(methods) > 1 and (own or len(factors) > 2):
        return [
            plot
            for aug in methods
            for plot in _plots([c for c in cells if c.settings["aug"] == aug], f"aug={aug}")
        ]
    ordered = sorted(cells, key=lambda cell: list(map(rank, cell.levels(factors))))
    ticks = [map(as_typed, rounded([c.settings.get(key) for c in ordered])) for key in factors]
    points = dict(zip(zip(*ticks, strict=True), ordered, strict=False))
    drawable = len(factors) in (1, 2) and factors != ["aug"] and len(points) == len(cells)
    if dependent := [key for key in varying if key not in factors]:
        title = f"{title} (also varying: {', '.join(dependent)})".strip()
    return [Ablation(title, factors, points)] if drawable else []


def _follows(values: dict[Cell, Any], keys: Sequence[str]) -> bool:
    """Whether cells that agree in these settings also have one value."""
    pairs = {(cell.levels(keys), value) for cell, value in values.items()}
    return len(pairs) == len({levels for levels, _ in pairs})


def _common_settings(cells: Sequence[Cell]) -> str:
    varying = differing(cell.settings for cell in cells)
    shown = ("aug", "backbone.name", "backbone.depth", "dataset.train_size", "dataset.test_size")
    keys = [key for key in (*shown, "train.epochs", "train.batch_size") if key not in varying]
    return f"Common to all rows: {in_words(cells[0].settings, keys) or 'the other settings'}."
