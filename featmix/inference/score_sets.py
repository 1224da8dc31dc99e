"""Scores a network that has its weights on each test set of a command."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch

from featmix.augment.stack import Augmented
from featmix.console import complain, warn
from featmix.data.pixel_range import scale
from featmix.data.samples import SampleSet
from featmix.errors import FeatmixError
from featmix.inference.eval_sets import OWN, EvalSet, open_eval_set
from featmix.inference.keeping import Keeper
from featmix.runs.identity import digest
from featmix.runs.scores import scores_name
from featmix.training.context import unseen_part
from featmix.training.cuda_errors import explaining_out_of_memory
from featmix.training.evaluation import eval_split, evaluate
from featmix.training.task import Task
from featmix.training.trainer import Trainer


class Request(NamedTuple):
    test_sets: list[str]  # as typed
    overrides: dict[str, Any]  # those of the command that may change how a run is scored
    out: Path | None


class Score(NamedTuple):
    name: str
    printed: dict[str, Any]  # shaped like `last` in result.json
    kept: Path | None


def score_sets(
    trainer: Trainer, request: Request, keeper: Keeper, with_val: bool, is_other_test: bool = False
) -> Iterator[Score]:
    """Opens and checks every set before it scores the first. `is_other_test` says that the
    dataset's test split is not the one that the run saw."""
    net, task, runtime = trainer.net, trainer.task, trainer.runtime
    settings = {key: value for key, value in request.overrides.items() if _moves_scores(key)}
    planned: dict[str, tuple[EvalSet, dict[str, Any]]] = {}
    for asked in request.test_sets:
        eval_set = _checked(open_eval_set(task, asked, request.overrides))
        digests, is_own = eval_set.digests(), eval_set.name == OWN
        other_data = {"data": digest(digests)} if is_own and is_other_test else {}
        name = scores_name(eval_set.name, settings | other_data, keeper.weights)
        if name.casefold() in map(str.casefold, planned):
            raise FeatmixError(f"Two test sets are named {name}. Give --test-set NAME=PATH.")
        if eval_set.shortfalls and not is_own:
            warn(
                f"{eval_set.folder} is not the official {eval_set.name}, so results are not "
                f"comparable with published ones. {' '.join(eval_set.shortfalls)}"
            )
        keeper.check(name, eval_set, digests)
        planned[name] = eval_set, digests

    complain(f"Scoring on {runtime}.")  # standard output is for the JSON
    for name, (eval_set, digests) in planned.items():
        with _evaluating(trainer):
            with torch.no_grad(), runtime.autocast():
                scored = eval_set.score(partial(_outputs, net.eval(), eval_set.task))
            printed: dict[str, Any] = {**scored.metrics, "test_examples": len(eval_set.samples)}
            if eval_set.name == OWN and with_val and task.context.dataset.val is not None:
                val = eval_split(task, task.context.dataset.val)
                with closing(val.loader):
                    printed["val"] = evaluate(net, task, val, runtime, "val")
        facts = {**digests, "overrides": settings, "runtime": str(runtime)}
        kept = keeper.keep(name, eval_set, scored, facts) if runtime.ranks.is_main else None
        yield Score(name, printed, kept)


def _checked(eval_set: EvalSet) -> EvalSet:
    """A further test set is decoded as the run's own are, and lacks what the run has seen."""
    context, samples = eval_set.task.context, eval_set.samples
    if eval_set.name == OWN:
        return replace(eval_set, left_out=context.dataset.left_out.get("test", 0))
    scale(samples, context.config.dataset.pixel_range or None)
    kept = unseen_part(samples, eval_set.name, context)
    return replace(eval_set, samples=kept, left_out=len(samples) - len(kept))


def _moves_scores(key: str) -> bool:
    """Where the data lies does not: its digests tell whether it is the same."""
    is_for_speed = key == "train.batch_size" or key.startswith("runtime.")
    return key == "runtime.precision" or not (is_for_speed or key == "dataset.root")


def _outputs(net: Augmented, task: Task, samples: SampleSet, description: str) -> list[Any]:
    split = eval_split(task, samples)
    with closing(split.loader):
        batches = split.map(lambda _, batch: task.eval_step(net, batch), description)
        return [outputs for _, outputs in batches]


@contextmanager
def _evaluating(trainer: Trainer) -> Iterator[None]:
    size, remedy = trainer.task.eval_batch_size(), "Set runtime.device=cpu."
    if 1 < size == trainer.task.context.micro_batch_size:
        remedy = f"Set train.batch_size={size // 2}."
    with (
        trainer.runtime.configured(),
        explaining_out_of_memory(f"while scoring batches of {size}", remedy),
    ):
        yield
