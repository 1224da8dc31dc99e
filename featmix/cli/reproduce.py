"""featmix reproduce: trains what a table lacks, and shows the table."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from featmix.cli.arguments import add_overrides, parse_with_overrides
from featmix.cli.report import add_table_options, typed_table_options
from featmix.config.compose import composing
from featmix.console import progress, say, warn
from featmix.errors import FeatmixError
from featmix.files import CONF_DIR
from featmix.launch.launchers import under_torchrun
from featmix.launch.sweep import Sweep
from featmix.plugins import config_dirs
from featmix.report.formats import print_grid, print_sheet
from featmix.report.layout import Grid, RowGroup, Sheet
from featmix.report.plan import plan_cells
from featmix.report.render import render
from featmix.report.reproduce import Reproduction, warning_once
from featmix.report.table_file import find_table_file, read_table_file, table_paths


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="featmix reproduce",
        description="Train the runs that a table lacks, and show it beside the published results. "
        "Without TABLE, list the tables.",
        epilog="example: featmix reproduce moex/cifar100_pyramidnet --plan seed=0,1,2,3,4",
    )
    parser.add_argument("table", nargs="?", metavar="TABLE", help="a name or a YAML file")
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument(
        "--plan", action="store_true", help="check each cell and estimate the time left"
    )
    mode.add_argument(
        "--no-train", action="store_true", help="show your runs or, without any, featmix's results"
    )
    parser.add_argument(
        "-o", "--out", type=Path, metavar="FOLDER", help="default: tables/TABLE in run.root"
    )
    # A table is always a sweep, but people type -m out of habit beside a launcher.
    parser.add_argument("-m", "--multirun", action="store_true", help=argparse.SUPPRESS)
    add_table_options(parser)
    add_overrides(parser)
    return parser


def main(arguments: list[str]) -> int:
    options = parse_with_overrides(build_parser(), arguments)
    folders = [CONF_DIR, *config_dirs(), *(Path(path).expanduser() for path in options.config_dir)]
    if options.table is None:
        _list_tables(folders)
        return 0
    if "=" in options.table and not Path(options.table).exists():
        raise FeatmixError(f"Name the table first: featmix reproduce TABLE {options.table}.")

    file = find_table_file(options.table, folders).with_typed(typed_table_options(options))
    with composing(options.config_dir):
        reproduction = Reproduction(file, options.overrides)
        if options.plan:
            with warning_once():
                return _show_plan(reproduction)
        if options.no_train:
            reproduction.find_runs_of_own_files()
            _show_table(reproduction, options.out, or_shipped=True)
            return 0
        if under_torchrun():
            raise FeatmixError(
                "featmix reproduce does not run under torchrun. Set runtime.devices instead."
            )
        sweep = Sweep(reproduction.cells[0].overrides)
        reproduction.find_reusable_runs(sweep)
        try:
            return 0 if reproduction.train(sweep) else 1
        finally:
            _show_table(reproduction, options.out, or_shipped=False)


def _list_tables(folders: Sequence[Path]) -> None:
    lines = []
    for name, path in table_paths(folders).items():
        try:
            file = read_table_file(path, name)
            lines.append([name, str(len(file.places())), str(len(file.seeds)), file.title])
        except FeatmixError as error:
            warn(str(error))
    print_grid(Grid(["", "Cells", "Seeds", ""], [RowGroup("", lines)]))
    say("`featmix reproduce TABLE --plan` tells what a table needs on this machine.")


def _show_table(reproduction: Reproduction, out: Path | None, or_shipped: bool) -> None:
    table, further_seeds = reproduction.table()
    # featmix's runs never join the user's, whose differences would then be from another machine's.
    if or_shipped and not table.runs and (shipped := reproduction.shipped_table()).runs:
        table = shipped
    default_out = reproduction.root / "tables" / reproduction.file.name
    render([table], out, default_out, reproduction.cells[0].config.wandb)
    if further_seeds:
        listed = ",".join(map(str, sorted(further_seeds.union(reproduction.seeds))))
        say(f"Further seeds have finished runs. To show them too, add seed={listed}.")


def _show_plan(reproduction: Reproduction) -> int:
    """Return 1 if a cell cannot run."""
    file, cells, seeds, plans = reproduction.file, reproduction.cells, reproduction.seeds, []
    with progress("checking and timing cells", len(cells)) as advance:
        for plan in plan_cells(cells, seeds, list(file.measures())):
            plans.append(plan)
            advance(1)
    problems = list(dict.fromkeys(plan.problem for plan in plans if plan.problem))
    lines = []
    for plan in plans:
        memory = _size(plan.memory) if plan.memory else ""
        if plan.problem:
            note = f"cannot run ({problems.index(plan.problem) + 1})"
            lines.append([plan.cell.label, "", "", "", memory, note])
        else:
            shared = "shared" if plan.done + plan.left < len(seeds) else ""
            note = ", ".join(filter(None, [shared, plan.fast_paths]))
            time = _duration(plan.seconds) if plan.left else ""
            lines.append([plan.cell.label, str(plan.done), str(plan.left), time, memory, note])
    grid = Grid(["", "Done", "Left", "Time", "Memory", "Notes"], [RowGroup("", lines)])
    notes = [f"({number}) {problem}" for number, problem in enumerate(problems, 1)]
    if any(plan.memory for plan in plans):
        notes.append("Time is for all of a cell's runs that are left. Memory is for one step.")
    if changes := dict.fromkeys(change for cell in cells for change in cell.changes):
        notes.append(f"Reduced, so there will be no verdict: {', '.join(changes)}.")
    print_sheet(Sheet(f"Plan: {file.title}", [grid], notes))

    sound = [plan for plan in plans if not plan.problem]
    if left := sum(plan.left for plan in sound):
        time = _duration(sum(plan.seconds for plan in sound))
        say(f"Runs left: {left}. One after another they take about {time} on {sound[0].device}.")
    elif not problems:
        say("Nothing is left to train.")
    if problems:
        say(f"Cells that cannot run: {len(plans) - len(sound)} of {len(plans)}.")
    return 1 if problems else 0


def _size(size: int) -> str:
    return f"{size / 2**30:.1f} GiB" if size >= 2**30 else f"{size / 2**20:.0f} MiB"


def _duration(seconds: float) -> str:
    for unit, length in (("days", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * length:
            decimals = 1 if seconds < 10 * length else 0
            return f"{seconds / length:,.{decimals}f} {unit}"
    return f"{max(seconds, 1):.0f} s"
