"""Images that stay on disk until a loader asks for them."""

import copy
import hashlib
import os
from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Self

import numpy as np
from PIL import Image

from featmix import console
from featmix.data import survey
from featmix.data.decode import UnreadableImage, decode, stored_size
from featmix.data.file_cache import UNKNOWN, FileCache, file_digest
from featmix.data.image_set import ImageSet
from featmix.data.index import listing_of, spread
from featmix.data.listing import IMAGE_SUFFIXES, MISSING, Listing, file_sizes, pack, suffix_of
from featmix.data.survey import Finding
from featmix.data.threads import batches
from featmix.errors import FeatmixError

FINGERPRINTED_FILES = 128


class FileImages(ImageSet):
    """Names are bytes in one array. Reading a list of strings writes their reference counts,
    so each forked worker would slowly copy it."""

    on_disk = True
    # Official sets are decoded as torchvision does it, and all others as a viewer shows them.
    as_stored = False
    _findings: np.ndarray | None = None
    _digests: np.ndarray | None = None

    def __init__(
        self,
        root: Path,
        names: np.ndarray,
        labels: np.ndarray,
        sizes: np.ndarray,
        cut_bottom: int = 0,
    ) -> None:
        self.root = root.absolute()
        self.names = names
        self.labels = np.asarray(labels, dtype=np.int64)
        self.sizes = sizes
        self.cut_bottom = cut_bottom

    @classmethod
    def from_names(
        cls,
        root: str | Path,
        names: Iterable[str],
        labels: Sequence[int] | np.ndarray,
        cut_bottom: int = 0,
    ) -> Self:
        """`names` are POSIX paths below `root`; `cut_bottom` rows are cut off every image."""
        root, packed = Path(root), pack(names)
        if len(packed) != len(labels):
            raise ValueError(f"{len(packed)} names but {len(labels)} labels")
        return cls(root, packed, np.asarray(labels), file_sizes(root, packed), cut_bottom)

    def name(self, index: int) -> str:
        return os.fsdecode(self.names[index])

    def path(self, index: int) -> Path:
        return self.root / self.name(index)

    def load(self, index: int) -> Image.Image:
        # A Path would intern each name, and so grow the worker's memory.
        image = decode(f"{self.root}/{self.name(index)}", self.as_stored)
        if self.cut_bottom:
            return image.crop((0, 0, *self._without_bottom(index, image.size)))
        return image

    def size(self, index: int) -> tuple[int, int]:
        """The width and height of `load(index)`, without decoding."""
        width, height = stored_size(self.path(index))
        if not self.as_stored and int(self.findings()[index]) & Finding.SIDEWAYS:
            width, height = height, width
        return self._without_bottom(index, (width, height))

    def _without_bottom(self, index: int, size: tuple[int, int]) -> tuple[int, int]:
        width, height = size
        if height <= self.cut_bottom:
            reason = f"nothing is left without its bottom {self.cut_bottom} rows"
            raise UnreadableImage.at(self.path(index), reason)
        return width, height - self.cut_bottom

    def subset(self, indices: np.ndarray) -> Self:
        part = copy.copy(self)
        part.names, part.sizes = self.names[indices], self.sizes[indices]
        part.labels = self.labels[indices]
        part._findings = None if self._findings is None else self._findings[indices]
        part._digests = None if self._digests is None else self._digests[indices]
        return part

    def findings(self, check_dates: bool = False) -> np.ndarray:
        """(N,) `Finding` flags. A file is looked at once, and again when it has changed."""
        if self._findings is None or check_dates:
            cache = FileCache(f"survey{survey.FORMAT}", self.root, self.names, self.sizes)
            known = cache.known(check_dates)
            look = partial(survey.survey, thorough=cache.is_cheap(known))
            self._findings = cache.completed(known, look).astype(np.uint8)
        return self._findings

    def having(self, finding: Finding) -> np.ndarray:
        """The indices of the files with this finding."""
        return np.flatnonzero(self.findings() & finding.value)

    def remarked(self) -> dict[str, np.ndarray]:
        """The indices of the images that lose their content in decoding, or nearly, by cause."""
        if self.as_stored:
            return {}
        found = {remark: self.having(finding) for finding, remark in survey.REMARKS.items()}
        return {remark: indices for remark, indices in found.items() if len(indices)}

    def warn_of_blanks(self) -> None:
        for remark, indices in self.remarked().items():
            console.warn(
                f"{len(indices):,} of {len(self):,} images, such as {self.path(indices[0])}, are "
                f"{remark}. `featmix data check` lists them."
            )

    def require_readable(self) -> None:
        for index in [] if self.as_stored else np.flatnonzero(self.findings() == UNKNOWN):
            self.load(int(index))  # raises, with the reason

    def require_files(self) -> None:
        invalid = np.flatnonzero(self.sizes <= 0)
        if len(invalid):
            reason = "it is missing" if self.sizes[invalid[0]] == MISSING else "it is empty"
            if len(invalid) > 1:
                reason += f" ({len(invalid):,} of {len(self):,} files are missing or empty)"
            raise UnreadableImage.at(self.path(invalid[0]), reason)

    def fingerprint(self) -> str:
        """Sees every name, label and file size, and the bytes of an evenly spread sample. The way
        of decoding counts only where it changes a pixel."""
        digest = hashlib.sha256(f"{len(self)} {self.cut_bottom}".encode())
        for batch in batches(len(self), 50_000):
            digest.update(b"\0".join(self.names[batch.start : batch.stop].tolist()) + b"\0")
        digest.update(self.labels.astype("<i8").tobytes())
        digest.update(self.sizes.astype("<i8").tobytes())
        for index in spread(len(self), FINGERPRINTED_FILES):
            try:
                with self.path(index).open("rb") as file:
                    digest.update(hashlib.file_digest(file, "sha256").digest())
            except OSError as error:
                raise UnreadableImage.at(self.path(index), str(error.strerror)) from error
        if not self.as_stored and len(self.having(Finding.ALTERED)):
            digest.update(b"as a viewer shows them")
        return digest.hexdigest()[:16]

    def files(self) -> list["FileImages"]:
        return [self]

    def digest_cache(self) -> FileCache:
        return FileCache("sha256", self.root, self.names, self.sizes)

    def file_digests(self) -> np.ndarray | None:
        """Looked up once, as every stage and seed that shares this set asks for them."""
        if self._digests is None:
            cache = self.digest_cache()
            known = cache.known()
            self._digests = cache.completed(known, file_digest) if cache.is_cheap(known) else known
        return None if UNKNOWN in self._digests else self._digests


def skipped_notes(root: Path, listing: Listing) -> list[str]:
    if not len(listing.skipped):
        return []
    example = root / os.fsdecode(listing.skipped[0])
    is_twin = suffix_of(example.name) in IMAGE_SUFFIXES
    why = "beside an image of the same name" if is_twin else "without an image suffix"
    return [f"Left out {len(listing.skipped):,} files {why}, such as {example}."]


def list_images(root: str | Path, unchecked: bool = False) -> FileImages:
    """Every image in a folder tree, sorted by path, with label 0. Unless `unchecked`, an empty
    file is refused."""
    root = Path(root).expanduser()
    listing = listing_of(root)
    if not len(listing.names):
        raise FeatmixError(f"There are no images in {root}.")
    for note in skipped_notes(root, listing):
        console.warn(note)
    order = np.argsort(listing.names)
    images = FileImages(root, listing.names[order], np.zeros(len(order)), listing.sizes[order])
    if not unchecked:
        images.require_files()
        images.warn_of_blanks()
    return images
