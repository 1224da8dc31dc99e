import base64
import json
import re
import shutil
import subprocess
import sys
from unittest.mock import patch

import pytest

from featmix.cli.main import main
from featmix.runs.folder import RunFolder
from tests.report.made_up import inferred_table, keep_scores, make_runs, read_csv, record


def report(root, *options):
    with patch("featmix.report.render.draw_plots", return_value=[]):
        assert main(["report", str(root), *options]) == 0
    return read_csv(root / "report")


def ablations(root):
    table = inferred_table(root)
    return [(plot.factors, list(plot.places)) for plot in table.spec.ablations]


@pytest.mark.slow
def test_settings_that_only_some_methods_have(tmp_path):
    make_runs(tmp_path, "aug=none", [10, 12])
    make_runs(tmp_path, "aug=selfnorm", [9, 9])
    for p in (1, 0.25):
        make_runs(tmp_path, f"aug=moex aug.moex.p={p}", [10 - p, 12 - p])
    assert [(line["row"], line["n"], line["difference"]) for line in report(tmp_path)] == [
        ("aug=none", "2", ""),
        ("aug=moex aug.moex.p=0.25", "2", "-0.25"),
        ("aug=moex aug.moex.p=1", "2", "-1.0"),
        ("aug=selfnorm", "2", "-2.0"),
    ]
    assert ablations(tmp_path) == [(["aug.moex.p"], [("0.25",), ("1",)])]


@pytest.mark.slow
def test_a_row_is_compared_with_the_baseline_of_its_other_settings(tmp_path):
    for depth in (110, 20):
        make_runs(tmp_path, f"aug=none backbone.depth={depth}", [depth])
        make_runs(tmp_path, f"aug=moex backbone.depth={depth}", [depth - 1])
    assert [line["difference"] for line in report(tmp_path)] == ["", "-1.0", "", "-1.0"]
    ((factors, places),) = ablations(tmp_path)
    assert (factors, places[:2]) == (["aug", "backbone.depth"], [("none", "20"), ("none", "110")])


def test_a_setting_that_only_one_row_sets_is_not_hidden_behind_its_method(tmp_path):
    make_runs(tmp_path, "aug=none", [10])
    make_runs(tmp_path, "aug=moex dataset.train_size=100", [30])
    moex = report(tmp_path)[1]
    assert (moex["row"], moex["difference"]) == ("aug=moex dataset.train_size=100", "")


def test_runs_under_other_conditions_get_a_row_of_their_own(tmp_path):
    make_runs(tmp_path, "aug=none", [10, 10])
    make_runs(tmp_path, "aug=none", [20], seeds=[2], identity={"precision": "bfloat16"})
    make_runs(tmp_path, "aug=moex", [18], seeds=[2], identity={"precision": "bfloat16"})
    lines = {line["row"]: line for line in report(tmp_path)}
    assert lines["aug=none precision=float32"]["n"] == "2"
    assert lines["aug=moex"]["baseline"] == "aug=none precision=bfloat16"


def test_seeds_with_their_own_stages_are_one_row_and_another_pool_is_another(tmp_path):
    plus = "aug=attribute_mix_plus aug.attribute_mix_plus.pool=/pool"
    for seed, pool in enumerate(["birds", "birds", "cars"]):
        make_runs(tmp_path, plus, [10], seeds=[seed], identity={"stages": {"pool": f"h{seed}"}})
        stage = RunFolder(tmp_path / f"pool-{seed}")
        stage.path.mkdir()
        provenance = {"identity": {"pool": pool}}
        stage.write_result({"kind": "pool", "hash": f"h{seed}", "provenance": provenance})
    lines = report(tmp_path)
    assert [(line["row"], line["n"]) for line in lines] == [("pool=birds", "2"), ("pool=cars", "1")]
    assert lines[0]["notes"].startswith("Extra data")


