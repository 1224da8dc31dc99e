"""Subsets and held-out splits, which are the same for every seed, and the check for leaks.

A sample is known by the digest of its content. Samples that are copies of each other, or that share
a group, such as one patient's images, are related: they stay on one side of a split.
"""

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from featmix import rng
from featmix.data.dataset import Dataset
from featmix.data.samples import UNKNOWN, SampleSet
from featmix.errors import FeatmixError

NOTHING = np.empty(0, np.uint64)
# Published sets have a few known duplicates, which every published result includes.
PUBLISHED_OVERLAP = 0.05
# Classes are uneven if the largest is this many times the smallest.
UNEVEN_RATIO = 1.25


def group_ids(names: Iterable[str]) -> np.ndarray:
    """Return `SampleSet.groups` for these names of groups. An empty name means no group."""
    digests = (hashlib.sha256(name.encode()).digest()[:8] if name else bytes(8) for name in names)
    return np.frombuffer(b"".join(digests), "<u8")


def hold_out(
    samples: SampleSet, fraction: float, key: str, by_content: bool
) -> tuple[SampleSet, SampleSet]:
    """Return the samples that are kept for training, and those that `dataset.KEY` holds out."""
    if fraction == 1:
        is_held = np.ones(len(samples), dtype=bool)
    elif by_content and samples.digests() is not None:
        is_held = _drawn(samples, fraction, key)
    else:
        is_held = np.isin(np.arange(len(samples)), stratified(samples.labels, fraction)[1])
    if not is_held.any():
        raise FeatmixError(
            f"dataset.{key}={fraction:g} holds out none of the {len(samples):,} {samples.noun}s: "
            "each class keeps one for training, with its copies and its group. Raise it, or add "
            f"{samples.noun}s."
        )
    return samples.subset(np.flatnonzero(~is_held)), samples.subset(np.flatnonzero(is_held))


def _drawn(samples: SampleSet, fraction: float, purpose: str) -> np.ndarray:
    """Return (N,) bool: the samples whose score, a number in [0, 1), is at most `fraction`.

    The score comes from a sample's own content or group, so adding or removing other samples does
    not move it out of training.
    """
    digests, groups = _digests(samples), _groups(samples)
    factor = np.uint64(rng.seed_for(0, purpose) | 1)
    own_scores = np.where(groups == UNKNOWN, digests, groups) * factor / 2.0**64
    related = _related(digests, groups)
    scores = np.zeros(len(samples))
    np.maximum.at(scores, related, own_scores)
    scores = scores[related]
    # A class must have something to learn from, so its highest score stays in training.
    descending = np.argsort(-scores, kind="stable")
    _, highest = np.unique(samples.labels[descending], return_index=True)
    may_go = ~np.isin(related, related[descending[highest]])
    # Even a tiny set holds out its lowest score.
    return may_go & (scores <= max(fraction, scores[may_go].min(initial=1)))


def without_seen(dataset: Dataset, seen: np.ndarray = NOTHING) -> Dataset:
    """Remove held-out samples that are related to an earlier split, or to the digests `seen`."""
    earlier: list[SampleSet] = [dataset.train]
    splits: dict[str, Any] = {}
    left_out = dict(dataset.left_out)
    for name, samples in list(dataset.splits().items())[1:]:
        splits[name] = unseen(samples, name, seen, earlier, dataset.tolerated_overlap)
        if count := len(samples) - len(splits[name]):
            left_out[name] = left_out.get(name, 0) + count
        earlier.append(splits[name])
    return replace(dataset, left_out=left_out, **splits)


def unseen(
    samples: SampleSet,
    name: str,
    seen: np.ndarray,
    earlier: Sequence[SampleSet] = (),
    tolerated: float = 0.0,
) -> SampleSet:
    """Return the samples to score. All stay if at most the fraction `tolerated` was seen."""
    is_seen = _is_seen(samples, seen, earlier)
    if is_seen.sum() <= tolerated * len(samples):
        return samples
    if is_seen.all():
        raise FeatmixError(
            f"No {name} {samples.noun} can be scored: all {len(samples):,}, such as "
            f"{samples.name(0)}, have the content or the dataset.group_column of samples "
            f"that the network is trained or validated on. Give it other {name} {samples.noun}s."
        )
    return samples.subset(np.flatnonzero(~is_seen))


