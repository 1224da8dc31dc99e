"""SelfNorm (Tang, Gao, Zhu, Zhang, Li and Metaxas, 2021)."""

from featmix.augment.settings import Phase, PlaceSettings, register_method


@register_method("selfnorm")
class SelfNormSettings(PlaceSettings):
    implementation = "featmix.methods.selfnorm.method:SelfNorm"
    phase, order = Phase.FEATURE, 60
    needs = frozenset({"grid", "eval_hooks"})
    acts_in_eval = True
