"""Checks held-out samples against the record of what a network's weights have seen."""

from dataclasses import replace
from pathlib import Path

import numpy as np
from torch import Tensor

from featmix.console import complain, complain_once
from featmix.data.pixel_range import own_files
from featmix.data.samples import SampleSet
from featmix.data.splits import NOTHING, PUBLISHED_OVERLAP, describe_left_out, unseen, without_seen
from featmix.errors import FeatmixError
from featmix.runs.folder import RunFolder
from featmix.training.context import RunContext


def having_seen(context: RunContext, seen: Tensor | None) -> RunContext:
    """The context of weights with this record: its held-out splits lack what they have seen."""
    context = replace(context, start=context.start._replace(seen=seen))
    dataset = without_seen(context.dataset, _record(context))
    for name, count in dataset.left_out.items() if context.runtime.ranks.is_main else ():
        complain_once(describe_left_out(name, dataset.splits()[name], count))
    return replace(context, dataset=dataset)


def unseen_part(samples: SampleSet, name: str, context: RunContext) -> SampleSet:
    """Of a further test set. A benchmark is scored as it is published, or not at all."""
    is_benchmark = not own_files(samples)
    kept = unseen(samples, name, _record(context), (), PUBLISHED_OVERLAP if is_benchmark else 0)
    if (count := len(samples) - len(kept)) and is_benchmark:
        raise FeatmixError(f"The network was trained on {count:,} images of the benchmark {name}.")
    if count and context.runtime.ranks.is_main:
        complain(describe_left_out(name, kept, count))
    return kept


def refuse_unrecorded_start(context: RunContext) -> None:
    """Weights of featmix 0.1 have no record, and that release drew its splits by position. Their
    classes tell whether they may have been trained on this dataset."""
    config, dataset, classes = context.config, context.dataset, set(context.start.classes)
    is_drawn = dataset.is_test_drawn or config.dataset.val_fraction
    if not is_drawn or context.start.seen is not None or classes.isdisjoint(dataset.classes):
        return
    source = Path(str(config.backbone.weights))
    folder = RunFolder(source if source.is_dir() else source.parent)
    result = folder.read_result() if folder.finished else {}
    if result and result["provenance"]["identity"]["data"]["train"] == dataset.train.fingerprint():
        return
    is_same_folder = Path(result.get("dataset_root", "")).name == Path(config.dataset.root).name
    if is_same_folder or (config.dataset.splits_by_content and classes <= set(dataset.classes)):
        raise FeatmixError(
            f"{source} has no record of its samples, and may have been trained on those that are "
            f"now held out of {config.dataset.root}. Set dataset.split_by=position, with that "
            "run's fractions. If the files have changed since, put new samples into val/ and test/."
        )


def _record(context: RunContext) -> np.ndarray:
    seen = context.start.seen
    return NOTHING if seen is None else seen.numpy().view(np.uint64)
