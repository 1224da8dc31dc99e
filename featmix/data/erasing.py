"""Random erasing (Zhong et al., 2020) with timm's ranges and modes, on normalised batches."""

import math
from collections.abc import Iterable, Iterator

import numpy as np
import torch
from torch import Tensor

from featmix.data.transforms import ATTEMPTS, Transform
from featmix.rng import generator
from featmix.upload import send

AREA_RANGE = (0.02, 1 / 3)
LOG_RATIO_RANGE = (math.log(0.3), -math.log(0.3))

# A batch's row, a box's rows and columns.
Place = tuple[int, slice, slice]


def erase(
    x: Tensor,
    masks: Tensor | None,
    samples: Iterable[tuple[int, int]],
    transform: Transform,
    epoch: int,
) -> None:
    """Fill one box of each of `samples`, given as (row in the batch, index in the set).

    `x` is (B, H, W, 3). It and `masks` change in place: an erased pixel shows no attribute.
    """
    patches = list(_patches(samples, transform, epoch))
    if not patches:
        return
    # Drawn on the host and sent as one tensor, so that every device gets the same noise.
    values = np.concatenate([fill.ravel() for _, fill in patches])
    sent = send(torch.from_numpy(values), x.device).split([fill.size for _, fill in patches])
    for (place, fill), part in zip(patches, sent, strict=True):
        x[place] = part.view(fill.shape)
        if masks is not None:
            masks[place].zero_()


def _patches(
    samples: Iterable[tuple[int, int]], transform: Transform, epoch: int
) -> Iterator[tuple[Place, np.ndarray]]:
    (height, width), mode = transform.settings.image_shape, transform.settings.erasing_mode
    for row, index in samples:
        draws = generator(transform.seed, "erased box", epoch, index)
        if (sides := _sides(height, width, draws)) is None:
            continue
        h, w = sides
        top, left = int(draws.integers(height - h + 1)), int(draws.integers(width - w + 1))
        fill = draws.standard_normal((h, w, 3) if mode == "pixel" else 3, np.float32)
        place = (row, slice(top, top + h), slice(left, left + w))
        yield place, np.zeros_like(fill) if mode == "const" else fill


def _sides(height: int, width: int, draws: np.random.Generator) -> tuple[int, int] | None:
    """A box's height and width; None if no attempt fits."""
    for _ in range(ATTEMPTS):
        area = height * width * draws.uniform(*AREA_RANGE)
        ratio = math.exp(draws.uniform(*LOG_RATIO_RANGE))
        h, w = round(math.sqrt(area * ratio)), round(math.sqrt(area / ratio))
        if h < height and w < width:
            return h, w
    return None
