"""Manifold Mixup (Verma and others, 2019)."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from featmix.augment.batch import Batch, blend
from featmix.augment.feature_methods import SitesMethod
from featmix.augment.layers import Layer, find_sites, stage_names
from featmix.augment.method import (
    MIXING_PROBABILITY,
    Context,
    Draw,
    Phase,
    bernoulli,
    register_method,
)
from featmix.settings import setting

INPUT = "input"


@register_method("manifold_mixup")
class ManifoldMixup(SitesMethod):
    """Blend two samples at one random layer of `sites`, and blend their labels.

    h'_i = λ · h_i + (1 − λ) · h_π(i). Gradients flow into both samples.

    Verma and others, "Manifold Mixup: Better Representations by Interpolating Hidden States",
    arXiv:1806.05236.
    """

    phase, order = Phase.MIX, 30

    sites: list[str] | None = setting(
        None, "Layers to choose from, or `input`. Default: the input and every stage."
    )
    alpha: float = setting(1.0, "A sample's own weight is drawn from Beta(α, α).", above=0)
    p: float = setting(1.0, MIXING_PROBABILITY, minimum=0, maximum=1)

    def draw(self, rng: np.random.Generator, shape: Sequence[int], progress: float) -> Draw:
        on = bernoulli(rng, self.p)
        lam = rng.beta(self.alpha, self.alpha)
        return {"on": on, "lam": torch.tensor(lam, dtype=torch.float32)}

    def draw_layers(self, rng: np.random.Generator, size: int, layers: Sequence[Layer]) -> Draw:
        """The input is the site when no layer acts."""
        has_input = self.sites is None or INPUT in self.sites
        return {"acts": torch.arange(len(layers)) == int(rng.integers(len(layers) + has_input))}

    def apply(self, batch: Batch, context: Context) -> Batch:
        draw = context.draw
        weight = (1 - draw["lam"]) * draw["on"]
        images = blend(batch.images, batch.images[context.perm], weight * ~draw["acts"].any())
        return batch.with_images(images).with_partners(context.perm, weight)

    def layers(self, model: nn.Module) -> list[Layer]:
        names = [name for name in self.sites or stage_names(model, self.key) if name != INPUT]
        return find_sites(model, names, key=self.key, channels="first")

    def at_layer(self, features: Tensor, layer: Layer, context: Context) -> Tensor:
        weight = (1 - context.draw["lam"]) * context.acts_at(layer)
        return blend(features, features[context.perm], weight)
