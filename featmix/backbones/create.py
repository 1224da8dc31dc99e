"""Any backbone by name."""

import hashlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from featmix.backbones.foreign import StateDict
from featmix.backbones.settings import FAMILIES, BackboneSettings, own_networks
from featmix.backbones.weights import (
    Weights,
    find_network,
    load_backbone,
    refuse_other_grid,
    weights_from,
)
from featmix.errors import FeatmixError, did_you_mean
from featmix.registry import BACKBONES
from featmix.settings import height_and_width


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


class Started(NamedTuple):
    model: nn.Module
    new_parameters: set[str]  # the names of those that were not loaded
    mean: list[float] | None  # the input normalisation that the weights expect, if known
    std: list[float] | None
    fingerprint: str | None  # of the loaded tensors alone
    foreign: Weights | None = None  # what another tool's file says, without its tensors
    seen: Tensor | None = None  # as `Weights.seen`
    classes: Sequence[str] = ()  # that the weights had, if featmix trained them


def start_backbone(
    settings: BackboneSettings, num_classes: int, image_size: int | Sequence[int], channels: int = 3
) -> Started:
    """The classifier is always new. It is drawn from torch's global generator, and is the same
    wherever the other weights come from. `channels` is 3 or 1."""
    settings.check()
    options = network_options(settings, image_size)
    model = create_backbone(settings.name, num_classes, **options)
    if settings.name not in BACKBONES:
        _check_input_size(model, settings.name, image_size)
    if channels == 1:
        to_one_channel(model)

    parameters = {name for name, _ in model.named_parameters()}
    if settings.weights is not None:
        source = settings.weights
        weights = weights_from(source).without(settings.ignore)
        weights = find_network(model, weights, source, new_head=True)
    elif settings.pretrained:
        from featmix.backbones.timm_models import pretrained_weights  # slow to import

        source, weights = settings.name, pretrained_weights(settings.name, options)
    else:
        return Started(model, parameters, None, None, None)
    refuse_other_grid(model, weights.patch_grid, source)
    tensors = for_one_channel(model, weights.state_dict) if channels == 1 else weights.state_dict
    loaded = load_backbone(model, tensors, source)
    state_dict = model.state_dict()
    fingerprint = weights_fingerprint({name: state_dict[name] for name in loaded})
    foreign = weights._replace(state_dict={}) if weights.which else None
    new = parameters - set(loaded)
    record = weights.seen, weights.classes or ()
    return Started(model, new, weights.mean, weights.std, fingerprint, foreign, *record)


def network_options(settings: BackboneSettings, image_size: int | Sequence[int]) -> dict[str, Any]:
    """The options of `create_backbone`, for inputs of this size."""
    options = settings.arguments()
    if settings.name not in BACKBONES:
        # timm takes seconds to import, and featmix's own networks do without it.
        from featmix.backbones import timm_models

        for option in (option for option, value in options.items() if value is None):
            raise FeatmixError(
                f"backbone.options.{option}=null would have no effect: timm takes its default for "
                f"null. Give a value, or leave it out; ~backbone.options.{option} removes a file's."
            )
        if timm_models.has_fixed_input_size(settings.name):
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


def weights_fingerprint(state_dict: StateDict) -> str:
    digest = hashlib.sha256()
    for name, tensor in sorted(state_dict.items()):
        digest.update(f"{name}{tuple(tensor.shape)}".encode())
        digest.update(tensor.numpy().tobytes())
    return digest.hexdigest()[:16]


def to_one_channel(model: nn.Module) -> None:
    """Its first convolution keeps one channel's initial weights, if it reads three."""
    _, first = _first_convolution(model)
    if first is not None and first.in_channels == 3 and first.groups == 1:
        first.in_channels, first.weight = 1, nn.Parameter(first.weight.detach()[:, :1].clone())


def for_one_channel(model: nn.Module, state_dict: StateDict) -> StateDict:
    """With the first convolution's RGB weights summed, as timm does for grey images."""
    path, _ = _first_convolution(model)
    weight = state_dict.get(key := f"{path}.weight")
    if weight is None or weight.ndim != 4 or weight.shape[1] != 3:
        return state_dict
    return {**state_dict, key: weight.float().sum(1, keepdim=True)}


def _first_convolution(model: nn.Module) -> tuple[str, nn.Conv2d | None]:
    found = ((path, each) for path, each in model.named_modules() if isinstance(each, nn.Conv2d))
    return next(found, ("", None))
