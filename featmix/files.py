"""Writes that leave nothing half done and spare the user's files; featmix's own folders."""

import errno
import hashlib
import os
import shutil
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import BinaryIO

from filelock import FileLock

from featmix.console import warn
from featmix.errors import FeatmixError

_PACKAGE = Path(__file__).resolve().parent
# A wheel carries these folders inside the package; a checkout has them beside it.
_HOME = _PACKAGE if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent
CONF_DIR, RESULTS_DIR = _HOME / "conf", _HOME / "results"

NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
# Beside a command's outputs, this file has a line with the digest and the name of each.
OUTPUT_RECORD = ".featmix-outputs"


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
def writing_outputs(folder: Path, last: str = "", is_own: bool = False) -> Iterator[Path]:
    """Yield an empty folder, whose files move to `folder` when the block ends without an error.

    They replace only featmix's own unedited outputs. If any other file is in the way, none moves.

    Args:
        last: the file that marks the outputs as complete. It is absent while the others move.
        is_own: featmix chose `folder`, so a file in the way is moved aside and not refused.
    """
    folder.mkdir(parents=True, exist_ok=True)
    for leftover in folder.glob(".featmix-*.partial"):
        # A command that is still writing holds its lock. A killed one does not.
        with suppress(OSError), FileLock(leftover / "lock", timeout=0):
            shutil.rmtree(leftover)
    with TemporaryDirectory(".partial", ".featmix-", folder) as work, FileLock(Path(work, "lock")):
        (scratch := Path(work, "files")).mkdir()
        yield scratch
        files = sorted(scratch.iterdir(), key=lambda file: (file.name == last, file.name))
        lines = {folder / file.name: _record_line(file) for file in files}
        for target, line in lines.items():
            if not (target.is_file() and _record_line(target) == line):
                _make_way(target, is_own)
        # The record comes first, so that a command that is killed below can be repeated.
        with (folder / OUTPUT_RECORD).open("ab") as record:
            record.writelines(sorted(set(lines.values()) - _recorded(folder)))
        if last:
            (folder / last).unlink(missing_ok=True)
        for file in files:
            file.replace(folder / file.name)


def is_output(path: Path) -> bool:
    """Return True if `writing_outputs` wrote this file, and it has not been edited since."""
    return path.is_file() and not path.is_symlink() and _record_line(path) in _recorded(path.parent)


def check_replaceable(path: Path) -> None:
    """Refuse as `writing_outputs` would. Call it before long work."""
    if os.path.lexists(path) and not is_output(path):
        raise FeatmixError(
            f"{path} exists, and featmix has no record of writing it as it is now. "
            "Nothing was written. Move it away, or give another --out."
        )


def _make_way(target: Path, is_own: bool) -> None:
    if is_own and os.path.lexists(target) and not is_output(target):
        (shelf := target.parent / ".replaced").mkdir(exist_ok=True)
        moved = target.rename(shelf / f"{time.time_ns()}-{target.name}")
        warn(f"{target} may have been edited, so it is kept as {moved}.")
    check_replaceable(target)


def _record_line(path: Path) -> bytes:
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    return os.fsencode(f"{digest}  {path.name}\n")


def _recorded(folder: Path) -> set[bytes]:
    record = folder / OUTPUT_RECORD
    return set(record.read_bytes().splitlines(keepends=True)) if record.exists() else set()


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
