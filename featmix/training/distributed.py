"""Several ranks, joined by torch.distributed."""

import atexit
import io
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from dataclasses import dataclass
from datetime import timedelta
from functools import cache
from typing import Any

import torch
from torch import distributed

from featmix.ranks import Ranks, T

MEETING_TIMEOUT = timedelta(minutes=10)
# Rank 0 may wait this long for another job's stage. A rank that dies is noticed at once,
# by its closed connections.
WAITING_TIMEOUT = timedelta(days=20)


@dataclass(frozen=True)
class Place:
    """A process's rank, and the address at which it meets the other ranks."""

    rank: int
    size: int
    local_rank: int
    local_size: int
    address: str  # This is "env://", or a file's URI.


class ProcessGroup(Ranks):
    """The ranks talk on the host, over gloo. Only gradients and buffers go between GPUs."""

    def __init__(self, place: Place) -> None:
        self.rank, self.size = place.rank, place.size
        self.local_rank, self.local_size = place.local_rank, place.local_size
        distributed.init_process_group(
            "gloo", place.address, MEETING_TIMEOUT, world_size=self.size, rank=self.rank
        )
        self._host: Any = distributed.new_group(timeout=WAITING_TIMEOUT, backend="gloo")
        self._exit_code: int | None = None
        atexit.register(self._leave)

    @contextmanager
    def working(self) -> Iterator[None]:
        """Let only rank 0 print, and note an exception, after which the ranks are out of step."""
        try:
            with ExitStack() as stack:
                if not self.is_main:
                    stack.enter_context(redirect_stdout(io.StringIO()))
                    stack.enter_context(redirect_stderr(io.StringIO()))
                yield
        except BaseException as error:
            code = error.code if isinstance(error, SystemExit) else None
            self._exit_code = code if isinstance(code, int) else 1
            raise

    def for_tensors_on(self, device: torch.device) -> Any:
        """Return the torch process group that carries this device's tensors."""
        return _nccl_group(device) if device.type == "cuda" else distributed.group.WORLD

    def gather(self, value: T) -> list[T]:
        # all_gather_object would unpickle whatever comes over the network.
        torch.save(value, written := io.BytesIO())
        own = torch.frombuffer(written.getbuffer(), dtype=torch.uint8)
        lengths = self.highest(*(len(own) if r == self.rank else 0 for r in range(self.size)))
        values = []
        for rank, length in enumerate(lengths):
            data = own if rank == self.rank else torch.empty(length, dtype=torch.uint8)
            distributed.broadcast(data, rank, self._host)
            values.append(torch.load(io.BytesIO(data.numpy().data), "cpu", weights_only=True))
        return values

    def highest(self, *numbers: int) -> list[int]:
        tensor = torch.tensor(numbers, dtype=torch.int64)
        distributed.all_reduce(tensor, distributed.ReduceOp.MAX, self._host)
        return tensor.tolist()

    def _leave(self) -> None:
        if self._exit_code is not None:
            # NCCL's orderly end waits for the other ranks, while they wait for this one.
            sys.stdout.flush()
            sys.stderr.flush()
            os._exit(self._exit_code)
        distributed.destroy_process_group()


@cache
def _nccl_group(device: torch.device) -> Any:
    # Without device_id, torch 2.15 and later bind the group to the GPU numbered $LOCAL_RANK.
    return distributed.new_group(backend="nccl", device_id=device)


@cache
def join(place: Place) -> ProcessGroup:
    """A process joins only once, because under torchrun a sweep's jobs share the group."""
    return ProcessGroup(place)
