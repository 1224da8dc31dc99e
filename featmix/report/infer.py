"""Infers a `TableSpec` from any runs: finds the settings that vary, and groups the seeds."""

import re
from collections import Counter
from collections.abc import Collection, Hashable, Sequence
from typing import Any

from featmix.report.labels import as_overrides, folder_names, is_long_number, rounded, short_labels
from featmix.report.options import TableOptions
from featmix.report.recipes import (
    OPTIONAL_KEYS,
    ROOT,
    SET_BY_OVERRIDE,
    WEIGHTS,
    Flat,
    differing,
    frozen,
    has_effect,
    is_method_setting,
    methods_in,
    uses_method_of,
    value_order,
    values_of,
)
from featmix.report.results import FinishedRun, LeftOut, states_of
from featmix.report.selection import Candidate, Filter, select
from featmix.report.table import Ablation, Cell, CellSpec, Remark, TableSpec
from featmix.settings import as_typed, flatten

MIN_RANDOM_VALUES = 4  # Fewer long numbers may be a grid's, such as 0.30000000000000004.
MAX_LEFT_OUT_IN_NOTES = 10
# For some conditions, the settings that account for them. A row's label shows those already.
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
# The keys of a recipe that are typed as the choice of a group.
GROUP_OF = {"task.name": "task", "pretraining.dataset.name": "pretraining.dataset"}


def infer_specs(
    runs: Sequence[FinishedRun], left_out: Sequence[LeftOut], options: TableOptions
) -> list[TableSpec]:
    """Return a table for each dataset, metric and test split, since only such runs compare."""
    candidates = {run: _candidate(run) for run in runs}
    runs = select(candidates, options.where, "--where")
    baselines = set(select({run: candidates[run] for run in runs}, options.baseline, "--baseline"))
    left_out = [folder for folder in left_out if _may_match(folder, options.where)]
    datasets = {run.dataset for run in runs}
    specs = []
    for title, own in _comparable_runs(runs):
        others = datasets - {own[0].dataset}
        missing = [f for f in left_out if (f.settings or {}).get("dataset.name") not in others]
        specs.append(_spec(title, own, missing, options, baselines))
    return specs


def _candidate(run: FinishedRun) -> Candidate:
    root = {ROOT: run.dataset_root} if run.dataset_root else {}
    settings = run.conditions | run.settings | {"seed": run.seed} | root
    return Candidate(settings, lambda: run.stored.config)


def _may_match(folder: LeftOut, filters: Sequence[Filter]) -> bool:
    """An unfinished run's conditions are not known, so a filter on them lets it pass."""
    if not folder.settings:
        return True
    candidate = Candidate(folder.settings | {"seed": folder.seed}, lambda: folder.run.config)
    return all(candidate.matches([one]) or candidate.values(one.key) == [None] for one in filters)


def _comparable_runs(runs: Sequence[FinishedRun]) -> list[tuple[str, list[FinishedRun]]]:
    """Return each table's title and runs. A folder dataset goes by the name of its folder."""
    groups: dict[tuple[str, str, str, str], list[FinishedRun]] = {}
    for run in runs:
        test = run.conditions.get("data.test", "")
        groups.setdefault((run.dataset, run.metric.name, run.metric.direction, test), []).append(
            run
        )
    roots = {key: {run.dataset_root for run in groups[key] if run.dataset_root} for key in groups}
    short = folder_names((root, key[3]) for key in groups for root in roots[key])
    names = {key: " and ".join(sorted({short[r] for r in roots[key]})) or key[0] for key in groups}
    test_splits = Counter((names[key], key[1:3]) for key in groups)
    return [
        (f"{name}, test split {key[3]}" if test_splits[name, key[1:3]] > 1 else name, groups[key])
        for name, key in sorted((name, key) for key, name in names.items())
    ]


