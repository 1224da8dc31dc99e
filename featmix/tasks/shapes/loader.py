"""Point clouds (B, N, 3): fresh surface points in each epoch, and fixed ones for testing."""

import numpy as np
import torch
from torch import Tensor

from featmix.tasks.shapes.samples import ShapeSet
from featmix.data.thread_loader import ThreadLoader
from featmix.data.transforms import View
from featmix.rng import seed_for


class ShapeLoader(ThreadLoader[np.ndarray]):
    def __init__(
        self,
        shapes: ShapeSet,
        points: int,
        *,
        view: View,
        seed: int,
        device: torch.device,
        workers: int,
    ) -> None:
        super().__init__(shapes, device, workers)
        self.shapes, self.points, self.view, self.seed = shapes, points, view, seed

    def make(self, index: int, epoch: int) -> np.ndarray:
        mesh = self.shapes.load(index)
        if self.view == "train":
            return mesh.sample(self.points, seed_for(self.seed, "points", epoch, index))
        # The mesh alone decides, so every seed, method and subset is tested on the same points.
        return mesh.sample(self.points, int(mesh.digest()[:15], 16))

    def collate(self, samples: list[np.ndarray]) -> tuple[Tensor, None]:
        return self.upload(np.stack(samples)), None
