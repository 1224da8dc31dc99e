"""The training step, and how a trainer is built from a task."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from copy import deepcopy
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.parallel import DistributedDataParallel

from featmix import rng
from featmix.augment.augmented import Augmented, Plan
from featmix.augment.layers import describe_layers, layer_names
from featmix.augment.method import Augmentation
from featmix.backbones.freeze import freeze_through
from featmix.config.schema import Config
from featmix.errors import FeatmixError, did_you_mean
from featmix.registry import METHODS
from featmix.training.context import backbones_in
from featmix.training.distributed import ProcessGroup
from featmix.training.fast_paths import FastPaths, FastPathTrial, eager_paths, sparing_buffers
from featmix.training.optim import Ema, decay_options, make_optimizer
from featmix.training.runtime import Runtime
from featmix.training.stage import HasStages
from featmix.training.task import StepOutput, Task

# The loop writes these columns of metrics.jsonl, so a task's logs cannot use their names.
RESERVED_LOG_NAMES = frozenset({"step", "epoch", "lr", "loss"})


class TaskStep(nn.Module):
    """The task's forward pass and loss. It is a module so that DDP can wrap it."""

    def __init__(self, net: Augmented, task: Task) -> None:
        super().__init__()
        self.net, self.task = net, task
        self.loss_names: dict[str, None] = {}  # The methods' further losses, in a fixed order.

    def forward(self, batch: Any, plan: Plan) -> StepOutput:
        if (masks := getattr(batch, "masks", None)) is not None:
            plan = replace(plan, extras={"masks": masks})
        with self.net.collect_losses() as losses:
            out = self.task.train_step(self.net, batch, plan)
        self.loss_names |= dict.fromkeys(losses)
        if not self.loss_names:
            return out
        if taken := losses.keys() & {*out.logs, *RESERVED_LOG_NAMES}:
            raise FeatmixError(f"A method's loss cannot be named {min(taken)}: that log exists.")
        # Every step logs the same names, also when a method is off.
        logs = {name: losses.get(name, torch.zeros_like(out.loss)) for name in self.loss_names}
        return StepOutput(sum(losses.values(), out.loss), out.num_mixed, {**out.logs, **logs})


class Trainer:
    """Trains `net` on `task`. The modules in `frozen` stay in evaluation mode.

    A step never waits for the device: it returns tensors, which the loop reads now and then.
    """

    def __init__(
        self,
        net: Augmented,
        task: Task,
        optimizer: torch.optim.Optimizer,
        runtime: Runtime,
        seed: int,
        frozen: Sequence[nn.Module] = (),
        clip_norm: float | None = None,
    ) -> None:
        self.net, self.task, self.optimizer, self.runtime = net, task, optimizer, runtime
        self.seed, self.frozen, self.clip_norm = seed, frozen, clip_norm
        is_scaled = runtime.precision == "float16"
        self.scaler = torch.amp.GradScaler(runtime.device.type, enabled=is_scaled)
        self.task_step: nn.Module = TaskStep(net, task)
        self.fast_paths = eager_paths(net, runtime)
        self.ema: Ema | None = None
        self.log_names: tuple[str, ...] = ()

    def step(
        self,
        micro_batches: Iterable[Any],
        loss_weights: Sequence[float],
        step: int,
        progress: float,
    ) -> Tensor:
        """Take one optimiser step. Return this rank's share of [loss, samples mixed, *logs].

        A loss weight is its micro-batch's fraction of the batch that all ranks share.
        """
        # Rank 0 leaves its number out, so that it draws as a process on its own does.
        rank = () if self.runtime.ranks.is_main else (self.runtime.ranks.rank,)
        self.runtime.seed_global_generators(rng.seed_for(self.seed, "dropout", step, *rank))
        values = []
        for number, (weight, batch) in enumerate(zip(loss_weights, micro_batches, strict=True)):
            plan = self.task.draw(self.net, batch, (step, number, *rank), progress)
            with self._no_sync(number < len(loss_weights) - 1):
                values.append(self.fast_paths.run(self.forward_backward, batch, plan, weight))
        if self.clip_norm is not None:
            self.scaler.unscale_(self.optimizer)
            nn.utils.clip_grad_norm_(self.net.parameters(), self.clip_norm)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()
        self.net.after_step(progress)
        if self.ema is not None:
            self.ema.update()
        return torch.stack(values).sum(0)

    def forward_backward(self, batch: Any, plan: Plan, weight: float) -> Tensor:
        """Accumulate one micro-batch's gradients. Return its share of what `step` returns."""
        with _tolerating_one_image(self.net, len(plan.perm)):
            with self.runtime.autocast():
                loss, mixed, logs = self.task_step(batch, plan)
            loss = loss * weight
            # DDP averages the ranks' gradients, but the weights are meant for a sum.
            ranks = self.runtime.ranks.size
            self.scaler.scale(loss if ranks == 1 else loss * ranks).backward()
        self.log_names = tuple(logs)
        count = mixed.to(loss.dtype) if isinstance(mixed, Tensor) else torch.full_like(loss, mixed)
        logged = (value.detach().to(loss.dtype) * weight for value in logs.values())
        return torch.stack([loss.detach(), count * (weight > 0), *logged])

    def prepare(self, micro_batches: list[Any], compile: bool) -> FastPaths:
        """Check the task's step, choose the fast paths and, on several ranks, set up DDP.

        Call this once, with the weights loaded, and with this rank's micro-batches of one step.
        """
        runtime = self.runtime
        with self.task_step.register_forward_hook(_check_step_output):
            has_unused = self._dry_run(micro_batches[0])
        self.fast_paths = FastPathTrial(
            self.net, self.task, runtime, self.scaler, self.forward_backward, micro_batches
        ).choose(self.fast_paths, compile)
        if isinstance(runtime.ranks, ProcessGroup) and runtime.ranks.size > 1:
            self.task_step = DistributedDataParallel(
                self.task_step,
                process_group=runtime.ranks.for_tensors_on(runtime.device),
                find_unused_parameters=any(runtime.ranks.highest(has_unused)),
            )
            # DDP regroups its buckets after the first pass, which changes the order of its sums.
            # With that pass done here, a resumed run rounds as an unbroken one does.
            self._dry_run(micro_batches[0])
        return self.fast_paths

    def enter_training_mode(self) -> None:
        self.net.train()
        for module in self.frozen:
            module.eval()

    def set_lr(self, factor: float) -> float:
        """Set each group's rate to `factor` times its peak. Return the first group's rate."""
        for group in self.optimizer.param_groups:
            group["lr"] = group["peak_lr"] * factor
        return self.optimizer.param_groups[0]["lr"]

    def _no_sync(self, is_accumulating: bool) -> AbstractContextManager[None]:
        if is_accumulating and isinstance(self.task_step, DistributedDataParallel):
            return self.task_step.no_sync()
        return nullcontext()

    def _dry_run(self, batch: Any) -> bool:
        """Run a pass that changes nothing. Return True if it leaves a parameter without a
        gradient, such as the norm in a classifier that another head has replaced."""
        self.enter_training_mode()
        task_state = deepcopy(self.task.state_dict())
        plan = self.task.draw(self.net, batch, (), 0.0)
        methods, has_unused = self.net.methods.values(), False
        # A method shows its losses only when it is on, and leaves its weights unused when off.
        adds_parts = len(self.net.weights) or any(method.has_hook("losses") for method in methods)
        for tried in [plan.forced(True), plan.forced(False)] if adds_parts else [plan]:
            with sparing_buffers(self.net):
                self.fast_paths.run(self.forward_backward, batch, tried, 1.0)
            has_unused |= any(p.grad is None for p in self.net.parameters() if p.requires_grad)
            self.net.zero_grad()
        self.task.load_state_dict(task_state)
        return has_unused


