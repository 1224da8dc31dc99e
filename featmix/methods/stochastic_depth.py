"""Stochastic depth (Huang, Sun, Liu, Sedra and Weinberger, 2016), scaled as in torchvision."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from featmix.augment.batch import per_sample
from featmix.augment.feature_methods import residual_layers
from featmix.augment.layers import Layer
from featmix.augment.method import Augmentation, Context, Draw, Phase, register_method
from featmix.settings import setting


@register_method("stochastic_depth")
class StochasticDepth(Augmentation):
    """Drop residual branches at random, the later ones more often.

    Block n's branch is zeroed with chance p_n = rate · n / N, and else divided by 1 − p_n. A
    dropped branch still runs, so its BatchNorm statistics are updated.

    Huang, Sun, Liu, Sedra and Weinberger, "Deep Networks with Stochastic Depth", arXiv:1603.09382.
    """

    phase, order = Phase.FEATURE, 30
    needs = frozenset({"grid"})
    needs_partner = False

    rate: float = setting(0.25, "Probability that the last block is dropped.", minimum=0, below=1)
    per: str = setting(
        "batch",
        "Drop a block for the whole batch, or for single samples.",
        choices=("batch", "sample"),
    )

    def draw(self, rng: np.random.Generator, shape: Sequence[int], progress: float) -> Draw:
        return {"on": torch.tensor(self.rate > 0)}

    def draw_layers(self, rng: np.random.Generator, size: int, layers: Sequence[Layer]) -> Draw:
        p = np.array([[self.rate * layer.depth] for layer in layers])
        kept = rng.random((len(layers), size if self.per == "sample" else 1)) >= p
        return {"scale": torch.from_numpy(kept / (1 - p))}

    def layers(self, model: nn.Module) -> list[Layer]:
        return residual_layers(model, self.key, "branch")

    def at_layer(self, features: Tensor, layer: Layer, context: Context) -> Tensor:
        scale = context.draw["scale"][layer.index].where(context.draw["on"], 1)
        return features * per_sample(scale, features)

    def acts_at_layer(self, draw: Draw, layer: Layer) -> bool:
        return not draw["scale"][layer.index].all()
