"""What a search holds out, shows and chooses by; and what a run says of uneven classes."""

import json
import re
import shutil

import pytest

from featmix.cli.main import main
from tests.methods.attribute_mix import drawn
from tests.running import command, folders, result, train
from tests.tiles import without_sheets

pytestmark = pytest.mark.slow

SEARCH = ["-m", "hydra/sweeper=optuna", "hydra.sweeper.sampler.seed=0", "train.epochs=1"]
TEST_FIGURE = re.compile(r"test \w+:? \d", re.IGNORECASE)


@pytest.fixture(autouse=True)
def no_plots():
    with without_sheets():
        yield


@pytest.fixture
def own_data(tmp_path):
    drawn.write_dataset(tmp_path / "data", each=5)
    return [word for word in drawn.settings(tmp_path / "data") if not re.match("aug|mining", word)]


def test_a_search_holds_out_validation_data_and_chooses_by_the_ema(tmp_path, capsys):
    pytest.importorskip("optuna")
    typed = [*SEARCH, "hydra.sweeper.n_trials=2", "train.ema_decay=interval(0.1,0.9)"]
    assert main(command(tmp_path, *typed)) == 0
    results = {str(folder): result(folder) for folder in folders(tmp_path)}
    assert [stored["val_examples"] for stored in results.values()] == [7, 7]
    for path in tmp_path.glob(".sweeps/*/*/outcome.json"):
        outcome = json.loads(path.read_text())
        scores = results.pop(outcome["folder"])["last"]["val"]
        assert outcome["objective"] == scores["ema_top1_error"]
    assert not results
    until_chosen, _, chosen = capsys.readouterr().out.partition("Best on the val split")
    assert not TEST_FIGURE.search(until_chosen) and TEST_FIGURE.search(chosen)


def test_a_search_uses_the_datasets_own_validation_split(tmp_path, own_data):
    pytest.importorskip("optuna")
    drawn.write_dataset(tmp_path / "more", each=9)
    held_out = shutil.ignore_patterns("[0-6].png")
    shutil.copytree(tmp_path / "more" / "train", tmp_path / "data" / "val", ignore=held_out)
    typed = [*SEARCH, "hydra.sweeper.n_trials=1", "optim.lr=interval(0.01,0.1)"]
    stored = result(train(tmp_path / "runs", *typed, base=own_data))
    assert (stored["train_examples"], stored["val_examples"]) == (15, 6)


def test_a_pretraining_on_the_same_data_holds_out_the_same_samples(tmp_path):
    earlier = ["train.epochs=1", "dataset.train_size=70", "dataset.test_size=30"]
    typed = ["pretraining.dataset=digits", *(f"+pretraining.overrides.{key}" for key in earlier)]
    train(tmp_path, "run.trial=true", "train.epochs=1", *typed)
    assert [result(folder)["val_examples"] for folder in folders(tmp_path)] == [7, 7]


def test_a_trial_of_a_wandb_sweep_gets_no_test_figure(tmp_path, monkeypatch, wandb_login, capsys):
    for trial in ("trained", "reused"):
        monkeypatch.setenv("WANDB_SWEEP_ID", "sweep1")
        monkeypatch.setenv("WANDB_RUN_ID", trial)
        scores = result(train(tmp_path, "train.ema_decay=0.5"))["last"]["val"]
        run = wandb_login.runs[trial]
        assert run.summary["objective"] == scores["ema_top1_error"]
        assert run.summary["last"].keys() == run.summary["best"].keys() == {"epoch", "val"}
        assert not [key for row in (*run.rows, run.summary) for key in row if "test/" in key]
    assert not TEST_FIGURE.search(capsys.readouterr().out)


def test_uneven_classes_show_in_the_last_lines_and_the_table(tmp_path, own_data, capsys):
    even = train(tmp_path / "runs", base=own_data)
    assert "mean_class_accuracy" in result(even)["last"]
    assert "mean_class_accuracy" not in capsys.readouterr().out

    drawn.write_dataset(tmp_path / "more", each=9)
    for name in ("6.png", "7.png", "8.png"):
        shutil.copy(tmp_path / "more" / "train" / "a" / name, tmp_path / "data" / "test" / "a")
    train(tmp_path / "uneven", base=own_data)
    assert "mean_class_accuracy" in capsys.readouterr().out.splitlines()[-1]
    assert main(["report", str(tmp_path / "uneven")]) == 0
    assert "mean class accuracy" in capsys.readouterr().out
