"""One look at each of the user's own image files, before training."""

from contextlib import suppress
from enum import IntFlag

from PIL import ExifTags, Image

from featmix.data.decode import UnreadableImage, decode, opened
from featmix.data.file_cache import UNKNOWN
from featmix.data.pixels import is_blank, laid_on, srgb_transform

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
            if not (is_wide or has_alpha or srgb_transform(image) or _is_turned(image)):
                if thorough:
                    image.draft(
                        None, (1, 1)
                    )  # a JPEG is read to its end, but at an eighth of its size
                    image.load()
                return Finding.READABLE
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


def _is_turned(image: Image.Image) -> bool:
    if image.format == "PNG":  # its EXIF data may follow the pixels, whose damage must not be lost
        image.load()
    with suppress(Exception):
        return image.getexif().get(ExifTags.Base.Orientation, 1) != 1
    return False
