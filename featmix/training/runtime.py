"""Resolves the `runtime` settings on this machine."""

import ctypes
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from featmix import rng
from featmix.config.training import RuntimeSettings
from featmix.errors import FeatmixError
from featmix.ranks import ALONE, Ranks
from featmix.training.devices import choose_device
from featmix.training.pool_gradients import correct_pool_gradients

MOST_AUTOMATIC_WORKERS = 16


@dataclass(frozen=True)
class Runtime:
    device: torch.device
    precision: str
    workers: int
    deterministic: bool
    compile: bool = False
    recompute: bool = False
    cuda_graph: bool | str = False
    ranks: Ranks = ALONE
    # That share a batch in training. A plan or a preview has no ranks for them.
    devices: int = 1
    # cuDNN times its algorithms anew for each input shape.
    fixed_shapes: bool = True
    jobs_per_gpu: int = 1

    @property
    def description(self) -> str:
        if self.device.type == "cuda":
            return torch.cuda.get_device_name(self.device)
        return f"{platform.machine()} CPU, {torch.get_num_threads()} threads"

    def __str__(self) -> str:
        several = f"{self.ranks.size} × " if self.ranks.size > 1 else ""
        return f"{several}{self.description}, in {self.precision}"

    def synchronize(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)

    def autocast(self) -> torch.autocast:
        reduced = self.precision != "float32"
        dtype = getattr(torch, self.precision) if reduced else None
        return torch.autocast(self.device.type, dtype=dtype, enabled=reduced)

    def seed_global_generators(self, seed: int) -> None:
        """For dropout and plugins, which may take no generator of their own."""
        rng.seed_global_generators(seed)
        if self.device.type == "cuda":
            torch.cuda.manual_seed(seed)

    @contextmanager
    def configured(self) -> Iterator[None]:
        """Sets every backend flag that matters, since the jobs of a sweep share a process."""
        if self.device.type != "cuda":
            _keep_freed_memory()
            yield
            return
        was_deterministic = torch.are_deterministic_algorithms_enabled()
        torch.use_deterministic_algorithms(self.deterministic)
        cudnn = torch.backends.cudnn.flags(
            enabled=True,
            benchmark=self.fixed_shapes and not self.deterministic,
            deterministic=self.deterministic,
            allow_tf32=self.precision != "float32",
        )
        try:
            with cudnn, torch.cuda.device(self.device), correct_pool_gradients():
                yield
        finally:
            torch.use_deterministic_algorithms(was_deterministic)


def resolve_runtime(settings: RuntimeSettings, ranks: Ranks = ALONE) -> Runtime:
    # Deterministic runs need this, and torch reads it once, perhaps in a sweep's earlier job.
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    device = choose_device(settings.device, ranks)
    if settings.cuda_graph is True and device.type != "cuda":
        raise FeatmixError("runtime.cuda_graph=true needs a GPU, and this run has none. Set auto.")
    # On a CPU, the network already keeps every core busy.
    automatic = workers_for_one_of(ranks.local_size) if device.type == "cuda" else 0
    return Runtime(
        device,
        _precision(settings.precision, device),
        automatic if settings.workers == "auto" else int(settings.workers),
        settings.deterministic,
        settings.compile is True,
        settings.recompute,
        settings.cuda_graph,
        ranks,
        max(ranks.size, settings.device_count),
        jobs_per_gpu=settings.jobs_per_gpu,
    )


def usable_cores() -> int:
    """A Slurm job may use only some of its node's cores."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def workers_for_one_of(processes: int) -> int:
    cores = usable_cores() // processes
    # Slurm's tasks have their cores to themselves, whether or not it binds them there.
    if int(os.environ.get("SLURM_STEP_NUM_TASKS", 1)) > 1:
        cores = int(os.environ.get("SLURM_CPUS_PER_TASK", cores))
    return min(max(1, cores), MOST_AUTOMATIC_WORKERS)


def _precision(name: str, device: torch.device) -> str:
    if device.type != "cuda":
        return "float32" if name == "auto" else name
    with torch.cuda.device(device):
        has_bfloat16 = torch.cuda.is_bf16_supported(including_emulation=False)
    if name == "bfloat16" and not has_bfloat16:
        raise FeatmixError("This GPU lacks bfloat16. Use runtime.precision=float16.")
    if name == "auto":
        return "bfloat16" if has_bfloat16 else "float16"
    return name


def _keep_freed_memory() -> None:
    """glibc hands large blocks back to the kernel, so each step would fault its activations in
    again. Keeping them on the heap makes CPU training faster."""
    if platform.libc_ver()[0] == "glibc":
        m_trim_threshold, m_mmap_max = -1, -4
        libc = ctypes.CDLL(None)
        libc.mallopt(m_mmap_max, 0)
        libc.mallopt(m_trim_threshold, 2**31 - 1)
