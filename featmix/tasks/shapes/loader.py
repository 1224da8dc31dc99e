"""Point clouds (B, N, 3): fresh surface points in each epoch, and fixed ones for testing."""

import numpy as np
import torch

from featmix.data.batch import Batch
from featmix.data.thread_loader import ThreadLoader
from featmix.rng import seed_for
from featmix.tasks.shapes.samples import ShapeSet


class ShapeLoader(ThreadLoader[np.ndarray]):
    def __init__(
        self,
        shapes: ShapeSet,
        points: int,
        *,
        view: str,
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

    def collate(self, samples: list[np.ndarray], indices: np.ndarray) -> Batch:
        return Batch(*map(self.upload, (np.stack(samples), self.labels[indices], indices)))
