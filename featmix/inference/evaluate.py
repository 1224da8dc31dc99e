"""Scores a trained network on each test set of a command, and keeps the scores."""

import re
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import torch

from featmix.augment.augmented import Augmented
from featmix.config.overrides import parse
from featmix.config.schema import Config
from featmix.console import complain, warn
from featmix.data.catalog import open_dataset
from featmix.data.dataset import Dataset
from featmix.data.images import set_pixel_range
from featmix.data.splits import has_uneven_classes
from featmix.errors import FeatmixError
from featmix.inference.eval_sets import OWN, EvalSet, OffersEvalSets, Scored, split_of
from featmix.inference.load import SavedModel, build_model, read_model, with_task_keys
from featmix.inference.weights_file import FileOptions
from featmix.ranks import Ranks
from featmix.runs import scores
from featmix.runs.folder import RunFolder
from featmix.runs.identity import digest
from featmix.runs.provenance import changed_contents
from featmix.settings import flatten
from featmix.training.context import unseen_part
from featmix.training.runtime import explaining_out_of_memory
from featmix.training.task import Task

# These settings choose among a dataset's own files.
OWN_SPLIT_KEYS = (
    *(f"dataset.{key}" for key in ("cut_banner", "test_fraction", "split_by", "ignore", "lists")),
    *(f"dataset.{key}_column" for key in ("file", "label", "group")),
    "dataset.subset",
)
# These settings may differ between training and scoring.
EVAL_KEYS = (
    *(f"dataset.{key}" for key in ("root", "test_size", "image_size", "crop_fraction", "squash")),
    *(f"dataset.{key}" for key in ("interpolation", "mean", "std", "pixel_range")),
    *OWN_SPLIT_KEYS,
    "train.batch_size",
    "runtime.",
)


class EvalOptions(NamedTuple):
    """The command's arguments. They are plain data, since they travel to the ranks as JSON."""

    test_sets: list[str]  # as they were typed
    overrides: list[str]
    weights: str | None
    out: str | None
    file_options: FileOptions


def read_for_scoring(path: Path, options: EvalOptions) -> SavedModel:
    typed = {override.key_or_group for override in parse(options.overrides)}
    with_own = any(map(split_of, options.test_sets))
    if not with_own and (unused := typed.intersection(OWN_SPLIT_KEYS)):
        raise FeatmixError(
            f"{min(unused)} would have no effect: it is for the dataset's own split."
        )
    file_options = FileOptions(*options.file_options)
    saved = read_model(path, options.weights, options.overrides, EVAL_KEYS, file_options)
    if with_own and not (saved.is_run or saved.file):
        raise FeatmixError(
            f"{path} is an export, and does not record its dataset. Give --test-set PATH, or score "
            "its model.safetensors with dataset= and backbone=."
        )
    return saved


def score(
    config: Config, ranks: Ranks, notes: dict[str, Any], saved: SavedModel | None = None
) -> None:
    """Do one rank's work. A rank that is a new process reads the model for itself.

    Each set's scores go into `notes` at once, so that a later failure does not lose them.
    """
    options = EvalOptions(*notes["options"])
    saved = saved or read_for_scoring(Path(notes["path"]), options)
    for name, printed, kept in _score_sets(saved, options, ranks):
        notes["scores"][name] = printed
        notes["kept"] += [str(kept)] if kept else []


