"""Which runs stand in a cell, and what is said of them."""

import os
from unittest.mock import patch

import pytest

from tests.report.made_up import make_runs, read_csv, record, reproduce

pytestmark = pytest.mark.slow

TABLE = """
rows:
  Baseline: aug=none
  MoEx: aug=moex
published:
  - {source: A, standing: authors, statistic: best epoch, figures: {Baseline: 25.0, MoEx: 18.1}}
"""
BASELINE, MOEX = [20.0, 20.2, 20.4], [19.0, 19.1, 19.5]


@pytest.fixture
def runs(tmp_path):
    return tmp_path / "runs"


@pytest.fixture
def show(tmp_path):
    def lines(text=TABLE, *overrides):
        with patch("featmix.report.render.draw_plots", return_value=[]):
            assert reproduce(tmp_path, text, "--no-train", *overrides) == 0
        return read_csv(tmp_path / "out")

    return lines


def test_a_cell_has_its_results_and_a_verdict_on_the_same_statistic(runs, show, capsys):
    make_runs(runs, "aug=none", [*BASELINE, 90])  # seed 3 is not the table's
    make_runs(runs, "aug=moex", MOEX)
    make_runs(runs, "aug=selfnorm", [70, 70, 70])  # a method without settings is no baseline
    baseline, moex = show()
    assert [float(moex[key]) for key in ("last_mean", "best_mean", "ours", "difference")] == (
        pytest.approx([19.2, 18.2, 18.2, -1])
    )
    assert (baseline["verdict"], moex["verdict"], baseline["notes"]) == ("differs", "agrees", "")
    line = next(each for each in capsys.readouterr().out.splitlines() if each.startswith("MoEx"))
    assert " ".join(line.split()) == (
        "MoEx 3 19.20 ± 0.26 18.20 ± 0.26 −1.00 [−1.25, −0.75] 18.1 authors [1] "
        "agrees: ours 18.20, margin 1.36"
    )


def test_a_cell_without_runs_says_so(runs, show, capsys):
    make_runs(runs, "aug=moex", [19.0], seeds=[1])
    baseline, moex = show()
    assert (baseline["last_mean"], baseline["verdict"]) == ("", "none: not run")
    assert (moex["difference"], moex["verdict"]) == ("", "none: needs 3 seeds")
    printed = " ".join(capsys.readouterr().out.split())
    assert "Baseline 0 of 3 not run" in printed and "MoEx 1 of 3 19.00 18.00" in printed


QUOTING = TABLE.replace("rows:", "rows:\n  Theirs: {quoted: true}").replace(
    "18.1", "18.1, Theirs: 9"
)


def test_a_table_without_any_run_is_shown(tmp_path):
    assert reproduce(tmp_path, QUOTING, "--no-train") == 0
    verdicts = [line["verdict"] for line in read_csv(tmp_path / "out")]
    assert verdicts == ["none: not run", "none: not run", "none: only quoted"]


def test_a_quoted_row_has_no_runs_and_is_no_baseline(runs, show, capsys):
    make_runs(runs, "aug=none train.epochs=3", BASELINE)
    make_runs(runs, "aug=moex train.epochs=3", MOEX)
    _, moex, theirs = show(QUOTING, "train.epochs=3")
    assert (moex["baseline"], theirs["n"], theirs["published"]) == ("Baseline", "0", "9.0")
    printed = " ".join(capsys.readouterr().out.split())
    assert (
        "Theirs only quoted 9 authors [1] none: only quoted" in printed and "(reduced)" in printed
    )
    other_metric = show(QUOTING, "train.epochs=3", "--metric", "top1_accuracy")
    assert [line["row"] for line in other_metric] == ["Baseline", "MoEx"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (QUOTING.replace(", Theirs: 9", ""), "Theirs is quoted, so it needs a figure"),
        (QUOTING.replace("true", "true, overrides: aug=mixup"), "so it has no `overrides:`"),
        (QUOTING + "baselines: Theirs", "Theirs is not a row that is trained"),
        ("rows: {Theirs: {quoted: true}}", "needs a row that is not quoted"),
    ],
)
def test_a_quoted_row_without_a_meaning_is_refused(tmp_path, capsys, text, message):
    assert reproduce(tmp_path, text, "--no-train") == 1
    assert message in capsys.readouterr().err


