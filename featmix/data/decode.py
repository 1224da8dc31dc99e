"""From an image file, in any format and any of Pillow's modes, to 8-bit RGB."""

import io
import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from enum import IntFlag
from functools import cache, lru_cache
from importlib import import_module
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageCms, ImageFile, ImageOps, UnidentifiedImageError

from featmix.data.listing import UNREADABLE_SUFFIXES, suffix_of
from featmix.data.samples import content_digest, naming_file

MAX_PIXELS = 250_000_000
# Pillow only recognises these formats, or would run another program on the file.
NOT_READ = {"BUFR", "EPS", "GRIB", "HDF5", "IPTC", "MPEG", "WMF"}
# By Pillow's name for a format: how its files begin, and the package that reads them.
NEEDS_PACKAGE = {
    "HEIF": (rb"....ftyp(hei|hev|mif1)", "pillow-heif"),
    "JXL": (rb"\xff\n|....JXL ", "pillow-jxl-plugin"),
    "AVIF": (rb"....ftypavi", "--upgrade pillow"),
}
# A colour profile that moves no colour by more levels than this is sRGB under another name.
SRGB_TOLERANCE = 3
# An image that spans fewer levels than this, out of 256, looks blank.
MIN_SPREAD = 16
# These tags mark a GeoTIFF, whose fourth band is a measurement, such as near-infrared.
GEOTIFF_TAGS = (33550, 33922, 34264, 34735)
# A deep image has more than 8 bits. Its range leaves out this fraction of its values at each end,
# so that hot pixels do not count.
OUTLIERS = 0.001

# The values of a deep image that become black and white. None is its format's whole range.
PixelRange = Sequence[float] | None

# Pillow's own limit is below a 200-megapixel photograph, and at first it only warns.
if Image.MAX_IMAGE_PIXELS is not None:
    Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, MAX_PIXELS)
warnings.filterwarnings("error", category=Image.DecompressionBombWarning)


class Decoding(NamedTuple):
    """How an image file becomes pixels. Call it on an open file."""

    # Official sets are read as torchvision reads them, and all others as a viewer shows them.
    as_stored: bool = False
    # This many rows are cut off the bottom of every image.
    cut_bottom: int = 0
    pixel_range: PixelRange = None

    def __call__(self, file: BinaryIO) -> Image.Image:
        with _pillow_image(file) as image:
            image.load()
        return self.convert(image)

    def convert(self, image: Image.Image) -> Image.Image:
        """Return the image in RGB. The argument may be changed."""
        image = (_stored_rgb if self.as_stored else _shown_rgb)(image, self.pixel_range)
        return image.crop((0, 0, *self.size_after_cut(*image.size))) if self.cut_bottom else image

    def size_after_cut(self, width: int, height: int) -> tuple[int, int]:
        if height <= self.cut_bottom:
            raise ValueError(f"nothing is left without its bottom {self.cut_bottom} rows")
        return width, height - self.cut_bottom

    def __str__(self) -> str:
        way = "as a viewer shows them"
        if self.as_stored:
            way = "as torchvision reads them, without orientation, transparency or colour profile"
        return f"{way}, and lose their bottom {self.cut_bottom} rows" if self.cut_bottom else way


def decode(
    path: str | Path, as_stored: bool = False, pixel_range: PixelRange = None
) -> Image.Image:
    with opened(path) as image:
        image.load()
        return Decoding(as_stored, 0, pixel_range).convert(image)


@contextmanager
def opened(path: str | Path) -> Iterator[ImageFile.ImageFile]:
    """Open an image without decoding it. Any error within the block names the file."""
    # Given a path, Pillow would map some formats into memory and keep others open.
    with naming_file(path), Path(path).open("rb") as file, _pillow_image(file) as image:
        yield image


def stored_size(file: BinaryIO) -> tuple[int, int]:
    """Return the width and height, from the header alone."""
    with _pillow_image(file) as image:
        return image.size


@contextmanager
def _pillow_image(file: BinaryIO) -> Iterator[ImageFile.ImageFile]:
    """Open an image by its content, whichever format its name claims."""
    # Pillow would take many RAW files for TIFF, and return their thumbnail.
    if kind := UNREADABLE_SUFFIXES.get(suffix_of(str(getattr(file, "name", "")))):
        raise ValueError(f"Pillow does not read {kind}; save it as PNG or JPEG")
    try:
        image = Image.open(file, formats=_formats())
        if image.width * image.height > MAX_PIXELS:
            raise Image.DecompressionBombError
        yield image
    except (Image.DecompressionBombError, Image.DecompressionBombWarning) as error:
        raise ValueError(f"it is above the limit of {MAX_PIXELS:,} pixels") from error
    except UnidentifiedImageError as error:
        file.seek(0)
        raise ValueError(_why_unidentified(file.read(132))) from error


