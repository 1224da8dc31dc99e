"""SaliencyMix (Uddin, Monira, Shin, Chung and Bae, 2021, arXiv:2006.01791)."""

import math
from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from featmix.augment.batch import Batch, full_precision
from featmix.augment.boxes import box_mask, image_sides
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

# The half sides, in pixels, of the squares that a pixel is compared with.
RADII = (12, 24, 28, 48, 56, 112)
LUMA = (0.299, 0.587, 0.114)


@register_method("saliencymix")
class SaliencyMix(Augmentation):
    """Paste a box as CutMix does, but centre it on the partner's most salient pixel.

    The partner's label weighs the area that was really pasted, after clipping. The released code
    hands OpenCV a float image, which OpenCV reads as bytes, so its peak lies about where a random
    one does. It also uses one box for the whole batch.

    Uddin, Monira, Shin, Chung and Bae, "SaliencyMix: A Saliency Guided Data Augmentation Strategy
    for Better Regularization", arXiv:2006.01791.
    """

    phase, order = Phase.SALIENCY, 30
    pastes = True

    alpha: float = setting(1.0, "The kept area is drawn from Beta(α, α).", above=0)
    p: float = setting(0.5, MIXING_PROBABILITY, minimum=0, maximum=1)
    center: str = setting(
        "peak",
        "Centre the box on the partner's salient pixel, or on one random pixel per batch.",
        choices=("peak", "random"),
    )

    def draw(self, rng: np.random.Generator, shape: Sequence[int], progress: float) -> Draw:
        height, width = image_sides(shape, self.key)
        on, scale = bernoulli(rng, self.p), math.sqrt(1 - rng.beta(self.alpha, self.alpha))
        dy, dx = int(height * scale) // 2, int(width * scale) // 2
        pixel = torch.tensor(rng.integers(height * width))
        return {"on": on, "reach": torch.tensor([-dy, dy, -dx, dx]), "pixel": pixel}

    def apply(self, batch: Batch, context: Context) -> Batch:
        draw, (height, width) = context.draw, batch.images.shape[2:]
        pixel = draw["pixel"]
        if self.center == "peak":
            pixel = saliency_maps(context.unnormalize(batch.images)).flatten(1).argmax(1)
            pixel = pixel[context.perm]
        row, column = pixel // width, pixel % width
        boxes = torch.stack([row, row, column, column], dim=-1) + draw["reach"]
        return batch.with_pasted(context.perm, box_mask(boxes, height, width) & draw["on"])


def saliency_maps(pixels: Tensor) -> Tensor:
    """Montabone and Soto's fine-grained saliency (B, H, W), of images (B, C, H, W).

    Each pixel is compared with the mean of the squares around it. How much brighter it is, and how
    much darker, are summed over the squares and each scaled to a maximum of 1.
    """
    pixels = pixels.detach().to(torch.promote_types(pixels.dtype, torch.float32))
    is_rgb = pixels.shape[1] == len(LUMA)
    grey = sum(map(torch.mul, pixels.unbind(1), LUMA)) if is_rgb else pixels.mean(1)
    assert isinstance(grey, Tensor)
    grey = _blurred(_blurred(grey))
    height, width = grey.shape[1:]
    brighter = darker = torch.zeros_like(grey)
    for radius in RADII:
        rows, columns = (_window(side, radius, grey) for side in (height, width))
        with full_precision(grey):
            total = rows @ grey @ columns
        neighbours = rows.sum(1, keepdim=True) * columns.sum(0) - 1
        difference = grey - (total - grey) / neighbours.clamp(min=1)
        brighter, darker = brighter + difference.relu(), darker + (-difference).relu()
    return _peaking_at_one(brighter) + _peaking_at_one(darker)


def _blurred(grey: Tensor) -> Tensor:
    """A 3 × 3 Gaussian, with the edge mirrored."""
    x = F.pad(grey, (1, 1, 1, 1), mode="reflect")
    x = (x[:, :-2] + 2 * x[:, 1:-1] + x[:, 2:]) / 4
    return (x[:, :, :-2] + 2 * x[:, :, 1:-1] + x[:, :, 2:]) / 4


def _window(side: int, radius: int, like: Tensor) -> Tensor:
    """(side, side): 1 where two positions are at most `radius` apart."""
    return like.new_ones(side, side).triu(-radius).tril(radius)


def _peaking_at_one(maps: Tensor) -> Tensor:
    return maps / maps.amax((1, 2), keepdim=True).clamp(min=1e-12)
