"""Finds the runs of each cell of a table file."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from featmix.errors import FeatmixError
from featmix.registry import METHODS
from featmix.report.arrange import arrange, set_baselines
from featmix.report.measures import find_measure
from featmix.report.results import Flat, RunResult, differing, frozen, read_runs
from featmix.report.spec import Spec
from featmix.report.table import (
    GUESS,
    REDUCED,
    Ablation,
    Cell,
    Remark,
    Table,
    conditions_in_words,
    method_remarks,
    slug,
)
from featmix.runs.result import is_folder_dataset
from featmix.settings import as_typed, flatten

# These move a result, and yet a recipe lacks them: the hash holds what they lead to.
ROOT, WEIGHTS = "dataset.root", "backbone.weights"
ACCUMULATION, PRECISION = "train.accumulation", "runtime.precision"
EARLIER = "pretraining.resolved."


@dataclass(kw_only=True)
class Request:
    """What a cell asks for."""

    row: str
    column: str
    settings: Flat  # its recipe without the seed
    setup: Flat  # what else it asks for, as far as that is known without torch
    changes: list[str]  # from the table's own settings
    # Known only to a command that trains: the hashes that it found or made.
    hashes: set[str] | None = None
    # By seed: "failed", "unfinished" and so on.
    states: dict[int, str] = field(default_factory=dict)
    is_baseline: bool = False  # by the view's `baseline`

    @cached_property
    def key(self) -> tuple[frozenset[Any], frozenset[Any]]:
        """Equal for cells that are the same runs."""
        return frozen(self.settings), frozen(self.setup)

    @property
    def label(self) -> str:
        return f"{self.row}, {self.column}" if self.column else self.row

    @property
    def own_files(self) -> list[str]:
        """The user's weights, pools and image folders that it names. Their content may change."""
        keys = [WEIGHTS, EARLIER + WEIGHTS, EARLIER + ROOT, *method_inputs()]
        keys += [ROOT] * is_folder_dataset(self.settings["dataset.name"])
        return [self.setup[key] for key in keys if self.setup.get(key)]

    def made_or_found(self, run: RunResult) -> bool:
        return self.hashes is not None and run.hash in self.hashes


def method_inputs() -> dict[str, str]:
    """The keys that name a method's own files, with that method. The hash holds their content."""
    return {
        f"{key}.{each.name}": name
        for name, entry in METHODS.items()
        for key, section in {f"aug.{name}": entry.target, **entry.target.sections}.items()
        for each in fields(section)
        if (rule := each.metadata.get("rule")) and rule.is_path and not rule.in_recipe
    }


def setup_of(config: dict[str, Any]) -> Flat:
    """From a whole config, as composed or as stored in config.yaml."""
    flat = flatten(config)
    keys = [ROOT] * (flat.get("dataset.name") != "digits") + [WEIGHTS, ACCUMULATION, PRECISION]
    keys += [key for key, method in method_inputs().items() if flat.get(f"aug.active.{method}")]
    keys += [EARLIER + WEIGHTS, EARLIER + ACCUMULATION]
    keys += [EARLIER + ROOT] * is_folder_dataset(flat.get(f"{EARLIER}dataset.name"))
    return {key: flat[key] for key in keys if flat.get(key, "auto") != "auto"}


def fill_table(
    spec: Spec, requests: Sequence[Request], seeds: list[int], runs: Collection[RunResult]
) -> Table:
    cells = {}
    for request in requests:
        cell = _cell(request, requests, seeds, runs)
        cell.published = (spec.published or {}).get((cell.row, cell.column), [])
        guesses = (spec.guess, spec.rows[cell.row].guess)
        cell.remarks += [Remark(GUESS, guess) for guess in guesses if guess]
        first = next(other for other in requests if other.key == request.key)
        if first.row != cell.row or (first is not request and not spec.rows[cell.row].shared):
            cell.remarks.append(Remark("shared", f"These are the runs of {first.label}."))
        cells[cell.row, cell.column] = cell
    for cell in cells.values():
        cell.baseline = cells.get((spec.baseline_of(cell.row), cell.column))
    metrics = {run.metric for cell in cells.values() for run in cell.runs}
    if len(metrics) > 1:
        names = " and ".join(sorted(metric.name for metric in metrics))
        raise FeatmixError(f"The runs of {spec.name} measure {names}. Make a table for each.")
    table = Table(
        title=spec.title,
        cells=[cells[row, c] for c in spec.columns for row in spec.rows if (row, c) in cells],
        seeds=seeds,
        has_published=spec.published is not None,
        ablations=_ablations(spec, requests, cells),
        notes=spec.notes,
        label=spec.view.label or f"tab:{slug(spec.name)}",
        latex_rows={label: row.latex for label, row in spec.rows.items()},
        latex_columns=spec.latex_columns,
    )
    baselines = {cells[each.row, each.column] for each in requests if each.is_baseline}
    for column in table.by_column().values() if baselines else ():
        set_baselines(column, [cell for cell in column if cell in baselines])
    arrange([table], spec.view)
    table.cells = [each for own in table.by_column().values() for each in _quoting(spec, own)]
    if table.measures:
        _match_published(table)
    return table


def _quoting(spec: Spec, cells: list[Cell]) -> list[Cell]:
    """A column's cells, and after them those of the rows that are only quoted."""
    last, published = cells[-1], spec.published or {}
    return cells + [
        Cell(label, last.column, [], {}, baseline=last.baseline, published=results, is_quoted=True)
        for label, row in spec.rows.items()
        if row.quoted and (results := published.get((label, last.column)))
    ]


