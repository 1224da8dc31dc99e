"""Mined masks over their images."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from featmix.data.image_set import ImageSet
from featmix.plotting.sheet import in_rows, save_sheet
from featmix.plotting.tiles import MASK_COLOURS, Tile, with_masks

SIDE, COLUMNS, SAMPLES = 224, 6, 24


def thumbnail(images: ImageSet, index: int) -> np.ndarray:
    """The whole image, squashed to a square as the masks are."""
    return np.asarray(images.load(index).resize((SIDE, SIDE))) / 255


def draw_masks(path: Path, images: ImageSet, masks: np.ndarray, classes: Sequence[str]) -> None:
    """The images are spread evenly over the set, not picked for their looks."""
    chosen = np.unique(np.linspace(0, len(images) - 1, SAMPLES).astype(int))
    tiles = [
        Tile(with_masks(thumbnail(images, index), masks[index]), classes[images.labels[index]])
        for index in chosen
    ]
    key = ", ".join(MASK_COLOURS[: int(masks.max())])
    save_sheet(path, f"Mined attributes, in the order found: {key}", in_rows(tiles, COLUMNS))
