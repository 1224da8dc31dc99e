"""A user's own masks, from an .npz or a folder of PNGs, matched with the images by name."""

import hashlib
import os
import re
import unicodedata
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from featmix.console import say
from featmix.data.decode import opened
from featmix.data.images import FileImages, ImageSet, image_files
from featmix.data.listing import listing_of
from featmix.errors import FeatmixError
from featmix.methods.attribute_mix.masks import MASKS_FILE

# The limit on a mask's aspect ratio over its image's. Rounding to a network's stride stays below.
MAX_STRETCH = 1.2
# Segmentation tools mark outlines and unsure pixels with this value.
VOID = 255
COLOUR = 1 << 24  # is added to the code of a colour, to set it apart from grey levels
SHOWN_VALUES = 6


class OwnMasks(ABC):
    """A mask for each of `images`, in their order."""

    def __init__(self, path: Path, images: ImageSet) -> None:
        self.path, self.images = path, images

    @abstractmethod
    def fingerprint(self) -> str:
        """Return a digest of the masks that these images use."""

    @abstractmethod
    def values(self) -> set[int]:
        """Return the values that occur in any mask."""

    @abstractmethod
    def pixels(self) -> Iterator[np.ndarray]:
        """Yield each mask's values, at its own size. Call `values` first."""

    def read(self, k: int, grid: int) -> np.ndarray:
        """Return the masks as mining gives them: (N, G, G) uint8."""
        numbers = attribute_numbers(self.values(), k, str(self.path))
        if renamed := [f"{in_words(v)} as {n}" for v, n in numbers.items() if n and n != v]:
            say(f"Reading the masks' values as attributes: {', '.join(renamed)}.")
        values, attributes = np.array(sorted(numbers.items())).T
        masks = np.empty((len(self.images), grid, grid), dtype=np.uint8)
        shapes, sideways, stretched = set(), [], []
        for index, (pixels, (size, cut)) in enumerate(
            zip(self.pixels(), self._sizes(), strict=True)
        ):
            shape, (width, height) = pixels.shape, size
            shapes.add(shape)
            if cut and _has_banner(shape, height, width, cut):
                pixels = pixels[: round(len(pixels) * height / (height + cut))]
            elif _is_stretched(shape, height, width):
                stretched.append(index)
            if _is_sideways(shape, height + cut, width):
                sideways.append(index)
            cells = ((2 * np.arange(grid) + 1) * n // (2 * grid) for n in pixels.shape)
            masks[index] = attributes[values.searchsorted(pixels[np.ix_(*cells)])]
        misfits = sorted({*sideways, *stretched})
        # Masks that all have one size are grids, which are meant to be stretched.
        if misfits and (len(shapes) > 1 or len(sideways) == len(masks)):
            raise FeatmixError(
                f"{len(misfits):,} of mining.masks, such as that of {self.images.name(misfits[0])}"
                ", have other proportions than their images. Were they drawn on crops, on other "
                "images, or without the EXIF orientation? If they are meant to be stretched, "
                "resize them all to one square."
            )
        return masks

    def _sizes(self) -> Iterator[tuple[tuple[int, int], int]]:
        """Yield each image's width and height, and the rows that are cut off its bottom."""
        if not (parts := image_files(self.images)):
            return (((0, 0), 0) for _ in range(len(self.images)))
        return ((part.size(i), part.decode.cut_bottom) for part in parts for i in range(len(part)))


def _is_scaled(shape: Sequence[int], height: int, width: int) -> bool:
    """Return True if `shape` is that size at some scale, to within a pixel."""
    return abs(shape[0] * width - shape[1] * height) <= max(height, width)


def _has_banner(shape: Sequence[int], height: int, width: int, cut: int) -> bool:
    if tuple(shape) == (height + cut, width):
        return True
    lacks_it = shape[0] == shape[1] or _is_scaled(shape, height, width)  # A square is a grid.
    return not lacks_it and _is_scaled(shape, height + cut, width)


def _is_sideways(shape: Sequence[int], height: int, width: int) -> bool:
    return _is_scaled(shape, width, height) and not _is_scaled(shape, height, width)


def _is_stretched(shape: Sequence[int], height: int, width: int) -> bool:
    less, more = sorted((shape[0] * width, shape[1] * height))
    return more > MAX_STRETCH * less


def open_masks(path: Path, images: ImageSet) -> OwnMasks:
    """`path` may also be a mining run's folder."""
    if (path / MASKS_FILE).is_file():
        path /= MASKS_FILE
    if not path.exists():
        raise FeatmixError(f"mining.masks={path} does not exist.")
    return MaskFolder(path, images) if path.is_dir() else MaskArchive(path, images)


class MaskArchive(OwnMasks):
    def __init__(self, path: Path, images: ImageSet) -> None:
        super().__init__(path, images)
        try:
            with np.load(path) as stored:
                files, masks = stored["files"], stored["masks"]
        except Exception as error:  # A damaged archive fails in many ways.
            raise FeatmixError(
                f"mining.masks={path} must be a folder of PNGs, or an .npz with the arrays `files` "
                f"(of strings, not objects) and `masks`. Reading it gave: {error}"
            ) from error
        if masks.ndim != 3 or files.shape != masks.shape[:1] or not masks.size:
            raise FeatmixError(
                f"{path} needs `files` of shape (N,) and `masks` of shape (N, H, W), not "
                f"{files.shape} and {masks.shape}."
            )
        if masks.dtype.kind not in "buif" or (masks.dtype.kind == "f" and (masks % 1 != 0).any()):
            raise FeatmixError(f"The masks in {path} must be whole numbers: 0, or a part's number.")
        names = [os.fsdecode(n) if isinstance(n, bytes) else str(n) for n in files.tolist()]
        self.masks = masks[match_names(names, images, path)]

    def fingerprint(self) -> str:
        digest = hashlib.sha256(str(self.masks.shape).encode())
        for mask in self.pixels():
            digest.update(mask.tobytes())
        return digest.hexdigest()[:16]

    def values(self) -> set[int]:
        return {value for mask in self.pixels() for value in np.unique(mask).tolist()}

    def pixels(self) -> Iterator[np.ndarray]:
        return (mask.astype("<i4") for mask in self.masks)


class MaskFolder(OwnMasks):
    def __init__(self, path: Path, images: ImageSet) -> None:
        super().__init__(path, images)
        names = [os.fsdecode(name) for name in listing_of(path).names]
        names = [name for name in names if name.lower().endswith(".png")]
        if not names:
            raise FeatmixError(f"mining.masks={path} holds neither PNGs nor a {MASKS_FILE}.")
        self.files = [path / names[row] for row in match_names(names, images, path)]
        self.by_index = False

    def fingerprint(self) -> str:
        digest = hashlib.sha256()
        for file in self.files:
            try:
                digest.update(hashlib.sha256(file.read_bytes()).digest())
            except OSError as error:
                raise FeatmixError(f"Cannot read the mask {file}: {error.strerror}.") from error
        return digest.hexdigest()[:16]

    def values(self) -> set[int]:
        palette: set[tuple[int, int]] = set()
        others: set[int] = set()
        for file, image in zip(self.files, self._decoded(), strict=True):
            if image.mode == "P":
                palette |= palette_in_use(image)
            elif len(values := np.unique(pixel_values(image))) <= 256:
                others.update(values.tolist())
            else:
                raise FeatmixError(
                    f"{file} has {len(values):,} colours. Is it a photo, not a mask?"
                )
        # Beside files in other modes, a palette's indices are labels only if those hold numbers.
        indices = {0, *dict(palette)}
        shares_colours = bool((others - indices) & {colour for _, colour in palette})
        self.by_index = indices_are_labels(palette) and not shares_colours
        return others | {index if self.by_index else colour for index, colour in palette}

    def pixels(self) -> Iterator[np.ndarray]:
        return (pixel_values(mask, self.by_index and mask.mode == "P") for mask in self._decoded())

    def _decoded(self) -> Iterator[Image.Image]:
        for file in self.files:
            with opened(file) as image:
                upright = ImageOps.exif_transpose(image)
            yield upright


def match_names(names: Sequence[str], images: ImageSet, source: Path) -> list[int]:
    """Return the row of each image's mask, whose name is the longest end of the image's path.

    The name may have the image's suffix or none, or `.png` after that suffix or in its place.
    """
    rows: dict[str, int] = {}
    for row, name in enumerate(map(_normalised, names)):
        if rows.setdefault(name, row) != row:
            raise FeatmixError(f"{source} has two masks named {name}.")
    parts: Sequence[ImageSet] = images.files() or [images]
    paths = [
        str(part.path(index)) if isinstance(part, FileImages) else part.name(index)
        for part in parts
        for index in range(len(part))
    ]
    found = [next((rows[n] for n in _mask_names(path) if n in rows), -1) for path in paths]
    if missing := [index for index, row in enumerate(found) if row < 0]:
        raise FeatmixError(
            f"{source} has no mask for {len(missing):,} of the {len(images):,} training images, "
            f"such as {images.name(missing[0])}. A mask is named as its image is; these have names "
            f"such as {names[0]}."
        )
    owners: dict[int, str] = {}
    for path, row in zip(paths, found, strict=True):
        if owners.setdefault(row, path) != path:
            raise FeatmixError(
                f"The mask {names[row]} in {source} fits both {owners[row]} and {path}. Name each "
                "mask by its image's folder and whole name."
            )
    return found


def _mask_names(path: str) -> Iterator[str]:
    steps = _normalised(path).split("/")
    for start in range(len(steps)):
        end = "/".join(steps[start:])
        stem = end.removesuffix(Path(end).suffix)
        yield from (end, f"{end}.png", f"{stem}.png", stem)


def _normalised(name: str) -> str:
    name = unicodedata.normalize("NFC", name).replace("\\", "/").removeprefix("./")
    return re.sub(r"(\.[A-Za-z]+)+$", lambda suffixes: suffixes[0].lower(), name)


def pixel_values(image: Image.Image, by_index: bool = False) -> np.ndarray:
    """Return (H, W): a grey pixel's level, a code for any other colour, and 0 if transparent.

    Colours sort by blue, then green, then red, which is the order of VOC's palette.
    """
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
    """Return each index that a palette image uses, with its colour's value."""
    indices = np.unique(np.asarray(image))
    swatch = image.crop((0, 0, len(indices), 1))
    swatch.putdata(indices.tolist())
    return set(zip(indices.tolist(), pixel_values(swatch)[0].tolist(), strict=True))


def indices_are_labels(palette: set[tuple[int, int]]) -> bool:
    """Return True if the files, whose pairs of index and colour are given, share one palette.

    A PNG optimiser gives each file an order of its own, and then only the colours are labels.
    """
    colours = dict(palette)
    black = [index for index, colour in palette if colour == 0]
    return len(colours) == len(palette) and (not black or 0 in black)


def attribute_numbers(values: Iterable[int], k: int, source: str) -> dict[int, int]:
    """Map each value that occurs in any mask to 0 for none, or to j + 1 for attribute j."""
    parts = sorted(set(values) - {0})
    numbers = [value for value in parts if value != VOID or k == VOID]
    if numbers and numbers[0] > 0 and numbers[-1] == k:
        return {0: 0, VOID: 0} | {number: number for number in numbers}
    if numbers and numbers == list(range(1, len(numbers) + 1)):
        parts = numbers
    if not parts:
        raise FeatmixError(f"The masks in {source} are all empty: black, 0 or transparent.")
    if len(parts) != k or parts[0] < 0:
        shown = ", ".join(map(in_words, parts[:SHOWN_VALUES]))
        if len(parts) > SHOWN_VALUES:
            shown += ", …"
        raise FeatmixError(
            f"The masks in {source} have {len(parts):,} values beside 0 ({shown}), but "
            f"aug.attribute_mix.k={k}. Set k to the number of parts. The background must be 0, "
            "black or transparent, and edges must not be smoothed."
        )
    return {0: 0} | {value: number for number, value in enumerate(parts, 1)}


def in_words(value: int) -> str:
    return f"#{(value - COLOUR).to_bytes(3, 'little').hex()}" if value >= COLOUR else str(value)
