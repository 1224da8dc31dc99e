"""EFDMix (Zhang, Li, Li, Jia and Zhang, 2022)."""

from featmix.augment.settings import StatisticsSettings, register_method
from featmix.settings import setting


@register_method("efdmix")
class EFDMixSettings(StatisticsSettings):
    implementation = "featmix.methods.efdmix.method:EFDMix"
    order = 66

    sites: list[str] | None = setting(None, "where it acts; null: every stage but the last")
    alpha: float = setting(0.1, "each sample's own weight is drawn from Beta(α, α)", above=0)
