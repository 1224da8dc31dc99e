"""Noise in the layouts of CIFAR-100 and ImageNet, for benchmarks."""

from pathlib import Path

import numpy as np
from PIL import Image

CLASSES, CIFAR_PIXELS = 100, 3 * 32 * 32


def write_cifar(folder: Path, images: int) -> str:
    folder = folder / "cifar-100-binary"
    folder.mkdir()
    for name, count in (("train", images), ("test", CLASSES)):
        labels = np.arange(count) % CLASSES
        pixels = np.random.default_rng(count).integers(256, size=(count, CIFAR_PIXELS))
        records = np.column_stack([labels // 5, labels, pixels]).astype(np.uint8)
        (folder / f"{name}.bin").write_bytes(records.tobytes())
    return str(folder)


def write_imagenet(folder: Path, images: int) -> str:
    """Links to JPEGs of ImageNet's usual size, in pixels and in bytes.

    Each split has a picture of its own, since copies of a training image are not scored.
    """
    generator = np.random.default_rng(0)
    for split, count in (("train", images), ("val", min(images, CLASSES))):
        noise = generator.integers(256, size=(190, 250, 3), dtype=np.uint8)
        image = folder / f"{split}.jpg"
        Image.fromarray(noise).resize((500, 375)).save(image, quality=85)
        for number in range(count):
            place = folder / "imagenet" / split / f"n{number % CLASSES:08}"
            place.mkdir(parents=True, exist_ok=True)
            (place / f"{number}.JPEG").hardlink_to(image)
    return str(folder / "imagenet")
