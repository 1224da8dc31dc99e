"""The image files of a folder tree, in an order that is the same on every file system.

Listings are cached between runs, so that ImageNet's 1.28 million files are visited once.
"""

import os
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from featmix.data.cache import SETTLED_AFTER_NS, file_stamp, file_stamps, load_arrays, store_arrays
from featmix.data.threads import in_threads
from featmix.errors import FeatmixError

# Raise the number when a tree would be listed differently.
CACHE_KIND = "listings-3"
# Rewriting a file does not change its folder's dates, so this many sizes are checked again.
SPOT_CHECKS = 5000

USUAL_SUFFIXES = frozenset(
    "jpg jpeg jpe jfif png bmp gif tif tiff webp ppm pgm pbm pnm jp2 avif heic heif".split()  # noqa: SIM905
)
# These files are listed too, so that they cause an error instead of being skipped.
UNREADABLE_SUFFIXES = {
    suffix: kind
    for kind, suffixes in {
        "camera RAW": "3fr arw cr2 cr3 crw dng nef nrw orf pef raf raw rw2 srw",
        "DICOM": "dcm dicom",
        "NIfTI": "nii",
        "HDR images": "exr hdr",
        "vector graphics": "svg eps emf wmf",
        "whole-slide images": "svs ndpi",
    }.items()
    for suffix in suffixes.split()
}
IMAGE_SUFFIXES = USUAL_SUFFIXES.union(
    UNREADABLE_SUFFIXES,
    "apng avifs blp dds dib fits hif icns ico j2c j2k jpc jpf jpx jxl mpo pcx".split(),  # noqa: SIM905
    "pfm pjpeg psd qoi ras sgi tga xbm xpm".split(),  # noqa: SIM905
)
# These files often lie beside images, and are left out without a warning.
COMPANION_SUFFIXES = frozenset(
    "txt xml json csv md yaml html db ini identifier sh py ipynb mat tar zip".split()  # noqa: SIM905
)
SYSTEM_NAMES = frozenset(
    {"__MACOSX", "__pycache__", "@eaDir", "lost+found", "$RECYCLE.BIN", "System Volume Information"}
)

_trust_cache = ContextVar("trust_cache", default=True)


class Listing(NamedTuple):
    """Paths are relative to the root, and held as bytes in arrays."""

    folders: np.ndarray  # (F,) every folder, sorted; the root is b""
    stamps: np.ndarray  # (F, 2) each folder's dates when it was read
    counts: np.ndarray  # (F,) the number of images directly in each folder
    names: np.ndarray  # (N,) the images, folder by folder
    sizes: np.ndarray  # (N,) in bytes, or MISSING
    skipped: np.ndarray  # the other files, except for the usual companions of images

    def folder_names(self) -> list[str]:
        return [os.fsdecode(folder) for folder in self.folders]


def is_junk(name: str) -> bool:
    return name.startswith(".") or name in SYSTEM_NAMES


def suffix_of(name: str) -> str:
    return name.rpartition(".")[2].lower()


def pack(names: Iterable[str] | np.ndarray) -> np.ndarray:
    """Return the names as bytes in one array.

    Reading a list of strings writes their reference counts, so a forked worker would copy the list.
    """
    if isinstance(names, np.ndarray) and names.dtype.kind == "S":
        return names
    return np.array([os.fsencode(name) for name in names], dtype=np.bytes_)


def spread(count: int, limit: int) -> np.ndarray:
    """Return at most `limit` indices, evenly spread over `range(count)`."""
    taken = min(count, limit)
    return np.arange(taken) * count // max(taken, 1)


def skipped_notes(root: Path, listing: Listing) -> list[str]:
    if not len(listing.skipped):
        return []
    example = root / os.fsdecode(listing.skipped[0])
    is_image = suffix_of(example.name) in IMAGE_SUFFIXES
    why = "beside an image of the same name" if is_image else "without an image suffix"
    return [f"Left out {len(listing.skipped):,} files {why}, such as {example}."]


