"""ResizeMix (Qin and others, 2020)."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from featmix.augment.batch import Batch
from featmix.augment.boxes import box_mask, image_sides, place_box
from featmix.augment.method import (
    MIXING_PROBABILITY,
    Augmentation,
    Context,
    Draw,
    Phase,
    bernoulli,
    register_method,
)
from featmix.errors import FeatmixError
from featmix.settings import setting


@register_method("resizemix")
class ResizeMix(Augmentation):
    """Shrink the whole partner into one box a batch. Its label weighs the box's area.

    OpenMixup first tries a scale from Beta(α, α), and draws it uniformly if that is out of range.
    At α = 1, which its tables use, the scale is uniform, so there is no `alpha`.

    Qin and others, "ResizeMix: Mixing Data with Preserved Object Information and True Labels",
    arXiv:2012.11101. Checked against Westlake-AI/openmixup.
    """

    phase, order = Phase.MIX, 23
    pastes = True

    min_scale: float = setting(
        0.1, "The box's smallest side, relative to the image's.", above=0, maximum=1
    )
    max_scale: float = setting(
        0.8, "The box's largest side, relative to the image's.", above=0, maximum=1
    )
    p: float = setting(1.0, MIXING_PROBABILITY, minimum=0, maximum=1)

    def check(self) -> None:
        super().check()
        if self.min_scale > self.max_scale:
            raise FeatmixError(
                f"{self.path('min_scale')}={self.min_scale} must be at most "
                f"{self.path('max_scale')}={self.max_scale}."
            )

    def draw(self, rng: np.random.Generator, shape: Sequence[int], progress: float) -> Draw:
        height, width = image_sides(shape, self.key)
        on, scale = bernoulli(rng, self.p), rng.uniform(self.min_scale, self.max_scale)
        box = place_box(rng, scale, height, width)
        return {"on": on, "box": box.clamp(min=0).minimum(torch.tensor([height] * 2 + [width] * 2))}

    def apply(self, batch: Batch, context: Context) -> Batch:
        box, (height, width) = context.draw["box"], batch.images.shape[2:]
        rows, columns = _nearest(box[0], box[1], height), _nearest(box[2], box[3], width)
        pasted = box_mask(box, height, width) & context.draw["on"]
        return batch.with_pasted(context.perm, pasted, lambda x: x[..., rows[:, None], columns])


def _nearest(start: Tensor, end: Tensor, side: int) -> Tensor:
    """For each position on a side, the one that lands there when the side shrinks to [start, end).
    `interpolate` would give a shape that changes with the box, which a CUDA graph cannot hold."""
    offsets = torch.arange(side, device=start.device) - start
    return (offsets * side // (end - start).clamp(min=1)).clamp(0, side - 1)
