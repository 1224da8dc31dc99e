"""MixStyle (Zhou, Yang, Qiao and Xiang, 2021)."""

from featmix.augment.settings import StatisticsSettings, register_method
from featmix.settings import setting


@register_method("mixstyle")
class MixStyleSettings(StatisticsSettings):
    implementation = "featmix.methods.mixstyle.method:MixStyle"
    order = 64

    sites: list[str] | None = setting(None, "the layers at which it acts; null: stages 1 and 2")
    alpha: float = setting(0.1, "each sample's own weight is drawn from Beta(α, α)", above=0)
