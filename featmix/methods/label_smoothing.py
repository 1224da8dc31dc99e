"""Label smoothing (Szegedy, Vanhoucke, Ioffe, Shlens and Wojna, 2016)."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from featmix.augment.batch import Batch
from featmix.augment.method import Augmentation, Context, Draw, Phase, register_method
from featmix.settings import setting


@register_method("label_smoothing")
class LabelSmoothing(Augmentation):
    """Move each target towards the uniform distribution.

    t' = (1 − ε) · t + ε · mean(t) over the classes, so each row keeps its sum. A single column is a
    binary task's probability, and moves towards 1/2.

    Szegedy, Vanhoucke, Ioffe, Shlens and Wojna, "Rethinking the Inception Architecture for Computer
    Vision", arXiv:1512.00567.
    """

    phase, order = Phase.LABEL, 10
    needs = frozenset({"labels"})
    needs_partner, needs_classes = False, True

    epsilon: float = setting(0.1, "The weight that is spread over all classes.", minimum=0, below=1)

    def draw(self, rng: np.random.Generator, shape: Sequence[int], progress: float) -> Draw:
        return {"on": torch.tensor(self.epsilon > 0)}

    def apply(self, batch: Batch, context: Context) -> Batch:
        epsilon = context.draw["on"].to(batch.targets.dtype) * self.epsilon

        def smoothed(t: Tensor) -> Tensor:
            uniform = t.mean(1, keepdim=True) if t.shape[1] > 1 else torch.full_like(t, 0.5)
            return torch.lerp(t, uniform, epsilon)

        return batch.map_targets(smoothed)