@cache
def _formats() -> tuple[str, ...]:
    """Return the formats of Pillow and its installed plugins, the usual ones first."""
    Image.init()
    with suppress(ImportError):
        import_module("pillow_heif").register_heif_opener()
    with suppress(ImportError):
        import_module("pillow_jxl")
    return tuple(name for name in dict.fromkeys(["JPEG", "PNG", *Image.ID]) if name not in NOT_READ)


def _why_unidentified(head: bytes) -> str:
    if not head:
        return "it is empty"
    for name, (signature, package) in NEEDS_PACKAGE.items():
        if re.match(signature, head, re.DOTALL) and name not in _formats():
            return f"it is {name}, which needs `pip install {package}`"
    if head[128:] == b"DICM":
        return "Pillow does not read DICOM; save it as PNG or JPEG"
    return "it is damaged, or in no format that Pillow reads"


class Finding(IntFlag):
    """What `inspect_image` may find in a file."""

    ALTERED = 1  # A viewer shows other pixels than those stored.
    SIDEWAYS = 2  # A viewer swaps the width and the height.
    FOURTH_BAND = 4  # The alpha channel is a measurement.
    DEEP = 8  # The image is grey, with more than 8 bits.
    DEEP_COLOUR = 16  # The image has 16-bit colour, of which Pillow keeps only the high byte.
    OUT_OF_RANGE = 32  # A value is outside the format's range, as a float above 1 is.


def inspect_image(file: BinaryIO) -> tuple[int, int, tuple[float, float], float]:
    """Return the pixels' digest, the findings, a deep image's range, and its format's maximum."""
    with _pillow_image(file) as image:
        is_deep_colour = ";16" in str(image.tile) and image.format in ("PNG", "TIFF")
        image.load()
    digest, findings, used, white = pixel_digest(image), Finding(0), (0.0, 0.0), 0.0
    if is_deep(image):
        findings, used, white = Finding.DEEP, _used_range(image), _full_range(image)[1]
        if (values := np.asarray(image)).min() < 0 or values.max() > white:
            findings |= Finding.OUT_OF_RANGE
    elif is_deep_colour:
        darkest, brightest = _used_range(image.convert("RGB"))
        findings, used, white = Finding.DEEP_COLOUR, (257 * darkest, 257 * brightest), 65535
    if _has_fourth_band(image):
        findings |= Finding.FOURTH_BAND
    if not _is_plain(image):
        stored, shown = _stored_rgb(image.copy(), used), _shown_rgb(image, used)
        if shown.size != stored.size:
            findings |= Finding.ALTERED | Finding.SIDEWAYS
        elif shown.tobytes() != stored.tobytes():
            findings |= Finding.ALTERED
    return digest, findings, used, white


def _is_plain(image: Image.Image) -> bool:
    """Return True if a viewer must show the stored pixels, as it does for most photographs."""
    if image.mode not in ("RGB", "L") or image.has_transparency_data or _srgb_transform_of(image):
        return False
    with suppress(Exception):  # The EXIF data may be damaged.
        return image.getexif().get(ExifTags.Base.Orientation, 1) == 1
    return False


def pixel_digest(image: Image.Image) -> int:
    """Return a digest of the stored pixels, which ignores the file's format and metadata."""
    if is_deep(image):
        pixels = np.asarray(image, np.float32).tobytes()
    elif image.has_transparency_data and np.asarray(image.convert("RGBA"))[..., 3].min() < 255:
        pixels = image.convert("RGBA").tobytes()
    else:
        pixels = (image if image.mode == "RGB" else image.convert("RGB")).tobytes()
    return content_digest(str(image.size).encode() + pixels)


def _stored_rgb(image: Image.Image, pixel_range: PixelRange = None) -> Image.Image:
    """Convert as torchvision does: without orientation, transparency or colour profile."""
    if image.mode == "RGB":
        return image
    image = _eight_bits(image, pixel_range)
    image.info.pop("transparency", None)
    return image.convert("RGB")


