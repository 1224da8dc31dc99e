"""Attribute masks, the settings that say where they come from, and their files.

Masks are (N, G, G) uint8, with 0 for no attribute and j + 1 for attribute j. The grid is stretched
over the whole, uncropped image.
"""

import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from featmix.config.training import OptimSettings, TrainSettings, check_accumulation
from featmix.console import say
from featmix.data.images import ImageSet
from featmix.errors import FeatmixError
from featmix.files import replacing
from featmix.runs.folder import check_format
from featmix.runs.result import FORMAT
from featmix.runs.stop import Stopped
from featmix.settings import Settings, height_and_width, setting
from featmix.training.context import RunContext

LARGEST_GRID = 56
MASKS_FILE = "masks.npz"

# The settings that each `method` reads.
READS = {
    "erase": (
        *("rule", "threshold", "area"),
        *("epochs", "batch_size", "accumulation", "optimizer", "lr", "new_lr"),
    ),
    "cluster": ("model", "image_size", "foreground"),
    "own": ("masks",),
}


class MiningSettings(Settings):
    """Mining has a schedule of its own, so that a sweep over `train` or `optim` mines once."""

    key = "mining"

    method: str = setting(
        "erase",
        "Where the masks come from. `erase`: the paper's rounds of training and erasing. "
        "`cluster`: a pretrained ViT's patch tokens. `own`: `mining.masks`.",
        choices=tuple(READS),
        neutral="erase",
    )
    masks: str | None = setting(
        None,
        "For `own`: an `.npz`, a folder of PNGs, or a mining run's folder.",
        in_recipe=False,
        is_path=True,
    )
    model: str = setting(
        "vit_small_patch14_reg4_dinov2.lvd142m", "For `cluster`: any of timm's pretrained ViTs."
    )
    image_size: int = setting(
        224, "For `cluster`: the side to which images are squashed.", minimum=1, maximum=1024
    )
    foreground: str = setting(
        "inner",
        "For `cluster`. `inner`: the kinds of patch that avoid the images' borders. `all`: every "
        "patch, for objects that fill the frame.",
        choices=("inner", "all"),
    )
    rule: str = setting(
        "peak",
        "How a mask is cut from a map. `peak`: the region around its highest point. `mean`: "
        "all that is above its mean.",
        choices=("peak", "mean"),
    )
    threshold: float = setting(
        0.5, "A peak's region lies above this fraction of the peak.", above=0, maximum=1
    )
    area: float = setting(
        0.08, "A peak's region is at most this fraction of the image.", above=0, maximum=1
    )
    epochs: int = setting(10, "Epochs in each of the k rounds.", minimum=1)
    batch_size: int = setting(64, "Images in each step of mining.", minimum=1)
    accumulation: int = setting(1, "As `train.accumulation`.", minimum=1, neutral=1)
    optimizer: str = setting(
        "sgd", "SGD with Nesterov momentum 0.9, or AdamW.", choices=("sgd", "adamw")
    )
    lr: float = setting(0.05, "Peak learning rate; it falls along a cosine in each round.", above=0)
    new_lr: float | None = setting(
        None, "Learning rate of the new layers. Default: `lr`.", above=0, needs_weights=True
    )

    def inactive(self) -> dict[str, str]:
        inactive = {}
        if self.rule != "peak":
            inactive = dict.fromkeys(("threshold", "area"), "it needs mining.rule=peak")
        for method, names in READS.items():
            if method != self.method:
                inactive |= dict.fromkeys(names, f"it needs mining.method={method}")
        return inactive

    def check(self) -> None:
        super().check()
        if self.method == "erase":
            check_accumulation(self.key, self.batch_size, self.accumulation)
        if self.method == "own" and self.masks is None:
            raise FeatmixError("mining.method=own needs mining.masks=FILE_OR_FOLDER.")

    def train(self, k: int) -> TrainSettings:
        return TrainSettings(
            epochs=k * self.epochs,
            batch_size=self.batch_size,
            accumulation=self.accumulation,
            eval_every=self.epochs,
        )

    def optim(self) -> OptimSettings:
        return OptimSettings(name=self.optimizer, lr=self.lr, new_lr=self.new_lr, schedule="cosine")


