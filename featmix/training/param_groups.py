"""Each parameter's share of the learning rate and of weight decay, by timm's rules."""

from collections.abc import Iterator

from torch import nn

from featmix.errors import FeatmixError
from featmix.training.context import RunContext, backbones_in

Options = dict[nn.Parameter, dict[str, float]]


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
    return [each for group in groups if not group["weight_decay"] for each in group["params"]]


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
    scales = {each: group["lr_scale"] for group in groups for each in group["params"]}
    by_name = {name: scales.get(each, 1.0) for name, each in whole.named_parameters()}
    for backbone in backbones:
        for name, parameter in backbone.named_parameters():
            yield parameter, by_name.get(name, 1.0)
