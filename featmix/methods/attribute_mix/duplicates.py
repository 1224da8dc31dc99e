"""Finds the pool images that are copies of held-out ones: resized, re-encoded, mirrored or
recoloured too."""

from collections.abc import Iterable, Iterator
from copy import copy

import numpy as np
from PIL import Image

from featmix.console import progress
from featmix.data.file_images import FileImages
from featmix.data.image_set import ImageSet
from featmix.data.survey import Finding
from featmix.data.threads import batches, in_threads
from featmix.runs.stop import stop_if_requested

THUMBNAIL_SIDE = 16
CHUNK = 256
# Edges, not brightness, tell two birds in a blue sky apart. Among 1,115 photographs of CUB,
# copies correlate above 0.93, and different photographs below 0.8.
LEAST_EDGE_CORRELATION = 0.9


def find_duplicates(pool: ImageSet, held_out: Iterable[ImageSet]) -> np.ndarray:
    """(N,) bool. The pool is streamed; only the held-out thumbnails stay in memory."""
    originals = [reading for images in held_out for reading in _readings(images)]
    known = np.concatenate([chunk for images in originals for chunk in _thumbnails(images)])
    known_edges = _edges(np.concatenate([known, known[:, :, ::-1]]))
    duplicate = []
    with progress("looking for test images in the pool", len(pool)) as advance:
        for chunk in _thumbnails(pool):
            duplicate.append((_edges(chunk) @ known_edges.T).max(1) >= LEAST_EDGE_CORRELATION)
            advance(len(chunk))
    return np.concatenate(duplicate)


def _readings(images: ImageSet) -> list[ImageSet]:
    """A copy may have kept a banner that is cut off here, or have been decoded the other way."""
    if not isinstance(images, FileImages):
        return [images]
    whole = copy(images)
    whole.cut_bottom = 0
    other = whole.subset(whole.having(Finding.ALTERED))
    other.as_stored = not images.as_stored
    return [images, other, whole] if images.cut_bottom else [images, other]


def _thumbnails(images: ImageSet) -> Iterator[np.ndarray]:
    def thumbnail(index: int) -> np.ndarray:
        size = (THUMBNAIL_SIDE, THUMBNAIL_SIDE)
        grey = images.load(index).convert("L")
        return np.asarray(grey.resize(size, Image.Resampling.BILINEAR), dtype=np.float32)

    for chunk in batches(len(images), CHUNK):
        stop_if_requested()
        yield np.stack(list(in_threads(thumbnail, chunk)))


def _edges(grey: np.ndarray) -> np.ndarray:
    """Unit vectors of the grey level's steps down and across, less any even slope."""
    steps = [np.diff(grey, axis=axis).reshape(len(grey), -1) for axis in (1, 2)]
    # The constant gives an image without edges a direction, and matters to no other.
    columns = [*(step - step.mean(1, keepdims=True) for step in steps), np.ones_like(grey[:, 0])]
    edges = np.concatenate(columns, axis=1)
    return edges / np.linalg.norm(edges, axis=1, keepdims=True)