def listing_of(root: Path) -> Listing:
    """Return `scan(root)`, from the cache if the tree has not changed."""
    stored = load_arrays(CACHE_KIND, root) if _trust_cache.get() else {}
    with suppress(OSError):  # A folder may have been removed.
        if stored and _is_current(root, listing := Listing(**stored)):
            return listing
    began, listing = time.time_ns(), scan(root)
    # A folder that has only just changed gets dates that never match, so it is listed again.
    changed = listing.stamps[:, :1]
    is_recent = (changed > began - SETTLED_AFTER_NS) & (changed <= time.time_ns())
    stamps = np.where(is_recent, -1, listing.stamps)
    store_arrays(CACHE_KIND, root, **listing._replace(stamps=stamps)._asdict())
    return listing


@contextmanager
def rebuilding() -> Iterator[None]:
    """Within this block, every tree is listed again, and its cached listing is replaced."""
    token = _trust_cache.set(False)
    try:
        yield
    finally:
        _trust_cache.reset(token)


def _is_current(root: Path, listing: Listing) -> bool:
    stamps = [_folder_stamp(root / folder) for folder in listing.folder_names()]
    if not np.array_equal(stamps, listing.stamps):
        return False
    # Missing or empty files are the ones most likely to have been repaired in place.
    invalid = np.flatnonzero(listing.sizes <= 0)
    checked = np.union1d(spread(len(listing.names), SPOT_CHECKS), invalid)
    return np.array_equal(file_stamps(root, listing.names[checked])[:, 0], listing.sizes[checked])


def _folder_stamp(folder: Path) -> tuple[int, int]:
    """Adding, removing or renaming an entry changes both dates. rsync and tar reset the first."""
    status = folder.stat()
    return status.st_mtime_ns, status.st_ctime_ns


def scan(root: Path) -> Listing:
    found: dict[str, Listing] = {}
    level = [""]
    while level:
        read = list(in_threads(partial(_read_folder, root), level, title=f"Listing {root}"))
        found.update(zip(level, (listing for listing, _ in read), strict=True))
        level = [subfolder for _, subfolders in read for subfolder in subfolders]
    listings = [found[name] for name in sorted(found, key=lambda name: name.split("/"))]
    return Listing(*map(np.concatenate, zip(*listings, strict=True)))


def _read_folder(root: Path, relative: str) -> tuple[Listing, list[str]]:
    """Return the listing of one folder's own files, and its subfolders."""
    folder, prefix = root / relative, f"{relative}/" if relative else ""
    sizes, skipped, subfolders = {}, [], []

    @cache
    def usual_stems() -> set[str]:
        parts = (entry.name.rpartition(".") for entry in entries)
        return {stem for stem, _, suffix in parts if suffix.lower() in USUAL_SUFFIXES}

    def is_image(name: str) -> bool:
        # A rarer format beside a usual one, such as RAW beside JPEG, is the same image again.
        stem, _, suffix = name.rpartition(".")
        return suffix.lower() in USUAL_SUFFIXES or (
            suffix.lower() in IMAGE_SUFFIXES and stem not in usual_stems()
        )

    try:
        stamp = _folder_stamp(folder)
        with os.scandir(folder) as unsorted:
            entries = sorted(unsorted, key=lambda entry: entry.name)
        for entry in entries:
            if is_junk(entry.name):
                continue
            if entry.is_dir():
                if not (entry.is_symlink() and _leads_back(root, prefix + entry.name)):
                    subfolders.append(prefix + entry.name)
            elif is_image(entry.name):
                sizes[prefix + entry.name] = file_stamp(entry.path)[0]
            elif suffix_of(entry.name) not in COMPANION_SUFFIXES:
                if entry.is_symlink() and not Path(entry).exists():
                    # The link may stand for a whole class, on a disk that is not mounted.
                    raise FeatmixError(f"The link {entry.path} leads nowhere. Repair or remove it.")
                skipped.append(prefix + entry.name)
    except OSError as error:
        raise FeatmixError(f"Cannot list {folder}: {error.strerror}.") from error
    listing = Listing(
        folders=pack([relative]),
        stamps=np.array([stamp], dtype=np.int64),
        counts=np.array([len(sizes)], dtype=np.int64),
        names=pack(sizes),
        sizes=np.fromiter(sizes.values(), np.int64),
        skipped=pack(skipped),
    )
    return listing, subfolders


def _leads_back(root: Path, link: str) -> bool:
    """Return True if the link's target contains a folder that was passed on the way to the link."""
    target = (root / link).resolve()
    return any((root / passed).resolve().is_relative_to(target) for passed in Path(link).parents)
