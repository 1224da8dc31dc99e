"""Evaluation, and other passes over a split that train nothing."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from featmix.augment.augmented import Augmented
from featmix.console import progress
from featmix.data.loader import BatchSource
from featmix.data.samples import SampleSet
from featmix.errors import FeatmixError
from featmix.ranks import ALONE, Ranks, T
from featmix.runs.stop import stop_if_requested
from featmix.training.runtime import Runtime
from featmix.training.task import Task


@dataclass(frozen=True)
class Split:
    """Samples to evaluate. The ranks take the batches in turn, so no sample is seen twice."""

    loader: BatchSource
    examples: int
    batch_size: int
    ranks: Ranks = ALONE

    def batches(self, start: int = 0) -> Iterator[Any]:
        """Return this rank's batches, from sample `start` on."""
        own = self._rows(start)[self.ranks.rank :: self.ranks.size]
        return self.loader.batches([np.arange(rows.start, rows.stop) for rows in own], 0)

    def map(
        self, work: Callable[[slice, Any], T], description: str | None = None, start: int = 0
    ) -> Iterator[tuple[slice, T]]:
        """Yield every batch's rows and result, in order, on every rank. A `description` shows a
        progress bar."""
        ranks, all_rows, batches = self.ranks, self._rows(start), self.batches(start)
        with progress(description, self.examples, start) as advance:
            for first in range(0, len(all_rows), ranks.size):
                stop_if_requested(ranks)
                turn = all_rows[first : first + ranks.size]
                own = [work(turn[ranks.rank], next(batches))] if ranks.rank < len(turn) else []
                results = (result for of_rank in ranks.gather(own) for result in of_rank)
                for rows, result in zip(turn, results, strict=True):
                    yield rows, result
                    advance(rows.stop - rows.start)

    def _rows(self, start: int) -> list[slice]:
        firsts = range(start, self.examples, self.batch_size)
        return [slice(first, min(first + self.batch_size, self.examples)) for first in firsts]


def evaluate(
    net: Augmented, task: Task, split: Split, runtime: Runtime, description: str | None = None
) -> dict[str, float]:
    net.eval()
    with torch.no_grad(), runtime.autocast():
        batches = split.map(lambda _, batch: task.eval_step(net, batch), description)
        metrics = task.compute_metrics([outputs for _, outputs in batches])
    if task.metric.name not in metrics:
        raise FeatmixError(f"{type(task).__name__}.compute_metrics gives no {task.metric.name}.")
    return {name: float(value) for name, value in metrics.items()}


def eval_split(task: Task, samples: SampleSet, split: str = "test") -> Split:
    loader = task.build_loader(samples, split)
    return Split(loader, len(samples), task.eval_batch_size(), task.context.runtime.ranks)


def held_out_splits(task: Task) -> dict[str, Split]:
    splits = task.context.dataset.splits().items()
    return {name: eval_split(task, samples) for name, samples in splits if name != "train"}
