"""Permuted AdaIN (Nuriel, Benaim and Wolf, 2021)."""

from featmix.augment.settings import SITE_PROBABILITY, StatisticsSettings, register_method
from featmix.settings import setting


@register_method("padain")
class PermutedAdaINSettings(StatisticsSettings):
    implementation = "featmix.methods.padain.method:PermutedAdaIN"
    order = 62

    sites: list[str] | None = setting(None, "where it acts; null: the convolutions, not shortcuts")
    p: float = setting(0.01, SITE_PROBABILITY, minimum=0, maximum=1)
