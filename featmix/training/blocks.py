"""A network's repeated blocks: the pieces that are compiled, or recomputed to save memory.

Only a block's `forward` is replaced, so a method's hook on its output works as before.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn

from featmix.augment.stack import Augmented

CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)


def free_blocks(net: Augmented) -> list[nn.Module]:
    """The blocks that no method reaches into."""
    paths = net.edited_paths()
    return [
        block
        for name, block in _blocks(net.model, "")
        if not any(path.startswith(f"{name}.") for path in paths)
    ]


def _blocks(module: nn.Module, prefix: str) -> Iterator[tuple[str, nn.Module]]:
    """A block is an innermost entry of a container that has several layers with weights."""
    for name, child in module.named_children():
        if inner := list(_blocks(child, f"{prefix}{name}.")):
            yield from inner
        elif isinstance(module, CONTAINERS) and _weighted_layers(child) > 1:
            yield prefix + name, child


def _weighted_layers(module: nn.Module) -> int:
    return sum(any(True for _ in each.parameters(recurse=False)) for each in module.modules())


@contextmanager
def learning_through(block: nn.Module, forward: Callable[..., Any]) -> Iterator[None]:
    """Within this, `forward` runs in the block's place while it learns."""

    def choose(plain: Callable[..., Any], *inputs: Any, **options: Any) -> Any:
        learns = block.training and torch.is_grad_enabled()
        return (forward if learns else plain)(*inputs, **options)

    with replacing_forward(block, partial(choose, block.forward)):
        yield


@contextmanager
def replacing_forward(module: nn.Module, forward: Callable[..., Any]) -> Iterator[None]:
    earlier = vars(module).get("forward")
    module.forward = forward
    try:
        yield
    finally:
        del module.forward
        if earlier is not None:
            module.forward = earlier
