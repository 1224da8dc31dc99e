"""Builds the network of a run, and checks it against the data."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from featmix.config.schema import Config
from featmix.console import complain, warn
from featmix.data.catalog import open_dataset
from featmix.data.dataset import Dataset
from featmix.errors import FeatmixError
from featmix.inference.eval_sets import OWN, no_other_sets
from featmix.inference.keeping import Keeper
from featmix.inference.score_sets import Request, Score, score_sets
from featmix.inference.stored import doubts_about, rebuild_run, restore
from featmix.ranks import Ranks
from featmix.runs.folder import RunFolder
from featmix.runs.provenance import changed_contents
from featmix.runs.scores import FOLDER
from featmix.training.assemble import augmentations, make_trainer
from featmix.training.checkpoint import read_weights
from featmix.training.context import having_seen
from featmix.training.run import Run


def score_run(
    config: Config, folder: RunFolder, ranks: Ranks, request: Request, which: str = "last"
) -> Iterator[Score]:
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
    run = rebuild_run(config, checkpoint, ranks, with_data=with_own)
    run = replace(run, context=having_seen(run.context, checkpoint.get("seen")))
    refuse_other_classes(classes, run, folder.path)
    provenance = folder.read_provenance()
    doubts = doubts_about(config, checkpoint, provenance, finished=result is not None)
    for doubt in doubts:
        warn(doubt + " Its scores are not kept." * (request.out is None))
    keeper = Keeper(request.out, folder.path, which)
    if request.out is None and not doubts:
        keeper = Keeper(folder.path / FOLDER, folder.path, which, result)
    dataset, changed, with_val = run.context.dataset, set(), True
    if with_own:
        changed = _changed_splits(dataset, config, provenance)
        if "train" in changed and "seen" not in checkpoint:
            _refuse_drawn_test(dataset, folder)
            with_val = not config.dataset.val_fraction
        # Another subset of another copy cannot be compared with what the run saw.
        tested = provenance and provenance["identity"]["data"]["test"]
        if "dataset.root" in request.overrides and tested != dataset.test.fingerprint():
            changed.add("test")
    task = run.blank_task()
    if task.needs_model_card or not len(dataset.train):
        task.load_model_card(checkpoint | {"provenance": provenance or {}})
    trainer = make_trainer(task, augmentations(run.context.config))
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


def refuse_other_classes(classes: list[str], run: Run, source: Path) -> None:
    if classes != run.context.dataset.classes:
        raise FeatmixError(
            f"{source} was trained on other classes than those of "
            f"{run.context.dataset.folder}. Point dataset.root at a copy with the same classes."
        )
