"""MoEx (Li, Wu, Lim, Belongie and Weinberger, 2021)."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np
from torch import Tensor, nn

from featmix.augment.augmented import Augmented
from featmix.augment.batch import Batch
from featmix.augment.hooks import NO_EFFECT, WEAK_EFFECT, dry_run, exchange_effect
from featmix.augment.layers import Layer
from featmix.augment.method import (
    MIXING_PROBABILITY,
    Augmentation,
    Context,
    Draw,
    Phase,
    bernoulli,
    register_method,
)
from featmix.augment.moments import NORMS, Moments
from featmix.augment.tiles import Tile, as_grid, with_range
from featmix.settings import setting

USUAL_NORM = "pono"


@register_method("moex")
class MoEx(Augmentation):
    """Give each sample the feature moments of its partner at one layer, and mix their labels.

        h'_i = (h_i − μ_i) · σ_π(i) / σ_i + μ_π(i)        t'_i = λ · t_i + (1 − λ) · t_π(i)

    An unset `norm` is chosen from the weights at the first call. To resume in your own loop, set
    it, because trained weights may lead to another choice.

    Li, Wu, Lim, Belongie and Weinberger, "On Feature Normalization and Data Augmentation", CVPR
    2021, arXiv:2002.11102.
    """

    phase, order = Phase.FEATURE, 70
    needs = frozenset({"labels"})
    plot_note = "MoEx gives each sample's features the moments of its partner's."

    p: float = setting(0.5, MIXING_PROBABILITY, minimum=0, maximum=1)
    lam: float = setting(0.9, "λ, the weight of a sample's own label.", minimum=0, maximum=1)
    layer: str = setting("stem", "The layer to act at: `stem`, `stageN` or a module path.")
    norm: str | None = setting(
        None,
        "The axes of a moment. Default: `pono`, or `instance` where `pono` cannot act.",
        choices=NORMS,
    )
    groups: int = setting(
        1, "Number of channel groups, for the norms `pono` and `group`.", minimum=1
    )
    positive_only: bool = setting(False, "Take moments over the entries above zero only.")
    exchange: str = setting(
        "both",
        "The moments to exchange. `none` only mixes the labels.",
        choices=("both", "mean", "std", "none"),
    )
    channels: str = setting(
        "auto",
        "The layer's channel axis, if featmix cannot detect it.",
        choices=("auto", "first", "last"),
    )

    def recipe(self) -> dict[str, Any]:
        """Where another norm suits the model, the run's hash holds that beside the recipe."""
        usual = {} if "norm" in self.inactive() else {"norm": USUAL_NORM}
        return usual | super().recipe()

    def inactive(self) -> dict[str, str]:
        if self.exchange == "none":
            unused = ("layer", "norm", "groups", "positive_only", "channels")
            return dict.fromkeys(unused, f"{self.path('exchange')}=none takes no moments")
        inactive = {}
        if self.norm in ("instance", "layer"):
            inactive["groups"] = f"{self.path('norm')}={self.norm} has no groups; pono and group do"
        if self.norm == "layer":
            inactive["channels"] = f"{self.path('norm')}=layer treats all axes alike"
        return inactive

    def draw(self, rng: np.random.Generator, shape: Sequence[int], progress: float) -> Draw:
        return {"on": bernoulli(rng, self.p)}

    def apply(self, batch: Batch, context: Context) -> Batch:
        on = context.draw["on"]
        batch = batch.with_partners(context.perm, on.to(batch.targets.dtype) * (1 - self.lam))
        # With λ = 1 the labels stay, but the features are mixed all the same.
        return batch if self.exchange == "none" else batch.marked(context.perm, on)

    def layers(self, model: nn.Module) -> list[Layer]:
        return [] if self.exchange == "none" else [self._layer(model)]

    def at_layer(self, features: Tensor, layer: Layer, context: Context) -> Tensor:
        moments, perm, on = self._moments(), context.perm, context.draw["on"]
        if context.padding is None:
            return moments.exchange(features, perm, self.exchange, on)
        axis = -1 if self.norm == "layer" else 1  # for this norm the channels were left last
        x = moments.exchange_padded(
            features.movedim(axis, 1), perm, self.exchange, on, context.padding
        )
        return x.movedim(1, axis)

    def suited_settings(self, model: nn.Module, images: Tensor) -> dict[str, Any]:
        if self.exchange == "none":
            return {}
        layer = self._layer(model)

        @cache
        def effect(norm: str, which: str) -> float:
            exchange = partial(replace(self._moments(), norm=norm).exchange, which=which)
            return exchange_effect(model, images, layer, exchange)

        # A new LayerNorm fixes the moments over the channels, but not those over the positions.
        is_open = self.norm is None and self.groups == 1 and images.is_floating_point()
        is_moved = is_open and effect(USUAL_NORM, "both") < WEAK_EFFECT
        norm = "instance" if is_moved else self.norm or USUAL_NORM
        if effect(norm, self.exchange) < NO_EFFECT:
            raise layer.error(
                f"the moments that {norm} exchanges there do not reach the output, so only the "
                f"labels would be mixed. Choose another {self.path('norm')} or layer; beside a "
                f"LayerNorm, {self.path('norm')}=instance acts."
            )
        return {"norm": norm} if is_moved else {}

    def moments_at_layer(self, model: nn.Module, images: Tensor) -> tuple[Tensor, Tensor]:
        """μ and σ of a plain model's features, in evaluation mode. Each is (B, groups, H, W) for
        pono, with channels first whatever the model's layout; a reduced axis has size 1."""
        seen = []

        def look(features: Tensor) -> Tensor:
            seen.append(self._moments().of(features))
            return features

        dry_run(model, images, [(self._layer(model), look)])
        return seen[0]

    def plot(self, net: Augmented, batch: Batch) -> list[Tile]:
        if self.exchange == "none":
            return []
        mean, std = self.moments_at_layer(net.model, batch.images)
        shown = {
            f"mean μ at {self.layer}": mean,
            f"std σ at {self.layer}": std,
            "the partner's μ": mean.roll(-1, 0),
            "the partner's σ": std.roll(-1, 0),
        }
        shape = batch.images.shape[-2:]
        return [
            _moment_tile(name, shown[name][i], shape) for i in range(len(mean)) for name in shown
        ]

    def _layer(self, model: nn.Module) -> Layer:
        channels = "first" if self.norm == "layer" else self.channels
        return self.find_layer(model, self.layer, channels)

    def _moments(self) -> Moments:
        return Moments(self.norm or USUAL_NORM, self.groups, positive_only=self.positive_only)


def _moment_tile(name: str, moment: Tensor, image_shape: Sequence[int]) -> Tile:
    """A map where the moment has positions, else a grid of its channels' or tokens' values."""
    values = moment.float().cpu().numpy()
    shown = values.mean(0) if values[0].size > 1 else values.ravel()
    return Tile(as_grid(shown, image_shape), with_range(name, values))
