"""SnapMix (Huang, Wang and Tao, 2021)."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from featmix.augment.activation_maps import activation_maps
from featmix.augment.batch import Batch, per_sample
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
from featmix.errors import FeatmixError
from featmix.settings import setting


@register_method("snapmix")
class SnapMix(Augmentation):
    """Paste a resized box from the partner, and weigh the labels by class activation maps.

    With partner b's box resized into sample a's, and each image's semantic map S:

        t' = (1 − S_a(box_a)) · t_a + S_b(box_b) · t_b

    Huang, Wang and Tao, "SnapMix: Semantically Proportional Mixing for Augmenting Fine-grained
    Data", arXiv:2012.04846.
    """

    phase, order = Phase.SALIENCY, 20
    pastes = True
    excludes = ("attribute_mix",)
    keeps_target_sums = False
    reads_network = True

    alpha: float = setting(5.0, "Each box's area is drawn from Beta(α, α).", above=0)
    p: float = setting(1.0, MIXING_PROBABILITY, minimum=0, maximum=1)

    def draw(self, rng: np.random.Generator, shape: Sequence[int], progress: float) -> Draw:
        height, width = image_sides(shape, self.key)
        on = bernoulli(rng, self.p)
        boxes = torch.stack([draw_box(rng, self.alpha, height, width) for _ in range(2)])
        box_a, box_b = boxes.clamp(min=0).minimum(torch.tensor([height, height, width, width]))
        return {"on": on, "box_a": box_a, "box_b": box_b}

    def check_model(self, model: nn.Module, images: Tensor, context: Context) -> None:
        logits = context.predict(images)
        activation_maps(context.predict, images, torch.ones_like(logits), self.key)

    def apply(self, batch: Batch, context: Context) -> Batch:
        draw, perm, x, t = context.draw, context.perm, batch.images, batch.targets
        if not x.is_floating_point():
            raise FeatmixError(f"{self.key} cannot resize {x.dtype} images. Convert them to float.")
        in_a, in_b = (box_mask(draw[box], *x.shape[2:]) for box in ("box_a", "box_b"))
        on = draw["on"] & in_a.any() & in_b.any()
        s = semantic_maps(context.predict, x, t)
        lost, gained = ((s * (inside & on)).sum((1, 2)) for inside in (in_a, in_b))
        own = per_sample((1 - lost).clamp(min=0), t) * t
        partners = (per_sample(gained, t) * t)[perm]
        # For a later paste, each weight is spread evenly over its region.
        box = (in_a & on).to(t.dtype)
        regions = ((own, _with_mean_one(1 - box)), (partners, _with_mean_one(box)))
        x = x.where(~(in_a & on), _resized(x[perm], draw["box_b"], draw["box_a"]))
        return replace(batch, images=x, targets=own + partners, regions=regions).marked(perm, on)


def semantic_maps(predict: Callable[[Tensor], Tensor], images: Tensor, targets: Tensor) -> Tensor:
    """S (B, H, W): the true class's activation map at the image's size, minus its minimum, scaled
    to sum 1. A flat map gives each pixel the same weight."""
    classes = F.normalize(targets.reshape(*targets.shape[:2], -1).sum(2), p=1)
    maps = activation_maps(predict, images, classes, "aug.snapmix")
    # Lowered first too: interpolation would turn a constant into rounding noise.
    maps = maps - maps.amin((1, 2), keepdim=True)
    s = F.interpolate(maps[:, None], images.shape[2:], mode="bilinear")[:, 0]
    s = s - s.amin((1, 2), keepdim=True)
    total = s.sum((1, 2), keepdim=True)
    return (s / total).where((total > 0) & total.isfinite(), 1 / s[0].numel())


def _with_mean_one(area: Tensor) -> Tensor:
    return area / area.mean().clamp(min=1 / area.numel())


def _resized(images: Tensor, source: Tensor, target: Tensor) -> Tensor:
    """Inside the box `target`, the box `source` stretched bilinearly, corner onto corner."""
    x = images.to(torch.promote_types(images.dtype, torch.float32))
    for axis, edges in ((2, slice(0, 2)), (3, slice(2, 4))):
        (first, end), (new_first, new_end) = source[edges], target[edges]
        side = x.shape[axis]
        steps = torch.arange(side, device=x.device, dtype=x.dtype) - new_first
        at = first + steps * (end - first - 1) / (new_end - new_first - 1).clamp(min=1)
        at = at.clamp(0, side - 1)
        below, above = (x.index_select(axis, index.long()) for index in (at.floor(), at.ceil()))
        x = torch.lerp(below, above, at.frac().view(-1, *[1] * (3 - axis)))
    return x.to(images.dtype)
