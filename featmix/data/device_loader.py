"""Small images, held on the device as uint8. Padding, crop and flip are one gather a batch."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from featmix.data.array_images import ArrayImages
from featmix.data.batch import Crops, Loader, with_zero_border
from featmix.data.transforms import Span, Transform, resize


class DeviceLoader(Loader):
    def __init__(
        self,
        images: ArrayImages,
        transform: Transform,
        mean: Sequence[float],
        std: Sequence[float],
        device: torch.device,
        masks: np.ndarray | None,
    ) -> None:
        super().__init__(images, transform, mean, std, device)
        stored = images.pixels.shape[1:3]
        self._shifts = [2 * padding + 1 for padding in transform.padding(*stored)]
        self._pixels = _ShiftedGrids(images.pixels, stored, stored, transform, device)
        self._masks = (
            None if masks is None else _ShiftedGrids(masks, stored, self.shape, transform, device)
        )

    def crops(
        self, order: np.ndarray, placements: np.ndarray, parts: list[slice], epoch: int
    ) -> Iterator[Crops]:
        down, across, flip = (placements * (*self._shifts, 1)).astype(np.int64).T
        plans = self.upload(np.stack([order, down, across + self._shifts[1] * flip]))
        for part in parts:
            plan = plans[:, part]
            pixels = self._pixels.gather(*plan)
            if pixels.shape[1:3] != self.shape:
                interpolation = self.transform.settings.interpolation
                pixels = resize(pixels.permute(0, 3, 1, 2), self.shape, interpolation)
                pixels = pixels.permute(0, 2, 3, 1)
            yield pixels, None if self._masks is None else self._masks.gather(*plan)


class _ShiftedGrids:
    """Images or masks, with the rows and the columns to read for every shift and flip."""

    def __init__(
        self,
        grids: np.ndarray,
        stored: Sequence[int],
        shown: Sequence[int],
        transform: Transform,
        device: torch.device,
    ) -> None:
        def cells(side: int, grid: int, size: int, padding: int) -> np.ndarray:
            spans = (
                Span(at, side, side, transform.reflects) for at in range(-padding, padding + 1)
            )
            return np.stack([span.cells(grid, size) for span in spans])

        rows, columns = map(cells, stored, grids.shape[1:3], shown, transform.padding(*stored))
        self.grids = torch.from_numpy(with_zero_border(grids)).to(device)
        self.rows = torch.from_numpy(rows).to(device)
        self.columns = torch.from_numpy(np.concatenate([columns, columns[:, ::-1]])).to(device)

    def gather(self, indices: Tensor, down: Tensor, across: Tensor) -> Tensor:
        rows, columns = self.rows[down], self.columns[across]
        return self.grids[indices[:, None, None], rows[:, :, None], columns[:, None, :]]
