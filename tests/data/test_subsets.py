import numpy as np
import pytest

from featmix.data.splits import balanced, long_tailed, stratified


def uneven_labels(seed):
    generator = np.random.default_rng(seed)
    return generator.permutation(np.repeat(np.arange(7), generator.integers(0, 30, size=7)))


@pytest.mark.parametrize("seed", range(8))
def test_subsets_are_balanced_ordered_and_nested(seed):
    labels, smaller = uneven_labels(seed), set()
    for size in range(1, len(labels) + 1, 3):
        chosen = balanced(labels, size)
        assert len(chosen) == size and (np.diff(chosen) > 0).all() and smaller <= set(chosen)
        taken = np.bincount(labels[chosen], minlength=7)
        exhausted = taken == np.bincount(labels, minlength=7)
        assert (exhausted | (taken >= taken.max() - 1)).all()
        smaller = set(chosen)


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("fraction", [0.1, 0.25, 0.5])
def test_each_class_gives_its_fraction(seed, fraction):
    labels = uneven_labels(seed)
    kept, held = stratified(labels, fraction)
    assert sorted([*kept, *held]) == list(range(len(labels)))
    assert len(held) == round(fraction * len(labels))
    excess = np.bincount(labels[held], minlength=7) - fraction * np.bincount(labels, minlength=7)
    assert np.abs(excess).max() <= 1


def test_no_class_gives_its_last_image():
    labels = np.array([0, 1, 1, 2, 2, 2])
    assert labels[stratified(labels, 0.99)[0]].tolist() == [0, 1, 2]


@pytest.mark.parametrize(("imbalance", "total"), [(10, 20_431), (50, 13_996), (100, 12_406)])
def test_a_long_tail_has_the_benchmarks_images(imbalance, total):
    labels = np.random.default_rng(0).permutation(np.arange(50_000) % 10)
    kept = long_tailed(labels, 10, imbalance)
    counts = np.bincount(labels[kept])
    assert (len(kept), counts[0], counts[-1]) == (total, 5000, 5000 // imbalance)
    # The benchmark's rule: one legacy generator shuffles each class in turn.
    generator = np.random.RandomState(0)
    for label, count in enumerate(counts):
        members = np.flatnonzero(labels == label)
        generator.shuffle(members)
        assert set(members[:count]) == set(kept[labels[kept] == label])
