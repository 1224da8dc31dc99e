"""A search's best row, and its labels."""

import shlex
from unittest.mock import patch

import numpy as np
import pytest

from featmix.cli.main import main
from featmix.config.compose import config_from
from featmix.report.labels import short_labels
from tests.report.made_up import make_runs, read_csv, record, reproduce


@pytest.fixture(autouse=True)
def no_plots():
    with patch("featmix.report.render.draw_plots", return_value=[]):
        yield


def best_row(capsys):
    """The sentence, and the line to paste."""
    text, overrides = capsys.readouterr().out.split("\nBest of ")[1].split("\n\n")[:2]
    return " ".join(text.split()), overrides


def search(root):
    for p, val, test in ((0.123456789012, 11, 30), (0.5, 12, 20)):
        (folder,) = make_runs(root, f"aug=moex aug.moex.p={p} dataset.val_fraction=0.1", [0])
        record(folder, val__top1_error=[val], test__top1_error=[test])


def test_validation_chooses_also_where_the_table_shows_test(tmp_path, capsys):
    search(tmp_path)
    make_runs(tmp_path, "aug=moex", [5])  # a final run, on all the training images
    assert main(["report", str(tmp_path), "--sort"]) == 0
    text, overrides = best_row(capsys)
    assert text.startswith("2 rows by validation top-1 error (%)") and text.endswith("with 11.00.")
    assert overrides.split() == ["aug.moex.p=0.123456789012"]
    assert "aug.moex.p=0.123456789012" in read_csv(tmp_path / "report")[2]["row"]
    for name, is_in in (("table.md", True), ("report.html", True), ("table.tex", False)):
        assert ("0.123456789012" in (tmp_path / "report" / name).read_text("utf-8")) == is_in


def test_the_test_split_chooses_no_row(tmp_path, capsys):
    for p in (0.5, 1):
        make_runs(tmp_path / "runs", f"aug=moex aug.moex.p={p}", [p])
    assert main(["report", str(tmp_path / "runs"), "--sort"]) == 0
    table = "base: aug=moex\nsort: true\nrows: {A: aug.moex.p=0.5, B: aug.moex.p=1}"
    assert reproduce(tmp_path, table, "--no-train") == 0
    assert "Best of" not in capsys.readouterr().out


def test_a_row_is_judged_by_its_ema_if_it_has_one(tmp_path, capsys):
    for decay, ema in (("null", {}), (0.5, 30), (0.9, 10)):
        (folder,) = make_runs(tmp_path, f"train.ema_decay={decay}", [0])
        averaged = {"val__ema_top1_error": [ema]} if ema else {}
        record(folder, val__top1_error=[20], test__top1_error=[20], **averaged)
    assert main(["report", str(tmp_path)]) == 0
    text, overrides = best_row(capsys)
    assert text.startswith("3 rows") and overrides.split() == ["train.ema_decay=0.9"]


def test_a_table_file_shows_its_best_rows_own_overrides(tmp_path, capsys):
    search(tmp_path / "runs")
    table = "base: aug=moex dataset.val_fraction=0.1\nrows: {A: '', B: aug.moex.p=0.123456789012}"
    assert reproduce(tmp_path, table, "--no-train") == 0
    assert "aug=moex dataset.val_fraction=0.1 aug.moex.p=0.123456789012" in best_row(capsys)[1]


@pytest.mark.parametrize(
    ("base", "best", "other"),
    [
        ("", "aug=[cutmix,moex] aug.moex.lam=0.7 optim.milestones=[0.1,0.2]", "aug=none"),
        ("", "aug=none optim=adamw optim.lr=1.2345678e-05", "aug=moex"),
        ("", "aug=attribute_mix_plus aug.attribute_mix_plus.tau=2", "aug=attribute_mix"),
        ("", "backbone=pyramidnet110 train.accumulation=2", "backbone=resnet110"),
        ("aug=moex", "aug.moex.layer=layer1.0 aug.moex.positive_only=true", "aug.moex.p=1"),
        ("backbone=resnet18", "+backbone.options.stem_type='1,$x'", "optim.lr=1"),
        ("", "aug=[mixup,cutmix,moex] aug.one_of=[mixup,cutmix]", "aug=moex"),
        ("aug=[mixup,cutmix] aug.one_of=[mixup,cutmix]", "aug.one_of=[]", ""),
        (
            "train.ema_decay=0.9 train.drop_last=true",
            "train.ema_decay=null train.drop_last=false",
            "",
        ),
        ("backbone=resnet18 backbone.pretrained=true optim=sgd_finetune", "optim.new_lr=null", ""),
        ("", "backbone=resnet20", "backbone=pyramidnet110"),
        ("aug=attribute_mix mining.method=cluster", "mining.method=erase", ""),
        ("aug=attribute_mix mining.accumulation=2", "mining.accumulation=1", ""),
        ("", "pretraining.dataset=cifar10 pretraining.aug=[cutmix,moex]", "optim.lr=1"),
    ],
)
def test_the_pasted_overrides_give_the_best_rows_recipe(tmp_path, capsys, base, best, other):
    pool = " aug.attribute_mix_plus.pool=/pool" * ("plus" in best)
    start = {"weights": "aa"} if "pretrained=true" in base else {}
    for error, overrides in enumerate([f"{base} {best}{pool}", f"{base} {other}"]):
        (folder,) = make_runs(tmp_path, overrides, [0], identity=start)
        record(folder, val__top1_error=[error], test__top1_error=[5])
    assert main(["report", str(tmp_path)]) == 0
    _, overrides = best_row(capsys)
    pasted = config_from([*(base + pool).split(), *shlex.split(overrides)])
    meant = config_from(f"{base} {best}{pool}".split())
    assert pasted.recipe() == meant.recipe()
    assert pasted.train.accumulation == meant.train.accumulation


@pytest.mark.parametrize("seed", range(5))
def test_labels_of_random_numbers_are_short_and_distinct(seed):
    keys = ["aug.moex.p", "aug.cutmix.p", "optim.lr"]
    draws = np.random.default_rng(seed).random((30, 3)) * [1, 1, 1e-3]
    rows = [dict(zip(keys, row, strict=True)) for row in draws.tolist()]
    labels, note = short_labels(rows, keys)
    assert len(set(labels)) == 30 and max(map(len, labels)) <= 44
    assert "moex.p is aug.moex.p" in note and "rounded" in note
    shown = [[float(word.split("=")[1]) for word in label.split()] for label in labels]
    assert np.allclose(shown, draws, rtol=5e-3, atol=0)


def test_labels_keep_typed_numbers_and_the_digits_that_tell_rows_apart():
    labels, _ = short_labels([{"p": p} for p in (0.03125, 0.12341111, 0.12349999)], ["p"])
    assert labels == ["p=0.03125", "p=0.1234", "p=0.1235"]
    assert short_labels([{"p": 0.3}, {"p": 0.1 + 0.2}], ["p"])[0][1] == "p=0.30000000000000004"
