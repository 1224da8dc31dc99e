"""A sheet of captioned tiles, saved as a PNG."""

import textwrap
from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure

from featmix.augment.tiles import CAPTION_WIDTH, Tile
from featmix.files import replacing

TILE_INCHES, LINE_INCHES, TITLE_INCHES = 1.9, 0.15, 0.45


def save_sheet(path: Path, title: str, rows: Sequence[Sequence[Tile]]) -> None:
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


def in_rows(tiles: Sequence[Tile], columns: int) -> list[Sequence[Tile]]:
    return [tiles[start : start + columns] for start in range(0, len(tiles), columns)]


def save_figure(path: Path, figure: Figure) -> None:
    with replacing(path) as file:
        figure.savefig(file, format="png", dpi=100)


def _shortened(line: str) -> str:
    line = line.encode(errors="replace").decode()  # a file's name may hold any bytes
    return line if len(line) <= CAPTION_WIDTH else line[: CAPTION_WIDTH - 1] + "…"
