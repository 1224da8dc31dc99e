"""The tiles of a sheet, and their captions. Does without matplotlib, which is slow to import."""

import textwrap
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageColor
from torch import Tensor

CAPTION_WIDTH = 28
MOST_LABELS = 3
LEAST_WEIGHT = 0.005
MOST_LINES = 3  # of one label
MASK_COLOURS = ("red", "yellow", "cyan", "magenta", "lime", "blue", "orange", "white")
MASK_OPACITY = 0.45


class Tile(NamedTuple):
    pixels: np.ndarray  # (H, W, 3) in [0, 1] or uint8; or a map (H, W), shown over its own range
    caption: str = ""


def label_lines(target: Tensor, classes: Sequence[str]) -> str:
    """The heaviest classes; for targets (C, k), with each of the k weights if they differ."""
    weights = target.reshape(len(target), -1).cpu()
    lines = []
    for mean, index in zip(*weights.mean(1).topk(min(MOST_LABELS, len(weights))), strict=True):
        texts = [f"{weight:.2f}" for weight in weights[index]]
        shown = texts[0] if len(set(texts)) == 1 else "/".join(texts)
        if mean >= LEAST_WEIGHT:
            lines.append(wrapped(f"{shown} {classes[index]}"))
    return "\n".join(lines)


def wrapped(line: str) -> str:
    return textwrap.fill(line, CAPTION_WIDTH, max_lines=MOST_LINES, placeholder="…")


def with_range(name: str, values: np.ndarray) -> str:
    return f"{name}\n{values.min():.2g} to {values.max():.2g}"


def as_grid(values: np.ndarray, image_shape: Sequence[int] = (1, 1)) -> np.ndarray:
    """A map as it is; patches laid out as the image (H, W) is; anything else as stripes."""
    if values.ndim == 2:
        return values
    flat = values.ravel()
    height, width = image_shape
    rows, columns = (
        round((len(flat) * ratio) ** 0.5) for ratio in (height / width, width / height)
    )
    # A transformer's patches come last, after its class token.
    if rows * columns and 0 <= len(flat) - rows * columns <= 1:
        return flat[-rows * columns :].reshape(rows, columns)
    return np.tile(flat, (len(flat), 1))


def with_masks(pixels: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Tints the image (H, W, 3) where the mask, which is stretched over it, is above 0."""
    cells = np.asarray(Image.fromarray(mask).resize(pixels.shape[1::-1], Image.Resampling.NEAREST))
    colours = np.array([ImageColor.getrgb(colour) for colour in MASK_COLOURS]) / 255
    tint = colours[(cells.astype(int) - 1) % len(colours)]
    return np.where(cells[:, :, None] > 0, pixels + MASK_OPACITY * (tint - pixels), pixels)
