"""EFDMix (Zhang, Li, Li, Jia and Zhang, 2022)."""

import numpy as np
import torch
from torch import Tensor, nn

from featmix.augment.batch import per_sample
from featmix.augment.feature_methods import StatisticsMethod, draw_perms_and_lams
from featmix.augment.layers import stage_names
from featmix.augment.method import Draw, register_method
from featmix.settings import setting


@register_method("efdmix")
class EFDMix(StatisticsMethod):
    """Blend each channel's sorted values with the partner's. Targets stay as they are.

    The value of rank r becomes λ_i · itself + (1 − λ_i) · the partner's value of rank r. The
    gradient to itself is 1, and to the partner's value 1 − λ_i.

    Zhang, Li, Li, Jia and Zhang, "Exact Feature Distribution Matching for Arbitrary Style Transfer
    and Domain Generalization", CVPR 2022. Checked against YBZh/EFDM.
    """

    order = 66

    sites: list[str] | None = setting(None, "Layers to act at. Default: every stage but the last.")
    alpha: float = setting(0.1, "A sample's own weight is drawn from Beta(α, α).", above=0)

    def default_sites(self, backbone: nn.Module) -> list[str]:
        return stage_names(backbone, self.key)[:-1]

    def draw_sites(self, rng: np.random.Generator, sites: int, size: int) -> Draw:
        return draw_perms_and_lams(rng, self.alpha, sites, size)

    def change(self, h: Tensor, draw: Draw) -> Tensor:
        # Behind a ReLU many values are equal. A stable sort ranks them alike on every device.
        values, positions = h.flatten(2).sort(stable=True)
        matched = torch.zeros_like(values).scatter(2, positions, values[draw["perms"]])
        return h + (1 - per_sample(draw["lam"], h)) * (matched.view_as(h) - h.detach())
