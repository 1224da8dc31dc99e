"""The bottleneck PyramidNet for CIFAR (Han, Kim and Kim, 2017), with the authors' tensor names.

A CPU spends about a quarter of a step passing over the wide feature maps. `folded_forward` spares
most of those passes. Even with the batch's own statistics, BatchNorm is a scale and a shift, and
those can be folded into the weights of the 1 × 1 convolution beside it.
"""

from itertools import accumulate
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from featmix.backbones.cifar import CifarNet, conv
from featmix.backbones.settings import FAMILIES, register_backbone

STEM_WIDTH = 16
EXPANSION = 4
# With fewer positions for each channel, a covariance costs more than the passes that it saves.
MIN_POSITIONS_TO_FOLD = 16


def block_widths(blocks: int, alpha: float) -> list[int]:
    """w_b = round(16 + α·b / 3n) for b = 1 … 3n, with n blocks a stage.

    The step is added up in floating point, as the authors do. That decides which way an exact half
    rounds, and so the shapes in their checkpoints.
    """
    steps = [alpha / (3 * blocks)] * (3 * blocks)
    return [round(width) for width in accumulate(steps, initial=float(STEM_WIDTH))][1:]


class PyramidBlock(nn.Module):
    branch_end = "bn4"

    def __init__(self, inputs: int, width: int, stride: int) -> None:
        super().__init__()
        self.bn1 = nn.BatchNorm2d(inputs)
        self.conv1 = conv(inputs, width, 1)
        self.bn2 = nn.BatchNorm2d(width)
        self.conv2 = conv(width, width, 3, stride)
        self.bn3 = nn.BatchNorm2d(width)
        self.conv3 = conv(width, EXPANSION * width, 1)
        self.bn4 = nn.BatchNorm2d(EXPANSION * width)
        self.stride = stride
        self.new_channels = EXPANSION * width - inputs

    def shortcut(self, x: Tensor) -> Tensor:
        """Return the shortcut without its new, zero channels."""
        return F.avg_pool2d(x, self.stride, ceil_mode=True) if self.stride > 1 else x

    def forward(self, x: Tensor) -> Tensor:
        branch = self.conv1(self.bn1(x))
        branch = self.conv2(F.relu(self.bn2(branch), inplace=True))
        branch = self.bn4(self.conv3(F.relu(self.bn3(branch), inplace=True)))
        x = self.shortcut(x)
        if not self.new_channels:
            return x + branch
        # Padding keeps the memory format, and its fresh tensor can take the sum.
        return F.pad(x, (0, 0, 0, 0, 0, self.new_channels)).add_(branch)

    def folded_forward(self, x: Tensor) -> Tensor:
        """Compute `forward` with `bn1` and `bn4` folded. Only the rounding differs."""
        # A lone image may have a single position, and a frozen BatchNorm has other statistics.
        if len(x) == 1 or not all(layer.training for layer in self.children()):
            return type(self).forward(self, x)
        narrow = _as_map(_norm_then_conv(self.bn1, self.conv1, _as_rows(x)), x)
        narrow = self.conv2(F.relu(self.bn2(narrow), inplace=True))
        narrow = F.relu(self.bn3(narrow), inplace=True)
        branch = _conv_then_norm(self.conv3, self.bn4, _as_rows(narrow))
        return _as_map(_AddToFirstColumns.apply(branch, _as_rows(self.shortcut(x))), narrow)


@register_backbone("pyramidnet")
class PyramidNet(CifarNet):
    def __init__(self, num_classes: int, depth: int, alpha: float) -> None:
        super().__init__()
        blocks = FAMILIES["pyramidnet"].blocks(depth)
        widths = block_widths(blocks, alpha)
        channels = [STEM_WIDTH, *(EXPANSION * width for width in widths)]
        self.conv1 = conv(3, STEM_WIDTH, 3)
        self.bn1 = nn.BatchNorm2d(STEM_WIDTH)
        chain = [
            PyramidBlock(channels[b], width, stride=2 if b in (blocks, 2 * blocks) else 1)
            for b, width in enumerate(widths)
        ]
        self.layer1 = nn.Sequential(*chain[:blocks])
        self.layer2 = nn.Sequential(*chain[blocks : 2 * blocks])
        self.layer3 = nn.Sequential(*chain[2 * blocks :])
        self.bn_final = nn.BatchNorm2d(channels[-1])
        self.add_head(num_classes, "bn1", channels[::blocks])

    def forward_features(self, x: Tensor) -> Tensor:
        x = self.bn1(self.conv1(x))
        x = self.layer3(self.layer2(self.layer1(x)))
        return F.relu(self.bn_final(x), inplace=True)


def _norm_then_conv(norm: nn.BatchNorm2d, conv: nn.Conv2d, rows: Tensor) -> Tensor:
    mean, variance = _Moments.apply(rows)
    scale, shift = _affine(norm, mean, variance, len(rows))
    weight = _as_rows(conv.weight)
    return F.linear(rows, weight * scale, weight @ shift)


def _conv_then_norm(conv: nn.Conv2d, norm: nn.BatchNorm2d, rows: Tensor) -> Tensor:
    weight, (count, width) = _as_rows(conv.weight), rows.shape
    if count < MIN_POSITIONS_TO_FOLD * width:
        return norm(F.linear(rows, weight)[..., None, None]).flatten(1)
    centred = rows - (mean := rows.mean(0))
    variance = (weight @ (centred.T @ centred / count) * weight).sum(1)
    scale, _ = _affine(norm, weight @ mean, variance, count)
    return F.linear(centred, weight * scale[:, None], norm.bias)


def _affine(norm: Any, mean: Tensor, variance: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Return the scale and shift that `norm` would apply, and update its running statistics."""
    with torch.no_grad():
        norm.running_mean.lerp_(mean, norm.momentum)
        norm.running_var.lerp_(variance * count / (count - 1), norm.momentum)
        norm.num_batches_tracked += 1
    scale = norm.weight * (variance + norm.eps).rsqrt()
    return scale, norm.bias - mean * scale


class _Moments(torch.autograd.Function):
    """Each column's mean and biased variance, whose gradient takes a single pass."""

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
    """Adds in place. Autograd's own rule for a slice would copy the whole gradient."""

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