def _score_sets(
    saved: SavedModel, options: EvalOptions, ranks: Ranks
) -> Iterator[tuple[str, dict[str, Any], Path | None]]:
    """Yield each set's name, its scores as `last` in result.json has them, and their folder."""
    splits = set(filter(None, map(split_of, options.test_sets)))
    overrides = _resolved_overrides(saved.config, options)
    # Only the dataset can tell a weights file's classes.
    task, net, _ = build_model(saved, ranks, with_data=bool(splits) or saved.file is not None)
    dataset, runtime = task.context.dataset, task.context.runtime
    changed = _changed_splits(saved, dataset, overrides) if splits else set()
    with_val = dataset.val is not None
    if "train" in changed and saved.checkpoint.get("seen") is None:
        # Without a record, the weights may have seen any sample that is held out by a draw.
        with_val &= not saved.config.dataset.val_fraction
        if OWN in splits and dataset.is_test_drawn and len(dataset.train):
            raise FeatmixError(
                f"{saved.path} has no record of the samples that it was trained on, and these may "
                f"include the test samples now drawn from {dataset.folder}. Give samples that it "
                "has not seen: --test-set PATH, or dataset.root=PATH with dataset.test_fraction=1."
            )
    if "val" in splits and not with_val:
        cause = "its data has no validation split. Train with dataset.val_fraction=0.1 for one"
        if saved.config.dataset.val_fraction:
            cause = "dataset.val_fraction needs the training samples, and a record of those it saw"
        raise FeatmixError(f"{saved.path} cannot be scored on val: {cause}.")

    # Every set is opened and checked before the first is scored.
    writer = ScoreWriter.of(saved, options.out)
    settings = {key: value for key, value in overrides.items() if _moves_scores(key)}
    planned: dict[str, tuple[EvalSet, dict[str, Any]]] = {}
    for asked in options.test_sets:
        eval_set = _open_eval_set(task, asked, overrides)
        digests = eval_set.digests()
        other_data = {"data": digest(digests)} if split_of(asked) in changed else {}
        name = scores.scores_name(eval_set.name, settings | other_data, saved.weights)
        if name.casefold() in map(str.casefold, planned):
            raise FeatmixError(f"Two test sets are named {name}. Give --test-set NAME=PATH.")
        if writer:
            writer.check(name, eval_set, digests)
        planned[name] = eval_set, digests

    complain(f"Scoring on {runtime}.")  # Standard output is for the JSON.
    for name, (eval_set, digests) in planned.items():
        scored = _score_set(eval_set, net)
        printed: dict[str, Any] = {**scored.metrics, "test_examples": len(eval_set.samples)}
        if eval_set.name == OWN and with_val:
            printed["val"] = _score_set(EvalSet.of_split(task, "val"), net).metrics
        facts = {**digests, "overrides": settings, "runtime": str(runtime)}
        kept = writer.write(name, eval_set, scored, facts) if writer and ranks.is_main else None
        yield name, printed, kept


def _resolved_overrides(config: Config, options: EvalOptions) -> dict[str, Any]:
    """Take the values from the config, so that ${oc.env:SIZE} cannot give two sizes one name."""
    settings, allowed = flatten(asdict(config)), with_task_keys(EVAL_KEYS)
    keys = [override.key_or_group for override in parse(options.overrides)]
    return {k: settings.get(re.sub(r"\.\d+\Z", "", k)) for k in keys if k.startswith(allowed)}


def _moves_scores(key: str) -> bool:
    """The data's path does not move a score: its digests tell whether the data is the same."""
    is_for_speed = key == "train.batch_size" or key.startswith("runtime.")
    return key == "runtime.precision" or not (is_for_speed or key == "dataset.root")


def _changed_splits(saved: SavedModel, dataset: Dataset, overrides: dict[str, Any]) -> set[str]:
    """Return the names of the splits that are not, or may not be, what the run had."""
    if saved.provenance is None:  # This is a weights file, or a stopped run of featmix 0.1.
        return {"train"}
    identity, settings, as_trained = saved.provenance["identity"], saved.config.dataset, dataset
    then, now = identity["recipe"].get("dataset", {}), saved.config.recipe()["dataset"]
    overridden = {key for key in then | now if then.get(key) != now.get(key)}
    if "cut_banner" in overridden:  # The files are the same, but their fingerprints are not.
        settings = replace(settings, cut_banner=not settings.cut_banner)
        as_trained = open_dataset(settings, for_scoring=True, classes=dataset.classes)
    fingerprints = as_trained.fingerprint()
    changed = {name for name in fingerprints if identity["data"].get(name) != fingerprints[name]}
    if contents := saved.provenance.get("contents"):
        changed.update(changed_contents(contents, as_trained.contents()))
    if overridden & {"test_size", "test_split"}:
        changed.discard("test")
    if not len(dataset.train) and "test" not in changed:
        changed.discard("train")
    if changed:
        names = " and ".join(name for name in fingerprints if name in changed)
        complain(f"The {names} data in {dataset.folder or dataset.name} is not what this run saw.")
    # Another subset of another copy cannot be compared with what the run saw.
    if "dataset.root" in overrides and identity["data"]["test"] != dataset.test.fingerprint():
        changed.add("test")
    return changed


