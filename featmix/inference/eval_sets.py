"""What `featmix eval` scores, and how a task offers other test sets than its dataset's."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Protocol, runtime_checkable

from featmix.config.schema import Config
from featmix.data.samples import SampleSet
from featmix.errors import FeatmixError
from featmix.training.task import Task

OWN = "test"  # the name of the dataset's own test split

# From samples, and a description for the progress bar, to each batch's `eval_step`.
OutputsOf = Callable[[SampleSet, str], list[Any]]


class Scored(NamedTuple):
    metrics: dict[str, float]
    write: Callable[[Path], None] = lambda folder: None  # further files, beside scores.json


@dataclass(kw_only=True)
class EvalSet:
    name: str
    task: Task  # with the preprocessing that these samples need
    samples: SampleSet
    folder: Path | None
    # How the copy differs from the published set.
    shortfalls: list[str] = field(default_factory=list)
    left_out: int = 0  # samples that are not scored, since the network has seen them

    def digests(self) -> dict[str, str | None]:
        return {"fingerprint": self.samples.fingerprint(), "contents": self.samples.contents()}

    def score(self, outputs_of: OutputsOf) -> Scored:
        return Scored(self.task.compute_metrics(outputs_of(self.samples, self.name)))

    def directions(self, metrics: Mapping[str, float]) -> dict[str, str]:
        """Of those metrics whose direction is known."""
        return {self.task.metric.name: self.task.metric.direction}


@runtime_checkable
class OffersEvalSets(Protocol):
    def eval_set(self, asked: str, overrides: Mapping[str, Any]) -> EvalSet:
        """For `--test-set ASKED`. `overrides` are the settings that the command changed."""


def open_eval_set(task: Task, asked: str, overrides: Mapping[str, Any]) -> EvalSet:
    if isinstance(task, OffersEvalSets):
        return task.eval_set(asked, overrides)
    if asked != OWN:
        raise no_other_sets(task.context.config)
    return EvalSet(**own_split(task))


def own_split(task: Task) -> dict[str, Any]:
    """The fields of an `EvalSet` for the dataset's test split."""
    dataset = task.context.dataset
    place = {"folder": dataset.folder, "shortfalls": dataset.shortfalls}
    return {"name": OWN, "task": task, "samples": dataset.test, **place}


def no_other_sets(config: Config) -> FeatmixError:
    return FeatmixError(
        f"task={config.task.name} takes no --test-set. Point dataset.root at other "
        "data in its dataset's layout."
    )
