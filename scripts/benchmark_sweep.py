"""Four seeds of ResNet-110 at once on one device, against one at a time.

A run's speed is its median epoch's. Further arguments are overrides.
"""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from made_up_data import write_cifar

AT_ONCE = ("hydra/launcher=local", "runtime.jobs_per_gpu=4", "seed=0,1,2,3")


def images_per_second(overrides: list[str]) -> float:
    """Of all the sweep's runs together."""
    first_gpu = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]
    with TemporaryDirectory() as runs:
        subprocess.run(
            [sys.executable, "-m", "featmix", "train", "-m", *overrides, f"run.root='{runs}'"],
            env={**os.environ, "CUDA_VISIBLE_DEVICES": first_gpu},
            stdout=subprocess.DEVNULL,
            check=True,
        )
        results = (json.loads(path.read_bytes()) for path in Path(runs).glob("*/result.json"))
        return sum(result["train_images_per_second"] for result in results)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=3200, help="in an epoch")
    parser.add_argument("overrides", nargs="*")
    options = parser.parse_args()
    with TemporaryDirectory() as scratch:
        root = write_cifar(Path(scratch), options.images)
        sweep = ["dataset=cifar100", f"dataset.root='{root}'", "backbone=resnet110", "aug=moex"]
        sweep += ["train.epochs=5", "train.eval_every=5", "optim.lr=0.01", "wandb.mode=disabled"]
        alone = images_per_second([*sweep, *options.overrides])
        print(f"One run of ResNet-110: {alone:,.0f} images/s.", flush=True)
        at_once = images_per_second([*sweep, *options.overrides, *AT_ONCE])
    print(f"Four at once: {at_once:,.0f} images/s, {at_once / alone:.2f} times as many.")


if __name__ == "__main__":
    main()
