"""Fills a `TableSpec` with runs: chooses each cell's runs and baseline, and the metrics."""

from collections.abc import Collection, Hashable, Sequence
from dataclasses import replace
from typing import Any

from featmix.console import warn
from featmix.errors import FeatmixError
from featmix.report import remarks
from featmix.report.cost import Cost, relative_cost
from featmix.report.labels import unique_slug
from featmix.report.measures import Measure, find_measure, not_recorded
from featmix.report.ranking import best_row
from featmix.report.recipes import differing, frozen, is_method_setting, values_of
from featmix.report.results import FinishedRun
from featmix.report.table import Cell, CellSpec, Table, TableSpec
from featmix.runs.result import MEAN_CLASS_ACCURACY


def fill(
    specs: Sequence[TableSpec], runs: Collection[FinishedRun], *, are_shipped: bool = False
) -> list[Table]:
    """Return the tables of specs that share their options.

    Each table shows those of the options' metrics that its runs have. A metric that no table has
    is an error. `are_shipped` marks the runs as featmix's own, and not the user's.
    """
    by_recipe: dict[Hashable, list[FinishedRun]] = {}
    for run in runs:
        by_recipe.setdefault(frozen(run.settings), []).append(run)
    filled = [(spec, [_cell(cell, spec, by_recipe) for cell in spec.cells]) for spec in specs]
    used = [run for _, cells in filled for run in _runs_of(cells)]
    for asked in specs[0].options.measures():
        if used and not find_measure(asked, used):
            raise not_recorded(asked, used)
    shown = []
    for spec, cells in filled:
        if (measures := _measures(spec, _runs_of(cells))) or not used:
            shown.append((spec, cells, measures))
        else:
            warn(f"{spec.title} is left out: its runs have none of these metrics.")

    tables, taken = [], set[str]()
    for spec, cells, measures in shown:
        name, label = unique_slug(spec.name, taken), spec.options.label
        if label and len(shown) > 1:
            label = f"{label}-{name}"
        columns = _columns(spec, cells, measures, are_shipped)
        best_rows = (best_row(spec, own, measures[0]) for own in columns.values() if measures)
        table = Table(
            spec=spec,
            columns=columns,
            measures=measures,
            best_rows=list(filter(None, best_rows)),
            # featmix's own runs shared a busy machine.
            costs=_costs(columns) if spec.options.cost and not are_shipped else {},
            label=label or f"tab:{name}",
            prefix=f"{name}-" if len(shown) > 1 else "",
        )
        tables.append(table)
    return tables


def best_group(cell: CellSpec, runs: Collection[FinishedRun]) -> list[FinishedRun]:
    """Runs of one recipe under different conditions are never pooled. Return the fittest group."""
    groups: dict[Hashable, list[FinishedRun]] = {}
    for run in sorted(runs, key=lambda run: (cell.owns(run), run.hash)):
        groups.setdefault(frozen(run.conditions), []).append(run)

    def merit(group: list[FinishedRun]) -> tuple[Any, ...]:
        mismatches, is_complete = cell.mismatches(group[-1]), not group[0].result.data_shortfalls
        return sum(map(cell.owns, group)), -len(mismatches), is_complete, len(group)

    by_seed = {run.seed: run for run in max(groups.values(), key=merit, default=[])}
    return [by_seed[seed] for seed in sorted(by_seed)]


def _runs_of(cells: Sequence[Cell]) -> list[FinishedRun]:
    return [run for cell in cells for run in cell.runs]


def _cell(cell: CellSpec, spec: TableSpec, by_recipe: dict[Hashable, list[FinishedRun]]) -> Cell:
    if cell.is_quoted:
        return Cell(cell)
    candidates = by_recipe.get(frozen(cell.settings), [])
    if spec.seeds is None:
        candidates = list(filter(cell.owns, candidates))
    else:
        # Where cells of one recipe differ, as in their weights, a run must have this cell's.
        keys = set(differing(c.setup for c in spec.cells if c.settings == cell.settings))
        candidates = [run for run in candidates if run.seed in spec.seeds]
        candidates = [
            run for run in candidates if not keys or keys.isdisjoint(cell.mismatches(run))
        ]
    runs = best_group(cell, candidates)
    return Cell(cell, runs, list(remarks.on_choice(cell, runs, candidates)))


