"""Stochastic depth (Huang, Sun, Liu, Sedra and Weinberger, 2016), scaled as in torchvision."""

from featmix.augment.settings import MethodSettings, Phase, register_method
from featmix.settings import setting


@register_method("stochastic_depth")
class StochasticDepthSettings(MethodSettings):
    implementation = "featmix.methods.stochastic_depth.method:StochasticDepth"
    phase, order = Phase.FEATURE, 30
    needs = frozenset({"grid"})

    rate: float = setting(0.25, "probability that the last block is dropped", minimum=0, below=1)
    per: str = setting("batch", "what a block is dropped for", choices=("batch", "sample"))
