"""From an expert's feature maps to the next expert's crop, in fixed shapes."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from featmix.backbones.feature_maps import resize_and_normalise


def activation_map(features: Tensor, weights: Tensor, image_shape: Sequence[int]) -> Tensor:
    """Σ_d max(w_d, 0) · A_d at the image's size, (B, H, W), from 0 to 1. A flat map gives 0.

    With each sample's class weights w (B, D), this is Grad-CAM without negative gradients.
    """
    maps = (weights.relu()[:, :, None, None] * features).sum(1, keepdim=True)
    return resize_and_normalise(maps, image_shape)


def bounding_boxes(inside: Tensor) -> Tensor:
    """(B, H, W) bool to (B, 4): the first and last row, then the first and last column.

    Where that box has no height or no width, it is the whole image.
    """
    spans = [_span(inside.any(2)), _span(inside.any(1))]
    is_box = (spans[0][0] < spans[0][1]) & (spans[1][0] < spans[1][1])
    edges = []
    for (first, last), side in zip(spans, inside.shape[1:], strict=True):
        edges += [first.where(is_box, 0), last.where(is_box, side - 1)]
    return torch.stack(edges, 1)


def _span(inside: Tensor) -> tuple[Tensor, Tensor]:
    at = torch.arange(inside.shape[1], device=inside.device)
    return at.where(inside, len(at)).amin(1), at.where(inside, -1).amax(1)


def resized_crops(images: Tensor, boxes: Tensor) -> Tensor:
    """Each box, stretched bilinearly over its image, corner onto corner."""
    lines = []
    for edges, side in zip(boxes.to(images.dtype).split(2, 1), images.shape[2:], strict=True):
        first, last = (2 * edges / (side - 1) - 1).split(1, 1)
        steps = torch.linspace(0, 1, side, device=images.device, dtype=images.dtype)
        lines.append(torch.lerp(first, last, steps))
    grid = torch.stack(torch.broadcast_tensors(lines[1][:, None], lines[0][:, :, None]), 3)
    crops = F.grid_sample(images, grid, padding_mode="border", align_corners=True)
    return crops.contiguous(memory_format=torch.channels_last)
