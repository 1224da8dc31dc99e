from collections.abc import Sequence

import numpy as np
import torch

from featmix.augment.batch import Batch, blend
from featmix.augment.method import Augmentation, Context
from featmix.augment.plan import Draw, bernoulli
from featmix.methods.mixup import MixupSettings


class Mixup(MixupSettings, Augmentation):
    """x'_i = λ · x_i + (1 − λ) · x_π(i), and the same for targets. λ ~ Beta(α, α), one a batch."""

    def draw(self, rng: np.random.Generator, shape: Sequence[int], progress: float) -> Draw:
        on = bernoulli(rng, self.p)
        lam = rng.beta(self.alpha, self.alpha)
        return {"on": on, "lam": torch.tensor(lam, dtype=torch.float32)}

    def apply(self, batch: Batch, context: Context) -> Batch:
        weight = (1 - context.draw["lam"]) * context.draw["on"]
        images = blend(batch.images, context.perm, weight, self.key)
        return batch.with_images(images).with_partners(context.perm, weight)
