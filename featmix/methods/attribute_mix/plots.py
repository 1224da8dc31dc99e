"""Plots of masks over their images, and of what the entropy filter does to a pool."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from featmix.augment.tiles import (
    MASK_COLOURS,
    Tile,
    evenly_spread,
    in_rows,
    save_figure,
    save_sheet,
    with_masks,
)
from featmix.data.images import ImageSet
from featmix.files import replacing

SIDE, COLUMNS, SAMPLES = 224, 6, 24
PART_SIDE, PART_COLUMNS, PART_SAMPLES, MAX_PARTS = 112, 12, 36, 16
HEADING_HEIGHT, DIMMED = 24, 0.2


def thumbnail(images: ImageSet, index: int) -> np.ndarray:
    """Return the whole image, squashed to a square as the masks are."""
    return np.asarray(images.load(index).resize((SIDE, SIDE))) / 255


def draw_masks(folder: Path, images: ImageSet, masks: np.ndarray, classes: Sequence[str]) -> None:
    """Write masks.png and parts.png."""
    tiles = [
        Tile(with_masks(thumbnail(images, index), masks[index]), classes[images.labels[index]])
        for index in evenly_spread(len(images), SAMPLES)
    ]
    key = ", ".join(MASK_COLOURS[: int(masks.max())])
    save_sheet(folder / "masks.png", f"Attributes, in order: {key}", in_rows(tiles, COLUMNS))
    with replacing(folder / "parts.png") as file:
        parts_sheet(images, masks).save(file, format="png", compress_level=1)


def parts_sheet(images: ImageSet, masks: np.ndarray) -> Image.Image:
    """Draw a block for each attribute, in which the same images are dimmed outside of its mask."""
    chosen = evenly_spread(len(images), PART_SAMPLES)
    k, size = int(masks.max()), (PART_SIDE, PART_SIDE)
    block = HEADING_HEIGHT + PART_SIDE * -(-len(chosen) // PART_COLUMNS)
    numbers = range(1, min(max(k, 1), MAX_PARTS) + 1)
    sheet = Image.new("RGB", (PART_COLUMNS * PART_SIDE, len(numbers) * block), "white")
    for number in numbers:
        heading = f"Attribute {number} of {k}"
        ImageDraw.Draw(sheet).text((4, (number - 1) * block + 3), heading, "black", font_size=16)
    for place, index in enumerate(chosen):
        pixels = np.asarray(images.load(index).resize(size))
        cells = np.asarray(Image.fromarray(masks[index]).resize(size, Image.Resampling.NEAREST))
        row, column = divmod(place, PART_COLUMNS)
        for number in numbers:
            tile = (pixels * np.where(cells == number, 1, DIMMED)[:, :, None]).astype(np.uint8)
            top = (number - 1) * block + HEADING_HEIGHT + row * PART_SIDE
            sheet.paste(Image.fromarray(tile), (column * PART_SIDE, top))
    return sheet


EXTREMES = 2 * COLUMNS


def draw_entropy(path: Path, entropy: np.ndarray, kept: np.ndarray, tau: float) -> None:
    from matplotlib.figure import Figure  # It is slow to import, and most runs plot nothing.

    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    axes.hist(
        [entropy[kept], entropy[~kept]],
        bins=np.linspace(0, max(entropy.max(), 1e-3), 41).tolist(),
        stacked=True,
        color=["tab:blue", "silver"],
        label=[f"kept: {kept.sum():,}", f"dropped: {(~kept).sum():,}"],
    )
    axes.axvline(tau, color="black", linestyle="--", label=f"τ = {tau:.3g}")
    axes.set(
        xlabel="entropy H (bits)", ylabel="pool images", title="The teacher's entropy on the pool"
    )
    axes.legend()
    save_figure(path, figure)


def draw_extremes(
    path: Path, pool: ImageSet, entropy: np.ndarray, kept: np.ndarray, top_class: Sequence[str]
) -> None:
    outcomes = np.where(kept, "kept", "dropped")

    def tiles(indices: np.ndarray) -> list[Tile]:
        return [
            Tile(
                thumbnail(pool, index),
                f"{top_class[index]}\nH {entropy[index]:.2f}, {outcomes[index]}",
            )
            for index in indices
        ]

    ranked = entropy.argsort(kind="stable")
    count = min(EXTREMES, -(-len(ranked) // 2))
    rows = in_rows(tiles(ranked[:count]), COLUMNS) + in_rows(tiles(ranked[-count:]), COLUMNS)
    save_sheet(
        path, "The most confident pool images (upper half), and the least (lower half)", rows
    )
