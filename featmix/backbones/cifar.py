"""ResNet, Wide ResNet and DenseNet for CIFAR, and the base class that PyramidNet shares.

Convolutions start as PyramidNet's authors start them, and the linear layer as torch does. Using
that rule for the other three networks is our choice.
"""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from featmix.backbones.settings import FAMILIES, register_backbone


def conv(inputs: int, outputs: int, kernel: int, stride: int = 1) -> nn.Conv2d:
    """A convolution without bias, with normal weights of variance 2 / (kernel area · outputs)."""
    layer = nn.Conv2d(inputs, outputs, kernel, stride, padding=kernel // 2, bias=False)
    nn.init.kaiming_normal_(layer.weight, mode="fan_out", nonlinearity="relu")
    return layer


class CifarNet(nn.Module):
    """A stem, stages `layer1` to `layer3`, a global average and a linear layer, for any input size.

    The interface is timm's. A residual block names in `branch_end` the child whose output it adds
    to its shortcut.
    """

    fc: nn.Module

    def add_head(self, num_classes: int, stem: str, channels: list[int]) -> None:
        """`channels` are those of the stem's output, then of each stage's."""
        layers = zip((stem, "layer1", "layer2", "layer3"), channels, (1, 1, 2, 4), strict=True)
        self.feature_info = [
            {"module": module, "num_chs": count, "reduction": reduction}
            for module, count, reduction in layers
        ]
        self.num_features = channels[-1]
        self.reset_classifier(num_classes)

    def reset_classifier(self, num_classes: int) -> None:
        self.num_classes = num_classes
        self.fc = nn.Linear(self.num_features, num_classes) if num_classes else nn.Identity()

    def get_classifier(self) -> nn.Module:
        return self.fc

    def forward_features(self, x: Tensor) -> Tensor:
        """(B, 3, H, W) to (B, num_features, ⌈H/4⌉, ⌈W/4⌉)."""
        raise NotImplementedError

    def forward_head(self, x: Tensor, pre_logits: bool = False) -> Tensor:
        pooled = x.mean((2, 3))
        return pooled if pre_logits else self.fc(pooled)

    def forward(self, x: Tensor) -> Tensor:
        return self.forward_head(self.forward_features(x))


def _residual_stage(
    block: Callable[[int, int, int], nn.Module], inputs: int, outputs: int, blocks: int, stride: int
) -> nn.Sequential:
    first = block(inputs, outputs, stride)
    return nn.Sequential(first, *(block(outputs, outputs, 1) for _ in range(blocks - 1)))


class PadShortcut(nn.Module):
    """The ResNet paper's option A: every second pixel, between equal numbers of zero channels."""

    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.stride, self.padding = stride, (outputs - inputs) // 2

    def forward(self, x: Tensor) -> Tensor:
        x = x[:, :, :: self.stride, :: self.stride]
        return F.pad(x, (0, 0, 0, 0, self.padding, self.padding))


def _projection(inputs: int, outputs: int, stride: int) -> nn.Module:
    """The ResNet paper's option B."""
    return nn.Sequential(conv(inputs, outputs, 1, stride), nn.BatchNorm2d(outputs))


SHORTCUTS: dict[str, Callable[[int, int, int], nn.Module]] = {
    "projection": _projection,
    "pad": PadShortcut,
}


class BasicBlock(nn.Module):
    branch_end = "bn2"

    def __init__(self, inputs: int, outputs: int, stride: int, shortcut: str) -> None:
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


@register_backbone("cifar_resnet")
class CifarResNet(CifarNet):
    """He et al., 2016."""

    def __init__(self, num_classes: int, depth: int, shortcut: str = "projection") -> None:
        super().__init__()
        blocks = FAMILIES["cifar_resnet"].blocks(depth)
        block = partial(BasicBlock, shortcut=shortcut)
        self.conv1 = conv(3, 16, 3)
        self.bn1 = nn.BatchNorm2d(16)
        self.act1 = nn.ReLU(inplace=True)
        self.layer1 = _residual_stage(block, 16, 16, blocks, stride=1)
        self.layer2 = _residual_stage(block, 16, 32, blocks, stride=2)
        self.layer3 = _residual_stage(block, 32, 64, blocks, stride=2)
        self.add_head(num_classes, "act1", [16, 16, 32, 64])

    def forward_features(self, x: Tensor) -> Tensor:
        x = self.act1(self.bn1(self.conv1(x)))
        return self.layer3(self.layer2(self.layer1(x)))


class WideBlock(nn.Module):
    branch_end = "conv2"

    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.bn1 = nn.BatchNorm2d(inputs)
        self.conv1 = conv(inputs, outputs, 3, stride)
        self.bn2 = nn.BatchNorm2d(outputs)
        self.conv2 = conv(outputs, outputs, 3)
        self.downsample = conv(inputs, outputs, 1, stride) if inputs != outputs else None

    def forward(self, x: Tensor) -> Tensor:
        activated = F.relu(self.bn1(x), inplace=True)
        branch = self.conv2(F.relu(self.bn2(self.conv1(activated)), inplace=True))
        return branch + (x if self.downsample is None else self.downsample(activated))


@register_backbone("wide_resnet")
class WideResNet(CifarNet):
    """Zagoruyko and Komodakis, 2016, without dropout."""

    def __init__(self, num_classes: int, depth: int, width: int) -> None:
        super().__init__()
        blocks = FAMILIES["wide_resnet"].blocks(depth)
        channels = [16, 16 * width, 32 * width, 64 * width]
        self.conv1 = conv(3, channels[0], 3)
        self.layer1 = _residual_stage(WideBlock, channels[0], channels[1], blocks, stride=1)
        self.layer2 = _residual_stage(WideBlock, channels[1], channels[2], blocks, stride=2)
        self.layer3 = _residual_stage(WideBlock, channels[2], channels[3], blocks, stride=2)
        self.bn_final = nn.BatchNorm2d(channels[3])
        self.add_head(num_classes, "conv1", channels)

    def forward_features(self, x: Tensor) -> Tensor:
        x = self.layer3(self.layer2(self.layer1(self.conv1(x))))
        return F.relu(self.bn_final(x), inplace=True)


class DenseLayer(nn.Module):
    def __init__(self, inputs: int, growth: int) -> None:
        super().__init__()
        self.bn1 = nn.BatchNorm2d(inputs)
        self.conv1 = conv(inputs, 4 * growth, 1)
        self.bn2 = nn.BatchNorm2d(4 * growth)
        self.conv2 = conv(4 * growth, growth, 3)

    def forward(self, x: Tensor) -> Tensor:
        new = self.conv1(F.relu(self.bn1(x), inplace=True))
        new = self.conv2(F.relu(self.bn2(new), inplace=True))
        return torch.cat([x, new], dim=1)


class Transition(nn.Module):
    def __init__(self, inputs: int) -> None:
        super().__init__()
        self.bn = nn.BatchNorm2d(inputs)
        self.conv = conv(inputs, inputs // 2, 1)

    def forward(self, x: Tensor) -> Tensor:
        return F.avg_pool2d(self.conv(F.relu(self.bn(x), inplace=True)), 2, ceil_mode=True)


def _dense_stage(inputs: int, blocks: int, growth: int) -> nn.Sequential:
    return nn.Sequential(*(DenseLayer(inputs + b * growth, growth) for b in range(blocks)))


@register_backbone("cifar_densenet")
class CifarDenseNet(CifarNet):
    """DenseNet-BC (Huang et al., 2017): bottlenecks, and transitions that halve the width."""

    def __init__(self, num_classes: int, depth: int, growth: int) -> None:
        super().__init__()
        blocks = FAMILIES["cifar_densenet"].blocks(depth)
        stem, gain = 2 * growth, blocks * growth
        first = stem + gain
        second = first // 2 + gain
        third = second // 2 + gain
        self.conv1 = conv(3, stem, 3)
        self.layer1 = _dense_stage(stem, blocks, growth)
        self.transition1 = Transition(first)
        self.layer2 = _dense_stage(first // 2, blocks, growth)
        self.transition2 = Transition(second)
        self.layer3 = _dense_stage(second // 2, blocks, growth)
        self.bn_final = nn.BatchNorm2d(third)
        self.add_head(num_classes, "conv1", [stem, first, second, third])

    def forward_features(self, x: Tensor) -> Tensor:
        x = self.layer1(self.conv1(x))
        x = self.layer2(self.transition1(x))
        x = self.layer3(self.transition2(x))
        return F.relu(self.bn_final(x), inplace=True)


@register_backbone("resnet18_cifar")
def resnet18_cifar(num_classes: int) -> nn.Module:
    """timm's ResNet-18, with the stem that mixing benchmarks use for 32-pixel images.

    The first convolution is 3 × 3 with stride 1, and there is no max-pool. timm has no option for
    either. Each block's last BatchNorm scale starts at zero, in timm as in OpenMixup.
    To load its weights into timm's resnet18, first set `conv1` to
    `nn.Conv2d(3, 64, 3, padding=1, bias=False)` and `maxpool` to `nn.Identity()`.
    """
    from timm.models import resnet  # slow to import

    model = resnet.ResNet(resnet.BasicBlock, (2, 2, 2, 2), num_classes)  # type: ignore[arg-type]
    model.conv1 = conv(3, 64, 3)  # type: ignore[assignment]
    model.maxpool = nn.Identity()  # type: ignore[assignment]
    for entry, reduction in zip(model.feature_info, (1, 1, 2, 4, 8), strict=True):
        entry["reduction"] = reduction
    return model
