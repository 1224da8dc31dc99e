"""MixStyle (Zhou, Yang, Qiao and Xiang, 2021)."""

import numpy as np
from torch import Tensor, nn

from featmix.augment.batch import per_sample
from featmix.augment.feature_methods import StatisticsMethod, draw_perms_and_lams
from featmix.augment.layers import stage_names
from featmix.augment.method import Draw, register_method
from featmix.augment.moments import channel_moments
from featmix.settings import setting

EPS = 1e-6


@register_method("mixstyle")
class MixStyle(StatisticsMethod):
    """Blend each channel's moments with the partner's. Targets stay as they are.

    h'_i = σ'_i · (h_i − μ_i) / σ_i + μ'_i, with μ'_i = λ_i · μ_i + (1 − λ_i) · μ_π(i), and likewise
    σ'_i. No gradient flows through a moment.

    Zhou, Yang, Qiao and Xiang, "Domain Generalization with MixStyle", ICLR 2021. Checked against
    KaiyangZhou/mixstyle-release.
    """

    order = 64

    sites: list[str] | None = setting(
        None, "Layers to act at. Default: stages 1 and 2, but never the last."
    )
    alpha: float = setting(0.1, "A sample's own weight is drawn from Beta(α, α).", above=0)

    def default_sites(self, backbone: nn.Module) -> list[str]:
        return stage_names(backbone, self.key)[:-1][:2]

    def draw_sites(self, rng: np.random.Generator, sites: int, size: int) -> Draw:
        return draw_perms_and_lams(rng, self.alpha, sites, size)

    def change(self, h: Tensor, draw: Draw) -> Tensor:
        mean, std = channel_moments(h.detach(), EPS)
        perm, lam = draw["perms"], per_sample(draw["lam"], h)
        new_mean, new_std = mean[perm].lerp(mean, lam), std[perm].lerp(std, lam)
        return (h - mean) * (new_std / std) + new_mean
