"""Any backbone by name."""

from collections.abc import Callable
from typing import Any

from torch import nn

from featmix.backbones.cifar_densenet import CifarDenseNet
from featmix.backbones.cifar_resnet import CifarResNet
from featmix.tasks.shapes.pointnet import PointNet2
from featmix.backbones.pyramidnet import PyramidNet
from featmix.backbones.settings import FAMILIES, OWN_NETWORKS, BackboneSettings
from featmix.backbones.weights import load_backbone
from featmix.backbones.wide_resnet import WideResNet
from featmix.errors import FeatmixError, did_you_mean

NETWORKS: dict[str, Callable[..., nn.Module]] = {
    "pyramidnet": PyramidNet,
    "cifar_resnet": CifarResNet,
    "wide_resnet": WideResNet,
    "cifar_densenet": CifarDenseNet,
}


def create_backbone(
    name: str, num_classes: int, *, pretrained: bool = False, **options: Any
) -> nn.Module:
    """A classifier, such as `create_backbone("pyramidnet", 100, depth=200, alpha=240)`.

    `name` is "pyramidnet" (depth, alpha), "cifar_resnet" (depth, shortcut), "wide_resnet" (depth,
    width), "cifar_densenet" (depth, growth), "densenet265", "pointnet2", or any timm model, whose
    options go to timm. As in timm, pretrained weights keep their classifier if it fits
    `num_classes`.
    """
    if pretrained and name in OWN_NETWORKS:
        raise FeatmixError(f"{name} has no pretrained weights. Use pretrained=False.")
    if name in FAMILIES:
        return _create_own(name, num_classes, options)
    if name == "pointnet2":
        for option in options:
            raise FeatmixError(f"{name} has no option {option}: its shape is fixed.")
        return PointNet2(num_classes)

    # timm takes seconds to import, and featmix's own networks do without it.
    from featmix.backbones.timm_models import create_timm_model, pretrained_weights

    model = create_timm_model(name, num_classes, options)
    if pretrained:
        weights = pretrained_weights(name, options)
        load_backbone(model, weights.state_dict, name, keep_fitting_classifier=True)
    return model


def _create_own(name: str, num_classes: int, options: dict[str, Any]) -> nn.Module:
    family = FAMILIES[name]
    for option in options:
        if option not in family.shape_keys:
            raise FeatmixError(
                f"{name} has no option {option}: it takes {' and '.join(family.shape_keys)}."
                + did_you_mean(option, family.shape_keys)
            )
    BackboneSettings(name=name, **options).check()
    blocks = family.blocks(options.pop("depth"))
    return NETWORKS[name](num_classes, blocks, **options)
