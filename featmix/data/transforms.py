"""Which part of an image a sample shows, and in which colours.

Draws are tables with a row for each sample of the set, so they depend on the seed, the epoch and
the sample alone, and both loaders give a sample the same crop.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from featmix.data.settings import DatasetSettings
from featmix.rng import generator

View = Literal["train", "test", "whole"]

# torchvision's RandomResizedCrop.
RATIO_RANGE = (3 / 4, 4 / 3)
ATTEMPTS = 10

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
        """For each of `size` output pixels, the cell under its centre, of `grid` cells that are
        stretched over the whole image. Constant padding gets the index `grid`."""
        centres = 2 * size * self.start + (2 * np.arange(size) + 1) * self.length
        end = 2 * size * self.total
        if self.reflect:
            # About the centres of the first and the last pixel, which lie `size` from the ends.
            apart = max(end - 2 * size, 1)
            mirrored = size + abs((centres - size + apart) % (2 * apart) - apart)
            centres = np.where((centres < 0) | (centres >= end), mirrored.clip(0, end - 1), centres)
        cells = centres * grid // end
        return np.where((cells >= 0) & (cells < grid), cells, grid)


@dataclass(frozen=True)
class Transform:
    settings: DatasetSettings
    view: View
    seed: int

    def placements(self, epoch: int, count: int) -> np.ndarray:
        """(count, 3): a crop's place down and across, each in [0, 1), and 1 for a flip."""
        if self.view != "train":
            return np.zeros((count, 3))
        draws = generator(self.seed, "crop", epoch).random((count, 3))
        draws[:, 2] = (draws[:, 2] < 0.5) & self.settings.flip
        return draws

    def colours(self, epoch: int, count: int) -> np.ndarray | None:
        """(count, 6): factors of brightness, contrast and saturation, and the lighting's shift of
        R, G and B out of 255. None where colours stay as they are."""
        jitter, lighting = self.settings.color_jitter, self.settings.lighting
        if self.view != "train" or not (jitter or lighting):
            return None
        factors = generator(self.seed, "jitter", epoch).uniform(1 - jitter, 1 + jitter, (count, 3))
        alpha = generator(self.seed, "lighting", epoch).normal(0, lighting, (count, 3))
        shifts = 255 * np.einsum("nk,ck->nc", alpha * EIGENVALUES, EIGENVECTORS)
        return np.concatenate([factors, shifts], axis=1, dtype=np.float32)

    def erased(self, epoch: int, count: int) -> np.ndarray:
        """(count,) bool: the samples that get random erasing."""
        if self.view != "train" or not self.settings.random_erasing:
            return np.zeros(count, dtype=bool)
        return generator(self.seed, "erased", epoch).random(count) < self.settings.random_erasing

    def padding(self, height: int, width: int) -> tuple[int, int]:
        """Down and across, in the image's pixels. One that will be shrunk gets more, to move as
        far."""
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
        """The rows and the columns that a sample shows."""
        h, w = self.settings.image_shape
        if self.cuts_window:
            height, width = self._resized(height, width)
            if self.view == "test":
                return _centred(h, height), _centred(w, width)
            return _placed(h, height, down), _placed(w, width, across)
        if (self.view, self.settings.crop) == ("train", "resized"):
            draws = generator(self.seed, "crop shape", epoch, index)
            # About the input's own shape, so that training stretches images no more than usual.
            ratios = [ratio * (w / h) for ratio in RATIO_RANGE]
            scale = self.settings.crop_scale
            return _random_resized_crop(height, width, down, across, scale, ratios, draws)
        above, beside = self.padding(height, width)
        rows, columns = _placed(height, height, down, above), _placed(width, width, across, beside)
        return rows._replace(reflect=self.reflects), columns._replace(reflect=self.reflects)

    def _resized(self, height: int, width: int) -> tuple[int, int]:
        """The least size that covers the input's, enlarged by 1 / `crop_fraction`."""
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


def resize(pixels: Tensor, shape: Sequence[int], interpolation: str) -> Tensor:
    """(..., 3, H, W) uint8, resampled as Pillow does it."""
    # torchvision takes seconds to import, and CIFAR at its own size does without it.
    from torchvision.transforms.v2 import InterpolationMode, functional

    mode = InterpolationMode("nearest-exact" if interpolation == "nearest" else interpolation)
    return functional.resize(pixels, list(shape), mode)


def recolour(pixels: Tensor, colours: Tensor) -> Tensor:
    """The jitter and lighting of CutMix's ImageNet recipe, from (B, H, W, 3) uint8 to float32.

    Brightness scales x, contrast its distance from the mean grey, and saturation its distance from
    its own grey. The recipe clips nothing, so the three commute, and its random order is not drawn.
    """
    brightness, contrast, saturation = colours[:, :3, None, None, None].unbind(1)
    x = pixels.float()
    # Whole-number sums, so that a sample's mean does not depend on its batch.
    sums = pixels.sum((1, 2), keepdim=True, dtype=torch.int64)
    grey, mean_grey = _grey(x), _grey(sums.float() / (x.shape[1] * x.shape[2]))
    x.sub_(grey).mul_(saturation).add_(grey)
    x.sub_(mean_grey).mul_(contrast).add_(mean_grey)
    return x.mul_(brightness).add_(colours[:, None, None, 3:])


def _grey(x: Tensor) -> Tensor:
    red, green, blue = x.split(1, dim=-1)
    return LUMA[0] * red + LUMA[1] * green + LUMA[2] * blue
