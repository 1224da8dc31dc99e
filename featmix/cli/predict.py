"""featmix predict: a run's predictions for new files."""

import argparse
from pathlib import Path

from featmix.cli.arguments import add_trained_run, is_override
from featmix.console import complain, say
from featmix.errors import FeatmixError
from featmix.files import check_replaceable
from featmix.registry import TASKS

# What may differ between training and predicting, beside each task's `eval_keys`.
PREDICT_KEYS = (
    *("runtime.device", "runtime.precision", "train.batch_size"),
    *("dataset.cut_banner", "dataset.pixel_range"),
)


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="featmix predict",
        description="Write a run's prediction for each file to a CSV file. The run's folder, or "
        "its export, is all that is needed. The exit status is 1 if a file was left out.",
    )
    add_trained_run(parser)
    parser.add_argument(
        "paths",
        nargs="+",
        metavar="PATH",
        help=f"files and folders; or KEY=VALUE, for {', '.join(PREDICT_KEYS)}",
    )
    parser.add_argument("--out", type=Path, required=True, metavar="FILE.csv")
    options = parser.parse_intermixed_args(arguments)
    if "" in options.paths:
        raise FeatmixError("A PATH is empty. Is a shell variable unset?")
    overrides = [word for word in options.paths if is_override(word)]
    paths = [Path(word).expanduser() for word in options.paths if word not in overrides]
    out: Path = options.out.expanduser()
    _check_overrides(overrides)
    check_replaceable(out.resolve())

    from featmix.inference.load import load_trained
    from featmix.inference.predict import write_predictions  # imports torch

    trained = load_trained(options.run.expanduser(), options.weights, overrides)
    say(f"Taking {trained.description}, on {trained.task.context.runtime}.")
    rows, failures = write_predictions(trained, paths, out.resolve())
    say(f"Wrote {rows:,} {'row' if rows == 1 else 'rows'} to {out}.")
    if failures:
        complain(f"error: It lacks {failures:,} of the inputs, which are named above.")
    return int(bool(failures))


def _check_overrides(overrides: list[str]) -> None:
    own = {key for task in TASKS.values() for key in task.target.eval_keys}
    for override in overrides:
        if override.partition("=")[0] not in {*PREDICT_KEYS, *own}:
            raise FeatmixError(
                f"{override} is no file, and no setting that predict may change. These are: "
                f"{', '.join(PREDICT_KEYS)}."
            )
