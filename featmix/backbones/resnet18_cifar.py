"""timm's ResNet-18, with the stem that mixing benchmarks use for 32-pixel images."""

from timm.models.resnet import BasicBlock, ResNet
from torch import nn

from featmix.backbones.cifar import conv


def resnet18_cifar(num_classes: int) -> nn.Module:
    """A 3 × 3 first convolution of stride 1, and no max-pool. timm has no option for either.

    Each block's last BatchNorm scale starts at zero, in timm as in OpenMixup."""
    model = ResNet(BasicBlock, (2, 2, 2, 2), num_classes=num_classes)  # type: ignore[arg-type]
    model.conv1 = conv(3, 64, 3)  # type: ignore[assignment]
    model.maxpool = nn.Identity()  # type: ignore[assignment]
    for entry, reduction in zip(model.feature_info, (1, 1, 2, 4, 8), strict=True):
        entry["reduction"] = reduction
    return model
