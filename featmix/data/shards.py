"""Images that stay inside shards, such as Parquet files and tar archives, and are read in place."""

import hashlib
import io
import os
from collections.abc import Sequence
from pathlib import Path
from typing import BinaryIO, Self

import numpy as np

from featmix.data.cache import file_stamps
from featmix.data.decode import Decoding
from featmix.data.images import FileImages
from featmix.data.listing import pack

# These are pyarrow's names.
CODECS = ("uncompressed", "snappy", "zstd", "gzip", "brotli", "lz4_raw")
# A frame is the `stored` bytes at `offset` in a shard, which a codec expands to `expanded` bytes.
# The image is `size` of those, from `start` on. Without compression, the frame is the image.
PLACE = np.dtype(
    [("offset", "<i8"), ("codec", "u1")]
    + [(name, "<u4") for name in ("stored", "expanded", "start", "size")]
)


def expand(frame: bytes, codec: int, size: int) -> bytes:
    """Decompress a frame. A snappy frame is part of a stream, so it lacks the leading length."""
    if CODECS[codec] == "uncompressed":
        return frame
    import pyarrow  # It is an extra, and tar archives do without it.

    if CODECS[codec] == "snappy":
        digits = [size >> shift & 127 for shift in range(0, size.bit_length(), 7)]
        frame = bytes([*(digit | 128 for digit in digits[:-1]), digits[-1]]) + frame
    return pyarrow.decompress(frame, size, CODECS[codec], asbytes=True)


class ShardImages(FileImages):
    """Each image is named SHARD/NAME, where SHARD is the shard's path below `root`.

    Args:
        places: (N,) of the dtype `PLACE`.
        classes: the names of the labels. They are in no image's name, so the fingerprint adds them.
    """

    facts_kind = f"shard-{FileImages.facts_kind}"

    def __init__(
        self,
        root: Path,
        shards: Sequence[str],
        shard_numbers: np.ndarray,
        names: np.ndarray,
        places: np.ndarray,
        labels: np.ndarray,
        classes: Sequence[str],
    ) -> None:
        super().__init__(root, names, labels, Decoding(), places["size"].astype(np.int64))
        self.shards, self.shard_numbers, self.places = list(shards), shard_numbers, places
        self._shard_stamps = file_stamps(self.root, pack(shards))
        self._present_classes = [classes[label] for label in self.present_classes()]

    def open(self, index: int) -> BinaryIO:
        offset, codec, stored, expanded, start, size = self.places[index].item()
        shard = self.shard_numbers[index]
        file = os.open(f"{self.root}/{self.shards[shard]}", os.O_RDONLY)
        try:
            status, frame = os.fstat(file), os.pread(file, stored, offset)
        finally:
            os.close(file)
        # The same offset in a rewritten shard could give another image under this label.
        if [status.st_size, status.st_mtime_ns] != self._shard_stamps[shard, :2].tolist():
            raise ValueError("its shard has changed since the command began")
        return io.BytesIO(expand(frame, codec, expanded)[start : start + size])

    def stamps(self) -> np.ndarray:
        dates = self._shard_stamps[self.shard_numbers, 1:]
        return np.column_stack([self.sizes, dates, self.places["offset"], self.places["start"]])

    def subset(self, indices: np.ndarray) -> Self:
        return self.take(indices, "names", "sizes", "_facts", "shard_numbers", "places")

    def fingerprint(self) -> str:
        covered = "\0".join([super().fingerprint(), *self._present_classes])
        return hashlib.sha256(covered.encode()).hexdigest()[:16]
