"""A trained network, rebuilt from its run folder or its export alone."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from featmix import plugins, rng
from featmix.augment.augmented import Augmented
from featmix.backbones.settings import BackboneSettings
from featmix.backbones.weights import ExportFolder, read_file, refuse_other_grid
from featmix.config.compose import stored_config
from featmix.config.pretraining import PretrainingSettings
from featmix.config.schema import Config
from featmix.console import warn
from featmix.data.catalog import open_dataset
from featmix.data.dataset import Dataset
from featmix.data.images import ArrayImages
from featmix.errors import FeatmixError
from featmix.ranks import ALONE, Ranks
from featmix.registry import BACKBONES, METHODS, TASKS
from featmix.runs.folder import RunFolder
from featmix.training.checkpoint import read_weights, restore_net
from featmix.training.context import RunContext, open_context
from featmix.training.prepare import create_task
from featmix.training.task import Task
from featmix.training.trainer import augmentations, make_net


@dataclass(frozen=True)
class Trained:
    task: Task  # its dataset has the classes, and no samples
    net: Augmented  # in evaluation mode
    description: str  # which weights of which run, in words
    seen: torch.Tensor | None = None  # the digests of the samples that the weights have seen


def load_run(run: str | Path, weights: str = "last") -> nn.Module:
    """The model of a run folder or an export: on the CPU, in float32 and in evaluation mode.

        model = load_run("runs/NAME", weights="best")
        logits = model(model.preprocess("photo.jpg")[None])
        name = model.classes[logits.argmax()]

    `weights` is "last", "best" or "ema". `model.description` says which were taken.
    """
    plugins.load_plugins()
    trained = load_trained(Path(run).expanduser(), weights, ["runtime.device=cpu"])
    return trained.task.inference_model(trained.net, trained.description)


def load_trained(path: Path, which: str, overrides: list[str]) -> Trained:
    """Opens no dataset, starting weights or stage, and leaves the global generators alone."""
    read = _read_export if ExportFolder(path).is_export else _read_run
    config, checkpoint = read(path, which, overrides)
    if not any(line.startswith("dataset.cut_banner=") for line in overrides):
        config.dataset.cut_banner = False  # new photos do not have Aircraft's banner
    with rng.fork_global_generators(config.seed):
        task = create_task(rebuild_run(config, checkpoint, with_data=False))
        task.load_model_card(checkpoint)
        net = make_net(task, augmentations(config))
    restore(net, task, checkpoint, path)
    return Trained(task, net.eval(), checkpoint["description"], checkpoint.get("seen"))


def _read_run(path: Path, which: str, overrides: list[str]) -> tuple[Config, dict[str, Any]]:
    folder = RunFolder(path)
    if not folder.config.is_file():
        raise FeatmixError(f"{path} is neither a run's folder, with a config.yaml, nor an export.")
    finished = folder.finished  # before the weights, as the run may finish meanwhile
    if finished and folder.read_result().get("last") is None:
        raise FeatmixError(f"{path} is a stage that trains no network. Give the run's own folder.")
    config, checkpoint = stored_config(folder.config, overrides), read_weights(folder, which)
    provenance = folder.read_provenance() or {}
    for doubt in doubts_about(config, checkpoint, provenance, finished):
        warn(doubt)
    kind, time = "EMA" if which == "ema" else which, saved_after(checkpoint, finished)
    description = f"the {kind} weights ({time}) of {path.resolve().name}"
    return config, checkpoint | {"description": description, "provenance": provenance}


def _read_export(path: Path, which: str, overrides: list[str]) -> tuple[Config, dict[str, Any]]:
    folder = ExportFolder(path)
    card = folder.read()
    if which != "last":
        raise FeatmixError(
            f"{path} is an export, and holds only {card['description']}. Leave the choice of "
            "weights out."
        )
    methods = read_file(folder.augmentations) if folder.augmentations.exists() else {}
    step = {"_extra_state": torch.tensor(0)}  # `Augmented` saves its count of training calls
    tensors = {"model": read_file(folder.model), "augmentations": methods | step}
    seen = read_file(folder.seen) if folder.seen.exists() else {}
    return stored_config(folder.config, overrides), card | tensors | seen


def rebuild_run(
    config: Config, card: dict[str, Any], ranks: Ranks = ALONE, *, with_data: bool
) -> RunContext:
    """Without its stages and starting weights, which would be overwritten and may be long gone.

    `card` is what `Task.model_card` gave. Without data, the dataset has only its classes.
    """
    mean, std = config.dataset.mean or card.get("mean"), config.dataset.std or card.get("std")
    config = replace(
        config,
        backbone=_without_start(config.backbone, card.get("architecture")),
        dataset=replace(config.dataset, mean=mean, std=std),
        pretraining=PretrainingSettings(),
    )
    classes = card.get("classes")
    if with_data:
        dataset = open_dataset(config.dataset, for_scoring=True, classes=classes)
    else:
        none = ArrayImages(np.empty((0, 1, 1, 3), np.uint8), np.empty(0))
        dataset = Dataset(name=config.dataset.name, classes=classes or [], train=none, test=none)
    context = open_context(config, ranks, dataset)
    refuse_other_grid(context.start.model, card.get("patch_grid"), "this run")
    return context


def restore(net: Augmented, task: Task, checkpoint: dict[str, Any], source: Path) -> None:
    try:
        restore_net(net, checkpoint)
    except RuntimeError as error:
        reason = " ".join(str(error).split()[5:])[:200]
        raise FeatmixError(
            f"The weights in {source} do not fit the network of its config: {reason}"
        ) from error
    if "task" in checkpoint:  # an export has none
        task.load_state_dict(checkpoint["task"])


def doubts_about(
    config: Config, checkpoint: dict[str, Any], provenance: dict[str, Any] | None, finished: bool
) -> list[str]:
    """Why the outputs of these weights are not the finished run's."""
    refuse_edited_network(config, (provenance or {}).get("identity", {}).get("revisions", {}))
    if finished:
        return []
    time = saved_after(checkpoint, finished)
    return [f"This run has not finished: these are its weights after {time}."]


