"""featmix runs: lists the runs of a root, and drops files of finished ones."""

import argparse
import gc
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from rich.filesize import decimal

from featmix.console import say, warn
from featmix.errors import FeatmixError, did_you_mean
from featmix.report.listing import (
    aligned,
    count_of,
    escaped,
    filter_runs,
    lines_of,
    list_runs,
    split_at_commas,
)
from featmix.runs import dropping
from featmix.runs.dropping import Drop
from featmix.runs.folder import RunFolder, is_run
from featmix.runs.stored import STATES, StoredRun

DROPPED = {"optimizer": "the optimiser state", "weights": "the weights"}


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="featmix runs",
        description="List runs with their states, results and differing settings. A run must match "
        "one value of every filter.",
        epilog="example: featmix runs runs --state failed,stopped --where aug=moex",
        allow_abbrev=False,
    )
    parser.add_argument(
        "root",
        nargs="?",
        type=Path,
        default=Path("runs"),
        metavar="ROOT",
        help="a folder of runs, or one run; default: runs",
    )
    for flag, metavar, meaning in (
        ("--state", "A,B", ", ".join(STATES)),
        ("--tag", "A,B", "filter by run.tags"),
        ("--name", "A,B", "filter by run.name or folder name, with wildcards"),
        ("--where", "KEY=A,B", "filter by a setting"),
    ):
        parser.add_argument(flag, action="append", default=[], metavar=metavar, help=meaning)
    parser.add_argument(
        "--drop", choices=list(DROPPED), help="offer to delete this from finished runs"
    )
    parser.add_argument("--yes", action="store_true", help="delete without asking")
    return parser


def main(arguments: list[str]) -> int:
    options = _parse(arguments)
    if not options.drop:
        gc.disable()  # The collector would walk all that has been read, again and again.
    try:
        return _list_or_drop(options)
    finally:
        gc.enable()


def _list_or_drop(options: argparse.Namespace) -> int:
    path: Path = options.root.expanduser()
    # For a single run, its root is read too, to find what builds on the run.
    is_one_run = is_run(path)
    # Links are not resolved, since a link to a run belongs to the root that holds the link.
    absolute = Path(os.path.abspath(path))  # noqa: PTH100
    root = absolute.parent if is_one_run else path
    entries = list_runs(root)
    candidates = [e for e in entries if not is_one_run or e.run.path.name == absolute.name]
    chosen = filter_runs(
        candidates, where=options.where, state=options.state, tag=options.tag, name=options.name
    )
    if not chosen:
        say(f"No folder in {escaped(str(root))} matches, of {len(candidates):,}.")
    elif options.drop:
        return _drop([e.run for e in chosen], [e.run for e in entries], options.drop, options.yes)
    else:
        say("\n".join(lines_of(chosen)))
    return 0


def _parse(arguments: list[str]) -> argparse.Namespace:
    options = build_parser().parse_args(arguments)
    if options.yes and not options.drop:
        raise FeatmixError("--yes has no effect without --drop.")
    for state in (state for typed in options.state for state in split_at_commas(typed)):
        if state not in STATES:
            raise FeatmixError(
                f"--state {state!r} is not a state.{did_you_mean(state, STATES)} "
                f"The states are: {', '.join(STATES)}."
            )
    return options


def _drop(chosen: Sequence[StoredRun], root: Sequence[StoredRun], what: str, yes: bool) -> int:
    sizes, remove = _measure_and_remove(what)
    needed = dropping.reasons_to_keep_weights(root) if what == "weights" else {}
    needed |= dropping.linked_runs(root)
    drops = _show_drops(chosen, sizes, needed)
    if not drops:
        say("There is nothing to drop.")
        return 0
    say(f"Would drop {DROPPED[what]} of {_amount(drops)}.")
    if what == "weights":
        say("Those runs could no longer be scored or started from, also by runs in other roots.")
    if not yes:
        if not (sys.stdin.isatty() and sys.stdout.isatty()):
            say("Nothing was dropped. Add --yes to drop it.")
            return 0
        if not _confirmed():
            say("Nothing was dropped.")
            return 0
    if what == "weights":  # A run may have begun meanwhile.
        needed = dropping.reasons_to_keep_weights(StoredRun.scan(root[0].path.parent))
    done = []
    for drop in drops:
        try:
            if reason := needed.get(drop.folder.path.name):
                raise FeatmixError(reason)
            drop.carry_out(remove)
            done.append(drop)
        except (FeatmixError, OSError, RuntimeError) as error:  # torch: a full disk
            warn(f"Could not drop from {drop.folder.path}: {error}")
    say(f"Dropped {DROPPED[what]} of {_amount(done)}.")
    return int(len(done) < len(drops))


def _measure_and_remove(
    what: str,
) -> tuple[Callable[[RunFolder], dict[Path, int]], Callable[[Drop], None]]:
    if what == "weights":
        return dropping.weights_sizes, dropping.remove_weights
    from featmix.training import checkpoint  # Only this needs torch.

    return checkpoint.optimizer_sizes, checkpoint.remove_optimizer_state


def _show_drops(
    chosen: Sequence[StoredRun],
    sizes: Callable[[RunFolder], dict[Path, int]],
    needed: dict[str, str],
) -> list[Drop]:
    drops = []
    for run in chosen:
        folder = run.folder
        try:
            if reason := dropping.reason_to_keep_all(run) or needed.get(folder.path.name):
                raise FeatmixError(reason)
            if found := sizes(folder) | dropping.leftover_sizes(folder):
                drops.append(Drop(folder, found))
        except (FeatmixError, OSError) as error:
            say(escaped(f"Keeping {folder.path.name}: {error}"))
    files = {path: size for drop in drops for path, size in drop.sizes.items()}
    if files:
        columns = [["from", *map(str, files)], ["bytes", *(f"{n:,}" for n in files.values())]]
        say("\n".join(aligned(columns)))
    return drops


def _amount(drops: Sequence[Drop]) -> str:
    size = sum(sum(drop.sizes.values()) for drop in drops)
    return f"{count_of(len(drops), 'folder')}: {size:,} bytes ({decimal(size)})"


def _confirmed() -> bool:
    try:
        return input("Drop it? [y/N] ").strip().lower() in ("y", "yes")
    except EOFError:
        return False
