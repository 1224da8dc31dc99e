"""Mixup (Zhang, Cisse, Dauphin and Lopez-Paz, 2018)."""

from collections.abc import Sequence

import numpy as np
import torch

from featmix.augment.batch import Batch, blend
from featmix.augment.method import (
    MIXING_PROBABILITY,
    Augmentation,
    Context,
    Draw,
    Phase,
    bernoulli,
    register_method,
)
from featmix.settings import setting


@register_method("mixup")
class Mixup(Augmentation):
    """Blend two images and their labels.

    x'_i = λ · x_i + (1 − λ) · x_π(i), and the same for targets. λ ~ Beta(α, α), one a batch.

    Zhang, Cisse, Dauphin and Lopez-Paz, "mixup: Beyond Empirical Risk Minimization",
    arXiv:1710.09412.
    """

    phase, order = Phase.MIX, 10

    alpha: float = setting(1.0, "A sample's own weight is drawn from Beta(α, α).", above=0)
    p: float = setting(1.0, MIXING_PROBABILITY, minimum=0, maximum=1)

    def draw(self, rng: np.random.Generator, shape: Sequence[int], progress: float) -> Draw:
        on = bernoulli(rng, self.p)
        lam = rng.beta(self.alpha, self.alpha)
        return {"on": on, "lam": torch.tensor(lam, dtype=torch.float32)}

    def apply(self, batch: Batch, context: Context) -> Batch:
        weight = (1 - context.draw["lam"]) * context.draw["on"]
        images = blend(batch.images, batch.images[context.perm], weight)
        return batch.with_images(images).with_partners(context.perm, weight)
