"""Captioned images, and the sheets of them that previews and plots are made of."""

import textwrap
from collections.abc import Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from PIL import Image, ImageColor, ImageFilter
from torch import Tensor

from featmix.files import replacing

if TYPE_CHECKING:
    from matplotlib.figure import Figure

CAPTION_WIDTH = 28
MAX_LABELS = 3
MIN_WEIGHT = 0.005
MAX_LINES = 3  # of one label
MASK_COLOURS = ("red", "yellow", "cyan", "magenta", "lime", "blue", "orange", "white")
MASK_OPACITY = 0.25
# An outline is a pixel wide for every so many pixels of the image's side.
PIXELS_PER_LINE = 112


class Tile(NamedTuple):
    """A captioned picture in a preview.

    Args:
        pixels: An image (H, W, 3), from 0 to 1 or uint8; or a map (H, W), which is shown over its
            own range.
        caption: The picture's caption.
    """

    pixels: np.ndarray
    caption: str = ""


class Column(NamedTuple):
    """What one config or run makes of some samples. Both lists have an item for each sample."""

    inputs: list[list[Tile]]
    results: list[Tile]
    notes: list[str]  # sentences for the title


def label_lines(target: Tensor, classes: Sequence[str]) -> str:
    """The heaviest classes; for targets (C, k), with each of the k weights if they differ."""
    weights = target.reshape(len(target), -1).cpu()
    lines = []
    for mean, index in zip(*weights.mean(1).topk(min(MAX_LABELS, len(weights))), strict=True):
        texts = [f"{weight:.2f}" for weight in weights[index]]
        shown = texts[0] if len(set(texts)) == 1 else "/".join(texts)
        if mean >= MIN_WEIGHT:
            lines.append(wrapped(f"{shown} {classes[index]}"))
    return "\n".join(lines)


def wrapped(line: str) -> str:
    return textwrap.fill(line, CAPTION_WIDTH, max_lines=MAX_LINES, placeholder="…")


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
    """Tints and outlines the image (H, W, 3) where the mask, stretched over it, is above 0."""
    cells = np.asarray(_stretched(mask, pixels))
    tinted = pixels + MASK_OPACITY * (_colours_of(cells, MASK_COLOURS) - pixels)
    return with_outlines(np.where(cells[:, :, None] > 0, tinted, pixels), mask, MASK_COLOURS)


def with_outlines(pixels: np.ndarray, mask: np.ndarray, colours: Sequence[str]) -> np.ndarray:
    """Draws each region's edge in its colour, with a black line around it, so that it shows on any
    colour. A small image is enlarged, or the lines would hide it."""
    scale = -(-PIXELS_PER_LINE // max(pixels.shape[:2]))
    pixels = pixels.repeat(scale, 0).repeat(scale, 1)
    stretched, width = _stretched(mask, pixels), round(max(pixels.shape[:2]) / PIXELS_PER_LINE)
    cells, least, greatest = (
        np.asarray(image)
        for image in (
            stretched,
            stretched.filter(ImageFilter.MinFilter(2 * width + 1)),
            stretched.filter(ImageFilter.MaxFilter(2 * width + 1)),
        )
    )
    lines = _colours_of(cells, colours) * (cells > 0)[:, :, None]
    return np.where((least != greatest)[:, :, None], lines, pixels)


def _stretched(mask: np.ndarray, pixels: np.ndarray) -> Image.Image:
    return Image.fromarray(mask).resize(pixels.shape[1::-1], Image.Resampling.NEAREST)


def _colours_of(cells: np.ndarray, colours: Sequence[str]) -> np.ndarray:
    table = np.array([ImageColor.getrgb(colour) for colour in colours]) / 255
    return table[(cells.astype(int) - 1) % len(table)]


def evenly_spread(total: int, count: int) -> np.ndarray:
    """Indices that are spread evenly over a set, not picked for their looks."""
    return np.unique(np.linspace(0, total - 1, count).astype(np.int64))


TILE_INCHES, LINE_INCHES, TITLE_INCHES = 1.9, 0.15, 0.45


def save_sheet(path: Path, title: str, rows: Sequence[Sequence[Tile]]) -> None:
    from matplotlib.figure import Figure  # It is slow to import, and most runs plot nothing.

    columns = max(map(len, rows))
    lines = max(tile.caption.count("\n") + 1 for row in rows for tile in row)
    width = max(columns, 4) * TILE_INCHES
    height = len(rows) * (TILE_INCHES + lines * LINE_INCHES) + TITLE_INCHES
    figure = Figure(figsize=(width, height), layout="constrained")
    figure.suptitle(textwrap.fill(title, int(width * 11)), fontsize=11, parse_math=False)
    for row, row_axes in zip(rows, figure.subplots(len(rows), columns, squeeze=False), strict=True):
        for axes in row_axes:
            axes.set_axis_off()
        for tile, axes in zip(row, row_axes, strict=False):
            axes.imshow(tile.pixels, cmap="viridis", interpolation="nearest")
            caption = "\n".join(map(_shortened, tile.caption.splitlines()))
            axes.set_title(caption, fontsize=8, parse_math=False)
    save_figure(path, figure)


def save_side_by_side(path: Path, title: str, columns: Mapping[str, Column]) -> None:
    """A column's inputs are shown unless they are those of the column before."""
    rows: list[list[Tile]] = [[] for _ in range(max(len(c.results) for c in columns.values()))]
    shown: list[list[Tile]] = []
    for name, (inputs, results, _) in columns.items():
        pairs = zip(chain(*shown), chain(*inputs), strict=False)
        is_same = bool(shown) and all(_look_alike(a.pixels, b.pixels) for a, b in pairs)
        headed = results[0]._replace(caption=f"{wrapped(name)}\n\n{results[0].caption}")
        for row, sources, result in zip(rows, inputs, [headed, *results[1:]], strict=False):
            row += [result] if is_same else [*sources, result]
        shown = inputs
    notes = dict.fromkeys(note for column in columns.values() for note in column.notes)
    if len(columns) == 1:  # Two samples then fit into a row.
        rows = [list(tiles) for tiles in in_rows([*chain(*rows)], 2 * len(rows[0]))]
    save_sheet(path, " ".join([title, *notes]), rows)


def _look_alike(one: np.ndarray, other: np.ndarray) -> bool:
    """Another normalisation leaves rounding errors."""
    return one.shape == other.shape and np.allclose(one, other, atol=1e-3)


def in_rows(tiles: Sequence[Tile], columns: int) -> list[Sequence[Tile]]:
    return [tiles[start : start + columns] for start in range(0, len(tiles), columns)]


def save_figure(path: Path, figure: "Figure") -> None:
    with replacing(path) as file:
        figure.savefig(file, format="png", dpi=100)


def _shortened(line: str) -> str:
    line = line.encode(errors="replace").decode()  # a file's name may hold any bytes
    return line if len(line) <= CAPTION_WIDTH else line[: CAPTION_WIDTH - 1] + "…"
