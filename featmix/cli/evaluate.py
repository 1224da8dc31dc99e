"""featmix eval: score a run, or a weights file."""

import argparse
import json
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

from featmix.backbones.dropped import refuse_if_dropped
from featmix.cli.arguments import parse_with_overrides
from featmix.config.compose import config_from, stored_config
from featmix.config.overrides import parse
from featmix.config.schema import Config
from featmix.errors import FeatmixError
from featmix.launch.launched import is_other_rank
from featmix.launch.ranks import on_ranks
from featmix.launch.work import Notes
from featmix.ranks import Ranks
from featmix.registry import TASKS
from featmix.runs.folder import RunFolder

# What may differ between training and scoring.
EVAL_KEYS = (
    *(f"dataset.{key}" for key in ("root", "test_size", "image_size", "crop_fraction", "squash")),
    *(f"dataset.{key}" for key in ("interpolation", "cut_banner", "mean", "std")),
    *(f"dataset.{key}" for key in ("test_fraction", "lists", "file_column", "label_column")),
    "train.batch_size",
    "runtime.",
)
CIFAR_BY_CLASSES = {10: "cifar10", 100: "cifar100"}


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="featmix eval",
        description="Score a run folder or a weights file, and print the metrics as JSON. A "
        "PyramidNet checkpoint of the MoEx or CutMix authors needs no overrides; other weights "
        "need dataset= and backbone=.",
    )
    parser.add_argument("source", type=Path, metavar="RUN_OR_WEIGHTS")
    parser.add_argument(
        "--no-ema", action="store_true", help="of a weights file with an EMA copy, score the other"
    )
    parser.add_argument(
        "--class-map",
        type=Path,
        metavar="FILE",
        help="a weights file's classes, one name a line, in the order of its logits",
    )
    options = parse_with_overrides(parser, arguments)
    source: Path = options.source.expanduser()
    refuse_if_dropped(RunFolder(source).checkpoint if source.is_dir() else source)
    if not source.exists():
        raise FeatmixError(f"There is no run folder or weights file at {source}.")
    folder = RunFolder(source if source.is_dir() else source.parent)
    with redirect_stdout(sys.stderr):  # only the JSON goes to standard output
        if source.is_dir() or (source == folder.checkpoint and folder.config.exists()):
            if options.no_ema or options.class_map:
                raise FeatmixError("--no-ema and --class-map are for weights files, not for runs.")
            scores = _score_run(folder, options.overrides)
        else:
            scores = _score_weights(source, options)
    if not is_other_rank():
        print(json.dumps(scores, indent=1))
    return 0


def _score_run(folder: RunFolder, overrides: list[str]) -> dict[str, Any]:
    if not folder.config.exists() or not folder.checkpoint.exists():
        raise FeatmixError(f"{folder.path} is not a run folder with config.yaml and checkpoint.pt.")
    allowed = (
        *sorted({key for task in TASKS.values() for key in task.target.eval_keys}),
        *EVAL_KEYS,
    )
    for override in parse(overrides):
        if not override.key_or_group.startswith(allowed):
            raise FeatmixError(
                f"{override.input_line} cannot change how a run is scored. These can: "
                f"{', '.join(allowed)}*"
            )
    notes = {"run": str(folder.path)}
    return on_ranks(score, stored_config(folder.config, overrides), notes)["scores"]


def _score_weights(path: Path, options: argparse.Namespace) -> dict[str, Any]:
    from featmix.backbones.weights import pyramidnet_shape, read_weights

    weights, overrides = read_weights(path, ema=not options.no_ema), options.overrides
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
    class_map = options.class_map and str(options.class_map.expanduser())
    notes = {"weights": str(path), "ema": not options.no_ema, "class_map": class_map}
    return on_ranks(score, config, notes)["scores"]


def score(config: Config, ranks: Ranks, notes: Notes) -> None:
    from featmix.pipeline.scoring import score_run, score_weights  # imports torch

    if "run" in notes:
        notes["scores"] = score_run(config, RunFolder(Path(notes["run"])), ranks)
    else:
        path, class_map = Path(notes["weights"]), notes["class_map"] and Path(notes["class_map"])
        notes["scores"] = score_weights(config, path, ranks, notes["ema"], class_map)
