"""What the loader delivers, on the device."""

from typing import NamedTuple

from torch import Tensor


class Objects(NamedTuple):
    """What a detector should find in one image."""

    boxes: Tensor  # (K, 4) left, top, right, bottom, in the input's pixels
    classes: Tensor  # (K,) int64
    difficult: Tensor  # (K,) bool
    size: tuple[int, int]  # the image's height and width, without the batch's padding


class BoxBatch(NamedTuple):
    images: Tensor  # (B, 3, H, W), padded to one size
    objects: list[Objects]