def _spec(
    title: str,
    runs: Sequence[FinishedRun],
    left_out: Sequence[LeftOut],
    options: TableOptions,
    baselines: Collection[FinishedRun],
) -> TableSpec:
    rows = _rows(runs)
    keys = _varying([row[0].settings for row in rows])
    outer = [key for key in keys if not is_method_setting(key)]
    order = outer + [key for key in keys if is_method_setting(key)]
    rows.sort(key=lambda row: list(map(value_order, values_of(row[0].settings, order))))
    firsts = [row[0] for row in rows]
    keys = _varying([run.settings for run in firsts])  # now in the order of the sorted rows
    labels, note_on_labels = _labels(firsts, keys)
    unexplained = _unexplained_conditions(firsts, keys)
    # Each row is compared with the row without methods that has its other settings.
    has_plain = "aug" in keys and any(run.settings["aug"] == "none" for run in firsts)
    cells = []
    for row, (label, short) in zip(rows, labels, strict=True):
        settings, conditions = row[0].settings, row[0].conditions
        if options.baseline:
            is_baseline = any(run in baselines for run in row)
        else:
            is_baseline = settings["aug"] == "none" if has_plain else row is rows[0]
        made_with = ", ".join(f"{key}={as_typed(conditions.get(key))}" for key in unexplained)
        cells.append(
            CellSpec(
                row=label,
                short_row=short,
                settings=settings,
                hashes={run.hash for run in row},
                states=states_of(settings, left_out),
                is_baseline=is_baseline,
                group=values_of(settings, outer) if has_plain else None,
                remarks=[Remark("conditions", f"Made with {made_with}.")] if made_with else [],
            )
        )
    notes = [f"Only runs with {' and '.join(map(str, options.where))}."] if options.where else []
    notes += filter(None, [_common_settings(firsts), note_on_labels])
    notes += map(str, left_out[:MAX_LEFT_OUT_IN_NOTES])
    if (more := len(left_out) - MAX_LEFT_OUT_IN_NOTES) > 0:
        notes.append(f"Further folders left out: {more}. The command names them.")
    is_search = any(_is_drawn_at_random(firsts, key) for key in keys)
    return TableSpec(
        name=title,
        title=title,
        options=options,
        cells=cells,
        overrides_of=_differing_overrides,
        searched=keys if is_search else [],
        ablations=[] if is_search else _ablations(cells),
        notes=notes,
    )


def _rows(runs: Sequence[FinishedRun]) -> list[list[FinishedRun]]:
    """Group the runs that differ only in their seeds."""
    groups: dict[Hashable, list[FinishedRun]] = {}
    for run in sorted(runs, key=lambda run: run.seed):
        key = (frozen(run.settings), frozen(run.conditions))
        # The same seed twice means that the runs' stages differ.
        clash = key in groups and groups[key][-1].seed == run.seed
        groups.setdefault((key, run.hash) if clash else key, []).append(run)
    return list(groups.values())


def _varying(rows: Sequence[Flat]) -> list[str]:
    """Return the keys in which rows differ. A method's keys count only in the rows that use it."""
    return [
        key
        for key in differing(rows)
        if len({row.get(key) for row in rows if key in row or uses_method_of(key, row)}) > 1
    ]


def _follows(rows: Sequence[tuple[Flat, Any]], keys: Sequence[str]) -> bool:
    """Each row has settings and a value. Return True if these keys decide the value."""
    pairs = {(values_of(settings, keys), value) for settings, value in rows}
    return len(pairs) == len({levels for levels, _ in pairs})


def _unexplained_conditions(rows: Sequence[FinishedRun], keys: Sequence[str]) -> list[str]:
    """Return the conditions that differ between rows, although their settings give no cause."""
    unexplained = []
    for name in differing(row.conditions for row in rows):
        causes = [key for key in keys if key.startswith(CAUSES.get(name.partition(".")[0], ()))]
        # A method's revision, or its extra data, exists only where the method is used.
        having = [row for row in rows if name in row.conditions or name == "weights"]
        if not _follows([(row.settings, row.conditions.get(name)) for row in having], causes):
            unexplained.append(name)
    return sorted(unexplained)


def _labels(rows: Sequence[FinishedRun], keys: list[str]) -> tuple[list[tuple[str, str]], str]:
    """Return each row's whole and short label, and a note on how they were shortened."""
    shorts, note = short_labels([row.settings for row in rows], keys)
    namesakes: dict[str, list[FinishedRun]] = {}
    for row in rows:
        namesakes.setdefault(as_overrides(row.settings, keys), []).append(row)
    labels = []
    for row, short in zip(rows, shorts, strict=True):
        same = namesakes[whole := as_overrides(row.settings, keys)]
        apart = as_overrides(row.conditions, differing(other.conditions for other in same))
        if sum(other.conditions == row.conditions for other in same) > 1:
            apart = f"{apart} run={row.hash}".strip()
        whole = f"{whole} {apart}".strip() or f"aug={row.settings['aug']}"
        labels.append((whole, f"{short} {apart}".strip()))
    return labels, note


