"""The inputs of MoEx's opening experiment, which asks what the moments carry."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from featmix import rng
from featmix.augment.hooks import (
    NO_EFFECT,
    exchange_effect,
    leaving_no_trace,
    output_tensors,
    run_edited,
)
from featmix.augment.layers import Layer
from featmix.augment.method import Augmentation, Context, Draw, Phase, register_method
from featmix.augment.moments import Moments
from featmix.settings import setting
from featmix.upload import send


@register_method("moments")
class KeptMoments(Augmentation):
    """Show the network only a part of one layer's features, in training and evaluation.

    The parts are those of h = σ · ĥ + μ, where μ and σ are the PONO moments.

    Li, Wu, Lim, Belongie and Weinberger, "On Feature Normalization and Data Augmentation", CVPR
    2021, arXiv:2002.11102.
    """

    phase, order = Phase.FEATURE, 10
    needs = frozenset({"grid", "eval_hooks"})
    acts_in_eval = True
    excludes = ("moex",)
    needs_partner = keeps_feature_scale = False

    keep: str = setting(
        "moments",
        "The part of the features that the later layers see.",
        choices=("random", "moments", "normalised", "both"),
    )
    layer: str = setting("stem", "The layer to act at: `stem`, `stageN` or a module path.")

    def inactive(self) -> dict[str, str]:
        unchanged = f"{self.path('keep')}=both leaves the features as they are"
        return {"layer": unchanged} if self.keep == "both" else {}

    def draw(self, rng: np.random.Generator, shape: Sequence[int], progress: float) -> Draw:
        return {"on": torch.tensor(True)}

    def layers(self, model: nn.Module) -> list[Layer]:
        if self.keep == "both":
            return []
        return [self.find_layer(model, self.layer)]

    def suited_settings(self, model: nn.Module, images: Tensor) -> dict[str, Any]:
        for layer in self.layers(model):
            with leaving_no_trace(model):
                one, other = (
                    output_tensors(run_edited(model, shown, [(layer, torch.ones_like)], {layer: 1}))
                    for shown in (images, images + 1)
                )
            # Further outputs may be the images themselves, as MGE-CNN's crops are.
            if not torch.allclose(one[0], other[0], equal_nan=True):
                raise layer.error(
                    "a shortcut leads past it, so the network would see more than "
                    f"{self.path('keep')}={self.keep} leaves. Name a whole block or stage."
                )
            effect = exchange_effect(model, images, layer, Moments().exchange)
            if self.keep != "random" and effect < NO_EFFECT:
                raise layer.error(
                    "a LayerNorm fixes or removes its moments, so there are none to keep or take "
                    "away. Start from trained weights, or choose a backbone with BatchNorm."
                )
        return {}

    def at_layer(self, features: Tensor, layer: Layer, context: Context) -> Tensor:
        if self.keep == "random":
            kept = torch.randn_like(features) if context.draw else _fixed_noise(features)
        else:
            mean, std = Moments().of(features)
            if self.keep == "normalised":
                kept = (features - mean) / std
            else:
                # Copies of the two-channel map fill the channels that the next layer expects.
                is_even = torch.arange(features.shape[1], device=features.device) % 2 == 0
                kept = mean.where(is_even.view(-1, *[1] * (features.ndim - 2)), std)
        kept = torch.empty_like(features).copy_(kept)
        return kept.where(context.draw["on"], features) if context.draw else kept


def _fixed_noise(features: Tensor) -> Tensor:
    """The same for every image, so that a score does not depend on the batch size."""
    noise = rng.generator(0, "random features").standard_normal(tuple(features.shape[1:]))
    return send(torch.from_numpy(noise).float(), features.device)
