"""featmix reproduce: train what a table lacks, and show it."""

import argparse
import io
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stderr, suppress
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path

from featmix.cli.arguments import parse_with_overrides
from featmix.cli.table_options import add_table_options, typed_view
from featmix.config.compose import compose_job, composing
from featmix.console import say, warn
from featmix.errors import FeatmixError
from featmix.files import CONF_DIR, RESULTS_DIR
from featmix.launch.job import SUCCESSES
from featmix.launch.launchers import under_torchrun
from featmix.launch.sweep import Sweep
from featmix.plugins import config_dirs
from featmix.report.catalog import find_spec, table_files
from featmix.report.cells import CellConfig, compose_cells, split_seeds
from featmix.report.fill import fill_from_stored, fill_table
from featmix.report.layout import Block, Grid
from featmix.report.publish import publish
from featmix.report.results import Flat, LeftOut, read_runs
from featmix.report.search import best_rows
from featmix.report.selection import Subject, check_conditions, matches, stored_recipe
from featmix.report.spec import Spec, read_spec
from featmix.report.table import Cell, Table
from featmix.report.terminal import print_grid
from featmix.runs.folder import RunFolder, relabel
from featmix.runs.provenance import refuse_other_code
from featmix.settings import flatten

# By a cell's key and the seed, the folder of each run that is finished.
Finished = dict[object, dict[int, RunFolder]]


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="featmix reproduce",
        description="Train the runs that a table lacks, and show it beside the published results. "
        "Repeating the command finishes it. Without TABLE, list the tables.",
        epilog="example: featmix reproduce moex/cifar100_pyramidnet --plan seed=0,1,2,3,4",
    )
    parser.add_argument("table", nargs="?", metavar="TABLE", help="a name, or a YAML file")
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--plan", action="store_true", help="check each cell, and time what is left")
    mode.add_argument(
        "--no-train", action="store_true", help="show your runs; without any, featmix's own"
    )
    parser.add_argument("-o", "--out", type=Path, help="default: <run.root>/tables/TABLE")
    # A table is always a sweep, but habit types -m beside a launcher.
    parser.add_argument("-m", "--multirun", action="store_true", help=argparse.SUPPRESS)
    add_table_options(parser)
    options = parse_with_overrides(parser, arguments)
    folders = [
        CONF_DIR,
        *config_dirs(),
        *(Path(folder).expanduser() for folder in options.config_dir),
    ]
    if options.table is None:
        _list_tables(folders)
        return 0
    if "=" in options.table and not Path(options.table).exists():
        raise FeatmixError(f"Name the table first: featmix reproduce TABLE {options.table}.")

    spec = find_spec(options.table, folders)
    spec = replace(spec, view=typed_view(options, spec.view))
    seeds, typed = split_seeds(options.overrides, spec.seeds)
    with composing(options.config_dir):
        cells = _chosen(spec, compose_cells(spec, typed))
        if options.plan:
            from featmix.cli.plan import show_plan  # imports torch

            with _each_warning_once():
                return 0 if show_plan(spec, cells, seeds) else 1
        if options.no_train:
            _match_own_files(cells, seeds)
            _show(spec, cells, seeds, options.out, or_stored=True)
            return 0
        if under_torchrun():
            raise FeatmixError(
                "featmix reproduce does not run under torchrun. Set runtime.devices instead."
            )
        sweep = Sweep(cells[0].overrides)
        finished = _finished(cells, seeds, sweep.is_local)
        for cell in cells:
            for folder in finished.get(cell.key, {}).values():
                refuse_other_code(folder, cell.config.run)
        try:
            return 0 if _train(sweep, cells, seeds, finished) else 1
        finally:
            _show(spec, cells, seeds, options.out, or_stored=False)


def _chosen(spec: Spec, cells: Sequence[CellConfig]) -> list[CellConfig]:
    """The cells that meet the view's `where`, with those that meet its `baseline` marked."""
    where, baseline = spec.view.where, spec.view.baseline
    if any(condition.key == "seed" for condition in where):
        raise FeatmixError("`where` chooses a table's cells. To choose its seeds, add seed=0,1.")
    pairs = [(c, Subject(c.settings, partial(_whole_config, c))) for c in cells]
    check_conditions(where, [subject for _, subject in pairs], f"{spec.name}, where", "cell")
    pairs = [(cell, subject) for cell, subject in pairs if matches(subject, where)]
    check_conditions(baseline, [subject for _, subject in pairs], f"{spec.name}, baseline", "cell")
    for cell, subject in pairs:
        cell.is_baseline = bool(baseline) and matches(subject, baseline)
    chosen = [cell for cell, _ in pairs]
    fill_table(spec, chosen, [], [])  # an unclear baseline raises now, and not after the training
    return chosen


def _whole_config(cell: CellConfig) -> Flat:
    return flatten(asdict(cell.config))


def _list_tables(folders: Sequence[Path]) -> None:
    lines = []
    for name, path in table_files(folders).items():
        try:
            spec = read_spec(path, name)
            lines.append([name, str(len(spec.places())), str(len(spec.seeds)), spec.title])
        except FeatmixError as error:
            warn(str(error))
    print_grid(Grid(["", "Cells", "Seeds", ""], [Block("", lines)]))
    say("`featmix reproduce TABLE --plan` tells what a table needs on this machine.")