def _common_settings(rows: Sequence[FinishedRun]) -> str:
    varying = differing(row.settings for row in rows)
    shown = ("aug", "backbone.name", "backbone.depth", "dataset.train_size", "dataset.test_size")
    keys = [key for key in (*shown, "train.epochs", "train.batch_size") if key not in varying]
    return f"Common to all rows: {as_overrides(rows[0].settings, keys) or 'the other settings'}."


def _is_drawn_at_random(rows: Sequence[FinishedRun], key: str) -> bool:
    """Return True if most rows that have the key have a long number of their own for it."""
    values = [row.settings[key] for row in rows if key in row.settings]
    return len(set(filter(is_long_number, values))) >= max(MIN_RANDOM_VALUES, len(values) * 0.6)


def _ablations(cells: Sequence[CellSpec], title: str = "") -> list[Ablation]:
    """Return one plot if one or two factors span all the cells. Otherwise try each method."""
    factors = varying = _varying([cell.settings for cell in cells])
    for key in reversed(varying):
        # A setting that follows from one other, as lr may from the batch size, is no factor.
        values = [(cell.settings, cell.settings.get(key)) for cell in cells]
        if any(_follows(values, [other]) for other in factors if other != key):
            factors = [other for other in factors if other != key]
    methods = dict.fromkeys(cell.settings["aug"] for cell in cells)
    varies_a_method = any(key != "aug" and is_method_setting(key) for key in varying)
    if len(methods) > 1 and (varies_a_method or len(factors) > 2):
        return [
            plot
            for aug in methods
            for plot in _ablations([c for c in cells if c.settings["aug"] == aug], f"aug={aug}")
        ]
    ordered = sorted(cells, key=lambda c: list(map(value_order, values_of(c.settings, factors))))
    ticks = [map(as_typed, rounded([c.settings.get(key) for c in ordered])) for key in factors]
    places = dict(zip(zip(*ticks, strict=True), (cell.place for cell in ordered), strict=False))
    can_draw = len(factors) in (1, 2) and factors != ["aug"] and len(places) == len(cells)
    if dependent := [key for key in varying if key not in factors]:
        title = f"{title} (also varying: {', '.join(dependent)})".strip()
    return [Ablation(title, factors, places)] if can_draw else []


def _differing_overrides(best: Cell, rivals: Sequence[Cell]) -> list[str]:
    """Return what sets a search's best row apart, at full precision and as Hydra reads it."""
    settings, varying = best.spec.settings, differing(cell.spec.settings for cell in rivals)
    # A search's `backbone=` or `optim=` also set keys in which its options happen to agree.
    groups = tuple(f"{name}." for name in ("backbone", "optim") if f"{name}.name" in varying)
    configs = [flatten(cell.runs[0].stored.config) for cell in rivals]
    overrides = {
        key: value
        for key, value in settings.items()
        if (key in varying or key.startswith(groups)) and not _is_inherited(key)
        # A config has a method's settings also where the method is not used.
        if not is_method_setting(key) or any(config.get(key) != value for config in configs)
    }
    # The search's experiment may switch on what the best row has switched off.
    has_start = "weights" in best.conditions or "pretraining.methods" in settings
    for key in (key for key in varying if key not in settings):
        is_idle = key.endswith(".new_lr") and not has_start
        if key == "aug.one_of" and len(methods_in(settings["aug"])) > 1:
            overrides[key] = ()
        elif key in OPTIONAL_KEYS and has_effect(key, settings) and not is_idle:
            overrides[key] = OPTIONAL_KEYS[key]
    conditions = differing(cell.conditions for cell in rivals)
    overrides |= {key: best.conditions[c] for c, key in SET_BY_OVERRIDE.items() if c in conditions}
    if "weights" in conditions and (weights := configs[rivals.index(best)].get(WEIGHTS)):
        overrides[WEIGHTS] = weights
    return [_override(key, value) for key, value in overrides.items()]


def _is_inherited(key: str) -> bool:
    """A pre-training has the network of the run that builds on it."""
    return key.startswith("pretraining.backbone.") and not key.endswith((".pretrained", ".freeze"))


def _override(key: str, value: Any) -> str:
    if key in ("aug", "pretraining.methods"):
        names = methods_in(value)
        option = f"[{','.join(names)}]" if len(names) > 1 else value
        return f"{key.replace('methods', 'aug')}={option}"
    if key in GROUP_OF:
        key = GROUP_OF[key]
    elif key.startswith("pretraining."):
        key = f"++pretraining.overrides.{key.removeprefix('pretraining.')}"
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
