"""Which part of an image a sample shows, and in which colours.

Most draws are tables with a row for each sample of the set. So they depend only on the seed, the
epoch and the sample, and both image loaders give a sample the same crop.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from featmix.data.settings import DatasetSettings
from featmix.rng import generator
from featmix.upload import send

# "whole" shows the entire image, squashed to the input's shape.
ImageView = Literal["train", "test", "whole"]

# These are the values of torchvision's RandomResizedCrop.
RATIO_RANGE = (3 / 4, 4 / 3)
ATTEMPTS = 10
# These are the ranges of timm's random erasing.
ERASED_AREA = (0.02, 1 / 3)
ERASED_LOG_RATIO = (math.log(0.3), -math.log(0.3))
# If the resized image would be this many times its window, resampling only the window is faster.
MAX_WASTE = 6

LUMA = (0.299, 0.587, 0.114)
# The principal components of ImageNet's colours, one a column (Krizhevsky et al., 2012).
EIGENVALUES = np.array([0.2175, 0.0188, 0.0045])
EIGENVECTORS = np.array(
    [[-0.5675, 0.7192, 0.4009], [-0.5808, -0.0045, -0.8140], [-0.5836, -0.6948, 0.4203]]
)


class Span(NamedTuple):
    """One axis of a crop: `length` pixels from `start`, of the image scaled to `total` pixels."""

    start: int
    length: int
    total: int
    reflect: bool = False  # whether padding mirrors the image, as numpy's and torchvision's does

    def cells(self, grid: int, size: int) -> np.ndarray:
        """Return the cell under the centre of each of `size` output pixels.

        The `grid` cells are stretched over the whole image. Constant padding gets the index `grid`.
        """
        centres = 2 * size * self.start + (2 * np.arange(size) + 1) * self.length
        end = 2 * size * self.total
        if self.reflect:
            # Mirror about the centres of the first and last pixel, which lie `size` from the ends.
            apart = max(end - 2 * size, 1)
            mirrored = size + abs((centres - size + apart) % (2 * apart) - apart)
            centres = np.where((centres < 0) | (centres >= end), mirrored.clip(0, end - 1), centres)
        cells = centres * grid // end
        return np.where((cells >= 0) & (cells < grid), cells, grid)


@dataclass(frozen=True)
class Transform:
    settings: DatasetSettings
    view: ImageView
    seed: int

    def placements(self, epoch: int, count: int) -> np.ndarray:
        """Return (count, 3): a crop's place down and across, each in [0, 1), and 1 for a flip."""
        if self.view != "train":
            return np.zeros((count, 3))
        draws = generator(self.seed, "crop", epoch).random((count, 3))
        draws[:, 2] = (draws[:, 2] < 0.5) & self.settings.flip
        return draws

    def colours(self, epoch: int, count: int) -> np.ndarray | None:
        """Return (count, 6) for `recolour`, or None if the colours stay as they are.

        A row has the factors of brightness, contrast and saturation, and the shifts of R, G and B.
        """
        jitter, lighting = self.settings.color_jitter, self.settings.lighting
        if self.view != "train" or not (jitter or lighting):
            return None
        factors = generator(self.seed, "jitter", epoch).uniform(1 - jitter, 1 + jitter, (count, 3))
        alpha = generator(self.seed, "lighting", epoch).normal(0, lighting, (count, 3))
        shifts = 255 * np.einsum("nk,ck->nc", alpha * EIGENVALUES, EIGENVECTORS)
        return np.concatenate([factors, shifts], axis=1, dtype=np.float32)

    def erased(self, epoch: int, count: int) -> np.ndarray:
        """Return (count,) bool: the samples that get random erasing."""
        if self.view != "train" or not self.settings.random_erasing:
            return np.zeros(count, dtype=bool)
        return generator(self.seed, "erased", epoch).random(count) < self.settings.random_erasing

    def padding(self, height: int, width: int) -> tuple[int, int]:
        """Return the padding down and across. An image that will be shrunk gets more of it."""
        if (self.view, self.settings.crop) != ("train", "pad"):
            return 0, 0
        sides = zip((height, width), self.settings.image_shape, strict=True)
        down, across = (round(self.settings.padding * max(1, side / size)) for side, size in sides)
        return down, across

    @property
    def reflects(self) -> bool:
        padded = (self.view, self.settings.crop) == ("train", "pad")
        return padded and self.settings.padding_mode == "reflect"

    @property
    def has_policy(self) -> bool:
        return self.view == "train" and self.settings.auto_augment is not None

    @property
    def cuts_window(self) -> bool:
        """Whether the image is resized and then cropped, and not the other way round."""
        return (self.view, self.settings.crop) in {
            ("train", "window"),
            ("test", "window"),
            ("test", "resized"),
        }

    def crop(
        self, height: int, width: int, down: float, across: float, epoch: int, index: int
    ) -> tuple[Span, Span]:
        """Return the rows and the columns that a sample shows."""
        h, w = self.settings.image_shape
        if self.cuts_window:
            height, width = self._resized(height, width)
            if self.view == "test":
                return _centred(h, height), _centred(w, width)
            return _placed(h, height, down), _placed(w, width, across)
        if (self.view, self.settings.crop) == ("train", "resized"):
            draws = generator(self.seed, "crop shape", epoch, index)
            # The ratios follow the input's shape, so that images are stretched no more than usual.
            ratios = [ratio * (w / h) for ratio in RATIO_RANGE]
            scale = self.settings.crop_scale
            return _random_resized_crop(height, width, down, across, scale, ratios, draws)
        above, beside = self.padding(height, width)
        rows, columns = _placed(height, height, down, above), _placed(width, width, across, beside)
        return rows._replace(reflect=self.reflects), columns._replace(reflect=self.reflects)

    def cut(self, image: Image.Image, rows: Span, columns: Span) -> Tensor:
        """Return the crop at the input's size, as (3, H, W) uint8."""
        shape = h, w = self.settings.image_shape
        top, left = rows.start, columns.start
        bottom, right = top + rows.length, left + columns.length
        if self.reflects:
            down, across = (span.cells(span.total, span.length) for span in (rows, columns))
            return self.resize(_tensor(np.asarray(image).take(down, 0).take(across, 1)), shape)
        if not self.cuts_window:
            # Pillow fills what lies outside the image with zeros.
            return self.resize(_tensor(image.crop((left, top, right, bottom))), shape)
        if rows.total * columns.total <= MAX_WASTE * h * w:
            resized = self.resize(_tensor(image), (rows.total, columns.total))
            return resized[:, top:bottom, left:right]
        box = (
            left * image.width / columns.total,
            top * image.height / rows.total,
            right * image.width / columns.total,
            bottom * image.height / rows.total,
        )
        resampling = Image.Resampling[self.settings.interpolation.upper()]
        return _tensor(image.resize((w, h), resampling, box))

    def resize(self, pixels: Tensor, shape: Sequence[int]) -> Tensor:
        """Resample (..., 3, H, W) uint8 as Pillow does."""
        # torchvision takes seconds to import, and CIFAR at its own size does not need it.
        from torchvision.transforms.v2 import InterpolationMode, functional

        mode = self.settings.interpolation.replace("nearest", "nearest-exact")
        return functional.resize(pixels, list(shape), InterpolationMode(mode))

    def erase(
        self, x: Tensor, masks: Tensor | None, rows: list[int], indices: list[int], epoch: int
    ) -> None:
        """Apply random erasing (Zhong et al., 2020) in place to a normalised (B, H, W, 3) batch.

        The `rows` of the batch are the samples `indices` of the set. An erased pixel's mask is 0.
        """
        (height, width), mode = self.settings.image_shape, self.settings.erasing_mode
        boxes, fills = [], []
        for row, index in zip(rows, indices, strict=True):
            draws = generator(self.seed, "erased box", epoch, index)
            if sides := _erased_sides(height, width, draws):
                h, w = sides
                top, left = int(draws.integers(height - h + 1)), int(draws.integers(width - w + 1))
                boxes.append((row, slice(top, top + h), slice(left, left + w)))
                fill = draws.standard_normal((h, w, 3) if mode == "pixel" else 3, np.float32)
                fills.append(np.zeros_like(fill) if mode == "const" else fill)
        if not boxes:
            return
        # The noise is drawn on the host and sent as one tensor, so every device gets the same.
        values = torch.from_numpy(np.concatenate([fill.ravel() for fill in fills]))
        sent = send(values, x.device).split([fill.size for fill in fills])
        for box, fill, part in zip(boxes, fills, sent, strict=True):
            x[box] = part.view(fill.shape)
            if masks is not None:
                masks[box].zero_()

    def _resized(self, height: int, width: int) -> tuple[int, int]:
        """Return the least size that covers the input's, enlarged by 1 / `crop_fraction`."""
        h, w = (round(side / self.settings.crop_fraction) for side in self.settings.image_shape)
        if self.settings.squash:
            return h, w
        return max(h, w * height // width), max(w, h * width // height)


def _placed(length: int, total: int, place: float, padding: int = 0) -> Span:
    return Span(int(place * (total + 2 * padding - length + 1)) - padding, length, total)


def _centred(length: int, total: int) -> Span:
    return Span(round((total - length) / 2), length, total)


def _random_resized_crop(
    height: int,
    width: int,
    down: float,
    across: float,
    scale: Sequence[float],
    ratios: Sequence[float],
    draws: np.random.Generator,
) -> tuple[Span, Span]:
    narrowest, widest = ratios
    for _ in range(ATTEMPTS):
        area = height * width * draws.uniform(scale[0], scale[1])
        ratio = math.exp(draws.uniform(math.log(narrowest), math.log(widest)))
        h, w = round(math.sqrt(area / ratio)), round(math.sqrt(area * ratio))
        if 0 < h <= height and 0 < w <= width:
            return _placed(h, height, down), _placed(w, width, across)
    h = min(height, max(1, round(width / narrowest)))
    w = min(width, max(1, round(height * widest)))
    return Span((height - h) // 2, h, height), Span((width - w) // 2, w, width)


def _erased_sides(height: int, width: int, draws: np.random.Generator) -> tuple[int, int] | None:
    """Return a box's height and width, or None if no attempt fits."""
    for _ in range(ATTEMPTS):
        area = height * width * draws.uniform(*ERASED_AREA)
        ratio = math.exp(draws.uniform(*ERASED_LOG_RATIO))
        h, w = round(math.sqrt(area * ratio)), round(math.sqrt(area / ratio))
        if h < height and w < width:
            return h, w
    return None


def _tensor(image: Image.Image | np.ndarray) -> Tensor:
    return torch.from_numpy(np.array(image)).permute(2, 0, 1)


def recolour(pixels: Tensor, colours: Tensor) -> Tensor:
    """Apply the jitter and lighting of CutMix's ImageNet recipe to (B, H, W, 3) uint8.

    Brightness scales x, contrast its distance from the mean grey, and saturation its distance from
    its own grey. The recipe clips nothing, so the three commute, and its random order is not drawn.
    """
    brightness, contrast, saturation = colours[:, :3, None, None, None].unbind(1)
    x = pixels.float()
    # The sums are whole numbers, so that a sample's mean does not depend on its batch.
    sums = pixels.sum((1, 2), keepdim=True, dtype=torch.int64)
    grey, mean_grey = _grey(x), _grey(sums.float() / (x.shape[1] * x.shape[2]))
    x.sub_(grey).mul_(saturation).add_(grey)
    x.sub_(mean_grey).mul_(contrast).add_(mean_grey)
    return x.mul_(brightness).add_(colours[:, None, None, 3:])


def _grey(x: Tensor) -> Tensor:
    red, green, blue = x.split(1, dim=-1)
    return LUMA[0] * red + LUMA[1] * green + LUMA[2] * blue
