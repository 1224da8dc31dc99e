"""For `featmix runs --drop`: which files of finished runs may go, and their removal."""

import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from datetime import date
from pathlib import Path
from typing import Any

from featmix.errors import FeatmixError
from featmix.files import write_text
from featmix.runs.folder import RunFolder
from featmix.runs.stored import StoredRun


@dataclass
class Drop:
    """What would be removed from one folder, as it is shown to the user."""

    folder: RunFolder
    sizes: dict[Path, int]  # the bytes that each file would lose

    def __post_init__(self) -> None:
        self._shown = self._stamps()

    def _stamps(self) -> list[tuple[int, int, int]]:
        stats = (path.stat() for path in (self.folder.result, *self.sizes))
        return [(stat.st_ino, stat.st_size, stat.st_mtime_ns) for stat in stats]

    def carry_out(self, remove: Callable[["Drop"], None]) -> None:
        """Remove the files. Raise if the run is in use, or has changed since it was shown."""
        with self.folder.locked():
            if not self.folder.finished or self._stamps() != self._shown:
                raise FeatmixError("It has changed since it was shown.")
            leftovers = leftover_sizes(self.folder)
            for path in leftovers:
                path.unlink()
            if self.sizes.keys() - leftovers.keys():
                remove(self)


def leftover_sizes(folder: RunFolder) -> dict[Path, int]:
    """Return the sizes of what killed commands left, such as a second copy of the weights."""
    return {path: path.stat().st_size for path in folder.path.glob(".*.partial") if path.is_file()}


def weights_sizes(folder: RunFolder) -> dict[Path, int]:
    return {path: path.stat().st_size for path in (folder.checkpoint, folder.best) if path.exists()}


def remove_weights(drop: Drop) -> None:
    # The note comes first, so that no kill leaves a folder that looks damaged.
    note = f"`featmix runs --drop weights` dropped this run's weights on {date.today()}.\n"
    write_text(drop.folder.dropped_note, note)
    for path in weights_sizes(drop.folder):
        path.unlink()


def reason_to_keep_all(run: StoredRun) -> str | None:
    folder = run.folder
    if run.state != "finished":
        return f"It is {run.state}." if run.state != "failed" else "It has failed."
    if any(path.is_symlink() for path in (folder.path, folder.checkpoint, folder.best)):
        return "It is a link to another place, where other runs may need it."
    return None


def linked_runs(runs: Sequence[StoredRun]) -> dict[str, str]:
    """Return the runs that a link in their root leads to, by folder name, each with a reason."""
    folders = [run.folder for run in runs]
    weights = (path for folder in folders for path in (folder.checkpoint, folder.best))
    root = folders[0].path.parent
    reasons: dict[str, str] = {}
    for link in filter(os.path.islink, (*root.iterdir(), *weights)):
        if root.resolve() in (target := Path(os.path.realpath(link))).parents:
            reasons[target.relative_to(root.resolve()).parts[0]] = f"The link {link} leads to it."
    return reasons


def reasons_to_keep_weights(runs: Sequence[StoredRun]) -> dict[str, str]:
    """Return why later commands need a run's weights, by folder name. `runs` is a whole root."""
    by_name = {run.path.name: run for run in runs}
    by_hash: dict[str, list[str]] = {}
    for name, run in by_name.items():
        by_hash.setdefault(run.hash, []).append(name)
    reasons: dict[str, str] = {}
    for user, run in by_name.items():
        if _may_need_any_run(run):
            reason = f"{run.folder.config} does not tell if that run builds on it. Restore the "
            reason += "file, finish that run, or move its folder out of the root."
            reasons |= dict.fromkeys(by_name.keys() - {user}, reason)
        for stage, digest in run.identity.get("stages", {}).items():
            for name in by_hash.get(str(digest), ()):
                reasons[name] = f"It is the {stage} stage of {user}."
        for key, path in _paths(run.config):
            # Any part of the path may name the run, since the root may have moved.
            parts = {*Path(path).parts, *Path(os.path.realpath(path)).parts}
            for name in parts & by_name.keys() - {user}:
                reasons[name] = f"{user} names it as {key}."
    stages = (name for name, run in by_name.items() if run.kind != "train")
    return reasons | dict.fromkeys(stages, "It is a stage, which later runs start from.")


def _may_need_any_run(run: StoredRun) -> bool:
    """Only the config names a run's starting weights, and only the identity its stages."""
    if run.identity:
        return bool(run.identity.get("weights")) and not run.config
    has_pretraining = (run.config.get("pretraining") or {}).get("resolved")
    return not run.config or run.kind != "train" or bool(has_pretraining)


def _paths(tree: Any, key: str = "") -> Iterator[tuple[str, str]]:
    """Yield every path in a config, with its key. A plugin may read a run's weights too."""
    if isinstance(tree, dict):
        for name, branch in tree.items():
            yield from _paths(branch, f"{key}.{name}".lstrip("."))
    elif isinstance(tree, list):
        for branch in tree:
            yield from _paths(branch, key)
    elif isinstance(tree, str) and "/" in tree and "\0" not in tree:
        yield key, tree