def _match_published(table: Table) -> None:
    """Keep the published results of the metrics that are shown, which a command may change."""
    had_results, runs = any(cell.published for cell in table.cells), table.runs
    for cell in table.cells:
        cell.published = [
            replace(result, measure=measure)
            for result in cell.published
            if (measure := table.find(find_measure(result.metric, runs)))
        ]
    table.cells = [cell for cell in table.cells if cell.published or not cell.is_quoted]
    if had_results:
        table.has_published = any(cell.published for cell in table.cells)


def fill_from_stored(
    spec: Spec, requests: Sequence[Request], seeds: list[int], root: Path
) -> Table:
    """With the runs that come with featmix. Every format marks them as not the user's."""
    table = fill_table(spec, requests, seeds, read_runs(root)[0])
    for cell in table.cells:
        if devices := sorted({run.provenance["device"] for run in cell.runs}):
            text = f"It comes with featmix, and was trained on {' and '.join(devices)}."
            cell.remarks.append(Remark("stored result", text))
    return table


def best_group(request: Request, runs: Collection[RunResult]) -> list[RunResult]:
    """Runs of one recipe under different conditions are never pooled: one group stands for it."""
    groups: dict[frozenset[Any], list[RunResult]] = {}
    for run in sorted(runs, key=lambda run: (request.made_or_found(run), run.hash)):
        groups.setdefault(frozen(run.conditions), []).append(run)

    def merit(group: list[RunResult]) -> tuple[Any, ...]:
        return (
            sum(map(request.made_or_found, group)),
            -len(_unlike(request, group[-1])),
            not group[0].shortfalls,
            len(group),
        )

    by_seed = {run.seed: run for run in max(groups.values(), key=merit, default=[])}
    return [by_seed[seed] for seed in sorted(by_seed)]


def _cell(
    request: Request, requests: Sequence[Request], seeds: list[int], runs: Collection[RunResult]
) -> Cell:
    # Where cells of one recipe differ in their weights, say, a run must have this cell's.
    telling = differing(other.setup for other in requests if other.settings == request.settings)
    candidates = [
        run
        for run in runs
        if run.settings == request.settings and run.seed in seeds
        if not telling or not any(key in _unlike(request, run) for key in telling)
    ]
    cell = Cell(request.row, request.column, best_group(request, candidates), request.settings)
    if request.changes:
        cell.remarks.append(Remark(REDUCED, f"Changed settings: {', '.join(request.changes)}."))
    cell.remarks += method_remarks(request.settings)
    shown = cell.seeds
    if cell.runs and request.hashes is not None and not any(map(request.made_or_found, cell.runs)):
        text = "This command did not reuse these earlier runs: their data or conditions may differ."
        cell.remarks.append(Remark(REDUCED, text))
        shown = set()
    for seed in sorted(set(seeds) - shown):
        if state := request.states.get(seed):
            cell.remarks.append(Remark(state, f"Seed {seed}."))
    if cell.runs:
        cell.remarks += _mismatches(request, cell.runs[0])
        if others := [run for run in candidates if run not in cell.runs]:
            keys = differing(run.conditions for run in candidates)
            text = f"Left out: {len(others)} with other {conditions_in_words(keys) or 'stages'}."
            cell.remarks.append(Remark("other runs", text))
    return cell


def _mismatches(request: Request, run: RunResult) -> list[Remark]:
    remarks, is_folder = [], is_folder_dataset(request.settings["dataset.name"])
    for key, value in _unlike(request, run).items():
        if key.startswith("revisions."):
            method = key.removeprefix("revisions.")
            remarks.append(Remark(REDUCED, f"Made with another revision of {method}."))
        # A named dataset may have moved, and a split batch has a remark of its own.
        elif not key.endswith(ACCUMULATION) and (key != ROOT or is_folder):
            asked = as_typed(request.setup.get(key))
            remarks.append(Remark(REDUCED, f"Made with {key}={as_typed(value)}, not {asked}."))
    return remarks


def _unlike(request: Request, run: RunResult) -> Flat:
    """The run's own value wherever it is not what the cell asks for."""
    if request.made_or_found(run):
        return {}
    had = setup_of(run.stored.config) | run.conditions
    had[PRECISION], had[ACCUMULATION] = had.get("precision"), had.get("batch_split.accumulation")
    had[EARLIER + ACCUMULATION] = had.get("pretraining.batch_split.accumulation")
    keys = [*request.setup, WEIGHTS, EARLIER + WEIGHTS]
    return {key: had.get(key) for key in keys if had.get(key) != request.setup.get(key)}


def _ablations(
    spec: Spec, requests: Sequence[Request], cells: dict[tuple[str, str], Cell]
) -> list[Ablation]:
    if not spec.factors:
        return []
    # A baseline with other methods than the other rows is no level of the factor.
    methods = {each.settings["aug"] for each in requests if each.row not in spec.baselines}
    levels: dict[tuple[str, ...], Cell] = {
        (each.row, each.column): cells[each.row, each.column]
        for each in requests
        if each.settings["aug"] in methods
    }
    if len(spec.factors) == 2:
        return [Ablation("", spec.factors, levels)]
    return [
        Ablation(column, spec.factors, {(row,): levels[row, c] for row, c in levels if c == column})
        for column in spec.columns
    ]
