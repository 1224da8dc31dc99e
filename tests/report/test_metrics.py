"""Any recorded metric as a column, on any split and by either statistic."""

import json
from unittest.mock import patch

import pytest

from featmix.cli.main import main
from featmix.report.measures import find_measure
from featmix.report.results import read_runs
from featmix.runs.scores import training_stamp
from tests.report.made_up import keep_scores, make_runs, read_csv, record, reproduce


@pytest.fixture(autouse=True)
def no_plots():
    with patch("featmix.report.render.draw_plots", return_value=[]):
        yield


@pytest.fixture
def runs(tmp_path):
    """MoEx is better on test and worse on validation. Only its seed 0 has an EMA."""
    for aug, shift in (("none", 0), ("moex", 1)):
        for seed, folder in enumerate(make_runs(tmp_path / "runs", f"aug={aug}", [0, 0])):
            record(
                folder,
                test__top1_error=[30, 20 - shift + 2 * seed],
                test__calibration_error=[9, 5 + shift],
                val__top1_error=[10, 40 + shift],
                train__loss=[2, 0.5 + shift],
                train__mixed_share=[shift, shift],
                **({"test__ema_top1_error": [50, 15]} if shift > seed else {}),
            )
            keep_scores(
                folder, "digits_c@ema", directions={"odd": "max"}, mce=60 - shift, odd=shift
            )
    return tmp_path / "runs"


def report(root, *options):
    assert main(["report", str(root), *options]) == 0
    return read_csv(root / "report")


@pytest.mark.parametrize(
    ("options", "split", "direction", "last", "best", "difference"),
    [
        ("", "test", "min", "20.0", "30.0", "-1.0"),
        ("--split val", "val", "min", "41.0", "10.0", "1.0"),
        ("--metric val/top1_accuracy", "val", "max", "59.0", "90.0", "-1.0"),
        ("--metric calibration_error", "test", "min", "6.0", "9.0", "1.0"),
        ("--metric loss --split train", "train", "min", "1.5", "2.0", "1.0"),
        ("--metric train/mixed_share", "train", "", "1.0", "1.0", "1.0"),
        ("--metric train/mixed_share:max", "train", "max", "1.0", "1.0", "1.0"),
        ("--metric ema_top1_error", "test", "min", "15.0", "50.0", ""),
        ("--metric ema_top1_accuracy", "test", "max", "85.0", "50.0", ""),
        ("--metric mce --split digits_c@ema", "digits_c@ema", "min", "59.0", "", "-1.0"),
        ("--metric digits_c@ema/odd", "digits_c@ema", "max", "1.0", "", "1.0"),
    ],
)
def test_a_column(runs, options, split, direction, last, best, difference):
    moex = report(runs, *options.split())[1]
    keys = ("split", "direction", "last_mean", "best_mean", "difference")
    assert [moex[key] for key in keys] == [split, direction, last, best, difference]


def test_several_metrics_name_their_splits_and_the_seeds_that_have_them(runs, capsys):
    lines = report(runs, "--metric", "top1_error, ema_top1_error", "--metric", "train/loss")
    assert [line["n"] for line in lines] == ["2", "0", "2", "2", "1", "2"]
    printed = " ".join(capsys.readouterr().out.split())
    assert "Test top-1 error (%) ↓ Test EMA top-1 error (%) ↓ Training loss ↓" in printed
    assert "aug=none 2 21.00 ± 1.41 – 0.500 ± 0.000 baseline – baseline" in printed
    assert "aug=moex 2 20.00 ± 1.41 15.00, n = 1 1.500 ± 0.000 −1.00 [−1.00, −1.00] –" in printed


