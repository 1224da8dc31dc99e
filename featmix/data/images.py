"""Sets of labelled images: in files, in one array, or in a torch `Dataset`."""

import hashlib
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, BinaryIO, Self

import numpy as np
from PIL import Image

from featmix import console
from featmix.data.decode import (
    MIN_SPREAD,
    Decoding,
    Finding,
    PixelRange,
    flattened,
    inspect_image,
    is_deep,
    pixel_digest,
    stored_size,
)
from featmix.data.listing import listing_of, skipped_notes, spread
from featmix.data.samples import FileSamples, SampleSet, content_digest
from featmix.data.threads import batches
from featmix.errors import FeatmixError

# Its `load` returns an image in RGB.
ImageSet = SampleSet[Image.Image]

FINGERPRINTED_FILES = 128
# A larger official split, such as ImageNet's, is not decoded before training.
MAX_OFFICIAL_FILES = 20_000
NO_TRANSFORM = "featmix crops, flips and normalises by itself, so give the dataset no transform."


class FileImages(FileSamples[Image.Image]):
    """A split of image files below one folder. Make it with `from_names`."""

    noun = "image"
    facts_kind = "images-4"
    fact_fields = [("findings", "u1"), ("used", "f8", 2), ("white", "f8")]
    decode: Decoding

    @classmethod
    def from_names(
        cls,
        root: str | Path,
        names: Iterable[str] | np.ndarray,
        labels: Sequence[int] | np.ndarray,
        cut_bottom: int = 0,
        sizes: np.ndarray | None = None,
    ) -> Self:
        """Describe a split without opening its images.

        Args:
            root: The folder that holds the images.
            names: POSIX paths below `root`.
            labels: Each image's class, counted from 0.
            cut_bottom: The number of rows to cut off the bottom of every image.
            sizes: The files' sizes in bytes, if they are known already.
        """
        return cls(root, names, labels, Decoding(cut_bottom=cut_bottom), sizes)

    def set_decoding(self, **changes: Any) -> None:
        self.decode = self.decode._replace(**changes)

    def inspect(self, file: BinaryIO) -> tuple[Any, ...]:
        return inspect_image(file)

    @property
    def is_inspected(self) -> bool:
        return not self.decode.as_stored or len(self) <= MAX_OFFICIAL_FILES

    def having(self, finding: Finding) -> np.ndarray:
        """Return the indices of the files with this finding."""
        return np.flatnonzero(self.facts()["findings"] & finding.value)

    def size(self, index: int) -> tuple[int, int]:
        """Return the width and height of `load(index)`, without decoding the image."""
        findings = 0 if self.decode.as_stored else self.facts()["findings"][index]
        step = -1 if findings & Finding.SIDEWAYS.value else 1
        return self.read(index, lambda file: self.decode.size_after_cut(*stored_size(file)[::step]))

    def fingerprint(self) -> str:
        """Cover every name, label and file size, and the bytes of an evenly spread sample.

        The way of decoding counts only where it changes a pixel.
        """
        as_stored, cut_bottom, pixel_range = self.decode
        digest = hashlib.sha256(f"{len(self)} {cut_bottom}".encode())
        for batch in batches(len(self), 50_000):
            digest.update(b"\0".join(self.names[batch.start : batch.stop].tolist()) + b"\0")
        digest.update(self.labels.astype("<i8").tobytes())
        digest.update(self.sizes.astype("<i8").tobytes())
        for index in spread(len(self), FINGERPRINTED_FILES):
            digest.update(self.file_digest(index))
        if not as_stored and len(self.having(Finding.ALTERED)):
            digest.update(b"as a viewer shows them")
        if not as_stored and len(self.having(Finding.FOURTH_BAND)):
            digest.update(b"without their fourth band")
        if pixel_range and len(self.having(Finding.DEEP)):
            digest.update(np.array(pixel_range, "<f8").tobytes())
        return digest.hexdigest()[:16]


def image_files(samples: SampleSet) -> list[FileImages]:
    return [files for files in samples.files() if isinstance(files, FileImages)]


def own_files(samples: SampleSet) -> list[FileImages]:
    """Return the user's own image files, as opposed to those of an official set."""
    return [files for files in image_files(samples) if not files.decode.as_stored]


