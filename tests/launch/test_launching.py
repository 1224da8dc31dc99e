"""Ranks and parallel jobs, started as users start them."""

import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
from filelock import FileLock
from hydra import compose

from featmix.cli.main import main
from featmix.config.compose import composing, config_from
from featmix.launch import launchers
from featmix.training import runtime
from tests.running import command, folders, free_port, result, rows, same_weights

ENDLESS = ("runtime.devices=2", "train.epochs=100000", "run.log_every=1")


@contextmanager
def started(*arguments):
    process = subprocess.Popen([sys.executable, *arguments], stderr=subprocess.PIPE, text=True)
    try:
        yield process
    finally:
        process.kill()
        process.wait()


def wait_for_steps(root, process):
    while not any(path.stat().st_size for path in Path(root).glob("*/metrics.jsonl")):
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.1)


def children(process):
    tasks = Path(f"/proc/{process.pid}/task").glob("*/children")
    return sorted(int(pid) for task in tasks for pid in task.read_text().split())


@pytest.mark.slow
def test_a_sweep_starts_ranks_in_each_job_and_two_torchrun_nodes_train_alike(tmp_path, capfd):
    sweep = command(tmp_path / "own", "aug=moex", "runtime.devices=2", "optim.lr=1e30,0.1")
    assert main([*sweep, "-m"]) == 1
    out = capfd.readouterr().out
    assert "2 jobs: 1 failed, 1 trained." in out and out.count("epoch 2/2") == 1
    (own,) = (folder for folder in folders(tmp_path / "own") if (folder / "result.json").exists())

    meeting = ("--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}")
    launcher = ("-m", "torch.distributed.run", *meeting, "--local-addr=127.0.0.1")
    work = ("-m", "featmix", *command(tmp_path / "nodes", "aug=moex"))
    with (
        started(*launcher, "--node-rank=0", *work) as first,
        started(*launcher, "--node-rank=1", *work) as second,
    ):
        errors = [node.communicate(timeout=300)[1] for node in (first, second)]
    assert (first.returncode, second.returncode) == (0, 0), errors
    (nodes,) = folders(tmp_path / "nodes")
    assert nodes.name == own.name and same_weights(nodes, own)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="finds the ranks in /proc")
@pytest.mark.parametrize("victim", ["a rank", "the command", "nobody"])
def test_ranks_end_together(tmp_path, victim):
    with started("-m", "featmix", *command(tmp_path, *ENDLESS)) as process:
        wait_for_steps(tmp_path, process)
        if victim == "a rank":
            os.kill(children(process)[-1], signal.SIGKILL)
        else:
            process.send_signal(signal.SIGTERM if victim == "nobody" else signal.SIGKILL)
        # The ranks hold this pipe open, so it ends only when they have.
        errors = process.communicate(timeout=120)[1]
    (folder,) = folders(tmp_path)
    if victim == "a rank":
        assert process.returncode == 1 and "was killed by SIGKILL" in errors
    elif victim == "nobody":
        assert process.returncode == 143
        assert torch.load(folder / "checkpoint.pt")["record"]["step"] - len(rows(folder)) in (0, 1)
    with FileLock(tmp_path / ".locks" / f"{folder.name}.lock", timeout=0) as lock:
        assert lock.is_locked


@pytest.mark.slow
def test_the_local_launcher_runs_jobs_at_once(tmp_path, capfd):
    jobs = ("hydra/launcher=local", "runtime.jobs_per_gpu=2", "seed=0,1")
    assert main([*command(tmp_path, *jobs), "-m"]) == 0
    assert "2 jobs: 2 trained." in capfd.readouterr().out
    assert {result(folder)["last"]["epoch"] for folder in folders(tmp_path)} == {2}


def test_jobs_per_gpu_needs_its_launcher(tmp_path, capfd):
    assert main([*command(tmp_path, "runtime.jobs_per_gpu=2"), "-m"]) == 1
    assert "needs -m hydra/launcher=local" in capfd.readouterr().err


@pytest.mark.parametrize(
    ("devices", "jobs", "given"),
    [(1, 10, ["7", "5", "3", "1", "0", "7"]), (2, 4, ["7,5", "3,1", "7,5", "3,1"])],
)
def test_workers_are_spread_over_the_visible_gpus(tmp_path, monkeypatch, devices, jobs, given):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setattr(launchers, "_gpus", lambda: ["7", "5", "3", "1", "0"])
    assert launchers.jobs_at_once(2, "auto", devices) == jobs
    assert launchers.jobs_at_once(2, "cuda:1", devices) == 2
    held = []
    for gpus in given:
        launchers._slot.cache_clear()  # as in a new worker
        launchers.take_own_gpus(config_from([f"runtime.devices={devices}"]), tmp_path, jobs)
        held.append(launchers._slot(tmp_path))
        assert os.environ["CUDA_VISIBLE_DEVICES"] == gpus


@pytest.mark.parametrize(
    ("overrides", "gpus", "cpus"),
    [
        ("", 1, 8),
        ("runtime.devices=4", 4, 32),
        ("hydra.launcher.tasks_per_node=2", 2, 8),
        ("hydra.launcher.nodes=2 runtime.devices=2", 1, 8),
    ],
)
def test_the_slurm_preset_asks_for_a_gpu_and_cores_for_each_rank(overrides, gpus, cpus):
    with composing():
        overrides = ["hydra/launcher=slurm", *overrides.split()]
        launcher = compose("config", overrides, return_hydra_config=True).hydra.launcher
    assert (launcher.gpus_per_node, launcher.cpus_per_task) == (gpus, cpus)


@pytest.mark.parametrize(
    ("override", "gb"),
    [
        ("seed=0", 32),
        ("runtime.devices=4", 128),
        ("hydra.launcher.tasks_per_node=2", 64),
        ("hydra.launcher.mem_gb=10", 10),
        ("hydra.launcher.mem_per_cpu=2G", None),
        ("hydra.launcher.mem_per_gpu=20G", None),
        ("+hydra.launcher.additional_parameters.mem=0", None),
    ],
)
def test_the_slurm_preset_asks_for_memory_unless_the_user_does(override, gb):
    with composing():
        composed = compose("config", ["hydra/launcher=slurm", override], return_hydra_config=True)
    assert composed.hydra.launcher.mem_gb == gb


def test_a_slurm_task_has_its_cores_to_itself(monkeypatch):
    monkeypatch.setattr(runtime, "usable_cores", lambda: 8)
    assert runtime.workers_for_one_of(4) == 2
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "4")
    monkeypatch.setenv("SLURM_CPUS_PER_TASK", "8")
    assert runtime.workers_for_one_of(4) == 8


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_two_gpus_share_a_run(tmp_path):
    assert main(command(tmp_path, "aug=moex", "runtime.device=cuda", "runtime.devices=2")) == 0
    losses = [row["train/loss"] for row in result(folders(tmp_path)[0])["history"]]
    assert losses[1] < losses[0]