@pytest.mark.parametrize(
    ("options", "rows"),
    [
        ("", ["moex", "none"]),
        ("--metric top1_accuracy", ["moex", "none"]),
        ("--split val", ["none", "moex"]),
        ("--metric ema_top1_error", ["moex", "none"]),
    ],
)
def test_sorting_puts_the_best_first_and_keeps_the_baseline(runs, options, rows):
    lines = report(runs, "--sort", *options.split())
    assert [line["row"] for line in lines] == [f"aug={row}" for row in rows]
    assert {line["baseline"] for line in lines} == {"aug=none"}


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("--metric top1_eror", "mean top1_error?"),
        ("--metric ece", "has: calibration_error, ema_top1_error, top1_error."),
        ("--metric calibration_accuracy", "No run has the metric calibration_accuracy"),
        ("--metric top1_error,mce", "Did you mean digits_c@ema/mce?"),
        ("--split valid", "Did you mean val? The splits are: digits_c@ema, test, train, val."),
        ("--split train", "that split has: loss, mixed_share."),
        ("--metric train/mixed_share --sort", "mixed_share:min or mixed_share:max"),
        ("--statistic median", "The statistics are: last, median_of_last_10."),
        ("--metric ,", "--metric: it is empty"),
        ("--decimals 1,2", "2 decimals for 1 metrics"),
        ("--decimals -1", "from 0 to 8"),
        ("--label a}b", "as in tab:main"),
    ],
)
def test_a_mistake_gets_a_list_of_what_exists(runs, capsys, options, words):
    assert main(["report", str(runs), *options.split()]) == 1
    assert words in capsys.readouterr().err
    assert not (runs / "report").exists()


@pytest.mark.parametrize(
    ("name", "direction"),
    [
        ("map", "max"),
        ("ap07_error", "max"),
        ("ema_loss", "min"),
        ("mean_class_accuracy", "max"),
        ("map_correlation", "min"),
    ],
)
def test_the_direction_of_a_metric_that_states_none(tmp_path, name, direction):
    (folder,) = make_runs(tmp_path, "aug=none", [0])
    record(folder, test__top1_error=[1], **{f"test__{name}": [1]})
    assert find_measure(f"test/{name}", read_runs(tmp_path)[0]).direction == direction


def test_scores_on_test_sets_of_other_sizes_are_marked(runs):
    for folder in make_runs(runs, "aug=mixup", [1]):
        keep_scores(folder, "digits_c@ema", examples=10, mce=1)
    notes = [line["notes"] for line in report(runs, "--metric", "digits_c@ema/mce")]
    assert notes == [f"Test sets differ: digits_c@ema had {n} examples." for n in (100, 10, 100)]


def test_scores_on_other_images_or_an_incomplete_set_are_marked(tmp_path):
    for aug, facts in (
        ("none", {"contents": "aa"}),
        ("moex", {"contents": "bb", "shortfalls": ["No fog."]}),
    ):
        path = keep_scores(*make_runs(tmp_path, f"aug={aug}", [1]), "c", mce=1)
        path.write_text(json.dumps(json.loads(path.read_text()) | facts))
    assert [line["notes"] for line in report(tmp_path, "--metric", "c/mce")] == [
        "Test sets differ: c had the images aa.",
        "Reduced: c is incomplete. No fog. Test sets differ: c had the images bb.",
    ]


def test_scores_of_another_training_are_left_out(tmp_path, capsys):
    def keep(folder, stamp, mce):
        path = keep_scores(folder, "c", mce=mce)
        path.write_text(json.dumps(json.loads(path.read_text()) | {"training": stamp}))
        return path

    fresh, stale = make_runs(tmp_path / "a", "aug=none", [1, 2])
    keep(fresh, training_stamp(fresh.read_result()), 10)
    path = keep(stale, training_stamp(fresh.read_result()), 99)
    (line,) = report(tmp_path / "a", "--metric", "c/mce")
    printed, said = capsys.readouterr()
    assert (line["n"], line["last_mean"]) == ("1", "10.0")
    assert said.count(str(path)) == 1 and "c mCE" in printed

    _, copy = make_runs(tmp_path / "b", "aug=none", [1, 2])
    keep(copy, training_stamp(copy.read_result()), 20)
    assert (
        report(tmp_path / "a", str(tmp_path / "b"), "--metric", "c/mce")[0]["last_mean"] == "15.0"
    )


