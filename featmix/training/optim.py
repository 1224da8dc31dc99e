"""The optimiser, the schedule of batches and learning rates, and averages of the weights."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim.swa_utils import get_ema_multi_avg_fn

from featmix import rng
from featmix.config.training import OptimSettings, TrainSettings
from featmix.errors import FeatmixError
from featmix.ranks import ALONE, Ranks
from featmix.training.context import RunContext, backbones_in

DecayOptions = dict[nn.Parameter, dict[str, float]]


def make_optimizer(
    net: nn.Module,
    settings: OptimSettings,
    param_groups: Iterable[dict[str, Any]] = (),
    decay_options: Mapping[nn.Parameter, dict[str, float]] = {},
) -> torch.optim.Optimizer:
    """Return a fused optimiser whose groups keep their peak learning rates under "peak_lr".

    Groups with equal options are merged. A parameter that is listed twice takes the later options,
    and `decay_options` override both.
    """
    default = {"peak_lr": settings.lr}
    options: dict[int, dict[str, Any]] = {}
    for group in map(dict, param_groups):
        parameters = group.pop("params")
        group["peak_lr"] = group.pop("lr", settings.lr) * group.pop("lr_scale", 1)
        options |= dict.fromkeys(map(id, parameters), group)
    merged: dict[tuple[Any, ...], list[nn.Parameter]] = {tuple(default.items()): []}
    for parameter in net.parameters():
        if parameter.requires_grad:
            group = options.get(id(parameter), default) | decay_options.get(parameter, {})
            group["peak_lr"] *= group.pop("lr_scale", 1)
            merged.setdefault(tuple(sorted(group.items())), []).append(parameter)
    groups = [{"params": members, **dict(own)} for own, members in merged.items() if members]
    if settings.layer_decay < 1:  # The first group's learning rate is the one that is logged.
        groups.sort(key=lambda group: -group["peak_lr"])
    shared: dict[str, Any] = {"lr": settings.lr, "weight_decay": settings.weight_decay}
    if settings.name != "sgd":
        kind = torch.optim.AdamW if settings.name == "adamw" else torch.optim.Adam
        return kind(groups, betas=(settings.betas[0], settings.betas[1]), fused=True, **shared)
    nesterov = settings.nesterov and settings.momentum > 0
    sgd = torch.optim.SGD(
        groups, momentum=settings.momentum, nesterov=nesterov, fused=True, **shared
    )
    if settings.momentum > 0:
        # If loss scaling skips its first step, fused SGD allocates the momenta without filling
        # them. Starting from zeros gives the same steps.
        for group in sgd.param_groups:
            for parameter in group["params"]:
                sgd.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
    return sgd


def decay_options(context: RunContext, net: nn.Module) -> DecayOptions:
    """Return each parameter's own `weight_decay` and `lr_scale`, by timm's rules."""
    optim, options = context.config.optim, DecayOptions()
    if not optim.decay_norms_and_biases:
        options = {parameter: {"weight_decay": 0.0} for parameter in _not_decayed(net)}
    if optim.layer_decay < 1:
        for parameter, scale in _layer_scales(context, net):
            options.setdefault(parameter, {})["lr_scale"] = scale
    return options


def _not_decayed(net: nn.Module) -> list[nn.Parameter]:
    from timm.optim import param_groups_weight_decay  # timm is slow to import.

    listed = [
        f"{path}.{name}"
        for path, backbone in backbones_in(net).items()
        for name in getattr(backbone, "no_weight_decay", list)()
    ]
    groups = param_groups_weight_decay(net, weight_decay=1.0, no_weight_decay_list=listed)
    return [p for group in groups if not group["weight_decay"] for p in group["params"]]


def _layer_scales(context: RunContext, net: nn.Module) -> Iterator[tuple[nn.Parameter, float]]:
    from timm.optim import param_groups_layer_decay

    # Layers are counted on the whole backbone: a task may have taken its classifier off.
    whole, backbones = context.start.model, backbones_in(net).values()
    if not hasattr(whole, "group_matcher") or not backbones:
        raise FeatmixError(
            "optim.layer_decay needs a whole backbone that lists its layers in `group_matcher`, "
            f"as timm's do. This model of backbone={context.config.backbone.name} has none."
        )
    groups = param_groups_layer_decay(whole, layer_decay=context.config.optim.layer_decay)
    scales = {p: group["lr_scale"] for group in groups for p in group["params"]}
    by_name = {name: scales.get(p, 1.0) for name, p in whole.named_parameters()}
    for backbone in backbones:
        for name, parameter in backbone.named_parameters():
            yield parameter, by_name.get(name, 1.0)


def shuffled_batches(samples: int, batch_size: int, seed: int, epoch: int) -> list[np.ndarray]:
    """Return an epoch's batches of sample indices, including a short last batch."""
    order = rng.generator(seed, "order", epoch).permutation(samples)
    return np.split(order, range(batch_size, samples, batch_size))


