"""Freezes the first part of any model, in the order in which its layers run."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from featmix.errors import FeatmixError


def freeze_through(
    model: nn.Module,
    module: nn.Module,
    example_input: Tensor,
    *,
    within: nn.Module | None = None,
    passes: int = 1,
) -> list[nn.Module]:
    """Turn off gradients for every parameter that is used until `module` first returns.

    `within` limits this to a part of the model. The model may run `module` once or `passes` times.
    Return the frozen layers with running statistics, which training must keep in evaluation mode.
    """
    used, returns = _trace(model, module, example_input)
    if len(returns) not in (1, passes):
        raise FeatmixError(
            f"backbone.freeze names a layer that runs {len(returns)} times in a pass. "
            "Choose one that runs once, such as a block or a stage."
        )
    frozen = {*used[: returns[0]], *map(id, module.parameters())}
    if within is not None:
        frozen &= {*map(id, within.parameters()), *map(id, within.buffers())}
    trained = set(used) - frozen
    if not any(id(p) in trained and p.requires_grad for p in model.parameters()):
        raise FeatmixError("backbone.freeze leaves nothing to train. Choose an earlier layer.")
    for parameter in model.parameters():
        if id(parameter) in frozen:
            parameter.requires_grad_(False)
    return [
        layer
        for layer in model.modules()
        if isinstance(statistics := getattr(layer, "running_mean", None), Tensor)
        and id(statistics) in frozen
    ]


def _trace(model: nn.Module, module: nn.Module, x: Tensor) -> tuple[list[int], list[int]]:
    """Return the ids of the tensors in order of use, and their count at each return of `module`."""
    recorder = _UseRecorder({*map(id, model.parameters()), *map(id, model.buffers())})
    returns: list[int] = []
    modes = {layer: layer.training for layer in model.modules()}
    hook = module.register_forward_hook(lambda *_: returns.append(len(recorder.used)))
    try:
        model.eval()
        with torch.no_grad(), recorder:
            model(x)
    finally:
        hook.remove()
        for layer, training in modes.items():
            layer.training = training
    return recorder.used, returns


class _UseRecorder(TorchFunctionMode):
    """Watches operations, since module hooks miss loose parameters such as a ViT's class token."""

    def __init__(self, watched: set[int]) -> None:
        super().__init__()
        self.watched = watched
        self.used: list[int] = []

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if any(_tensor_ids(result)):  # Reading a shape or a type does not count as a use.
            self.used += [i for i in _tensor_ids([args, [*kwargs.values()]]) if i in self.watched]
        return result


def _tensor_ids(value: Any) -> Iterator[int]:
    if isinstance(value, Tensor):
        yield id(value)
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _tensor_ids(item)
