"""The bottleneck PyramidNet for CIFAR (Han, Kim and Kim, 2017), with the authors' tensor names."""

from itertools import accumulate

import torch.nn.functional as F
from torch import Tensor, nn

from featmix.backbones.cifar_net import CifarNet, conv
from featmix.backbones.pyramidnet_folding import folded_forward

STEM_WIDTH = 16
EXPANSION = 4


def block_widths(blocks: int, alpha: float) -> list[int]:
    """w_b = round(16 + α·b / 3n) for b = 1 … 3n, with n blocks a stage.

    The step is added up in floating point, as the authors do. That decides which way an exact half
    rounds, and so the shapes in their checkpoints.
    """
    steps = [alpha / (3 * blocks)] * (3 * blocks)
    return [round(width) for width in accumulate(steps, initial=float(STEM_WIDTH))][1:]


class PyramidBlock(nn.Module):
    branch_end = "bn4"
    folded_forward = folded_forward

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
        """Without the new channels."""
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


class PyramidNet(CifarNet):
    def __init__(self, num_classes: int, blocks: int, alpha: float) -> None:
        super().__init__()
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
