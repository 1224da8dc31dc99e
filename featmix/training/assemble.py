"""From a task to its network on the device, its optimiser, and all that the loop needs."""

from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn

from featmix.augment.layers import describe_layers, layer_names
from featmix.augment.method import Augmentation
from featmix.augment.stack import Augmented
from featmix.backbones.freeze import freeze_through
from featmix.config.schema import Config
from featmix.config.training import USUAL_WARMUP_STEPS
from featmix.errors import FeatmixError, did_you_mean
from featmix.registry import METHODS
from featmix.training.context import backbones_in
from featmix.training.evaluation import held_out_splits
from featmix.training.loop import Training
from featmix.training.optimizer import decay_options, make_optimizer
from featmix.training.schedule import Schedule
from featmix.training.task import Task
from featmix.training.trainer import Trainer


def augmentations(config: Config) -> list[Augmentation]:
    methods = config.aug.methods.items()
    return [METHODS[name].create(settings).in_run(config) for name, settings in methods]


def make_net(task: Task, methods: Iterable[Augmentation]) -> Augmented:
    context = task.context
    context.seed_weights("task weights")
    model, classes = task.build_model(), max(1, len(context.dataset.classes))
    context.seed_weights("augmentation weights")
    config, methods = context.config, list(methods)
    one_of = config.aug.alternatives if methods else ()  # a stage may train without methods
    net = Augmented(
        model, methods, num_classes=classes, seed=config.seed, passes=task.passes, one_of=one_of
    )
    net.to(context.runtime.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    net.use_settings(context.suited_settings if methods else {})
    net.check(task.example_batch())
    return net


def make_trainer(task: Task, methods: Iterable[Augmentation]) -> Trainer:
    context, net = task.context, make_net(task, methods)
    frozen = [*_freeze(task, net.model), *task.freeze(net.model)]
    of_methods = {"params": net.weights.parameters(), "lr": context.new_lr}
    optim, groups = context.config.optim, [*task.param_groups(net.model), of_methods]
    optimizer = make_optimizer(net, optim, groups, decay_options(context, net))
    seed = context.config.seed
    return Trainer(net, task, optimizer, context.runtime, seed, frozen, optim.clip_norm)


def warmup_steps(task: Task) -> int:
    """`optim.warmup_steps`, or what its default comes to. It is known before any stage has run."""
    config = task.context.config
    if config.optim.warmup_steps is not None:
        return config.optim.warmup_steps
    steps = config.train.epochs * task.fewest_batches()
    return USUAL_WARMUP_STEPS if steps > USUAL_WARMUP_STEPS else max(1, steps // 5)


def make_training(trainer: Trainer, cycles: int = 1, **options: Any) -> Training:
    """`options` are further fields of `Training`."""
    task, config = trainer.task, trainer.task.context.config
    if config.train.ema_decay is not None:  # only now, as a stage may have given the weights
        trainer.start_ema(config.train.ema_decay)
    samples = task.train_samples()
    batches, weights = partial(task.batch_indices, samples), task.sample_weights(samples)
    optim = replace(config.optim, warmup_steps=warmup_steps(task))
    schedule = Schedule(config.train, optim, batches, weights, cycles)
    if config.optim.warmup_steps and config.optim.warmup_steps >= schedule.steps:
        raise FeatmixError(
            f"optim.warmup_steps={optim.warmup_steps} would take up all of the run's "
            f"{schedule.steps:,} steps. Lower it, or raise train.epochs."
        )
    return Training(
        trainer, schedule, task.build_loader(samples, "train"), held_out_splits(task), **options
    )


def _freeze(task: Task, model: nn.Module) -> list[nn.Module]:
    layer = task.context.config.backbone.freeze
    if layer is None:
        return []
    paths, copies = layer_names(model), backbones_in(model).values()
    freeze = partial(freeze_through, model, example_input=task.example_batch(), passes=task.passes)
    if layer in paths:
        return freeze(model.get_submodule(paths[layer]))
    if not copies or not all(layer in layer_names(copy) for copy in copies):
        raise FeatmixError(
            f"backbone.freeze={layer} is not a layer of this model.{did_you_mean(layer, paths)}\n"
            f"{describe_layers(model)}"
        )
    return [
        frozen
        for copy in copies
        for frozen in freeze(copy.get_submodule(layer_names(copy)[layer]), within=copy)
    ]
