from itertools import combinations

import numpy as np
import pytest
from scipy import stats

from featmix.report.statistics import (
    PublishedResult,
    mean_best_of,
    paired_difference,
    prediction_margin,
    summarise,
)


def published(printed, **statistic):
    return PublishedResult(
        printed=printed, source="", standing="", statistic="", epoch="best", **statistic
    )


@pytest.mark.parametrize("n", [2, 3, 5, 30])
def test_the_statistics_are_scipys(n):
    ours, baseline = np.random.default_rng(n).normal(20, 1, (2, n))
    assert summarise(ours) == pytest.approx((stats.tmean(ours), stats.tstd(ours), n))
    difference = paired_difference(dict(enumerate(ours)), dict(enumerate(baseline)))
    assert difference.mean == pytest.approx(ours.mean() - baseline.mean())
    interval = stats.ttest_rel(ours, baseline).confidence_interval(0.95)
    assert difference.interval == pytest.approx(tuple(interval))
    # A further run at the margin is just significant in the two-sample test.
    further = [ours.mean() + prediction_margin(ours, 1)]
    assert stats.ttest_ind(ours, further).pvalue == pytest.approx(0.05)


def test_runs_are_paired_by_seed_and_not_by_place():
    assert paired_difference({2: 12, 0: 31, 7: 99}, {0: 30, 1: 0, 2: 11}) == (1, (1, 1), 2)
    assert paired_difference({0: 5, 1: 6}, {1: 4}) == (2, None, 1)
    assert paired_difference({0: 5}, {1: 4}) is None
    assert summarise([3.0]) == (3, None, 1)


@pytest.mark.parametrize(("direction", "best"), [("min", min), ("max", max)])
@pytest.mark.parametrize("runs", [1, 3, 6])
def test_the_best_of_some_runs_is_averaged_over_every_choice(direction, best, runs):
    values = np.random.default_rng(0).normal(size=6)
    expected = np.mean([best(chosen) for chosen in combinations(values, runs)])
    assert mean_best_of(values, runs, direction) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("statistic", "theirs"),
    [
        ({}, lambda runs: runs[0]),
        ({"mean_of": 3}, np.mean),
        ({"best_of": 3}, np.min),
    ],
)
def test_a_true_replication_agrees_about_19_times_in_20(statistic, theirs):
    trials = np.random.default_rng(0).normal(15, 0.2, (3000, 2, 3))
    verdicts = [
        published(f"{theirs(a):.6f}", **statistic).compare(b, "min").word for a, b in trials
    ]
    assert 0.935 < verdicts.count("agrees") / len(trials) < 0.975


def test_a_published_result_has_the_room_of_its_rounding():
    ours = [20.94, 20.94, 20.94]
    assert published("20.9").compare(ours, "min").word == "agrees"
    assert published("20.90").compare(ours, "min").word == "differs"


def test_too_few_seeds_get_no_verdict():
    assert published("1").compare([1, 1], "min").word == "none: needs 3 seeds"
    assert published("1", best_of=5).compare([1, 1, 1], "min").word == "none: needs 5 seeds"