def _train(
    sweep: Sweep, cells: Sequence[CellConfig], seeds: Sequence[int], found: Finished
) -> bool:
    """Returns whether every run is now finished."""
    distinct = {cell.key: cell for cell in cells}
    finished = {key: found.get(key, {}) for key in distinct}
    # Seed by seed, so that a table that is stopped early has every row.
    left = [(c, seed) for seed in seeds for c in distinct.values() if seed not in finished[c.key]]
    total = len(distinct) * len(seeds)
    say(f"{total - len(left)} of {total} runs are finished; {len(left)} left to train.")
    for key, cell in distinct.items():
        _relabel_finished(cell, finished[key])
    try:
        if left:
            sweep.launch([[*cell.overrides, f"seed={seed}"] for cell, seed in left])
    finally:
        for (launched, seed), outcome in zip(left, sweep.outcomes(), strict=False):
            if outcome.status in SUCCESSES:
                finished[launched.key][seed] = RunFolder(Path(outcome.folder))
            elif outcome.status == "failed":
                launched.states[seed] = "failed"
        for cell in cells:
            cell.hashes, cell.states = _hashes(finished[cell.key]), distinct[cell.key].states
    return sum(map(len, finished.values())) == total


def _hashes(folders: dict[int, RunFolder]) -> set[str]:
    """Of folders that featmix has just named."""
    return {folder.path.name.rpartition("-")[2] for folder in folders.values()}


def _relabel_finished(cell: CellConfig, folders: dict[int, RunFolder]) -> None:
    """No job is launched for these runs, so none would give them the command's name and tags."""
    if cell.config.run.name is None and cell.config.run.tags is None:
        return
    for seed, folder in folders.items():
        run = compose_job([*cell.overrides, f"seed={seed}"]).run  # a name may hold ${seed}
        say(f"Already finished: {folder.path}")
        relabel(folder, run.name, run.tags)


def _match_own_files(cells: Sequence[CellConfig], seeds: Sequence[int]) -> None:
    """Where a cell's files are at hand, finds the runs that were made from them as they are now."""
    at_hand = [c for c in cells if c.own_files and all(Path(p).exists() for p in c.own_files)]
    finished = _finished(at_hand, seeds, here=False) if at_hand else {}
    for cell in at_hand:
        if cell.key in finished:
            cell.hashes = _hashes(finished[cell.key])


def _finished(cells: Sequence[CellConfig], seeds: Sequence[int], here: bool) -> Finished:
    """Of the cells that have runs, and can be opened here."""
    runs, _ = read_runs(Path(cells[0].config.run.root))
    finished: Finished = {}
    with _each_warning_once():
        for cell in {cell.key: cell for cell in cells}.values():
            if alike := [r for r in runs if r.settings == cell.settings and r.seed in seeds]:
                from featmix.report.survey import finished_folders  # imports torch

                # Its jobs will meet the same error and record it, or find the data on their node.
                with suppress(FeatmixError):
                    finished[cell.key] = finished_folders(cell, alike, here)
    return finished


def _show(
    spec: Spec, cells: Sequence[CellConfig], seeds: list[int], out: Path | None, or_stored: bool
) -> None:
    config = cells[0].config
    runs, left_out = read_runs(Path(config.run.root))
    for each in left_out:
        _note_left_out(each, cells, seeds)
    table = fill_table(spec, cells, seeds, runs)
    # Never beside the user's runs, whose differences would then be from another machine's.
    if or_stored and not table.runs:
        stored = fill_from_stored(spec, cells, seeds, RESULTS_DIR)
        table = stored if stored.runs else table
    _note_best_rows(table, cells)
    publish([table], out, Path(config.run.root) / "tables" / spec.name, config.wandb)
    finished = {run.seed for run in runs if any(run.settings == cell.settings for cell in cells)}
    if finished - set(seeds):
        listed = ",".join(map(str, sorted(finished | set(seeds))))
        say(f"Further seeds have finished runs. To show them too, add seed={listed}.")


def _note_best_rows(table: Table, cells: Sequence[CellConfig]) -> None:
    overrides = {(cell.row, cell.column): cell.overrides for cell in cells}

    def overrides_of(best: Cell, _: Sequence[Cell]) -> list[str]:
        return overrides[best.row, best.column]

    table.best_rows = list(best_rows(table, overrides_of)) if table.measures else []


def _note_left_out(left_out: LeftOut, cells: Sequence[CellConfig], seeds: Sequence[int]) -> None:
    """Names a folder unless it is known to belong to another table."""
    if not (recipe := stored_recipe(left_out.run)):
        warn(str(left_out))
        return
    settings, seed = recipe
    ours = [cell for cell in cells if cell.settings == settings]
    if ours and seed in seeds:
        warn(str(left_out))
        for cell in ours:
            cell.states.setdefault(seed, left_out.state)


@contextmanager
def _each_warning_once() -> Iterator[None]:
    """Every cell opens the data, and would warn of the same shortfall."""
    try:
        with redirect_stderr(io.StringIO()) as caught:
            yield
    finally:
        sys.stderr.writelines(dict.fromkeys(caught.getvalue().splitlines(keepends=True)))
