"""Which runs a report has: its roots, `--where` and `--baseline`; and the same in a table file."""

import shutil
from unittest.mock import patch

import pytest
import yaml

from featmix.cli.main import main
from tests.report.made_up import keep_scores, make_runs, read_csv, record, reproduce

RECIPES = {
    "aug=none": 10,
    "aug=mixup": 11,
    "aug=moex aug.moex.p=0.25": 12,
    "aug=[cutmix,moex]": 13,
    "aug=none optim.lr=0.001 optim.milestones=[0.5] train.drop_last=true": 20,
    "aug=mixup optim.lr=0.001 optim.milestones=[0.5] train.drop_last=true": 22,
}


@pytest.fixture(autouse=True)
def no_plots():
    with patch("featmix.report.render.draw_plots", return_value=[]):
        yield


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    root = tmp_path_factory.mktemp("selection") / "runs"
    for recipe, error in RECIPES.items():
        for folder in make_runs(root, recipe, [error - 0.5, error + 0.5]):
            config = yaml.safe_load(folder.config.read_text())
            config["run"] |= {"name": f"n{error}", "tags": ["a", "b"][: error % 10]}
            folder.config.write_text(yaml.safe_dump(config))
    return root


def report(*arguments, out):
    assert main(["report", *map(str, arguments), "--out", str(out)]) == 0
    return read_csv(out)


def column(lines, name):
    return sorted(float(line[name]) for line in lines if line[name])


@pytest.mark.parametrize(
    ("conditions", "means"),
    [
        (["aug=none, moex"], [10, 12, 20]),
        (["aug=[moex,cutmix],mixup", "optim.lr=.10"], [11, 13]),
        (["aug=cutmix+moex seed=1"], [13.5]),
        (["optim.lr=1e-3"], [20, 22]),
        (["optim.milestones=[0.5]"], [20, 22]),
        (["aug.moex.p=0.5"], [13]),  # not the rows without MoEx, whose config.yaml has it too
        (["aug.moex.p=0.25,null", "train.drop_last=False"], [10, 11, 12]),
        (["run.tags=b", "dataset=digits"], [12, 13, 22]),
        (["run.name=n10,n22"], [10, 22]),
        (["precision=float32", "aug=moex"], [12]),
    ],
)
def test_where(runs, tmp_path, conditions, means):
    lines = report(*(f"--where={each}" for each in conditions), runs, out=tmp_path)
    assert column(lines, "last_mean") == means


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("--where aug=mixpu,none", "mean mixup? Its values are: none, cutmix+moex, mixup, moex."),
        ("--where optim.lr=0.5", "Its values are: 0.001, 0.1."),
        ("--where lr=0.1", "Did you mean optim.lr? The keys are: aug, aug.cutmix.alpha,"),
        ("--where run.tag=a", "Did you mean run.tags?"),
        ("--where run.tags=c", "Its values are: null, a, b."),
        ("--where aug.cutout.p=1", "no run has aug.cutout.p."),
        ("--where aug=moex --where optim.lr=0.001", "aug=moex and optim.lr=0.001 at once"),
        ("--where aug", "--where: aug is not KEY=VALUE"),
        ("--where aug=moex optim.lr=1", "write --where optim.lr=1"),
        ("--where aug=moex --baseline aug=none", "--baseline: no run has aug=none."),
        ("--baseline aug=none,moex", "must give one value"),
    ],
)
def test_a_mistake_gets_a_list_of_what_exists(runs, capsys, options, words):
    assert main(["report", str(runs), *options.split()]) == 1
    assert words in capsys.readouterr().err


@pytest.mark.parametrize(
    ("baseline", "differences"),
    [
        ("aug=mixup", [-2, -1, 1, 2]),  # each row beside the Mixup of its own lr
        ("optim.lr=0.001", [-11, -10]),  # beside the same method; MoEx has none
        ("aug=moex", [-2, -1, 1, 8, 10]),  # a single row serves all
    ],
)
def test_baseline(runs, tmp_path, baseline, differences):
    assert column(report(runs, "--baseline", baseline, out=tmp_path), "difference") == differences


def test_methods_that_take_turns_are_not_their_stack(tmp_path):
    make_runs(tmp_path, "aug=[cutmix,mixup]", [1])
    make_runs(tmp_path, "aug=[cutmix,mixup] aug.one_of=[cutmix,mixup]", [2])
    for where, means in (("aug=[mixup,cutmix]", [1]), ("aug=cutmix_or_mixup", [2])):
        assert column(report(tmp_path, "--where", where, out=tmp_path / ".o"), "last_mean") == means


