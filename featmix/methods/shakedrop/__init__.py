"""ShakeDrop (Yamada, Iwamura, Akiba and Kise, 2018)."""

from featmix.augment.settings import MethodSettings, Phase, register_method
from featmix.settings import setting


@register_method("shakedrop")
class ShakeDropSettings(MethodSettings):
    implementation = "featmix.methods.shakedrop.method:ShakeDrop"
    phase, order = Phase.FEATURE, 40
    needs = frozenset({"grid", "eval_hooks"})
    acts_in_eval = True

    rate: float = setting(0.5, "probability that the last block is perturbed", minimum=0, maximum=1)
