"""Runs that a command seems to ask for, but does not: their hashes differ from its job's."""

import glob
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import yaml

from featmix.console import say, warn
from featmix.errors import FeatmixError
from featmix.runs.folder import RunFolder
from featmix.runs.identity import differing_keys
from featmix.runs.job import Job

MOST_SETTINGS = 3  # a run that differs in more is another experiment
WORDS = {"batch_split": "devices or accumulation", "revisions": "revisions of the code"}


def finished_near_misses(job: Job) -> Iterator[tuple[Path, str]]:
    """The finished runs of the recipe that `job` has yet to train, each with what differs."""
    for folder in () if job.reusable else _namesakes(job):
        with suppress(FeatmixError, OSError, KeyError):  # unfinished or damaged
            keys = differing_keys(job.identity, folder.read_result()["provenance"]["identity"])
            if not any(key.startswith("recipe") for key in keys):
                yield folder.path, _in_words(keys)


def name_stopped_near_misses(job: Job, by_settings: bool) -> None:
    """Before `job` starts from step 0, names the stopped runs of its recipe. With `by_settings`,
    also the latest run if it was stopped, and differs in only a few settings."""
    folders = [] if job.folder.path.exists() else _namesakes(job)
    for folder in folders:
        # It may be a colleague's, or be set aside just now. No other run may fail this one.
        with suppress(FeatmixError, OSError, KeyError):
            if not folder.finished and folder.checkpoint.exists() and not folder.is_running:
                _name_stopped(folder, job, by_settings and folder is folders[-1])


def _name_stopped(folder: RunFolder, job: Job, by_settings: bool) -> None:
    start = f"This run starts from step 0: the stopped run {folder.path} has"
    if not (provenance := folder.read_provenance()):
        if _has_config(folder, job):
            warn(f"{start} its settings, but other data, weights, precision or devices.")
        return
    keys = differing_keys(job.identity, provenance["identity"])
    settings = [key.removeprefix("recipe.") for key in keys if key.startswith("recipe.")]
    if not settings:
        warn(f"{start} its settings, but other {_in_words(keys)}.")
    elif by_settings and len(settings) <= MOST_SETTINGS:
        say(f"{start} another {' and '.join(settings)}.")


def _namesakes(job: Job) -> list[RunFolder]:
    """The other folders of its dataset, backbone, methods and seed, the latest last."""
    times = {}
    for path in set(Path(job.run.root).glob(f"{glob.escape(job.label)}-*")) - {job.folder.path}:
        with suppress(OSError):  # a link to a run that is gone
            times[path] = path.stat().st_mtime
    return [RunFolder(path) for path in sorted(times, key=times.__getitem__)]


def _has_config(folder: RunFolder, job: Job) -> bool:
    with suppress(OSError, yaml.YAMLError):
        keys = differing_keys(job.config, yaml.safe_load(folder.config.read_bytes()) or {})
        return all(key.startswith(("run", "wandb")) for key in keys)
    return False


def _in_words(keys: list[str]) -> str:
    splits = " and ".join(key.removeprefix("data.") for key in keys if key.startswith("data."))
    words = WORDS | {"data": f"{splits} data"}
    kinds = dict.fromkeys(key.partition(".")[0] for key in keys)
    return " and ".join(words.get(kind, kind.replace("_", " ")) for kind in kinds)
