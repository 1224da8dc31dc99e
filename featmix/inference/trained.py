"""A trained network, rebuilt from its run folder or its export alone."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from featmix import plugins, rng
from featmix.augment.stack import Augmented
from featmix.backbones.exports import ExportFolder
from featmix.backbones.weights import read_file
from featmix.config.compose import stored_config
from featmix.config.schema import Config
from featmix.console import warn
from featmix.errors import FeatmixError
from featmix.inference.stored import doubts_about, rebuild_run, restore, saved_after
from featmix.runs.folder import RunFolder
from featmix.training.assemble import augmentations, make_net
from featmix.training.checkpoint import read_weights
from featmix.training.task import Task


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
        task = rebuild_run(config, checkpoint, with_data=False).blank_task()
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
    card = folder.read_card()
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
