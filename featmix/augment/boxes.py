"""Rectangles on images, as integer tensors (..., 4) of top, bottom, left, right."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from featmix.errors import FeatmixError


def image_sides(shape: Sequence[int], key: str) -> tuple[int, int]:
    if len(shape) != 4:
        raise FeatmixError(f"{key} needs images (B, C, H, W), but the input is {tuple(shape)}.")
    return shape[2], shape[3]


def draw_box(rng: np.random.Generator, alpha: float, height: int, width: int) -> Tensor:
    """CutMix's box, not yet clipped: sides scaled by sqrt(1 − c), with c ~ Beta(α, α)."""
    return place_box(rng, math.sqrt(1 - rng.beta(alpha, alpha)), height, width)


def place_box(rng: np.random.Generator, scale: float, height: int, width: int) -> Tensor:
    """A box with `scale` times the image's sides and a uniform centre, not yet clipped."""
    # Whole pixels each way from the centre, as in the authors' code.
    dy, dx = int(height * scale) // 2, int(width * scale) // 2
    y, x = int(rng.integers(height)), int(rng.integers(width))
    return torch.tensor([y - dy, y + dy, x - dx, x + dx])


def box_mask(boxes: Tensor, height: int, width: int) -> Tensor:
    """(..., 1, H, W) bool, true inside each box. What lies outside the image is clipped."""
    top, bottom, left, right = boxes[..., None, None, None].unbind(-4)
    rows = torch.arange(height, device=boxes.device)[:, None]
    columns = torch.arange(width, device=boxes.device)
    return ((rows >= top) & (rows < bottom)) & ((columns >= left) & (columns < right))
