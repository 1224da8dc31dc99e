"""Builds the network of a run or a weights file, and checks it against the data."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from featmix.augment.outputs import main_logits
from featmix.backbones.patch_grid import refuse_other_grid
from featmix.backbones.weights import find_network, load_backbone, weights_from
from featmix.config.schema import Config
from featmix.console import complain, warn
from featmix.data.catalog import open_dataset
from featmix.data.dataset import Dataset
from featmix.errors import FeatmixError
from featmix.pipeline.assemble import augmentations, make_trainer
from featmix.pipeline.class_order import class_names, class_order
from featmix.pipeline.eval_sets import OWN, no_other_sets
from featmix.pipeline.keeping import Keeper
from featmix.pipeline.normalisation import normalisation_for
from featmix.pipeline.run import Run
from featmix.pipeline.score_sets import Request, Score, score_sets
from featmix.pipeline.stored import doubts_about, rebuild_run, restore
from featmix.ranks import Ranks
from featmix.runs.folder import RunFolder
from featmix.runs.provenance import changed_contents
from featmix.runs.scores import FOLDER
from featmix.training.checkpoint import read_weights


def score_run(
    config: Config, folder: RunFolder, ranks: Ranks, request: Request, which: str = "last"
) -> Iterator[Score]:
    # Before the weights, or a run that finishes meanwhile would pass with earlier ones.
    result = folder.read_result() if folder.finished else None
    checkpoint = read_weights(folder, which)
    classes, with_own = checkpoint.get("classes", []), OWN in request.test_sets
    if not with_own and config.task_settings.samples != "images":
        raise no_other_sets(config)
    run = rebuild_run(config, checkpoint, ranks, with_data=with_own)
    _refuse_other_classes(classes, run, folder.path)
    provenance = folder.read_provenance()
    doubts = doubts_about(config, checkpoint, provenance, finished=result is not None)
    for doubt in doubts:
        warn(doubt + " Its scores are not kept." * (request.out is None))
    keeper = Keeper(request.out, folder.path, which)
    if request.out is None and not doubts:
        keeper = Keeper(folder.path / FOLDER, folder.path, which, result)
    dataset, changed = run.context.dataset, set()
    if with_own:
        changed = _compare_data(dataset, config, provenance)
        # Another subset of another copy cannot be compared with what the run saw.
        seen = provenance and provenance["identity"]["data"]["test"]
        if "dataset.root" in request.overrides and seen != dataset.test.fingerprint():
            changed.add("test")
    task = run.blank_task()
    if task.needs_model_card or not len(dataset.train):
        task.load_model_card(checkpoint | {"provenance": provenance or {}})
    trainer = make_trainer(task, augmentations(run.context.config))
    restore(trainer.net, task, checkpoint, folder.path)
    yield from score_sets(trainer, request, keeper, "val" not in changed, "test" in changed)


def _compare_data(dataset: Dataset, config: Config, provenance: dict[str, Any] | None) -> set[str]:
    """Warn of the splits that are not what the run saw, and return their names."""
    if provenance is None:  # a stopped run of an earlier featmix
        if dataset.val is not None:
            warn(
                "This run has no record of its data. If images were added or removed since, it "
                "may have trained on these val images."
            )
        return set()
    identity = provenance["identity"]
    seen, asked = identity["recipe"].get("dataset", {}), config.recipe()["dataset"]
    overridden = {key for key in seen | asked if seen.get(key) != asked.get(key)}
    if "cut_banner" in overridden:  # the same files, with other fingerprints
        as_trained = replace(config.dataset, cut_banner=not config.dataset.cut_banner)
        dataset = open_dataset(as_trained, for_scoring=True, classes=dataset.classes)
    now = dataset.fingerprint()
    changed = {name for name in now if identity["data"].get(name) != now[name]}
    if contents := provenance.get("contents"):
        changed.update(changed_contents(contents, dataset.contents()))
    if overridden & {"test_size", "test_split"}:
        changed.discard("test")
    if not len(dataset.train) and "test" not in changed:
        changed.discard("train")
    if changed:
        names = " and ".join(name for name in now if name in changed)
        message = f"The {names} data in {dataset.folder or dataset.name} is not what this run saw."
        if "val" in changed:
            message += " It may have trained on these val images, so they are not scored."
        if {"train", "test"} <= changed:
            message += " If images have changed sides, the test score is too good."
        warn(message)
    return changed


def score_weights(
    config: Config,
    source: Path,
    ranks: Ranks,
    request: Request,
    ema: bool = True,
    class_map: Path | None = None,
) -> Iterator[Score]:
    """Of the config's methods, those stay that act at test time, such as ShakeDrop."""
    active = {name: method.acts_in_eval for name, method in config.aug.methods.items()}
    aug = replace(config.aug, active=active)
    # Published scores are float32's, and bfloat16 would move them by a few images.
    precision = "float32" if config.runtime.precision == "auto" else config.runtime.precision
    config = replace(config, aug=aug, runtime=replace(config.runtime, precision=precision))
    weights = weights_from(source, ema)
    known = list(dict.fromkeys(class_names(class_map))) if class_map else weights.classes
    run = rebuild_run(config, {"classes": known}, ranks, with_data=True)
    context = run.context
    mean, std, normalised = normalisation_for(
        weights, str(source), config, context.dataset, context.start.model
    )
    run = replace(run, context=replace(context, mean=mean, std=std))
    trainer = run.blank_trainer()
    for name in trainer.net.weights:
        raise FeatmixError(f"{source} has no weights for {name}. Leave it out of aug=.")
    model = trainer.net.model
    if type(model) is not type(run.context.start.model):
        raise FeatmixError(
            f"The model of task={config.task.name} is scored from its run folder, not from "
            f"{source} alone."
        )
    weights = find_network(model, weights, str(source), ema)
    refuse_other_grid(model, weights.patch_grid, str(source))
    loaded = load_backbone(model, weights.state_dict, str(source), keep_fitting_classifier=True)
    if not {name for name, _ in model.named_parameters()} <= set(loaded):
        is_test_only = not len(context.dataset.train)
        hint = " If the test images lack some classes, list all in --class-map." * is_test_only
        raise FeatmixError(
            f"{source} has no classifier for the {trainer.net.num_classes} classes of "
            f"dataset={config.dataset.name}. Choose the dataset that it was trained on. A head "
            f"outside the network is not loaded.{hint}"
        )
    classes = context.dataset.classes
    order, ordered = class_order(weights, classes, source, class_map)
    if order != classes:
        if sorted(order) != sorted(classes):
            _refuse_other_classes(order, run, source)
        _reorder_logits(model, [order.index(name) for name in classes], context.runtime.device)
    which = weights.which or "the weights"
    complain(f"Taking {which} in {source}, with classes in {ordered}, {normalised}.")
    if context.dataset.is_test_drawn and len(context.dataset.train) and OWN in request.test_sets:
        warn(
            f"featmix drew these test images from {context.dataset.folder}. If {source} was "
            "trained on that folder by another tool, it has seen them, and the score is too good."
        )
    if config.dataset.val_fraction and OWN in request.test_sets:
        warn(
            f"{source} may have been trained on the images that dataset.val_fraction holds out, "
            "so they are not scored. Only a run's folder tells."
        )
    keeper = Keeper(request.out, source)
    yield from score_sets(trainer, request, keeper, with_val=not config.dataset.val_fraction)


def _reorder_logits(model: nn.Module, columns: list[int], device: torch.device) -> None:
    index = torch.tensor(columns, device=device)
    model.register_forward_hook(lambda _m, _x, output: main_logits(output, len(index))[:, index])


def _refuse_other_classes(classes: list[str], run: Run, source: Path) -> None:
    if classes != run.context.dataset.classes:
        raise FeatmixError(
            f"{source} was trained on other classes than those of "
            f"{run.context.dataset.folder}. Point dataset.root at a copy with the same classes."
        )
