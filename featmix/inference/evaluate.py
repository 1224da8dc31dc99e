"""Builds the network of a run, and checks it against the data."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch

from featmix.augment.augmented import Augmented
from featmix.config.schema import Config
from featmix.console import complain, warn
from featmix.data.catalog import open_dataset
from featmix.data.dataset import Dataset
from featmix.data.images import set_pixel_range
from featmix.data.samples import SampleSet
from featmix.data.splits import has_uneven_classes
from featmix.errors import FeatmixError
from featmix.inference.eval_sets import OWN, EvalSet, Scored, no_other_sets, open_eval_set
from featmix.inference.load import doubts_about, rebuild_run, restore
from featmix.ranks import Ranks
from featmix.runs import scores
from featmix.runs.folder import RunFolder
from featmix.runs.identity import digest
from featmix.runs.provenance import changed_contents
from featmix.runs.scores import FOLDER, scores_name
from featmix.training.checkpoint import read_weights
from featmix.training.context import RunContext, having_seen, unseen_part
from featmix.training.evaluation import eval_split, evaluate
from featmix.training.prepare import create_task
from featmix.training.runtime import explaining_out_of_memory
from featmix.training.task import Task
from featmix.training.trainer import Trainer, augmentations, make_trainer


def score_run(
    config: Config, folder: RunFolder, ranks: Ranks, request: "Request", which: str = "last"
) -> "Iterator[Score]":
    # Before the weights, or a run that finishes meanwhile would pass with earlier ones.
    result = folder.read_result() if folder.finished else None
    checkpoint = read_weights(folder, which)
    classes, with_own = checkpoint.get("classes", []), OWN in request.test_sets
    if not with_own and config.task_settings.samples != "images":
        raise no_other_sets(config)
    if config.dataset.pixel_range is None:
        # featmix 0.1 stored no range, and read its own data with the format's whole range.
        whole: list[float] | None = None if "dataset.root" in request.overrides else []
        pixel_range = checkpoint.get("decoding", {}).get("pixel_range", whole)
        config = replace(config, dataset=replace(config.dataset, pixel_range=pixel_range))
    context = rebuild_run(config, checkpoint, ranks, with_data=with_own)
    context = having_seen(context, checkpoint.get("seen"))
    refuse_other_classes(classes, context, folder.path)
    provenance = folder.read_provenance()
    doubts = doubts_about(config, checkpoint, provenance, finished=result is not None)
    for doubt in doubts:
        warn(doubt + " Its scores are not kept." * (request.out is None))
    keeper = Keeper(request.out, folder.path, which)
    if request.out is None and not doubts:
        keeper = Keeper(folder.path / FOLDER, folder.path, which, result)
    dataset, changed, with_val = context.dataset, set(), True
    if with_own:
        changed = _changed_splits(dataset, config, provenance)
        if "train" in changed and "seen" not in checkpoint:
            _refuse_drawn_test(dataset, folder)
            with_val = not config.dataset.val_fraction
        # Another subset of another copy cannot be compared with what the run saw.
        tested = provenance and provenance["identity"]["data"]["test"]
        if "dataset.root" in request.overrides and tested != dataset.test.fingerprint():
            changed.add("test")
    task = create_task(context)
    if task.needs_model_card or not len(dataset.train):
        task.load_model_card(checkpoint | {"provenance": provenance or {}})
    trainer = make_trainer(task, augmentations(context.config))
    restore(trainer.net, task, checkpoint, folder.path)
    yield from score_sets(trainer, request, keeper, with_val, "test" in changed)


def _refuse_drawn_test(dataset: Dataset, folder: RunFolder) -> None:
    if dataset.is_test_drawn and len(dataset.train):
        raise FeatmixError(
            f"{folder.path} has no record of what it was trained on, and {dataset.folder} is not "
            "as it was then, so the test samples drawn now may be among those. Give samples that "
            "it has not seen: --test-set PATH, or dataset.root=PATH with dataset.test_fraction=1."
        )


def _changed_splits(
    dataset: Dataset, config: Config, provenance: dict[str, Any] | None
) -> set[str]:
    """The names of those that are not, or may not be, what the run had."""
    if provenance is None:  # a stopped run of the first release
        return {"train"}
    identity = provenance["identity"]
    seen, asked = identity["recipe"].get("dataset", {}), config.recipe()["dataset"]
    overridden = {key for key in seen | asked if seen.get(key) != asked.get(key)}
    if "cut_banner" in overridden:  # the same files, with other fingerprints
        as_trained = replace(config.dataset, cut_banner=not config.dataset.cut_banner)
        dataset = open_dataset(as_trained, for_scoring=True, classes=dataset.classes)
    now = dataset.fingerprint()
    changed = {name for name in now if identity["data"].get(name) != now[name]}
    if contents := provenance.get("contents"):
        changed.update(changed_contents(contents, dataset.contents()))
    if overridden & {"test_size", "test_split"}:
        changed.discard("test")
    if not len(dataset.train) and "test" not in changed:
        changed.discard("train")
    if changed:
        names = " and ".join(name for name in now if name in changed)
        complain(f"The {names} data in {dataset.folder or dataset.name} is not what this run saw.")
    return changed


def refuse_other_classes(classes: list[str], context: RunContext, source: Path) -> None:
    if classes != context.dataset.classes:
        raise FeatmixError(
            f"{source} was trained on other classes than those of "
            f"{context.dataset.folder}. Point dataset.root at a copy with the same classes."
        )


class Request(NamedTuple):
    test_sets: list[str]  # as typed
    overrides: dict[str, Any]  # those of the command that may change how a run is scored
    out: Path | None


class Score(NamedTuple):
    name: str
    printed: dict[str, Any]  # shaped like `last` in result.json
    kept: Path | None


def score_sets(
    trainer: Trainer,
    request: Request,
    keeper: "Keeper",
    with_val: bool,
    is_other_test: bool = False,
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
    set_pixel_range(samples, context.config.dataset.pixel_range or None)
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


@dataclass(frozen=True)
class Keeper:
    folder: Path | None  # holds a folder for each name; None if nothing is kept
    source: Path  # the run or the weights file
    weights: str = "last"
    result: dict[str, Any] | None = None  # if `folder` is the run's own: from before the scoring

    def check(self, name: str, eval_set: EvalSet, digests: dict[str, Any]) -> None:
        """Before the work: refuses to replace scores that a repeat would not bring back."""
        if self.folder is None or not (kept := scores.read_kept(self.folder / name)):
            return
        place, path = self.folder / name, _resolved(eval_set.folder)
        if self.result is None and kept.get("source") != _resolved(self.source):
            raise FeatmixError(
                f"{place} holds the scores of {kept.get('source')}. Give another --out, or "
                "delete that folder."
            )
        if not scores.is_other_data(kept, digests):
            return
        if kept.get("test_set") != path and eval_set.name != OWN:
            raise FeatmixError(
                f"{place} holds the scores on {kept.get('test_set')}, and {path} has other images. "
                "Delete that folder to replace them. A folder of your own can have another name: "
                "--test-set NAME=PATH."
            )
        warn(f"{path} has changed since {place} was written. The new scores replace those.")

    def keep(
        self, name: str, eval_set: EvalSet, scored: Scored, facts: dict[str, Any]
    ) -> Path | None:
        """Returns the folder, if they were kept. Scores that cannot be kept are still printed."""
        if self.folder is None:
            return None
        record = {
            "examples": len(eval_set.samples),
            "metrics": scored.metrics,
            "directions": eval_set.directions(scored.metrics),
            "source": _resolved(self.source),
            "weights": self.weights,
            "test_set": _resolved(eval_set.folder),
            "is_own": eval_set.name == OWN,
            "shortfalls": eval_set.shortfalls,
            "left_out": eval_set.left_out,
            "has_uneven_classes": has_uneven_classes(eval_set.samples.labels),
            **facts,
        }
        try:
            if self.result is not None:
                record["training"], run = scores.training_stamp(self.result), RunFolder(self.source)
                if not run.finished or run.read_result()["last"] != self.result["last"]:
                    warn(f"{run.path} was trained again meanwhile, so these scores are not kept.")
                    return None
                scores.set_aside_stale(self.source, self.result)
            scores.keep(self.folder / name, record, scored.write)
        except OSError as error:
            warn(
                f"Cannot write to {self.folder / name} ({error.strerror}), so these scores are "
                "only printed. --out names another folder."
            )
            return None
        except FeatmixError as error:
            warn(f"{error} These scores are only printed.")
            return None
        complain(f"Kept in {self.folder / name}")
        return self.folder / name


def _resolved(path: Path | None) -> str | None:
    return None if path is None else str(path.resolve())
