"""Reads the finished runs under some roots, and says why each other folder is left out."""

import math
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from featmix.report.recipes import Flat, settings_of, stored_recipes
from featmix.runs.folder import describe_damage
from featmix.runs.result import Epoch, Result, is_folder_dataset
from featmix.runs.scores import Scores, scored_names
from featmix.runs.stored import PARSE_ERRORS, StoredRun, inner_roots
from featmix.settings import flatten


class FinishedRun:
    """A finished training, with its scores arranged for tables."""

    def __init__(self, stored: StoredRun) -> None:
        result, identity, rows = stored.result, stored.identity, stored.history
        assert result and result.metric and result.last and result.best
        self.stored, self.result, self.path, self.hash = stored, result, stored.path, result.hash
        self.copies = [stored]  # the folders that hold this very result
        self.seed = int(identity["recipe"]["seed"])
        self.settings = settings_of(identity["recipe"])
        # What else the hash holds and all seeds share, such as the data and the precision.
        self.conditions = flatten({k: identity[k] for k in identity.keys() - {"recipe", "stages"}})
        self.dataset = str(self.settings.get("dataset.name", "runs"))
        self.dataset_root = stored.dataset_root if is_folder_dataset(self.dataset) else None
        self.metric = result.metric  # it chose the best epoch
        self.best_epoch_split = "validation" if result.best.val else "test"
        self.epochs = result.last.epoch
        self.total_epochs = self.epochs + (result.mining_epochs or 0)
        # By "last" or "best", then by split and metric.
        self.values = {"last": _scores_at(result.last, rows), "best": _scores_at(result.best, rows)}
        if not math.isfinite(sum(at["test"][self.metric.name] for at in self.values.values())):
            raise ValueError(f"{self.metric.name} is not finite")
        # By split and metric, with NaN for an epoch that was not scored.
        self.history: dict[str, dict[str, np.ndarray]] = {}
        for key in sorted(set().union(*rows) - {"epoch"}):
            split, _, name = key.partition("/")
            curve = np.array([row.get(key) for row in rows], float)
            self.history.setdefault(split, {})[name] = curve
        self.history_epochs = np.array([row["epoch"] for row in rows], int)
        self.stages: dict[str, Result | None] = {}  # by name; None if the folder is not at hand
        self._scores: dict[str, Scores] = {}

    def is_reused_from(self, path: Path) -> bool:
        """Return True if the folder has the name under which featmix looks for this run."""
        ending = f"-s{self.seed}-{self.hash}"
        return path.name.startswith(f"{self.dataset}-") and path.name.endswith(ending)

    @property
    def scored_names(self) -> set[str]:
        return {name for copy in self.copies for name in scored_names(copy.path)}

    def scores(self, test_set: str) -> Scores:
        """Return what `featmix eval` has kept, in whichever copy of the run it was run."""
        if test_set not in self._scores:
            kept = (copy.scores(test_set) for copy in self.copies)
            self._scores[test_set] = next(filter(None, kept), Scores(metrics={}))
        return self._scores[test_set]


def _scores_at(epoch: Epoch, history: list[dict[str, float]]) -> dict[str, dict[str, float]]:
    """Return the scores by split and metric. Only the history has those of the training split."""
    row = next((row for row in reversed(history) if row["epoch"] == epoch.epoch), {})
    train = {key.removeprefix("train/"): row[key] for key in row if key.startswith("train/")}
    return epoch.by_split | ({"train": train} if train else {})


class LeftOut(NamedTuple):
    """A folder that no table counts."""

    run: StoredRun
    state: str  # "unfinished", "failed", "unreadable", "a copy" or "a folder of runs"
    detail: str = ""
    settings: Flat | None = None  # None if the folder does not tell its settings and seed
    seed: int = -1

    def __str__(self) -> str:
        return f"{self.run.path.name} is left out: {self.state}. {self.detail}".strip()


def states_of(settings: Flat, left_out: Sequence[LeftOut]) -> dict[int, str]:
    """Return by seed why a run with these settings is left out."""
    own = (folder for folder in reversed(left_out) if folder.settings == settings)
    return {folder.seed: folder.state for folder in own}


