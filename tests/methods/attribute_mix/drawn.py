"""Drawn images whose parts are known: two squares, in colours that only their class has."""

import numpy as np
from PIL import Image

SIDE, PART = 32, 8
COLOURS = {"a": ("red", "cyan"), "b": ("lime", "magenta"), "c": ("blue", "yellow")}


def drawing(name, generator):
    """An image of that class on grey noise, and a map with 1 and 2 on its parts."""
    image = Image.fromarray(generator.integers(112, 144, (SIDE, SIDE, 3), dtype=np.uint8))
    parts = np.zeros((SIDE, SIDE), dtype=np.uint8)
    while True:
        corners = generator.integers(SIDE - PART + 1, size=(2, 2))
        if np.abs(corners[0] - corners[1]).max() >= 2 * PART:
            break
    for number, (colour, (top, left)) in enumerate(zip(COLOURS[name], corners, strict=True), 1):
        image.paste(colour, (left, top, left + PART, top + PART))
        parts[top : top + PART, left : left + PART] = number
    return image, parts


def write_dataset(root, each):
    """Returns each training file's map of parts."""
    generator, parts = np.random.default_rng(0), {}
    for split, count in (("test", 2), ("train", each)):
        for name in COLOURS:
            (root / split / name).mkdir(parents=True)
            for number in range(count):
                image, parts[f"{name}/{number}.png"] = drawing(name, generator)
                image.save(root / split / name / f"{number}.png")
    return parts


def settings(root):
    return (
        "dataset=folder",
        f"dataset.root={root}",
        f"dataset.image_size={SIDE}",
        "dataset.crop=pad",
        "backbone=resnet20",
        "backbone.depth=8",
        "backbone.pretrained=false",
        "aug=attribute_mix",
        "aug.attribute_mix.k=2",
        "mining.lr=0.05",
        "train.epochs=1",
        "runtime.device=cpu",
    )
