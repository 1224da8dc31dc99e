"""What featmix needs to know of the tools that start its jobs: torchrun, Slurm and joblib."""

import math
import os
import shutil
import signal
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from itertools import count
from pathlib import Path

import torch
from filelock import FileLock, Timeout
from omegaconf import DictConfig, OmegaConf

from featmix.config.schema import Config
from featmix.errors import FeatmixError
from featmix.training.distributed import Place
from featmix.training.runtime import workers_for_one_of


def under_torchrun() -> bool:
    return {"RANK", "MASTER_ADDR"} <= os.environ.keys() and _number("WORLD_SIZE") > 1


def under_submitit() -> bool:
    return os.environ.get("SUBMITIT_EXECUTOR") == "slurm" and "SLURM_PROCID" in os.environ


def is_other_rank() -> bool:
    """Return True if torchrun or Slurm started this process as a rank above 0."""
    if under_torchrun():
        return os.environ["RANK"] != "0"
    return under_submitit() and os.environ["SLURM_PROCID"] != "0"


def given_place(config: Config) -> Place | None:
    """Return this process's place among the ranks that torchrun or Slurm started, if any."""
    if under_torchrun():
        names, address = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"), "env://"
        rank, size, local_rank, local_size = map(_number, names)
    elif under_submitit() and (size := _number("SLURM_NTASKS")) > 1:
        rank, local_rank = _number("SLURM_PROCID"), _number("SLURM_LOCALID")
        local_size = math.ceil(size / _number("SLURM_JOB_NUM_NODES"))
        sees_one_gpu = "," not in os.environ.get("CUDA_VISIBLE_DEVICES", ",")
        if sees_one_gpu and _number("SLURM_GPUS_ON_NODE") >= local_size:
            local_rank = 0  # Slurm shows each task only its own GPU.
        # The ranks meet in a file, since the nodes share run.root and a file needs no free port.
        name = f"ranks-{_number('SLURM_JOB_ID')}-{_number('SLURM_RESTART_COUNT')}"
        (locks := Path(config.run.root, ".locks")).mkdir(parents=True, exist_ok=True)
        address = (locks / name).as_uri()
    else:
        return None
    if config.runtime.devices != "auto" and config.runtime.device_count != size:
        raise FeatmixError(
            f"runtime.devices={config.runtime.devices}, but {size} ranks were started. Drop it."
        )
    return Place(rank, size, local_rank, max(1, local_size), address)


def _number(variable: str) -> int:
    return int(os.environ.get(variable, 0))


def requeue_if_asked(exit_code: object) -> None:
    """Slurm warns with SIGUSR2. The run has saved by now, so let submitit's handler requeue it."""
    if under_submitit() and exit_code == 128 + signal.SIGUSR2:
        signal.raise_signal(signal.SIGUSR2)


@contextmanager
def plain_slurm_errors(launcher: DictConfig) -> Iterator[None]:
    if launcher._target_.endswith(".SlurmLauncher") and not shutil.which("srun"):
        raise FeatmixError(
            "This machine has no Slurm: srun is not on the PATH. Submit from a login node, or use "
            "hydra/launcher=local."
        )
    try:
        yield
    except RuntimeError as error:
        if not type(error).__module__.startswith("submitit."):
            raise
        raise FeatmixError(
            f"Slurm: {str(error).strip()}\nSet the partition, account and limits as "
            "hydra.launcher.KEY=VALUE. The jobs' logs are in the sweep's .submitit folder, and "
            "repeating the command resumes the jobs."
        ) from error


def refuse_inactive_setting(overrides: Sequence[str], composed: DictConfig) -> None:
    is_typed = any("runtime.jobs_per_gpu=" in line for line in overrides)
    is_local = composed.hydra.runtime.choices["hydra/launcher"] == "local"
    if is_typed and composed.runtime.jobs_per_gpu != 1 and not is_local:
        raise FeatmixError("runtime.jobs_per_gpu has no effect: it needs -m hydra/launcher=local.")


def jobs_at_once(jobs_per_gpu: int, device: str, devices: int) -> int:
    """The number of worker processes of hydra/launcher=local."""
    return jobs_per_gpu * max(1, len(_gpu_sets(device, devices)))


OmegaConf.register_new_resolver("featmix.jobs_at_once", jobs_at_once, replace=True)


def take_own_gpus(config: Config, sweep: Path, jobs: int) -> None:
    """Give one of `jobs` worker processes its share of the GPUs. Call it before CUDA starts."""
    runtime = config.runtime
    if jobs == 1 or not (sets := _gpu_sets(runtime.device, runtime.device_count)):
        return
    os.environ["CUDA_VISIBLE_DEVICES"] = sets[_slot(sweep)[0] % len(sets)]
    if runtime.workers == "auto":
        runtime.workers = workers_for_one_of(jobs * runtime.device_count)


def _gpu_sets(device: str, devices: int) -> list[str]:
    """Divide the GPUs into sets for one job each. There are none if the user named a device."""
    gpus = _gpus() if device in ("auto", "cuda") else []
    return [",".join(gpus[at : at + devices]) for at in range(0, len(gpus) - devices + 1, devices)]


@cache
def _gpus() -> list[str]:
    """The GPUs that this process saw at first. Counting them does not start CUDA."""
    found, visible = torch.cuda.device_count(), os.environ.get("CUDA_VISIBLE_DEVICES")
    return visible.split(",")[:found] if visible else [str(index) for index in range(found)]


@cache
def _slot(sweep: Path) -> tuple[int, FileLock]:
    """Lock the lowest free number. A worker keeps it for life, as it keeps its CUDA context."""
    for slot in count():
        with suppress(Timeout):
            (lock := FileLock(sweep / f".slot-{slot}.lock")).acquire(blocking=False)
            break
    return slot, lock
