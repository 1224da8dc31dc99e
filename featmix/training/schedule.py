"""When each sample is seen, and at what learning rate: both computed from the step alone."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from featmix import rng
from featmix.config.training import OptimSettings, TrainSettings
from featmix.errors import FeatmixError
from featmix.ranks import ALONE, Ranks


def shuffled_batches(samples: int, batch_size: int, seed: int, epoch: int) -> list[np.ndarray]:
    """The short last batch is kept."""
    order = rng.generator(seed, "order", epoch).permutation(samples)
    return np.split(order, range(batch_size, samples, batch_size))


def no_full_batch(size: int, samples: int) -> FeatmixError:
    return FeatmixError(
        f"train.drop_last=true leaves no batch of {size} from {samples} training samples. "
        "Lower train.batch_size, or set train.drop_last=false."
    )


class Shard(NamedTuple):
    """What one rank does in a step."""

    micro_batches: list[np.ndarray]  # sample indices
    loss_weights: list[float]  # each one's fraction of the global batch's weight
    batch_weight: float


@dataclass(frozen=True)
class Schedule:
    train: TrainSettings
    optim: OptimSettings
    batch_indices: Callable[[int], list[np.ndarray]]  # by epoch
    sample_weights: np.ndarray
    cycles: int = 1  # the learning rate's course repeats this often over the run

    @property
    def examples(self) -> int:
        return len(self.sample_weights)

    @cached_property
    def steps_per_epoch(self) -> int:
        return len(self._batches(0))

    @property
    def steps(self) -> int:
        return self.train.epochs * self.steps_per_epoch

    def shards(self, epoch: int, ranks: Ranks = ALONE) -> list[Shard]:
        """One for each step of the epoch."""
        batches, size = self._batches(epoch), self.train.batch_size
        if len(batches) != self.steps_per_epoch:
            raise FeatmixError(
                f"The task's batch_indices gives {len(batches)} batches for epoch {epoch} and "
                f"{self.steps_per_epoch} for epoch 0. It must give as many for every epoch."
            )
        # Among equal batches, the short last one needs fewer micro-batches.
        is_regular = all(len(each) == size for each in batches[:-1]) and len(batches[-1]) <= size
        return [self._shard(each, size if is_regular else len(each), ranks) for each in batches]

    def epoch_totals(self, epoch: int) -> tuple[int, float]:
        """The number of samples that it shows, and their weight."""
        shown = self.sample_weights[np.concatenate(self._batches(epoch))]
        return len(shown), float(shown.sum())

    def _batches(self, epoch: int) -> list[np.ndarray]:
        batches, size = self.batch_indices(epoch), self.train.batch_size
        if not self.train.drop_last or len(batches[-1]) >= size:
            return batches
        if len(batches) == 1:
            raise no_full_batch(size, self.examples)
        return batches[:-1]

    def _shard(self, batch: np.ndarray, full_size: int, ranks: Ranks) -> Shard:
        total = float(self.sample_weights[batch].sum())
        if not len(own := np.array_split(batch, ranks.size)[ranks.rank]):
            # A rank with no samples runs a zero-weight micro-batch, so that DDP's all-reduce
            # still happens.
            return Shard([batch[:1]], [0.0], total)
        largest = math.ceil(full_size / ranks.size / self.train.accumulation)
        micro_batches = np.array_split(own, math.ceil(len(own) / largest))
        weights = [float(self.sample_weights[each].sum()) / total for each in micro_batches]
        return Shard(micro_batches, weights, total)

    def lr_factor(self, steps_done: int) -> float:
        """The fraction of the peak learning rate for the next step."""
        epochs, steps = self.train.epochs // self.cycles, self.steps // self.cycles
        step = steps_done % steps
        warmup = self.optim.warmup_steps or round(self.optim.warmup_epochs * self.steps_per_epoch)
        if step < warmup and self.optim.warmup_lr is None:
            return (step + 1) / warmup
        if step < warmup:
            return self._rising_from(self.optim.warmup_lr or 0, step / warmup)
        if self.optim.schedule == "cosine":
            cosine = (1 + math.cos(math.pi * (step - warmup) / (steps - warmup))) / 2
            return self._rising_from(self.optim.min_lr, cosine)
        if self.optim.schedule == "inverse_sqrt":
            return math.sqrt(max(warmup, 1) / max(step, 1))
        if self.optim.schedule == "step":
            epoch = step // self.steps_per_epoch
            # Rounded, because 0.55 · 100 is a little above 55 in floating point.
            drops = sum(epoch >= round(each * epochs, 6) for each in self.optim.milestones)
            return self.optim.gamma**drops
        return 1.0

    def _rising_from(self, lr: float, fraction: float) -> float:
        """The factor at `fraction` of the way from `lr` to the peak."""
        lowest = lr / self.optim.lr
        return lowest + (1 - lowest) * fraction

    def evaluates_after(self, epoch: int) -> bool:
        """`epoch` counts from 1."""
        return epoch % self.train.eval_every == 0 or epoch == self.train.epochs
