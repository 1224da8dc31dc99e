"""featmix eval: score runs, or weights files."""

import argparse
import json
import re
import sys
import traceback
from contextlib import redirect_stdout
from dataclasses import asdict
from pathlib import Path

from featmix.cli.arguments import parse_with_overrides
from featmix.config.compose import config_from, stored_config
from featmix.config.overrides import parse
from featmix.config.schema import Config
from featmix.console import complain, warn
from featmix.errors import DeviceLost, FeatmixError
from featmix.launch.launchers import is_other_rank
from featmix.launch.ranks import Notes, on_ranks
from featmix.ranks import Ranks
from featmix.registry import TASKS
from featmix.runs.folder import RunFolder, is_run, refuse_if_dropped
from featmix.runs.scores import warn_of_unlike_neighbours
from featmix.runs.stored import StoredRun
from featmix.settings import flatten

# These choose among a dataset's own files.
OWN_SPLIT_KEYS = (
    *(f"dataset.{key}" for key in ("cut_banner", "test_fraction", "split_by", "ignore", "lists")),
    *(f"dataset.{key}_column" for key in ("file", "label", "group")),
)
# What may differ between training and scoring.
EVAL_KEYS = (
    *(f"dataset.{key}" for key in ("root", "test_size", "image_size", "crop_fraction", "squash")),
    *(f"dataset.{key}" for key in ("interpolation", "mean", "std", "pixel_range")),
    *OWN_SPLIT_KEYS,
    "train.batch_size",
    "runtime.",
)
CIFAR_BY_CLASSES = {10: "cifar10", 100: "cifar100"}


def main(arguments: list[str]) -> int:
    options = _parse(arguments)
    sources = [source for given in options.sources for source in _sources_in(given)]
    is_single = len(options.sources) == 1 and sources == options.sources
    if options.out and not is_single:
        raise FeatmixError("--out is for one run or weights file. Runs keep their own scores.")
    notes: dict[Path, Notes] = {source: {"scores": {}, "kept": []} for source in sources}
    failed = []
    try:
        with redirect_stdout(sys.stderr):  # only the JSON goes to standard output
            for number, source in enumerate(notes, start=1):
                if is_single:
                    _score(source, options, notes[source])
                elif not _tried(source, options, notes[source], f"{number} of {len(notes)}"):
                    failed.append(source)
    finally:
        if not is_other_rank():
            _print_scores(notes, is_single, by_set=bool(options.test_set))
    if not options.out:
        warn_of_unlike_neighbours(Path(path) for each in notes.values() for path in each["kept"])
    if failed:
        names = ", ".join(map(str, failed))
        raise FeatmixError(f"{len(failed)} of {len(notes)} could not be scored: {names}.")
    return 0


def _parse(arguments: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="featmix eval",
        description="Score run folders, roots of runs or weights files, and print the metrics as "
        "JSON. A run keeps its scores, with predictions and plots, in its folder scores/. A "
        "PyramidNet checkpoint of the MoEx or CutMix authors needs no overrides; other weights "
        "need dataset= and backbone=.",
    )
    parser.add_argument("source", metavar="RUN_OR_WEIGHTS", help="one or more; a root is its runs")
    parser.add_argument(
        "--test-set",
        action="append",
        default=[],
        metavar="NAME[=PATH]",
        help="cifar10_c, cifar100_c, imagenet_c, imagenet_a, imagenet_r, a folder of classes, or "
        "test for the dataset's own (the default); may be repeated",
    )
    parser.add_argument(
        "--weights",
        choices=("last", "best", "ema"),
        help="of a run's last epoch (the default), of the best one on validation, or their EMA",
    )
    parser.add_argument(
        "--out", type=Path, metavar="FOLDER", help="write there, and not to the run's scores/"
    )
    parser.add_argument(
        "--no-ema", action="store_true", help="of a weights file with an EMA copy, score the other"
    )
    parser.add_argument(
        "--class-map",
        type=Path,
        metavar="FILE",
        help="a weights file's classes, one name a line, in the order of its logits",
    )
    options = parse_with_overrides(parser, arguments, takes_paths=True)
    options.sources = [Path(each).expanduser() for each in (options.source, *options.paths)]
    return options


def _sources_in(given: Path) -> list[Path]:
    """A root's finished runs, without their stages; anything else as it is."""
    if is_run(given) or not (runs := StoredRun.scan(given)):
        return [given]
    finished = []
    for run in runs:
        if not (run.result or run.damage):  # The scoring of a damaged run says what is wrong.
            warn(f"{run.path} is left out: it has not finished.")
        elif run.kind == "train":
            finished.append(run.path)
    if finished:
        return finished
    raise FeatmixError(f"{given} has no finished run. An unfinished one is scored by its own path.")


def _tried(source: Path, options: argparse.Namespace, notes: Notes, place: str) -> bool:
    """Whether it was scored. Its failure does not cost the others."""
    complain(f"{place}: {source}")
    try:
        _score(source, options, notes)
    except DeviceLost:
        raise
    except (FeatmixError, OSError) as error:
        complain(f"error: {error}")
    except Exception:
        complain(traceback.format_exc())
    else:
        return True
    return False


