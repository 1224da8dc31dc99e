"""The values that are pinned. `python -m tests.pins.measure` prints them, as released.json."""

import json
import sys
import tempfile
from contextlib import redirect_stdout
from pathlib import Path

import numpy as np
from PIL import Image

from featmix.config.compose import compose_job, composing
from featmix.files import CONF_DIR
from featmix.registry import DATASETS, METHODS
from featmix.report.cells import compose_cells
from featmix.report.table_file import find_table_file, table_paths
from featmix.runs.identity import digest
from tests.running import TINY, rows, train

FOLDER = (
    *("dataset=folder", "backbone=resnet20", "backbone.depth=8", "backbone.pretrained=false"),
    *("optim=sgd_step", "dataset.image_size=8", "train.batch_size=8", "train.epochs=2"),
    *("runtime.device=cpu", "runtime.workers=0"),
)


def recipe_hash(config):
    """Of all that a run's hash holds, but for the data, the starting weights and the device."""
    return digest({"recipe": config.recipe(), "revisions": config.revisions()})


def command_hash(command):
    with composing():
        return recipe_hash(compose_job(command.split()))


def table_hashes(name):
    with composing():
        cells = compose_cells(find_table_file(name, [CONF_DIR]))
    return {f"{name}: {cell.label}": recipe_hash(cell.config) for cell in cells}


def draw_images(root, splits):
    """Two classes of noise, of which one is brighter. `splits` gives the images of each class."""
    generator = np.random.default_rng(0)
    for split, count in splits.items():
        for label, name in enumerate(("dark", "light")):
            (root / split / name).mkdir(parents=True)
            for index in range(count):
                pixels = generator.integers(0, 128, (8, 8, 3)) + 100 * label
                Image.fromarray(pixels.astype(np.uint8)).save(root / split / name / f"{index}.bmp")
    return root


def first_steps(command, scratch):
    """A tiny run's name, which ends in its whole hash, and the loss of each of its steps."""
    overrides, base = [*command.split(), "train.epochs=1"], TINY
    if "dataset=folder" in command:
        images = draw_images(scratch / "images", {"train": 12, "val": 2, "test": 4})
        overrides, base = [*overrides, f"dataset.root='{images}'"], FOLDER
    if "attribute_mix" in command:
        overrides += ["mining.epochs=1", "aug.attribute_mix.k=2"]
    if "attribute_mix_plus" in command:
        pool = draw_images(scratch / "pool", {"": 4})
        overrides += [f"aug.attribute_mix_plus.pool='{pool}'", "aug.attribute_mix_plus.keep=0.5"]
    folder = train(scratch / "runs", *overrides, base=base)
    return {"run": folder.name, "losses": [round(row["loss"], 5) for row in rows(folder)]}


def measure():
    def options(group):
        files = sorted((CONF_DIR / group).rglob("*.yaml"))
        return [f"{group}={path.relative_to(CONF_DIR / group).with_suffix('')}" for path in files]

    methods = [*options("aug"), *(f"aug={name}" for name in sorted(METHODS))]
    commands = [*options("experiment"), *(f"dataset={name}" for name in sorted(DATASETS))]
    commands += [*options("optim"), *(line for line in options("backbone") if "timm" not in line)]
    commands += [
        f"dataset={name} {method}" + (" aug.attribute_mix_plus.pool=." if "plus" in method else "")
        for name in ("cifar100", "cub")
        for method in methods
    ]
    commands += ["dataset=imagenet aug=moex", "dataset=imagenet aug=[cutmix,moex]"]
    pins = {command: command_hash(command) for command in commands}
    for name in table_paths([CONF_DIR]):
        pins |= table_hashes(name)
    for command in [*methods, "aug=[cutmix,moex]", "dataset=folder aug=moex"]:
        with tempfile.TemporaryDirectory() as scratch, redirect_stdout(sys.stderr):
            pins[f"steps: {command}"] = first_steps(command, Path(scratch))
    return pins


if __name__ == "__main__":
    lines = (f" {json.dumps(key)}: {json.dumps(value)}" for key, value in measure().items())
    print("{\n" + ",\n".join(lines) + "\n}")
