"""CUDA's errors, as messages that say what to do."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from featmix.errors import DeviceLost, FeatmixError

# After one of these, every CUDA call of the process fails. Libraries give them other names.
STICKY = re.compile(
    "illegal memory access|illegal instruction|misaligned address|device-side assert"
    "|unspecified launch failure|launch timed out|uncorrectable (ECC|NVLink)"
)


@contextmanager
def explaining_out_of_memory(when: str, remedy: str = "") -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise FeatmixError(
            f"The device ran out of memory {when}. {remedy}{' ' * bool(remedy)}"
            "If nvidia-smi shows other processes on it, free it and repeat the command."
        ) from error


@contextmanager
def explaining_sticky_errors() -> Iterator[None]:
    """Raises `DeviceLost` in place of an error that has left CUDA unusable in this process."""
    try:
        yield
    except Exception as error:
        if (reason := _sticky_error(error)) is None:
            raise
        first_line = reason.strip().partition("\n")[0]
        raise DeviceLost(
            f"This process has lost the GPU ({first_line}). Repeat the command: runs go on from "
            "their last save.\nIf the same run fails again, try runtime.cuda_graph=false "
            "runtime.compile=false; CUDA_LAUNCH_BLOCKING=1 puts the failing line into error.txt."
        ) from error


def _sticky_error(error: Exception) -> str | None:
    if isinstance(error, RuntimeError) and STICKY.search(str(error)):
        return str(error)
    try:
        for index in range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0):
            if torch.cuda.memory_reserved(index):  # another GPU may be busy, and is not ours
                torch.cuda.synchronize(index)
    except RuntimeError as again:
        return str(again)
    return None
