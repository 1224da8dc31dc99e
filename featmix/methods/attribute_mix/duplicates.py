"""Finds the pool images that are copies of held-out ones.

A resized, re-encoded, mirrored or recoloured copy is found by its edges. A cropped one is first
located in the other image, by the light and dark blobs that both show. Rotated copies are not
found, and images with as little detail as the 8 × 8 digits can pass for copies of each other.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from copy import copy
from typing import NamedTuple, TypeVar

import numpy as np
import scipy
from PIL import Image, ImageOps

from featmix.console import progress
from featmix.data.decode import Finding
from featmix.data.images import FileImages, ImageSet
from featmix.data.samples import Concat
from featmix.data.threads import batches, in_threads
from featmix.files import cache_folder, replacing
from featmix.runs.identity import digest
from featmix.runs.stop import stop_if_requested

T = TypeVar("T")

# Raise this when the search finds other images, as its results are cached.
SEARCH_REVISION = 1
THUMBNAIL_SIDE = 16
CHUNK = 256
# Edges, not brightness, tell two birds in a blue sky apart. Among 1,115 photographs of CUB,
# copies correlate above 0.93, and different photographs below 0.8.
MIN_EDGE_CORRELATION = 0.9
# The shared part must cover this much of one of the images. A shared logo is far below it.
MIN_SHARED_AREA = 0.5
WHOLE = np.array([[0, 0], [1, 1]])

SIDE = 96  # of a square with the area to which images are resized
SIGMAS = 1.2 * 2 ** (np.arange(11) / 3)  # the sizes of blobs, in those pixels
BLOBS = 48  # of each image, the strongest
CANDIDATES = 3  # of the known images, those that are compared with a new one
MIN_AGREEING_BLOBS = 4
TOLERANCE = 0.02  # of a blob's place, as a fraction of the image's side


class Duplicates(NamedTuple):
    """Both are (N,) bool. No image is marked in both."""

    whole: np.ndarray
    cropped: np.ndarray


def find_duplicates(pool: ImageSet, held_out: Sequence[ImageSet]) -> Duplicates:
    """The result is cached, as a run's hash needs it at every start."""
    contents = [(images.fingerprint(), images.contents()) for images in (pool, *held_out)]
    key = digest({"contents": contents, "revision": SEARCH_REVISION})
    path = cache_folder() / "duplicates" / f"{key}.npy"
    with suppress(OSError, ValueError, EOFError):
        return Duplicates(*np.load(path))
    found = _search(pool, Concat([r for images in held_out for r in _readings(images)]))
    with suppress(OSError):  # The cache may be read-only.
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as file:
            np.save(file, found)
    return found


def _search(pool: ImageSet, held_out: ImageSet) -> Duplicates:
    """The pool is streamed. Of the held-out images, only edges and blobs stay in memory."""
    described = _map(lambda grey: (_edges(grey), find_blobs(grey)), held_out, "held-out images")
    edges, known = zip(*described, strict=True)
    known_edges, index = np.stack(edges), BlobIndex(known)

    def is_crop(grey: Image.Image) -> bool:
        blobs = find_blobs(grey)
        for row in index.candidates(blobs):
            boxes = shared_boxes(blobs, known[row])
            if boxes and max(np.ptp(box, 0).prod() for box in boxes) >= MIN_SHARED_AREA:
                theirs = _edges(held_out.load(row).convert("L"), boxes[1])
                if _edges(grey, boxes[0]) @ theirs >= MIN_EDGE_CORRELATION:
                    return True
        return False

    def compare(grey: Image.Image) -> tuple[bool, bool]:
        views = [grey, ImageOps.mirror(grey)]
        if (np.stack([_edges(v) for v in views]) @ known_edges.T).max() >= MIN_EDGE_CORRELATION:
            return True, False
        # Parts of tiny images, such as the digits, look alike by chance.
        return False, min(grey.size) >= THUMBNAIL_SIDE and any(map(is_crop, views))

    return Duplicates(*np.transpose(list(_map(compare, pool, "the pool"))))


def _readings(images: ImageSet) -> list[ImageSet]:
    """Return each way to read the images. A copy may keep a banner, or be decoded otherwise."""
    if not isinstance(images, FileImages):
        return [images]
    whole = copy(images)
    whole.set_decoding(cut_bottom=0)
    other = whole.subset(whole.having(Finding.ALTERED))
    other.set_decoding(as_stored=not images.decode.as_stored)
    return [images, other, whole] if images.decode.cut_bottom else [images, other]


def _map(work: Callable[[Image.Image], T], images: ImageSet, name: str) -> Iterator[T]:
    with progress(f"looking for copies: {name}", len(images)) as advance:
        for chunk in batches(len(images), CHUNK):
            stop_if_requested()
            yield from in_threads(lambda row: work(images.load(row).convert("L")), chunk)
            advance(len(chunk))


