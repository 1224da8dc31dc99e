"""ShakeDrop (Yamada, Iwamura, Akiba and Kise, 2018)."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from featmix.augment.batch import per_sample
from featmix.augment.feature_methods import residual_layers
from featmix.augment.layers import Layer
from featmix.augment.method import Augmentation, Context, Draw, Phase, register_method
from featmix.settings import setting


@register_method("shakedrop")
class ShakeDrop(Augmentation):
    """Scale residual branches at random, by one factor forward and another backward.

    With chance p_n = rate · n / N a batch, block n scales each sample's branch by α ~ U(−1, 1) and
    its gradient by β ~ U(0, 1). In evaluation the branch is scaled by its mean, 1 − p_n.

    Yamada, Iwamura, Akiba and Kise, "ShakeDrop Regularization for Deep Residual Learning",
    arXiv:1802.02375.
    """

    phase, order = Phase.FEATURE, 40
    needs = frozenset({"grid", "eval_hooks"})
    acts_in_eval = True
    needs_partner = False

    rate: float = setting(
        0.5, "Probability that the last block is perturbed.", minimum=0, maximum=1
    )

    def draw(self, rng: np.random.Generator, shape: Sequence[int], progress: float) -> Draw:
        return {"on": torch.tensor(self.rate > 0)}

    def draw_layers(self, rng: np.random.Generator, size: int, layers: Sequence[Layer]) -> Draw:
        draw = {
            "acts": rng.random(len(layers)) < [self.rate * layer.depth for layer in layers],
            "alpha": rng.uniform(-1, 1, (len(layers), size)),
            "beta": rng.uniform(0, 1, (len(layers), size)),
        }
        return {name: torch.from_numpy(values) for name, values in draw.items()}

    def layers(self, model: nn.Module) -> list[Layer]:
        return residual_layers(model, self.key, "branch")

    def at_layer(self, features: Tensor, layer: Layer, context: Context) -> Tensor:
        if not context.draw:
            return features * (1 - self.rate * layer.depth)
        alpha, beta = (
            per_sample(context.draw[name][layer.index].where(context.acts_at(layer), 1), features)
            for name in ("alpha", "beta")
        )
        return _Shake.apply(features, alpha, beta)


class _Shake(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, branch: Tensor, alpha: Tensor, beta: Tensor) -> Tensor:
        ctx.save_for_backward(beta)
        return branch * alpha

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return gradient * ctx.saved_tensors[0], None, None
