"""Mined masks over their images."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.colors import to_rgb
from PIL import Image

from featmix.data.image_set import ImageSet
from featmix.plotting.sheet import Tile, in_rows, save_sheet

COLOURS = ("red", "yellow", "cyan", "magenta", "lime", "blue", "orange", "white")
OPACITY = 0.45
SIDE, COLUMNS, SAMPLES = 224, 6, 24


def thumbnail(images: ImageSet, index: int) -> np.ndarray:
    """The whole image, squashed to a square as the masks are."""
    return np.asarray(images.load(index).resize((SIDE, SIDE))) / 255


def with_masks(pixels: np.ndarray, mask: np.ndarray) -> np.ndarray:
    cells = np.asarray(Image.fromarray(mask).resize(pixels.shape[1::-1], Image.Resampling.NEAREST))
    tint = np.array([to_rgb(colour) for colour in COLOURS])[(cells.astype(int) - 1) % len(COLOURS)]
    return np.where(cells[:, :, None] > 0, (1 - OPACITY) * pixels + OPACITY * tint, pixels)


def draw_masks(path: Path, images: ImageSet, masks: np.ndarray, classes: Sequence[str]) -> None:
    """The images are spread evenly over the set, not picked for their looks."""
    chosen = np.unique(np.linspace(0, len(images) - 1, SAMPLES).astype(int))
    tiles = [
        Tile(with_masks(thumbnail(images, index), masks[index]), classes[images.labels[index]])
        for index in chosen
    ]
    key = ", ".join(COLOURS[: int(masks.max())])
    save_sheet(path, f"Mined attributes, in the order found: {key}", in_rows(tiles, COLUMNS))
