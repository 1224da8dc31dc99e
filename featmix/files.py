"""Writes that a kill or a full disk cannot leave half done, and where caches go."""

import errno
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from featmix.errors import FeatmixError

NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` once it is whole and on the disk."""
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as file:
        file.write(text.encode())


@contextmanager
def naming_full_disk(place: Path | None = None) -> Iterator[None]:
    """Turns a write that found no room into one line. torch.save hides it behind another error."""
    try:
        yield
    except (OSError, RuntimeError) as error:
        for cause in (error, error.__context__):
            if isinstance(cause, OSError) and cause.errno in NO_ROOM:
                raise FeatmixError(
                    f"Cannot write to {place or cause.filename or 'the disk'}: {cause.strerror}. "
                    "Make room, and repeat the command: what was saved is whole."
                ) from error
        raise


def cache_folder() -> Path:
    if chosen := os.environ.get("FEATMIX_CACHE"):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "featmix"
