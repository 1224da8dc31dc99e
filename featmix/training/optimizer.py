"""Fused optimisers, with a task's parameter groups."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import nn

from featmix.training.settings import OptimSettings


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
