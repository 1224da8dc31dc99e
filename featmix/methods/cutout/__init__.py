"""Cutout (DeVries and Taylor, 2017)."""

from featmix.augment.settings import MethodSettings, Phase, register_method
from featmix.settings import setting


@register_method("cutout")
class CutoutSettings(MethodSettings):
    implementation = "featmix.methods.cutout.method:Cutout"
    phase, order = Phase.ERASE, 10

    size: int | None = setting(
        None, "side of the square in pixels; null is half the image's shorter side", minimum=1
    )
    p: float = setting(1.0, "probability that a batch gets its squares", minimum=0, maximum=1)
