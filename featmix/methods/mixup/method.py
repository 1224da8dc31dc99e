"""Mixup (Zhang, Cisse, Dauphin and Lopez-Paz, 2018)."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from featmix.augment.batch import Batch
from featmix.augment.method import Augmentation, Context
from featmix.augment.plan import Draw, bernoulli
from featmix.augment.settings import MixupSettings
from featmix.errors import FeatmixError


@dataclass(kw_only=True)
class Mixup(MixupSettings, Augmentation):
    """x'_i = λ · x_i + (1 − λ) · x_π(i), and the same for targets. λ ~ Beta(α, α), one a batch."""

    def draw(self, rng: np.random.Generator, shape: Sequence[int], progress: float) -> Draw:
        on = bernoulli(rng, self.p)
        lam = rng.beta(self.alpha, self.alpha)
        return {"on": on, "lam": torch.tensor(lam, dtype=torch.float32)}

    def apply(self, batch: Batch, context: Context) -> Batch:
        share = (1 - context.draw["lam"]) * context.draw["on"]
        images = blend(batch.images, context.perm, share, self.key)
        return batch.with_images(images).with_partners(context.perm, share)


def blend(x: Tensor, perm: Tensor, share: Tensor, key: str) -> Tensor:
    """(1 − share) · x_i + share · x_π(i)."""
    if not x.is_floating_point():
        raise FeatmixError(f"{key} cannot blend {x.dtype} images. Convert them to float.")
    # In half precision the pixels' share would round away from the labels'.
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    return torch.lerp(wide, wide[perm], share.to(wide.dtype)).to(x.dtype)
