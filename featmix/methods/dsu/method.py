import numpy as np
import torch
from torch import Tensor, nn

from featmix.augment.layers import layer_names, stage_names
from featmix.augment.moments import channel_moments
from featmix.augment.plan import Draw
from featmix.augment.statistics import StatisticsMethod, convolutions
from featmix.methods.dsu import DSUSettings
from featmix.methods.dsu.noise import SEEDS, normal_noise

EPS = 1e-6


class DSU(DSUSettings, StatisticsMethod):
    """h'_i = σ'_i · (h_i − μ_i) / σ_i + μ'_i for each channel, with μ'_i = μ_i + n · s(μ), and
    likewise σ'_i. n is standard normal, and s the standard deviation across the batch."""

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
