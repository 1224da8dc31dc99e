"""One optimiser step. Nothing here reads back from the device."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import chain, pairwise

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from featmix import rng
from featmix.augment.plan import Plan
from featmix.augment.stack import Augmented
from featmix.data.batch import Batch
from featmix.training.buffers import sparing_buffers
from featmix.training.runtime import Runtime
from featmix.training.task import Loss, Task

# A part of a batch, its plan, its share of the batch, and whether it is the step's last part;
# to [its share of the loss, samples mixed]. Leaves the gradients in the parameters.
Pass = Callable[[Batch, Plan, float, bool], Tensor]


@dataclass
class Trainer:
    net: Augmented
    task: Task
    optimizer: torch.optim.Optimizer
    runtime: Runtime
    seed: int
    frozen: Sequence[nn.Module] = ()  # these stay in evaluation mode
    scaler: torch.amp.GradScaler = field(init=False)
    # Several ranks replace the first of these, and fast paths wrap the second.
    forward: Callable[[Callable[[], Loss], bool], Loss] = field(init=False)
    backpropagate: Pass = field(init=False)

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
        """Returns the rate of the first parameter group."""
        for group in self.optimizer.param_groups:
            group["lr"] = group["peak_lr"] * factor
        return self.optimizer.param_groups[0]["lr"]

    def step(
        self, parts: Iterable[Batch], size: int, step: int, progress: float, counts: bool = True
    ) -> Tensor:
        """Learn from this rank's parts of a batch of `size`. Returns [loss, samples mixed], whose
        sums over the ranks are the batch's. Parts that do not count only keep the rank in step."""
        rank = () if self.runtime.ranks.is_main else (self.runtime.ranks.rank,)
        self.runtime.seed_global_generators(rng.seed_for(self.seed, "dropout", step, *rank))
        figures = []
        for number, (part, following) in enumerate(pairwise(chain(parts, [None]))):
            assert part is not None
            plan = self.task.draw(self.net, part, (step, number, *rank), progress)
            share = counts * len(part.labels) / size
            figures.append(self.backpropagate(part, plan, share, following is None))
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()
        return torch.stack(figures).sum(0)

    def dry_run(self, batch: Batch, backpropagate: Pass | None = None) -> bool:
        """A pass that changes nothing. Returns whether it reached every learning parameter."""
        self.enter_training_mode()
        try:
            with sparing_buffers(self.net):
                plan = self.task.draw(self.net, batch, (), 0.0)
                (backpropagate or self.backpropagate)(batch, plan, 1.0, True)
            return all(p.grad is not None for p in self.net.parameters() if p.requires_grad)
        finally:
            self.optimizer.zero_grad()

    def _backpropagate(self, part: Batch, plan: Plan, share: float, is_last: bool) -> Tensor:
        with _tolerating_one_image(self.net, len(part.labels)):
            with self.runtime.autocast():
                loss, mixed = self.forward(
                    lambda: self.task.loss(self.net, part, plan), is_last
                )
            loss = loss * share
            # The ranks' gradients are averaged, and their shares must add up.
            ranks = self.runtime.ranks.size
            self.scaler.scale(loss if ranks == 1 else loss * ranks).backward()
        return torch.stack([loss.detach(), mixed.to(loss.dtype) * (share > 0)])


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
