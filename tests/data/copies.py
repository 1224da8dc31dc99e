"""Tiny copies of each dataset. An image's grey level tells its class, so labels can be checked."""

import hashlib
import os
import pickle
from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import Image

from featmix.config.options import default_config
from featmix.data.catalog import open_dataset
from featmix.datasets.cifar import CLASSES

SHADE_STEP = 20
BIRDS = ("001.Albatross", "002.Auklet", "003.Blackbird")
VARIANTS = ("707-320", "Cessna 172", "F/A-18")
WNIDS = ("n01440764", "n02102040", "n03888257")

# How people's editors and tools save one and the same list.
RESAVED = {
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "cr": lambda text: text.replace("\n", "\r"),
    "byte-order mark": lambda text: "\ufeff" + text,
    "blank lines": lambda text: "\n" + text.replace("\n", "\n \n"),
    "tabs": lambda text: text.replace(" ", "\t"),
    "padding": lambda text: text.replace(" ", "  ").replace("\n", " \n "),
    "no last newline": lambda text: text.rstrip("\n"),
}


def opened(name, root, for_scoring=False, classes=None, **settings):
    settings = replace(default_config().dataset, name=name, root=str(root), **settings)
    return open_dataset(settings, for_scoring, classes)


def write_image(path, label=0, size=(8, 6)):
    path.parent.mkdir(parents=True, exist_ok=True)
    image = Image.new("RGB", size, (SHADE_STEP * label,) * 3)
    # Its last pixel depends on its name, so that no image is a copy of another.
    mark = hashlib.sha256(os.fsencode("/".join(path.parts[-3:]))).digest()[:3]
    image.putpixel((size[0] - 1, size[1] - 1), tuple(mark))
    image.save(path, "PNG", compress_level=0)
    return path


def shades(images):
    return [images.load(index).getpixel((0, 0))[0] // SHADE_STEP for index in range(len(images))]


def names(images):
    return [images.name(index) for index in range(len(images))]


def assert_labels_match_images(dataset):
    for images in dataset.splits().values():
        assert images.labels.tolist() == shades(images)


def write_lines(path, lines):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(f"{line}\n" for line in lines))


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new, 1))


def resave(paths, how):
    for path in paths:
        path.write_bytes(RESAVED[how](path.read_text()).encode())


def litter(root):
    """What macOS, Windows, Jupyter and a NAS leave in every folder."""
    for folder in [root, *(path for path in root.rglob("*") if path.is_dir())]:
        for name in ("._a.jpg", ".DS_Store", "Thumbs.db", "a.jpg:Zone.Identifier", "README.txt"):
            (folder / name).write_bytes(b"\0\5\26\7")
        for name in (".ipynb_checkpoints", "__MACOSX", "@eaDir"):
            write_image(folder / name / "a.jpg")


def settle(root):
    """Date the folders back, since a tree that has just changed is not cached."""
    for folder, _, _ in os.walk(root):
        os.utime(folder, (1e9, 1e9))


def snapshot(root):
    return {path: path.is_file() and path.read_bytes() for path in root.rglob("*")}


def class_folders(root, classes, each=2, size=(8, 6)):
    for label, name in enumerate(classes):
        for number in range(each if name else 0):
            write_image(root / name / f"{number}.jpg", label, size)
    return root


def cifar_arrays(name, split):
    """Pixels (N, 32, 32, 3) and labels."""
    count = 10 if split == "train" else 4
    generator = np.random.default_rng(count)
    labels = generator.permutation(10)[:count] * (1 if name == "cifar10" else 11)
    return generator.integers(256, size=(count, 32, 32, 3), dtype=np.uint8), labels


def cifar(folder, name="cifar10", layout="python", dump=pickle.dumps):
    folder.mkdir(parents=True, exist_ok=True)
    classes, ten = CLASSES[name].split(), name == "cifar10"
    key = "label" if ten else "fine_label"
    files = {
        "train": [f"data_batch_{number}" for number in range(1, 6)] if ten else ["train"],
        "test": ["test_batch" if ten else "test"],
    }
    for split, batch_names in files.items():
        pixels, labels = cifar_arrays(name, split)
        if layout == "folders":
            for number, label in enumerate(labels):
                (folder / split / classes[label]).mkdir(parents=True, exist_ok=True)
                Image.fromarray(pixels[number]).save(folder / split / classes[label] / "0.png")
            continue
        rows = pixels.transpose(0, 3, 1, 2).reshape(len(labels), -1)
        parts = np.split(np.arange(len(labels)), len(batch_names))
        for file, part in zip(batch_names, parts, strict=True):
            if layout == "python":
                batch = {"data": rows[part], f"{key}s": labels[part].tolist()}
                (folder / file).write_bytes(dump(batch))
            else:
                coarse = [] if ten else [labels[part] // 5]
                records = np.column_stack([*coarse, labels[part], rows[part]])
                (folder / f"{file}.bin").write_bytes(records.astype(np.uint8).tobytes())
    if layout == "python":
        (folder / ("batches.meta" if ten else "meta")).write_bytes(dump({f"{key}_names": classes}))
    elif layout == "binary":
        write_lines(folder / ("batches.meta.txt" if ten else "fine_label_names.txt"), classes)
    return folder


def cub(folder):
    """Twelve images, four a class; the ids 4, 8 and 12 are the test set."""
    ids = range(1, 13)
    paths = {image: f"{BIRDS[(image - 1) // 4]}/bird {image}.jpg" for image in ids}
    for image, path in paths.items():
        write_image(folder / "images" / path, (image - 1) // 4, size=(20, 10))
    write_lines(folder / "images.txt", (f"{image} {paths[image]}" for image in ids))
    write_lines(folder / "image_class_labels.txt", (f"{i} {(i - 1) // 4 + 1}" for i in ids))
    write_lines(folder / "train_test_split.txt", (f"{i} {int(i % 4 > 0)}" for i in ids))
    write_lines(folder / "classes.txt", (f"{i} {name}" for i, name in enumerate(BIRDS, start=1)))
    return folder


def aircraft(folder):
    """Images of 10 × 30 pixels, whose bottom 20 rows are a white banner."""
    data = folder / "data"
    (data / "images").mkdir(parents=True)
    write_lines(data / "variants.txt", VARIANTS)
    for part, first in (("trainval", 10), ("test", 20)):
        labels = {f"{first + number:07d}": label for number, label in enumerate((2, 0, 1))}
        lines = (f"{image} {VARIANTS[label]}" for image, label in labels.items())
        write_lines(data / f"images_variant_{part}.txt", lines)
        for image, label in labels.items():
            pixels = np.full((30, 10, 3), 255, dtype=np.uint8)
            pixels[:10] = SHADE_STEP * label
            pixels[5, 5] = int(image)
            Image.fromarray(pixels).save(data / "images" / f"{image}.jpg", "PNG")
    return folder


def imagenet(folder, flat=False):
    class_folders(folder / "train", WNIDS)
    rows = ["ImageId,PredictionString"]
    for number, label in enumerate((2, 0, 1, 0), start=1):
        image, wnid = f"ILSVRC2012_val_{number:08d}", WNIDS[label]
        write_image(folder / "val" / ("" if flat else wnid) / f"{image}.JPEG", label)
        rows.append(f"{image},{wnid} 1 2 3 4 {wnid} 2 3 4 5 ")
    if flat:
        write_lines(Path(folder, "LOC_val_solution.csv"), rows)
    return folder