def test_pools_are_told_apart_without_their_stage_folders(tmp_path):
    plus = "aug=attribute_mix_plus aug.attribute_mix_plus.pool=/pool"
    for seed, pool in enumerate(["birds", "birds", "cars", None, None]):
        noted = {"stages": {f"h{seed}": {"pool": pool}}} if pool else {}
        identity = {"stages": {"pool": f"h{seed}"}}
        make_runs(tmp_path, plus, [10], seeds=[seed], identity=identity, **noted)
    assert sorted(line["seeds"] for line in report(tmp_path)) == ["0 1", "2", "3", "4"]


def test_each_metric_and_dataset_has_its_own_table(tmp_path, capsys):
    make_runs(tmp_path, "aug=none", [10])
    make_runs(tmp_path, "dataset=cifar10", [75], metric={"name": "mAP", "direction": "max"})
    assert [(line["table"], line["metric"], line["best_mean"]) for line in report(tmp_path)] == [
        ("cifar10", "mAP", "76.0"),
        ("digits", "top1_error", "9.0"),
    ]
    assert "cifar10: test mAP, higher is better" in capsys.readouterr().out


def test_runs_on_other_test_images_get_a_table_of_their_own(tmp_path):
    make_runs(tmp_path, "aug=none", [10])
    make_runs(tmp_path, "aug=moex", [50], identity={"data": {"train": "aa", "test": "cc"}})
    assert [(line["table"], line["difference"]) for line in report(tmp_path)] == [
        ("digits, test split bb", ""),
        ("digits, test split cc", ""),
    ]


OTHER_IMAGES = {"data": {"train": "cc", "test": "bb"}}


@pytest.mark.parametrize(
    ("overrides", "identity", "named"),
    [
        ("train.epochs=3", OTHER_IMAGES, ["data.train=aa", "data.train=cc"]),
        ("train.epochs=3", {"weights": "dd"}, ["weights=dd", "weights=null"]),
        ("train.epochs=3", {"precision": "float16"}, ["precision=float16", "precision=float32"]),
        ("dataset.train_size=100", OTHER_IMAGES, []),
        ("backbone.depth=8", {"weights": "dd"}, []),
    ],
)
def test_conditions_are_named_unless_a_setting_causes_them(tmp_path, overrides, identity, named):
    for aug in ("none", "moex"):
        make_runs(tmp_path, f"aug={aug}", [10])
        make_runs(tmp_path, f"aug={aug} {overrides}", [20], identity=identity)
    notes = sorted(line["notes"] for line in report(tmp_path) if line["notes"])
    assert notes == sorted(f"Conditions: Made with {each}." for each in 2 * named)


@pytest.mark.slow
def test_a_failed_seed_is_marked_in_its_own_row_and_table(tmp_path):
    make_runs(tmp_path, "aug=none", [10])
    make_runs(tmp_path, "dataset=cifar10", [10])
    _, failed = make_runs(tmp_path, "dataset=cifar10 aug=moex", [9, 90])
    failed.result.rename(failed.error)
    assert [line["notes"] for line in report(tmp_path)] == ["", "Failed: Seed 1.", ""]
    cifar, digits = (tmp_path / "report" / "table.md").read_text("utf-8").split("digits: ")
    assert "left out: failed" in cifar and "left out" not in digits


def test_a_failed_seed_is_marked_without_its_plugin(tmp_path):
    finished, failed = make_runs(tmp_path, "aug=moex", [9, 90])
    for path in (finished.result, failed.result, failed.config):
        path.write_text(path.read_text().replace("moex", "absent"))
    failed.provenance.write_text(json.dumps(failed.read_provenance()))
    failed.result.rename(failed.error)
    assert [line["notes"] for line in report(tmp_path)] == ["Failed: Seed 1."]


def test_a_damaged_seed_is_marked_in_its_row(tmp_path):
    folders = make_runs(tmp_path, "aug=none", [10, 20, 30, 90])
    folders[3].result.write_text("{")
    shutil.copytree(folders[0].path, tmp_path / "z copy")
    (line,) = report(tmp_path)
    assert (line["last_mean"], line["notes"]) == ("20.0", "Unreadable: Seed 3.")


