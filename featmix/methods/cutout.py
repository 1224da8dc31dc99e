"""Cutout (DeVries and Taylor, 2017)."""

from collections.abc import Sequence

import numpy as np
import torch

from featmix.augment.batch import Batch
from featmix.augment.boxes import box_mask, image_sides
from featmix.augment.method import Augmentation, Context, Draw, Phase, bernoulli, register_method
from featmix.errors import FeatmixError
from featmix.settings import setting


@register_method("cutout")
class Cutout(Augmentation):
    """Zero one square of each image, at a uniform centre. Targets stay as they are.

    DeVries and Taylor, "Improved Regularization of Convolutional Neural Networks with Cutout",
    arXiv:1708.04552.
    """

    phase, order = Phase.ERASE, 10
    needs_partner = False

    size: int | None = setting(
        None, "The square's side in pixels. Default: half the image's shorter side.", minimum=1
    )
    p: float = setting(1.0, "The probability of acting on a batch.", minimum=0, maximum=1)

    def draw(self, rng: np.random.Generator, shape: Sequence[int], progress: float) -> Draw:
        height, width = image_sides(shape, self.key)
        size = self.size or min(height, width) // 2
        if size > max(height, width):
            raise FeatmixError(
                f"{self.path('size')}={size} is larger than the {height} × {width} images. "
                f"Use at most {max(height, width)}."
            )
        on = bernoulli(rng, self.p)
        top = rng.integers(height, size=shape[0]) - size // 2
        left = rng.integers(width, size=shape[0]) - size // 2
        boxes = np.stack([top, top + size, left, left + size], axis=1)
        return {"on": on, "boxes": torch.from_numpy(boxes)}

    def apply(self, batch: Batch, context: Context) -> Batch:
        hole = box_mask(context.draw["boxes"], *batch.images.shape[2:]) & context.draw["on"]
        return batch.with_images(torch.where(hole, 0, batch.images))
