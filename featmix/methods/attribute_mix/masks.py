"""Attribute masks: (N, G, G) uint8, with 0 for none and j + 1 for attribute j. The grid is
stretched over the whole, uncropped image."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from scipy import ndimage
from torch import Tensor

from featmix.augment.augmented import Augmented
from featmix.data.images import ImageSet
from featmix.errors import FeatmixError
from featmix.files import replacing
from featmix.methods.attribute_mix.head import logits_and_maps
from featmix.methods.attribute_mix.method import erase_pixels
from featmix.methods.attribute_mix.settings import MiningSettings
from featmix.runs.folder import FORMAT, check_format
from featmix.settings import height_and_width

LARGEST_GRID = 56
MASKS_FILE = "masks.npz"


def grid_for(image_size: int | Sequence[int]) -> int:
    return min(LARGEST_GRID, max(height_and_width(image_size)))


def empty_masks(count: int, image_size: int | Sequence[int]) -> np.ndarray:
    grid = grid_for(image_size)
    return np.zeros((count, grid, grid), dtype=np.uint8)


def cut_mask(heat: np.ndarray, erased: np.ndarray, settings: MiningSettings) -> np.ndarray:
    """One map (G, G) to a mask that avoids the erased cells. A flat map gives an empty mask."""
    if settings.rule == "mean":
        return (heat > heat.mean()) & ~erased
    heat = np.where(erased, 0, heat - heat.min())
    if heat.max() <= 0:
        return np.zeros_like(erased)
    heat = heat / heat.max()
    regions, _ = ndimage.label(
        heat >= max(settings.threshold, np.quantile(heat, 1 - settings.area))
    )
    return regions == regions.flat[heat.argmax()]


def with_next_mask(
    net: Augmented,
    images: Tensor,
    classes: Tensor,
    masks: np.ndarray,
    j: int,
    settings: MiningSettings,
) -> np.ndarray:
    """`masks` with attribute j added: cut from map c · k + j of the whole images, with the
    attributes 0 … j − 1 erased."""
    masks = np.where(masks <= j, masks, 0)
    grids = torch.from_numpy(masks).to(images.device)
    pixels = F.interpolate(grids[:, None], images.shape[2:], mode="nearest-exact")[:, 0]
    _, maps = logits_and_maps(
        net, erase_pixels(images, pixels, torch.full_like(classes, j)), classes
    )
    heats = F.interpolate(maps[:, j, None], masks.shape[1:], mode="bilinear")[:, 0].cpu().numpy()
    if not np.isfinite(heats).all():
        raise FeatmixError("The attribute maps are not finite. Try a lower mining.lr.")
    for mask, heat in zip(masks, heats, strict=True):
        mask[cut_mask(heat, mask > 0, settings)] = j + 1
    return masks


def file_names(images: ImageSet) -> np.ndarray:
    return np.array([images.name(index) for index in range(len(images))])


def write_arrays(path: Path, **arrays: np.ndarray) -> None:
    with replacing(path) as file:
        np.savez_compressed(file, format=FORMAT, **arrays)  # type: ignore[arg-type]


def read_arrays(path: Path, images: ImageSet | None = None) -> dict[str, np.ndarray]:
    """A stage's arrays, which have a row for each of `images`, if those are given."""
    try:
        with np.load(path) as stored:
            arrays = dict(stored)
    except Exception as error:  # a damaged archive fails in many ways
        raise FeatmixError(
            f"Cannot read {path}: it is missing or damaged. Delete it and any result.json beside "
            "it, and repeat the command, which makes it again."
        ) from error
    check_format({"format": int(arrays["format"])} if "format" in arrays else None, path)
    if images is not None and not np.array_equal(arrays["files"], file_names(images)):
        raise FeatmixError(f"{path} lists other images than this run's. Move its folder away.")
    return arrays
