"""The files of a run's folder: their names, how they are written, and the folder's lock.

`StoredRun` is a read-only snapshot of such a folder. Neither imports torch.
"""

import errno
import fcntl
import json
import os
import re
import shlex
import time
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple
from zipfile import BadZipFile, ZipFile

import yaml
from filelock import FileLock, Timeout
from pydantic import ValidationError

from featmix.console import say, warn
from featmix.errors import FeatmixError
from featmix.files import write_text
from featmix.runs.identity import digest
from featmix.runs.result import FORMAT, Result
from featmix.yaml_files import dump_settings

FOLDER_NAME = re.compile(r"-(?P<label>[^-]+)-s\d+-(?P<hash>[0-9a-f]{10})$")
YAML_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
DROPPED_NOTE = "weights-dropped.txt"

# A line of metrics.jsonl, which has one for each step. An epoch's last also has its metrics.
Row = dict[str, float]


def check_format(stored: Any, path: Path) -> None:
    if not isinstance(stored, dict) or not isinstance(stored.get("format"), int):
        raise FeatmixError(f"{path} was not written by featmix.")
    if stored["format"] > FORMAT:
        raise FeatmixError(
            f"{path} has format {stored['format']}, and this featmix reads up to {FORMAT}. "
            "Upgrade featmix."
        )


def describe_damage(error: Exception) -> str:
    """Return in one line what is wrong with a file's content."""
    if isinstance(error, ValidationError):
        first = error.errors()[0]
        return ": ".join([*map(str, first["loc"]), first["msg"]])
    return f"{type(error).__name__}: {error}"


def is_run(path: Path) -> bool:
    """Return True if the folder is named as a run is, or has a run's files."""
    if FOLDER_NAME.search(path.name):
        return True
    folder = RunFolder(path)
    return any(map(os.path.lexists, (folder.result, folder.metrics, folder.provenance)))


