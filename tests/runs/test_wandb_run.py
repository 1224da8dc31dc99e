"""Where a run's log ends up: the real W&B client, against a stand-in server."""

import os
import shlex
import socket
import subprocess
import sys

import pytest
import wandb
from wandb.proto.wandb_internal_pb2 import Record

from featmix.runs.settings import WandbSettings
from featmix.runs.tracker import Tracker, WandbRun


@pytest.fixture(autouse=True)
def server(wandb_login):
    return wandb_login


def log(folder, steps=2, is_final=True, **settings):
    """Log some steps as a job does, and return the id in the folder."""
    folder.mkdir(exist_ok=True)
    tracker = Tracker()
    kind = "train" if is_final else "mining"
    tracker.start(WandbRun(WandbSettings(**settings), folder, kind, {}, is_final))
    tracker.log({"step": step, "loss": 1 / step} for step in range(1, steps + 1))
    tracker.finish(0)
    return (folder / "wandb-id.txt").read_text()


def offline(folder):
    """The run's record and its number of rows, from the file that `wandb sync` would upload."""
    latest = (folder / "wandb" / "latest-run").resolve()
    assert latest.name.startswith("offline-run-")
    data, records = next(latest.glob("*.wandb")).read_bytes()[7:], []
    while data:
        end = 7 + int.from_bytes(data[4:6], "little")
        records.append(Record.FromString(data[7:end]))
        data = data[end:]
    run = next(record.run for record in records if record.HasField("run"))
    return run, sum(record.HasField("history") for record in records)


def steps(run):
    return [row["step"] for row in run.rows if "step" in row]


@pytest.mark.slow
def test_out_of_reach_a_run_is_logged_offline_and_later_resumes_online(
    server, tmp_path, capsys, monkeypatch
):
    server.status = 503
    with monkeypatch.context() as patch:
        patch.setattr("featmix.runs.tracker.CONNECT_SECONDS", 1)
        run_id = log(tmp_path)
    run, rows = offline(tmp_path)
    assert (run.run_id, rows) == (run_id, 2)
    latest = (tmp_path / "wandb" / "latest-run").resolve()
    warning = capsys.readouterr().err.strip()
    assert "logged offline" in warning and warning.endswith(f"wandb sync {latest}")

    server.status = 200
    assert log(tmp_path, 3) == run_id and steps(server.runs[run_id]) == [1, 2, 3]


@pytest.mark.slow
@pytest.mark.parametrize("listens", [False, True], ids=["refused", "silent"])
def test_without_a_network_the_log_is_kept(tmp_path, monkeypatch, capsys, listens):
    monkeypatch.setattr("featmix.runs.tracker.CONNECT_SECONDS", 1)
    with socket.socket() as dead:
        dead.bind(("127.0.0.1", 0))
        if listens:
            dead.listen()
        monkeypatch.setenv("WANDB_BASE_URL", f"http://127.0.0.1:{dead.getsockname()[1]}")
        log(tmp_path / "a")
    assert offline(tmp_path / "a")[1] == 2
    assert "logged offline" in capsys.readouterr().err


