"""A GPU that torch cannot use, on machines that are made up."""

import warnings
from unittest.mock import Mock

import pytest
import torch

from featmix.cli.main import main
from featmix.training import runtime
from tests.running import command, folders, result, train

TOO_OLD = "The NVIDIA driver on your system is too old (found version 11040). Please update it."


@pytest.fixture(autouse=True)
def machine(tmp_path, monkeypatch):
    """It has no card and no Slurm, and torch's CUDA build."""
    for name in ("CUDA_VISIBLE_DEVICES", "SLURM_JOB_ID", "SLURM_GPUS_ON_NODE"):
        monkeypatch.delenv(name, raising=False)
    for name in runtime.SLURM_GPU_LISTS:
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(runtime, "DEVICE_FILES", tmp_path)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    monkeypatch.setattr(torch.cuda, "init", Mock(side_effect=RuntimeError("No GPUs are available")))
    return monkeypatch


def refusal(tmp_path, capsys, device="auto"):
    assert main(command(tmp_path, f"runtime.device={device}")) == 1
    message = capsys.readouterr().err
    assert not folders(tmp_path) and "Traceback" not in message
    return message


def trains_on_the_cpu(tmp_path, device="auto"):
    run = train(tmp_path, f"runtime.device={device}", "train.epochs=1")
    return "CPU" in result(run)["provenance"]["device"]


@pytest.mark.parametrize("device", ["auto", "cuda", "cuda:0"])
@pytest.mark.parametrize("counted", [0, 1])
def test_an_old_driver_is_named_with_what_to_install(tmp_path, capsys, machine, device, counted):
    machine.setattr(torch.cuda, "is_available", lambda: bool(warnings.warn(TOO_OLD, stacklevel=1)))
    machine.setattr(torch.cuda, "device_count", lambda: counted)
    machine.setattr(torch.cuda, "init", Mock(side_effect=RuntimeError(TOO_OLD)))
    message = refusal(tmp_path, capsys, device)
    assert "too old (found version 11040)" in message and "driver for CUDA 13.0" in message
    assert "runtime.device=cpu" in message


def test_a_cpu_build_beside_a_card_is_refused(tmp_path, capsys, machine):
    (tmp_path / "nvidia0").touch()
    machine.setattr(torch.version, "cuda", None)
    assert "Install a CUDA build" in refusal(tmp_path, capsys)
    assert trains_on_the_cpu(tmp_path, "cpu")


@pytest.mark.parametrize(
    "given", ["SLURM_JOB_GPUS=0", "SLURM_STEP_GPUS=2,3", "SLURM_GPUS_ON_NODE=1"]
)
def test_a_gpu_from_slurm_must_be_seen(tmp_path, capsys, machine, given):
    machine.setenv("SLURM_JOB_ID", "7")
    machine.setenv(*given.split("="))
    assert "Slurm gave this job a GPU, but torch cannot use it" in refusal(tmp_path, capsys)


@pytest.mark.parametrize(
    "variable", ["CUDA_VISIBLE_DEVICES=", "CUDA_VISIBLE_DEVICES=-1", "SLURM_JOB_ID=7"]
)
def test_a_card_that_is_hidden_or_another_jobs_is_no_error(tmp_path, machine, variable):
    (tmp_path / "nvidia0").touch()
    machine.setenv(*variable.split("="))
    assert trains_on_the_cpu(tmp_path)
    machine.setattr(torch.cuda, "is_available", lambda: bool(warnings.warn(TOO_OLD, stacklevel=1)))
    assert trains_on_the_cpu(tmp_path)


def test_without_a_card_auto_is_the_cpu_and_says_so(tmp_path, capsys):
    assert "torch sees 0 GPUs" in refusal(tmp_path, capsys, "cuda")
    assert trains_on_the_cpu(tmp_path)
    assert "threads, in float32.\nFast paths: none." in capsys.readouterr().out


@pytest.mark.parametrize(
    ("error", "remedy"),
    [
        ("no kernel image is available for execution on the device", "an older CUDA"),
        ("CUDA-capable device(s) is/are busy or unavailable", "another process"),
    ],
)
def test_a_card_that_runs_no_kernel_is_refused(tmp_path, capsys, machine, error, remedy):
    machine.setattr(torch.cuda, "is_available", lambda: True)
    machine.setattr(torch.cuda, "device_count", lambda: 1)
    machine.setattr(torch, "ones", Mock(side_effect=RuntimeError(f"CUDA error: {error}\nMore.")))
    message = refusal(tmp_path, capsys)
    assert error in message and remedy in message
