"""Writes the masks that clustered ones are compared with: erased.npz, mined as the paper does, and
random.npz, squares in random places with the clustered masks' areas."""

import argparse
import shutil
import uuid
from pathlib import Path

import numpy as np

from featmix.config.compose import config_from
from featmix.methods.attribute_mix.masks import MASKS_FILE, read_arrays, write_arrays
from featmix.training.prepare import prepare_run
from featmix.training.run import run_stage


def mined(overrides: list[str], method: str) -> Path:
    stage = prepare_run(config_from([*overrides, f"mining.method={method}"])).needs["mining"]
    run_stage(stage, uuid.uuid4().hex)
    return stage.folder.path / MASKS_FILE


def random_patches(mask: np.ndarray, generator: np.random.Generator) -> np.ndarray:
    """Each attribute gets as many cells as in `mask`: the free ones around a random free cell."""
    patches = np.zeros_like(mask)
    for number in np.unique(mask[mask > 0]):
        free = np.argwhere(patches == 0)
        distances = np.abs(free - generator.choice(free)).max(1)
        rows, columns = free[distances.argsort(kind="stable")[: (mask == number).sum()]].T
        patches[rows, columns] = number
    return patches


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, help="a folder")
    parser.add_argument("overrides", nargs="+", help="as for featmix train")
    options = parser.parse_args()
    options.out.mkdir(exist_ok=True)
    shutil.copyfile(mined(options.overrides, "erase"), options.out / "erased.npz")
    clustered, generator = (
        read_arrays(mined(options.overrides, "cluster")),
        np.random.default_rng(0),
    )
    patches = np.stack([random_patches(mask, generator) for mask in clustered["masks"]])
    write_arrays(options.out / "random.npz", files=clustered["files"], masks=patches)


if __name__ == "__main__":
    main()