@pytest.mark.slow
def test_an_upload_that_is_given_up_is_named(server, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("featmix.runs.tracker.UPLOAD_SECONDS", 1)
    tracker = Tracker()
    tracker.start(WandbRun(WandbSettings(), tmp_path, "train", {}))
    server.status = 503
    tracker.log([{"step": 1, "loss": 1.0}])
    tracker.finish(0)
    (warning,) = capsys.readouterr().err.splitlines()
    monkeypatch.setattr("featmix.runs.tracker.UPLOAD_SECONDS", 120)
    server.status = 200
    advice = shlex.split(warning.partition("Upload it with: ")[2])
    subprocess.run([sys.executable, "-m", *advice], check=True, capture_output=True)
    assert steps(server.runs[(tmp_path / "wandb-id.txt").read_text()])[-1:] == [1]
    assert steps(server.runs[log(tmp_path / "next")]) == [1, 2]


@pytest.mark.parametrize("status", [401, 403])
def test_a_refusal_by_the_server_logs_offline(server, tmp_path, capsys, status):
    server.status = status
    log(tmp_path / "a")
    assert offline(tmp_path / "a")[1] == 2
    assert str(status) in capsys.readouterr().err
    server.status = 200
    assert steps(server.runs[log(tmp_path / "b")]) == [1, 2]


@pytest.mark.parametrize("variable", ["offline", "disabled"])
def test_the_configs_mode_beats_the_variable(server, tmp_path, monkeypatch, capsys, variable):
    monkeypatch.setenv("WANDB_MODE", variable)
    log(tmp_path / "a", mode="offline")
    assert offline(tmp_path / "a")[1] == 2 and not server.runs
    assert steps(server.runs[log(tmp_path / "b", mode="online")]) == [1, 2]
    assert not capsys.readouterr().err
    assert os.environ["WANDB_MODE"] == variable


def test_online_beats_the_command_wandb_offline(server, tmp_path):
    (tmp_path / ".WANDB_CONFIG_DIR").mkdir()
    (tmp_path / ".WANDB_CONFIG_DIR" / "settings").write_text("[default]\nmode = offline\n")
    log(tmp_path / "a")
    assert offline(tmp_path / "a")[1] == 2
    assert steps(server.runs[log(tmp_path / "b", mode="online")]) == [1, 2]


@pytest.mark.parametrize("variable", ["offline", "OFFLINE ", "dryrun"])
def test_the_variable_beats_a_login(server, tmp_path, monkeypatch, capsys, variable):
    monkeypatch.setenv("WANDB_MODE", variable)
    log(tmp_path)
    assert offline(tmp_path)[1] == 2
    assert not server.asked_for and not capsys.readouterr().err


def test_wandbs_variables_hold_where_the_config_is_silent(server, tmp_path, monkeypatch, capsys):
    given = {"PROJECT": "p", "ENTITY": "e", "RUN_GROUP": "g", "NAME": "n", "JOB_TYPE": "j"}
    given |= {"TAGS": "a, b,", "NOTES": "why", "RUN_ID": "job7", "RESUME": "must", "MODE": ""}
    for name, value in given.items():
        monkeypatch.setenv(f"WANDB_{name}", value)

    def seen(name, **settings):
        fields = server.runs[log(tmp_path / name, **settings)].fields
        assert (fields["tags"], fields["notes"]) == (["a", "b"], "why")
        keys = ("entity", "project", "groupName", "displayName", "jobType")
        return " ".join(fields[key] for key in keys)

    assert seen("a", project="P", entity="E", group="G") == "E P G n j"
    assert seen("b") == "e p g n j"
    assert seen("c", project="team/proj", is_final=False) == "team proj g n-mining mining"
    monkeypatch.setenv("WANDB_PROJECT", "team/proj")
    assert seen("d") == "team proj g n j"
    assert "job7" not in server.runs
    assert not capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [("PROJECT", "a:b", "'a:b'"), ("TAGS", "t" * 65, "64 characters"), ("MODE", "off", "mode")],
)
def test_a_refused_variable_is_named_and_no_run_goes_online_without_it(
    server, tmp_path, monkeypatch, capsys, name, value, cause
):
    monkeypatch.setenv(f"WANDB_{name}", value)
    for _ in range(2):
        tracker = Tracker()
        tracker.start(WandbRun(WandbSettings(), tmp_path, "train", {}))
        tracker.finish(0)
        assert cause in capsys.readouterr().err and not server.asked_for


def test_a_refused_key_is_not_shown_and_the_log_is_kept(server, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("WANDB_API_KEY", "too-short")
    log(tmp_path, group="kept")
    run, rows = offline(tmp_path)
    assert (run.run_group, rows, server.asked_for) == ("kept", 2, [])
    (warning,) = capsys.readouterr().err.splitlines()
    assert "40" in warning and "wandb sync" in warning and "too-short" not in warning


# The client gives up on a 410 at once, and retries a 409 until its time is up.
@pytest.mark.slow
@pytest.mark.parametrize("status", [410, 409])
def test_a_deleted_run_gets_a_new_id_and_all_its_rows(server, tmp_path, monkeypatch, status):
    first = log(tmp_path)
    assert log(tmp_path, 3) == first and steps(server.runs[first]) == [1, 2, 3]
    server.delete(first)
    server.deleted_status = status
    monkeypatch.setattr("featmix.runs.tracker.CONNECT_SECONDS", 3)
    second = log(tmp_path, 4)
    assert offline(tmp_path)[1] == 4 and log(tmp_path, 4) == second
    assert list(server.runs) == [second] and steps(server.runs[second]) == [1, 2, 3, 4]


def test_an_emptied_id_file_is_replaced(server, tmp_path):
    (tmp_path / "wandb-id.txt").write_text("\n")
    assert steps(server.runs[log(tmp_path)]) == [1, 2]


@pytest.mark.parametrize("mode", ["online", "offline"])
def test_beside_the_users_open_run_the_mode_is_that_runs(server, tmp_path, capsys, mode):
    quiet = wandb.Settings(console="off", silent=True)
    with wandb.init(name="mine", mode=mode, settings=quiet) as own:
        run_id = log(tmp_path / "a")
        assert wandb.run is own
    if mode == "online":
        assert steps(server.runs[run_id]) == [1, 2]
    else:
        assert offline(tmp_path / "a")[1] == 2 and not server.runs
    assert "warning" not in capsys.readouterr().err


def test_long_names_are_cut_to_the_servers_limits_and_stay_distinct(server, tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_JOB_TYPE", "j" * 65)
    long = [f"{'x' * 128}{end}" for end in "ab"]
    runs = [server.runs[log(tmp_path / name, group=name)].fields for name in long]
    for key, limit in (("displayName", 128), ("groupName", 128), ("jobType", 64)):
        assert {len(run[key]) for run in runs} == {limit}
    assert runs[0]["groupName"] != runs[1]["groupName"]


def test_a_failed_start_spares_the_users_own_run(server, tmp_path, capsys):
    with wandb.init(name="mine", settings=wandb.Settings(console="off", silent=True)) as own:
        server.status = 403
        run_id = log(tmp_path / "a")
        server.status = 200
        own.log({"step": 7})
    assert steps(server.runs[own.id]) == [7]
    assert len(set(server.asked_for) - {own.id}) == 1 and "403" in capsys.readouterr().err
    run, rows = offline(tmp_path / "a")
    assert (run.run_id, rows) == (run_id, 2)
