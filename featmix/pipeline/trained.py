"""A trained network, rebuilt from its run folder or its export alone."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from featmix import plugins
from featmix.augment.stack import Augmented
from featmix.backbones.exports import ExportFolder
from featmix.backbones.settings import BackboneSettings
from featmix.backbones.weights import read_file
from featmix.config.compose import stored_config
from featmix.config.pretraining import PretrainingSettings
from featmix.config.schema import Config
from featmix.console import warn
from featmix.data.array_images import ArrayImages
from featmix.data.dataset import Dataset
from featmix.errors import FeatmixError
from featmix.pipeline.assemble import augmentations, make_net
from featmix.pipeline.prepare import wrapped_by_methods
from featmix.pipeline.run import Run, seeded_start
from featmix.registry import BACKBONES
from featmix.runs.folder import RunFolder
from featmix.training.checkpoint import read_weights, restore_net
from featmix.training.context import RunContext
from featmix.training.runtime import resolve_runtime
from featmix.training.task import Task


@dataclass(frozen=True)
class Trained:
    task: Task  # its dataset has the classes, and no samples
    net: Augmented  # in evaluation mode
    description: str  # which weights of which run, in words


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
    """Opens no dataset, starting weights or stage, and leaves torch's generator as it was."""
    read = _read_export if ExportFolder(path).is_export else _read_run
    config, checkpoint = read(path, which, overrides)
    with torch.random.fork_rng(devices=[]):
        task = wrapped_by_methods(Run(_context(config, checkpoint))).blank_task()
        task.load_model_card(checkpoint)
        net = make_net(task, augmentations(config))
    try:
        restore_net(net, checkpoint)
    except RuntimeError as error:
        reason = " ".join(str(error).split()[5:])[:200]
        raise FeatmixError(
            f"The weights in {path} do not fit the network of its config: {reason}"
        ) from error
    if "task" in checkpoint:
        task.load_state_dict(checkpoint["task"])
    return Trained(task, net.eval(), checkpoint["description"])


def _read_run(path: Path, which: str, overrides: list[str]) -> tuple[Config, dict[str, Any]]:
    folder = RunFolder(path)
    if not folder.config.is_file():
        raise FeatmixError(f"{path} is neither a run's folder, with a config.yaml, nor an export.")
    if folder.finished and folder.read_result().get("last") is None:
        raise FeatmixError(f"{path} is a stage that trains no network. Give the run's own folder.")
    config, checkpoint = stored_config(folder.config, overrides), read_weights(folder, which)
    if which == "best":
        kind, time = "best", f"epoch {checkpoint['epoch']}"
    else:
        kind, record = "EMA" if which == "ema" else "last", checkpoint["record"]
        time = f"epoch {len(record['history'])}" if folder.finished else f"step {record['step']}"
    if not folder.finished:
        warn(f"This run has not finished: these are its weights after {time}.")
    provenance = folder.read_provenance() or {}
    trained_with = provenance.get("identity", {}).get("revisions", {})
    for name, now in (config.shared_revisions() | config.method_revisions()).items():
        if trained_with.get(name, now) != now:
            warn(f"The code of {name} has changed since this run, so its outputs may be wrong.")
    description = f"the {kind} weights ({time}) of {path.resolve().name}"
    return config, checkpoint | {"description": description, "provenance": provenance}


def _read_export(path: Path, which: str, overrides: list[str]) -> tuple[Config, dict[str, Any]]:
    folder = ExportFolder(path)
    card = folder.read_card()
    if which != "last":
        raise FeatmixError(
            f"{path} is an export, and holds only {card['description']}. Leave the choice of "
            "weights out."
        )
    methods = read_file(folder.augmentations) if folder.augmentations.exists() else {}
    step = {"_extra_state": torch.tensor(0)}  # `Augmented` saves its count of training calls
    tensors = {"model": read_file(folder.model), "augmentations": methods | step}
    return stored_config(folder.config, overrides), card | tensors


def _context(config: Config, checkpoint: dict[str, Any]) -> RunContext:
    backbone = _without_start(config.backbone, checkpoint.get("architecture"))
    config = replace(config, backbone=backbone, pretraining=PretrainingSettings())
    empty = ArrayImages(np.empty((0, 1, 1, 3), np.uint8), np.empty(0))
    classes = checkpoint.get("classes", [])
    dataset = Dataset(name=config.dataset.name, classes=classes, train=empty, test=empty)
    mean, std = checkpoint.get("mean", dataset.mean), checkpoint.get("std", dataset.std)
    start = seeded_start(config, dataset)
    return RunContext(config, resolve_runtime(config.runtime), dataset, start, mean, std)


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
