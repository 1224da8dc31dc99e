"""The finished runs under some roots, and what tells them apart."""

import math
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from featmix.runs.folder import RunFolder, describe_damage
from featmix.runs.identity import stack_label
from featmix.runs.result import Epoch, is_folder_dataset
from featmix.runs.scores import Scores, scored_names
from featmix.runs.stored import PARSE_ERRORS, StoredRun, inner_roots
from featmix.settings import flatten

MOST_LISTED = 40

# Dotted keys, such as "optim.lr", to values that can be compared and hashed.
Flat = dict[str, Any]


class Metric(NamedTuple):
    name: str
    direction: str  # "min" or "max"


class RunResult:
    """A finished training, laid out for tables."""

    def __init__(self, stored: StoredRun) -> None:
        result, identity, rows = stored.result, stored.identity, stored.history
        assert result and result.metric and result.last and result.best
        self.stored, self.folder, self.hash = stored, stored.folder, result.hash
        self.copies: list[StoredRun] = []  # other folders with this very result
        self.seed = int(identity["recipe"]["seed"])
        self.settings = settings_of(identity["recipe"])  # the recipe without the seed
        # The rest of its identity, as far as that is the same for every seed.
        self.conditions = flatten({k: identity[k] for k in identity.keys() - {"recipe", "stages"}})
        self.metric = Metric(result.metric.name, result.metric.direction)  # it chose the best epoch
        # By "last" or "best", split and metric.
        self.values = {"last": _scores_at(result.last, rows), "best": _scores_at(result.best, rows)}
        if not math.isfinite(sum(at["test"][self.metric.name] for at in self.values.values())):
            raise ValueError(f"{self.metric.name} is not finite")
        self.best_on_test = not result.best.val
        # By split and metric, with NaN where it was not scored.
        self.history: dict[str, dict[str, np.ndarray]] = {}
        for key in sorted(set().union(*rows) - {"epoch"}):
            split, _, name = key.partition("/")
            curve = np.array([row.get(key) for row in rows], float)
            self.history.setdefault(split, {})[name] = curve
        self.history_epochs = np.array([row["epoch"] for row in rows], int)
        self.epochs = result.last.epoch
        self.stage_epochs = {"mining": result.mining_epochs} if result.mining_epochs else {}
        self.shortfalls, self.uneven_splits = result.data_shortfalls, result.uneven_splits
        self.left_out, self.other_code = result.left_out, result.other_code
        self.provenance = result.provenance
        self.dataset_root = stored.dataset_root if is_folder_dataset(self.dataset) else None
        self._scores: dict[str, Scores] = {}

    @property
    def dataset(self) -> str:
        return str(self.settings.get("dataset.name", "runs"))

    @property
    def total_epochs(self) -> int:
        return self.epochs + sum(self.stage_epochs.values())

    def is_reused_from(self, folder: RunFolder) -> bool:
        """Return True if the folder has the name under which featmix looks for this run."""
        name = folder.path.name
        return name.startswith(f"{self.dataset}-") and name.endswith(f"-s{self.seed}-{self.hash}")

    @property
    def scored_names(self) -> set[str]:
        return {name for copy in (self.stored, *self.copies) for name in scored_names(copy.path)}

    def scores(self, test_set: str) -> Scores:
        """A run may have been scored in only one of its copies."""
        if test_set not in self._scores:
            kept = (copy.scores(test_set) for copy in (self.stored, *self.copies))
            self._scores[test_set] = next(filter(None, kept), Scores(metrics={}))
        return self._scores[test_set]


class LeftOut(NamedTuple):
    run: StoredRun
    state: str  # "unfinished", "failed", "unreadable", "a copy" or "a folder of runs"
    detail: str = ""

    def __str__(self) -> str:
        return f"{self.run.path.name} is left out: {self.state}. {self.detail}".strip()