def _edges(grey: Image.Image, box: np.ndarray = WHOLE) -> np.ndarray:
    """Return the box's steps in grey level, less any even slope, as a unit vector."""
    size, corners = (THUMBNAIL_SIDE, THUMBNAIL_SIDE), tuple((box * grey.size).ravel())
    thumbnail = np.asarray(grey.resize(size, Image.Resampling.BILINEAR, corners), np.float32)
    steps = [np.diff(thumbnail, axis=axis).ravel() for axis in (0, 1)]
    # The constant gives an image without edges a direction, and matters to no other.
    edges = np.concatenate([*(step - step.mean() for step in steps), np.ones_like(thumbnail[0])])
    return edges / np.linalg.norm(edges)


class Blobs(NamedTuple):
    places: np.ndarray  # (N, 2): x and y, as fractions of the image's sides
    looks: np.ndarray  # (N, D) unit vectors, which depend on neither size nor contrast


def find_blobs(grey: Image.Image) -> Blobs:
    """Find the extrema of a difference of Gaussians, as in SIFT (Lowe, 2004), without rotation."""
    size = np.ceil(np.multiply(grey.size, SIDE / np.sqrt(grey.width * grey.height))).astype(int)
    pixels = np.asarray(grey.resize(tuple(size), Image.Resampling.BILINEAR), np.float32)
    blurred = np.stack(
        [scipy.ndimage.gaussian_filter(pixels, sigma, truncate=3) for sigma in SIGMAS]
    )
    strength = np.abs(np.diff(blurred, axis=0))
    peaks = np.argwhere((strength == scipy.ndimage.maximum_filter(strength, 3)) & (strength > 0.1))
    level, y, x = peaks[np.argsort(-strength[*peaks.T], kind="stable")[:BLOBS]].T[..., None, None]
    steps = (np.arange(8) - 3.5) * 1.5 * SIGMAS[level]
    grid = np.broadcast_arrays(level, y + steps.swapaxes(1, 2), x + steps)
    patches = scipy.ndimage.map_coordinates(blurred, grid, order=1, mode="nearest")
    # Weighing by frequency drops the brightness, and evens out the variances of the others.
    spectra = scipy.fft.dctn(patches, axes=(1, 2))[:, :5, :5] * np.hypot(*np.ogrid[:5, :5])
    looks = spectra.reshape(-1, 25).astype(np.float32)
    places = (np.column_stack([x.ravel(), y.ravel()]) + 0.5) / size
    return Blobs(places, looks / np.linalg.norm(looks, axis=1, keepdims=True).clip(min=1e-6))


class BlobIndex:
    """A search costs about the logarithm of the number of known images."""

    def __init__(self, known: Sequence[Blobs]) -> None:
        self.owners = np.repeat(np.arange(len(known)), [len(blobs.looks) for blobs in known])
        self.tree = scipy.spatial.KDTree(np.concatenate([blobs.looks for blobs in known]))

    def candidates(self, blobs: Blobs) -> np.ndarray:
        """Return the known images that own most of the nearest blobs."""
        distances, nearest = self.tree.query(blobs.looks, eps=2)
        is_found = np.isfinite(distances)  # Plain images have no blobs.
        owners, votes = np.unique(self.owners[nearest[is_found]], return_counts=True)
        return owners[np.argsort(-votes, kind="stable")[:CANDIDATES]]


def shared_boxes(a: Blobs, b: Blobs) -> tuple[np.ndarray, np.ndarray] | None:
    """Return the part that two images seem to share, as a box (2, 2) of two corners in each."""
    likeness = a.looks @ b.looks.T
    is_mutual = (likeness == likeness.max(0)) & (likeness == likeness.max(1, keepdims=True))
    rows, columns = np.nonzero(is_mutual)
    in_a, in_b = a.places[rows], b.places[columns]
    # Any two matches give a scale and a shift for each axis. Take those that most matches fit.
    apart_a, apart_b = in_a[:, None] - in_a, in_b[:, None] - in_b
    scales = np.abs(apart_b) / np.abs(apart_a).clip(min=TOLERANCE)
    errors = np.abs(apart_b[:, None] - scales[:, :, None] * apart_a[:, None]).max(3)
    agreeing = (errors < TOLERANCE).reshape(-1, len(rows))
    best = agreeing[agreeing.sum(1).argmax()]
    in_a, in_b = in_a[best], in_b[best]
    if best.sum() < MIN_AGREEING_BLOBS or min(*np.ptp(in_a, 0), *np.ptp(in_b, 0)) < TOLERANCE:
        return None
    scale = in_b.std(0) / in_a.std(0)
    shift = in_b.mean(0) - scale * in_a.mean(0)
    box_b = np.clip([shift, shift + scale], 0, 1)
    return np.clip((box_b - shift) / scale, 0, 1), box_b
