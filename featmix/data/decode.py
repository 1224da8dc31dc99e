"""An image file as RGB pixels, whatever its name claims."""

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from PIL import Image, UnidentifiedImageError

from featmix.data.samples import Unreadable

MAX_PIXELS = 250_000_000
FORMATS = ("JPEG", "PNG", "BMP", "GIF", "PPM", "TIFF", "WEBP", "JPEG2000")

# Pillow's own limit lies below a 200-megapixel photograph, and it only warns at first.
if Image.MAX_IMAGE_PIXELS is not None:
    Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, MAX_PIXELS)
warnings.filterwarnings("error", category=Image.DecompressionBombWarning)


class UnreadableImage(Unreadable):
    noun = "image"


def decode(path: str | Path) -> Image.Image:
    """The stored pixels. As in torchvision, EXIF orientation and transparency are ignored."""
    with _opened(path) as image:
        image.load()
        return image if image.mode == "RGB" else _to_rgb(image)


def stored_size(path: str | Path) -> tuple[int, int]:
    """Width and height, from the header alone."""
    with _opened(path) as image:
        return image.size


@contextmanager
def _opened(path: str | Path) -> Iterator[Image.Image]:
    try:
        # Given a path, Pillow would map some formats into memory and keep others open.
        with open(path, "rb") as file:  # noqa: PTH123
            image = Image.open(file, formats=FORMATS)
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            yield image
    except Exception as error:  # Pillow's decoders raise many kinds on damaged files.
        raise UnreadableImage.at(path, _reason(path, error)) from error


def _reason(path: str | Path, error: Exception) -> str:
    if isinstance(error, Image.DecompressionBombError | Image.DecompressionBombWarning):
        return f"it is above the limit of {MAX_PIXELS:,} pixels"
    if isinstance(error, FileNotFoundError):
        return "it is missing"
    if isinstance(error, UnidentifiedImageError):
        if os.path.getsize(path) == 0:  # noqa: PTH202
            return "it is empty"
        return f"it is damaged, or none of {', '.join(FORMATS)}"
    return getattr(error, "strerror", None) or str(error) or type(error).__name__


def _to_rgb(image: Image.Image) -> Image.Image:
    # Pillow's conversion clips wide samples at 255, which turns a 16-bit image white.
    if image.mode.startswith("I;16") or (image.mode == "I" and image.format in ("PNG", "PPM")):
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    elif image.mode in ("I", "F"):
        raise ValueError("its samples are signed or 32-bit, with no fixed range; save 8 or 16 bits")
    image.info.pop("transparency", None)
    return image.convert("RGB")