def _print_scores(notes: dict[Path, Notes], is_single: bool, by_set: bool) -> None:
    """By source if there may be several, and then by test set if any was named."""
    found = {str(source): each["scores"] for source, each in notes.items() if each["scores"]}
    if not by_set:
        found = {source: next(iter(scores.values())) for source, scores in found.items()}
    if found:
        print(json.dumps(next(iter(found.values())) if is_single else found, indent=1))


def _score(source: Path, options: argparse.Namespace, notes: Notes) -> None:
    refuse_if_dropped(RunFolder(source).checkpoint if source.is_dir() else source)
    if not source.exists():
        raise FeatmixError(f"There is no run folder or weights file at {source}.")
    typed = [each.key_or_group for each in parse(options.overrides)]
    notes["request"] = {
        "test_sets": list(dict.fromkeys(options.test_set)) or ["test"],
        "keys": [key for key in typed if key.startswith(_eval_keys())],
        "out": options.out and str(options.out.expanduser()),
    }
    if "test" not in notes["request"]["test_sets"]:
        for key in (key for key in typed if key in OWN_SPLIT_KEYS):
            raise FeatmixError(
                f"{key} would have no effect: it is for the dataset's own test split."
            )
    folder = RunFolder(source if source.is_dir() else source.parent)
    if source.is_dir() or (source in (folder.checkpoint, folder.best) and folder.config.exists()):
        if options.no_ema or options.class_map:
            raise FeatmixError("--no-ema and --class-map are for weights files, not for runs.")
        which = options.weights or ("best" if source == folder.best else "last")
        if source == folder.best and which != "best":
            raise FeatmixError(f"{source} is scored as --weights best. Give the run's folder.")
        notes |= {"run": str(folder.path.resolve()), "which": which}
        on_ranks(score, _run_config(folder, options.overrides), notes)
    elif options.weights:
        raise FeatmixError(
            "--weights is for runs. Of a weights file, --no-ema scores the other copy."
        )
    else:
        class_map = options.class_map and str(options.class_map.expanduser())
        notes |= {"weights": str(source), "ema": not options.no_ema, "class_map": class_map}
        on_ranks(score, _weights_config(source, options), notes)


def _eval_keys() -> tuple[str, ...]:
    return (*sorted({key for task in TASKS.values() for key in task.target.eval_keys}), *EVAL_KEYS)


def _run_config(folder: RunFolder, overrides: list[str]) -> Config:
    if not folder.config.exists() or not folder.checkpoint.exists():
        raise FeatmixError(f"{folder.path} is not a run folder with config.yaml and checkpoint.pt.")
    for override in parse(overrides):
        if not override.key_or_group.startswith(_eval_keys()):
            raise FeatmixError(
                f"{override.input_line} cannot change how a run is scored. These can: "
                f"{', '.join(_eval_keys())}*"
            )
    return stored_config(folder.config, overrides)


def _weights_config(path: Path, options: argparse.Namespace) -> Config:
    from featmix.backbones.foreign import weights_from
    from featmix.inference.weights_file import pyramidnet_shape, with_stated_view

    weights, overrides = weights_from(path, ema=not options.no_ema), options.overrides
    if weights.part_of_network:
        raise FeatmixError(
            f"{path} was trained with {' and '.join(weights.part_of_network)}, which acts at test "
            "time too. Score its run folder, whose config.yaml has the settings."
        )
    typed = {override.key_or_group for override in parse(overrides)}
    if "backbone.weights" in typed:
        raise FeatmixError(f"backbone.weights would have no effect: {path} is what is scored.")
    implied = {}
    if shape := pyramidnet_shape(weights.state_dict):
        depth, alpha, classes = shape
        implied["backbone"] = [
            "backbone=pyramidnet200",
            f"backbone.depth={depth}",
            f"backbone.alpha={alpha}",
        ]
        if classes in CIFAR_BY_CLASSES:
            implied["dataset"] = [f"dataset={CIFAR_BY_CLASSES[classes]}"]
    groups = [] if "experiment" in typed else [g for g in ("dataset", "backbone") if g not in typed]
    if unknown := [f"{group}=" for group in groups if group not in implied]:
        raise FeatmixError(
            f"{path} does not say what it was trained with. Add {' and '.join(unknown)}."
        )
    overrides = [*(each for group in groups for each in implied[group]), *overrides]
    config = config_from(["backbone.pretrained=false", *overrides], options.config_dir)
    return with_stated_view(config, weights, path, typed)


def score(config: Config, ranks: Ranks, notes: Notes) -> None:
    """Notes each test set's scores as they come, so that a later failure does not lose them."""
    from featmix.inference.evaluate import (
        Request,  # imports torch
        score_run,
    )
    from featmix.inference.weights_file import score_weights

    asked, settings = notes["request"], flatten(asdict(config))
    # As resolved, so that ${oc.env:SIZE} cannot give two sizes one name.
    overrides = {key: settings.get(re.sub(r"\.\d+\Z", "", key)) for key in asked["keys"]}
    request = Request(asked["test_sets"], overrides, asked["out"] and Path(asked["out"]))
    if "run" in notes:
        scores = score_run(config, RunFolder(Path(notes["run"])), ranks, request, notes["which"])
    else:
        path, class_map = Path(notes["weights"]), notes["class_map"] and Path(notes["class_map"])
        scores = score_weights(config, path, ranks, request, notes["ema"], class_map)
    for name, printed, kept in scores:
        notes["scores"][name] = printed
        notes["kept"] += [str(kept)] if kept else []
