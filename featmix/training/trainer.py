"""One optimiser step. Nothing here reads back from the device."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from featmix import rng
from featmix.augment.plan import Plan
from featmix.augment.stack import Augmented
from featmix.errors import FeatmixError
from featmix.training.buffers import sparing_buffers
from featmix.training.ema import Ema
from featmix.training.runtime import Runtime
from featmix.training.task import StepOutput, Task

# From a micro-batch, its plan, its loss weight, and whether it is the step's last; to [weighted
# loss, samples mixed, *weighted logs]. Leaves the gradients in the parameters.
Pass = Callable[[Any, Plan, float, bool], Tensor]
ROW_KEYS = frozenset({"step", "epoch", "lr", "loss"})


@dataclass
class Trainer:
    net: Augmented
    task: Task
    optimizer: torch.optim.Optimizer
    runtime: Runtime
    seed: int
    frozen: Sequence[nn.Module] = ()  # these stay in evaluation mode
    clip_norm: float | None = None
    ema: Ema | None = None
    scaler: torch.amp.GradScaler = field(init=False)
    # Several ranks replace the first of these, and fast paths wrap the second.
    forward: Callable[[Callable[[], StepOutput], bool], StepOutput] = field(init=False)
    backpropagate: Pass = field(init=False)
    log_names: tuple[str, ...] = field(init=False, default=())

    def __post_init__(self) -> None:
        scaled = self.runtime.precision == "float16"
        self.scaler = torch.amp.GradScaler(self.runtime.device.type, enabled=scaled)
        self.forward = lambda compute, is_last: compute()
        self.backpropagate = self._backpropagate

    def enter_training_mode(self) -> None:
        self.net.train()
        for module in self.frozen:
            module.eval()

    def set_lr(self, factor: float) -> float:
        """Returns the learning rate of the first parameter group."""
        for group in self.optimizer.param_groups:
            group["lr"] = group["peak_lr"] * factor
        return self.optimizer.param_groups[0]["lr"]

    def step(
        self,
        micro_batches: Iterable[Any],
        loss_weights: Sequence[float],
        step: int,
        progress: float,
    ) -> Tensor:
        """Returns [loss, samples mixed, *logs], whose sums over the ranks are the batch's."""
        rank = () if self.runtime.ranks.is_main else (self.runtime.ranks.rank,)
        self.runtime.seed_global_generators(rng.seed_for(self.seed, "dropout", step, *rank))
        values = []
        for number, (weight, batch) in enumerate(zip(loss_weights, micro_batches, strict=True)):
            plan = self.task.draw(self.net, batch, (step, number, *rank), progress)
            values.append(self.backpropagate(batch, plan, weight, number == len(loss_weights) - 1))
        if self.clip_norm is not None:
            self.scaler.unscale_(self.optimizer)
            nn.utils.clip_grad_norm_(self.net.parameters(), self.clip_norm)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()
        if self.ema is not None:
            self.ema.update()
        return torch.stack(values).sum(0)

    def dry_run(self, batch: Any, backpropagate: Pass | None = None) -> bool:
        """A pass that changes nothing. Returns whether it reached every learning parameter."""
        self.enter_training_mode()
        try:
            with sparing_buffers(self.net):
                plan = self.task.draw(self.net, batch, (), 0.0)
                (backpropagate or self.backpropagate)(batch, plan, 1.0, True)
            return all(p.grad is not None for p in self.net.parameters() if p.requires_grad)
        finally:
            self.optimizer.zero_grad()

    def _backpropagate(self, batch: Any, plan: Plan, weight: float, is_last: bool) -> Tensor:
        with _tolerating_one_image(self.net, len(plan.perm)):
            with self.runtime.autocast():
                loss, mixed, logs = self.forward(lambda: self._train_step(batch, plan), is_last)
            loss = loss * weight
            # The ranks' gradients are averaged, and their weights must add up.
            ranks = self.runtime.ranks.size
            self.scaler.scale(loss if ranks == 1 else loss * ranks).backward()
        self.log_names = tuple(logs)
        count = mixed.to(loss.dtype) if isinstance(mixed, Tensor) else torch.full_like(loss, mixed)
        logged = (value.detach().to(loss.dtype) * weight for value in logs.values())
        return torch.stack([loss.detach(), count * (weight > 0), *logged])

    def _train_step(self, batch: Any, plan: Plan) -> StepOutput:
        out = self.task.train_step(self.net, batch, plan)
        if (
            not isinstance(out, StepOutput)
            or any(getattr(each, "ndim", None) != 0 for each in (out.loss, *out.logs.values()))
            or ROW_KEYS & out.logs.keys()
        ):
            raise FeatmixError(
                f"{type(self.task).__name__}.train_step must return a StepOutput whose loss and "
                f"logs are scalar tensors, with no log named {', '.join(sorted(ROW_KEYS))}."
            )
        return out._replace(logs=dict(out.logs))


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
