"""featmix report: any runs, as a table and plots."""

import argparse
from collections.abc import Sequence
from itertools import product
from pathlib import Path

from featmix.cli.table_options import add_table_options, typed_view
from featmix.console import warn
from featmix.errors import FeatmixError
from featmix.report.arrange import arrange, set_baselines
from featmix.report.discover import discover_tables
from featmix.report.publish import publish
from featmix.report.results import Flat, LeftOut, RunResult, read_runs
from featmix.report.search import best_rows, differing_overrides
from featmix.report.selection import (
    Condition,
    Subject,
    check_conditions,
    matches,
    stored_recipe,
    subject_of,
)
from featmix.report.table import Remark, Table, slug, unique
from featmix.report.view import View
from featmix.runs.folder import RunFolder
from featmix.runs.settings import WandbSettings
from featmix.settings import flatten

MOST_NAMED_IN_NOTES = 10


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="featmix report",
        description="Find the settings that vary among finished runs, group the seeds, and write "
        "a table for each dataset, with plots.",
        epilog="example: featmix report runs --metric top1_error,calibration_error --split val "
        "--where aug=none,moex --sort",
    )
    parser.add_argument(
        "roots", nargs="*", type=Path, default=[], metavar="RUNS_ROOT", help="default: runs"
    )
    parser.add_argument("-o", "--out", type=Path, help="default: report/ in the first RUNS_ROOT")
    parser.add_argument("--wandb", metavar="PROJECT", help="also log the table to this W&B project")
    add_table_options(parser)
    options = parser.parse_intermixed_args(arguments)
    view = typed_view(options, View())
    roots = _checked([root.expanduser() for root in options.roots] or [Path("runs")])

    runs, left_out = read_runs(*roots)
    for each in left_out:
        warn(str(each))
    parents = {copy.path.parent for run in runs for copy in (run.stored, *run.copies)}
    for root in roots if runs else ():
        if root not in parents:
            warn(f"No run in the table is from {root}.")
    if not runs:
        named = " or ".join(map(str, roots))
        raise FeatmixError(f"There is no finished run in {named}. Give the run.root of your runs.")
    tables = _tables(runs, view)
    if left_out:
        _note_left_out(tables, left_out, view.where)
    wandb = WandbSettings(project=options.wandb) if options.wandb else None
    publish(tables, options.out, roots[0] / "report", wandb)
    return 0


def _checked(roots: Sequence[Path]) -> list[Path]:
    """Returns each folder once, by whichever path it was first named."""
    distinct: dict[Path, Path] = {}
    for root in roots:
        if not root.is_dir():
            advice = "Give the run.root of your runs."
            if "=" in root.name:
                advice = f"To choose runs, write --where {root}."
            raise FeatmixError(f"{root} is not a folder. {advice}")
        if RunFolder(root).finished:
            raise FeatmixError(f"{root} is one run. Give the folder above it.")
        distinct.setdefault(root.resolve(), root)
    return list(distinct.values())


def _tables(runs: Sequence[RunResult], view: View) -> list[Table]:
    subjects = {run: subject_of(run) for run in runs}
    check_conditions(view.where, list(subjects.values()), "--where")
    runs = [run for run in runs if matches(subjects[run], view.where)]
    check_conditions(view.baseline, [subjects[run] for run in runs], "--baseline")
    tables = discover_tables(runs)
    for table in tables:
        if view.where:
            table.notes.insert(0, f"Only runs with {' and '.join(map(str, view.where))}.")
        if view.baseline:
            baselines = [
                cell
                for cell in table.cells
                if any(matches(subjects[run], view.baseline) for run in cell.runs)
            ]
            set_baselines(table.cells, baselines)
    arrange(tables, view)
    for table in tables:
        if not table.measures:
            warn(f"{table.title} is left out: its runs have none of these metrics.")
    tables = [table for table in tables if table.measures]
    taken: set[str] = set()
    for table in tables:
        name = unique(slug(table.title) or "runs", taken)
        table.name = name if len(tables) > 1 else ""
        table.label = (
            "-".join(filter(None, [view.label, table.name])) if view.label else f"tab:{name}"
        )
        table.best_rows = list(best_rows(table, differing_overrides))
    return tables


def _note_left_out(
    tables: Sequence[Table], left_out: Sequence[LeftOut], where: Sequence[Condition]
) -> None:
    """A failed seed is marked in its row, since the mean of the others flatters it."""
    recipes = {each: stored_recipe(each.run) or ({}, -1) for each in left_out}
    left_out = [each for each in left_out if _may_match(each, *recipes[each], where)]
    reported = {run.dataset for table in tables for run in table.runs}
    for table in tables:
        others = reported - {table.runs[0].dataset}
        named = [each for each in left_out if recipes[each][0].get("dataset.name") not in others]
        table.notes += map(str, named[:MOST_NAMED_IN_NOTES])
        if (more := len(named) - MOST_NAMED_IN_NOTES) > 0:
            table.notes.append(f"Further folders left out: {more}. The command names them.")
        for each, cell in product(named, table.cells):
            settings, seed = recipes[each]
            if settings == cell.runs[0].settings and seed not in cell.seeds:
                cell.remarks.append(Remark(each.state, f"Seed {seed}."))


def _may_match(left_out: LeftOut, settings: Flat, seed: int, where: Sequence[Condition]) -> bool:
    """Whether it could belong to the chosen runs. What it would have been made with is unknown."""
    if not settings:
        return True
    subject = Subject(settings | {"seed": seed}, lambda: flatten(left_out.run.config))
    return all(matches(subject, [each]) or subject.values(each.key) == [None] for each in where)
