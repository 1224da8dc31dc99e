"""Whether torchrun or Slurm has started this process as one of a job's ranks."""

import os
import signal
from pathlib import Path
from typing import TYPE_CHECKING

from featmix.config.schema import Config
from featmix.errors import FeatmixError

if TYPE_CHECKING:
    from featmix.training.process_group import Place


def under_torchrun() -> bool:
    return {"RANK", "MASTER_ADDR"} <= os.environ.keys() and _count("WORLD_SIZE") > 1


def under_submitit() -> bool:
    return os.environ.get("SUBMITIT_EXECUTOR") == "slurm" and "SLURM_PROCID" in os.environ


def is_other_rank() -> bool:
    """Such a process shows nothing, and leaves a sweep's records to rank 0."""
    if under_torchrun():
        return os.environ["RANK"] != "0"
    return under_submitit() and os.environ["SLURM_PROCID"] != "0"


def given_place(config: Config) -> "Place | None":
    if under_torchrun():
        names, address = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"), "env://"
        rank, size, local_rank, local_size = map(_count, names)
    elif under_submitit() and (size := _count("SLURM_NTASKS")) > 1:
        rank, local_rank = _count("SLURM_PROCID"), _count("SLURM_LOCALID")
        local_size = -(-size // _count("SLURM_JOB_NUM_NODES"))
        if _count("SLURM_GPUS_ON_NODE") >= local_size and "," not in os.environ.get(
            "CUDA_VISIBLE_DEVICES", ","
        ):
            local_rank = 0  # Slurm has shown each task its own GPU alone
        address = _meeting_file(Path(config.run.root)).as_uri()
    else:
        return None
    if config.runtime.devices != "auto" and config.runtime.device_count != size:
        raise FeatmixError(
            f"runtime.devices={config.runtime.devices}, but {size} ranks were started. Drop it."
        )
    from featmix.training.process_group import Place  # imports torch

    return Place(rank, size, local_rank, max(1, local_size), address)


def requeue_if_asked(exit_code: object) -> None:
    """Slurm warns with SIGUSR2. The run has saved by now, and submitit's handler requeues it."""
    if under_submitit() and exit_code == 128 + signal.SIGUSR2:
        signal.raise_signal(signal.SIGUSR2)


def _count(name: str) -> int:
    return int(os.environ.get(name, 0))


def _meeting_file(root: Path) -> Path:
    """The nodes share run.root anyway, and a file needs no free port."""
    (root / ".locks").mkdir(parents=True, exist_ok=True)
    return root / ".locks" / f"ranks-{_count('SLURM_JOB_ID')}-{_count('SLURM_RESTART_COUNT')}"