def test_changed_settings_are_named_and_get_no_verdict(runs, show):
    make_runs(runs, "aug=none", BASELINE)
    make_runs(runs, "aug=moex aug.moex.p=0.1", MOEX)
    baseline, moex = show(TABLE, "aug.moex.p=0.1", "train.epochs=10", "runtime.workers=0")
    assert (baseline["verdict"], baseline["notes"]) == ("differs", "")
    assert moex["verdict"] == "none: reduced"
    assert moex["notes"] == "Reduced: Changed settings: aug.moex.p=0.1."


@pytest.mark.parametrize(
    ("text", "facts", "verdict", "note"),
    [
        (TABLE, {"data_shortfalls": ["It has 5."]}, "reduced", "incomplete. It has 5."),
        (TABLE, {"identity": {"revisions": {"moex": 0}}}, "reduced", "another revision of moex"),
        (
            TABLE,
            {"identity": {"revisions": {"training": 0, "moex": 1}}},
            "reduced",
            "another revision of training",
        ),
        (TABLE.replace("aug=moex", "{overrides: aug=moex, guess: p}"), {}, "our guess", "guess: p"),
        (TABLE.replace("best epoch", "not stated"), {}, "statistic not stated", ""),
    ],
)
def test_what_else_gets_no_verdict(runs, show, text, facts, verdict, note):
    make_runs(runs, "aug=moex", MOEX, **facts)
    moex = show(text)[1]
    assert moex["verdict"] == f"none: {verdict}" and note in moex["notes"]


@pytest.mark.parametrize(
    ("other", "word"),
    [
        ({"data": {"train": "cc", "test": "bb"}}, "data"),
        ({"weights": "dd"}, "weights"),
        ({"precision": "bfloat16"}, "precision"),
        ({"batch_split": {"devices": 2, "accumulation": 1}}, "batch split"),
        ({"revisions": {"training": 0, "moex": 1}}, "revisions"),
    ],
)
def test_runs_under_other_conditions_are_never_pooled_in_silence(runs, show, other, word):
    make_runs(runs, "aug=moex", MOEX[:2])
    make_runs(runs, "aug=moex", [90], seeds=[2], identity=other)
    make_runs(runs, "aug=none", BASELINE, identity=other)
    moex = show()[1]
    assert (moex["seeds"], float(moex["last_mean"])) == ("0 1", 19.05)
    assert f"Left out: 1 with other {word}." in moex["notes"]
    assert f"their baseline's differ in {word}." in moex["notes"]


def test_a_bad_seed_does_not_make_a_published_result_agree(runs, show):
    make_runs(runs, "aug=none", [60, 62, 64])
    make_runs(runs, "aug=moex", [19, 19, 64])
    assert [line["verdict"] for line in show()] == ["differs", "none: seeds too far apart"]


def test_devices_and_accumulation_both_split_the_batch(runs, show):
    make_runs(runs, "aug=none", [1], identity={"batch_split": {"devices": 4, "accumulation": 2}})
    assert show()[0]["notes"] == "Split batch: BatchNorm and mixing saw 1/8 of a batch."


@pytest.mark.parametrize(("seed", "words"), [(0, "+2.00, 1 paired"), (2, "no common seed")])
def test_a_difference_says_when_it_is_not_that_of_the_means(runs, show, capsys, seed, words):
    make_runs(runs, "aug=none", [20, 34])
    make_runs(runs, "aug=moex", [22], seeds=[seed])
    show()
    assert words in " ".join(capsys.readouterr().out.split())


def test_finished_seeds_outside_the_table_are_offered(runs, show, capsys):
    make_runs(runs, "aug=none", [20, 21], seeds=[0, 7])
    make_runs(runs, "aug=mixup", [20], seeds=[9])
    show()
    assert "add seed=0,1,2,7." in capsys.readouterr().out
    assert show()[0]["seeds"] == "0"


