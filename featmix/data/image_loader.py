"""Batches of images: cropped on the device or in worker processes, and normalised on the device."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields
from itertools import accumulate, pairwise
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from featmix.data.decode import Decoding
from featmix.data.images import ArrayImages, ImageSet
from featmix.data.loader import BATCHES_AHEAD, LabelledBatch
from featmix.data.policies import Policy
from featmix.data.samples import naming_file
from featmix.data.settings import DatasetSettings
from featmix.data.threads import batches
from featmix.data.transforms import ImageView, Span, Transform, recolour
from featmix.data.workers import WorkerPool
from featmix.errors import FeatmixError
from featmix.rng import generator, seed_for
from featmix.upload import send

# Workers split a batch into jobs, so the memory in flight hardly grows with their number.
JOB_SIZE = 8

# Pixels (B, H, W, 3) and masks (B, H, W), both uint8.
Crops = tuple[Tensor, Tensor | None]
# The epoch, and each sample's index, the key of its random draws, and its placement.
CropJob = tuple[int, list[int], list[int], list[list[float]]]


def make_loader(
    images: ImageSet,
    settings: DatasetSettings,
    *,
    view: ImageView,
    mean: Sequence[float],
    std: Sequence[float],
    seed: int,
    device: torch.device | str,
    workers: int,
    masks: np.ndarray | None = None,
    has_repeats: bool = False,
) -> "ImageLoader":
    """Return the loader that suits these images.

    `masks` is (N, h, w) uint8: a small grid that is stretched over each whole image. It goes
    through the same crop, flip, policy and erasing as its image. `has_repeats` says that an epoch
    may show an image several times, each of which should then be augmented differently.
    """
    if masks is not None and (masks.ndim, len(masks), masks.dtype) != (3, len(images), np.uint8):
        raise FeatmixError(
            f"{len(images)} images need uint8 masks of shape ({len(images)}, h, w), "
            f"not {masks.dtype} of shape {masks.shape}."
        )
    transform = Transform(settings, view, seed)
    # A policy's operations are Pillow's, so they cannot run on the device.
    on_device = (
        isinstance(images, ArrayImages) and settings.crop == "pad" and not transform.has_policy
    )
    loader = DeviceLoader if on_device else WorkerLoader
    return loader(images, transform, mean, std, torch.device(device), workers, masks, has_repeats)


@dataclass(eq=False)
class ImageLoader(ABC):
    """Turns the uint8 crops of a subclass into normalised batches."""

    images: ImageSet
    transform: Transform
    mean: Sequence[float]
    std: Sequence[float]
    device: torch.device
    workers: int
    masks: np.ndarray | None
    has_repeats: bool

    def __post_init__(self) -> None:
        self.shape = _, width = self.transform.settings.image_shape
        self._mean, self._scale = map(self.upload, _mean_and_scale(self.mean, self.std, width))

    def batches(self, index_batches: Sequence[np.ndarray], epoch: int) -> Iterator[LabelledBatch]:
        if not len(index_batches):
            return
        order = np.concatenate(list(index_batches)).astype(np.int64)
        parts = [slice(*ends) for ends in pairwise(accumulate(map(len, index_batches), initial=0))]
        keys = self._draw_keys(index_batches, epoch) if self.has_repeats else order
        placements = self.transform.placements(epoch, len(self.images))[keys]
        drawn = self.transform.colours(epoch, len(self.images))
        erased = self.transform.erased(epoch, len(self.images))[keys]
        indices, labels = self.upload(order), self.upload(self.images.labels[order])
        colours = None if drawn is None else self.upload(drawn[keys])
        crops = self.crops(order, keys, placements, parts, epoch)
        for part, (pixels, masks) in zip(parts, crops, strict=True):
            x = pixels.float() if colours is None else recolour(pixels, colours[part])
            x = x.contiguous()
            x.flatten(2).sub_(self._mean).mul_(self._scale)
            if len(rows := np.flatnonzero(erased[part])):
                self.transform.erase(x, masks, rows.tolist(), keys[part][rows].tolist(), epoch)
            yield LabelledBatch(x.permute(0, 3, 1, 2), labels[part], indices[part], masks)

    def _draw_keys(self, index_batches: Sequence[np.ndarray], epoch: int) -> np.ndarray:
        """Return the number by which each sample's augmentation is drawn, in place of its index.

        The numbers follow from the batch's indices alone, so a resume in mid-epoch is exact.
        """
        draws = (generator(self.transform.seed, "repeats", epoch, *part) for part in index_batches)
        sizes = zip(draws, map(len, index_batches), strict=True)
        return np.concatenate([draw.integers(len(self.images), size=size) for draw, size in sizes])

    @abstractmethod
    def crops(
        self,
        order: np.ndarray,
        keys: np.ndarray,
        placements: np.ndarray,
        parts: list[slice],
        epoch: int,
    ) -> Iterator[Crops]:
        """For each part of `order`, yield its cropped and flipped samples on the device."""

    def close(self) -> None:  # noqa: B027
        """End the worker processes, if there are any."""

    def upload(self, array: np.ndarray) -> Tensor:
        return send(torch.from_numpy(array), self.device)


def _mean_and_scale(mean: Sequence[float], std: Sequence[float], width: int) -> np.ndarray:
    """Return (2, 3 × width). A CPU cannot vectorise over three channels, but it can over a row."""
    return np.tile([255 * np.array(mean), 1 / (255 * np.array(std))], width).astype(np.float32)


def _with_zero_border(grids: np.ndarray) -> np.ndarray:
    """Add the row and the column of zeros at which `Span.cells` points for padding."""
    return np.pad(grids, [(0, 0), (0, 1), (0, 1)] + [(0, 0)] * (grids.ndim - 3))


class DeviceLoader(ImageLoader):
    """Holds small images on the device as uint8. Padding, crop and flip are one gather a batch."""

    images: ArrayImages

    def __post_init__(self) -> None:
        super().__post_init__()
        self._stored = self.images.pixels.shape[1:3]
        self._padding = self.transform.padding(*self._stored)
        self._pixels = self._tables(self.images.pixels, self._stored)
        self._masks = None if self.masks is None else self._tables(self.masks, self.shape)

    def _tables(self, grids: np.ndarray, shape: Sequence[int]) -> list[Tensor]:
        """Return the grids, and the rows and the columns to read for every shift and flip."""

        def cells(side: int, grid: int, size: int, padding: int) -> np.ndarray:
            starts = range(-padding, padding + 1)
            spans = (Span(start, side, side, self.transform.reflects) for start in starts)
            return np.stack([span.cells(grid, size) for span in spans])

        rows, columns = map(cells, self._stored, grids.shape[1:3], shape, self._padding)
        tables = _with_zero_border(grids), rows, np.concatenate([columns, columns[:, ::-1]])
        return [torch.from_numpy(table).to(self.device) for table in tables]

    def crops(
        self,
        order: np.ndarray,
        keys: np.ndarray,
        placements: np.ndarray,
        parts: list[slice],
        epoch: int,
    ) -> Iterator[Crops]:
        shifts = [2 * padding + 1 for padding in self._padding]
        down, across, flip = (placements * (*shifts, 1)).astype(np.int64).T
        plans = self.upload(np.stack([order, down, across + shifts[1] * flip]))

        def gather(part: slice, grids: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
            indices, down, across = plans[:, part]
            return grids[indices[:, None, None], rows[down][:, :, None], columns[across][:, None]]

        for part in parts:
            pixels = gather(part, *self._pixels)
            if pixels.shape[1:3] != self.shape:
                pixels = self.transform.resize(pixels.permute(0, 3, 1, 2), self.shape)
                pixels = pixels.permute(0, 2, 3, 1)
            yield pixels, None if self._masks is None else gather(part, *self._masks)


class WorkerLoader(ImageLoader):
    """Decodes and crops images of any size in worker processes, which hand back uint8."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._fill = _CropWriter(self.images, self.transform, self.mean, self.masks)
        # Without masks, their tensor is a dummy.
        self._shapes = [(*self.shape, 3), (1, 1) if self.masks is None else self.shape]
        self._pool: WorkerPool | None = None
        self._stream = torch.cuda.Stream(self.device) if self.device.type == "cuda" else None

    def crops(
        self,
        order: np.ndarray,
        keys: np.ndarray,
        placements: np.ndarray,
        parts: list[slice],
        epoch: int,
    ) -> Iterator[Crops]:
        def job(part: slice, rows: range) -> CropJob:
            piece = slice(part.start + rows.start, part.start + rows.stop)
            return epoch, order[piece].tolist(), keys[piece].tolist(), placements[piece].tolist()

        def pieces(part: slice) -> list[range]:
            return batches(part.stop - part.start, JOB_SIZE)

        if self.workers:
            if self._pool is None or not self._pool.stop.still_active():
                jobs_ahead = BATCHES_AHEAD * max(len(pieces(part)) for part in parts)
                slot_shapes = [(JOB_SIZE, *shape) for shape in self._shapes]
                self._pool = WorkerPool(self._fill, slot_shapes, self.workers, jobs_ahead)
            done = self._pool.run(job(part, rows) for part in parts for rows in pieces(part))
        for part in parts:
            size, is_pinned = part.stop - part.start, self._stream is not None
            pixels, masks = (
                torch.empty((size, *shape), dtype=torch.uint8, pin_memory=is_pinned)
                for shape in self._shapes
            )
            if self.workers:
                for rows in pieces(part):
                    for whole, piece in zip((pixels, masks), next(done), strict=True):
                        whole.numpy()[rows.start : rows.stop] = piece.numpy()[: len(rows)]
            else:
                self._fill(job(part, range(size)), pixels, masks)
            yield self._send(pixels), None if self.masks is None else self._send(masks)

    def close(self) -> None:
        if self._pool is not None:
            self._pool.stop()
            self._pool = None

    def _send(self, tensor: Tensor) -> Tensor:
        """The host runs ahead of a GPU, so this copy overlaps the steps that are still queued."""
        if self._stream is None:
            return tensor.to(self.device)
        with torch.cuda.stream(self._stream):
            sent = tensor.to(self.device, non_blocking=True)
        compute = torch.cuda.current_stream(self.device)
        compute.wait_stream(self._stream)
        sent.record_stream(compute)
        return sent