def grid_for(image_size: int | Sequence[int]) -> int:
    return min(LARGEST_GRID, max(height_and_width(image_size)))


def empty_masks(count: int, image_size: int | Sequence[int]) -> np.ndarray:
    grid = grid_for(image_size)
    return np.zeros((count, grid, grid), dtype=np.uint8)


def attribute_targets(targets: Tensor, k: int) -> Tensor:
    """Widen (B, C) to (B, C, k): a class has all of its k attributes."""
    return targets[:, :, None].repeat(1, 1, k)


def erase(images: Tensor, targets: Tensor, masks: Tensor, depth: Tensor) -> tuple[Tensor, Tensor]:
    """Zero the pixels and the targets (B, C, k) of each sample's attributes 0 … depth − 1."""
    slots = torch.arange(targets.shape[2], device=targets.device)
    return erase_pixels(images, masks, depth), targets * (slots >= depth[:, None, None])


def erase_pixels(images: Tensor, masks: Tensor, depth: Tensor) -> Tensor:
    gone = (masks > 0) & (masks <= depth[:, None, None])
    return images.clone().masked_fill_(gone[:, None], 0)


def file_names(images: ImageSet) -> np.ndarray:
    return np.array([images.name(index) for index in range(len(images))])


def write_arrays(path: Path, **arrays: np.ndarray) -> None:
    with replacing(path) as file:
        np.savez_compressed(file, format=FORMAT, **arrays)  # type: ignore[arg-type]


def read_arrays(path: Path, images: ImageSet | None = None) -> dict[str, np.ndarray]:
    """Read a stage's arrays. If `images` are given, check that there is a row for each."""
    try:
        with np.load(path) as stored:
            arrays = dict(stored)
    except Exception as error:  # A damaged archive fails in many ways.
        raise FeatmixError(
            f"Cannot read {path}: it is missing or damaged. Delete it and any result.json beside "
            "it, and repeat the command, which makes it again."
        ) from error
    check_format({"format": int(arrays["format"])} if "format" in arrays else None, path)
    if images is not None and not np.array_equal(arrays["files"], file_names(images)):
        raise FeatmixError(f"{path} lists other images than this run's. Move its folder away.")
    return arrays


def fill_arrays(
    context: RunContext,
    unfinished: Path,
    images: ImageSet,
    arrays: dict[str, np.ndarray],
    compute: Callable[[int], Iterable[tuple[slice, dict[str, Tensor]]]],
) -> None:
    """Fill in `arrays`, on rank 0, in a pass over the images that can be stopped and resumed.

    Args:
        unfinished: the file that keeps the progress. The caller deletes it in the end.
        compute: from the index of the first image to do, each batch's rows and values.
    """
    ranks, done = context.runtime.ranks, 0
    if ranks.is_main and unfinished.exists():
        saved = read_arrays(unfinished, images)
        done = int(saved["done"])
        for name, array in arrays.items():
            array[:] = saved[name]
    done, saved_at = ranks.broadcast(done), time.monotonic()

    def save() -> None:
        if ranks.is_main:
            write_arrays(unfinished, files=file_names(images), done=np.array(done), **arrays)

    try:
        for rows, values in compute(done):
            if ranks.is_main:
                for name, array in arrays.items():
                    array[rows] = values[name].numpy()
            done = rows.stop
            if time.monotonic() - saved_at >= 60 * context.config.run.checkpoint_minutes:
                save()
                saved_at = time.monotonic()
    except (Stopped, torch.OutOfMemoryError):
        save()
        say(f"Saved after {done:,} images. Repeat the command to go on.")
        raise
