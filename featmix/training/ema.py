"""An exponential moving average (EMA) of a network's weights and buffers."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.optim.swa_utils import get_ema_multi_avg_fn


class Ema:
    """Holds tensors only. A copy of the module would share the hooks and compiled blocks."""

    def __init__(self, net: nn.Module, decay: float) -> None:
        self.net = net
        self.state = {name: tensor.clone() for name, tensor in self._live().items()}
        self._average = get_ema_multi_avg_fn(decay)

    def update(self) -> None:
        """average ← decay · average + (1 − decay) · weights. Counters are copied."""
        live = self._live()
        floats = [name for name, tensor in live.items() if tensor.is_floating_point()]
        self._average([self.state[n] for n in floats], [live[n] for n in floats], None)
        _copy(live, {name: self.state[name] for name in live.keys() - floats})

    def load(self, state: dict[str, Tensor]) -> None:
        for name, tensor in self.state.items():
            tensor.copy_(state[name])

    @contextmanager
    def swapped_in(self) -> Iterator[None]:
        """Within this the network has the averaged values. In place, as a CUDA graph needs."""
        live = self._live()
        own = {name: tensor.clone() for name, tensor in live.items()}
        try:
            _copy(self.state, live)
            yield
        finally:
            _copy(own, live)

    def _live(self) -> dict[str, Tensor]:
        return {n: each for n, each in self.net.state_dict().items() if isinstance(each, Tensor)}


def _copy(source: dict[str, Tensor], target: dict[str, Tensor]) -> None:
    if target:  # in one launch, as a deep network has hundreds of counters
        torch._foreach_copy_(list(target.values()), [source[name] for name in target])
