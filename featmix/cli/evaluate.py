"""featmix eval: score runs, or weights files."""

import argparse
import json
import sys
import traceback
from contextlib import redirect_stdout
from functools import partial, update_wrapper
from pathlib import Path

from featmix.cli.arguments import add_overrides, add_weights, parse_with_overrides
from featmix.console import complain, warn
from featmix.errors import DeviceLost, FeatmixError
from featmix.inference.eval_sets import OWN
from featmix.inference.evaluate import EvalOptions, read_for_scoring, score
from featmix.inference.weights_file import FileOptions
from featmix.launch.launchers import is_other_rank
from featmix.launch.ranks import Notes, on_ranks
from featmix.runs.folder import is_run
from featmix.runs.scores import warn_of_unlike_neighbours
from featmix.runs.stored import StoredRun


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="featmix eval",
        description="Score runs or weights files, and print the metrics as JSON. A weights file "
        "needs dataset= and backbone=, unless it is the MoEx or CutMix authors' PyramidNet.",
    )
    parser.add_argument("source", metavar="RUN_OR_WEIGHTS", help="runs, folders of runs, or files")
    parser.add_argument(
        "--test-set",
        action="append",
        default=[],
        metavar="NAME[=PATH]",
        help="test (the default), val, occlusion, fgsm (8/255), fgsm_N (N/255), cifar10_c, "
        "cifar100_c, imagenet_c, imagenet_a, imagenet_r, or a folder of classes",
    )
    add_weights(parser)
    parser.add_argument("--out", metavar="FOLDER", help="default: the run's scores/")
    parser.add_argument("--no-ema", action="store_true", help="ignore a weights file's EMA copy")
    parser.add_argument(
        "--class-map", metavar="FILE", help="a weights file's classes, one per line, in logit order"
    )
    add_overrides(parser)
    return parser


def main(arguments: list[str]) -> int:
    parsed = parse_with_overrides(build_parser(), arguments, takes_paths=True)
    given = [Path(word).expanduser() for word in (parsed.source, *parsed.paths)]
    sources = [source for path in given for source in _sources_in(path)]
    is_single = len(given) == 1 and sources == given
    if parsed.out and not is_single:
        raise FeatmixError("--out is for one run or weights file. Runs keep their own scores.")
    test_sets = list(dict.fromkeys(parsed.test_set)) or [OWN]
    file_options = FileOptions(parsed.no_ema, parsed.class_map, parsed.config_dir)
    options = EvalOptions(test_sets, parsed.overrides, parsed.weights, parsed.out, file_options)
    notes: dict[Path, Notes] = {
        path: {"path": str(path), "options": options, "scores": {}, "kept": []} for path in sources
    }
    failed = []
    try:
        with redirect_stdout(sys.stderr):  # Only the JSON goes to standard output.
            for number, source in enumerate(notes, start=1):
                if not is_single:
                    complain(f"{number} of {len(notes)}: {source}")
                try:
                    saved = read_for_scoring(source, options)
                    # The wrapper keeps the name by which a new process imports the function.
                    work = update_wrapper(partial(score, saved=saved), score)
                    on_ranks(work, saved.config, notes[source])
                except Exception as error:  # One failure must not cost the other runs.
                    if is_single or isinstance(error, DeviceLost):
                        raise
                    is_plain = isinstance(error, FeatmixError | OSError)
                    complain(f"error: {error}" if is_plain else traceback.format_exc())
                    failed.append(str(source))
    finally:
        if not is_other_rank():
            _print_scores(notes, is_single, by_set=bool(parsed.test_set))
    if not parsed.out:
        warn_of_unlike_neighbours(Path(path) for note in notes.values() for path in note["kept"])
    if failed:
        raise FeatmixError(
            f"{len(failed)} of {len(notes)} could not be scored: {', '.join(failed)}."
        )
    return 0


def _sources_in(path: Path) -> list[Path]:
    """Return a root's finished runs, without their stages. Any other path stands for itself."""
    if is_run(path) or not (runs := StoredRun.scan(path)):
        return [path]
    finished = []
    for run in runs:
        if not (run.result or run.damage):  # The scoring of a damaged run says what is wrong.
            warn(f"{run.path} is left out: it has not finished.")
        elif run.kind == "train":
            finished.append(run.path)
    if finished:
        return finished
    raise FeatmixError(f"{path} has no finished run. An unfinished one is scored by its own path.")


def _print_scores(notes: dict[Path, Notes], is_single: bool, by_set: bool) -> None:
    """Nest the scores by source if there may be several, and by test set if any was named."""
    found = {str(source): note["scores"] for source, note in notes.items() if note["scores"]}
    if not by_set:
        found = {source: next(iter(scores.values())) for source, scores in found.items()}
    if found:
        print(json.dumps(next(iter(found.values())) if is_single else found, indent=1))