def refuse_edited_network(config: Config, trained_with: dict[str, Any]) -> None:
    """Refuse outside code that computes the outputs, if it is not what trained the weights."""
    methods = [METHODS[name] for name, method in config.aug.chosen.items() if method.acts_in_eval]
    parts = [BACKBONES.get(config.backbone.name), TASKS[str(config.task.name)], *methods]
    for key, now in (item for part in parts if part for item in part.revisions().items()):
        # What follows a plus sign are the revisions of featmix's own base classes.
        was = str(trained_with.get(key, now)).partition("+")[0]
        if was != str(now).partition("+")[0]:
            raise FeatmixError(
                f"The code of {key} has changed since this run. Load the plugin as it was. Or, if "
                f'the edit changes no output, give its class or function revision = "{was}".'
            )
    needed = set(trained_with.get("plugins", "").split("+")) - {""}
    if missing := needed - set(plugins.plugin_revisions().values()):
        raise FeatmixError(
            "This run was trained with a plugin that is now missing or edited. Load it as it was, "
            "with --plugin or $FEATMIX_PLUGINS. Or, if the edit changes no output, set "
            f'__revision__ = "{min(missing)}" at its top.'
        )


def saved_after(checkpoint: dict[str, Any], finished: bool) -> str:
    if (record := checkpoint.get("record")) is None:  # best.pt
        return f"epoch {checkpoint['epoch']}"
    return f"epoch {len(record['history'])}" if finished else f"step {record['step']}"


def _without_start(
    backbone: BackboneSettings, architecture: dict[str, Any] | None
) -> BackboneSettings:
    """`architecture` is what a name such as hf-hub:OWNER/MODEL stood for in training."""
    backbone = replace(backbone, pretrained=False, weights=None, freeze=None)
    if architecture:
        backbone.name = architecture["name"]
        backbone.options = architecture["options"] | backbone.options
    if backbone.name not in BACKBONES:  # a stored config may hold nulls, which timm ignored
        backbone.options = {k: v for k, v in backbone.options.items() if v is not None}
    return backbone
