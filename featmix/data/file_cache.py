"""A number for each file of a folder, such as its digest, kept until the file changes."""

import hashlib
import os
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from featmix import console
from featmix.data.index import SETTLED_AFTER_NS
from featmix.data.threads import batches, in_threads
from featmix.files import cache_folder, replacing

# At a run's start, no more files than this are compared with their dates, or read whole.
MAX_FILES, MAX_BYTES = 100_000, 2 << 30
UNKNOWN = 0


class _Record(NamedTuple):
    names: np.ndarray  # (N,) sorted
    stamps: np.ndarray  # (N, 3) size, mtime and ctime; a swap by renaming moves only the last
    values: np.ndarray  # (N,) uint64


class FileCache:
    """The numbers of one kind for the files `names` below `root`, which have these `sizes`."""

    def __init__(self, kind: str, root: Path, names: np.ndarray, sizes: np.ndarray) -> None:
        self.root, self.names, self.sizes = root, names, sizes
        key = hashlib.sha256(os.fsencode(root.resolve())).hexdigest()[:24]
        self._name = f"{key}-{kind}.npz"

    def known(self, check_dates: bool = False) -> np.ndarray:
        """(N,) uint64, UNKNOWN for new and changed files. Above MAX_FILES, only sizes are compared
        unless `check_dates`."""
        values = np.full(len(self.names), UNKNOWN, dtype=np.uint64)
        if (record := self._read()) is None:
            return values
        rows = np.searchsorted(record.names, self.names).clip(max=len(record.names) - 1)
        same = (record.names[rows] == self.names) & (record.stamps[rows, 0] == self.sizes)
        if check_dates or len(self.names) <= MAX_FILES:
            same[same] = (record.stamps[rows[same]] == self._stamps(self.names[same])).all(1)
        values[same] = record.values[rows[same]]
        return values

    def is_cheap(self, values: np.ndarray) -> bool:
        """Whether the files that `values` lacks are few enough to read whole."""
        sizes = self.sizes[values == UNKNOWN]
        return len(sizes) <= MAX_FILES and sizes.sum() <= MAX_BYTES

    def completed(self, values: np.ndarray, compute: Callable[[str], int]) -> np.ndarray:
        """`values`, with `compute(path)` in place of each UNKNOWN."""
        lacking, began = np.flatnonzero(values == UNKNOWN), time.time_ns()
        if not len(lacking):
            return values

        def work(batch: range) -> list[int]:
            return [compute(f"{self.root}/{os.fsdecode(self.names[at])}") for at in lacking[batch]]

        found: list[int] = []
        with console.progress(f"Reading {self.root}", len(lacking)) as advance:
            for part in in_threads(work, batches(len(lacking), 64)):
                found += part
                advance(len(part))
        values[lacking] = np.array(found, dtype=np.uint64)
        self.store(values, began, lacking)
        return values

    def store(self, values: np.ndarray, began: int, rows: np.ndarray | slice = slice(None)) -> None:
        """Keeps these `rows` of `values`, which were read after the time `began`."""
        stamps = self._stamps(self.names[rows])
        # A second change so soon after the first might leave the dates as they are.
        stamps[stamps[:, 2] > began - SETTLED_AFTER_NS, 1:] = -1
        record = _Record(self.names[rows], stamps, values[rows])
        if earlier := self._read():  # splits and subsets share a root
            record = _Record(*map(np.concatenate, zip(record, earlier, strict=True)))
        _, newest = np.unique(record.names, return_index=True)
        with suppress(OSError, RuntimeError):  # no cache only costs time; RuntimeError: no home
            self._path().parent.mkdir(parents=True, exist_ok=True)
            with replacing(self._path()) as file:
                np.savez(file, *(column[newest] for column in record))

    def _path(self) -> Path:
        return cache_folder() / "files" / self._name

    def _read(self) -> _Record | None:
        try:
            with self._path().open("rb") as file, np.load(file, allow_pickle=False) as arrays:
                record = _Record(*arrays.values())
        except Exception:  # absent or damaged (the archive has checksums)
            return None
        return record if len(record.names) else None

    def _stamps(self, names: np.ndarray) -> np.ndarray:
        prefix = os.fsencode(self.root) + b"/"

        def stamps(batch: range) -> np.ndarray:
            return np.array([_stamp(prefix + names[at]) for at in batch], dtype=np.int64)

        found = in_threads(stamps, batches(len(names), 1000))
        return np.concatenate([np.empty((0, 3), dtype=np.int64), *found])


def _stamp(path: bytes) -> tuple[int, int, int]:
    try:
        status = os.stat(path)  # noqa: PTH116
    except (OSError, ValueError):
        return -1, -1, -1
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


def file_digest(path: str | Path) -> int:
    """The first 64 bits of its SHA-256; UNKNOWN if it cannot be read."""
    try:
        with open(path, "rb") as file:  # noqa: PTH123
            return int.from_bytes(hashlib.file_digest(file, "sha256").digest()[:8])
    except (OSError, ValueError):
        return UNKNOWN
