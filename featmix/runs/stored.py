"""A run as it lies on the disk, for listings, tables and `--drop`. Imports no torch."""

import json
import os
import re
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar
from zipfile import is_zipfile

from pydantic import BaseModel, ValidationError

from featmix.errors import FeatmixError
from featmix.runs.folder import FOLDER_NAME, Labels, RunFolder, is_run
from featmix.runs.result import History, Result, check_provenance
from featmix.runs.scores import Scores, read_scores, training_stamp

STATES = ("finished", "running", "stopped", "failed", "damaged")
PARSE_ERRORS = (LookupError, TypeError, ValueError, AttributeError)
TAIL_BYTES = 1 << 20  # An epoch of ImageNet's metrics.jsonl fits into this.

Model = TypeVar("Model", bound=BaseModel)


class StoredRun:
    """A snapshot of a run's folder. It never writes, and a damaged file does not make it raise.

    Each file is read when it is first needed. To see later changes, open the folder again.
    """

    def __init__(self, folder: RunFolder) -> None:
        self.folder, self.path = folder, folder.path
        self.result: Result | None = None
        self.damage = ""  # why its result cannot be read
        # The lock is checked first, so that a run which finishes just now is not taken for stopped.
        self.is_running = not os.path.lexists(folder.result) and folder.is_running
        try:
            # A folder that cannot be entered may hold a result too.
            if os.path.lexists(folder.result) or not os.access(self.path, os.X_OK):
                self.result = self._read(Result)
        except FeatmixError as error:
            self.damage = str(error).replace(str(folder.result), folder.result.name)
        except OSError as error:
            self.damage = f"{folder.result.name} cannot be read: {error.strerror}."

    @classmethod
    def open(cls, path: Path) -> "StoredRun":
        return cls(RunFolder(path))

    @classmethod
    def scan(cls, root: Path) -> list["StoredRun"]:
        """Return the runs and stages in `root`, in the order of their folders' names."""
        return [cls.open(path) for path in _folders_in(root) if is_run(path)]

    def _read(self, model: type[Model]) -> Model:
        with suppress(ValidationError):
            return model.model_validate_json(self.folder.result.read_bytes())
        # Python's slower parser names the damage, and accepts a path that is not valid Unicode.
        return model.model_validate(self.folder.read_result())

    @property
    def history(self) -> list[dict[str, float]]:
        """A finished run's metrics, a row for each epoch. Raises ValueError if they are damaged."""
        return self._read(History).history

    @cached_property
    def config(self) -> dict[str, Any]:
        """config.yaml, or {} if it is damaged or missing. Results are often copied without it."""
        with suppress(FeatmixError, OSError):
            return upgrade(self.folder.read_config())
        return {}

    @cached_property
    def identity(self) -> dict[str, Any]:
        """What was hashed. Empty for an unfinished run without provenance.json."""
        if self.result:
            return self.result.provenance["identity"]
        with suppress(OSError, ValueError):
            return check_provenance(json.loads(self.folder.provenance.read_bytes()))["identity"]
        return {}

    @property
    def hash(self) -> str:
        return self.result.hash if self.result else self._in_name("hash")

    @property
    def kind(self) -> str:
        """Return "train", or the name of a stage."""
        if self.result:
            return self.result.kind
        label = self._in_name("label")
        if not self.identity:  # The first release wrote no provenance.json, and had two stages.
            return label if label in ("mining", "pool") else "train"
        return "train" if "train" in self.identity.get("recipe", {}) else label or "stage"

    def _in_name(self, part: str) -> str:
        named = FOLDER_NAME.search(self.path.name)
        return named[part] if named else ""

    @property
    def labels(self) -> Labels:
        return Labels.of(self.config)

    @property
    def dataset_root(self) -> str | None:
        root = self.result and self.result.dataset_root
        return root or self.config.get("dataset", {}).get("root")

    def scores(self, name: str) -> Scores | None:
        """Return what `featmix eval` kept of this training under `name`. Raise if it is damaged."""
        assert self.result and self.result.last
        return read_scores(self.path, name, training_stamp({"last": self.result.last.model_dump()}))

    @cached_property
    def state(self) -> str:
        """One of `STATES`."""
        if self.result or self.is_running:
            return "finished" if self.result else "running"
        if (
            self.damage
            or not self.config
            or self._has_bad_checkpoint
            or self.folder.weights_dropped
        ):
            return "damaged"
        return "failed" if self.folder.error.exists() else "stopped"

    @property
    def _has_bad_checkpoint(self) -> bool:
        return os.path.lexists(self.folder.checkpoint) and not is_zipfile(self.folder.checkpoint)

    @property
    def notes(self) -> list[str]:
        """Sentences on a failure's cause, and on files that are damaged or gone."""
        folder, notes = self.folder, [self.damage]
        has_ended_early = not (self.result or self.damage or self.is_running)
        if has_ended_early and folder.error.exists():
            notes.append(_cause(folder.error))
        if not self.config and (has_ended_early or os.path.lexists(folder.config)):
            notes.append(f"{folder.config.name} is missing or damaged.")
        if self._has_bad_checkpoint:
            notes.append(f"{folder.checkpoint.name} is damaged, or cannot be read.")
        if folder.weights_dropped:
            notes.append("Its weights were dropped.")
        return list(filter(None, notes))

    def latest_rows(self) -> tuple[dict[str, float], dict[str, float]]:
        """Return the last row of metrics.jsonl, and the last that has scores. Both may be empty."""
        with self.folder.metrics.open("rb") as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) - TAIL_BYTES))
            tail = file.read().rpartition(b"\n")[0]  # The rest is half written.
        before, found, after = tail.rpartition(b'"test/')
        scored = before.rpartition(b"\n")[2] + found + after.partition(b"\n")[0] if found else b"{}"
        return json.loads(tail.rpartition(b"\n")[2] or b"{}"), json.loads(scored)


def upgrade(config: dict[str, Any], **further: Any) -> dict[str, Any]:
    """Add the dataset's keys that give a config of release 0.1 the meaning that it had there.

    Every reader of a stored config calls this. `further` are more such keys.
    """
    match config:
        # A stored config lists every key of its release, and one that a user wrote does not.
        case {"dataset": {"cut_banner": _} as dataset} if "split_by" not in dataset:
            earlier = {"split_by": "position", "ignore": [], "group_column": "none", **further}
            config = config | {"dataset": earlier | dataset}
    match config:
        case {"pretraining": {"resolved": dict(resolved)} as section}:
            config = config | {"pretraining": section | {"resolved": upgrade(resolved, **further)}}
    return config


def inner_roots(root: Path) -> list[Path]:
    """Return the folders in `root` that hold runs themselves, which `scan` does not enter."""
    others = [path for path in _folders_in(root) if not is_run(path)]
    return [path for path in others if any(map(is_run, _folders_in(path)))]


def _folders_in(root: Path) -> list[Path]:
    return [path for path in sorted(root.glob("[!.]*")) if not os.path.isfile(path)]  # noqa: PTH113


def _cause(path: Path) -> str:
    """Return the first line of the last exception's message in a traceback."""
    try:
        text = path.read_text(encoding="utf-8", errors="replace")
    except OSError as error:
        return f"{path.name} cannot be read: {error.strerror}."
    lines = f"\n{text}".rpartition("\nTraceback (most recent call last):")[2].split("\n")
    cause = next((line for line in lines if line[:1].strip()), "")
    return re.sub(r"^featmix\.[\w.]+: ", "", cause) or f"{path.name} is empty. Was the disk full?"