@pytest.mark.parametrize("content", ["", "[]", '{"format": 1}', '{"format": 1, "metrics": [1]}'])
def test_damaged_scores_are_named_and_harm_no_other_column(runs, capsys, content):
    (path, *_) = runs.glob("*/scores/*/scores.json")
    path.write_text(content)
    assert len(report(runs)) == 2
    assert main(["report", str(runs), "--metric", "digits_c@ema/mce"]) == 1
    assert str(path) in capsys.readouterr().err


def test_a_table_without_the_metric_is_named(runs, capsys):
    make_runs(runs, "dataset=cifar10", [10])
    assert {line["table"] for line in report(runs, "--split", "val")} == {"digits"}
    assert "cifar10 is left out" in capsys.readouterr().err


MEDIAN_TABLE = """
metric: top1_accuracy
statistic: median_of_last_10
rows: {Baseline: aug=none, MoEx: aug=moex}
published:
  - {source: A, standing: authors, statistic: median of last 10 epochs, figures: {MoEx: 75.5}}
"""


def test_the_median_of_the_last_ten_epochs(tmp_path, capsys):
    errors = [1, 2, 90, 20, 21, 22, 23, 24, 25, 26, 27, 40]  # of the last ten: (24 + 25) / 2
    for aug, shift in (("none", 2), ("moex", 0)):
        for seed, folder in enumerate(make_runs(tmp_path / "runs", f"aug={aug}", [0, 0, 0]), -1):
            record(folder, test__top1_error=[e + shift + seed / 4 for e in errors[:-1]] + [40])
    assert reproduce(tmp_path, MEDIAN_TABLE, "--no-train") == 0
    moex = read_csv(tmp_path / "out")[1]
    keys = ("median_of_last_10_mean", "median_of_last_10_deviation", "last_mean", "difference")
    assert [moex[key] for key in keys] == ["75.5", "0.25", "60.0", "2.0"]
    assert (moex["verdict"], moex["ours"], moex["notes"]) == ("agrees", "75.5", "")
    printed = " ".join(capsys.readouterr().out.split())
    assert "Median of last 10" in printed and "MoEx 3 75.50 ± 0.25" in printed


def test_a_median_of_fewer_epochs_says_so_and_gets_no_verdict(tmp_path):
    for folder in make_runs(tmp_path / "runs", "aug=moex", [0, 0, 0]):
        record(
            folder, test__top1_error=[v for e in (1, 2, 30, 20, 24.5, 21, 40) for v in (None, e)]
        )
    assert reproduce(tmp_path, MEDIAN_TABLE, "--no-train") == 0
    moex = read_csv(tmp_path / "out")[1]
    assert (moex["median_of_last_10_mean"], moex["verdict"], moex["notes"]) == (
        "75.5",
        "none: needs 10 scored epochs",
        "Short median: Only 5 of the last 10 epochs were scored.",
    )


@pytest.mark.parametrize(
    ("keys", "options", "verdicts"),
    [
        ({"metric": "top1_error, calibration_error"}, [], ["none: needs 3 seeds", ""]),
        ({"split": "val"}, [], ["none: not a test split"]),
        ({}, ["--metric", "top1_error"], ["none: needs 3 seeds"]),
        ({}, ["--metric", "top1_accuracy"], [""]),
        ({}, ["--split", "val"], [""]),
    ],
)
def test_published_results_stay_with_their_metric(tmp_path, runs, keys, options, verdicts):
    source = {"source": "A", "standing": "authors", "statistic": "last epoch", "figures": {"B": 20}}
    table = json.dumps({"rows": {"B": "aug=none"}, "published": [source], **keys})
    assert reproduce(tmp_path, table, "--no-train", *options) == 0
    assert [line["verdict"] for line in read_csv(tmp_path / "out")] == verdicts