class RunFolder:
    """The folder of a run or stage.

    Beside such folders, a root has `.locks/`, `.replaced/` for the earlier folders of runs that
    were trained again, and `.sweeps/` for each sweep's summary and its snapshot of any plugins.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.config = path / "config.yaml"
        self._config_as_json = path / "run.json"
        self.metrics = path / "metrics.jsonl"
        self.checkpoint = path / "checkpoint.pt"
        self.best = path / "best.pt"
        self.result = path / "result.json"
        self.error = path / "error.txt"
        self.provenance = path / "provenance.json"
        self.dropped_note = path / DROPPED_NOTE  # left by `featmix runs --drop weights`
        self.wandb_id = path / "wandb-id.txt"
        # This exists until the command with run.fresh=true that began the run has finished.
        self.begun_afresh = path / ".begun-afresh"
        # The lock lies beside the folder, so that it outlives `set_aside`.
        self._lock = path.parent / ".locks" / f"{path.name}.lock"
        self._last_command = self._lock.with_name(f"{path.name}.command")

    @property
    def finished(self) -> bool:
        return self.result.exists()

    @property
    def weights_dropped(self) -> bool:
        return os.path.lexists(self.dropped_note) and not self.checkpoint.exists()

    def read_config(self) -> dict[str, Any]:
        """Return config.yaml as plain data.

        Parsing YAML takes a hundred times as long as JSON, so run.json serves in its place, unless
        the YAML was edited since or an earlier release wrote it.
        """
        text = self.config.read_bytes()
        with suppress(OSError, ValueError, LookupError, TypeError):
            copy = json.loads(self._config_as_json.read_bytes())
            if copy["config_crc"] == zlib.crc32(text):
                return copy["config"]
        with suppress(yaml.YAMLError, ValueError):
            match config := yaml.load(text, YAML_LOADER):
                case {"dataset": {}, "backbone": {}, "run": {}}:
                    return config
        raise FeatmixError(f"{self.config} is damaged: it is not a whole featmix config.")

    def write_config(self, config: dict[str, Any]) -> None:
        text = dump_settings(config)
        write_text(self.config, text)
        copy = {"config_crc": zlib.crc32(text.encode()), "config": config}
        write_text(self._config_as_json, json.dumps(copy))

    def read_result(self) -> dict[str, Any]:
        """Return all of result.json, as it was written. It is checked against `Result`."""
        try:
            result = json.loads(self.result.read_bytes())
            check_format(result, self.result)
            Result.model_validate(result)
        except (json.JSONDecodeError, UnicodeError, ValidationError) as error:
            remedy = ", which writes it again from the checkpoint"
            if self.weights_dropped:
                remedy = " with run.fresh=true: the weights were dropped, so it must train again"
            raise FeatmixError(
                f"{self.result} is damaged ({describe_damage(error)}). Delete it and repeat the "
                f"run's command{remedy}."
            ) from error
        return result

    def write_result(self, result: dict[str, Any]) -> None:
        result = {"format": FORMAT, **result}
        Result.model_validate(result)
        write_text(self.result, json.dumps(result, indent=1) + "\n")

    def read_provenance(self) -> dict[str, Any] | None:
        """Return the record of the code that worked here, or None if the folder has none."""
        if self.finished:
            return self.read_result()["provenance"]
        try:
            return json.loads(self.provenance.read_bytes())
        except (FileNotFoundError, ValueError):
            return None

    def write_provenance(self, provenance: dict[str, Any]) -> None:
        write_text(self.provenance, json.dumps(provenance))

    def save_times(self) -> list[int]:
        """Return the times of the weights and arrays, which change whenever work is saved."""
        saves = sorted([*self.path.glob("*.pt"), *self.path.glob("*.npz")])
        return [path.stat().st_mtime_ns for path in saves]

    def array_digests(self) -> dict[str, str]:
        """Return a digest of each readable .npz, made from the archive's own checksums."""
        digests = {}
        for path in sorted(self.path.glob("*.npz")):
            with suppress(BadZipFile), ZipFile(path) as archive:
                digests[path.name] = digest({e.filename: e.CRC for e in archive.infolist()})
        return digests

    def edited_arrays(self) -> dict[str, str]:
        """Return the digests of a finished stage's arrays that are not as the stage wrote them."""
        now, written = self.array_digests(), self.read_result().get("arrays", {})
        return {name: now[name] for name in now if written.get(name, now[name]) != now[name]}

    def begin(self, config: dict[str, Any], is_fresh: bool = False) -> None:
        """Make the folder ready for work, new or continued. The caller holds the lock."""
        self.path.mkdir(exist_ok=True)
        for leftover in (self.error, *self.path.glob(".*.partial")):
            leftover.unlink(missing_ok=True)
        self.write_config(config)
        if is_fresh:
            self.begun_afresh.touch()

    def end_fresh_start(self) -> None:
        """After this, run.fresh=true trains the run again instead of resuming or keeping it."""
        with suppress(OSError):  # There was no such start, or the folder is read-only.
            self.begun_afresh.unlink()

    def set_aside(self) -> None:
        if self.path.exists():
            shelf = self.path.parent / ".replaced"
            shelf.mkdir(exist_ok=True)
            moved = self.path.rename(shelf / f"{self.path.name}-{time.time_ns()}")
            say(f"The earlier run is now in {moved}")

    @contextmanager
    def claim(self, command: str, wait: bool) -> Iterator[bool]:
        """Lock the folder for work, and yield True if this command has held it before.

        Jobs of one command wait for each other. Another command is refused, unless `wait` is set.
        """
        lock = FileLock(self._lock)
        try:
            self._lock.parent.mkdir(parents=True, exist_ok=True)
            # Wait 2 s, so that a process that has just taken the lock can write its id.
            lock.acquire(timeout=2)
        except Timeout:
            if not wait and not self._was_last_claimed_by(command):
                raise FeatmixError(
                    f"{self.path} is already running in another process. Let that one finish, "
                    "or stop it and repeat this command."
                ) from None
            say(f"Waiting for another job to finish {self.path.name}")
            lock.acquire(poll_interval=0.5)
        except OSError as error:
            raise FeatmixError(
                f"Cannot write to run.root={self.path.parent} ({error.strerror}). Choose another."
            ) from error
        try:
            held_before = self._was_last_claimed_by(command)
            write_text(self._last_command, command)
            yield held_before
        finally:
            lock.release()

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Lock the folder for a change to a finished run."""
        self._lock.parent.mkdir(exist_ok=True)
        try:
            with FileLock(self._lock, timeout=2):
                yield
        except Timeout:
            raise FeatmixError(f"{self.path} is in use by another process.") from None

    @property
    def is_running(self) -> bool:
        """This creates no file. Its own brief lock is shorter than a starting job's wait."""
        own = RunFolder(self.path.resolve()) if self.path.is_symlink() else self
        try:
            with own._lock.open("rb") as file:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except OSError as error:
            # On a file system without flock, the file itself is filelock's lock.
            return error.errno in (errno.EWOULDBLOCK, errno.ENOSYS)
        return False

    def _was_last_claimed_by(self, command: str) -> bool:
        return self._last_command.exists() and self._last_command.read_text() == command


