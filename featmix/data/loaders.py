"""The loader that suits a set of images."""

from collections.abc import Sequence

import numpy as np
import torch

from featmix.data.array_images import ArrayImages
from featmix.data.batch import Loader
from featmix.data.device_loader import DeviceLoader
from featmix.data.image_set import ImageSet
from featmix.data.settings import DatasetSettings
from featmix.data.transforms import Transform, View
from featmix.errors import FeatmixError


def make_loader(
    images: ImageSet,
    settings: DatasetSettings,
    *,
    view: View,
    mean: Sequence[float],
    std: Sequence[float],
    seed: int,
    device: torch.device | str,
    workers: int,
    masks: np.ndarray | None = None,
) -> Loader:
    """The view "whole" shows each entire image, squashed to the input size.

    `masks` is (N, h, w) uint8: a small grid stretched over each whole image, which goes through the
    same crop, flip, policy and erasing.
    """
    if masks is not None and (masks.ndim, len(masks), masks.dtype) != (3, len(images), np.uint8):
        raise FeatmixError(
            f"{len(images)} images need uint8 masks of shape ({len(images)}, h, w), "
            f"not {masks.dtype} of shape {masks.shape}."
        )
    transform, device = Transform(settings, view, seed), torch.device(device)
    # A policy's operations are Pillow's, on the host.
    if isinstance(images, ArrayImages) and settings.crop == "pad" and not transform.has_policy:
        return DeviceLoader(images, transform, mean, std, device, masks)

    # It imports torchvision, which takes seconds.
    from featmix.data.worker_loader import WorkerLoader

    return WorkerLoader(images, transform, mean, std, device, masks, workers)
