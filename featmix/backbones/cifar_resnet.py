"""The ResNet for CIFAR (He et al., 2016)."""

from collections.abc import Callable

import torch.nn.functional as F
from torch import Tensor, nn

from featmix.backbones.cifar_net import CifarNet, conv


class PadShortcut(nn.Module):
    """The paper's option A: every second pixel, between equal numbers of zero channels."""

    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.stride, self.padding = stride, (outputs - inputs) // 2

    def forward(self, x: Tensor) -> Tensor:
        x = x[:, :, :: self.stride, :: self.stride]
        return F.pad(x, (0, 0, 0, 0, self.padding, self.padding))


def _projection(inputs: int, outputs: int, stride: int) -> nn.Module:
    """The paper's option B."""
    return nn.Sequential(conv(inputs, outputs, 1, stride), nn.BatchNorm2d(outputs))


SHORTCUTS: dict[str, Callable[[int, int, int], nn.Module]] = {
    "projection": _projection,
    "pad": PadShortcut,
}


class BasicBlock(nn.Module):
    branch_end = "bn2"

    def __init__(
        self, inputs: int, outputs: int, stride: int = 1, shortcut: str = "projection"
    ) -> None:
        super().__init__()
        self.conv1 = conv(inputs, outputs, 3, stride)
        self.bn1 = nn.BatchNorm2d(outputs)
        self.conv2 = conv(outputs, outputs, 3)
        self.bn2 = nn.BatchNorm2d(outputs)
        self.downsample = SHORTCUTS[shortcut](inputs, outputs, stride) if stride > 1 else None

    def forward(self, x: Tensor) -> Tensor:
        branch = self.bn2(self.conv2(F.relu(self.bn1(self.conv1(x)), inplace=True)))
        shortcut = x if self.downsample is None else self.downsample(x)
        return F.relu(branch + shortcut, inplace=True)


def _stage(inputs: int, outputs: int, blocks: int, stride: int, shortcut: str) -> nn.Sequential:
    first = BasicBlock(inputs, outputs, stride, shortcut)
    return nn.Sequential(first, *(BasicBlock(outputs, outputs) for _ in range(blocks - 1)))


class CifarResNet(CifarNet):
    def __init__(self, num_classes: int, blocks: int, shortcut: str = "projection") -> None:
        super().__init__()
        self.conv1 = conv(3, 16, 3)
        self.bn1 = nn.BatchNorm2d(16)
        self.act1 = nn.ReLU(inplace=True)
        self.layer1 = _stage(16, 16, blocks, stride=1, shortcut=shortcut)
        self.layer2 = _stage(16, 32, blocks, stride=2, shortcut=shortcut)
        self.layer3 = _stage(32, 64, blocks, stride=2, shortcut=shortcut)
        self.add_head(num_classes, "act1", [16, 16, 32, 64])

    def forward_features(self, x: Tensor) -> Tensor:
        x = self.act1(self.bn1(self.conv1(x)))
        return self.layer3(self.layer2(self.layer1(x)))
