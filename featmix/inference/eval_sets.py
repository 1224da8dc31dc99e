"""A test set of `featmix eval`. A task may offer others than its dataset's own."""

import re
from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Protocol, Self, runtime_checkable

from featmix.augment.augmented import Augmented
from featmix.data.samples import SampleSet
from featmix.training.evaluation import eval_split
from featmix.training.task import Task

OWN = "test"  # This is the name of the dataset's own test split.
# These test sets need the dataset: its held-out splits, and changed copies of its test images.
OWN_SETS = re.compile(r"test|val|occlusion|fgsm(_(?P<levels>\d{1,3}(\.\d{1,3})?))?")


def split_of(test_set: str) -> str | None:
    """Return the dataset's split that a test set reads, or None if it has files of its own."""
    if not OWN_SETS.fullmatch(test_set):
        return None
    return "val" if test_set == "val" else OWN


class Scored(NamedTuple):
    metrics: dict[str, float]
    write: Callable[[Path], None] = lambda folder: None  # writes further files beside the scores


@dataclass(kw_only=True)
class EvalSet:
    """A test set that perturbs its inputs, or scores them in parts, overrides a method here."""

    name: str
    task: Task  # with the preprocessing that these samples need
    samples: SampleSet
    folder: Path | None
    shortfalls: list[str] = field(default_factory=list)  # how it differs from the published set
    left_out: int = 0  # the samples that are not scored, since the network has seen them

    @classmethod
    def of_split(cls, task: Task, name: str = OWN, **fields: Any) -> Self:
        """Return one of the `OWN_SETS`. `fields` are those of a subclass."""
        dataset, split = task.context.dataset, split_of(name) or name
        return cls(
            name=name,
            task=task,
            samples=dataset.splits()[split],
            folder=dataset.folder,
            shortfalls=dataset.shortfalls,
            left_out=dataset.left_out.get(split, 0),
            **fields,
        )

    def digests(self) -> dict[str, str | None]:
        return {"fingerprint": self.samples.fingerprint(), "contents": self.samples.contents()}

    def outputs(self, net: Augmented, samples: SampleSet, description: str) -> list[Any]:
        """Return each batch's `eval_step`. The progress bar shows `description`."""
        split = eval_split(self.task, samples)
        with closing(split.loader):
            batches = split.map(lambda _, batch: self.eval_step(net, batch), description)
            return [outputs for _, outputs in batches]

    def eval_step(self, net: Augmented, batch: Any) -> Any:
        return self.task.eval_step(net, batch)

    def score(self, net: Augmented) -> Scored:
        return Scored(self.task.compute_metrics(self.outputs(net, self.samples, self.name)))

    def directions(self, metrics: Mapping[str, float]) -> dict[str, str]:
        """Return "min" or "max" for each metric whose better direction is known."""
        return {self.task.metric.name: self.task.metric.direction}


@runtime_checkable
class OffersEvalSets(Protocol):
    def eval_set(self, asked: str, overrides: Mapping[str, Any]) -> EvalSet:
        """Open `--test-set ASKED`. `overrides` are the settings that the command changed."""
