"""Averages of a network's weights: a moving one over steps, and a plain one over epochs."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn
from torch.optim.swa_utils import get_ema_multi_avg_fn

from featmix.config.training import TrainSettings


class Ema:
    """An exponential moving average of the weights and buffers. It holds tensors only, as a copy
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
        """Within this the network has the averaged values. In place, as a CUDA graph needs."""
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
        """`epoch` counts from 1; after the last, `net` takes the mean. To call it again for the
        same epoch, as a resumed run may, changes nothing."""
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
    if target:  # in one launch, as a deep network has hundreds of counters
        torch._foreach_copy_(list(target.values()), [source[name] for name in target])
