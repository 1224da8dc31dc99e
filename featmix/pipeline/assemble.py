"""Puts a model on the device, with its augmentations, frozen part and optimiser."""

from collections.abc import Collection, Iterable
from dataclasses import replace

import torch
from torch import nn

from featmix import rng
from featmix.augment.layers import describe_layers, layer_names
from featmix.augment.method import Augmentation, from_settings
from featmix.augment.stack import Augmented
from featmix.backbones.freeze import freeze_through
from featmix.pipeline.jobs import RunContext
from featmix.config.schema import Config
from featmix.errors import FeatmixError, did_you_mean
from featmix.training.optimizer import make_optimizer
from featmix.training.settings import OptimSettings
from featmix.training.trainer import Trainer
from featmix.training.task import Task


def augmentations(config: Config) -> list[Augmentation]:
    return [from_settings(name, settings) for name, settings in config.aug.methods.items()]


def make_net(context: RunContext, model: nn.Module, methods: Iterable[Augmentation]) -> Augmented:
    seed = context.config.seed
    torch.default_generator.manual_seed(rng.seed_for(seed, "augmentation weights"))
    net = Augmented(model, methods, num_classes=len(context.dataset.classes), seed=seed)
    net.to(context.runtime.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    net.check(context.blank_inputs())
    return net


def make_learner(
    context: RunContext, net: Augmented, task: Task, optim: OptimSettings, new: Collection[str]
) -> Trainer:
    """`new` names the model's parameters that the starting weights lack."""
    frozen = [*_freeze(context, net.model), *context.freeze(net.model)]
    new_parameters = [parameter for name, parameter in net.model.named_parameters() if name in new]
    if context.start.fingerprint is None:
        optim = replace(optim, new_lr=None)
    optimizer = make_optimizer(net, optim, [*new_parameters, *net.weights.parameters()])
    return Trainer(net, task, optimizer, context.runtime, context.config.seed, frozen)


def _freeze(context: RunContext, model: nn.Module) -> list[nn.Module]:
    layer = context.config.backbone.freeze
    if layer is None:
        return []
    paths = layer_names(model)
    if layer not in paths:
        raise FeatmixError(
            f"backbone.freeze={layer} is not a layer of this model.{did_you_mean(layer, paths)}\n"
            f"{describe_layers(model)}"
        )
    return freeze_through(model, model.get_submodule(paths[layer]), context.blank_inputs())
