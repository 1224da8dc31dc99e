"""The finished runs under a root, and what tells them apart."""

import json
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from featmix.augment.settings import stack_label
from featmix.errors import FeatmixError
from featmix.runs.folder import RunFolder

# Dotted keys, such as "optim.lr", to values that can be compared and hashed.
Flat = dict[str, Any]


class Metric(NamedTuple):
    name: str
    direction: str  # "min" or "max"


def check_metric(asked: str, own: str, subject: object) -> None:
    """An error in per cent can also be shown as an accuracy."""
    if asked not in ("", own, own.replace("_error", "_accuracy")):
        raise FeatmixError(
            f"The table's metric is {asked}, but {subject} is scored by {own}. "
            "Name that, or for an error its _accuracy."
        )


@dataclass(frozen=True, kw_only=True)
class RunResult:
    folder: RunFolder
    hash: str
    seed: int
    settings: Flat  # the recipe without the seed
    conditions: Flat  # the rest of its identity, as far as that is the same for every seed
    metric: Metric
    last: float
    best: float
    best_on_test: bool
    curve: dict[int, float]  # by epoch
    epochs: int
    stage_epochs: dict[str, int]  # by stage, those that trained its network before
    shortfalls: list[str]
    provenance: dict[str, Any]
    other_code: dict[str, str] = field(default_factory=dict)  # by stage, how its code differed

    @property
    def dataset(self) -> str:
        return str(self.settings.get("dataset.name", "runs"))

    @property
    def total_epochs(self) -> int:
        return self.epochs + sum(self.stage_epochs.values())

    def measured_as(self, name: str) -> "RunResult":
        check_metric(name, self.metric.name, self.folder.path)
        if name in ("", self.metric.name):
            return self
        return replace(
            self,
            metric=Metric(name, "max"),
            last=100 - self.last,
            best=100 - self.best,
            curve={epoch: 100 - value for epoch, value in self.curve.items()},
        )


class LeftOut(NamedTuple):
    folder: RunFolder
    state: str  # "unfinished", "failed", "unreadable", "a copy" or "a folder of runs"
    detail: str = ""

    def __str__(self) -> str:
        return f"{self.folder.path.name} is left out: {self.state}. {self.detail}".strip()


# What a folder holds, and the identities that it tells of, by hash.
Reading = tuple[RunResult | LeftOut | None, dict[str, dict[str, Any]]]
Mapper = Callable[[Callable[[RunFolder], Reading], list[RunFolder]], Iterable[Reading]]


def read_runs(root: Path, mapper: Mapper = map) -> tuple[list[RunResult], list[LeftOut]]:
    """Stages count only through the runs that build on them."""
    runs: dict[str, RunResult] = {}
    stages: dict[str, dict[str, Any]] = {}
    left_out = []
    for found, identities in mapper(_read, list(map(RunFolder, sorted(root.glob("[!.]*/"))))):
        stages |= identities
        if isinstance(found, LeftOut):
            left_out.append(found)
        elif found and (first := runs.setdefault(found.hash, found)) is not found:
            left_out.append(LeftOut(found.folder, "a copy", f"See {first.folder.path.name}."))
    for run in runs.values():
        # A stage's own hash depends on the seed, so take from the stage what does not.
        for name, stage in run.provenance["identity"].get("stages", {}).items():
            if stage not in stages:
                run.conditions[f"missing_{name}_stage"] = stage
            identity = stages.get(stage, {})
            further = identity.keys() - run.provenance["identity"].keys() | {"revisions"}
            run.conditions.update(flatten({key: identity.get(key) for key in further}))
    return list(runs.values()), left_out


def _read(folder: RunFolder) -> Reading:
    try:
        if not folder.finished:
            return _without_result(folder), {}
        result = folder.read_result()
        identities = {result["hash"]: result["provenance"]["identity"], **result.get("stages", {})}
        return _run(folder, result) if result["kind"] == "train" else None, identities
    except (FeatmixError, OSError) as error:
        return LeftOut(folder, "unreadable", str(error)), {}
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        detail = f"Its result.json is damaged ({type(error).__name__}: {error})."
        return LeftOut(folder, "unreadable", detail), {}


def _without_result(folder: RunFolder) -> LeftOut | None:
    if folder.config.exists() or folder.metrics.exists():
        return LeftOut(folder, "failed" if folder.error.exists() else "unfinished")
    if any(folder.path.glob("[!.]*/result.json")):
        return LeftOut(folder, "a folder of runs", "Move them up, or report it on its own.")
    return None


def _run(folder: RunFolder, result: dict[str, Any]) -> RunResult:
    metric = Metric(result["metric"]["name"], result["metric"]["direction"])
    identity, curve_key = result["provenance"]["identity"], f"test/{metric.name}"
    last, best = (float(result[epoch][metric.name]) for epoch in ("last", "best"))
    if not math.isfinite(last + best):
        raise ValueError(f"{metric.name} is not finite")
    history = result.get("history", [])
    return RunResult(
        folder=folder,
        hash=result["hash"],
        seed=int(identity["recipe"]["seed"]),
        settings=settings_of(identity["recipe"]),
        conditions=flatten({key: identity[key] for key in identity.keys() - {"recipe", "stages"}}),
        metric=metric,
        last=last,
        best=best,
        best_on_test="val" not in result["best"],
        curve={int(row["epoch"]): float(row[curve_key]) for row in history if curve_key in row},
        epochs=int(result["last"]["epoch"]),
        stage_epochs={
            key.removesuffix("_epochs"): int(result[key])
            for key in result
            if key.endswith("_epochs")
        },
        shortfalls=list(map(str, result.get("data_shortfalls", []))),
        provenance=result["provenance"],
        other_code=dict(result.get("other_code", {})),
    )


def settings_of(recipe: dict[str, Any]) -> Flat:
    """`aug` names the methods, since one without settings would otherwise leave no trace."""
    methods = stack_label(
        sorted(recipe["aug"].keys() - {"one_of"}), recipe["aug"].get("one_of", ())
    )
    return {"aug": methods} | flatten({key: recipe[key] for key in recipe if key != "seed"})


def flatten(tree: dict[str, Any]) -> Flat:
    def leaves(branch: dict[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
        for key, value in branch.items():
            if isinstance(value, dict):
                yield from leaves(value, f"{prefix}{key}.")
            elif value is not None:
                yield prefix + key, _hashable(value)

    return dict(leaves(tree, ""))


def _hashable(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return tuple(map(_hashable, value))
    return json.dumps(value, sort_keys=True) if isinstance(value, dict) else value


def frozen(flat: Flat) -> frozenset[tuple[str, Any]]:
    return frozenset(flat.items())


def differing(flats: Iterable[Flat]) -> list[str]:
    """The keys that do not have one value throughout; to be absent is a value."""
    listed = list(flats)
    keys = dict.fromkeys(key for flat in listed for key in flat)
    return [key for key in keys if len({flat.get(key) for flat in listed}) > 1]


def as_typed(value: Any) -> str:
    if isinstance(value, tuple):
        return f"[{','.join(map(as_typed, value))}]"
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    return value if isinstance(value, str) else json.dumps(value)
