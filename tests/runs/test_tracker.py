"""The real W&B client, offline, read back with its own reader."""

import json
import os
import signal
import subprocess
import sys
from unittest.mock import patch

import numpy as np
import pytest
import wandb
from PIL import Image

from featmix.cli.main import main
from featmix.config.compose import config_from
from featmix.training.prepare import prepare_run
from tests.data import copies
from tests.methods.attribute_mix import drawn
from tests.report.made_up import make_runs
from tests.running import TINY, at_call, command, folders, result, rows, same_weights, train
from tests.runs.test_wandb_run import offline
from tests.tiles import without_sheets

STEP = "featmix.training.trainer.Trainer.step"

pytestmark = pytest.mark.usefixtures("wandb_server")


def read_back(folder, *query):
    arguments = [sys.executable, "-m", "wandb", "leet", *query, folder / "wandb" / "latest-run"]
    return json.loads(subprocess.run(arguments, capture_output=True, check=True).stdout)


@pytest.mark.slow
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


@pytest.mark.slow
def test_each_job_has_its_own_name_and_tags(tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_TAGS", "cluster")
    train(
        tmp_path, "-m", "seed=0,1", "train.epochs=1", "run.name=n${seed}", "run.tags=['t${seed}']"
    )
    runs = [offline(folder)[0] for folder in folders(tmp_path)]
    assert [(run.display_name, list(run.tags)) for run in runs] == [
        ("n0", ["cluster", "t0"]),
        ("n1", ["cluster", "t1"]),
    ]


@pytest.mark.slow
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


@pytest.mark.slow
@pytest.mark.parametrize(
    ("data", "asked", "is_logged"),
    [
        ("public", "null", True),
        ("public", "false", False),
        ("own", "null", False),
        ("own", "true", True),
        ("own in a public layout", "null", False),
        ("pool", "null", False),
    ],
)
def test_plots_of_the_users_images_stay_local_unless_asked(tmp_path, data, asked, is_logged):
    def plot(self, folder, net):
        Image.new("RGB", (2, 2)).save(folder / "samples.png")

    base = TINY
    if data == "own":
        drawn.write_dataset(tmp_path / "data", each=5)
        base = (*drawn.settings(tmp_path / "data"), "mining.epochs=1")
    elif data == "own in a public layout":
        copies.cifar(tmp_path / "data" / "cifar-10-batches-py")
        base = ("dataset=cifar10", f"dataset.root={tmp_path / 'data'}", "backbone=resnet20")
    elif data == "pool":
        (pool := tmp_path / "pool").mkdir()
        for name in "abc":
            drawn.drawing(name, np.random.default_rng(ord(name)))[0].save(pool / f"{name}.png")
        base += ("aug=attribute_mix_plus", f"aug.attribute_mix_plus.pool={pool}", "mining.epochs=1")
        base += ("aug.attribute_mix.k=2", "aug.attribute_mix_plus.keep=0.5")
    with without_sheets(), patch("featmix.training.task.Task.plot_results", plot):
        folder = train(tmp_path / "runs", "train.epochs=1", f"wandb.log_plots={asked}", base=base)
    assert (folder / "samples.png").exists() and read_back(folder, "summary")["summary"]["last"]
    assert any(folder.glob("wandb/*/files/media/**/*.png")) == is_logged


def kill_wandbs_process():
    """The client's own child, as the kernel may kill it for memory."""
    pid = wandb.setup().ensure_service()._proc._process.pid
    os.kill(pid, signal.SIGKILL)
    os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "call"), [("featmix.runs.tracker.Tracker.finish", 1), (STEP, 2)], ids=["end", "step"]
)
def test_a_failure_costs_neither_the_run_nor_the_next_log(tmp_path, capsys, target, call):
    with at_call(target, call, kill_wandbs_process):
        folder = train(tmp_path / "broken", "wandb.mode=offline")
    assert capsys.readouterr().err.count("W&B failed") == 1
    following = train(tmp_path / "next", "wandb.mode=offline")
    assert same_weights(folder, following) and read_back(following, "summary")["exit_code"] == 0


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


def test_a_report_is_logged_as_a_table(wandb_login, tmp_path, capsys):
    server = wandb_login
    make_runs(tmp_path / "runs", "aug=moex", [1, 2, 3])
    arguments = ["report", str(tmp_path / "runs"), "--wandb", "team/tables"]
    assert main(arguments) == 0
    (run,) = server.runs.values()
    assert (run.fields["entity"], run.fields["project"]) == ("team", "tables")
    assert run.summary["table"]["nrows"] == 1
    assert "warning" not in capsys.readouterr().err


def test_a_failure_to_start_never_costs_the_run(tmp_path, capsys):
    folder = prepare_run(config_from([*TINY, f"run.root={tmp_path}"])).folder.path
    (folder / "wandb-id.txt").mkdir(parents=True)
    assert train(tmp_path, "wandb.mode=offline") == folder
    assert capsys.readouterr().err.count("W&B failed") == 1
