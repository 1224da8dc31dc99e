"""Folds the two wide BatchNorm layers of a PyramidNet block into its 1 × 1 convolutions.

A CPU spends about a quarter of a step passing over the wide maps. With the batch's own
statistics, BatchNorm is still a scale and a shift, and those can go into a weight matrix. The
function and its gradients are the block's; only the rounding differs.
"""

from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

if TYPE_CHECKING:
    from featmix.backbones.pyramidnet import PyramidBlock

# With fewer positions for each channel, a covariance costs more than the passes that it saves.
POSITIONS_TO_REPAY = 16


def folded_forward(block: "PyramidBlock", x: Tensor) -> Tensor:
    # A lone image may have a single position, and a frozen BatchNorm has other statistics.
    if len(x) == 1 or not all(layer.training for layer in block.children()):
        return type(block).forward(block, x)
    narrow = _as_map(_norm_then_conv(block.bn1, block.conv1, _as_rows(x)), x)
    narrow = block.conv2(F.relu(block.bn2(narrow), inplace=True))
    narrow = F.relu(block.bn3(narrow), inplace=True)
    branch = _conv_then_norm(block.conv3, block.bn4, _as_rows(narrow))
    return _as_map(_AddToFirstColumns.apply(branch, _as_rows(block.shortcut(x))), narrow)


def _norm_then_conv(norm: nn.BatchNorm2d, conv: nn.Conv2d, rows: Tensor) -> Tensor:
    mean, variance = _Moments.apply(rows)
    scale, shift = _affine(norm, mean, variance, len(rows))
    weight = _as_rows(conv.weight)
    return F.linear(rows, weight * scale, weight @ shift)


def _conv_then_norm(conv: nn.Conv2d, norm: nn.BatchNorm2d, rows: Tensor) -> Tensor:
    weight, (count, width) = _as_rows(conv.weight), rows.shape
    if count < POSITIONS_TO_REPAY * width:
        return norm(F.linear(rows, weight)[..., None, None]).flatten(1)
    centred = rows - (mean := rows.mean(0))
    variance = (weight @ (centred.T @ centred / count) * weight).sum(1)
    scale, _ = _affine(norm, weight @ mean, variance, count)
    return F.linear(centred, weight * scale[:, None], norm.bias)


def _affine(norm: Any, mean: Tensor, variance: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The scale and shift that `norm` would apply. Its running statistics move as they would."""
    with torch.no_grad():
        norm.running_mean.lerp_(mean, norm.momentum)
        norm.running_var.lerp_(variance * count / (count - 1), norm.momentum)
        norm.num_batches_tracked += 1
    scale = norm.weight * (variance + norm.eps).rsqrt()
    return scale, norm.bias - mean * scale


class _Moments(torch.autograd.Function):
    """Each column's mean and biased variance, with a gradient of one pass."""

    @staticmethod
    def forward(context: Any, rows: Tensor) -> tuple[Tensor, Tensor]:
        mean, variance = torch.batch_norm_update_stats(rows, None, None, 0.0)
        context.save_for_backward(rows, mean)
        return mean, variance

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> Tensor:
        (rows, mean), (of_mean, of_variance) = context.saved_tensors, gradients
        slope = 2 * of_variance / len(rows)
        return torch.addcmul(of_mean / len(rows) - mean * slope, rows, slope)


class _AddToFirstColumns(torch.autograd.Function):
    """In place. Autograd's own rule for a slice would copy the whole gradient."""

    @staticmethod
    def forward(context: Any, wide: Tensor, first: Tensor) -> Tensor:
        context.width = first.shape[1]
        context.mark_dirty(wide)
        wide[:, : context.width] += first
        return wide

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, Tensor]:
        return gradients[0], gradients[0][:, : context.width]


def _as_rows(x: Tensor) -> Tensor:
    """(B, C, H, W) to (B · H · W, C); a view, in channels-last."""
    return x.permute(0, 2, 3, 1).flatten(0, 2)


def _as_map(rows: Tensor, like: Tensor) -> Tensor:
    return rows.view(len(like), *like.shape[2:], -1).permute(0, 3, 1, 2)