def refuse_if_dropped(path: Path) -> None:
    """Raise if the weights file `path` is missing because it was dropped."""
    if path.suffix == ".pt" and not path.exists() and (path.parent / DROPPED_NOTE).exists():
        folder = path.parent.absolute()
        raise FeatmixError(
            f"The weights of {folder} are needed, but `featmix runs --drop weights` has dropped "
            f"them. Restore {path.name}, or train that run again: {command_to_repeat(folder)}"
        )


def command_to_repeat(run_folder: Path) -> str:
    again = ["--config-path", str(run_folder), "run.fresh=true"]
    return f"featmix train {shlex.join(again)}"


class Labels(NamedTuple):
    """A run's name and tags. They are kept in config.yaml, and outlast commands that give none."""

    name: str | None = None
    tags: tuple[str, ...] = ()

    @classmethod
    def of(cls, config: dict[str, Any]) -> "Labels":
        run = config.get("run", {})
        name, tags = run.get("name"), run.get("tags") or []
        tags = tags if isinstance(tags, list) else [tags]  # The file may be edited by hand.
        return cls(None if name is None else str(name), tuple(map(str, tags)))

    def updated(self, name: str | None, tags: Iterable[str] | None) -> "Labels":
        """A name replaces the old one, and tags are added, since two sweeps may share a run.

        An empty name or list clears the old value.
        """
        name = self.name if name is None else name or None
        if tags is None:
            return Labels(name, self.tags)
        return Labels(name, tuple(dict.fromkeys([*self.tags, *tags])) if tags else ())

    def put_in(self, config: dict[str, Any]) -> dict[str, Any]:
        own = {"name": self.name, "tags": list(self.tags) or None}
        return config | {"run": config.get("run", {}) | own}


def read_labels(folder: RunFolder) -> Labels:
    try:
        return Labels.of(folder.read_config())
    except (FeatmixError, OSError):
        return Labels()


def relabel(folder: RunFolder, name: str | None, tags: list[str] | None) -> None:
    """Update a finished run's labels. A failure is only a warning, since the result stands."""
    if (stored := read_labels(folder)).updated(name, tags) == stored:
        return
    try:
        with folder.locked():
            config = folder.read_config()
            labels = Labels.of(config).updated(name, tags)
            folder.write_config(labels.put_in(config))
    except (FeatmixError, OSError) as error:
        warn(f"The name and tags of {folder.path} are not changed: {error}")
        return
    if labels.name != stored.name:
        was = f" (it was {stored.name})" if stored.name else ""
        say(f"Its name is now {labels.name or 'cleared'}{was}.")
    if labels.tags != stored.tags:
        say(f"Its tags are now {', '.join(labels.tags) or 'cleared'}.")


def append_rows(path: Path, rows: Iterable[Row]) -> None:
    """Write the rows through to the disk, so that no checkpoint is ever ahead of them."""
    with path.open("a") as file:
        file.writelines(json.dumps(row) + "\n" for row in rows)
        file.flush()
        os.fsync(file.fileno())


def rewind(path: Path, last_step: int) -> list[Row]:
    """Cut off the steps that a resumed run takes again, and return those that stay."""
    rows = []
    size = 0
    with path.open("a+b") as file:
        file.seek(0)
        for line in file:
            try:
                row = json.loads(line)
            except ValueError:  # A kill has cut this line short.
                break
            if row["step"] > last_step:
                break
            rows.append(row)
            size += len(line)
        file.truncate(size)
    return rows
