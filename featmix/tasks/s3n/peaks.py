"""From class maps to the peaks that each warp enlarges. Peaks are masks, so shapes are fixed."""

import torch
import torch.nn.functional as F
from torch import Tensor

from featmix.backbones.feature_maps import resize_and_normalise

CELLS = 31
TOP_CLASSES = 5
SURE_ENTROPY = 0.2


def response_map(class_maps: Tensor) -> Tensor:
    """(B, C, h, w) to s (B, 31, 31), from 0 to 1: the top class's map if the top five's entropy
    is low, and else their mean. A flat map gives 0."""
    resized = F.interpolate(class_maps, (CELLS, CELLS), mode="bilinear", align_corners=True)
    p, top = resized.mean((2, 3)).softmax(1).topk(min(TOP_CLASSES, class_maps.shape[1]))
    maps = class_maps.take_along_dim(top[:, :, None, None], 1)
    is_sure = torch.special.entr(p).sum(1) < SURE_ENTROPY
    chosen = maps[:, :1].where(is_sure[:, None, None, None], maps.mean(1, keepdim=True))
    return resize_and_normalise(chosen, (CELLS, CELLS))


def find_peaks(s: Tensor) -> Tensor:
    """(B, h, w) bool: the 3 × 3 local maxima at or above the mean. A flat map has none."""
    is_local = s == F.max_pool2d(s[:, None], 3, stride=1, padding=1)[:, 0]
    return is_local & (s >= s.mean((1, 2), keepdim=True)) & (s > 0)


def split_at_random(peaks: Tensor, s: Tensor, uniform: Tensor) -> Tensor:
    """(2, B, h, w): a peak is discriminative with chance s, and else complementary."""
    return torch.stack([peaks & (uniform < s), peaks & (uniform >= s)])


def split_extremes(peaks: Tensor, s: Tensor) -> Tensor:
    """(2, B, h, w): the highest peak is discriminative, and the lowest complementary."""
    heights = torch.stack([s, -s]).masked_fill(~peaks, -torch.inf).flatten(2)
    cells = torch.arange(heights.shape[2], device=s.device)
    return peaks & (cells == heights.argmax(2, keepdim=True)).unflatten(2, s.shape[1:])
