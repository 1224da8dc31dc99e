"""Fused optimisers, with a task's parameter groups and timm's rules for decay."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from featmix.config.training import OptimSettings
from featmix.errors import FeatmixError
from featmix.training.context import RunContext, backbones_in

Options = dict[nn.Parameter, dict[str, float]]


def make_optimizer(
    net: nn.Module,
    settings: OptimSettings,
    param_groups: Iterable[dict[str, Any]] = (),
    decay_options: Mapping[nn.Parameter, dict[str, float]] = {},
) -> torch.optim.Optimizer:
    """Each group keeps its peak learning rate under "peak_lr". Groups with equal options merge,
    and a parameter that is listed twice takes the later options. `decay_options` come on top."""
    default = {"peak_lr": settings.lr}
    options: dict[int, dict[str, Any]] = {}
    for group in map(dict, param_groups):
        parameters = group.pop("params")
        group["peak_lr"] = group.pop("lr", settings.lr) * group.pop("lr_scale", 1)
        options |= dict.fromkeys(map(id, parameters), group)
    merged: dict[tuple[Any, ...], list[nn.Parameter]] = {tuple(default.items()): []}
    for parameter in net.parameters():
        if parameter.requires_grad:
            group = options.get(id(parameter), default) | decay_options.get(parameter, {})
            group["peak_lr"] *= group.pop("lr_scale", 1)
            merged.setdefault(tuple(sorted(group.items())), []).append(parameter)
    groups = [{"params": members, **dict(own)} for own, members in merged.items() if members]
    if settings.layer_decay < 1:  # the first group's learning rate is the one that is logged
        groups.sort(key=lambda group: -group["peak_lr"])
    shared: dict[str, Any] = {"lr": settings.lr, "weight_decay": settings.weight_decay}
    if settings.name != "sgd":
        kind = torch.optim.AdamW if settings.name == "adamw" else torch.optim.Adam
        return kind(groups, betas=(settings.betas[0], settings.betas[1]), fused=True, **shared)
    nesterov = settings.nesterov and settings.momentum > 0
    sgd = torch.optim.SGD(
        groups, momentum=settings.momentum, nesterov=nesterov, fused=True, **shared
    )
    if settings.momentum > 0:
        # Zeros give the same steps. Left to itself, fused SGD allocates these without filling
        # them when loss scaling skips its first step.
        for group in sgd.param_groups:
            for parameter in group["params"]:
                sgd.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
    return sgd


def decay_options(context: RunContext, net: nn.Module) -> Options:
    """A `weight_decay` or an `lr_scale`, for the parameters that the settings give one."""
    optim, options = context.config.optim, Options()
    if not optim.decay_norms_and_biases:
        options = {parameter: {"weight_decay": 0.0} for parameter in _not_decayed(net)}
    if optim.layer_decay < 1:
        for parameter, scale in _layer_scales(context, net):
            options.setdefault(parameter, {})["lr_scale"] = scale
    return options


def _not_decayed(net: nn.Module) -> list[nn.Parameter]:
    from timm.optim import param_groups_weight_decay  # slow to import

    listed = [
        f"{path}.{name}"
        for path, backbone in backbones_in(net).items()
        for name in getattr(backbone, "no_weight_decay", list)()
    ]
    groups = param_groups_weight_decay(net, weight_decay=1.0, no_weight_decay_list=listed)
    return [p for group in groups if not group["weight_decay"] for p in group["params"]]


def _layer_scales(context: RunContext, net: nn.Module) -> Iterator[tuple[nn.Parameter, float]]:
    from timm.optim import param_groups_layer_decay

    # Layers are counted on the whole backbone: a task may have taken its classifier off.
    whole, backbones = context.start.model, backbones_in(net).values()
    if not hasattr(whole, "group_matcher") or not backbones:
        raise FeatmixError(
            "optim.layer_decay needs a whole backbone that lists its layers in `group_matcher`, "
            f"as timm's do. This model of backbone={context.config.backbone.name} has none."
        )
    groups = param_groups_layer_decay(whole, layer_decay=context.config.optim.layer_decay)
    scales = {p: group["lr_scale"] for group in groups for p in group["params"]}
    by_name = {name: scales.get(p, 1.0) for name, p in whole.named_parameters()}
    for backbone in backbones:
        for name, parameter in backbone.named_parameters():
            yield parameter, by_name.get(name, 1.0)