@pytest.mark.parametrize(
    ("text", "typed", "trained"),
    [
        ("base: backbone.depth=8\nrows: {A: backbone=resnet110}", [], "backbone=resnet110"),
        ("rows: {A: backbone.depth=8}", ["backbone=resnet110"], "backbone=resnet110"),
        ("base: optim.name=adam\nrows: {A: optim=adamw}", [], "optim=adamw"),
        ("base: optim.lr=0.5\nrows: {A: optim=adamw}", [], "optim=adamw optim.lr=0.5"),
        ("rows: {A: backbone.depth=8 backbone=resnet110}", [], "backbone.depth=8"),
        (
            "base: backbone.name=resnet34\nrows: {A: backbone=timm}",
            [],
            "backbone=timm backbone.name=resnet34",
        ),
    ],
)
def test_a_later_network_or_optimiser_replaces_an_earlier_one(runs, show, text, typed, trained):
    make_runs(runs, trained, [20])
    assert show(text, *typed)[0]["n"] == "1"


def test_what_is_asked_for_comes_before_more_seeds(runs, show):
    make_runs(runs, "aug=moex", [30], identity={"precision": "bfloat16"})
    make_runs(runs, "aug=moex", MOEX)
    make_runs(runs, "aug=none", [20])
    make_runs(
        runs,
        "aug=none",
        [60] * 3,
        identity={"data": {"train": "few", "test": "bb"}},
        data_shortfalls=["It has 5."],
    )
    assert [line["n"] for line in show()] == ["1", "3"]
    assert show(TABLE, "runtime.precision=bfloat16")[1]["last_mean"] == "30.0"


def test_rows_that_differ_only_in_a_path_get_their_own_runs(runs, show):
    rows = "rows: {A: backbone.weights=/a.pt, B: backbone.weights=/b.pt, C: backbone.weights=/c.pt}"
    make_runs(runs, "backbone.weights=/a.pt", [1], identity={"weights": "a"})
    make_runs(runs, "backbone.weights=/b.pt", [2, 2], identity={"weights": "b"})
    assert [line["last_mean"] for line in show(rows)] == ["1.0", "2.0", ""]
    (alone,) = show("rows: {C: backbone.weights=/c.pt}")
    assert "Reduced: Made with backbone.weights=/b.pt, not /c.pt." in alone["notes"]


def test_attribute_mix_shows_accuracy_total_epochs_and_extra_data(runs, show, capsys):
    plus = "aug=attribute_mix_plus aug.attribute_mix_plus.pool=/pool"
    make_runs(runs, "aug=none", BASELINE)
    make_runs(runs, plus, MOEX, mining_epochs=30)
    _, line = show(f"metric: top1_accuracy\nrows:\n  Baseline: aug=none\n  Plus: {plus}")
    values = [float(line[key]) for key in ("last_mean", "best_mean", "difference", "epochs")]
    assert values == pytest.approx([80.8, 81.8, 1, 33])
    assert line["direction"] == "max" and line["notes"].startswith("Extra data")
    assert "top-1 accuracy (%), higher is better" in capsys.readouterr().out


def test_the_tables_own_broken_folders_are_named(runs, show, capsys):
    unfinished, damaged, newer = make_runs(runs, "aug=moex", MOEX)
    (foreign,) = make_runs(runs, "aug=selfnorm", [1])
    for folder in (unfinished, foreign):
        folder.result.unlink()
    damaged.result.write_text('{"format": 1, "ki')
    newer.result.write_text('{"format": 2}')
    notes = show()[1]["notes"]
    assert notes == "Unfinished: Seed 0. Unreadable: Seed 1. Unreadable: Seed 2."
    warnings = capsys.readouterr().err
    assert all(folder.path.name in warnings for folder in (unfinished, damaged, newer))
    assert "Upgrade featmix" in warnings and foreign.path.name not in warnings


def test_cells_that_an_override_makes_equal_say_so(show):
    text = "rows: {A: aug=none}\ncolumns: {short: train.epochs=1, long: train.epochs=2}"
    assert "Shared: These are the runs of A, short." in show(text, "train.epochs=1")[1]["notes"]


