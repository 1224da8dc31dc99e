"""Compare Parquet and WebDataset shards with class folders that hold the same images.

    python scripts/benchmark_formats.py

Speed is that of shuffled training batches, in turns, with the files in the system's cache. Memory
is measured in a new process, which opens the shards and loads shuffled images.
"""

import argparse
import ctypes
import io
import multiprocessing
import os
import re
import shutil
import statistics
import tarfile
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow
from PIL import Image
from pyarrow import parquet

from featmix.data.settings import DatasetSettings

Rows = list[tuple[bytes, int]]

# `datasets` now writes large, uncompressed row groups. Its earlier releases used snappy.
PARQUET_OPTIONS: dict[str, dict[str, Any]] = {
    "parquet": {"compression": "none", "use_dictionary": False},
    "parquet, snappy": {"compression": "snappy", "row_group_size": 100},
}
FORMATS = (*PARQUET_OPTIONS, "tar")
# By name: the images' side and format, the input's side, and the crop.
RECIPES = {"photos": (432, "JPEG", 224, "window"), "thumbnails": (32, "PNG", 32, "pad")}
CLASSES, BATCH, SHARD_ROWS, LOADED_IMAGES = 10, 32, 2000, 4000


def made_up_rows(count: int, side: int, kind: str) -> Rows:
    rng, rows = np.random.default_rng(0), []
    for number in range(count):
        noise, file = (
            rng.integers(256, size=(side // 2, side // 2, 3), dtype=np.uint8),
            io.BytesIO(),
        )
        Image.fromarray(noise).resize((side, side)).save(file, kind)
        rows.append((file.getvalue(), CLASSES * number // count))
    return rows


def write(root: Path, split: str, rows: Rows, kind: str, copies: int = 1) -> None:
    root.mkdir(parents=True, exist_ok=True)
    first = root / f"{split}-00000.{kind.partition(',')[0]}"
    if kind == "folder":
        for number, (content, label) in enumerate(rows):
            (root / split / str(label)).mkdir(parents=True, exist_ok=True)
            (root / split / str(label) / f"{number:06}.jpg").write_bytes(content)
    elif kind == "tar":
        with tarfile.open(first, "w") as archive:
            for number, (content, label) in enumerate(rows):
                for suffix, data in (("jpg", content), ("cls", b"%d" % label)):
                    member = tarfile.TarInfo(f"{number:06}.{suffix}")
                    member.size = len(data)
                    archive.addfile(member, io.BytesIO(data))
    else:
        images = [{"bytes": row[0], "path": f"{n:06}.jpg"} for n, row in enumerate(rows)]
        table = pyarrow.table({"image": images, "label": [label for _, label in rows]})
        parquet.write_table(table, first, **PARQUET_OPTIONS[kind])
    for number in range(1, copies):
        shutil.copy(first, first.with_stem(f"{split}-{number:05}"))


def compare_speed(folder: Path, recipe: str, options: argparse.Namespace) -> None:
    import torch  # The processes that measure memory do without it.

    from featmix.data.catalog import open_dataset
    from featmix.data.image_loader import make_loader

    torch.set_num_threads(1)
    side, image_format, size, crop = RECIPES[recipe]
    rows = made_up_rows(options.images * (1 if recipe == "photos" else 5), side, image_format)
    loaders = {}
    for kind in ("folder", *FORMATS):
        write(root := folder / recipe / kind, "train", rows, kind)
        write(root, "test", rows[:1], kind)
        settings = DatasetSettings(name="folder", root=str(root), image_size=size, crop=crop)
        loaders[kind] = make_loader(
            open_dataset(settings).train,
            settings,
            view="train",
            mean=(0.5,) * 3,
            std=(0.25,) * 3,
            seed=0,
            device="cpu",
            workers=options.workers,
        )
    clock = time.process_time if options.cpu_time else time.perf_counter
    speeds: dict[str, list[float]] = {kind: [] for kind in loaders}
    for turn in range(options.turns + 1):  # The first turn starts the workers.
        order = np.random.default_rng(turn).permutation(len(rows))
        for kind, loader in loaders.items():
            began = clock()
            batches = loader.batches(np.array_split(order, len(rows) // BATCH), turn)
            speeds[kind].append(sum(len(batch.labels) for batch in batches) / (clock() - began))
    for kind, loader in loaders.items():
        loader.close()
        ratios = np.divide(speeds[kind], speeds["folder"])[1:]
        print(
            f"{recipe}, {kind}: {statistics.median(speeds[kind][1:]):,.0f} images/s, "
            f"{np.median(ratios):.2f} of the folder's ({ratios.min():.2f} to {ratios.max():.2f})"
        )


def megabytes(field: str) -> float:
    (kilobytes,) = re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text("utf-8"))
    return int(kilobytes) * 1024 / 1e6


def report_memory(root: Path, kind: str) -> None:
    """The check of every image before a first training is left out; it is that of folders."""
    from featmix.datasets.folder import read

    release_freed = ctypes.CDLL(None).malloc_trim  # glibc keeps freed memory for later use.

    before, began = megabytes("RssAnon"), time.perf_counter()
    images = read(DatasetSettings(name="folder", root=str(root))).train
    seconds, with_freed = time.perf_counter() - began, megabytes("RssAnon")
    release_freed(0)
    opened = megabytes("RssAnon")
    for number in np.random.default_rng(0).integers(len(images), size=LOADED_IMAGES):
        images.load(number)
    index = sum(part.nbytes for part in vars(images).values() if isinstance(part, np.ndarray)) / 1e6
    loaded = megabytes("RssAnon")
    print(
        f"{kind}, {len(images):,} images: {seconds:.1f} s to open; index {index:.1f} MB, "
        f"all else {loaded - before - index:.1f} MB, of it {loaded - opened:.1f} MB from loading; "
        f"{with_freed - opened:.1f} MB freed after opening"
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--images", type=int, default=600, help="photos; five times as many others")
    parser.add_argument(
        "--sizes", type=int, nargs="*", default=[20_000, 200_000], help="for memory"
    )
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--turns", type=int, default=5)
    parser.add_argument("--cpu-time", action="store_true", help="for a busy machine")
    options = parser.parse_args()
    if options.cpu_time:
        options.workers = 0  # The clock sees only this process.
    with tempfile.TemporaryDirectory() as name:
        os.environ["FEATMIX_CACHE"] = f"{name}/cache"
        for recipe in RECIPES if options.turns else ():
            compare_speed(Path(name), recipe, options)
        rows = made_up_rows(SHARD_ROWS, 16, "JPEG")
        for kind in FORMATS:
            for size in options.sizes:
                write(root := Path(name, "memory"), "train", rows, kind, size // SHARD_ROWS)
                spawning = multiprocessing.get_context("spawn")
                process = spawning.Process(target=report_memory, args=(root, kind))
                process.start()
                process.join()
                shutil.rmtree(root)


if __name__ == "__main__":
    main()
