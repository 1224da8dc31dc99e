"""What differs from classifying images."""

from pathlib import Path
from typing import Any

import numpy as np
import torch

from featmix.augment.augmented import Augmented
from featmix.data.batch import Batch, BatchSource
from featmix.tasks.classification.task import Classification
from featmix.tasks.shapes import MeshSettings, ShapesSettings
from featmix.tasks.shapes.loader import ShapeLoader


class Shapes(ShapesSettings, Classification):
    @property
    def points(self) -> int:
        return self.context.config.section(MeshSettings).points

    def example_batch(self) -> torch.Tensor:
        return torch.zeros(2, self.points, 3, device=self.context.runtime.device)

    def build_loader(
        self, samples: Any, split: str, masks: np.ndarray | None = None
    ) -> BatchSource:
        runtime = self.context.runtime
        return ShapeLoader(
            samples,
            self.points,
            view=split,
            seed=self.data_seed,
            device=runtime.device,
            workers=runtime.workers,
        )

    def eval_batch_size(self) -> int:
        return self.context.micro_batch_size

    def plot_batch(self, path: Path, net: Augmented, batch: Batch) -> None:
        from featmix.tasks.shapes.plots import draw_shapes  # matplotlib is slow to import

        draw_shapes(path, net, batch, self.context.dataset.classes)