def read_runs(*roots: Path) -> tuple[list[RunResult], list[LeftOut]]:
    """A run in several roots counts once. Stages count only through the runs that build on them."""
    by_hash: dict[str, list[RunResult]] = {}
    stages: dict[str, dict[str, Any]] = {}
    left_out = [
        LeftOut(StoredRun.open(path), "a folder of runs", "Move them up, or report it on its own.")
        for root in roots
        for path in inner_roots(root)
        if path not in roots
    ]
    for stored in (stored for root in roots for stored in StoredRun.scan(root)):
        if stored.result:
            stages |= {stored.hash: stored.identity, **stored.result.stages}
            try:
                if stored.kind == "train":
                    finished = RunResult(stored)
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
    # Another root's copy of a run may be from before it finished.
    done = {run.folder.path.name for run in runs}
    left_out = [
        each
        for each in left_out
        if each.state not in ("unfinished", "failed") or each.run.path.name not in done
    ]
    for run in runs:
        # A stage's own hash depends on the seed, so take from the stage what does not.
        for name, stage in run.stored.identity.get("stages", {}).items():
            if stage not in stages:
                run.conditions[f"missing_{name}_stage"] = stage
            identity = stages.get(stage, {})
            further = identity.keys() - run.stored.identity.keys() | {"revisions"}
            run.conditions.update(flatten({key: identity.get(key) for key in further}))
    return runs, left_out


def _choose_copy(copies: list[RunResult], left_out: list[LeftOut]) -> RunResult | None:
    """Of the results with one hash, return the one that featmix would reuse, from the first root
    that has it. Adds the others to `left_out`."""
    own = [run for run in copies if run.is_reused_from(run.folder)]
    # A word that a user puts into the middle of a name makes it longer.
    first = min(own, key=lambda run: len(run.folder.path.name), default=copies[0])
    if not own and _is_contradicted(first, copies, left_out):
        detail = f"It was renamed, and another folder holds the run {first.hash} too."
        left_out += [LeftOut(run.stored, "a copy", detail) for run in copies]
        return None
    for run in copies:
        if run is not first:
            left_out += _second_copy(first, run)
    return first


def _is_contradicted(renamed: RunResult, copies: list[RunResult], left_out: list[LeftOut]) -> bool:
    """Return True if its root holds another result of the run, or a new attempt at it."""
    rivals = [run.folder for run in copies if repr(run.values) != repr(renamed.values)]
    rivals += [other.run.folder for other in left_out if renamed.is_reused_from(other.run.folder)]
    return any(folder.path.parent == renamed.folder.path.parent for folder in rivals)


def _second_copy(first: RunResult, second: RunResult) -> list[LeftOut]:
    """A true copy in another root is expected, and needs no word."""
    if repr(first.values) != repr(second.values):
        detail = f"Its result differs from that in {first.folder.path}, which is shown."
        return [LeftOut(second.stored, "a copy", detail)]
    first.copies.append(second.stored)
    if first.folder.path.parent != second.folder.path.parent:
        return []
    return [LeftOut(second.stored, "a copy", f"See {first.folder.path.name}.")]


def _scores_at(epoch: Epoch, history: list[dict[str, float]]) -> dict[str, dict[str, float]]:
    """By split and metric. Only the history has the training split's."""
    row = next((row for row in reversed(history) if row["epoch"] == epoch.epoch), {})
    train = {key.removeprefix("train/"): row[key] for key in row if key.startswith("train/")}
    return epoch.by_split | ({"train": train} if train else {})


def settings_of(recipe: dict[str, Any]) -> Flat:
    """`aug` names the methods, since one without settings would otherwise leave no trace."""
    methods = stack_label(
        sorted(recipe["aug"].keys() - {"one_of"}), recipe["aug"].get("one_of", ())
    )
    return {"aug": methods} | flatten({key: recipe[key] for key in recipe if key != "seed"})


def methods_in(label: str) -> list[str]:
    """The names in a label such as "a_or_b+c"."""
    return label.replace("_or_", "+").split("+")


def frozen(flat: Flat) -> frozenset[tuple[str, Any]]:
    return frozenset(flat.items())


def differing(flats: Iterable[Flat]) -> list[str]:
    """The keys that do not have one value throughout; to be absent is a value."""
    listed = list(flats)
    keys = dict.fromkeys(key for flat in listed for key in flat)
    return [key for key in keys if len({flat.get(key) for flat in listed}) > 1]


def listing(names: Sequence[str]) -> str:
    """For a message, which a thousand names would bury."""
    more = f" and {len(names) - MOST_LISTED:,} more" if len(names) > MOST_LISTED else ""
    return ", ".join(names[:MOST_LISTED]) + more
