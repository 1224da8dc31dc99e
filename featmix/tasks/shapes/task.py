"""What differs when a run classifies 3D shapes."""

from pathlib import Path

import numpy as np
import torch

from featmix.pipeline.jobs import RunContext
from featmix.data.batch import Batch, BatchSource
from featmix.data.samples import SampleSet
from featmix.tasks.shapes.loader import ShapeLoader
from featmix.tasks.shapes.samples import ShapeSet
from featmix.data.transforms import View
from featmix.training.trainer import Trainer


class ShapeMaterials(RunContext):
    def loader(
        self, samples: SampleSet, view: View, masks: np.ndarray | None = None
    ) -> BatchSource:
        assert isinstance(samples, ShapeSet)
        return ShapeLoader(
            samples,
            self.config.dataset.points,
            view=view,
            seed=self.config.seed,
            device=self.runtime.device,
            workers=self.runtime.workers,
        )

    def test_batch_size(self) -> int:
        return self.part_size()

    def blank_inputs(self) -> torch.Tensor:
        return torch.zeros(2, self.config.dataset.points, 3, device=self.runtime.device)

    def draw_batch(self, path: Path, trainer: Trainer, batch: Batch) -> None:
        from featmix.tasks.shapes.plots import draw_shapes  # matplotlib is slow to import

        draw_shapes(path, trainer.net, batch, self.dataset.classes)