def balanced_batches(
    labels: np.ndarray, batch_size: int, seed: int, epoch: int
) -> list[np.ndarray]:
    """Return as many batches as `shuffled_batches`, in which all classes are equally likely."""
    count, chances = len(labels), 1 / np.bincount(labels)[labels]
    drawn = rng.generator(seed, "order", epoch).choice(count, count, p=chances / chances.sum())
    return np.split(drawn, range(batch_size, count, batch_size))


def no_full_batch(size: int, samples: int) -> FeatmixError:
    return FeatmixError(
        f"train.drop_last=true leaves no batch of {size} from {samples} training samples. "
        "Lower train.batch_size, or set train.drop_last=false."
    )


class Shard(NamedTuple):
    """What one rank does in a step."""

    micro_batches: list[np.ndarray]  # Each holds sample indices.
    loss_weights: list[float]  # Each micro-batch's fraction of `batch_weight`.
    batch_weight: float  # The sum of the sample weights, over all ranks.


@dataclass(frozen=True)
class Schedule:
    """Each step's samples and learning rate, both computed from the step's number alone."""

    train: TrainSettings
    optim: OptimSettings
    batch_indices: Callable[[int], list[np.ndarray]]  # It takes the epoch.
    sample_weights: np.ndarray
    cycles: int = 1  # The learning-rate schedule repeats this often over the run.

    @property
    def examples(self) -> int:
        return len(self.sample_weights)

    @cached_property
    def steps_per_epoch(self) -> int:
        return len(self._batches(0))

    @property
    def steps(self) -> int:
        return self.train.epochs * self.steps_per_epoch

    def shards(self, epoch: int, ranks: Ranks = ALONE) -> list[Shard]:
        """Return this rank's part of each step of the epoch."""
        batches, size = self._batches(epoch), self.train.batch_size
        if len(batches) != self.steps_per_epoch:
            raise FeatmixError(
                f"The task's batch_indices gives {len(batches)} batches for epoch {epoch} and "
                f"{self.steps_per_epoch} for epoch 0. It must give as many for every epoch."
            )
        # Among equal batches, the short last one needs fewer micro-batches.
        is_regular = all(len(b) == size for b in batches[:-1]) and len(batches[-1]) <= size
        return [self._shard(b, size if is_regular else len(b), ranks) for b in batches]

    def epoch_totals(self, epoch: int) -> tuple[int, float]:
        """Return the number of samples in the epoch, and the sum of their weights."""
        shown = self.sample_weights[np.concatenate(self._batches(epoch))]
        return len(shown), float(shown.sum())

    def _batches(self, epoch: int) -> list[np.ndarray]:
        batches, size = self.batch_indices(epoch), self.train.batch_size
        if not self.train.drop_last or len(batches[-1]) >= size:
            return batches
        if len(batches) == 1:
            raise no_full_batch(size, self.examples)
        return batches[:-1]

    def _shard(self, batch: np.ndarray, full_size: int, ranks: Ranks) -> Shard:
        total = float(self.sample_weights[batch].sum())
        if not len(own := np.array_split(batch, ranks.size)[ranks.rank]):
            # A rank with no samples runs a zero-weight micro-batch, so that DDP's all-reduce
            # still happens.
            return Shard([batch[:1]], [0.0], total)
        largest = math.ceil(full_size / ranks.size / self.train.accumulation)
        micro_batches = np.array_split(own, math.ceil(len(own) / largest))
        weights = [float(self.sample_weights[part].sum()) / total for part in micro_batches]
        return Shard(micro_batches, weights, total)

    def lr_factor(self, steps_done: int) -> float:
        """Return the fraction of the peak learning rate for the next step."""
        epochs, steps = self.train.epochs // self.cycles, self.steps // self.cycles
        step = steps_done % steps
        warmup = self.optim.warmup_steps or round(self.optim.warmup_epochs * self.steps_per_epoch)
        if step < warmup and self.optim.warmup_lr is None:
            return (step + 1) / warmup
        if step < warmup:
            return self._rising_from(self.optim.warmup_lr or 0, step / warmup)
        if self.optim.schedule == "cosine":
            cosine = (1 + math.cos(math.pi * (step - warmup) / (steps - warmup))) / 2
            return self._rising_from(self.optim.min_lr, cosine)
        if self.optim.schedule == "inverse_sqrt":
            return math.sqrt(max(warmup, 1) / max(step, 1))
        if self.optim.schedule == "step":
            epoch = step // self.steps_per_epoch
            # Rounded, because 0.55 · 100 is a little above 55 in floating point.
            drops = sum(epoch >= round(fraction * epochs, 6) for fraction in self.optim.milestones)
            return self.optim.gamma**drops
        return 1.0

    def _rising_from(self, lr: float, fraction: float) -> float:
        """Return the factor at `fraction` of the way from `lr` to the peak.

        All groups share the factor. So a group with another peak, through `layer_decay` or
        `new_lr`, has its `warmup_lr` and `min_lr` scaled alike.
        """
        lowest = lr / self.optim.lr
        return lowest + (1 - lowest) * fraction

    def evaluates_after(self, epoch: int) -> bool:
        """`epoch` counts from 1."""
        return epoch % self.train.eval_every == 0 or epoch == self.train.epochs


