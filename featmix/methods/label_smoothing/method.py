from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from featmix.augment.batch import Batch
from featmix.augment.method import Augmentation, Context
from featmix.augment.plan import Draw
from featmix.methods.label_smoothing import LabelSmoothingSettings


class LabelSmoothing(LabelSmoothingSettings, Augmentation):
    """t' = (1 − ε) · t + ε · mean(t) over the classes, so each row keeps its sum.

    A single column is a binary task's probability, and moves towards 1/2.
    """

    needs_partner, needs_classes = False, True

    def draw(self, rng: np.random.Generator, shape: Sequence[int], progress: float) -> Draw:
        return {"on": torch.tensor(self.epsilon > 0)}

    def apply(self, batch: Batch, context: Context) -> Batch:
        t = batch.targets
        epsilon = context.draw["on"].to(t.dtype) * self.epsilon
        uniform = t.mean(1, keepdim=True) if t.shape[1] > 1 else torch.full_like(t, 0.5)
        return replace(batch, targets=torch.lerp(t, uniform, epsilon))
