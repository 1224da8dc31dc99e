"""Passes that leave a network's buffers, such as BatchNorm's statistics, as they were."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor, nn


@contextmanager
def sparing_buffers(module: nn.Module) -> Iterator[None]:
    """Within this the module has copies of its buffers."""
    with _putting_back(module) as owned:
        for owner, name, buffer in owned:
            setattr(owner, name, buffer.clone())
        yield


@contextmanager
def restoring_buffers(module: nn.Module) -> Iterator[dict[str, Tensor]]:
    """For CUDA graphs, which hold the buffers' addresses: the values are written back afterwards.
    Yields those values."""
    buffers = dict(module.named_buffers())
    before = {name: buffer.clone() for name, buffer in buffers.items()}
    try:
        with _putting_back(module):
            yield before
    finally:
        for name, buffer in buffers.items():
            buffer.copy_(before[name])


@contextmanager
def _putting_back(module: nn.Module) -> Iterator[list[tuple[nn.Module, str, Tensor]]]:
    owned = [
        (owner, name, buffer)
        for owner in module.modules()
        for name, buffer in owner.named_buffers(recurse=False)
    ]
    try:
        yield owned
    finally:
        for owner, name, buffer in owned:
            setattr(owner, name, buffer)