class _CropWriter:
    """The part of a `WorkerLoader` that runs in its workers."""

    def __init__(
        self,
        images: ImageSet,
        transform: Transform,
        mean: Sequence[float],
        masks: np.ndarray | None,
    ) -> None:
        # Import it before the fork, or every worker would spend seconds on that.
        import torchvision.transforms.v2  # noqa: F401

        self.images, self.transform, self.masks = images, transform, masks
        settings, kinds = transform.settings, [False] if masks is None else [False, True]
        # The first policy is for the pixels, and the second for the masks.
        self.policies = [Policy(settings, mean, kind) for kind in kinds if transform.has_policy]

    def __call__(self, job: CropJob, pixels: Tensor, masks: Tensor) -> None:
        (epoch, indices, keys, placements), transform = job, self.transform
        for row, (index, key) in enumerate(zip(indices, keys, strict=True)):
            down, across, flip = placements[row]
            image = self.images.load(index)
            rows, columns = transform.crop(image.height, image.width, down, across, epoch, key)
            cut = transform.cut(image, rows, columns)
            pixels[row] = (cut.flip(-1) if flip else cut).permute(1, 2, 0)
            if self.masks is not None:
                grid = _with_zero_border(self.masks[index][None])[0]
                (height, width), (h, w) = self.masks.shape[1:], masks.shape[1:]
                mask = grid[rows.cells(height, h)][:, columns.cells(width, w)]
                masks.numpy()[row] = mask[:, ::-1] if flip else mask
            for policy, out in zip(self.policies, (pixels, masks), strict=False):
                seed = seed_for(transform.seed, "policy", epoch, key)
                out.numpy()[row] = policy(out.numpy()[row], seed)


