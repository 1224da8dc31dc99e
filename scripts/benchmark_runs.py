"""Times `featmix runs` on 3,000 made-up folders of 300 epochs: 30 values of p, 20 of λ, 5 seeds.

One in ten is stopped or failed. The old root's folders are as the first release wrote them:
without provenance.json, run.json, names or tags.
"""

import argparse
import itertools
import json
import os
import resource
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from zipfile import ZipFile

import numpy as np

from featmix.config.compose import config_from
from featmix.runs.folder import RunFolder
from featmix.runs.identity import digest
from featmix.runs.provenance import code_provenance, module_digests

EPOCHS, STEPS_AN_EPOCH, LIMIT_SECONDS = 300, 391, 3
METRICS = ("top1_error", "top5_error", "loss", "calibration_error")
KEYS = (
    *("train/loss", "train/mixed_share", "train/images_per_second"),
    *(f"{split}/{name}" for split in ("test", "val") for name in METRICS),
)
TRACEBACK = 'Traceback (most recent call last):\n  File "loop.py"\nRuntimeError: out of memory\n'


def write_shared(folder: Path) -> list[dict[str, float]]:
    """Write the large files that all folders link to, and return the history."""
    draws = np.random.default_rng(0)
    history = [
        {"epoch": epoch, **dict(zip(KEYS, values, strict=True))}
        for epoch, values in enumerate((100 * draws.random((EPOCHS, len(KEYS)))).tolist(), 1)
    ]
    with (folder / "metrics.jsonl").open("w") as file:
        for step in range(1, EPOCHS * STEPS_AN_EPOCH):  # it ends far from the last evaluation
            epoch, rest = divmod(step - 1, STEPS_AN_EPOCH)
            row = {"step": step, "epoch": epoch + 1, "lr": 0.1, "loss": draws.random()}
            print(
                json.dumps(row | (history[epoch] if rest == STEPS_AN_EPOCH - 1 else {})), file=file
            )
    with ZipFile(folder / "checkpoint.pt", "w") as archive:
        archive.writestr("data.pkl", bytes(1 << 20))
    return history


def make_runs(root: Path, shared: Path, history: list[dict[str, float]], is_old: bool) -> None:
    config = config_from(["dataset=cifar100", "aug=moex", "dataset.val_fraction=0.1"])
    recipe, stored = config.recipe(), config.stored()
    code = code_provenance(module_digests(["featmix.training.prepare"]))
    last: dict[str, Any] = {name: history[-1][f"test/{name}"] for name in METRICS}
    last |= {"epoch": EPOCHS, "val": dict(last)}
    # Encoding it for each folder would take most of this script's time.
    history_text = json.dumps(history, indent=1).replace("\n", "\n ")
    if is_old:
        del stored["run"]["name"], stored["run"]["tags"]
    for number, (p, lam, seed) in enumerate(itertools.product(range(30), range(20), range(5))):
        for tree in (recipe, stored):
            tree["seed"] = seed
            tree["aug"]["moex"] |= {"p": (p + 1) / 30, "lam": (lam + 1) / 20}
        if not is_old:
            stored["run"] |= {"name": f"trial {number}", "tags": ["search"]}
        identity = {"recipe": recipe, "data": {"train": "made up"}, "precision": "float32"}
        provenance = code | {"identity": identity}
        folder = RunFolder(root / f"cifar100-resnet20-moex-s{seed}-{digest(identity)}")
        folder.path.mkdir(parents=True)
        folder.write_config(stored)
        for path in (folder.metrics, folder.checkpoint):
            os.link(shared / path.name, path)
        if is_old:
            (folder.path / "run.json").unlink()
        else:
            folder.provenance.write_text(json.dumps(provenance))
        if number % 20 == 0:
            folder.error.write_text(TRACEBACK)
        if number % 10:
            result = {
                **{"format": 1, "kind": "train", "hash": digest(identity)},
                "metric": {"name": "top1_error", "direction": "min"},
                **{"last": last, "best": last, "history": "HISTORY", "provenance": provenance},
            }
            folder.result.write_text(
                json.dumps(result, indent=1).replace('"HISTORY"', history_text)
            )


def cpu_seconds(root: Path) -> float:
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    command = [sys.executable, "-m", "featmix", "runs", str(root)]
    listing = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    assert listing.endswith("3,000 runs: 2,700 finished, 150 stopped, 150 failed.\n")
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--keep", type=Path, help="make the runs in this new folder, and keep them")
    times = []
    with TemporaryDirectory() as scratch:
        place = parser.parse_args().keep or Path(scratch)
        place.mkdir(exist_ok=True)
        history = write_shared(place)
        for name in ("new", "old"):
            make_runs(place / name, place, history, is_old=name == "old")
            times.append(cpu_seconds(place / name))
            print(f"{name} folders, first call: {times[-1]:.1f} s on the CPU")
    print(f"The limit for new folders is {LIMIT_SECONDS} s.")
    return int(times[0] >= LIMIT_SECONDS)


if __name__ == "__main__":
    sys.exit(main())
