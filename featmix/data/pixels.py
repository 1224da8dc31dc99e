"""From an image in any of Pillow's modes to 8-bit RGB."""

import io
from contextlib import suppress
from functools import lru_cache

import numpy as np
from PIL import Image, ImageCms, ImageOps

# A profile that moves no colour by more levels than this is sRGB under another name.
SRGB_TOLERANCE = 3
# An image that spans fewer levels than this, out of 256, looks blank.
LEAST_SPREAD = 16


def stored_rgb(image: Image.Image) -> Image.Image:
    """As torchvision reads it: without orientation, transparency or colour profile."""
    if image.mode == "RGB":
        return image
    image = _eight_bits(image)
    image.info.pop("transparency", None)
    return image.convert("RGB")


def shown_rgb(image: Image.Image) -> Image.Image:
    """As a viewer shows it: upright, in sRGB, and on a background. It may change `image`."""
    with suppress(Exception):  # viewers pass over damaged EXIF data too
        ImageOps.exif_transpose(image, in_place=True)
    transform = srgb_transform(image)
    image = _eight_bits(image)
    alpha = image.convert("RGBA").getchannel("A") if image.has_transparency_data else None
    if transform:
        image.info.pop("transparency", None)
        image = transform.apply(image.convert(_colour_mode(image)))
    rgb = stored_rgb(image)
    if alpha is None:
        return rgb
    rgb.putalpha(alpha)
    return flattened(rgb)


def flattened(rgba: Image.Image) -> Image.Image:
    """On white; or on black, if it shows only there, as white strokes do."""
    on_white = laid_on(rgba, "white")
    if is_blank(on_white) and not is_blank(on_black := laid_on(rgba, "black")):
        return on_black
    return on_white


def laid_on(rgba: Image.Image, colour: str) -> Image.Image:
    background = Image.new("RGB", rgba.size, colour)
    background.paste(rgba, mask=rgba)
    return background


def is_blank(image: Image.Image) -> bool:
    return bool(np.ptp(np.array(image.getextrema()), axis=1).max() < LEAST_SPREAD)


def srgb_transform(image: Image.Image) -> ImageCms.ImageCmsTransform | None:
    """From its colour profile to sRGB. None where that would change nothing."""
    profile = image.info.get("icc_profile")
    return _srgb_transform(profile, _colour_mode(image)) if isinstance(profile, bytes) else None


@lru_cache(maxsize=64)
def _srgb_transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    try:
        transform = ImageCms.buildTransform(
            ImageCms.ImageCmsProfile(io.BytesIO(profile)),
            ImageCms.createProfile("sRGB"),
            mode,
            "RGB",
        )
    except (OSError, ImageCms.PyCMSError):  # damaged, or for other channels: viewers ignore it
        return None
    grid = np.indices((6, 6, 6), dtype=np.uint8).reshape(3, 1, -1).T * np.uint8(51)
    probe = Image.fromarray(grid).convert(mode)
    moved = np.asarray(transform.apply(probe), dtype=int) - np.asarray(probe.convert("RGB"))
    return transform if np.abs(moved).max() > SRGB_TOLERANCE else None


def _colour_mode(image: Image.Image) -> str:
    if image.mode == "CMYK":
        return "CMYK"
    return "L" if image.mode.startswith(("1", "L", "I", "F")) and image.mode != "LAB" else "RGB"


def _eight_bits(image: Image.Image) -> Image.Image:
    """Pillow's own conversion clips, which turns a 16-bit image white and a float one black."""
    if not image.mode.startswith(("I", "F")):
        return image
    samples = np.asarray(image)
    if image.mode.startswith("I;16") or (image.mode == "I" and image.format in ("PNG", "PPM")):
        levels = samples >> 8
    elif image.mode == "I":
        raise ValueError("its samples are signed or 32-bit, with no fixed range; save 8 or 16 bits")
    else:
        levels = np.rint(255 * samples)
        if not 0 <= levels.min() <= levels.max() <= 255:
            raise ValueError(
                f"its float samples run from {samples.min():g} to {samples.max():g}, with no "
                "fixed range; save them from 0 to 1, or as 8 or 16 bits"
            )
    grey = Image.fromarray(levels.astype(np.uint8))
    if "transparency" in image.info:
        grey.putalpha(Image.fromarray(samples != image.info["transparency"]))
    return grey