@pytest.mark.slow
@pytest.mark.parametrize("provenance", [True, False])
def test_no_config_is_composed_for_a_failed_seed(tmp_path, provenance):
    _, failed = make_runs(tmp_path, "aug=[attribute_mix,moex]", [9, 90])
    if provenance:
        failed.provenance.write_text(json.dumps(failed.read_provenance()))
    failed.result.rename(failed.error)
    script = (
        "import sys; from featmix.cli.main import main; code = main();"
        "sys.exit(code or {'hydra', 'omegaconf'} & set(sys.modules) or 0)"
    )
    subprocess.run([sys.executable, "-c", script, "report", str(tmp_path)], check=True)
    assert "Failed: Seed 1." in read_csv(tmp_path / "report")[0]["notes"]


def test_runs_in_a_subfolder_are_not_passed_over_in_silence(tmp_path, capsys):
    make_runs(tmp_path, "aug=none", [10])
    make_runs(tmp_path / "cluster", "aug=moex", [9])
    assert len(report(tmp_path)) == 1
    assert "cluster is left out: a folder of runs" in capsys.readouterr().err


def test_folders_that_cannot_count_are_named_and_do_no_harm(tmp_path, capsys):
    good, *bad = make_runs(tmp_path, "aug=none", [10, *[90] * 8])
    whole = json.loads(bad[0].result.read_text())
    not_finite = whole | {"last": {"epoch": 3, "top1_error": float("nan")}}
    contents = ["", "[]", '{"format": 2}', '{"format": 1}', json.dumps(not_finite), "\0\0"]
    for folder, content in zip(bad, contents, strict=False):
        folder.result.write_text(content)
    bad[6].result.unlink()
    bad[7].result.rename(bad[7].error)
    shutil.copytree(good.path, tmp_path / "z copy")
    shutil.copytree(good.path, tmp_path / ".hidden")
    (line,) = report(tmp_path)
    assert (line["n"], line["last_mean"]) == ("1", "10.0")
    warnings, page = capsys.readouterr().err, (tmp_path / "report" / "report.html").read_text()
    for name in ["z copy", *(folder.path.name for folder in bad)]:
        assert name in warnings and name in page
    assert ".hidden" not in warnings and f"{bad[7].path.name} is left out: failed" in warnings


@pytest.mark.parametrize(
    ("root", "words"), [("nowhere", "not a folder"), (".", "no finished run"), ("a/*", "one run")]
)
def test_a_wrong_root(tmp_path, capsys, root, words):
    (folder,) = make_runs(tmp_path / "a", "aug=none", [1])
    assert main(["report", str(folder.path if "*" in root else tmp_path / root)]) == 1
    assert words in capsys.readouterr().err


@pytest.mark.slow
def test_a_heat_map_without_torch_hydra_or_wandb(tmp_path):
    for p, lam in ((1, 0.5), (1, 0.9), (0.25, 0.9)):
        make_runs(tmp_path, f"aug=moex aug.moex.p={p} aug.moex.lam={lam}", [10 * p + lam])
    script = (
        "import sys; from featmix.cli.main import main; code = main();"
        "sys.exit(code or {'torch', 'hydra', 'wandb', 'featmix.registry'} & set(sys.modules) or 0)"
    )
    done = subprocess.run([sys.executable, "-c", script, "report", tmp_path], capture_output=True)
    assert done.returncode == 0, done.stderr
    svg = re.search(r'base64,([^"]*)', (tmp_path / "report" / "report.html").read_text("utf-8"))
    texts = set(re.findall(r">([^<]*)</text>", base64.b64decode(svg[1]).decode()))
    assert {"aug.moex.p", "aug.moex.lam", "10.50", "10.90", "3.40"} <= texts


