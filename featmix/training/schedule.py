"""When each image is seen, and at what rate: both computed from the step alone."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from featmix import rng
from featmix.ranks import ALONE, Ranks
from featmix.training.settings import OptimSettings, TrainSettings


class Share(NamedTuple):
    """One rank's part in a step."""

    parts: list[np.ndarray]  # sample indices
    batch_size: int  # over all ranks
    # A short batch may leave a rank nothing. It must still take the step, so it gets a stand-in.
    counts: bool


@dataclass(frozen=True)
class Schedule:
    train: TrainSettings
    optim: OptimSettings
    examples: int
    seed: int
    cycles: int = 1  # the rate's course repeats this often over the run

    @property
    def steps_per_epoch(self) -> int:
        return math.ceil(self.examples / self.train.batch_size)

    @property
    def steps(self) -> int:
        return self.train.epochs * self.steps_per_epoch

    def shares(self, epoch: int, ranks: Ranks = ALONE) -> list[Share]:
        """For each step of the epoch. The short batch is kept."""
        order = rng.generator(self.seed, "order", epoch).permutation(self.examples)
        size = self.train.batch_size
        largest_part = math.ceil(size / ranks.size / self.train.accumulation)
        shares = []
        for start in range(0, self.examples, size):
            batch = order[start : start + size]
            own = np.array_split(batch, ranks.size)[ranks.rank]
            parts = np.array_split(own, math.ceil(len(own) / largest_part)) if len(own) else []
            shares.append(Share(parts or [batch[:1]], len(batch), counts=bool(parts)))
        return shares

    def lr_factor(self, steps_done: int) -> float:
        """The share of the peak rate for the next step."""
        epochs, steps = self.train.epochs // self.cycles, self.steps // self.cycles
        step = steps_done % steps
        warmup = round(self.optim.warmup_epochs * self.steps_per_epoch)
        if step < warmup:
            return (step + 1) / warmup
        if self.optim.schedule == "cosine":
            return (1 + math.cos(math.pi * (step - warmup) / (steps - warmup))) / 2
        if self.optim.schedule == "step":
            epoch = step // self.steps_per_epoch
            # Rounded, because 0.55 · 100 is a little above 55 in floating point.
            drops = sum(epoch >= round(share * epochs, 6) for share in self.optim.milestones)
            return self.optim.gamma**drops
        return 1.0

    def evaluates_after(self, epoch: int) -> bool:
        """`epoch` counts from 1."""
        return epoch % self.train.eval_every == 0 or epoch == self.train.epochs
