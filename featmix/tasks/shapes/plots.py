"""Point clouds, seen from one corner, with their mixed labels."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from matplotlib import colormaps
from PIL import Image, ImageDraw

from featmix.augment.augmented import Augmented
from featmix.augment.tiles import Tile, in_rows, label_lines, save_sheet
from featmix.data.batch import Batch

SIDE, DOT = 380, 3.5
TURN, TILT = np.radians(35), np.radians(20)


@torch.no_grad()
def draw_shapes(path: Path, net: Augmented, batch: Batch, classes: Sequence[str]) -> None:
    """Every method is forced on, and each sample's partner is the next one."""
    perm = torch.arange(len(batch.labels)).roll(-1)
    plan = net.draw((0, 0), batch.images.shape, coin=True, perm=perm)
    out = net.eval().run(batch.images, batch.labels, plan)
    clouds = [_view(points) for points in batch.images.cpu().numpy()]
    tiles = [Tile(c, label_lines(t, classes)) for c, t in zip(clouds, out.targets, strict=True)]
    shown = "training samples"
    if out.mixed.any():
        labels = batch.labels.tolist()
        partners = [Tile(clouds[i], f"partner: {classes[labels[i]]}") for i in perm.tolist()]
        tiles = [tile for pair in zip(tiles, partners, strict=True) for tile in pair]
        shown = "each cloud's features take its partner's moments; its points stay"
    save_sheet(path, f"{' + '.join(net.methods) or 'no mixing'}: {shown}.", in_rows(tiles, 4))


def _view(points: np.ndarray) -> np.ndarray:
    """z is up, as in ModelNet. Nearer points are darker, and drawn last."""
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