@pytest.mark.parametrize(
    ("text", "typed", "words"),
    [
        ("rows: {A: aug=none, B: runtime.workers=1}", "seed=0", "(A) and (B) are the same runs"),
        (
            "rows: {A: aug=moex, B: aug.moex.p=0.1}",
            "seed=0",
            "mine, B: aug.moex.p=0.1 would have no",
        ),
        ("rows: {A: aug=moe}", "seed=0", "mine, A: aug=moe does not exist. Did you mean moex?"),
        ("rows: {A: 'aug=none,moex'}", "seed=0", "Give each a row or a column"),
        ("rows: {A: , B: runtime.precision=float16}", "seed=0", "in every cell, or in none"),
        ("rows: {A: }", "aug.moex.p=0.1", "would have no effect"),
        ("rows: {A: }", "train.epoch=1", "Did you mean train.epochs?"),
        ("rows: {A: }", "optim.lr=0.1,0.2", "a table sweeps only"),
        ("rows: {A: }", "seed=range(1000000000000)", "1 to 1,000 whole numbers"),
        ("rows: {A: }", "seed=-1", "whole numbers from 0"),
        ("rows: {A: aug=none}\nmetric: map", "seed=0", "scored by top1_error"),
    ],
)
def test_what_cannot_be_meant_is_refused(tmp_path, runs, capsys, text, typed, words):
    make_runs(runs, "aug=none", [1])
    assert reproduce(tmp_path, text, "--no-train", typed) == 1
    assert words in capsys.readouterr().err


MADE_WITH = {
    "versions": {"torch": "2.13.0", "hydra-core": "1.3.2"},
    "source": "first",
    "modules": {"training.loop": "a"},
    "device": "x86_64 CPU, 2 threads",
    "contents": {"test": "a"},
}


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"source": "2", "modules": {"training.loop": "b"}}, "other source code in training.loop"),
        ({"source": "of the whole package", "modules": {}}, "other source code"),
        ({"versions": {"torch": "2.9.1"}}, "torch 2.13.0 and 2.9.1"),
        ({"device": "NVIDIA H100"}, "the devices NVIDIA H100 and x86_64 CPU"),
        ({"contents": {"test": "b"}}, "the test files were edited"),
        ({"source": "2", "modules": {"training.loop": "a", "methods.moex": "c"}}, ""),
        ({"versions": {"hydra-core": "1.4"}, "device": "x86_64 CPU, 8 threads", "commit": "2"}, ""),
    ],
)
def test_runs_that_were_not_made_alike_are_noted(runs, show, change, words):
    def made_with(folders, facts):
        for folder in folders:
            stored = folder.read_result()
            folder.write_result(stored | {"provenance": stored["provenance"] | facts})

    made_with(make_runs(runs, "aug=none", BASELINE), MADE_WITH)
    made_with(moex := make_runs(runs, "aug=moex", MOEX), MADE_WITH)
    for changed, subject in ((moex[:1], "Its runs were not all"), (moex, "baseline's were not")):
        made_with(changed, change)
        plain, note = (line["notes"] for line in show())
        assert not plain and (f"{subject} made alike: {words}." in note if words else not note)


def test_file_times_do_not_choose_among_runs(runs, show):
    folders = [
        *make_runs(runs, "aug=none", [10]),
        *make_runs(runs, "aug=none", [20], identity={"precision": "bfloat16"}),
    ]
    shown = set()
    for time, folder in enumerate(folders):
        os.utime(folder.result, (9 - time, 9 - time))
        shown.add(show()[0]["last_mean"])
    assert len(shown) == 1


def test_a_source_may_name_its_metric(runs, show, tmp_path, capsys):
    for number, folder in enumerate(make_runs(runs, "aug=none", BASELINE)):
        record(folder, test__top1_error=[25 + number / 10], test__loss=[2 + number / 10])
    source = "standing: authors, statistic: last epoch, metric: loss, figures: {Baseline: 9}"
    text = f"{TABLE}  - {{source: B, {source}}}\nmetric: [top1_error, loss]"
    lines = [(line["metric"], line["published"], line["verdict"]) for line in show(text)[:2]]
    assert lines == [("top1_error", "25.0", "agrees"), ("loss", "9.0", "differs")]
    assert "9 authors [2], test loss" in " ".join(capsys.readouterr().out.split())
    assert [line["published"] for line in show(text, "--metric", "loss")] == ["9.0", ""]
    assert reproduce(tmp_path, text.replace("metric: loss", "metric: los"), "--no-train") == 1
    assert "los is not" in capsys.readouterr().err
