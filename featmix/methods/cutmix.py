"""CutMix (Yun, Han, Oh, Chun, Choe and Yoo, 2019)."""

from collections.abc import Sequence

import numpy as np

from featmix.augment.batch import Batch
from featmix.augment.boxes import box_mask, draw_box, image_sides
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


@register_method("cutmix")
class CutMix(Augmentation):
    """Paste a box from the partner, and mix the labels by area.

    x'_i = M ⊙ x_π(i) + (1 − M) ⊙ x_i, for one box M a batch. The partner's label weighs mean(M):
    the fraction that was really pasted, after clipping. The box's sides round down to even.

    Yun, Han, Oh, Chun, Choe and Yoo, "CutMix: Regularization Strategy to Train Strong Classifiers
    with Localizable Features", arXiv:1905.04899.
    """

    phase, order = Phase.MIX, 20
    pastes = True

    alpha: float = setting(1.0, "The kept area is drawn from Beta(α, α).", above=0)
    p: float = setting(0.5, MIXING_PROBABILITY, minimum=0, maximum=1)

    def draw(self, rng: np.random.Generator, shape: Sequence[int], progress: float) -> Draw:
        height, width = image_sides(shape, self.key)
        return {"on": bernoulli(rng, self.p), "box": draw_box(rng, self.alpha, height, width)}

    def apply(self, batch: Batch, context: Context) -> Batch:
        pasted = box_mask(context.draw["box"], *batch.images.shape[2:]) & context.draw["on"]
        return batch.with_pasted(context.perm, pasted)
