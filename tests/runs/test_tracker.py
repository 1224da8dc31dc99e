"""The real W&B client, offline, read back with its own reader."""

import json
import signal
import subprocess
import sys
from unittest.mock import patch

import pytest

from featmix.cli.main import main
from tests.running import at_call, command, folders, result, rows, same_weights, train
from tests.tables.made_up import make_runs

STEP = "featmix.training.trainer.Trainer.step"

pytestmark = pytest.mark.usefixtures("wandb_server")


def read_back(folder, *query):
    arguments = [sys.executable, "-m", "wandb", "leet", *query, folder / "wandb" / "latest-run"]
    return json.loads(subprocess.run(arguments, capture_output=True, check=True).stdout)


def test_without_a_login_a_sweep_is_one_offline_group_with_a_run_a_job(tmp_path):
    train(tmp_path, "-m", "aug=moex,none", "run.log_every=2")
    moex, baseline = folders(tmp_path)
    first, second = read_back(moex, "summary"), read_back(baseline, "summary")
    assert (first["name"], first["project"], first["exit_code"]) == (moex.name, "featmix", 0)
    assert first["run_id"] != second["run_id"]
    assert first["config"]["wandb"]["group"] == second["config"]["wandb"]["group"] is not None
    assert (first["config"]["aug"]["moex"]["lam"], second["config"]["aug"]) == (
        0.9,
        {"name": "none"},
    )
    assert first["summary"]["last"] == result(moex)["last"]
    curve = read_back(moex, "history", "--keys", "loss")["rows"]
    mirrored = [row for row in rows(moex) if row["step"] in (2, 4, 5, 6, 8, 10)]
    assert [(row["step"], row["loss"]) for row in curve] == [
        (row["step"], row["loss"]) for row in mirrored
    ]


def test_a_resumed_run_is_the_same_run_with_every_row_once(tmp_path):
    arguments = command(tmp_path, "wandb.mode=offline", "run.log_every=1")
    with at_call(STEP, 7, lambda: signal.raise_signal(signal.SIGTERM)), pytest.raises(SystemExit):
        main(arguments)
    (folder,) = folders(tmp_path)
    stopped = read_back(folder, "summary")
    assert main(arguments) == 0
    resumed = read_back(folder, "history", "--keys", "loss")
    assert stopped["exit_code"] != 0 == resumed["exit_code"]
    assert resumed["run_id"] == stopped["run_id"]
    assert [row["step"] for row in resumed["rows"]] == [*range(1, 11)]


@pytest.mark.parametrize("broken", ["wandb.init", "wandb.Run.log", "wandb.Run.finish"])
def test_a_failure_never_costs_the_run(tmp_path, capsys, broken):
    with patch(broken, side_effect=OSError("the service is gone")):
        folder = train(tmp_path / "broken", "wandb.mode=offline")
    assert capsys.readouterr().err.count("W&B failed") == 1
    assert same_weights(folder, train(tmp_path / "plain", "wandb.mode=disabled"))


def test_online_without_a_login_says_so_and_never_prompts(tmp_path, capsys):
    folder = train(tmp_path, "wandb.mode=online")
    assert "wandb login" in capsys.readouterr().err
    assert list(folder.glob("wandb/offline-run-*"))


@pytest.mark.parametrize(("mode", "logged"), [("disabled", False), ("offline", True)])
def test_wandb_mode_comes_before_a_login(tmp_path, monkeypatch, wandb_login, mode, logged):
    monkeypatch.setenv("WANDB_MODE", mode)
    folder = train(tmp_path)
    assert not wandb_login.asked_for
    assert (folder / "wandb").exists() == logged


def test_a_report_is_logged_again_after_its_run_was_deleted(wandb_login, tmp_path, capsys):
    server = wandb_login
    make_runs(tmp_path / "runs", "aug=moex", [1, 2, 3])
    arguments = ["report", str(tmp_path / "runs"), "--wandb", "team/tables"]
    assert main(arguments) == 0
    (first,) = server.runs
    server.delete(first)
    assert main(arguments) == 0
    (run,) = server.runs.values()
    assert (run.fields["entity"], run.fields["project"]) == ("team", "tables")
    assert run.summary["table"]["nrows"] == 1
    assert "warning" not in capsys.readouterr().err