def list_images(root: str | Path, unchecked: bool = False) -> FileImages:
    """Return every image in a folder tree, sorted by path, with the label 0.

    An empty file is refused, unless `unchecked` is set.
    """
    root = Path(root).expanduser()
    listing = listing_of(root)
    if not len(listing.names):
        raise FeatmixError(f"There are no images in {root}.")
    for note in skipped_notes(root, listing):
        console.warn(note)
    labels = np.zeros(len(listing.names))
    images = FileImages.from_names(root, listing.names, labels, sizes=listing.sizes)
    images = images.subset(np.argsort(listing.names))
    if not unchecked:
        images.require_files()
    return images


def measure_pixel_range(train: SampleSet, splits: Iterable[SampleSet]) -> PixelRange:
    """Return the range that the deep training images use, such as 10 bits of a 16-bit file.

    Return None if they fill most of their format's range, and no image of any split leaves it.
    """
    deep = [files.facts()[files.having(Finding.DEEP)] for files in own_files(train)]
    if not sum(map(len, deep)):
        return None
    facts = np.concatenate(deep)
    low, high, white = facts["used"].min(), facts["used"].max(), facts["white"].min()
    parts = [files for samples in splits for files in own_files(samples)]
    leaves_format = any(len(files.having(Finding.OUT_OF_RANGE)) for files in parts)
    fills_format = high - low >= white / 2 and not leaves_format
    return None if fills_format or low == high else [float(low), float(high)]


def pixel_range_of(samples: SampleSet) -> PixelRange:
    return next((files.decode.pixel_range for files in own_files(samples)), None)


def set_pixel_range(samples: SampleSet, given: PixelRange, measured: PixelRange = None) -> None:
    """Scale deep images by the `given` range, which is `dataset.pixel_range`, or else `measured`.

    A set that would be mostly blank is refused, unless a range is given. The runs of featmix 0.1
    give an empty one, which stands for the format's whole range.
    """
    for files in own_files(samples):
        files.set_decoding(pixel_range=measured if given is None else given or None)
        # A range does not apply to 16-bit colour, so choosing one does not excuse such images.
        if given is None or (given and len(files.having(Finding.DEEP_COLOUR))):
            _refuse_blank(files)


def _refuse_blank(files: FileImages) -> None:
    """One stray image may stretch the range until the other images show nothing."""
    indices = files.having(Finding.DEEP | Finding.DEEP_COLOUR)
    facts = files.facts()[indices]
    is_colour, spans = facts["findings"] & Finding.DEEP_COLOUR.value > 0, np.ptp(facts["used"], 1)
    whole = np.where(
        is_colour, facts["white"], np.ptp(files.decode.pixel_range or [0]) or facts["white"]
    )
    is_blank = 255 * spans < MIN_SPREAD * whole
    if is_blank.sum() <= len(files) / 2:
        return
    blank, widest = files.path(indices[is_blank.argmax()]), files.path(indices[spans.argmax()])
    remedy = f"The widest range is that of {widest}. Set dataset.pixel_range=[LOW,HIGH]."
    if is_colour[is_blank].any():
        remedy = "Pillow keeps only the high byte of 16-bit colour, so scale them to 8 bits."
    raise FeatmixError(
        f"{is_blank.sum():,} of the {len(files):,} images, such as {blank}, use so little "
        f"of the range that they would be blank. {remedy}"
    )


class ArrayImages(ImageSet):
    """Small images of one size, held in memory as (N, H, W, 3) uint8."""

    noun = "image"

    def __init__(
        self, pixels: np.ndarray, labels: np.ndarray, numbers: np.ndarray | None = None
    ) -> None:
        """The `numbers` are the images' positions in their whole split, and serve as names."""
        self.pixels = np.ascontiguousarray(pixels)
        self.labels = np.asarray(labels, dtype=np.int64)
        self.numbers = np.arange(len(labels)) if numbers is None else numbers
        self._digests: np.ndarray | None = None

    def name(self, index: int) -> str:
        return f"{self.numbers[index]:05d}"

    def load(self, index: int) -> Image.Image:
        return Image.fromarray(self.pixels[index])

    def subset(self, indices: np.ndarray) -> Self:
        return self.take(indices, "pixels", "numbers", "_digests")

    def fingerprint(self) -> str:
        digest = hashlib.sha256(self.labels.astype("<i8").tobytes())
        digest.update(self.pixels.data)
        return digest.hexdigest()[:16]

    def digests(self) -> np.ndarray:
        """These equal `pixel_digest`, without the time that making PIL images takes."""
        if self._digests is None:
            size = str((self.pixels.shape[2], self.pixels.shape[1])).encode()
            digests = [content_digest(size + image.tobytes()) for image in self.pixels]
            self._digests = np.array(digests, np.uint64)
        return self._digests


