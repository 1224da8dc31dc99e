"""Time `featmix train`, a plain PyTorch script of the same recipe, and a timm loop, in turns.

    python scripts/benchmark_training.py --backbone resnet20 --featmix "" runtime.compile=true

Each turn is a process of its own. Speed is the median epoch's, with loading and without
evaluation. Start-up is all other time of the first turn, which compiles afresh. Utilisation is
relative to this machine's measured matmul FLOP/s. Without --root, the images are made up.
"""

import argparse
import json
import os
import re
import shlex
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import torch
from made_up_data import CLASSES, write_cifar, write_imagenet
from plain_training import CIFAR_NETWORKS, network
from torch.utils.flop_counter import FlopCounterMode

from featmix.training.runtime import workers_for_one_of

SCRIPTS = Path(__file__).resolve().parent
# These run a script, and then print its peak memory in bytes. The CPU's wrapper must not import
# torch, which would then miss the thread settings that the featmix command makes.
RUN_SCRIPT = """
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
"""
CPU_PEAK = """
import atexit, resource, runpy, sys
atexit.register(lambda: print(1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss))
"""
# This is what torch has reserved, which includes a CUDA graph's memory. The first step is left
# out, because cuDNN tries out its workspaces in it.
GPU_PEAK = """
import atexit, runpy, sys, torch
from torch.optim.optimizer import register_optimizer_step_post_hook as after_step
peaks = []
def note(*_):
    if len(peaks) < 2:
        peaks.append(torch.cuda.max_memory_reserved())
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
after_step(note)
atexit.register(lambda: print(peaks[-1]))
"""


class Turn(NamedTuple):
    images_per_second: float
    peak_bytes: int
    start_up_seconds: float
    remark: str  # featmix's lines on its precision and fast paths


def take_turn(
    options: argparse.Namespace, speed: Callable[[str], float], script: Path, *arguments: str
) -> Turn:
    began = time.monotonic()
    wrapper = (GPU_PEAK if options.device == "cuda" else CPU_PEAK) + RUN_SCRIPT
    command = [sys.executable, "-c", wrapper, str(script), *arguments]
    done = subprocess.run(command, capture_output=True, text=True, cwd=SCRIPTS)
    if done.returncode:
        raise RuntimeError(done.stderr[-2000:])
    output, _, peak = done.stdout.strip().rpartition("\n")
    pace = speed(output)
    start_up = time.monotonic() - began - options.epochs * options.images / pace
    lines = (output + "\n" + done.stderr).splitlines()
    remark = " ".join(
        line for line in lines if re.search("Training on|Fast paths|No CUDA graph|No torch", line)
    )
    return Turn(pace, int(peak), start_up, remark)


def rival(script: str, backbone: str, root: str, options: argparse.Namespace) -> Turn:
    names = ("device", "images", "batch", "epochs", "workers")
    flags = [f"--{name}={getattr(options, name)}" for name in names]
    return take_turn(
        options,
        lambda output: statistics.median(json.loads(output)["images_per_second"]),
        SCRIPTS / script,
        *(f"--backbone={backbone}", f"--root={root}", *flags),
    )


def featmix(switches: str, backbone: str, root: str, options: argparse.Namespace) -> Turn:
    recipe = ["dataset=cifar100", "aug=moex"]
    if backbone not in CIFAR_NETWORKS:
        recipe = ["dataset=imagenet", "aug=[cutmix,moex]", "aug.moex.p=0.25"]
        recipe += ["optim.warmup_epochs=0", f"runtime.workers={options.workers}"]
    with TemporaryDirectory() as runs:
        settings = {
            "dataset.root": f"'{root}'",
            "dataset.train_size": options.images,
            "dataset.test_size": 2,
            "backbone": backbone,
            "train.epochs": options.epochs,
            "train.eval_every": options.epochs,
            "train.batch_size": options.batch,
            "optim.lr": 0.01,
            "runtime.device": options.device,
            "run.root": f"'{runs}'",
            "wandb.mode": "disabled",
        }

        def speed(_output: str) -> float:
            (result,) = Path(runs).glob("*/result.json")
            return json.loads(result.read_bytes())["train_images_per_second"]

        overrides = [*recipe, *(f"{key}={value}" for key, value in settings.items())]
        main = SCRIPTS.parent / "featmix" / "__main__.py"
        return take_turn(options, speed, main, "train", *overrides, *shlex.split(switches))


