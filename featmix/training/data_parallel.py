"""Averages gradients over the ranks, with DistributedDataParallel."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import distributed, nn
from torch.nn.parallel import DistributedDataParallel

from featmix.training.process_group import ProcessGroup
from featmix.training.trainer import Trainer


class _Calling(nn.Module):
    """DDP must see each forward pass, and a task calls the network in its own way."""

    def __init__(self, net: nn.Module) -> None:
        super().__init__()
        self.net = net

    def forward(self, compute: Callable[[], Any]) -> Any:
        return compute()


@contextmanager
def data_parallel(trainer: Trainer, sample: Any) -> Iterator[None]:
    """Within this, the trainer's steps run under DDP. `sample` is a batch for dry runs."""
    net, ranks = trainer.net, trainer.runtime.ranks
    assert isinstance(ranks, ProcessGroup)
    # Such as the norm in a classifier that another head has replaced.
    has_unused = not trainer.dry_run(sample)
    (has_unused_anywhere,) = ranks.highest(has_unused)
    wrapped = DistributedDataParallel(
        _Calling(net),
        process_group=ranks.for_tensors_on(trainer.runtime.device),
        find_unused_parameters=bool(has_unused_anywhere),
    )

    def shared(compute: Callable[[], Any], is_last: bool) -> Any:
        with nullcontext() if is_last else wrapped.no_sync():
            return wrapped(compute)

    alone, trainer.forward = trainer.forward, shared
    try:
        # DDP regroups its buckets after the first pass, which changes the order of its sums. With
        # that behind it, a resumed run rounds as an unbroken one does.
        trainer.dry_run(sample)
        yield
    finally:
        trainer.forward = alone


def broadcast_buffers(trainer: Trainer) -> None:
    """Each rank's BatchNorm has seen other images last. The checkpoint holds rank 0's."""
    if isinstance(ranks := trainer.runtime.ranks, ProcessGroup):
        group = ranks.for_tensors_on(trainer.runtime.device)
        with torch.no_grad():
            for buffer in trainer.net.buffers():
                distributed.broadcast(buffer, 0, group)
