"""Whole images with their boxes: resized, flipped, and padded to one size a batch."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from PIL import Image

from featmix.data.thread_loader import ThreadLoader
from featmix.rng import generator
from featmix.tasks.detection import VocSettings
from featmix.tasks.detection.batch import BoxBatch, Objects
from featmix.tasks.detection.samples import BoxedImages, Boxes

# The usual 800 and 1,333 pixels.
LONG_SIDE = 5 / 3
# The feature pyramid halves its maps five times.
SIDE_MULTIPLE = 32

Sample = tuple[np.ndarray, Boxes]


class BoxLoader(ThreadLoader[Sample]):
    def __init__(
        self,
        images: BoxedImages,
        settings: VocSettings,
        *,
        view: str,
        mean: Sequence[float],
        std: Sequence[float],
        seed: int,
        device: torch.device,
        workers: int,
    ) -> None:
        super().__init__(images, device, workers)
        self.images, self.settings, self.view, self.seed = images, settings, view, seed
        self._mean, self._std = (255 * torch.tensor(each, device=device) for each in (mean, std))

    def make(self, index: int, epoch: int) -> Sample:
        image, boxes, settings = self.images.load(index), self.images.boxes[index], self.settings
        short, flip = float(settings.image_size), False
        if self.view == "train":
            draws = generator(self.seed, "crop", epoch, index)
            short *= draws.uniform(settings.smallest_scale, 1)
            flip = settings.flip and draws.random() < 0.5
        scale = min(short / min(image.size), LONG_SIDE * settings.image_size / max(image.size))
        width, height = (max(1, round(side * scale)) for side in image.size)
        image = image.resize((width, height), Image.Resampling.BILINEAR)
        if flip:
            left, top, right, bottom = boxes.corners.T
            boxes = boxes._replace(corners=np.column_stack([1 - right, top, 1 - left, bottom]))
            image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
        return np.array(image), boxes

    def collate(self, samples: list[Sample], indices: np.ndarray) -> BoxBatch:
        largest = np.max([pixels.shape[:2] for pixels, _ in samples], axis=0)
        padded = [math.ceil(side / SIDE_MULTIPLE) * SIDE_MULTIPLE for side in largest]
        images = torch.zeros(len(samples), *padded, 3, device=self.device)
        objects = []
        for image, (pixels, boxes) in zip(images, samples, strict=True):
            height, width, _ = pixels.shape
            image[:height, :width] = (self.upload(pixels) - self._mean) / self._std
            corners = (boxes.corners * (width, height, width, height)).astype(np.float32)
            on_device = map(self.upload, (corners, boxes.classes, boxes.difficult))
            objects.append(Objects._make([*on_device, (height, width)]))
        return BoxBatch(images.permute(0, 3, 1, 2), objects)
