"""From the pixels of a user's masks, whether numbers, grey levels or colours, to attributes."""

from collections.abc import Iterable

import numpy as np
from PIL import Image

from featmix.errors import FeatmixError

# Segmentation tools mark outlines and unsure pixels with it.
VOID = 255
COLOUR = 1 << 24
SHOWN_VALUES = 6


def pixel_values(image: Image.Image, by_index: bool = False) -> np.ndarray:
    """(H, W): a grey pixel's level, a code for any other colour, and 0 where it is transparent.
    Colours sort by blue, then green, then red, which is the order of VOC's palette."""
    if (
        by_index
        or image.mode.startswith("I")
        or (image.mode == "L" and not image.has_transparency_data)
    ):
        return np.asarray(image)
    red, green, blue, alpha = np.moveaxis(np.asarray(image.convert("RGBA")).astype(np.int32), 2, 0)
    is_grey = (red == green) & (green == blue)
    return np.where(is_grey, red, COLOUR + (blue << 16) + (green << 8) + red) * (alpha > 0)


def palette_in_use(image: Image.Image) -> set[tuple[int, int]]:
    """Each index that a palette image uses, with its colour's value."""
    indices = np.unique(np.asarray(image))
    swatch = image.crop((0, 0, len(indices), 1))
    swatch.putdata(indices.tolist())
    return set(zip(indices.tolist(), pixel_values(swatch)[0].tolist(), strict=True))


def indices_are_labels(palette: set[tuple[int, int]]) -> bool:
    """From the pairs of all files. A PNG optimiser gives each file an order of its own; then only
    the colours are labels."""
    colours = dict(palette)
    black = [index for index, colour in palette if colour == 0]
    return len(colours) == len(palette) and (not black or 0 in black)


def attribute_numbers(values: Iterable[int], k: int, source: str) -> dict[int, int]:
    """For each value that occurs in any mask, 0 for none or j + 1 for attribute j."""
    parts = sorted(set(values) - {0})
    numbers = [value for value in parts if value != VOID or k == VOID]
    if numbers and numbers[0] > 0 and numbers[-1] == k:
        return {0: 0, VOID: 0} | {number: number for number in numbers}
    if numbers and numbers == list(range(1, len(numbers) + 1)):
        parts = numbers
    if not parts:
        raise FeatmixError(f"The masks in {source} are all empty: black, 0 or transparent.")
    if len(parts) != k or parts[0] < 0:
        shown = ", ".join(map(in_words, parts[:SHOWN_VALUES])) + ", …" * (len(parts) > SHOWN_VALUES)
        raise FeatmixError(
            f"The masks in {source} have {len(parts):,} values beside 0 ({shown}), but "
            f"aug.attribute_mix.k={k}. Set k to the number of parts. The background must be 0, "
            "black or transparent, and edges must not be smoothed."
        )
    return {0: 0} | {value: number for number, value in enumerate(parts, 1)}


def in_words(value: int) -> str:
    return f"#{(value - COLOUR).to_bytes(3, 'little').hex()}" if value >= COLOUR else str(value)
