"""Scores stored weights on a dataset's held-out splits."""

from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

from featmix.backbones.weights import Weights, load_backbone
from featmix.config.pretraining import PretrainingSettings
from featmix.config.schema import Config
from featmix.console import complain, warn
from featmix.errors import FeatmixError
from featmix.pipeline.prepare import prepare_run
from featmix.pipeline.run import Run
from featmix.ranks import Ranks
from featmix.runs.folder import RunFolder
from featmix.training.checkpoint import read_checkpoint, restore_net
from featmix.training.cuda_errors import explaining_out_of_memory
from featmix.training.evaluation import evaluate, held_out_splits
from featmix.training.trainer import Trainer


def score_run(config: Config, folder: RunFolder, ranks: Ranks) -> dict[str, Any]:
    checkpoint = read_checkpoint(folder.checkpoint)
    run = _prepare(config, checkpoint.get("mean"), checkpoint.get("std"), ranks)
    _refuse_other_classes(checkpoint.get("classes", []), run, folder.path)
    if folder.finished:
        trained_with = folder.read_result()["provenance"]["identity"]["revisions"]
        for name, now in (config.shared_revisions() | config.method_revisions()).items():
            if trained_with.get(name, now) != now:
                warn(f"The code of {name} has changed since this run, so its score may be wrong.")
    else:
        step = checkpoint["record"]["step"]
        warn(f"This run has not finished: these are its weights after step {step}.")
    trainer = run.blank_trainer()
    restore_net(trainer.net, checkpoint)
    return _score(run, trainer)


def score_weights(config: Config, weights: Weights, source: Path, ranks: Ranks) -> dict[str, Any]:
    """Of the config's methods, those stay that act at test time, such as ShakeDrop."""
    active = {name: method.acts_in_eval for name, method in config.aug.methods.items()}
    aug = replace(config.aug, active=active)
    # Published scores are float32's, and bfloat16 would move them by a few images.
    precision = "float32" if config.runtime.precision == "auto" else config.runtime.precision
    config = replace(config, aug=aug, runtime=replace(config.runtime, precision=precision))
    run = _prepare(config, weights.mean, weights.std, ranks)
    trainer = run.blank_trainer()
    for name in trainer.net.weights:
        raise FeatmixError(f"{source} has no weights for {name}. Leave it out of aug=.")
    model = trainer.net.model
    if type(model) is not type(run.context.start.model):
        raise FeatmixError(
            f"The model of task={config.task.name} is scored from its run folder, not from "
            f"{source} alone."
        )
    loaded = load_backbone(model, weights.state_dict, str(source), keep_fitting_classifier=True)
    if not {name for name, _ in model.named_parameters()} <= set(loaded):
        raise FeatmixError(
            f"{source} has no classifier for the {trainer.net.num_classes} classes of "
            f"dataset={config.dataset.name}. Choose the dataset that it was trained on."
        )
    if weights.classes is not None:
        _refuse_other_classes(weights.classes, run, source)
    return _score(run, trainer)


def _refuse_other_classes(classes: list[str], run: Run, source: Path) -> None:
    if classes != run.context.dataset.classes:
        raise FeatmixError(
            f"{source} was trained on other classes than those of "
            f"{run.context.dataset.folder}. Point dataset.root at a copy with the same classes."
        )


def _prepare(
    config: Config, mean: list[float] | None, std: list[float] | None, ranks: Ranks
) -> Run:
    """Without the starting weights, which would be overwritten and may be long gone."""
    backbone = replace(config.backbone, pretrained=False, weights=None, freeze=None)
    dataset = replace(
        config.dataset, mean=config.dataset.mean or mean, std=config.dataset.std or std
    )
    config = replace(config, backbone=backbone, dataset=dataset, pretraining=PretrainingSettings())
    return prepare_run(config, ranks)


def _score(run: Run, trainer: Trainer) -> dict[str, Any]:
    """Shaped like `last` in result.json."""
    scores = {}
    splits = held_out_splits(trainer.task)
    complain(f"Scoring on {trainer.runtime}.")  # standard output is for the JSON
    size = splits["test"].batch_size
    remedy = "Set runtime.device=cpu."
    if 1 < size == run.context.micro_batch_size:
        remedy = f"Set train.batch_size={size // 2}."
    with (
        trainer.runtime.configured(),
        explaining_out_of_memory(f"while scoring batches of {size}", remedy),
    ):
        for name, split in splits.items():
            with closing(split.loader):
                scores[name] = evaluate(trainer.net, trainer.task, split, trainer.runtime, name)
    return {**scores.pop("test"), "test_examples": splits["test"].examples, **scores}
