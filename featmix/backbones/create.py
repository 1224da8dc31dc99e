"""Builds any backbone by name, and gives a run's backbone its starting weights."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import featmix.backbones.cifar
import featmix.backbones.pyramidnet  # noqa: F401 - These networks register themselves.
from featmix.backbones.foreign import Weights, find_network, weights_from
from featmix.backbones.settings import FAMILIES, BackboneSettings, own_networks
from featmix.backbones.weights import (
    load_backbone,
    refuse_other_grid,
    weights_fingerprint,
)
from featmix.errors import FeatmixError
from featmix.registry import BACKBONES
from featmix.settings import height_and_width


def create_backbone(
    name: str, num_classes: int, *, pretrained: bool = False, **options: Any
) -> nn.Module:
    """Build one of featmix's or timm's networks.

        model = create_backbone("pyramidnet", 100, depth=200, alpha=240)

    Args:
        name: "pyramidnet" (depth, alpha), "cifar_resnet" (depth, shortcut), "wide_resnet" (depth,
            width), "cifar_densenet" (depth, growth), "densenet265", another registered network, or
            any timm model.
        num_classes: The number of logits.
        pretrained: Load timm's weights. As in timm, their classifier is kept if it fits.
        **options: The network's own arguments.
    """
    if pretrained and name in own_networks():
        raise FeatmixError(f"{name} has no pretrained weights. Use pretrained=False.")
    if name in BACKBONES:
        BACKBONES[name].check_options(options)
        if name in FAMILIES:
            BackboneSettings(name=name, **options).check()
        model = BACKBONES[name].target(num_classes, **options)
        if not isinstance(model, nn.Module):
            raise FeatmixError(f"backbone={name} must give an nn.Module, not {model!r:.80}.")
        return model

    from featmix.backbones import timm_models  # slow to import

    model = timm_models.create_model(name, num_classes, options)
    if pretrained:
        state_dict, _, _ = timm_models.pretrained_weights(name, options)
        load_backbone(model, state_dict, name, keep_fitting_classifier=True)
    return model


class Started(NamedTuple):
    """A run's backbone before training, and what is known of its starting weights."""

    model: nn.Module
    new_parameters: set[str]  # the names of the parameters that were not loaded
    mean: list[float] | None = None  # the input normalisation that the weights expect
    std: list[float] | None = None
    fingerprint: str | None = None  # of the loaded tensors alone
    foreign: Weights | None = None  # what another tool's file says, without its tensors
    seen: Tensor | None = None  # the digests of the samples that the weights were trained on
    classes: Sequence[str] = ()  # that featmix trained the weights on


def start_backbone(
    settings: BackboneSettings, num_classes: int, image_size: int | Sequence[int], channels: int = 3
) -> Started:
    """Build the backbone for inputs of 3 channels or 1, and load its starting weights.

    The classifier is always new. It is drawn from torch's global generator, and is the same
    wherever the other weights come from.
    """
    settings.check()
    options = network_options(settings, image_size)
    model = create_backbone(settings.name, num_classes, **options)
    if settings.name not in BACKBONES:
        _check_input_size(model, settings.name, image_size)
    narrowed = _narrow_to_one_channel(model) if channels == 1 else ""
    parameters = {name for name, _ in model.named_parameters()}
    if (source := settings.weights) is not None:
        weights = weights_from(source).without(settings.ignore)
        weights = find_network(model, weights, source, new_head=True)
    elif settings.pretrained:
        from featmix.backbones.timm_models import pretrained_weights  # slow to import

        source, weights = settings.name, Weights(*pretrained_weights(settings.name, options))
    else:
        return Started(model, parameters)
    refuse_other_grid(model, weights.patch_grid, source)
    tensors = dict(weights.state_dict)
    if narrowed in tensors and tensors[narrowed].shape[1:2] == (3,):
        # The RGB weights are summed, as timm does for grey images.
        tensors[narrowed] = tensors[narrowed].float().sum(1, keepdim=True)
    loaded, state_dict = load_backbone(model, tensors, source), model.state_dict()
    return Started(
        model,
        parameters - set(loaded),
        weights.mean,
        weights.std,
        fingerprint=weights_fingerprint({name: state_dict[name] for name in loaded}),
        foreign=weights._replace(state_dict={}) if weights.which else None,
        seen=weights.seen,
        classes=weights.classes or (),
    )


def network_options(settings: BackboneSettings, image_size: int | Sequence[int]) -> dict[str, Any]:
    """Return the options of `create_backbone` for inputs of this size."""
    options = settings.arguments()
    if settings.name in BACKBONES:
        return options
    if nulls := [option for option, value in options.items() if value is None]:
        raise FeatmixError(
            f"backbone.options.{nulls[0]}=null would have no effect: timm takes its default for "
            f"null. Give a value, or leave it out; ~backbone.options.{nulls[0]} removes a file's."
        )
    from featmix.backbones.timm_models import has_fixed_input_size  # slow to import

    if has_fixed_input_size(settings.name):
        options.setdefault("img_size", height_and_width(image_size))
    return options


def _check_input_size(model: nn.Module, name: str, image_size: int | Sequence[int]) -> None:
    try:
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            model.eval()(torch.zeros(1, 3, *height_and_width(image_size)))
    except (RuntimeError, AssertionError, ValueError) as error:
        reason = str(error).partition("\n")[0]
        raise FeatmixError(
            f"{name} cannot take images of {image_size} pixels: {reason}\n"
            "Set dataset.image_size to a size that it can, or choose another backbone."
        ) from error
    model.train()


def _narrow_to_one_channel(model: nn.Module) -> str:
    """Keep one of the first convolution's three input channels. Return the name of its weight."""
    for path, layer in model.named_modules():
        if isinstance(layer, nn.Conv2d):
            if layer.in_channels == 3 and layer.groups == 1:
                layer.in_channels = 1
                layer.weight = nn.Parameter(layer.weight.detach()[:, :1].clone())
            return f"{path}.weight"
    return ""
