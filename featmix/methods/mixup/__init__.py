"""Mixup (Zhang, Cisse, Dauphin and Lopez-Paz, 2018)."""

from featmix.augment.settings import MIXING_PROBABILITY, MethodSettings, Phase, register_method
from featmix.settings import setting


@register_method("mixup")
class MixupSettings(MethodSettings):
    implementation = "featmix.methods.mixup.method:Mixup"
    phase, order = Phase.MIX, 10

    alpha: float = setting(1.0, "a sample's own weight is drawn from Beta(α, α)", above=0)
    p: float = setting(1.0, MIXING_PROBABILITY, minimum=0, maximum=1)
