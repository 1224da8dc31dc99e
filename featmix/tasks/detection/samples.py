"""Images with the boxes of their objects."""

import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from featmix.data.decode import UnreadableImage, stored_size
from featmix.data.file_images import FileImages
from featmix.data.image_set import ImageSet
from featmix.data.survey import Finding

# Of a resized copy's sides, in pixels.
ROUNDING = 1.5


class Boxes(NamedTuple):
    """One image's annotation."""

    corners: np.ndarray  # (K, 4) left, top, right, bottom, as fractions of the image's sides
    classes: np.ndarray  # (K,) int64
    difficult: np.ndarray  # (K,) bool
    size: tuple[int, int]  # the width and height that were annotated
    image: Path

    def main_class(self) -> int:
        """That of the largest object."""
        areas = (self.corners[:, 2:] - self.corners[:, :2]).prod(1)
        return int(self.classes[areas.argmax()]) if len(areas) else 0

    def fits(self, width: int, height: int) -> bool:
        """Whether an image has the proportions that were annotated."""
        return abs(width * self.size[1] - height * self.size[0]) <= ROUNDING * max(self.size)


def drawn_as_stored(files: FileImages, boxes: Sequence[Boxes]) -> bool:
    """Whether the labelling tool ignored EXIF orientation, as the sizes that it wrote tell."""
    sideways = [(boxes[at], stored_size(files.path(at))) for at in files.having(Finding.SIDEWAYS)]
    return any(each.fits(*size) and not each.fits(*size[::-1]) for each, size in sideways)


class BoxedImages(ImageSet):
    on_disk = True

    def __init__(self, images: ImageSet, boxes: Sequence[Boxes]) -> None:
        self.images, self.boxes = images, list(boxes)
        self.labels = np.array([each.main_class() for each in boxes], dtype=np.int64)

    def name(self, index: int) -> str:
        return self.images.name(index)

    def load(self, index: int) -> Image.Image:
        """A resized copy keeps its boxes. One that is cropped, padded or turned does not."""
        image, boxes = self.images.load(index), self.boxes[index]
        width, height = boxes.size
        if not boxes.fits(*image.size):
            raise UnreadableImage.at(
                boxes.image,
                f"it is {image.width} × {image.height} pixels, but its boxes were drawn on "
                f"{width} × {height}",
            )
        return image

    def subset(self, indices: np.ndarray) -> "BoxedImages":
        return BoxedImages(self.images.subset(indices), [self.boxes[index] for index in indices])

    def fingerprint(self) -> str:
        digest = hashlib.sha256(self.images.fingerprint().encode())
        for each in self.boxes:
            table = np.column_stack([each.corners, each.classes, each.difficult])
            digest.update(table.astype("<f8").tobytes() + b";")
        return digest.hexdigest()[:16]

    def present_classes(self) -> np.ndarray:
        return np.unique(np.concatenate([self.labels[:0], *(each.classes for each in self.boxes)]))

    def files(self) -> list[FileImages]:
        return self.images.files()

    def require_files(self) -> None:
        self.images.require_files()
