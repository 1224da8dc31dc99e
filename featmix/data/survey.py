"""One look at each of the user's own image files, before training."""

from contextlib import suppress
from enum import IntFlag

from PIL import ExifTags, Image

from featmix.data.decode import UnreadableImage, decode, opened
from featmix.data.file_cache import UNKNOWN
from featmix.data.pixels import is_blank, laid_on, shown_rgb, srgb_transform, stored_rgb

# Raise it when a file would get other findings.
FORMAT = 1


class Finding(IntFlag):
    """None is set for an unreadable file, so the cache never remembers one."""

    READABLE = 1
    ALTERED = 2  # a viewer shows other pixels than those stored
    SIDEWAYS = 4  # its width and height change places
    ON_BLACK = 8
    INVISIBLE = 16
    NARROW_RANGE = 32


# What to tell the owner of such an image.
REMARKS = {
    Finding.ON_BLACK: "white on a transparent background, so laid on black and not on white",
    Finding.INVISIBLE: "blank, since the content is transparent; save without transparency",
    Finding.NARROW_RANGE: "blank in 8 bits, since little of the 16-bit or float range is used; "
    "scale the samples to the whole range",
}


def survey(path: str, thorough: bool) -> int:
    """A file's findings. Unless `thorough`, the header of an ordinary image is taken on trust."""
    try:
        with opened(path) as image:
            # Pillow drops the low byte of 16-bit colour itself, and only its raw mode tells.
            is_wide = image.mode.startswith(("I", "F")) or ";16" in str(image.tile)
            has_alpha = image.has_transparency_data
            if not (is_wide or has_alpha) and (findings := _at_a_glance(image, thorough)):
                return findings
            rgba = image.convert("RGBA") if has_alpha else None
            vanishes = rgba is not None and not is_blank(rgba) and is_blank(laid_on(rgba, "white"))
        shown, stored = decode(path), decode(path, as_stored=True)
    except UnreadableImage:
        return UNKNOWN
    findings = Finding.READABLE
    if shown.size != stored.size:
        findings |= Finding.ALTERED | Finding.SIDEWAYS
    elif shown.tobytes() != stored.tobytes():
        findings |= Finding.ALTERED
    if not is_blank(shown):
        return findings | Finding.ON_BLACK if vanishes else findings
    if vanishes:
        return findings | Finding.INVISIBLE
    return findings | Finding.NARROW_RANGE if is_wide else findings


def _at_a_glance(image: Image.Image, thorough: bool) -> Finding | None:
    """Of an opaque 8-bit image, without decoding a photograph whole. None if that is needed."""
    orientation, is_square = _orientation(image), image.width == image.height
    image.draft(None, (1, 1))  # a JPEG is then read to its end, but at an eighth of its size
    if thorough:
        image.load()
    if orientation == 1 and not srgb_transform(image):
        return Finding.READABLE
    if image.format not in ("JPEG", "MPO"):
        return None
    if orientation in (5, 6, 7, 8) and not is_square:
        return Finding.READABLE | Finding.ALTERED | Finding.SIDEWAYS
    stored = stored_rgb(image).tobytes()
    return None if shown_rgb(image).tobytes() == stored else Finding.READABLE | Finding.ALTERED


def _orientation(image: Image.Image) -> object:
    if image.format == "PNG":  # its EXIF data may follow the pixels, whose damage must not be lost
        image.load()
    with suppress(Exception):
        return image.getexif().get(ExifTags.Base.Orientation, 1)
    return 1