class TorchImages(ImageSet):
    """A plain `torch.utils.data.Dataset` of (image, label) pairs. Messages call it `title`."""

    noun = "image"

    def __init__(self, source: Any, title: str) -> None:
        if not (hasattr(source, "__getitem__") and hasattr(source, "__len__")):
            raise FeatmixError(f"{title} must be FileImages, or a torch Dataset with a length.")
        self.source, self.title, self.indices = source, title, np.arange(len(source))
        self._digests: np.ndarray | None = None
        # torchvision's `targets` save a pass over the images, unless a transform changes them.
        labels = np.asarray(getattr(source, "targets", []))
        sampled = spread(len(source), FINGERPRINTED_FILES)
        if labels.shape != (len(source),) or any(labels[i] != self._item(i)[1] for i in sampled):
            labels = np.array([self._item(index)[1] for index in range(len(source))])
        self.labels = labels.astype(np.int64)
        if self.fingerprint() != self.fingerprint():
            raise FeatmixError(f"{title} gives other pixels at each call. {NO_TRANSFORM}")

    def name(self, index: int) -> str:
        return str(self.indices[index])

    def load(self, index: int) -> Image.Image:
        image = self._item(index)[0]
        if hasattr(image, "permute"):  # A tensor has its channels first.
            image = (image.permute(1, 2, 0) if image.ndim == 3 else image).numpy()
        if isinstance(image, np.ndarray):
            if image.dtype.kind == "f" and 0 <= image.min() <= image.max() <= 1:
                image = (255 * image).round().astype(np.uint8)
            if image.dtype == np.uint8 and image.shape[2:] in ((), (1,), (3,)) and image.ndim > 1:
                image = Image.fromarray(image[..., 0] if image.shape[2:] == (1,) else image)
        if not isinstance(image, Image.Image) or is_deep(image):
            raise FeatmixError(
                f"{self.title} must give 8-bit PIL images, arrays (H, W, 3) or tensors (3, H, W), "
                f"as uint8 or from 0 to 1. Its item {self.name(index)} does not. {NO_TRANSFORM}"
            )
        if image.has_transparency_data:
            return flattened(image.convert("RGBA"))
        return image.convert("RGB")

    def subset(self, indices: np.ndarray) -> Self:
        return self.take(indices, "indices", "_digests")

    def fingerprint(self) -> str:
        """Cover every label, and the pixels of an evenly spread sample."""
        digest = hashlib.sha256(np.stack([self.indices, self.labels]).astype("<i8").tobytes())
        for index in spread(len(self), FINGERPRINTED_FILES):
            digest.update(self.load(index).tobytes())
        return digest.hexdigest()[:16]

    def digests(self) -> np.ndarray:
        """A torch dataset has no file dates that would show an edit, so each start reads it all."""
        if self._digests is None:
            digests = np.empty(len(self), np.uint64)
            with console.progress(f"Reading {self.title}", len(self)) as advance:
                for index in range(len(self)):
                    digests[index] = pixel_digest(self.load(index))
                    advance(1)
            self._digests = digests
        return self._digests

    def contents(self) -> str:
        return hashlib.sha256(self.digests().astype("<u8").tobytes()).hexdigest()[:16]

    def _item(self, index: int) -> tuple[Any, int]:
        item = self.source[int(self.indices[index])]
        if isinstance(item, tuple | list) and len(item) == 2:
            label = np.asarray(item[1])
            if label.size == 1 and label.dtype.kind in "iub":
                return item[0], int(label.item())
        raise FeatmixError(f"{self.title} must give pairs of an image and a class index.")
