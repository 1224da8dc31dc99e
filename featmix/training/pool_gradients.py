"""Keeps padded average pools off a CUDA kernel that gives wrong gradients.

For a channels-last input, the backward kernel forgets the padding's offset, without an error
(pytorch/pytorch#188344). Res2Net, ResNeSt, Inception and PoolFormer all have such pools.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor


@contextmanager
def correct_pool_gradients() -> Iterator[None]:
    """This acts in torch's dispatcher, so it covers modules, functions and recomputed blocks."""
    library = torch.library.Library("aten", "IMPL")
    library.impl("avg_pool2d_backward", _backward, "AutogradCUDA")
    try:
        yield
    finally:
        library._destroy()


def _backward(
    gradient: Tensor, x: Tensor, kernel: Any, stride: Any, padding: Sequence[int], *options: Any
) -> Tensor:
    if any(padding):
        x = x.new_empty(x.shape)  # only its shape is read, and its layout picks the kernel
    with torch._C._AutoDispatchBelowAutograd():
        return torch.ops.aten.avg_pool2d_backward(gradient, x, kernel, stride, padding, *options)