def _check_step_output(step: TaskStep, _inputs: Any, out: Any) -> None:
    if (
        not isinstance(out, StepOutput)
        or any(getattr(value, "ndim", None) != 0 for value in (out.loss, *out.logs.values()))
        or RESERVED_LOG_NAMES & out.logs.keys()
    ):
        raise FeatmixError(
            f"{type(step.task).__name__}.train_step must return a StepOutput whose loss and "
            f"logs are scalar tensors, with no log named {', '.join(sorted(RESERVED_LOG_NAMES))}."
        )


@contextmanager
def _tolerating_one_image(net: nn.Module, batch_size: int) -> Iterator[None]:
    """One image on a 1 × 1 map has no variance, so there BatchNorm uses its running statistics."""
    if batch_size > 1:
        yield
        return

    def choose_statistics(norm: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        norm.training &= inputs[0].numel() > inputs[0].shape[1]

    norms = [norm for norm in net.modules() if isinstance(norm, _BatchNorm) and norm.training]
    hooks = [norm.register_forward_pre_hook(choose_statistics) for norm in norms]
    try:
        yield
    finally:
        for norm, hook in zip(norms, hooks, strict=True):
            hook.remove()
            norm.training = True


def augmentations(config: Config) -> list[Augmentation]:
    methods: list[Any] = [
        METHODS[name].create(settings) for name, settings in config.aug.methods.items()
    ]
    return [m.in_run(config) if isinstance(m, HasStages) else m for m in methods]


def make_net(task: Task, methods: Iterable[Augmentation]) -> Augmented:
    """Build the task's model with its methods, on the device, and check that they fit together."""
    context = task.context
    context.seed_weights("task weights")
    model, classes = task.build_model(), max(1, len(context.dataset.classes))
    context.seed_weights("augmentation weights")
    config, methods = context.config, list(methods)
    one_of = config.aug.alternatives if methods else ()  # A stage may train without methods.
    net = Augmented(
        model,
        methods,
        num_classes=classes,
        seed=config.seed,
        passes=task.passes,
        one_of=one_of,
        mean=context.mean,
        std=context.std,
    )
    net.to(context.runtime.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    net.use_settings(context.suited_settings if methods else {})
    net.check(task.example_batch())
    return net


def make_trainer(task: Task, methods: Iterable[Augmentation]) -> Trainer:
    context, net = task.context, make_net(task, methods)
    frozen = [*_freeze(task, net.model), *task.freeze(net.model)]
    optim, groups = context.config.optim, list(task.param_groups(net.model))
    for name, weights in net.weights.items():
        groups += [{"params": weights.parameters(), "lr": context.new_lr}]
        groups += net.methods[name].param_groups(weights)
    optimizer = make_optimizer(net, optim, groups, decay_options(context, net))
    seed = context.config.seed
    return Trainer(net, task, optimizer, context.runtime, seed, frozen, optim.clip_norm)


def _freeze(task: Task, model: nn.Module) -> list[nn.Module]:
    """Apply `backbone.freeze`, to the model or else to each backbone in it. Return the modules
    that must stay in evaluation mode."""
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
