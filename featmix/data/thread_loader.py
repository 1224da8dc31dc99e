"""Loaders whose samples are made one by one, in threads, ahead of their step."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice
from typing import Any, Generic, TypeVar

import numpy as np
import torch
from torch import Tensor

from featmix.data.samples import SampleSet
from featmix.upload import send

BATCHES_AHEAD = 2

Sample = TypeVar("Sample")


class ThreadLoader(ABC, Generic[Sample]):
    def __init__(self, samples: SampleSet, device: torch.device, workers: int) -> None:
        self.device = device
        self.labels, self._threads = samples.labels, max(1, workers)
        self._pool: ThreadPoolExecutor | None = None

    @abstractmethod
    def make(self, index: int, epoch: int) -> Sample:
        """Depends on its arguments and the seed alone, so that a resumed run gets the same."""

    @abstractmethod
    def collate(self, samples: list[Sample], indices: np.ndarray) -> Any:
        """The batch, on the device."""

    def batches(self, index_batches: Sequence[np.ndarray], epoch: int) -> Iterator[Any]:
        self.close()
        pool = self._pool = ThreadPoolExecutor(self._threads)
        ordered = ([pool.submit(self.make, int(i), epoch) for i in each] for each in index_batches)
        ahead: deque[list[Future[Sample]]] = deque(islice(ordered, BATCHES_AHEAD))
        for indices in index_batches:
            samples = [sample.result() for sample in ahead.popleft()]
            ahead.extend(islice(ordered, 1))
            yield self.collate(samples, indices.astype(np.int64))

    def close(self) -> None:
        if self._pool is not None:
            self._pool.shutdown(cancel_futures=True)

    def upload(self, array: np.ndarray) -> Tensor:
        return send(torch.from_numpy(array), self.device)
