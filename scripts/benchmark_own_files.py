"""Start-up time and memory of `dataset=folder` on made-up JPEGs without a split. Needs Linux.

    python scripts/benchmark_own_files.py [--files 20000 200000] [--side 32] [--listed]

A start is a new process that imports torch, opens the dataset, draws its splits, builds the network
and finds its run's folder. Before the first start, and before the plain read that it is compared
with, the files are dropped from the system's memory.
"""

import argparse
import os
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
from PIL import Image

CLASSES = 100
OVERRIDES = ("dataset=folder", "backbone=resnet20", "dataset.val_fraction=0.1")


def make_tree(root: Path, files: int, side: int, is_listed: bool) -> list[Path]:
    generator = np.random.default_rng(0)
    labels = {f"{number}.jpg": f"class{number % CLASSES}" for number in range(files)}
    paths = [root / ("images" if is_listed else label) / name for name, label in labels.items()]
    for path in paths:
        path.parent.mkdir(parents=True, exist_ok=True)
        noise = generator.integers(256, size=(side // 4, side // 4, 3), dtype=np.uint8)
        Image.fromarray(noise).resize((side, side)).save(path, quality=90)
    if is_listed:
        rows = (f"{name},{label}\n" for name, label in labels.items())
        (root / "train.csv").write_text("".join(["image,label\n", *rows]))
    os.sync()
    time.sleep(2)  # What has only just changed is not cached.
    return paths


def seconds_from_disk(paths: list[Path], work: Callable[[], object]) -> float:
    for path in paths:
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def start(root: str) -> None:
    from featmix.config.compose import config_from
    from featmix.training.prepare import prepare_run

    _ = prepare_run(config_from([*OVERRIDES, f"dataset.root='{root}'"])).contents
    print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1000)


def measure(files: int, side: int, is_listed: bool, scratch: Path) -> str:
    paths, peaks = make_tree(scratch / "images", files, side, is_listed), []
    environment = {**os.environ, "FEATMIX_CACHE": str(scratch / "cache")}

    def start_afresh() -> None:
        command = [sys.executable, __file__, "--start", str(scratch / "images")]
        printed = subprocess.check_output(command, env=environment, text=True)
        peaks.append(float(printed.split()[-1]))

    plain = seconds_from_disk(paths, lambda: sum(len(path.read_bytes()) for path in paths))
    first, later = seconds_from_disk(paths, start_afresh), seconds_from_disk([], start_afresh)
    size = sum(path.stat().st_size for path in paths) / 1e6
    return (
        f"| {files:,} of {side} px, {size:,.0f} MB | {plain:.1f} s | {first:.1f} s | {later:.1f} s "
        f"| {peaks[0]:.0f} MB | {peaks[1]:.0f} MB |"
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--files", type=int, nargs="+", default=[20_000, 200_000])
    parser.add_argument("--side", type=int, default=32, help="of the images, in pixels")
    parser.add_argument(
        "--listed", action="store_true", help="labels in a CSV file, not in folders"
    )
    parser.add_argument("--start", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.start:
        return start(options.start)
    print("| Files | A plain read | First start | Later starts | Peak memory, first | Later |")
    print("|---:" * 6 + "|", flush=True)
    for files in options.files:
        with tempfile.TemporaryDirectory() as scratch:
            print(measure(files, options.side, options.listed, Path(scratch)), flush=True)


if __name__ == "__main__":
    main()