def describe_left_out(name: str, kept: SampleSet, count: int) -> str:
    return (
        f"{count:,} of the {len(kept) + count:,} {name} {kept.noun}s are not scored: the network "
        "is trained or validated on the same content, or on the same group."
    )


def _is_seen(samples: SampleSet, seen: np.ndarray, earlier: Sequence[SampleSet]) -> np.ndarray:
    if not len(seen) and not any(map(len, earlier)):
        return np.zeros(len(samples), dtype=bool)
    if samples.digests() is None:  # Only a whole split can then be recognised.
        is_same = any(
            len(other) == len(samples) and other.fingerprint() == samples.fingerprint()
            for other in earlier
        )
        return np.full(len(samples), is_same)
    digests = np.concatenate([_digests(part) for part in (samples, *earlier)])
    related = _related(digests, np.concatenate([_groups(part) for part in (samples, *earlier)]))
    is_seen = np.isin(digests, seen) & (digests != UNKNOWN)
    is_seen[len(samples) :] = True
    return np.isin(related[: len(samples)], related[is_seen])


def _related(digests: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Return (N,) numbers below N, equal for related samples, also through a third sample."""
    count, links = len(digests), []
    for keys in (digests, groups):
        _, first, inverse = np.unique(keys, return_index=True, return_inverse=True)
        links.append(np.where(keys == UNKNOWN, np.arange(count), first[inverse]))
    if not groups.any():
        return links[0]
    from scipy import sparse  # The import is slow.

    edges = (np.tile(np.arange(count), 2), np.concatenate(links))
    graph = sparse.coo_array((np.ones(2 * count), edges), shape=(count, count))
    return sparse.csgraph.connected_components(graph, directed=False)[1]


def _digests(samples: SampleSet) -> np.ndarray:
    digests = samples.digests()
    return np.zeros(len(samples), np.uint64) if digests is None else digests


def _groups(samples: SampleSet) -> np.ndarray:
    return np.zeros(len(samples), np.uint64) if samples.groups is None else samples.groups


def has_uneven_classes(labels: np.ndarray) -> bool:
    """Return True if the error over all samples could hide what happens to the small classes."""
    sizes = np.unique(labels, return_counts=True)[1]
    # A balanced draw can leave classes one sample apart.
    return len(sizes) > 1 and bool(sizes.max() > max(UNEVEN_RATIO * sizes.min(), sizes.min() + 1))


def balanced(labels: np.ndarray, size: int) -> np.ndarray:
    """Return ascending indices. The classes take turns, so a larger subset holds a smaller one."""
    rank, _, tie_breaker = _shuffled_within_classes(labels, "subset")
    return np.sort(np.lexsort((tie_breaker, rank))[:size])


def long_tailed(labels: np.ndarray, num_classes: int, imbalance: float) -> np.ndarray:
    """Return ascending indices, drawn exactly as the long-tailed CIFAR benchmarks draw them."""
    generator, kept = np.random.RandomState(0), []
    for label in range(num_classes):
        members = generator.permutation(np.flatnonzero(labels == label))
        fraction = (1 / imbalance) ** (label / max(1, num_classes - 1))
        kept.append(members[: int(len(members) * fraction)])
    return np.sort(np.concatenate(kept))


def stratified(labels: np.ndarray, fraction: float) -> tuple[np.ndarray, np.ndarray]:
    """Return the kept and the held-out indices. Each class gives `fraction`, but keeps one."""
    rank, class_size, tie_breaker = _shuffled_within_classes(labels, "hold-out")
    order = np.lexsort((tie_breaker, (rank + 0.5) / class_size))
    order = order[(rank < class_size - 1)[order]]
    held = np.zeros(len(labels), dtype=bool)
    held[order[: round(fraction * len(labels))]] = True
    return np.flatnonzero(~held), np.flatnonzero(held)


def _shuffled_within_classes(
    labels: np.ndarray, purpose: str
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return each sample's random rank in its class, its class's size, and a tie-breaker."""
    tie_breaker = rng.generator(0, purpose).random(len(labels))
    order = np.lexsort((tie_breaker, labels))
    sizes = np.bincount(labels)
    rank = np.empty(len(labels), dtype=np.int64)
    rank[order] = np.arange(len(labels)) - (np.cumsum(sizes) - sizes)[labels[order]]
    return rank, sizes[labels], tie_breaker
