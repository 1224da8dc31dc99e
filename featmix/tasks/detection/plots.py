"""Images with labelled boxes on them."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

from featmix.augment.tiles import save_figure

COLUMNS, INCHES = 4, 3.2


class Box(NamedTuple):
    corners: Sequence[float]  # left, top, right, bottom, in pixels
    label: int  # decides the colour
    text: str
    dashed: bool = False


def draw_boxes(path: Path, title: str, scenes: Sequence[tuple[np.ndarray, Sequence[Box]]]) -> None:
    """Each scene's pixels are (H, W, 3) in [0, 1]."""
    rows = math.ceil(len(scenes) / COLUMNS)
    figure = Figure(figsize=(COLUMNS * INCHES, rows * INCHES + 0.4), layout="constrained")
    figure.suptitle(title, fontsize=11, parse_math=False)
    grid = figure.subplots(rows, COLUMNS, squeeze=False).ravel()
    for axes in grid:
        axes.set_axis_off()
    for axes, (pixels, boxes) in zip(grid, scenes, strict=False):
        axes.imshow(pixels, extent=(0, pixels.shape[1], pixels.shape[0], 0))
        for (left, top, right, bottom), label, text, dashed in boxes:
            colour, line = colormaps["tab20"](label % 20), "--" if dashed else "-"
            outline = Rectangle((left, top), right - left, bottom - top, fill=False, clip_on=False)
            outline.set(edgecolor=colour, linewidth=1.8, linestyle=line)
            axes.add_patch(outline)
            if text:
                plate = {"facecolor": colour, "linewidth": 0, "pad": 1}
                axes.text(left, top, text, va="top", fontsize=8, bbox=plate, parse_math=False)
    save_figure(path, figure)
