"""Trains the runs that a table file lacks, and makes its table."""

import io
import os
import sys
from collections.abc import Collection, Hashable, Iterator, Sequence
from contextlib import contextmanager, redirect_stderr, suppress
from dataclasses import replace
from pathlib import Path

from featmix.config.compose import compose_job
from featmix.console import say, warn
from featmix.errors import FeatmixError
from featmix.files import RESULTS_DIR
from featmix.launch.job import SUCCESSES
from featmix.launch.sweep import Sweep
from featmix.report.cells import (
    ComposedCell,
    compose_cells,
    refuse_missing,
    split_seeds,
    table_spec,
    with_validation,
)
from featmix.report.fill import best_group, fill
from featmix.report.results import FinishedRun, read_runs, states_of
from featmix.report.table import Table
from featmix.report.table_file import TableFile
from featmix.runs.folder import RunFolder, relabel
from featmix.runs.provenance import refuse_other_code
from featmix.training.prepare import prepare_run, with_seed


class Reproduction:
    """A table file with a command's overrides, and what is known of its runs.

    Hydra must be `composing` for as long as this is in use.
    """

    def __init__(self, file: TableFile, overrides: Sequence[str] = ()) -> None:
        self.file = file
        self.seeds, typed = split_seeds(overrides, file.seeds)
        refuse_missing(file, typed)
        self.cells = compose_cells(file, typed)
        if file.rank:
            with warning_once():
                self.cells = with_validation(file, self.cells)
        self.root = Path(self.cells[0].config.run.root)
        # By a cell's key and by seed, the runs that its data and settings lead to today.
        self._finished: dict[Hashable, dict[int, RunFolder]] = {}
        self._failed: dict[Hashable, dict[int, str]] = {cell.key: {} for cell in self.cells}
        # An unclear baseline raises now, and not after the training.
        fill([table_spec(file, self.cells, self.seeds)], [])

    def find_runs_of_own_files(self) -> None:
        """Where a cell's files are at hand, find the runs made from them as they are now."""
        cells = [c for c in self.cells if c.own_files and all(map(os.path.exists, c.own_files))]
        self._find_finished(cells, is_local=False)

    def find_reusable_runs(self, sweep: Sweep) -> None:
        self._find_finished(self.cells, sweep.is_local)
        for cell in self.cells:
            for folder in self._finished.setdefault(cell.key, {}).values():
                refuse_other_code(folder, cell.config.run)

    def train(self, sweep: Sweep) -> bool:
        """Train what `find_reusable_runs` has not found. Return True if all runs are finished."""
        cells, finished = _distinct(self.cells), self._finished
        # Seed by seed, so that a table that is stopped early has every row.
        left = [(c, seed) for seed in self.seeds for c in cells if seed not in finished[c.key]]
        total = len(cells) * len(self.seeds)
        say(f"{total - len(left)} of {total} runs are finished; {len(left)} left to train.")
        for cell in cells:
            _relabel(cell, finished[cell.key])
        try:
            if left:
                sweep.launch([[*cell.overrides, f"seed={seed}"] for cell, seed in left])
        finally:
            for (cell, seed), outcome in zip(left, sweep.outcomes(), strict=False):
                if outcome.status in SUCCESSES:
                    finished[cell.key][seed] = RunFolder(Path(outcome.folder))
                elif outcome.status == "failed":
                    self._failed[cell.key][seed] = "failed"
        return sum(map(len, finished.values())) == total

    def table(self) -> tuple[Table, set[int]]:
        """Return the table of the user's runs, and the further seeds that have finished runs."""
        recipes = [cell.settings for cell in self.cells]
        runs, left_out = read_runs(self.root, expected=recipes)
        # Name each folder that is left out, unless it is known to belong to another table.
        left_out = [
            folder
            for folder in left_out
            if not folder.settings or (folder.settings in recipes and folder.seed in self.seeds)
        ]
        for folder in left_out:
            warn(str(folder))
        cells = []
        for cell in self.cells:
            states = states_of(cell.settings, left_out) | self._failed[cell.key]
            cells.append(replace(cell, hashes=self._hashes(cell), states=states))
        (table,) = fill([table_spec(self.file, cells, self.seeds)], runs)
        return table, {run.seed for run in runs if run.settings in recipes} - set(self.seeds)

    def shipped_table(self) -> Table:
        """Return the table of the runs that come with featmix."""
        spec = table_spec(self.file, self.cells, self.seeds)
        return fill([spec], read_runs(RESULTS_DIR)[0], are_shipped=True)[0]

    def _hashes(self, cell: ComposedCell) -> set[str] | None:
        if cell.key not in self._finished:
            return None
        # featmix has just named these folders, so each name ends in its hash.
        return {folder.path.name.rpartition("-")[2] for folder in self._finished[cell.key].values()}

    def _find_finished(self, cells: Sequence[ComposedCell], is_local: bool) -> None:
        """Only a run's hash tells whether it is the cell's, and the hash needs the data."""
        runs = read_runs(self.root)[0] if cells else []
        with warning_once():
            for cell in _distinct(cells):
                if alike := [
                    r for r in runs if r.settings == cell.settings and r.seed in self.seeds
                ]:
                    # Its jobs will meet the same error and record it, or find data on their node.
                    with suppress(FeatmixError):
                        self._finished[cell.key] = _reusable_folders(cell, alike, is_local)


def _distinct(cells: Sequence[ComposedCell]) -> list[ComposedCell]:
    return list({cell.key: cell for cell in cells}.values())


def _reusable_folders(
    cell: ComposedCell, alike: Collection[FinishedRun], is_local: bool
) -> dict[int, RunFolder]:
    """Of `alike`, the finished runs of the cell's recipe, return by seed those it would reuse."""
    config = cell.config
    if not is_local:
        # The jobs run elsewhere, so this machine says nothing of their precision or devices.
        conditions = best_group(cell, alike)[0].conditions
        runtime = replace(config.runtime, device="cpu", cuda_graph=False)
        if runtime.precision == "auto":
            runtime.precision = conditions["precision"]
        if runtime.devices == "auto":
            runtime.devices = conditions["batch_split.devices"]
        config = replace(config, runtime=runtime)
    prepared = prepare_run(config)
    stages = {seed: with_seed(prepared, seed) for seed in {run.seed for run in alike}}
    return {seed: stage.folder for seed, stage in stages.items() if stage.reusable}


def _relabel(cell: ComposedCell, folders: dict[int, RunFolder]) -> None:
    """No job is launched for finished runs, so none would give them the command's name and tags."""
    if cell.config.run.name is None and cell.config.run.tags is None:
        return
    for seed, folder in folders.items():
        run = compose_job([*cell.overrides, f"seed={seed}"]).run  # A name may hold ${seed}.
        say(f"Already finished: {folder.path}")
        relabel(folder, run.name, run.tags)


@contextmanager
def warning_once() -> Iterator[None]:
    """Every cell opens the data, and would warn of the same shortfall."""
    try:
        with redirect_stderr(io.StringIO()) as caught:
            yield
    finally:
        sys.stderr.writelines(dict.fromkeys(caught.getvalue().splitlines(keepends=True)))
