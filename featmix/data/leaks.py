"""Samples that two splits share."""

from collections.abc import Iterator, Mapping
from itertools import combinations
from typing import NamedTuple

import numpy as np

from featmix.data.dataset import Dataset
from featmix.data.file_cache import UNKNOWN

# Official sets have a few known duplicates, which every published result includes.
OFFICIAL_SHARE = 0.02
TITLES = {"train": "training", "val": "validation", "test": "test"}


class Leak(NamedTuple):
    share: float  # of the later split
    message: str


def find_leaks(dataset: Dataset, digests: Mapping[str, np.ndarray]) -> Iterator[Leak]:
    """`digests` has one for each sample, for some of the splits."""
    splits, samples = dataset.splits(), f"{dataset.test.noun}s"
    for first, second in combinations([name for name in splits if name in digests], 2):
        earlier, later = digests[first], digests[second]
        shared = np.flatnonzero(np.isin(later, earlier) & (later != UNKNOWN))
        if len(shared):
            twin = int(np.argmax(earlier == later[shared[0]]))
            yield Leak(
                len(shared) / len(later),
                f"{len(shared):,} of the {len(later):,} {TITLES[second]} {samples} are "
                f"{TITLES[first]} {samples} too, such as {splits[second].name(shared[0])} "
                f"({second}) and {splits[first].name(twin)} ({first}).",
            )


def leak_warnings(dataset: Dataset) -> list[str]:
    """What can be told without decoding images: identical samples, and wholly identical splits."""
    splits, samples = dataset.splits(), f"{dataset.test.noun}s"
    digests = {
        name: found for name, each in splits.items() if (found := each.digests()) is not None
    }
    usual = OFFICIAL_SHARE if dataset.official else 0
    messages = [leak.message for leak in find_leaks(dataset, digests) if leak.share > usual]
    for (first, earlier), (second, later) in combinations(splits.items(), 2):
        if {first, second} <= digests.keys() or not 0 < len(earlier) == len(later):
            continue
        if earlier.fingerprint() == later.fingerprint():
            messages.append(f"The {TITLES[second]} {samples} are the {TITLES[first]} {samples}.")
    return [
        f"{message} Scores on them flatter the model; keep each in one split."
        for message in messages
    ]
