"""Saves memory by keeping only each block's input, and running the block again for its gradient."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

from torch import nn
from torch.utils.checkpoint import checkpoint

from featmix.augment.stack import Augmented
from featmix.training.blocks import free_blocks, learning_through
from featmix.training.buffers import sparing_buffers


@contextmanager
def recomputing(net: Augmented) -> Iterator[None]:
    with ExitStack() as stack:
        for block in free_blocks(net):
            stack.enter_context(learning_through(block, _recomputed(block)))
        yield


def _recomputed(block: nn.Module) -> Callable[..., Any]:
    forward = block.forward

    def recomputed(*inputs: Any, **options: Any) -> Any:
        # A DenseNet goes on appending to the list that it hands to a block.
        kept = [list(each) if isinstance(each, list) else each for each in inputs]
        return checkpoint(
            forward,
            *kept,
            use_reentrant=False,
            context_fn=lambda: (nullcontext(), sparing_buffers(block)),
            **options,
        )

    return recomputed