def _shown_rgb(image: Image.Image, pixel_range: PixelRange = None) -> Image.Image:
    """Convert as a viewer does: upright, in sRGB, and on a background."""
    is_transparent = image.has_transparency_data and not _has_fourth_band(image)
    with suppress(Exception):  # Viewers ignore damaged EXIF data too.
        ImageOps.exif_transpose(image, in_place=True)
    transform = _srgb_transform_of(image)
    image = _eight_bits(image, pixel_range)
    alpha = image.convert("RGBA").getchannel("A") if is_transparent else None
    if transform:
        image.info.pop("transparency", None)
        image = transform.apply(image.convert(_colour_mode(image)))
    rgb = _stored_rgb(image)
    if alpha is None:
        return rgb
    rgb.putalpha(alpha)
    return flattened(rgb)


def _has_fourth_band(image: Image.Image) -> bool:
    """Return True if the alpha channel is a measurement. As transparency it would erase the image.

    In an image with real transparency, a good part of the visible pixels is opaque.
    """
    if image.mode not in ("RGBA", "LA"):
        return False
    counts = image.getchannel("A").histogram()
    if counts[255] == image.width * image.height:
        return False
    if any(tag in getattr(image, "tag_v2", ()) for tag in GEOTIFF_TAGS):
        return True
    return sum(counts[250:]) <= 0.01 * sum(counts[1:]) and not _is_blank(image.convert("RGB"))


def flattened(rgba: Image.Image) -> Image.Image:
    """Lay the image on white, or on black if it shows only there, as white strokes do."""

    def laid_on(colour: str) -> Image.Image:
        background = Image.new("RGB", rgba.size, colour)
        background.paste(rgba, mask=rgba)
        return background

    on_white = laid_on("white")
    if _is_blank(on_white) and not _is_blank(on_black := laid_on("black")):
        return on_black
    return on_white


def _is_blank(image: Image.Image) -> bool:
    return bool(np.ptp(np.array(image.getextrema()), axis=1).max() < MIN_SPREAD)


def _srgb_transform_of(image: Image.Image) -> ImageCms.ImageCmsTransform | None:
    """Return the transform from its colour profile to sRGB, or None if nothing would change."""
    profile = image.info.get("icc_profile")
    return _srgb_transform(profile, _colour_mode(image)) if isinstance(profile, bytes) else None


@lru_cache(maxsize=64)
def _srgb_transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    try:
        source, srgb = ImageCms.ImageCmsProfile(io.BytesIO(profile)), ImageCms.createProfile("sRGB")
        transform = ImageCms.buildTransform(source, srgb, mode, "RGB")
    except (OSError, ImageCms.PyCMSError):  # Viewers ignore a damaged or unsuitable profile too.
        return None
    grid = np.indices((6, 6, 6), dtype=np.uint8).reshape(3, 1, -1).T * np.uint8(51)
    probe = Image.fromarray(grid).convert(mode)
    moved = np.asarray(transform.apply(probe), dtype=int) - np.asarray(probe.convert("RGB"))
    return transform if np.abs(moved).max() > SRGB_TOLERANCE else None


def _colour_mode(image: Image.Image) -> str:
    if image.mode == "CMYK":
        return "CMYK"
    return "L" if image.mode.startswith(("1", "L", "I", "F")) and image.mode != "LAB" else "RGB"


def is_deep(image: Image.Image) -> bool:
    return image.mode.startswith(("I", "F"))


def _full_range(image: Image.Image) -> tuple[float, float]:
    # Pillow opens some 16-bit files as 32-bit integers.
    return (0, 1) if image.mode == "F" else (0, 65535)


def _used_range(image: Image.Image) -> tuple[float, float]:
    values = np.asarray(image)
    low, high = np.quantile(values, [OUTLIERS, 1 - OUTLIERS], method="nearest").tolist()
    return (low, high) if low < high else (float(values.min()), float(values.max()))


def _eight_bits(image: Image.Image, pixel_range: PixelRange) -> Image.Image:
    """Pillow's own conversion clips, which turns a 16-bit image white and a float image black."""
    if not is_deep(image):
        return image
    values = np.asarray(image)
    if not np.isfinite(values).all():
        raise ValueError("some of its values are not finite")
    low, high = pixel_range or _full_range(image)
    if pixel_range is None and image.mode != "F":
        levels = values >> 8
    else:
        levels = np.rint((values.astype(np.float32) - low) * (255 / (high - low or 1)))
    if pixel_range is None and not 0 <= levels.min() <= levels.max() <= 255:
        raise ValueError(
            f"its values run from {values.min():g} to {values.max():g}, and the network's images "
            f"had {low:g} to {high:g}; scale it, or set dataset.pixel_range"
        )
    grey = Image.fromarray(levels.clip(0, 255).astype(np.uint8))
    if "transparency" in image.info:
        grey.putalpha(Image.fromarray(values != image.info["transparency"]))
    return grey
