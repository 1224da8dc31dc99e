"""Start-up time and memory of `dataset=imagenet` on made-up trees. Needs Linux.

    python scripts/benchmark_index.py [--files 128117 1281167] [--folder FOLDER]

Each start is a new process that opens the dataset and takes its fingerprint, as a run does.
"Cold" means without featmix's index; the system's own caches stay warm. A class's files are
hard links to one image, so the tree takes little room. It is removed afterwards.
"""

import argparse
import json
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from PIL import Image

CLASSES = 1000
TRAIN_FILES, VAL_FILES = 1_281_167, 50_000


def make_tree(root: Path, files: int) -> None:
    """Kaggle's layout, whose flat val/ is the slower one to read."""
    (root / "val").mkdir(parents=True)
    val_files = max(1, files * VAL_FILES // TRAIN_FILES)
    rows = ["ImageId,PredictionString"]
    for label in range(CLASSES):
        wnid = f"n{label:08d}"
        image, folder = root / f"{wnid}.jpg", root / "train" / wnid
        Image.new("RGB", (8, 8), (label % 256, 0, 0)).save(image)
        folder.mkdir(parents=True)
        for number in range(label, files, CLASSES):
            os.link(image, f"{folder}/{wnid}_{number // CLASSES}.JPEG")
        for number in range(label, val_files, CLASSES):
            os.link(image, f"{root}/val/ILSVRC2012_val_{number:08d}.JPEG")
            rows.append(f"ILSVRC2012_val_{number:08d},{wnid} 1 1 8 8")
    (root / "LOC_val_solution.csv").write_text("\n".join(rows))
    # A tree that changed in the last seconds would not be cached.
    for folder in (root / "val", root / "train", *(root / "train").iterdir()):
        os.utime(folder, (1e9, 1e9))


def megabytes(file: str, field: str) -> float:
    lines = Path("/proc/self", file).read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) * 1024 / 1e6


def worker_growth(read: Callable[[int], object], count: int) -> float:
    """The memory that a forked worker comes to own by reading every sample's entry."""
    context = multiprocessing.get_context("fork")
    answer = context.SimpleQueue()

    def work() -> None:
        before = megabytes("smaps_rollup", "Private_Dirty")
        for index in range(count):
            read(index)
        answer.put(megabytes("smaps_rollup", "Private_Dirty") - before)

    worker = context.Process(target=work)
    worker.start()
    worker.join()
    if worker.exitcode:
        raise SystemExit("The forked worker failed.")
    return answer.get()


def start(root: str) -> dict[str, float]:
    began = time.perf_counter()
    # Imported here, since the import is part of a start.
    from featmix.data.catalog import open_dataset
    from featmix.data.settings import DatasetSettings

    dataset = open_dataset(DatasetSettings(name="imagenet", root=root))
    dataset.fingerprint()
    metrics = {"seconds": time.perf_counter() - began, "peak": megabytes("status", "VmHWM")}
    train = dataset.train
    metrics["growth"] = worker_growth(lambda at: (train.name(at), train.labels[at]), len(train))
    as_list = [(train.name(at), int(train.labels[at])) for at in range(len(train))]
    metrics["list_growth"] = worker_growth(lambda at: as_list[at][0], len(train))
    return metrics


def start_afresh(root: Path, cache: Path) -> dict[str, float]:
    command = [sys.executable, __file__, "--start", str(root)]
    environment = {**os.environ, "FEATMIX_CACHE": str(cache)}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(done.stderr)
    return json.loads(done.stdout.splitlines()[-1])


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    sizes = [round(TRAIN_FILES / 10), TRAIN_FILES]
    parser.add_argument("--files", type=int, nargs="+", default=sizes, help="training images")
    parser.add_argument("--folder", help="where to make the trees; default: the temporary folder")
    parser.add_argument("--start", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.start:
        print(json.dumps(start(options.start)))
        return
    print(
        "| Training files | Cold start | Warm start | Peak memory, cold | Peak memory, warm "
        "| Index on disk | A worker's growth | The same with a Python list |"
    )
    print("|---:" * 8 + "|", flush=True)
    for files in options.files:
        with tempfile.TemporaryDirectory(dir=options.folder) as scratch:
            root, cache = Path(scratch, "imagenet"), Path(scratch, "cache")
            make_tree(root, files)
            cold, warm = start_afresh(root, cache), start_afresh(root, cache)
            stored = sum(path.stat().st_size for path in cache.rglob("*.npz")) / 1e6
            print(
                f"| {files:,} | {cold['seconds']:.1f} s | {warm['seconds']:.1f} s "
                f"| {cold['peak']:.0f} MB | {warm['peak']:.0f} MB | {stored:.0f} MB "
                f"| {warm['growth']:.1f} MB | {warm['list_growth']:.0f} MB |",
                flush=True,
            )


if __name__ == "__main__":
    main()
