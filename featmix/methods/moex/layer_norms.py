"""Where a LayerNorm takes away the moments over the channels, and so undoes their exchange."""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace

import torch
from torch import Tensor, nn

from featmix.augment.hooks import leaving_no_trace, run_edited
from featmix.augment.layers import Layer
from featmix.augment.outputs import output_tensors
from featmix.errors import FeatmixError


def undoing_norm(model: nn.Module, images: Tensor, layer: Layer) -> str | None:
    """Says how a LayerNorm adjoins the layer, if one does. The images' values do not matter.

    The layer's output becomes NaN, and a LayerNorm that is handed it gets zeros. If the logits
    are finite then, no other path leaves the layer.
    """
    norms = [m for m in model.modules() if isinstance(m, nn.LayerNorm)]
    if not norms:
        return None
    normalised: list[tuple[Tensor, int]] = []
    marker: Tensor | None = None
    follows = False

    def remember(norm: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        normalised.append((output, output._version))

    def mark(features: Tensor) -> Tensor:
        nonlocal marker, follows
        follows = any(_same(features, x) and x._version == version for x, version in normalised)
        marker = torch.full_like(features, torch.nan)
        return marker

    def absorb(norm: nn.Module, inputs: tuple[Tensor, ...]) -> Tensor | None:
        handed = marker is not None and _same(inputs[0], marker) and marker._version == 0
        return torch.zeros_like(inputs[0]) if handed else None

    with leaving_no_trace(model), ExitStack() as hooks:
        for norm in norms:
            hooks.enter_context(norm.register_forward_pre_hook(absorb))
            hooks.enter_context(norm.register_forward_hook(remember))
        logits = run_edited(model, images, [(layer, mark)], {layer: 1})
    if follows:
        return "comes out of a LayerNorm"
    if (outputs := output_tensors(logits)) and all(each.isfinite().all() for each in outputs):
        return "goes only into a LayerNorm"
    return None


def block_without_norm(model: nn.Module, images: Tensor, layer: Layer) -> str | None:
    """The path of an early block that no LayerNorm adjoins."""
    for path in _first_blocks(model):
        try:
            if undoing_norm(model, images, replace(layer, path=path)) is None:
                return path
        except FeatmixError:  # a module that no method can attach to
            continue
    return None


def _first_blocks(model: nn.Module) -> Iterator[str]:
    for path, module in model.named_modules():
        children = list(module.named_children())
        if path and len(children) > 1 and len({type(child) for _, child in children}) == 1:
            yield f"{path}.{children[0][0]}"


def _same(a: Tensor, b: Tensor) -> bool:
    return a.untyped_storage().data_ptr() == b.untyped_storage().data_ptr()
