"""Any backbone by name."""

from typing import Any

from torch import nn

from featmix.backbones.settings import FAMILIES, BackboneSettings, own_networks
from featmix.backbones.weights import load_backbone
from featmix.errors import FeatmixError, did_you_mean
from featmix.registry import BACKBONES


def create_backbone(
    name: str, num_classes: int, *, pretrained: bool = False, **options: Any
) -> nn.Module:
    """A classifier, such as `create_backbone("pyramidnet", 100, depth=200, alpha=240)`.

    `name` is "pyramidnet" (depth, alpha), "cifar_resnet" (depth, shortcut), "wide_resnet" (depth,
    width), "cifar_densenet" (depth, growth), "densenet265", another registered network, or any
    timm model, whose options go to timm. As in timm, pretrained weights keep their classifier if it
    fits `num_classes`.
    """
    if pretrained and name in own_networks():
        raise FeatmixError(f"{name} has no pretrained weights. Use pretrained=False.")
    if name in FAMILIES:
        return _create_own(name, num_classes, options)
    if name in BACKBONES:
        BACKBONES[name].check_options(options)
        model = BACKBONES[name].load()(num_classes, **options)
        if not isinstance(model, nn.Module):
            raise FeatmixError(f"backbone={name} must give an nn.Module, not {model!r:.80}.")
        return model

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
    return BACKBONES[name].load()(num_classes, blocks, **options)
