"""Trials of W&B's sweeps, against a stand-in server."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import yaml

from featmix.cli.main import main
from featmix.config.compose import config_from
from tests.methods.attribute_mix import drawn
from tests.running import TINY, at_call, command, folders, result, train
from tests.tiles import without_sheets

PROJECT = Path(__file__).parents[2]
STEP = "featmix.training.trainer.Trainer.step"
HELD_OUT = "dataset.val_fraction=0.3"


@pytest.fixture(autouse=True)
def server(wandb_login):
    return wandb_login


@pytest.fixture
def as_trial(monkeypatch, tmp_path):
    """Sets the variables that `wandb agent` does."""

    def set_variables(run_id, **parameters):
        path = tmp_path / f"{run_id}.yaml"
        path.write_text(json.dumps({key: {"value": value} for key, value in parameters.items()}))
        given = {"SWEEP_ID": "sweep1", "RUN_ID": run_id, "SWEEP_PARAM_PATH": path}
        for name, value in (given | {"PROJECT": "swept", "ENTITY": "me"}).items():
            monkeypatch.setenv(f"WANDB_{name}", str(value))

    return set_variables


@pytest.fixture
def no_plots():
    with without_sheets():
        yield


def tiny_attribute_mix(root):
    drawn.write_dataset(root, each=5)
    return (*drawn.settings(root), "mining.epochs=1")


def stored_id(folder):
    return (folder / "wandb-id.txt").read_text()


def assert_reports(run, folder):
    stored = result(folder)
    assert (run.fields["sweep"], run.exit_code) == ("sweep1", 0)
    assert run.summary["val/top1_error"] == stored["last"]["val"]["top1_error"]
    curve = [row["val/top1_error"] for row in run.rows if "val/top1_error" in row]
    assert curve == [row["val/top1_error"] for row in stored["history"] if "val/top1_error" in row]


@pytest.mark.slow
@pytest.mark.usefixtures("no_plots")
def test_the_final_run_is_the_trial_and_its_stage_is_not(server, as_trial, tmp_path, capsys):
    as_trial("trial1", aug="attribute_mix")
    final = train(tmp_path / "runs", HELD_OUT, base=tiny_attribute_mix(tmp_path / "data"))
    (mining,) = folders(tmp_path / "runs", "mining")
    assert list(server.runs) == [stored_id(mining), stored_id(final)]
    stage, trial = server.runs.values()
    assert trial.fields["name"] == "trial1"
    assert_reports(trial, final)
    assert trial.config["aug"] == "attribute_mix"
    assert trial.config["aug_settings"]["attribute_mix"]["k"] == 2
    assert "sweep" not in stage.fields and stage.config["aug"]["name"] == "attribute_mix"
    assert (stage.fields["project"], stage.fields["jobType"]) == ("swept", "mining")
    assert stage.summary["masks"] == result(mining)["masks"]
    assert "wandb" not in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.usefixtures("no_plots")
def test_a_teacher_is_not_the_trial(server, as_trial, tmp_path):
    (pool := tmp_path / "pool").mkdir()
    for name in "abc":
        drawn.drawing(name, np.random.default_rng(ord(name)))[0].save(pool / f"{name}.png")
    as_trial("trial1")
    plus = ("aug=attribute_mix_plus", f"aug.attribute_mix_plus.pool={pool}")
    plus += ("aug.attribute_mix_plus.keep=0.5",)
    student = train(tmp_path / "runs", HELD_OUT, *plus, base=tiny_attribute_mix(tmp_path / "data"))
    kinds = [(run.fields["jobType"], "sweep" in run.fields) for run in server.runs.values()]
    assert kinds == [("mining", False), ("stage", False), ("pool", False), ("train", True)]
    assert_reports(server.runs["trial1"], student)


@pytest.mark.slow
@pytest.mark.usefixtures("no_plots")
def test_a_resumed_or_reused_trial_reports_its_metric(server, as_trial, tmp_path):
    root = tmp_path / "runs"
    arguments = command(root, HELD_OUT)
    as_trial("stopped")
    with at_call(STEP, 6, lambda: signal.raise_signal(signal.SIGTERM)), pytest.raises(SystemExit):
        main(arguments)
    as_trial("resumed")
    assert main(arguments) == 0
    (folder,) = folders(root)
    assert_reports(server.runs["resumed"], folder)

    files = sorted(folder.rglob("*"))
    as_trial("reused")
    with patch(STEP, side_effect=AssertionError):
        assert main(arguments) == 0
    assert_reports(server.runs["reused"], folder)
    assert (stored_id(folder), sorted(folder.rglob("*"))) == ("resumed", files)

    (folder / "metrics.jsonl").unlink()
    as_trial("copied")
    assert main(arguments) == 0
    assert (
        server.runs["copied"].summary["val/top1_error"]
        == result(folder)["last"]["val"]["top1_error"]
    )


@pytest.mark.slow
@pytest.mark.usefixtures("no_plots")
def test_of_several_jobs_only_the_first_is_the_trial(server, as_trial, tmp_path, capsys):
    as_trial("trial1")
    train(tmp_path / "runs", "-m", "seed=0,1", HELD_OUT)
    first, second = folders(tmp_path / "runs")
    assert_reports(server.runs["trial1"], first)
    assert "sweep" not in server.runs[stored_id(second)].fields
    assert "only its first job" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["sweep.yaml", "sweep_attribute_mix.yaml"])
def test_an_examples_extreme_trials_are_valid_and_hold_images_out(name):
    sweep = yaml.safe_load((PROJECT / "examples" / name).read_text())
    assert sweep["metric"]["name"] == "val/top1_error"
    for end in (0, -1):
        overrides = [word for word in sweep["command"] if "=" in word]
        overrides += [f"{key}={value}" for key, value in extreme(sweep, end).items()]
        assert config_from(overrides).dataset.val_fraction > 0


def extreme(sweep, end):
    return {
        key: (each.get("values") or [each["min"], each["max"]])[end]
        for key, each in sweep["parameters"].items()
    }


def run_agent(sweep_file, count):
    scripts = Path(sys.executable).parent
    variables = os.environ | {"PATH": f"{scripts}{os.pathsep}{os.environ['PATH']}"}
    for words in (["sweep", sweep_file], ["agent", f"--count={count}", "me/featmix/sweep1"]):
        arguments = [scripts / "wandb", *words]
        subprocess.run(arguments, cwd=sweep_file.parent, env=variables, check=True, timeout=600)


@pytest.mark.agent
@pytest.mark.parametrize("name", ["sweep.yaml", "sweep_attribute_mix.yaml"])
def test_the_real_agent_runs_an_example(server, tmp_path, name):
    sweep = yaml.safe_load((PROJECT / "examples" / name).read_text())
    *words, trial_words = [word for word in sweep["command"] if not word.startswith("experiment=")]
    small = TINY if name == "sweep.yaml" else tiny_attribute_mix(tmp_path / "data")
    small = [word for word in small if word.partition("=")[0] not in sweep["parameters"]]
    (tmp_path / name).write_text(yaml.dump(sweep | {"command": [*words, *small, trial_words]}))
    server.trials = {"low": extreme(sweep, 0), "high": extreme(sweep, -1)}
    server.trials["again"] = server.trials["low"]
    trials = dict(server.trials)
    run_agent(tmp_path / name, len(trials))

    by_id = {stored_id(folder): folder for folder in folders(tmp_path / "runs")}
    assert server.runs.keys() == by_id.keys() | {"again"}
    for run_id, parameters in trials.items():
        assert_reports(server.runs[run_id], by_id.get(run_id, by_id["low"]))
        assert parameters.items() <= server.runs[run_id].config.items()
    stages = [run for run_id, run in server.runs.items() if run_id not in trials]
    assert len(stages) == (0 if name == "sweep.yaml" else 2)
    assert not any("sweep" in run.fields for run in stages)


@pytest.mark.agent
def test_the_real_agent_runs_a_grid_with_a_baseline_and_its_usual_dashes(server, tmp_path):
    sweep = {
        "project": "featmix",
        "program": "featmix",
        "method": "grid",
        "parameters": {"aug": {"values": ["none", "moex"]}, "aug.moex.p": {"values": [0.25]}},
        "command": ["${env}", "${program}", "train", *TINY, HELD_OUT, "${args}"],
    }
    (tmp_path / "grid.yaml").write_text(yaml.dump(sweep))
    server.trials = {aug: {"aug": aug, "aug.moex.p": 0.25} for aug in ("none", "moex")}
    run_agent(tmp_path / "grid.yaml", 2)
    moex, baseline = folders(tmp_path / "runs")
    assert_reports(server.runs["moex"], moex)
    assert_reports(server.runs["none"], baseline)
    assert server.runs["moex"].config["aug_settings"]["moex"]["p"] == 0.25
