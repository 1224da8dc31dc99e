"""Listings kept between runs, so that ImageNet's 1.28 million files are visited once."""

import hashlib
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path

import numpy as np

from featmix.data.listing import Listing, file_sizes, scan, stamp
from featmix.files import cache_folder, replacing

# Raise it when a tree would be listed differently.
FORMAT = 2
# Rewriting a file leaves its folder's times alone, so this many files are looked at again.
SPOT_CHECKS = 5000
# Some file systems keep times in steps of two seconds, and would hide a second change.
SETTLED_AFTER_NS = 2_000_000_000

_trust_cache = ContextVar("trust_cache", default=True)


def listing_of(root: Path) -> Listing:
    listing = _stored(root) if _trust_cache.get() else None
    if listing is None:
        began = time.time_ns()
        listing = scan(root)
        changed = listing.stamps[:, 0]
        recent = (changed > began - SETTLED_AFTER_NS) & (changed <= time.time_ns())
        with suppress(OSError, RuntimeError):  # no cache only costs time; RuntimeError: no home
            _store(root, None if recent.any() else listing)
    return listing


@contextmanager
def rebuilding() -> Iterator[None]:
    """Within this, every tree is listed afresh, and its index replaced."""
    token = _trust_cache.set(False)
    try:
        yield
    finally:
        _trust_cache.reset(token)


def spread(count: int, limit: int) -> np.ndarray:
    """At most `limit` indices, evenly spread over `count`."""
    taken = min(count, limit)
    return np.arange(taken) * count // max(taken, 1)


def _index_file(root: Path) -> Path:
    key = hashlib.sha256(os.fsencode(root.resolve())).hexdigest()[:24]
    return cache_folder() / "index" / f"{key}-v{FORMAT}.npz"


def _store(root: Path, listing: Listing | None) -> None:
    path = _index_file(root)
    if listing is None:
        path.unlink(missing_ok=True)
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as file:
        np.savez(file, **vars(listing))


def _stored(root: Path) -> Listing | None:
    try:
        with _index_file(root).open("rb") as file, np.load(file, allow_pickle=False) as arrays:
            listing = Listing(**arrays)
        return listing if _is_current(root, listing) else None
    except Exception:  # absent, damaged (the archive has checksums), or a folder has gone
        return None


def _is_current(root: Path, listing: Listing) -> bool:
    stamps = [stamp(root / folder) for folder in listing.folder_names()]
    if not np.array_equal(stamps, listing.stamps):
        return False
    # Missing or empty files are the ones most likely to have been repaired in place.
    invalid = np.flatnonzero(listing.sizes <= 0)
    checked = np.union1d(spread(len(listing.names), SPOT_CHECKS), invalid)
    return np.array_equal(file_sizes(root, listing.names[checked]), listing.sizes[checked])
