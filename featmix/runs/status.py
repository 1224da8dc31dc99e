"""What state each folder of a root is in. Nothing here writes, and no folder makes it fail."""

import json
import os
import re
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from zipfile import is_zipfile

from featmix.backbones.dropped import NOTE
from featmix.errors import FeatmixError
from featmix.registry import METHODS
from featmix.runs.folder import RunFolder, check_format
from featmix.runs.labels import Labels
from featmix.runs.stored_sections import read_sections

STATES = ("finished", "running", "stopped", "failed", "damaged")
FOLDER_NAME = re.compile(r"-(?P<label>[^-]+)-s\d+-(?P<hash>[0-9a-f]{10})$")
# An epoch of CIFAR fits into the first, and one of ImageNet into the second.
TAIL_BYTES = (1 << 16, 1 << 20)
HISTORY, LONG_HISTORY_BYTES = b'\n "history": [', 1 << 13
MISSHAPEN = (LookupError, TypeError, ValueError, AttributeError)


@dataclass
class RunStatus:
    folder: RunFolder
    state: str = "damaged"
    kind: str = "train"  # or the name of a stage
    hash: str = ""
    identity: dict[str, Any] = field(default_factory=dict)  # empty if the folder does not tell it
    labels: Labels = field(default_factory=Labels)
    dataset_root: str | None = None
    weights: str | None = None  # its backbone.weights
    epoch: int | None = None  # the last that it has finished
    step: int | None = None  # of an unfinished run
    metric: str = ""
    scores: dict[str, float] = field(default_factory=dict)  # by split, the latest
    notes: list[str] = field(default_factory=list)  # a failure's cause, damage, and so on


def read_statuses(root: Path) -> tuple[list[RunStatus], list[Path]]:
    """Return the run folders in `root`, and the folders in it that are roots themselves."""
    with os.scandir(root) as entries:
        paths = [root / name for name in sorted(e.name for e in entries) if name[0] != "."]
    found = [read_status(RunFolder(path)) for path in paths]
    others = (path for path, status in zip(paths, found, strict=True) if not status)
    return [status for status in found if status], list(filter(_holds_runs, others))


def _holds_runs(path: Path) -> bool:
    with suppress(OSError):
        return any(FOLDER_NAME.search(each.name) for each in path.iterdir())
    return False


def read_status(folder: RunFolder) -> RunStatus | None:
    """Return None for what is no run folder."""
    named = FOLDER_NAME.search(folder.path.name)
    status = RunStatus(folder, hash=named["hash"] if named else "")
    try:
        files = {entry.name for entry in os.scandir(folder.path)}
    except OSError as error:
        status.notes.append(f"The folder cannot be read: {error.strerror}.")
        return status if named and not isinstance(error, NotADirectoryError) else None
    if not named and not files & {folder.result.name, folder.metrics.name}:
        return None
    # In this order, so that a run which finishes just now is not taken for stopped.
    is_running = folder.result.name not in files and folder.is_running
    is_finished = folder.result.name in files or os.path.lexists(folder.result)
    if is_finished and _read_result(status):
        status.state = "finished"
    else:
        _read_unfinished(status, named["label"] if named else "")
    has_config = _read_config(status)

    is_whole = folder.checkpoint.name not in files or is_zipfile(folder.checkpoint)
    is_dropped = NOTE in files and folder.checkpoint.name not in files
    if not is_whole:
        status.notes.append(f"{folder.checkpoint.name} is damaged, or cannot be read.")
    if is_dropped:
        status.notes.append("Its weights were dropped.")
    if is_running:
        status.state = "running"
    elif not is_finished:
        if has_failed := folder.error.name in files:
            status.notes.insert(0, _cause(folder.error))
        if not has_config and not folder.config.exists():
            status.notes.append(f"It has no {folder.config.name}.")
        if has_config and is_whole and not is_dropped:
            status.state = "failed" if has_failed else "stopped"
    return status


