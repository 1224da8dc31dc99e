"""Normal noise that is computed on the device, from a seed that the host has drawn.

The host does not know a layer's width. torch's generator would give a CUDA graph, which runs every
site, other values than an eager step, and would move dropout's masks.
"""

import torch
from torch import Tensor

SEEDS = 2**32
# Shifts and multipliers of a 32-bit integer hash. No product passes the range of int64.
_ROUNDS = ((16, 0x21F0AAAD), (15, 0x735A2D97), (15, 1))


def normal_noise(seed: Tensor, shape: torch.Size) -> Tensor:
    """Standard normal float64 values: the normal quantiles of hashed counts from `seed`."""
    bits = (seed + torch.arange(shape.numel(), device=seed.device)) % SEEDS
    for shift, multiplier in _ROUNDS:
        bits = (bits ^ (bits >> shift)) * multiplier % SEEDS
    return torch.special.ndtri((bits.double() + 0.5) / SEEDS).view(shape)