def test_an_unclear_baseline_is_refused(tmp_path, capsys):
    for recipe in ("aug=moex", "aug=mixup", "aug=mixup aug.mixup.alpha=0.2"):
        make_runs(tmp_path, recipe, [len(recipe)])
    assert main(["report", str(tmp_path), "--baseline", "aug=mixup"]) == 1
    assert "They differ in aug.mixup.alpha" in capsys.readouterr().err
    lines = report(tmp_path, "--baseline", "aug=mixup aug.mixup.alpha=1", out=tmp_path / ".out")
    assert column(lines, "difference") == [-1, 20]


def test_a_run_in_two_roots_counts_once(tmp_path, capsys):
    here, there = tmp_path / "here", tmp_path / "there"
    _, unfinished = make_runs(here, "aug=none", [10, 20])
    unfinished.result.unlink()
    for folder in make_runs(there, "aug=none", [10, 20, 60]):
        keep_scores(folder, "other", top1_error=1)
    shutil.copytree(there, tmp_path / "again")
    roots = [here, there, tmp_path / "again", there / ".." / "here"]
    test, other = report(*roots, "--split", "test,other", out=tmp_path / "out")
    assert (test["seeds"], test["last_mean"], other["seeds"]) == ("0 1 2", "30.0", "0 1 2")
    assert not capsys.readouterr().err


def test_a_run_with_two_results_shows_the_first_and_says_so(tmp_path, capsys):
    make_runs(tmp_path / "b", "aug=none", [10])
    record(*make_runs(tmp_path / "a", "aug=none", [10]), test__top1_error=[12])
    assert main(["report", str(tmp_path / "b"), str(tmp_path / "a")]) == 0
    assert read_csv(tmp_path / "b" / "report")[0]["last_mean"] == "10.0"
    assert f"differs from that in {tmp_path / 'b'}" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("where", "means"),
    [
        ("mining.method=erase", [11]),
        ("mining.method=cluster,null", [10, 12]),
        ("mining.masks=/parts", [13]),
        ("mining.accumulation=1", [11]),
    ],
)
def test_where_reads_a_methods_own_section(tmp_path, where, means):
    make_runs(tmp_path, "aug=none", [10])
    for error, mining in enumerate(("erase", "cluster", "own mining.masks=/parts"), 11):
        (folder,) = make_runs(tmp_path, f"aug=attribute_mix mining.method={mining}", [error])
        # As after a sweep over the methods, which gives the masks to every job.
        folder.config.write_text(folder.config.read_text().replace("masks: null", "masks: /parts"))
    assert column(report(tmp_path, "--where", where, out=tmp_path / ".out"), "last_mean") == means


def test_a_failed_seed_that_is_not_chosen_is_not_marked(tmp_path):
    _, failed = make_runs(tmp_path, "aug=none", [9, 90])
    failed.result.rename(failed.error)
    for where, notes in (("seed=0", ""), ("precision=float32", "Failed: Seed 1.")):
        assert report(tmp_path, "--where", where, out=tmp_path / ".out")[0]["notes"] == notes


TABLE = "rows: {Plain: aug=none, Mixup: aug=mixup, MoEx: aug=moex aug.moex.p=0.25}\n"


@pytest.mark.parametrize(
    ("keys", "options"),
    [
        ("where: aug=mixup,moex\nbaseline: aug=moex\nsort: yes", ""),
        ("", "--where aug=mixup,moex --baseline aug=moex --sort"),
    ],
)
def test_a_table_file_takes_the_same(runs, tmp_path, keys, options):
    shutil.copytree(runs, tmp_path / "runs")
    assert reproduce(tmp_path, TABLE + keys, "--no-train", *options.split()) == 0
    lines = read_csv(tmp_path / "out")
    assert [(line["row"], line["difference"]) for line in lines] == [
        ("Mixup", "-1.0"),
        ("MoEx", ""),
    ]


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ("where: aug=cutmix", "no cell has aug=cutmix."),
        ("where: {aug: moex}", "where: write this as on the command line"),
        ("where: seed=0", "add seed=0,1"),
        ("baseline: Mixup", "To name a row, write `baselines:`"),
        ("baseline: aug=moex\nbaselines: Mixup", "Keep one"),
        ("statistic: median_of_last_5", "statistic: median_of_last_5 is not a statistic"),
        ("sort: up", "sort: write true or false"),
    ],
)
def test_a_table_files_mistakes_come_before_any_training(tmp_path, capsys, keys, words):
    assert reproduce(tmp_path, TABLE + keys) == 1
    assert words in capsys.readouterr().err
    assert not (tmp_path / "runs").exists()
