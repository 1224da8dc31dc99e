"""What a loader delivers, and a loader for samples that threads make one by one."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice
from typing import Any, Generic, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from featmix.data.samples import Sample
from featmix.upload import send

BATCHES_AHEAD = 2


class LabelledBatch(NamedTuple):
    """A classification task's batch, on the device.

    Attributes:
        images: Normalised (B, 3, H, W) float32, channels-last; or any other input (B, ...).
        labels: Class indices (B,), int64.
        indices: The samples' positions in their split (B,), int64.
        masks: Attribute masks (B, H, W) uint8, or None.
    """

    images: Tensor
    labels: Tensor
    indices: Tensor
    masks: Tensor | None = None


class BatchSource(Protocol):
    """What a task's `build_loader` returns."""

    def batches(self, index_batches: Sequence[np.ndarray], epoch: int) -> Iterator[Any]:
        """The caller may abandon the iterator. A new call ends the previous iterator."""

    def close(self) -> None:
        """End the workers, if there are any. They start again when they are needed."""


class ThreadLoader(Generic[Sample]):
    """Makes the samples of the next batches in threads, while the current step runs.

    Args:
        make: `(index, epoch)` to a sample. It may depend on nothing else but the seed, so that a
            resume is exact.
        collate: `(samples, indices, epoch)` to a batch on the device.
    """

    def __init__(
        self,
        make: Callable[[int, int], Sample],
        collate: Callable[[list[Sample], np.ndarray, int], Any],
        workers: int,
    ) -> None:
        self.make, self.collate, self._threads = make, collate, max(1, workers)
        self._pool: ThreadPoolExecutor | None = None

    def batches(self, index_batches: Sequence[np.ndarray], epoch: int) -> Iterator[Any]:
        self.close()
        pool = self._pool = ThreadPoolExecutor(self._threads)
        ordered = ([pool.submit(self.make, int(i), epoch) for i in part] for part in index_batches)
        ahead: deque[list[Future[Sample]]] = deque(islice(ordered, BATCHES_AHEAD))
        for indices in index_batches:
            samples = [sample.result() for sample in ahead.popleft()]
            ahead.extend(islice(ordered, 1))
            yield self.collate(samples, indices.astype(np.int64), epoch)

    def close(self) -> None:
        if self._pool is not None:
            self._pool.shutdown(cancel_futures=True)


def to_device(device: torch.device, *arrays: np.ndarray) -> list[Tensor]:
    return [send(torch.from_numpy(array), device) for array in arrays]
