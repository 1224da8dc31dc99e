"""featmix predict: a run's predictions for new files."""

import argparse
from pathlib import Path

from featmix.cli.arguments import add_trained_run, is_override
from featmix.console import complain, say
from featmix.errors import FeatmixError
from featmix.files import check_replaceable
from featmix.inference.load import PREDICT_KEYS, load_model
from featmix.inference.predict import write_predictions


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="featmix predict",
        description="Write a run's prediction for each file as CSV. "
        "The exit status is 1 if a file was left out.",
    )
    add_trained_run(parser)
    parser.add_argument(
        "paths",
        nargs="+",
        metavar="PATH",
        help=f"files and folders; or KEY=VALUE, for {', '.join(PREDICT_KEYS)}",
    )
    parser.add_argument(
        "--out", type=Path, required=True, metavar="FILE.csv", help="the file to write (required)"
    )
    parser.add_argument(
        "--top", type=int, default=1, metavar="K", help="give the K likeliest classes of each file"
    )
    return parser


def main(arguments: list[str]) -> int:
    options = build_parser().parse_intermixed_args(arguments)
    if options.top < 1:
        raise FeatmixError(f"--top {options.top} must be at least 1.")
    if "" in options.paths:
        raise FeatmixError("A PATH is empty. Is a shell variable unset?")
    overrides = [word for word in options.paths if is_override(word)]
    paths = [Path(word).expanduser() for word in options.paths if word not in overrides]
    out: Path = options.out.expanduser()
    check_replaceable(out.resolve())

    task, net, description = load_model(options.run.expanduser(), options.weights, overrides)
    say(f"Taking {description}, on {task.context.runtime}.")
    rows, failures = write_predictions(task, net, paths, out.resolve(), options.top)
    say(f"Wrote {rows:,} {'row' if rows == 1 else 'rows'} to {out}.")
    if failures:
        complain(f"error: The file lacks {failures:,} of the inputs, which are named above.")
    return int(bool(failures))
