"""The device and precision of a run on this machine, and explanations of CUDA's errors."""

import ctypes
import os
import platform
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch

from featmix import rng
from featmix.config.training import RuntimeSettings
from featmix.errors import DeviceLost, FeatmixError
from featmix.ranks import ALONE, Ranks
from featmix.training.pool_gradients import correct_pool_gradients

MAX_AUTOMATIC_WORKERS = 16
DEVICE_FILES = Path("/dev")
SLURM_GPU_LISTS = ("SLURM_JOB_GPUS", "SLURM_STEP_GPUS")
BUILDS_HINT = "pytorch.org/get-started lists the builds"
CPU_HINT = "To work on the CPU, set runtime.device=cpu."


@dataclass(frozen=True)
class Runtime:
    """The `runtime` settings, resolved for this machine."""

    device: torch.device
    precision: str
    workers: int
    deterministic: bool
    compile: bool = False
    recompute: bool = False
    cuda_graph: bool | str = False
    ranks: Ranks = ALONE
    # How many devices share a training batch. A plan or a preview starts no ranks for them.
    devices: int = 1
    # cuDNN times its algorithms anew for each input shape, which only pays if shapes are fixed.
    fixed_shapes: bool = True
    jobs_per_gpu: int = 1

    @property
    def description(self) -> str:
        if self.device.type == "cuda":
            return torch.cuda.get_device_name(self.device)
        return f"{platform.machine()} CPU, {torch.get_num_threads()} threads"

    @property
    def setup(self) -> dict[str, str | int]:
        """What else decides a run's speed. Tables compare times only where these are equal."""
        names = ("precision", "devices", "workers", "deterministic", "recompute", "jobs_per_gpu")
        return {"processor": _processor()} | {name: getattr(self, name) for name in names}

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
        """Seed dropout and plugins, which may take no generator of their own."""
        rng.seed_global_generators(seed)
        if self.device.type == "cuda":
            torch.cuda.manual_seed(seed)

    @contextmanager
    def configured(self) -> Iterator[None]:
        """Set every backend flag that matters, since the jobs of a sweep share a process."""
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


def _processor() -> str:
    """On Linux, `platform` names only the architecture."""
    path = Path("/proc/cpuinfo")
    named = path.exists() and re.search(r"model name\s*: (.+)", path.read_text(encoding="utf-8"))
    return named[1] if named else platform.processor()


def usable_cores() -> int:
    """A Slurm job may use only some of its node's cores."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def workers_for_one_of(processes: int) -> int:
    """Return the number of loader workers for one of the processes that share this machine."""
    cores = usable_cores() // processes
    # Slurm's tasks have their cores to themselves, whether or not it binds them there.
    if int(os.environ.get("SLURM_STEP_NUM_TASKS", 1)) > 1:
        cores = int(os.environ.get("SLURM_CPUS_PER_TASK", cores))
    return min(max(1, cores), MAX_AUTOMATIC_WORKERS)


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


def choose_device(name: str, ranks: Ranks) -> torch.device:
    """A GPU that torch cannot use is an error, and never a silent run on the CPU."""
    if name == "cpu":
        return torch.device("cpu")
    with warnings.catch_warnings(record=True, action="always") as warned:
        is_available = torch.cuda.is_available()
    if not is_available:
        # torch is silent where there is no driver or no card, and warns of any other obstacle.
        if _expects_gpu(bool(warned)):
            raise FeatmixError(f"{_why_unavailable()} {CPU_HINT}")
        if name == "auto":
            return torch.device("cpu")
    first = int(name.partition(":")[2] or 0)
    count = torch.cuda.device_count() if is_available else 0
    if first >= count:
        raise FeatmixError(
            f"runtime.device={name}, but torch sees {count} GPUs here. Use runtime.device=auto."
        )
    if first + ranks.local_rank >= count:
        raise FeatmixError(
            f"{ranks.local_size} ranks need a GPU each, but torch sees {count - first} from "
            f"cuda:{first} on. Lower runtime.devices."
        )
    device = torch.device("cuda", first + ranks.local_rank)
    _require_working(device)
    return device


def _expects_gpu(torch_warned: bool) -> bool:
    """A Slurm job has only the GPUs that it was given, and a user may hide them all."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return False
    if "SLURM_JOB_ID" in os.environ:
        return _slurm_gave_gpus()
    # torch counts through the management library, which works with an old driver too.
    is_counted = torch.cuda.device_count() > 0
    return torch_warned or is_counted or any(DEVICE_FILES.glob("nvidia[0-9]*"))


def _slurm_gave_gpus() -> bool:
    has_count = os.environ.get("SLURM_GPUS_ON_NODE", "0") != "0"
    return has_count or any(map(os.environ.get, SLURM_GPU_LISTS))


def _why_unavailable() -> str:
    gpu_exists = "Slurm gave this job a GPU" if _slurm_gave_gpus() else "This machine has a GPU"
    if torch.version.cuda is None:
        return (
            f"{gpu_exists}, but torch {torch.__version__} is built without CUDA. Install a CUDA "
            f"build of torch and torchvision; {BUILDS_HINT}."
        )
    reason = "it sees none"
    try:
        torch.cuda.init()
    except RuntimeError as error:
        reason = str(error)
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return (
        f"{gpu_exists}, but torch cannot use it: {_first_sentence(reason)}. "
        f"torch {torch.__version__} needs an NVIDIA driver for CUDA {torch.version.cuda}. Install "
        "such a driver, or a torch built for the CUDA version that nvidia-smi shows; "
        f"{BUILDS_HINT}. "
        + (f"Check CUDA_VISIBLE_DEVICES={visible}. " if visible else "")
        + "A container needs --gpus or --nv."
    )


def _require_working(device: torch.device) -> None:
    try:
        torch.ones(1, device=device).add(1).item()
    except RuntimeError as error:
        raise FeatmixError(
            f"torch cannot use {device}: {_first_sentence(str(error))}. See in nvidia-smi whether "
            "another process holds it. An old card needs a torch that is built for an older CUDA "
            f"version; {BUILDS_HINT}. {CPU_HINT}"
        ) from error


def _first_sentence(text: str) -> str:
    return text.strip().partition("\n")[0].partition(". ")[0].removesuffix(".")


@contextmanager
def explaining_out_of_memory(when: str, remedy: str = "") -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise FeatmixError(
            f"The device ran out of memory {when}. {remedy}".strip()
            + " If nvidia-smi shows other processes on it, free it and repeat the command."
        ) from error


@contextmanager
def explaining_sticky_errors() -> Iterator[None]:
    """Raise `DeviceLost` in place of an error that has left CUDA unusable in this process."""
    try:
        yield
    except Exception as error:
        if (reason := _sticky_error()) is None:
            raise
        first_line = reason.strip().partition("\n")[0]
        raise DeviceLost(
            f"This process has lost the GPU ({first_line}). Repeat the command: runs go on from "
            "their last save.\nIf the same run fails again, try runtime.cuda_graph=false "
            "runtime.compile=false; CUDA_LAUNCH_BLOCKING=1 puts the failing line into error.txt."
        ) from error


def _sticky_error() -> str | None:
    """After an error such as an illegal memory access, every CUDA call of the process fails."""
    try:
        for index in range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0):
            if torch.cuda.memory_reserved(index):  # Leave the GPUs of other processes alone.
                torch.cuda.synchronize(index)
    except RuntimeError as again:
        return str(again)
    return None
