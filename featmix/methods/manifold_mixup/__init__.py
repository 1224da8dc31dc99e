"""Manifold Mixup (Verma and others, 2019)."""

from featmix.augment.settings import MIXING_PROBABILITY, Phase, SitesSettings, register_method
from featmix.settings import setting


@register_method("manifold_mixup")
class ManifoldMixupSettings(SitesSettings):
    implementation = "featmix.methods.manifold_mixup.method:ManifoldMixup"
    phase, order = Phase.MIX, 30

    sites: list[str] | None = setting(
        None, "where a batch may be mixed: input, or layers; null is the input and every stage"
    )
    alpha: float = setting(1.0, "a sample's own weight is drawn from Beta(α, α)", above=0)
    p: float = setting(1.0, MIXING_PROBABILITY, minimum=0, maximum=1)
