"""What a loader delivers, and the part of the work that image loaders do on the device."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from featmix.data.erasing import erase
from featmix.data.image_set import ImageSet
from featmix.data.transforms import Transform, recolour
from featmix.upload import send

# Pixels (B, H, W, 3) and masks (B, H, W), both uint8.
Crops = tuple[Tensor, Tensor | None]


class Batch(NamedTuple):
    """All on the device."""

    images: Tensor  # (B, 3, H, W) float32, normalised, channels-last; or any other input (B, ...)
    labels: Tensor  # (B,) int64
    indices: Tensor  # (B,) int64
    masks: Tensor | None = None  # (B, H, W) uint8


class BatchSource(Protocol):
    def batches(self, index_batches: Sequence[np.ndarray], epoch: int) -> Iterator[Any]:
        """The caller may abandon the iterator. A new call ends the one before."""

    def close(self) -> None:
        """End the workers, if any. They start again when needed."""


class Loader(ABC):
    """Crops of images, all of one shape."""

    def __init__(
        self,
        images: ImageSet,
        transform: Transform,
        mean: Sequence[float],
        std: Sequence[float],
        device: torch.device,
    ) -> None:
        self.images = images
        self.transform = transform
        self.device = device
        self.shape = _, width = transform.settings.image_shape
        # Repeated along a row: a CPU cannot vectorise over three channels.
        self._mean = self.upload(np.tile(255 * np.array(mean), width).astype(np.float32))
        self._scale = self.upload(np.tile(1 / (255 * np.array(std)), width).astype(np.float32))

    def batches(self, index_batches: Sequence[np.ndarray], epoch: int) -> Iterator[Batch]:
        if not len(index_batches):
            return
        order = np.concatenate(list(index_batches)).astype(np.int64)
        parts = [slice(*ends) for ends in pairwise(accumulate(map(len, index_batches), initial=0))]
        placements = self.transform.placements(epoch, len(self.images))[order]
        drawn = self.transform.colours(epoch, len(self.images))
        erased = self.transform.erased(epoch, len(self.images))[order]
        indices, labels = self.upload(order), self.upload(self.images.labels[order])
        colours = None if drawn is None else self.upload(drawn[order])
        crops = self.crops(order, placements, parts, epoch)
        for part, (pixels, masks) in zip(parts, crops, strict=True):
            x = pixels.float() if colours is None else recolour(pixels, colours[part])
            x = x.contiguous()
            x.flatten(2).sub_(self._mean).mul_(self._scale)
            if len(rows := np.flatnonzero(erased[part])):
                samples = zip(rows.tolist(), order[part][rows].tolist(), strict=True)
                erase(x, masks, samples, self.transform, epoch)
            yield Batch(x.permute(0, 3, 1, 2), labels[part], indices[part], masks)

    @abstractmethod
    def crops(
        self, order: np.ndarray, placements: np.ndarray, parts: list[slice], epoch: int
    ) -> Iterator[Crops]:
        """For each part of `order`, its cropped and flipped samples on the device."""

    def close(self) -> None:  # noqa: B027
        """For loaders with worker processes."""

    def upload(self, array: np.ndarray) -> Tensor:
        return send(torch.from_numpy(array), self.device)


def with_zero_border(grids: np.ndarray) -> np.ndarray:
    """(N, H, W, …) to (N, H + 1, W + 1, …): the zeros at which `Span.cells` points for padding."""
    return np.pad(grids, [(0, 0), (0, 1), (0, 1)] + [(0, 0)] * (grids.ndim - 3))
