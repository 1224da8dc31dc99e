"""featmix report: shows any runs as a table and plots."""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from featmix.console import warn
from featmix.errors import FeatmixError
from featmix.report.fill import fill
from featmix.report.infer import infer_specs
from featmix.report.options import TableOptions
from featmix.report.render import render
from featmix.report.results import read_runs
from featmix.runs.folder import RunFolder
from featmix.runs.settings import WandbSettings

# The options that `featmix reproduce` has too. Each has its metavar and its help.
TABLE_OPTIONS = {
    "metric": ("A,B", "the metrics to show, each as METRIC or SPLIT/METRIC"),
    "split": ("NAME", "test (the default), val, train, or a test set of featmix eval"),
    "statistic": ("NAME", "last (the default) or median_of_last_10"),
    "where": ("KEY=A,B", "keep only runs with one of these values"),
    "baseline": ("KEY=VALUE", "compare with the rows that have this value"),
    "decimals": ("N", "one number, or one for each metric"),
    "label": ("tab:NAME", "the table's \\label in LaTeX"),
}


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="featmix report",
        description="Compare finished runs in a table for each dataset, with plots.",
        epilog="example: featmix report runs --metric top1_error,calibration_error --split val "
        "--where aug=none,moex --sort",
    )
    parser.add_argument(
        "roots",
        nargs="*",
        type=Path,
        default=[],
        metavar="RUNS_ROOT",
        help="folders of runs; default: runs",
    )
    parser.add_argument(
        "-o", "--out", type=Path, metavar="FOLDER", help="default: report/ in the first RUNS_ROOT"
    )
    parser.add_argument("--wandb", metavar="PROJECT", help="also log the table to this W&B project")
    add_table_options(parser)
    return parser


def main(arguments: list[str]) -> int:
    options = build_parser().parse_intermixed_args(arguments)
    table_options = TableOptions().with_typed(typed_table_options(options))
    roots = _distinct_roots([root.expanduser() for root in options.roots] or [Path("runs")])

    runs, left_out = read_runs(*roots)
    for folder in left_out:
        warn(str(folder))
    if not runs:
        named = " or ".join(map(str, roots))
        raise FeatmixError(f"There is no finished run in {named}. Give the run.root of your runs.")
    parents = {copy.path.parent for run in runs for copy in run.copies}
    for root in roots:
        if root not in parents:
            warn(f"No run in the table is from {root}.")
    tables = fill(infer_specs(runs, left_out, table_options), runs)
    wandb = WandbSettings(project=options.wandb) if options.wandb else None
    render(tables, options.out, roots[0] / "report", wandb)
    return 0


def add_table_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("what the table shows")
    for name, (metavar, meaning) in TABLE_OPTIONS.items():
        action = "store" if name in ("statistic", "label") else "append"
        group.add_argument(f"--{name}", action=action, metavar=metavar, help=meaning)
    group.add_argument(
        "--sort", action="store_true", default=None, help="sort by the first metric, best first"
    )
    group.add_argument(
        "--rank",
        action="store_true",
        default=None,
        help="rank on validation data, test the best row's lead, and name a run to export",
    )
    group.add_argument(
        "--no-cost", dest="cost", action="store_false", default=None, help="omit the training times"
    )


def typed_table_options(options: argparse.Namespace) -> dict[str, Any]:
    typed = {name: getattr(options, name) for name in (*TABLE_OPTIONS, "sort", "rank", "cost")}
    return {name: value for name, value in typed.items() if value is not None}


def _distinct_roots(roots: Sequence[Path]) -> list[Path]:
    """Return each folder once, by whichever path it was first named."""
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
