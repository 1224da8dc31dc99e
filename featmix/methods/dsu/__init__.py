"""DSU: domain shifts with uncertainty (Li and others, 2022)."""

from featmix.augment.settings import StatisticsSettings, register_method
from featmix.settings import setting


@register_method("dsu")
class DSUSettings(StatisticsSettings):
    implementation = "featmix.methods.dsu.method:DSU"
    order = 68

    sites: list[str] | None = setting(
        None, "where it acts; null: the first convolution, the stem and every stage"
    )
