"""DSU: domain shifts with uncertainty (Li and others, 2022)."""

import numpy as np
import torch
from torch import Tensor, nn

from featmix.augment.feature_methods import StatisticsMethod, convolutions
from featmix.augment.layers import layer_names, stage_names
from featmix.augment.method import Draw, register_method
from featmix.augment.moments import channel_moments
from featmix.settings import setting

EPS = 1e-6
SEEDS = 2**32
# Shifts and multipliers of a 32-bit integer hash. No product passes the range of int64.
_ROUNDS = ((16, 0x21F0AAAD), (15, 0x735A2D97), (15, 1))


@register_method("dsu")
class DSU(StatisticsMethod):
    """Add noise to each channel's moments, as large as their spread across the batch.

    h'_i = σ'_i · (h_i − μ_i) / σ_i + μ'_i, with μ'_i = μ_i + n · s(μ), and likewise σ'_i. n is
    standard normal, and s the standard deviation across the batch. As in the authors' code, σ' may
    be negative, and gradients flow through every moment.

    Li and others, "Uncertainty Modeling for Out-of-Distribution Generalization", arXiv:2202.03958.
    Checked against lixiaotong97/DSU.
    """

    order = 68

    sites: list[str] | None = setting(
        None, "Layers to act at. Default: the first convolution, the stem and every stage."
    )

    def default_sites(self, backbone: nn.Module) -> list[str]:
        # In a Wide ResNet, the first convolution is the stem.
        early = [*convolutions(backbone)[:1], layer_names(backbone).get("stem")]
        return [*dict.fromkeys(filter(None, early)), *stage_names(backbone, self.key)]

    def draw_sites(self, rng: np.random.Generator, sites: int, size: int) -> Draw:
        return {"seed": torch.from_numpy(rng.integers(SEEDS, size=sites))}

    def change(self, h: Tensor, draw: Draw) -> Tensor:
        mean, std = channel_moments(h, EPS)
        moments = torch.stack([mean, std])
        spread = (moments.var(1, keepdim=True) + EPS).sqrt()
        new_mean, new_std = moments + normal_noise(draw["seed"], moments.shape).to(h.dtype) * spread
        return (h - mean) * (new_std / std) + new_mean


def normal_noise(seed: Tensor, shape: torch.Size) -> Tensor:
    """Standard normal float64 values: the normal quantiles of hashed counts from `seed`.

    They are computed on the device, because the host does not know a layer's width. torch's
    generator would shift dropout's masks, and would give a CUDA graph, which runs every site,
    other values than an eager step.
    """
    bits = (seed + torch.arange(shape.numel(), device=seed.device)) % SEEDS
    for shift, multiplier in _ROUNDS:
        bits = (bits ^ (bits >> shift)) * multiplier % SEEDS
    return torch.special.ndtri((bits.double() + 0.5) / SEEDS).view(shape)
