"""The inputs of MoEx's opening experiment, which asks what the moments carry."""

from featmix.augment.settings import MethodSettings, Phase, register_method
from featmix.settings import setting


@register_method("moments")
class KeptMomentsSettings(MethodSettings):
    implementation = "featmix.methods.moments.method:KeptMoments"
    phase, order = Phase.FEATURE, 10
    needs = frozenset({"grid", "eval_hooks"})
    acts_in_eval = True
    excludes = ("moex",)

    keep: str = setting(
        "moments",
        "what the rest of the network sees of the layer's features, also in evaluation",
        choices=("random", "moments", "normalised", "both"),
    )
    layer: str = setting("stem", "where the features are split: stem, stageN or a module path")

    def inactive(self) -> dict[str, str]:
        unchanged = f"{self.path('keep')}=both leaves the features as they are"
        return {"layer": unchanged} if self.keep == "both" else {}
