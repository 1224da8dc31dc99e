"""An image network for inputs of one channel."""

from torch import nn

from featmix.backbones.foreign import StateDict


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