@dataclass
class Preprocess:
    """Prepares a file or a PIL image as a run's test images were, as (3, H, W) float32.

    It can be pickled, so it can serve as the transform of a DataLoader with workers.
    """

    settings: DatasetSettings
    decoding: Decoding
    mean: Sequence[float]
    std: Sequence[float]

    def __post_init__(self) -> None:
        # A config's own class is assembled at run time, and cannot be pickled.
        names = [field.name for field in fields(DatasetSettings)]
        self.settings = DatasetSettings(**{name: getattr(self.settings, name) for name in names})

    def __call__(self, image: str | Path | Image.Image) -> Tensor:
        with naming_file(image):
            if isinstance(image, Image.Image):
                rgb = self.decoding.convert(image.copy())
            else:
                with Path(image).expanduser().open("rb") as file:
                    rgb = self.decoding(file)
        transform = Transform(self.settings, "test", seed=0)
        pixels = transform.cut(rgb, *transform.crop(rgb.height, rgb.width, 0, 0, epoch=0, index=0))
        x = pixels.permute(1, 2, 0).float().contiguous()
        mean, scale = torch.from_numpy(_mean_and_scale(self.mean, self.std, x.shape[1]))
        x.flatten(1).sub_(mean).mul_(scale)
        return x.permute(2, 0, 1)