def _read_result(status: RunStatus) -> bool:
    path = status.folder.result
    try:
        result = _without_long_history(path.read_bytes())
        check_format(result, path)
        kind, identity = str(result["kind"]), _identity(result["provenance"])
        if kind == "train" or "metric" in result:
            last, name = result["last"], result["metric"]["name"]
            held_out = {"val": float(last["val"][name])} if "val" in last else {}
            status.metric, status.scores = str(name), held_out | {"test": float(last[name])}
            status.epoch = int(last["epoch"])
        status.kind, status.hash, status.identity = kind, str(result["hash"]), identity
        status.dataset_root = _text(result.get("dataset_root"))
    except FeatmixError as error:
        status.notes.append(str(error).replace(str(path), path.name))
    except OSError as error:
        status.notes.append(f"{path.name} cannot be read: {error.strerror}.")
    except MISSHAPEN as error:
        status.notes.append(f"{path.name} is damaged ({type(error).__name__}: {error}).")
    else:
        return True
    return False


def _without_long_history(text: bytes) -> Any:
    """Parse a result.json. Its history would take twenty times as long as the rest."""
    start = text.find(HISTORY) + len(HISTORY)
    end = text.find(b"]", start)  # its rows hold only numbers
    # A crash or a broken copy leaves a file that is cut short, or that has blocks of zeros.
    if start >= len(HISTORY) and end - start > LONG_HISTORY_BYTES and b"\0" not in text:
        with suppress(ValueError):
            return json.loads(text[:start] + text[end:])
    return json.loads(text)


def _identity(provenance: Any) -> dict[str, Any]:
    identity = provenance["identity"]
    recipe = identity.get("recipe", {})
    sections = [recipe.get(name, {}) for name in ("dataset", "aug", "train")]
    for part in (*sections, identity.get("stages", {}), identity.get("data", {})):
        if not isinstance(part, dict):
            raise TypeError("its identity is not laid out as featmix writes it")
    return identity


def _read_unfinished(status: RunStatus, label: str) -> None:
    with suppress(OSError, *MISSHAPEN):  # the first releases wrote no such file
        status.identity = _identity(json.loads(status.folder.provenance.read_bytes()))
    if status.identity:
        is_stage = "train" not in status.identity.get("recipe", {})
    else:
        is_stage = any(label in entry.target.stage_revisions for entry in METHODS.values())
    if is_stage:
        status.kind = label or "stage"
    with suppress(OSError, *MISSHAPEN):
        _read_progress(status)


def _read_progress(status: RunStatus) -> None:
    """From the end of metrics.jsonl, whose last line may be half written."""
    with status.folder.metrics.open("rb") as file:
        size = file.seek(0, os.SEEK_END)
        for length in TAIL_BYTES:
            file.seek(max(0, size - length))
            tail = file.read(length)
            end = tail.rfind(b"}\n")
            scored = tail.rfind(b'"test/', 0, max(end, 0))
            if scored >= 0 or size <= length:
                break

    def row_at(place: int) -> dict[str, Any]:
        return json.loads(tail[tail.rfind(b"\n", 0, place) + 1 : tail.index(b"\n", place)])

    status.epoch = status.step = 0
    if end >= 0:
        row = row_at(end)
        status.step, status.epoch = int(row["step"]), int(row["epoch"]) - ("train/loss" not in row)
    if scored >= 0:
        row = row_at(scored)
        # A task gives its main metric first.
        status.metric = next(key for key in row if key.startswith("test/")).removeprefix("test/")
        keys = {split: f"{split}/{status.metric}" for split in ("val", "test")}
        status.scores = {split: float(row[key]) for split, key in keys.items() if key in row}


def _read_config(status: RunStatus) -> bool:
    path = status.folder.config
    try:
        config = read_sections(path, "dataset", "backbone", "run")
        status.labels, status.weights = Labels.of(config), _text(config["backbone"]["weights"])
        status.dataset_root = _text(config["dataset"]["root"])
    except FileNotFoundError:  # results are often copied without it
        pass
    except OSError as error:
        status.notes.append(f"{path.name} cannot be read: {error.strerror}.")
    except MISSHAPEN:
        status.notes.append(f"{path.name} is damaged.")
    else:
        return True
    return False


def _text(value: Any) -> str | None:
    return None if value is None else str(value)


def _cause(path: Path) -> str:
    """The first line of the last exception's message."""
    try:
        text = path.read_text(encoding="utf-8", errors="replace")
    except OSError as error:
        return f"{path.name} cannot be read: {error.strerror}."
    lines = f"\n{text}".rpartition("\nTraceback (most recent call last):")[2].split("\n")
    cause = next((line for line in lines if line[:1].strip()), "")
    return re.sub(r"^featmix\.[\w.]+: ", "", cause) or f"{path.name} is empty. Was the disk full?"