class Ema:
    """An exponential moving average of the weights and buffers. It holds only tensors, as a copy
    of the module would share the hooks and compiled blocks."""

    def __init__(self, net: nn.Module, decay: float) -> None:
        self.net = net
        self.state = {name: tensor.clone() for name, tensor in _tensors(self.net).items()}
        self._average = get_ema_multi_avg_fn(decay)

    def update(self) -> None:
        """average ← decay · average + (1 − decay) · weights. Counters are copied."""
        live = _tensors(self.net)
        floats = [name for name, tensor in live.items() if tensor.is_floating_point()]
        self._average([self.state[n] for n in floats], [live[n] for n in floats], None)
        _copy(live, {name: self.state[name] for name in live.keys() - floats})

    def load(self, state: dict[str, Tensor]) -> None:
        for name, tensor in self.state.items():
            tensor.copy_(state[name])

    @contextmanager
    def swapped_in(self) -> Iterator[None]:
        """Give the network the averaged values for a while. A CUDA graph needs this in place."""
        live = _tensors(self.net)
        own = {name: tensor.clone() for name, tensor in live.items()}
        try:
            _copy(self.state, live)
            yield
        finally:
            _copy(own, live)


@dataclass
class EpochAverage:
    """A run may end with the mean of its last epochs' weights. The checkpoint keeps the mean."""

    count: int = 0
    mean: dict[str, Tensor] = field(default_factory=dict)

    def after_epoch(self, net: nn.Module, epoch: int, train: TrainSettings) -> None:
        """Add the weights to the mean, and load the mean after the last epoch. `epoch` counts
        from 1. A second call for the same epoch, as after a resume, changes nothing."""
        count = epoch - max(train.epochs - train.average_last, 0)
        if train.average_last == 1 or count < 1:
            return
        live = {name: t for name, t in _tensors(net).items() if t.is_floating_point()}
        if count > self.count:
            for name, tensor in live.items():
                own = tensor.to("cpu", copy=True)
                self.mean[name] = self.mean.get(name, own).lerp(own, 1 / count)
            self.count = count
        if epoch == train.epochs:
            for name, tensor in live.items():
                tensor.copy_(self.mean[name])


def _tensors(net: nn.Module) -> dict[str, Tensor]:
    return {name: value for name, value in net.state_dict().items() if isinstance(value, Tensor)}


def _copy(source: dict[str, Tensor], target: dict[str, Tensor]) -> None:
    if target:  # One launch copies them all; a deep network has hundreds of counters.
        torch._foreach_copy_(list(target.values()), [source[name] for name in target])
