"""featmix report: any runs, as a table and plots."""

import argparse
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from importlib import import_module
from itertools import product
from multiprocessing import get_context
from pathlib import Path

from featmix.console import warn
from featmix.errors import FeatmixError
from featmix.runs.folder import RunFolder
from featmix.runs.settings import WandbSettings
from featmix.tables.discover import discover_tables
from featmix.tables.publish import publish
from featmix.tables.results import LeftOut, Reading, read_runs
from featmix.tables.table import Remark, Table

MOST_NAMED_IN_NOTES = 10
READERS, FOLDERS_A_TURN = 4, 25


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="featmix report",
        description="Find the settings that vary among finished runs, group the seeds, and write "
        "a table for each dataset, with plots.",
        epilog="example: featmix report runs",
    )
    parser.add_argument(
        "root",
        nargs="?",
        type=Path,
        default=Path("runs"),
        metavar="RUNS_ROOT",
        help="default: runs",
    )
    parser.add_argument("-o", "--out", type=Path, help="default: RUNS_ROOT/report")
    parser.add_argument("--wandb", metavar="PROJECT", help="also log the table to this W&B project")
    options = parser.parse_args(arguments)
    root: Path = options.root.expanduser()
    if not root.is_dir():
        raise FeatmixError(f"{root} is not a folder. Give the run.root of your runs.")
    if RunFolder(root).finished:
        raise FeatmixError(f"{root} is one run. Give the folder above it.")

    runs, left_out = read_runs(root, _in_parallel)
    for each in left_out:
        warn(str(each))
    if not runs:
        raise FeatmixError(f"{root} holds no finished run. Give the run.root of your runs.")
    tables = discover_tables(runs)
    if left_out:
        _note_left_out(tables, left_out)
    wandb = WandbSettings(project=options.wandb) if options.wandb else None
    publish(tables, options.out.expanduser() if options.out else root / "report", wandb)
    return 0


def _in_parallel(read: Callable[[RunFolder], Reading], folders: list[RunFolder]) -> list[Reading]:
    """Parsing the learning curves is half of a large report's time."""
    if len(folders) <= FOLDERS_A_TURN:
        return list(map(read, folders))
    with ProcessPoolExecutor(READERS, get_context("fork")) as pool:
        readings = pool.map(read, folders, chunksize=FOLDERS_A_TURN)
        import_module("featmix.tables.page")  # slow, and needed next
        return list(readings)


def _note_left_out(tables: Sequence[Table], left_out: Sequence[LeftOut]) -> None:
    """A failed seed is marked in its row, since the mean of the others flatters it."""
    from featmix.reproduce.cells import stored_recipe  # imports Hydra

    recipes = {each: stored_recipe(each.folder) or ({}, -1) for each in left_out}
    reported = {run.dataset for table in tables for run in table.runs}
    for table in tables:
        others = reported - {table.runs[0].dataset}
        named = [each for each in left_out if recipes[each][0].get("dataset.name") not in others]
        table.notes += map(str, named[:MOST_NAMED_IN_NOTES])
        if (more := len(named) - MOST_NAMED_IN_NOTES) > 0:
            table.notes.append(f"Further folders left out: {more}. The command names them.")
        for each, cell in product(named, table.cells):
            settings, seed = recipes[each]
            if settings == cell.runs[0].settings and seed not in cell.by_seed():
                cell.remarks.append(Remark(each.state, f"Seed {seed}."))