def _measures(spec: TableSpec, runs: Sequence[FinishedRun]) -> list[Measure]:
    options = spec.options
    if len(metrics := {run.metric for run in runs}) > 1:
        names = " and ".join(sorted(metric.name for metric in metrics))
        raise FeatmixError(f"The runs of {spec.name} measure {names}. Make a table for each.")
    found = (find_measure(key, runs, options.statistic, n) for key, n in options.measures().items())
    measures = list(dict.fromkeys(filter(None, found)))
    for measure in [] if options.is_metric_typed else list(measures):
        # With uneven classes, a network that always predicts one class can have a low error.
        if any(map(measure.is_uneven, runs)):
            added = find_measure(f"{measure.split}/{MEAN_CLASS_ACCURACY}", runs, options.statistic)
            if added and not _among(measures, added):
                measures.append(added)
    return measures


def _among(measures: Sequence[Measure], wanted: Measure | None) -> Measure | None:
    """Return the measure that has the split and metric of `wanted`."""
    by_name = {(measure.split, measure.name): measure for measure in measures}
    return by_name.get((wanted.split, wanted.name)) if wanted else None


def _columns(
    spec: TableSpec, cells: Sequence[Cell], measures: Sequence[Measure], are_shipped: bool
) -> dict[str, list[Cell]]:
    runs, columns = _runs_of(cells), {}
    cells = [_with_published(cell, measures, runs) for cell in cells]
    for name in dict.fromkeys(cell.spec.column for cell in cells if not cell.spec.is_quoted):
        own = [cell for cell in cells if cell.spec.column == name]
        trained = [cell for cell in own if not cell.spec.is_quoted]
        on_scores = remarks.on_scores(trained, measures)
        trained = [
            replace(c, remarks=[*c.remarks, *on_scores[c], *remarks.on_runs(c.runs, are_shipped)])
            for c in trained
        ]
        baselines = [cell for cell in trained if cell.spec.is_baseline]
        trained = [_with_baseline(cell, baselines, spec) for cell in trained]
        if measures and spec.options.sorts_by(measures[0]):
            trained = _sorted(trained, measures[0])
        quoted = [cell for cell in own if cell.spec.is_quoted and cell.published]
        columns[name] = trained + [replace(c, compared_with=trained[-1].baseline) for c in quoted]
    return columns


def _with_published(cell: Cell, measures: Sequence[Measure], runs: Sequence[FinishedRun]) -> Cell:
    """Keep the published results of the metrics that are shown, which a command may change."""
    published = [
        replace(result, measure=_among(measures, find_measure(result.metric, runs)))
        for result in cell.spec.published
    ]
    return replace(cell, published=[one for one in published if one.measure or not measures])


def _with_baseline(cell: Cell, baselines: Sequence[Cell], spec: TableSpec) -> Cell:
    if cell.spec.is_baseline:
        return cell
    if spec.options.baseline:
        fitting = _fitting_baselines(cell.spec, baselines)
    else:
        fitting = [baseline for baseline in baselines if baseline.spec.group == cell.spec.group]
    if not fitting:
        return cell
    conditions = frozen(cell.conditions)
    baseline = max(fitting, key=lambda other: len(conditions & frozen(other.conditions)))
    on_baseline = remarks.on_baseline(cell.runs, baseline.runs)
    return replace(cell, compared_with=baseline, remarks=[*cell.remarks, *on_baseline])


def _fitting_baselines(cell: CellSpec, baselines: Sequence[Cell]) -> list[Cell]:
    """Return the baselines that agree with the cell in the keys in which baselines differ."""

    def agreeing(keys: Sequence[str]) -> list[Cell]:
        wanted = values_of(cell.settings, keys)
        return [other for other in baselines if values_of(other.spec.settings, keys) == wanted]

    keys = differing(baseline.spec.settings for baseline in baselines)
    # A row without the baselines' method says nothing about that method's settings.
    stated = [key for key in keys if key in cell.settings or not is_method_setting(key)]
    fitting = agreeing(keys) or agreeing(stated)
    if unclear := differing(baseline.spec.settings for baseline in fitting):
        raise FeatmixError(
            f"{len(fitting)} rows could be the baseline of {cell.label}. They differ in "
            f"{' and '.join(unclear)}: give the baseline's value of that too."
        )
    return fitting


def _sorted(cells: Sequence[Cell], measure: Measure) -> list[Cell]:
    if not measure.direction:
        raise FeatmixError(
            f"To sort by {measure.name}, say which way is better: name the metric as "
            f"{measure.name}:min or {measure.name}:max."
        )
    return sorted(cells, key=lambda cell: measure.rank(cell.mean(measure)))


def _costs(columns: dict[str, list[Cell]]) -> dict[Cell, Cost]:
    """A table has no costs if none of its runs has recorded its time."""
    cells = [cell for column in columns.values() for cell in column]
    if not any(run.result.seconds for run in _runs_of(cells)):
        return {}
    compared = {c: c.compared_with for c in cells if c.runs and c.compared_with}
    return {cell: relative_cost(cell.runs, baseline.runs) for cell, baseline in compared.items()}
