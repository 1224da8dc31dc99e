"""SelfNorm (Tang, Gao, Zhu, Zhang, Li and Metaxas, 2021)."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from featmix.augment.feature_methods import BlockMethod
from featmix.augment.layers import Layer
from featmix.augment.method import Context, Draw, Phase, register_method
from featmix.augment.moments import channel_moments

# These two are the authors'.
EPS = 1e-12
INITIAL_BOUND = 0.5**0.5


@register_method("selfnorm")
class SelfNorm(BlockMethod):
    """Scale each channel by a learned gate at each residual block, in evaluation too.

    h' = g · h, with g = sigmoid(BN(a · μ + b · σ)). The gates belong to `Augmented`, not to the
    model. The places `block` and `branch` are the authors' `post` and `residual`. A ResNet block's
    output is taken after its last ReLU; the authors take it just before.

    Tang, Gao, Zhu, Zhang, Li and Metaxas, "CrossNorm and SelfNorm for Generalization under
    Distribution Shifts", arXiv:2102.02811.
    """

    phase, order = Phase.FEATURE, 60
    needs = frozenset({"grid", "eval_hooks"})
    acts_in_eval = True
    needs_partner = False

    def draw(self, rng: np.random.Generator, shape: Sequence[int], progress: float) -> Draw:
        return {"on": torch.tensor(True)}

    def create_weights(self, model: nn.Module) -> nn.Module:
        gates = nn.ModuleList(_Gate(layer.width) for layer in self.layers(model))
        like = next(model.parameters())
        return gates.to(like.device, like.dtype)

    def at_layer(self, features: Tensor, layer: Layer, context: Context) -> Tensor:
        assert isinstance(context.weights, nn.ModuleList)
        mean, std = channel_moments(features, EPS)
        g = context.weights[layer.index](mean.flatten(1), std.flatten(1))
        if context.draw:
            g = g.where(context.draw["on"], 1)
        return features * g.to(features.dtype)[:, :, None, None]


class _Gate(nn.Module):
    """g = sigmoid(BN(a · μ + b · σ)), all (B, C)."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.a = nn.Parameter(torch.empty(channels).uniform_(-INITIAL_BOUND, INITIAL_BOUND))
        self.b = nn.Parameter(torch.empty(channels).uniform_(-INITIAL_BOUND, INITIAL_BOUND))
        self.bn = nn.BatchNorm1d(channels)

    def forward(self, mean: Tensor, std: Tensor) -> Tensor:
        z, bn = (self.a * mean + self.b * std).to(self.a.dtype), self.bn
        if not bn.training or len(z) > 1:
            return bn(z).sigmoid()
        # One image has no variance over the batch, so it gets the running one.
        return F.batch_norm(z, bn.running_mean, bn.running_var, bn.weight, bn.bias).sigmoid()
