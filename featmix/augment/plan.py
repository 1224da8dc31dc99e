"""The random part of one step. It is drawn on the host, so nothing waits on the device."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

# One method's random values. "on" says if it applies: a bool for the batch, or one per sample.
Draw = dict[str, Tensor]


@dataclass(frozen=True)
class Plan:
    perm: Tensor  # (B,): sample i's partner is perm[i], for every method
    draws: dict[str, Draw]  # by method name
    # Whether to leave out the methods that are off. A captured step must hold everything.
    skips: bool = True

    def forced(self, on: bool) -> "Plan":
        """The same draws, with every method on or off for all samples."""
        draws = {
            name: draw | {"on": torch.full_like(draw["on"], on)} if "on" in draw else draw
            for name, draw in self.draws.items()
        }
        return replace(self, draws=draws)

    def is_on(self, name: str) -> bool:
        return not self.skips or bool(self.draws[name]["on"].any())

    def may_act(self, name: str, layer_index: int) -> bool:
        draw = self.draws[name]
        return not self.skips or "acts" not in draw or bool(draw["acts"][layer_index])


def bernoulli(rng: np.random.Generator, p: float) -> Tensor:
    return torch.tensor(bool(rng.random() < p))
