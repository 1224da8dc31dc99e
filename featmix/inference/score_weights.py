"""Scores a weights file or an export, whose network the command describes."""

from collections.abc import Collection, Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import nn

from featmix.augment.outputs import main_logits
from featmix.backbones.patch_grid import refuse_other_grid
from featmix.backbones.settings import own_networks
from featmix.backbones.stated import stated_value
from featmix.backbones.weights import Weights, find_network, listed, load_backbone, weights_from
from featmix.config.schema import Config
from featmix.console import complain
from featmix.errors import FeatmixError
from featmix.inference.class_order import class_names, class_order
from featmix.inference.eval_sets import OWN
from featmix.inference.keeping import Keeper
from featmix.inference.normalisation import normalisation_for
from featmix.inference.score_sets import Request, Score, score_sets
from featmix.inference.scoring import refuse_other_classes
from featmix.inference.stored import rebuild_run
from featmix.ranks import Ranks
from featmix.settings import as_typed
from featmix.training.context import having_seen

VIEW_KEYS = ("image_size", "crop_fraction", "squash", "interpolation", "mean", "std")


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
    weights = weights_from(source, ema).without(config.backbone.ignore)
    pixel_range = config.dataset.pixel_range or weights.decoding.get("pixel_range")
    config = replace(config, dataset=replace(config.dataset, pixel_range=pixel_range))
    lists = [one.value for one in weights.stated if one.setting == "classes"]
    known = weights.classes or max(lists, key=len, default=[])
    known = list(dict.fromkeys(class_names(class_map))) if class_map else known
    run = rebuild_run(config, {"classes": known}, ranks, with_data=True)
    context = having_seen(run.context, weights.seen)
    dataset = context.dataset
    is_drawn = dataset.is_test_drawn and len(dataset.train) and OWN in request.test_sets
    if is_drawn and weights.seen is None:
        raise FeatmixError(
            f"{source} has no record of the samples that it has seen, and may have been trained on "
            f"those that featmix would draw from {dataset.folder} for testing. If it has seen none "
            "of that folder, set dataset.test_fraction=1. Otherwise give --test-set FOLDER."
        )
    weights = find_network(context.start.model, weights, str(source), ema)
    _refuse_other_architecture(weights, config.backbone.name, source)
    mean, std, normalised = normalisation_for(
        weights, str(source), config, dataset, context.start.model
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
    refuse_other_grid(model, weights.patch_grid, str(source))
    loaded = load_backbone(model, weights.state_dict, str(source), keep_fitting_classifier=True)
    if not {name for name, _ in model.named_parameters()} <= set(loaded):
        found = [f"{n} {tuple(t.shape)}" for n, t in weights.state_dict.items() if n not in loaded]
        hint = " If the test images lack some classes, list all in --class-map."
        raise FeatmixError(
            f"{source} has no classifier for the {trainer.net.num_classes} classes of "
            f"dataset={config.dataset.name}: its head has {listed(found) or 'no tensors'}. Choose "
            f"the dataset and the backbone that it was trained with."
            + ("" if len(dataset.train) else hint)
        )
    classes = dataset.classes
    order, ordered = class_order(weights, classes, source, class_map)
    if order != classes:
        if sorted(order) != sorted(classes):
            refuse_other_classes(order, run, source)
        _reorder_logits(model, [order.index(name) for name in classes], context.runtime.device)
    which = weights.which or "the weights"
    complain(f"Taking {which} in {source}, with classes in {ordered}, {normalised}.")
    keeper = Keeper(request.out, source)
    # Without a record, the weights may have seen what dataset.val_fraction holds out.
    with_val = weights.seen is not None or not config.dataset.val_fraction
    yield from score_sets(trainer, request, keeper, with_val)


def with_stated_view(
    config: Config, weights: Weights, source: Path, typed: Collection[str]
) -> Config:
    """The test images are resized and cropped as the file states, except where the command says."""
    stated = weights.without(config.backbone.ignore).stated
    keys = [key for key in VIEW_KEYS if f"dataset.{key}" not in typed]
    view = {key: value for key in keys if (value := stated_value(stated, key, source)) is not None}
    if "crop_fraction" in keys and (resize := stated_value(stated, "resize", source)):
        size = stated_value(stated, "image_size", source) or view.setdefault("image_size", resize)
        view.setdefault("crop_fraction", np.min(size).item() / np.min(resize).item())
    if "crop_fraction" in view and config.dataset.crop == "pad" and "dataset.crop" not in typed:
        view["crop"] = "window"  # `pad` tests on the whole image
    if not view or config.task_settings.samples != "images":
        return config
    overrides = " ".join(
        f"dataset.{key}={as_typed(value, rounded=True)}" for key, value in view.items()
    )
    complain(f"Taking {overrides} from {source}.")
    dataset = replace(config.dataset, **view)
    dataset.check()
    return replace(config, dataset=dataset)


def _refuse_other_architecture(weights: Weights, name: str, source: Path) -> None:
    """Some of timm's have the same tensors, as efficientnet_b0 and tf_efficientnet_b0 do."""
    if name in own_networks() or ":" in name:
        return
    from timm import is_model  # slow to import

    for _, place, stated in (one for one in weights.stated if one.setting == "architecture"):
        if is_model(stated) and stated.partition(".")[0] != name.partition(".")[0]:
            raise FeatmixError(f"{source} states {place}={stated}. Set backbone.name={stated}.")


def _reorder_logits(model: nn.Module, columns: list[int], device: torch.device) -> None:
    index = torch.tensor(columns, device=device)
    model.register_forward_hook(lambda _m, _x, output: main_logits(output, len(index))[:, index])
