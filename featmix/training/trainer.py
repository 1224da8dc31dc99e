"""One optimiser step. Nothing here reads back from the device."""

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
from featmix.training.cuda_graph import ForwardBackward, sparing_buffers
from featmix.training.distributed import ProcessGroup
from featmix.training.fast_paths import FastPaths, Trial, block_forwards, replacing_forwards
from featmix.training.optim import Ema, decay_options, make_optimizer
from featmix.training.runtime import Runtime
from featmix.training.stage import HasStages
from featmix.training.task import StepOutput, Task

# The loop's own columns in metrics.jsonl.
ROW_KEYS = frozenset({"step", "epoch", "lr", "loss"})


class TaskStep(nn.Module):
    """The task's forward pass and loss. It is a module so that DDP can wrap it."""

    def __init__(self, net: Augmented, task: Task) -> None:
        super().__init__()
        self.net, self.task = net, task

    def forward(self, batch: Any, plan: Plan) -> StepOutput:
        if (masks := getattr(batch, "masks", None)) is not None:
            plan = replace(plan, extras={"masks": masks})
        return self.task.train_step(self.net, batch, plan)


class Trainer:
    """Trains `net` on `task`. The modules in `frozen` stay in evaluation mode."""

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
        self.ema: Ema | None = None
        self.log_names: tuple[str, ...] = ()
        # `prepared` wraps the first of these in DDP, and the second in a CUDA graph.
        self._task_step: nn.Module = TaskStep(net, task)
        self._forward_backward: ForwardBackward = self.forward_backward

    def step(
        self,
        micro_batches: Iterable[Any],
        loss_weights: Sequence[float],
        step: int,
        progress: float,
    ) -> Tensor:
        """Return [loss, samples mixed, *logs], whose sums over the ranks are the batch's."""
        rank = () if self.runtime.ranks.is_main else (self.runtime.ranks.rank,)
        self.runtime.seed_global_generators(rng.seed_for(self.seed, "dropout", step, *rank))
        values = []
        for number, (weight, batch) in enumerate(zip(loss_weights, micro_batches, strict=True)):
            plan = self.task.draw(self.net, batch, (step, number, *rank), progress)
            with self._no_sync(number < len(loss_weights) - 1):
                values.append(self._forward_backward(batch, plan, weight))
        if self.clip_norm is not None:
            self.scaler.unscale_(self.optimizer)
            nn.utils.clip_grad_norm_(self.net.parameters(), self.clip_norm)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()
        if self.ema is not None:
            self.ema.update()
        return torch.stack(values).sum(0)

    def forward_backward(self, batch: Any, plan: Plan, weight: float) -> Tensor:
        """Add one micro-batch's gradients to the parameters'. Return its part of `step`'s sum."""
        with _tolerating_one_image(self.net, len(plan.perm)):
            with self.runtime.autocast():
                loss, mixed, logs = self._task_step(batch, plan)
            loss = loss * weight
            # The ranks' gradients are averaged, and their weights must add up.
            ranks = self.runtime.ranks.size
            self.scaler.scale(loss if ranks == 1 else loss * ranks).backward()
        self.log_names = tuple(logs)
        count = mixed.to(loss.dtype) if isinstance(mixed, Tensor) else torch.full_like(loss, mixed)
        logged = (value.detach().to(loss.dtype) * weight for value in logs.values())
        return torch.stack([loss.detach(), count * (weight > 0), *logged])

    @contextmanager
    def prepared(self, samples: list[Any], compile: bool) -> Iterator[FastPaths]:
        """Within this, steps take the fast paths that work here, and run under DDP on several
        ranks. `samples` are this rank's micro-batches of one step, for the dry runs."""
        alone = self._task_step
        try:
            with replacing_forwards(block_forwards(self.net, self.runtime)):
                with alone.register_forward_hook(_check_step_output):
                    has_unused = self._dry_run(samples[0])
                self._forward_backward, in_use = Trial(
                    self.net, self.task, self.runtime, self.scaler, samples
                ).choose(self.forward_backward, compile)
                if isinstance(ranks := self.runtime.ranks, ProcessGroup) and ranks.size > 1:
                    self._task_step = DistributedDataParallel(
                        alone,
                        process_group=ranks.for_tensors_on(self.runtime.device),
                        find_unused_parameters=any(ranks.highest(has_unused)),
                    )
                    # DDP regroups its buckets after the first pass, which changes the order of
                    # its sums. With that behind it, a resumed run rounds as an unbroken one does.
                    self._dry_run(samples[0])
                del samples  # so that they do not take the device's memory for the whole run
                yield in_use
        finally:
            self._task_step, self._forward_backward = alone, self.forward_backward

    def start_ema(self, decay: float) -> None:
        """Start a moving average from the weights that the network has now."""
        self.ema = Ema(self.net, decay)

    def enter_training_mode(self) -> None:
        self.net.train()
        for module in self.frozen:
            module.eval()

    def set_lr(self, factor: float) -> float:
        """Return the learning rate of the first parameter group."""
        for group in self.optimizer.param_groups:
            group["lr"] = group["peak_lr"] * factor
        return self.optimizer.param_groups[0]["lr"]

    def _no_sync(self, is_accumulating: bool) -> AbstractContextManager[None]:
        if is_accumulating and isinstance(self._task_step, DistributedDataParallel):
            return self._task_step.no_sync()
        return nullcontext()

    def _dry_run(self, batch: Any) -> bool:
        """A pass that changes nothing. Return True if it leaves a parameter without a gradient,
        such as the norm in a classifier that another head has replaced."""
        self.enter_training_mode()
        task_state = deepcopy(self.task.state_dict())
        with sparing_buffers(self.net):
            self._forward_backward(batch, self.task.draw(self.net, batch, (), 0.0), 1.0)
        has_unused = any(p.grad is None for p in self.net.parameters() if p.requires_grad)
        self.net.zero_grad()
        self.task.load_state_dict(task_state)
        return has_unused


def _check_step_output(step: TaskStep, _inputs: Any, out: Any) -> None:
    if (
        not isinstance(out, StepOutput)
        or any(getattr(value, "ndim", None) != 0 for value in (out.loss, *out.logs.values()))
        or ROW_KEYS & out.logs.keys()
    ):
        raise FeatmixError(
            f"{type(step.task).__name__}.train_step must return a StepOutput whose loss and "
            f"logs are scalar tensors, with no log named {', '.join(sorted(ROW_KEYS))}."
        )


@contextmanager
def _tolerating_one_image(net: nn.Module, images: int) -> Iterator[None]:
    """One image on a 1 × 1 map has no variance, so there BatchNorm uses its running one."""
    if images > 1:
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