def _open_eval_set(task: Task, asked: str, overrides: dict[str, Any]) -> EvalSet:
    config = task.context.config
    is_split = asked == split_of(asked)
    if not (is_split or (isinstance(task, OffersEvalSets) and task.samples == "images")):
        raise FeatmixError(
            f"task={config.task.name} takes no --test-set but test and val. Point dataset.root at "
            "other data in its dataset's layout."
        )
    if not isinstance(task, OffersEvalSets):
        return EvalSet.of_split(task, asked)
    eval_set = task.eval_set(asked, overrides)
    if split_of(asked):
        return eval_set
    if eval_set.shortfalls:
        warn(
            f"{eval_set.folder} is not the official {eval_set.name}, so results are not "
            f"comparable with published ones. {' '.join(eval_set.shortfalls)}"
        )
    # A further set is decoded as the run's own splits are, and lacks what the run has seen.
    set_pixel_range(eval_set.samples, config.dataset.pixel_range or None)
    unseen = unseen_part(eval_set.samples, eval_set.name, task.context)
    return replace(eval_set, samples=unseen, left_out=len(eval_set.samples) - len(unseen))


def _score_set(eval_set: EvalSet, net: Augmented) -> Scored:
    context, size = eval_set.task.context, eval_set.task.eval_batch_size()
    remedy = "Set runtime.device=cpu."
    if 1 < size == context.micro_batch_size:
        remedy = f"Set train.batch_size={size // 2}."
    with (
        context.runtime.configured(),
        explaining_out_of_memory(f"while scoring batches of {size}", remedy),
        torch.no_grad(),
        context.runtime.autocast(),
    ):
        metrics, write = eval_set.score(net)
    return Scored({name: float(value) for name, value in metrics.items()}, write)


@dataclass(frozen=True)
class ScoreWriter:
    """Keeps each test set's scores in a subfolder of its name."""

    folder: Path
    saved: SavedModel
    run_result: dict[str, Any] | None  # as it was before scoring, if `folder` is the run's own

    @classmethod
    def of(cls, saved: SavedModel, out: str | None) -> "ScoreWriter | None":
        """Return None if the scores are only printed."""
        if out:
            return cls(Path(out).expanduser(), saved, None)
        if saved.result:
            return cls(saved.path.resolve() / scores.FOLDER, saved, saved.result)
        if saved.is_run:
            warn("The scores of an unfinished run are not kept.")
        return None

    def check(self, name: str, eval_set: EvalSet, digests: dict[str, Any]) -> None:
        """Refuse to replace scores that repeating their command would not bring back."""
        place, path = self.folder / name, _resolved(eval_set.folder)
        kept = scores.read_kept(place)
        if kept and not self.run_result and kept.get("source") != _resolved(self.saved.path):
            raise FeatmixError(
                f"{place} holds the scores of {kept.get('source')}. Give another --out, or "
                "delete that folder."
            )
        if not scores.is_other_data(kept, digests):
            return
        if kept.get("test_set") != path and not split_of(eval_set.name):
            raise FeatmixError(
                f"{place} holds the scores on {kept.get('test_set')}, and {path} has other images. "
                "Delete that folder to replace them. A folder of your own can have another name: "
                "--test-set NAME=PATH."
            )
        warn(f"{path} has changed since {place} was written. The new scores replace those.")

    def write(
        self, name: str, eval_set: EvalSet, scored: Scored, facts: dict[str, Any]
    ) -> Path | None:
        """Return the scores' folder. A failure only warns, so that they are still printed."""
        place, run = self.folder / name, RunFolder(self.saved.path)
        record = {
            "examples": len(eval_set.samples),
            "metrics": scored.metrics,
            "directions": eval_set.directions(scored.metrics),
            "source": _resolved(self.saved.path),
            "weights": self.saved.weights,
            "test_set": _resolved(eval_set.folder),
            "is_own": bool(split_of(eval_set.name)),
            "shortfalls": eval_set.shortfalls,
            "left_out": eval_set.left_out,
            "has_uneven_classes": has_uneven_classes(eval_set.samples.labels),
            **facts,
        }
        try:
            if self.run_result:
                if not run.finished or run.read_result()["last"] != self.run_result["last"]:
                    raise FeatmixError(f"{run.path} was trained again meanwhile.")
                record["training"] = scores.training_stamp(self.run_result)
                scores.set_aside_stale(run.path, self.run_result)
            scores.keep(place, record, scored.write)
        except (OSError, FeatmixError) as error:
            warn(f"These scores are only printed, and not kept in {place}: {error}")
            return None
        complain(f"Kept in {place}")
        return place


def _resolved(path: Path | None) -> str | None:
    return None if path is None else str(path.resolve())
