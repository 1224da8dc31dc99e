"""The image files of a folder tree, in an order that is the same on every file system."""

import os
import stat
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from featmix import console
from featmix.data.threads import batches, in_threads
from featmix.errors import FeatmixError

MISSING = -1  # in place of a file's size

USUAL_SUFFIXES = frozenset(
    "jpg jpeg jpe jfif png bmp gif tif tiff webp ppm pgm pbm pnm jp2 avif heic heif".split()  # noqa: SIM905
)
# These are listed all the same, to be refused and not skipped.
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
# Files that often lie beside images, and are left out without a word.
COMPANION_SUFFIXES = frozenset(
    "txt xml json csv md yaml html db ini identifier sh py ipynb mat tar zip".split()  # noqa: SIM905
)
SYSTEM_NAMES = frozenset(
    {"__MACOSX", "__pycache__", "@eaDir", "lost+found", "$RECYCLE.BIN", "System Volume Information"}
)


@dataclass
class Listing:
    """Paths are relative to the root and held as bytes in arrays, not as Python objects."""

    folders: np.ndarray  # (F,) every folder, sorted; the root is b""
    stamps: np.ndarray  # (F, 2) each folder's times when it was read
    counts: np.ndarray  # (F,) images directly in each folder
    names: np.ndarray  # (N,) the images, folder by folder
    sizes: np.ndarray  # (N,) in bytes, or MISSING
    skipped: np.ndarray  # files that are left out, other than images' usual companions

    def folder_names(self) -> list[str]:
        return [os.fsdecode(folder) for folder in self.folders]


class _Folder(NamedTuple):
    stamp: tuple[int, int]
    names: np.ndarray
    sizes: np.ndarray
    skipped: list[str]
    subfolders: list[str]


def is_junk(name: str) -> bool:
    return name.startswith(".") or name in SYSTEM_NAMES


def suffix_of(name: str) -> str:
    return name.rpartition(".")[2].lower()


def pack(names: Iterable[str]) -> np.ndarray:
    return np.array([os.fsencode(name) for name in names], dtype=np.bytes_)


def stamp(folder: Path) -> tuple[int, int]:
    """Moves when an entry is added, removed or renamed. rsync and tar set back only the first."""
    status = folder.stat()
    return status.st_mtime_ns, status.st_ctime_ns


def file_sizes(root: Path, names: np.ndarray) -> np.ndarray:
    prefix = os.fsencode(root) + b"/"

    def sizes(batch: range) -> list[int]:
        return [_size(prefix + names[index]) for index in batch]

    found = in_threads(sizes, batches(len(names), 1000))
    return np.fromiter((size for batch in found for size in batch), np.int64, len(names))


def _size(path: str | bytes) -> int:
    try:
        status = os.stat(path)  # noqa: PTH116
    except (OSError, ValueError):
        return MISSING
    return status.st_size if stat.S_ISREG(status.st_mode) else MISSING


def scan(root: Path) -> Listing:
    found: dict[str, _Folder] = {}
    level = [""]
    while level:
        with console.progress(f"Listing {root}", len(level)) as advance:
            for index, folder in enumerate(in_threads(partial(_read_folder, root), level)):
                found[level[index]] = folder
                advance(1)
        level = [child for parent in level for child in found[parent].subfolders]
    order = sorted(found, key=lambda name: name.split("/"))
    folders = [found[name] for name in order]
    return Listing(
        folders=pack(order),
        stamps=np.array([folder.stamp for folder in folders], dtype=np.int64),
        counts=np.array([len(folder.names) for folder in folders], dtype=np.int64),
        names=np.concatenate([folder.names for folder in folders]),
        sizes=np.concatenate([folder.sizes for folder in folders]),
        skipped=pack(name for folder in folders for name in folder.skipped),
    )


def _read_folder(root: Path, relative: str) -> _Folder:
    folder, prefix = root / relative, f"{relative}/" if relative else ""
    names, sizes, skipped, subfolders = [], [], [], []

    @cache
    def usual_stems() -> set[str]:
        parts = (entry.name.rpartition(".") for entry in entries)
        return {stem for stem, _, suffix in parts if suffix.lower() in USUAL_SUFFIXES}

    def is_twin(name: str) -> bool:
        """As a camera's RAW file beside its JPEG: the same image again."""
        return name.rpartition(".")[0] in usual_stems()

    try:
        before = stamp(folder)
        with os.scandir(folder) as unsorted:
            entries = sorted(unsorted, key=lambda entry: entry.name)
        for entry in entries:
            if is_junk(entry.name):
                continue
            suffix = suffix_of(entry.name)
            if entry.is_dir():
                if not (entry.is_symlink() and _leads_back(root, prefix + entry.name)):
                    subfolders.append(prefix + entry.name)
            elif suffix in USUAL_SUFFIXES or (suffix in IMAGE_SUFFIXES and not is_twin(entry.name)):
                names.append(prefix + entry.name)
                sizes.append(_size(entry.path))
            elif suffix not in COMPANION_SUFFIXES:
                if entry.is_symlink() and not Path(entry).exists():
                    # It may stand for a whole class, on a disk that is not mounted.
                    raise FeatmixError(f"The link {entry.path} leads nowhere. Repair or remove it.")
                skipped.append(prefix + entry.name)
    except OSError as error:
        raise FeatmixError(f"Cannot list {folder}: {error.strerror}.") from error
    return _Folder(before, pack(names), np.array(sizes, dtype=np.int64), skipped, subfolders)


def _leads_back(root: Path, link: str) -> bool:
    """Whether the link's target holds a folder that was passed on the way to it."""
    target = (root / link).resolve()
    return any((root / passed).resolve().is_relative_to(target) for passed in Path(link).parents)
