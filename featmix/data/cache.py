"""The cache of what has been read from a dataset's files. Losing it costs only time."""

import hashlib
import os
import stat
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from featmix.data.threads import in_threads
from featmix.files import cache_folder, replacing

# The size of a file that does not exist.
MISSING = -1
# Some file systems keep times in steps of two seconds, which would hide a second change.
SETTLED_AFTER_NS = 2_000_000_000
SMALL_FILE_BYTES = 16_000


def load_arrays(kind: str, source: Path) -> dict[str, Any]:
    """Return what `store_arrays` has kept for this file or folder, or an empty dict."""
    try:
        with _cache_file(kind, source).open("rb") as file, np.load(file) as arrays:
            return dict(arrays)
    except Exception:  # The entry is absent, or the archive's checksums show damage.
        return {}


def store_arrays(kind: str, source: Path, **arrays: Any) -> None:
    with suppress(OSError, RuntimeError):  # RuntimeError means that there is no home folder.
        path = _cache_file(kind, source)
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as file:
            np.savez(file, **arrays)


def _cache_file(kind: str, source: Path) -> Path:
    key = hashlib.sha256(os.fsencode(source.resolve())).hexdigest()[:24]
    return cache_folder() / kind / f"{key}.npz"


def file_stamp(path: str | bytes | Path) -> tuple[int, int, int]:
    """Return the size, mtime and ctime. Swapping two files by renaming changes only the ctime."""
    with suppress(OSError, ValueError):
        status = os.stat(path)  # noqa: PTH116
        if stat.S_ISREG(status.st_mode):
            return status.st_size, status.st_mtime_ns, status.st_ctime_ns
    return MISSING, -1, -1


def file_stamps(root: Path, names: np.ndarray) -> np.ndarray:
    """Return (N, 3): the `file_stamp` of each name below `root`."""
    prefix = os.fsencode(root) + b"/"
    stamps = in_threads(lambda i: file_stamp(prefix + names[i]), range(len(names)), chunk_size=1000)
    return np.fromiter(stamps, np.dtype((np.int64, 3)))


def cached_facts(
    kind: str,
    root: Path,
    names: np.ndarray,
    take_stamps: Callable[[], np.ndarray],
    dtype: np.dtype,
    read: Callable[[int], Any],
) -> np.ndarray:
    """Return `read(index)` for each file below `root`. Only new and changed files are read.

    A row of zeros marks a file that could not be read, which is tried again at the next call.
    """
    began = time.time_ns()
    stamps, facts = take_stamps(), np.zeros(len(names), dtype)
    if old := load_arrays(kind, root):
        rows = np.searchsorted(old["names"], names).clip(max=len(old["names"]) - 1)
        is_same = (old["names"][rows] == names) & (old["stamps"][rows] == stamps).all(1)
        facts[is_same] = old["facts"][rows[is_same]]
    unread = np.flatnonzero((facts == np.zeros(1, dtype)) & (stamps[:, 0] > 0)).tolist()
    if not unread:
        return facts

    # A file that has only just changed gets dates that never match, so it is read again.
    stamps[stamps[:, 2] > began - SETTLED_AFTER_NS, 1:] = -1
    # With small files most of the time is Python's, and further threads only fight over the GIL.
    threads = 2 if stamps[unread, 0].mean() < SMALL_FILE_BYTES else 8
    try:
        found = in_threads(read, unread, threads, chunk_size=64, title=f"Reading {root}")
        for index, row in zip(unread, found, strict=True):
            facts[index] = row
    finally:  # After Ctrl-C, the next start continues from here.
        _add_rows(kind, root, names=names, stamps=stamps, facts=facts)
    return facts


def _add_rows(kind: str, root: Path, **columns: np.ndarray) -> None:
    """Keep the stored rows of other files too, because splits and subsets share a root."""
    for key, old in load_arrays(kind, root).items():
        columns[key] = np.concatenate([columns[key], old])
    _, newest = np.unique(columns["names"], return_index=True)
    store_arrays(kind, root, **{key: column[newest] for key, column in columns.items()})