def read_runs(
    *roots: Path, expected: Iterable[Flat] = ()
) -> tuple[list[FinishedRun], list[LeftOut]]:
    """Return the finished trainings, each once, and the folders that are left out.

    `expected` are the recipes of a table's cells, which help to recognise an unfinished folder.
    """
    left_out = [
        LeftOut(StoredRun.open(path), "a folder of runs", "Move them up, or report it on its own.")
        for root in roots
        for path in inner_roots(root)
        if path not in roots
    ]
    by_hash: dict[str, list[FinishedRun]] = {}
    identities: dict[str, dict[str, Any]] = {}
    results: dict[str, Result] = {}
    for stored in (stored for root in roots for stored in StoredRun.scan(root)):
        if stored.result:
            identities |= {stored.hash: stored.identity, **stored.result.stages}
            results.setdefault(stored.hash, stored.result)
            try:
                if stored.kind == "train":
                    finished = FinishedRun(stored)
                    by_hash.setdefault(stored.hash, []).append(finished)
            except (OSError, *PARSE_ERRORS) as error:
                damage = f"Its result is damaged ({describe_damage(error)})."
                left_out.append(LeftOut(stored, "unreadable", damage))
        elif stored.damage:
            left_out.append(LeftOut(stored, "unreadable", stored.damage))
        else:
            has_failed = os.path.lexists(stored.folder.error)
            left_out.append(LeftOut(stored, "failed" if has_failed else "unfinished"))
    runs = [run for copies in by_hash.values() if (run := _choose_copy(copies, left_out))]
    for run in runs:
        _add_stage_conditions(run, identities)
        run.stages = {n: results.get(h) for n, h in run.stored.identity.get("stages", {}).items()}

    # Another root's copy of a run may be from before the run finished.
    finished_names = {run.path.name for run in runs}
    known = [*expected, *(run.settings for run in runs)]
    recipes = stored_recipes((folder.run for folder in left_out), known)
    return runs, [
        LeftOut(stored, state, detail, *recipes.get(stored, (None, -1)))
        for stored, state, detail, *_ in left_out
        if state not in ("unfinished", "failed") or stored.path.name not in finished_names
    ]


def _add_stage_conditions(run: FinishedRun, identities: dict[str, dict[str, Any]]) -> None:
    """A stage's hash depends on the seed, so take the parts of its identity that do not."""
    for name, stage in run.stored.identity.get("stages", {}).items():
        if stage not in identities:
            run.conditions[f"missing_{name}_stage"] = stage
        identity = identities.get(stage, {})
        further = identity.keys() - run.stored.identity.keys() | {"revisions"}
        run.conditions.update(flatten({key: identity.get(key) for key in further}))


def _choose_copy(copies: list[FinishedRun], left_out: list[LeftOut]) -> FinishedRun | None:
    """Of the results with one hash, return the one that featmix would reuse, from the first root
    that has it. Add the others to `left_out`."""
    reusable = [run for run in copies if run.is_reused_from(run.path)]
    # A user may rename a folder by putting a word into the middle, which makes the name longer.
    first = min(reusable, key=lambda run: len(run.path.name), default=copies[0])
    if not reusable and _is_contradicted(first, copies, left_out):
        detail = f"It was renamed, and another folder holds the run {first.hash} too."
        left_out += [LeftOut(run.stored, "a copy", detail) for run in copies]
        return None
    for run in copies:
        if run is first:
            continue
        if _differ(run, first):
            detail = f"Its result differs from that in {first.path}, which is shown."
            left_out.append(LeftOut(run.stored, "a copy", detail))
            continue
        first.copies.append(run.stored)
        if run.path.parent == first.path.parent:  # A true copy in another root is expected.
            left_out.append(LeftOut(run.stored, "a copy", f"See {first.path.name}."))
    return first


def _is_contradicted(
    renamed: FinishedRun, copies: Sequence[FinishedRun], left_out: Sequence[LeftOut]
) -> bool:
    """Return True if the run's root holds another result of it, or a new attempt at it."""
    rivals = [run.path for run in copies if _differ(run, renamed)]
    rivals += [folder.run.path for folder in left_out if renamed.is_reused_from(folder.run.path)]
    return any(path.parent == renamed.path.parent for path in rivals)


def _differ(one: FinishedRun, other: FinishedRun) -> bool:
    return repr(one.values) != repr(other.values)  # As text, NaN equals NaN.
