"""SAMix (Li, Liu, Wang, Wu, Liu and Li, 2021, arXiv:2111.15454)."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from featmix.augment.method import register_method
from featmix.methods.automix import AutoMix, attend
from featmix.settings import setting

VALUE_CHANNELS = 128


@register_method("samix")
class SAMix(AutoMix):
    """AutoMix with a stronger mixer, and a loss that also rewards a mask for its variance.

    Li, Liu, Wang, Wu, Liu and Li, "Boosting Discriminative Visual Representation Learning with
    Scenario-Agnostic Mixup", arXiv:2111.15454.
    """

    excludes = ("attribute_mix", "automix", "moments", "selfnorm", "shakedrop")

    sees_lam: bool = setting(True, "Give λ to the mixer, by scaling its inputs.")
    slope: float = setting(0.25, "A higher slope makes the scaling more linear in λ.", minimum=0)
    dropout: float = setting(0.0, "Dropout on the mixer's values.", minimum=0, below=1)

    def inactive(self) -> dict[str, str]:
        return {} if self.sees_lam else {"slope": f"{self.path('sees_lam')} is false"}

    def create_mixer(self, channels: int) -> nn.Module:
        return Mixer(channels, self.slope if self.sees_lam else None, self.dropout)

    def mask_penalty(self, mask: Tensor, lam: Tensor) -> Tensor:
        return super().mask_penalty(mask, lam) - 2 * mask.var()


class Mixer(nn.Module):
    """Queries and keys read both images' features. The values come from a small network."""

    def __init__(self, channels: int, slope: float | None, dropout: float) -> None:
        super().__init__()
        self.slope = slope
        self.query = nn.Conv2d(2 * channels, max(1, channels // 2), 1)
        self.key = nn.Conv2d(2 * channels, max(1, channels // 2), 1)
        self.value = nn.Sequential(
            nn.Conv2d(channels, VALUE_CHANNELS, 1, bias=False),
            nn.BatchNorm2d(VALUE_CHANNELS),
            nn.ELU(),
            nn.Conv2d(VALUE_CHANNELS, 1, 1, bias=False),
            nn.Dropout(dropout),
        )

    def forward(self, own: Tensor, partner: Tensor, lam: Tensor, size: Sequence[int]) -> Tensor:
        if (k := self.slope) is not None:
            r = (4 * lam**3 / 3 - 2 * lam**2 + (k + 1) * lam) / (k + 1 / 3)
            own, partner = own * (1 + r), partner * (2 - r)
        both = torch.cat([own, partner], dim=1)
        values = attend(self.query(both), self.key(both), self.value(partner))
        return F.interpolate(values, size, mode="bilinear").sigmoid()
