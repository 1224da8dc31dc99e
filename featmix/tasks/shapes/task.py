"""Classifies 3D shapes from points on their surfaces."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageDraw

from featmix.augment.augmented import Augmented
from featmix.augment.method import Augmentation
from featmix.augment.tiles import Tile, in_rows, label_lines, save_sheet
from featmix.data.loader import BatchSource, LabelledBatch, ThreadLoader, to_device
from featmix.data.settings import CLASS_KEYS, DatasetSettings
from featmix.rng import seed_for
from featmix.settings import setting
from featmix.tasks.classification.task import Classification
from featmix.training.task import register_task

# A plot's side and the radius of its dots in pixels, and the angles from which it is seen.
SIDE, DOT = 380, 3.5
TURN, TILT = np.radians(35), np.radians(20)


class MeshSettings(DatasetSettings):
    points: int = setting(
        1024, "Points sampled from each shape's surface.", minimum=16, maximum=16384
    )


@register_task("shapes")
class Shapes(Classification):
    samples, inputs = "shapes", "point clouds"
    provides = frozenset({"labels"})
    static_shapes = False
    sections = {"dataset": MeshSettings}
    dataset_keys = (*CLASS_KEYS, "points")
    eval_keys = ("dataset.points",)

    def why_unsuitable(self, method: Augmentation) -> str:
        return "it is defined for images and their networks, and a point cloud has no grid."

    @property
    def points(self) -> int:
        return self.context.config.section(MeshSettings).points

    def example_batch(self) -> torch.Tensor:
        return torch.zeros(2, self.points, 3, device=self.context.runtime.device)

    def build_loader(
        self, samples: Any, split: str, masks: np.ndarray | None = None
    ) -> BatchSource:
        runtime, points = self.context.runtime, self.points

        def make(index: int, epoch: int) -> np.ndarray:
            mesh = samples.load(index)
            if split == "train":
                return mesh.sample(points, seed_for(self.data_seed, "points", epoch, index))
            # The mesh is its own seed, so that every run is tested on the same points.
            return mesh.sample(points, int(mesh.digest()[:15], 16))

        def collate(clouds: list[np.ndarray], indices: np.ndarray, epoch: int) -> LabelledBatch:
            arrays = np.stack(clouds), samples.labels[indices], indices
            return LabelledBatch(*to_device(runtime.device, *arrays))

        return ThreadLoader(make, collate, runtime.workers)

    def eval_batch_size(self) -> int:
        return self.context.micro_batch_size

    @torch.no_grad()
    def plot_batch(self, path: Path, net: Augmented, batch: LabelledBatch) -> None:
        """Every method is forced on, and each sample's partner is the next one."""
        classes = self.context.dataset.classes
        perm = torch.arange(len(batch.labels)).roll(-1)
        plan = net.draw((0, 0), batch.images.shape, coin=True, perm=perm)
        out = net.eval().run(batch.images, batch.labels, plan)
        clouds = [_picture(points) for points in batch.images.cpu().numpy()]
        tiles = [Tile(c, label_lines(t, classes)) for c, t in zip(clouds, out.targets, strict=True)]
        shown = "training samples"
        if out.mixed.any():
            labels = batch.labels.tolist()
            partners = [Tile(clouds[i], f"partner: {classes[labels[i]]}") for i in perm.tolist()]
            tiles = [tile for pair in zip(tiles, partners, strict=True) for tile in pair]
            shown = "each cloud's features take its partner's moments; its points stay"
        save_sheet(path, f"{' + '.join(net.methods) or 'no mixing'}: {shown}.", in_rows(tiles, 4))


def _picture(points: np.ndarray) -> np.ndarray:
    """Draw a cloud from one corner, with z up as in ModelNet. Nearer points are darker."""
    from matplotlib import colormaps

    x, y, z = points.T
    across, away = x * np.cos(TURN) - y * np.sin(TURN), x * np.sin(TURN) + y * np.cos(TURN)
    up, depth = z * np.cos(TILT) + away * np.sin(TILT), away * np.cos(TILT) - z * np.sin(TILT)
    places = np.column_stack([across, -up])
    places -= (places.max(0) + places.min(0)) / 2
    places = SIDE * (0.5 + 0.47 * places / max(np.abs(places).max(), 1e-9))
    shades = 0.9 * (depth - depth.min()) / max(np.ptp(depth), 1e-9)
    colours = colormaps["viridis"](shades, bytes=True)
    image = Image.new("RGB", (SIDE, SIDE), "white")
    pen = ImageDraw.Draw(image)
    for point in np.argsort(-depth):
        pen.ellipse([*(places[point] - DOT), *(places[point] + DOT)], tuple(colours[point, :3]))
    return np.asarray(image.reduce(2))
