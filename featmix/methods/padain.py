"""Permuted AdaIN (Nuriel, Benaim and Wolf, 2021)."""

import numpy as np
from torch import Tensor, nn

from featmix.augment.feature_methods import (
    SITE_PROBABILITY,
    StatisticsMethod,
    convolutions,
    draw_perms,
)
from featmix.augment.layers import Layer
from featmix.augment.method import Context, Draw, register_method
from featmix.augment.moments import channel_moments
from featmix.settings import setting

EPS = 1e-5


@register_method("padain")
class PermutedAdaIN(StatisticsMethod):
    """Now and then, give each channel the moments of the partner's. Targets stay as they are.

    h'_i = σ_π(i) · (h_i − μ_i) / (σ_i + ε) + μ_π(i). No gradient flows through the partner's
    moments. As in the authors' ResNets, a default site with a 1 × 1 map is skipped.

    Nuriel, Benaim and Wolf, "Permuted AdaIN: Reducing the Bias Towards Global Statistics in Image
    Classification", arXiv:2010.05785. Checked against onuriel/PermutedAdaIN.
    """

    order = 62

    sites: list[str] | None = setting(
        None, "Layers to act at. Default: every convolution outside the shortcuts."
    )
    p: float = setting(0.01, SITE_PROBABILITY, minimum=0, maximum=1)

    def default_sites(self, backbone: nn.Module) -> list[str]:
        return [path for path in convolutions(backbone) if "downsample" not in path.split(".")]

    def draw_sites(self, rng: np.random.Generator, sites: int, size: int) -> Draw:
        return {"perms": draw_perms(rng, sites, size)}

    def at_layer(self, features: Tensor, layer: Layer, context: Context) -> Tensor:
        if self.sites is None and features.shape[2:] == (1, 1):
            return features
        return super().at_layer(features, layer, context)

    def change(self, h: Tensor, draw: Draw) -> Tensor:
        mean, std = channel_moments(h, EPS)
        new_mean, new_std = mean.detach()[draw["perms"]], std.detach()[draw["perms"]]
        return (h - mean) * (new_std / (std + EPS)) + new_mean