def matmul_flops(device: str) -> float:
    """Return operations a second, in the precision that featmix trains in."""
    side, dtype = (8192, torch.bfloat16) if device == "cuda" else (2048, torch.float32)
    matrix, seconds = torch.randn(side, side, dtype=dtype, device=device), []
    for _ in range(8):
        began = time.perf_counter()
        (matrix @ matrix)[0, 0].item()
        seconds.append(time.perf_counter() - began)
    return 2 * side**3 / min(seconds)


def operations_an_image(backbone: str) -> int:
    side = 32 if backbone in CIFAR_NETWORKS else 224
    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        network(backbone, CLASSES).eval()(torch.zeros(1, 3, side, side))
    return 3 * counter.get_total_flops()


def compare(backbone: str, root: str, options: argparse.Namespace) -> dict[str, Any]:
    contestants = {"plain": partial(rival, "plain_training.py")}
    if backbone not in CIFAR_NETWORKS:
        contestants["timm"] = partial(rival, "timm_training.py")
    contestants |= {f"featmix {s}".strip(): partial(featmix, s) for s in options.featmix}
    turns: dict[str, list[Turn]] = {name: [] for name in contestants}
    for _ in range(options.rounds):
        for name, contestant in list(contestants.items()):
            try:
                turns[name].append(turn := contestant(backbone, root, options))
                print(
                    f"{backbone}, {name}: {turn.images_per_second:,.1f} images/s, "
                    f"{turn.peak_bytes / 1e9:.2f} GB. {turn.remark}",
                    flush=True,
                )
            except RuntimeError as error:  # the others' results are still worth having
                print(f"{name} has failed: {error}", file=sys.stderr)
                del contestants[name]
    flops, work = matmul_flops(options.device), operations_an_image(backbone)
    device = torch.cuda.get_device_name() if options.device == "cuda" else "CPU"
    print(f"\n{backbone}, batch {options.batch}, {device} at {flops / 1e9:,.0f} GFLOP/s\n")
    print(
        "| | Images/s | Against plain | Peak memory | Start-up | Utilisation |\n" + "|---" * 6 + "|"
    )
    for name in contestants:
        pace = statistics.median(turn.images_per_second for turn in turns[name])
        peak = statistics.median(turn.peak_bytes for turn in turns[name])
        start_up = turns[name][0].start_up_seconds
        ratios = [a[0] / b[0] for a, b in zip(turns[name], turns["plain"], strict=False)] or [0]
        print(
            f"| {name} | {pace:,.1f} "
            f"| {statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f}) "
            f"| {peak / 1e9:.2f} GB | {start_up:.0f} s | {pace * work / flops:.0%} |",
            flush=True,
        )
    return {
        "backbone": backbone,
        **{name: getattr(options, name) for name in ("images", "batch", "epochs", "workers")},
        "device": device,
        "torch": str(torch.__version__),
        "matrix_rate": flops,
        "turns": {name: [turn._asdict() for turn in turns[name]] for name in turns},
        "failed": sorted(turns.keys() - contestants.keys()),
    }


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "--backbone", nargs="+", choices=(*CIFAR_NETWORKS, "resnet50"), default=["resnet20"]
    )
    parser.add_argument("--featmix", nargs="+", default=[""], help="overrides; a turn for each")
    parser.add_argument("--root", type=os.path.abspath, help="CIFAR-100, or its parent")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--images", type=int, default=3200, help="in an epoch")
    parser.add_argument("--batch", type=int, default=64)
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--workers", type=int, help="default 0; on a GPU, one a core")
    parser.add_argument("--out", type=Path, help="also write the results to this JSON file")
    options = parser.parse_args()
    if options.workers is None:
        options.workers = workers_for_one_of(1) if options.device == "cuda" else 0
    results = []
    for backbone in options.backbone:
        with TemporaryDirectory() as scratch:
            os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(Path(scratch, "compiled"))
            if backbone in CIFAR_NETWORKS:
                root = options.root or write_cifar(Path(scratch), options.images)
            else:
                root = write_imagenet(Path(scratch), options.images)
            results.append(compare(backbone, root, options))
        if options.out:
            options.out.write_text(json.dumps(results, indent=1) + "\n")
    return any(result["failed"] for result in results)


if __name__ == "__main__":
    sys.exit(main())