PRETRAINED = "pretraining.dataset=digits pretraining.aug=cutout"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recipes", "word"),
    [
        (["aug=cutout aug.cutout.p=0.25", "aug=cutout aug.cutout.p=1 aug.cutout.size=8"], "size=8"),
        (["aug=cutout", "aug=[cutout,moex] aug.cutout.size=8"], "size=8"),
        (
            [PRETRAINED, f"{PRETRAINED} optim.lr=1 +pretraining.overrides.aug.cutout.size=8"],
            "size=8",
        ),
    ],
)
def test_a_label_names_a_setting_that_other_rows_leave_unset(tmp_path, recipes, word):
    for recipe in recipes:
        make_runs(tmp_path, recipe, [10])
    assert [word in line["row"] for line in report(tmp_path)] == [False, True]


def renamed(folder, name="bad-{}"):
    return folder.path.rename(folder.path.with_name(name.format(folder.path.name)))


@pytest.mark.parametrize("name", ["bad-{}", "{}.old", "digits-bad-{}", "a"])
def test_the_folder_that_featmix_would_reuse_wins(tmp_path, capsys, name):
    discarded = renamed(*make_runs(tmp_path, "aug=none", [99]), name)
    assert report(tmp_path)[0]["last_mean"] == "99.0"
    make_runs(tmp_path, "aug=none", [10])
    assert report(tmp_path)[0]["last_mean"] == "10.0"
    assert discarded.name in capsys.readouterr().err


def test_a_renamed_folder_does_not_stand_for_a_run_that_is_in_doubt(tmp_path):
    make_runs(tmp_path, "aug=none", [10])
    for folder in make_runs(tmp_path, "aug=none", [98, 99], seeds=[1, 2]):
        renamed(folder)
    stopped, finished = make_runs(tmp_path, "aug=none", [11, 12], seeds=[1, 2])
    stopped.result.unlink()
    renamed(finished, "other-{}")
    assert report(tmp_path)[0]["seeds"] == "0"


def test_uneven_classes_add_mean_class_accuracy_where_runs_have_it(tmp_path):
    make_runs(tmp_path, "aug=none", [10])
    (folder,) = make_runs(tmp_path, "aug=moex", [0], uneven_splits=["test"])
    curves = {"top1_error": [10], "mean_class_accuracy": [33]}
    record(folder, **{f"{s}__{name}": curves[name] for s in ("val", "test") for name in curves})
    assert [line["last_mean"] for line in report(tmp_path)] == ["10.0", "", "10.0", "33.0"]
    for options in (["--split", "val"], ["--metric", "top1_error"]):
        assert {line["metric"] for line in report(tmp_path, *options)} == {"top1_error"}


def test_samples_that_were_not_scored_are_counted_for_the_split_that_is_shown(tmp_path):
    (folder,) = make_runs(tmp_path, "aug=none", [10], left_out={"val": 3, "test": 17})
    path = keep_scores(folder, "photos", top1_error=5, mean_class_accuracy=50)
    facts = {"left_out": 42, "has_uneven_classes": True}
    path.write_text(json.dumps(json.loads(path.read_text()) | facts))
    assert re.findall(r"\d+", report(tmp_path)[0]["notes"]) == ["17"]
    error, mean_class = report(tmp_path, "--split", "photos")
    assert re.findall(r"\d+", error["notes"]) == ["42"] and mean_class["last_mean"] == "50.0"


@pytest.mark.parametrize("errors", [[10], [10, 11]])
def test_only_several_seeds_have_a_standard_deviation(tmp_path, capsys, errors):
    make_runs(tmp_path, "aug=none", errors)
    report(tmp_path)
    assert ("deviation" in capsys.readouterr().out) == (len(errors) > 1)


@pytest.mark.slow
def test_a_file_of_the_users_is_not_replaced(tmp_path, capsys):
    make_runs(tmp_path / "runs", "aug=none", [10])
    for folder in (paper := tmp_path / "paper", default := tmp_path / "runs" / "report"):
        folder.mkdir()
        (folder / "table.tex").write_text("mine")
    assert main(["report", str(tmp_path / "runs"), "--out", str(paper)]) == 1
    assert "table.tex" in capsys.readouterr().err
    assert [path.read_text() for path in paper.iterdir()] == ["mine"]
    report(tmp_path / "runs")
    assert [path.read_text() for path in default.glob(".replaced/*")] == ["mine"]
