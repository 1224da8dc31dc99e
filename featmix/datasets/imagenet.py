"""ILSVRC 2012: train/WNID/, with val/WNID/ or a flat val/ that Kaggle's CSV labels.

Classes are in sorted WNID order, as in pretrained models. The devkit numbers them differently, so
its ground-truth file is not used.
"""

import csv
import os
import re
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from featmix.data.cache import MISSING
from featmix.data.dataset import Counts, Dataset
from featmix.data.images import FileImages
from featmix.data.lists import read_lines
from featmix.data.locate import (
    absent,
    candidates,
    choose,
    choose_copy,
    image_folder,
    packed_hint,
    plain,
    root_of,
    subfolders,
)
from featmix.data.settings import DatasetSettings, register_dataset
from featmix.datasets.class_folders import TRAIN, VAL, ClassFolders, numbered
from featmix.errors import FeatmixError

FOLDERS = (
    *("imagenet", "imagenet-1k", "imagenet2012", "ILSVRC2012"),
    *("imagenet-object-localization-challenge", "ILSVRC", "data", "CLS-LOC"),
)
TRAIN_FOLDERS, VAL_FOLDERS = (*TRAIN, "ILSVRC2012_img_train"), (*VAL, "ILSVRC2012_img_val")
SOLUTION = "LOC_val_solution.csv"
WNID = re.compile(r"n\d{8}")
HOW_TO_GET = (
    "ImageNet needs an account. Get Kaggle's ImageNet Object Localization Challenge and unpack "
    "it into imagenet/ under dataset.root; or get ILSVRC2012's archives from image-net.org and "
    "unpack them into imagenet/train/WNID/ and imagenet/val/WNID/."
)


@register_dataset("imagenet")
def read(settings: DatasetSettings) -> Dataset:
    folder = _locate(settings)
    train_root, val_root = image_folder(folder, *TRAIN_FOLDERS), image_folder(folder, *VAL_FOLDERS)
    if val_root is None:
        raise FeatmixError(
            f"{folder} has no val/. Unpack the validation images there.{packed_hint(folder)}"
        )
    train = _read_train(train_root) if train_root else None
    val = ClassFolders(val_root)
    if not len(val.listing.names):
        val.require_classes()  # This raises the error for a folder without images.

    solution_file = _find_solution(val_root)
    solution = _read_solution(solution_file) if solution_file else {}
    wnids, flat = _val_wnids(val, solution, solution_file)
    # Sorted WNIDs are the order of every published model's outputs. The devkit's differs.
    classes = sorted((train.classes if train else set()) | set(wnids.values()))
    label_of = numbered(classes)
    test = _flat_images(val, wnids, solution, label_of) if flat else val.images(label_of)
    notes = train.notes if train else []
    if train_root and not train:
        notes = [f"{train_root} has no images.{packed_hint(train_root)}"]
    return Dataset(
        name=settings.name,
        classes=classes,
        train=train.images(label_of) if train else FileImages.from_names(folder, [], []),
        test=test,
        layout="train/WNID/ and " + (f"a flat val/ with {SOLUTION}" if flat else "val/WNID/"),
        folder=folder,
        official=Counts(1_281_167, 50_000, 1000),
        notes=notes + val.notes,
    )


def _locate(settings: DatasetSettings) -> Path:
    folders = list(candidates(root_of(settings), FOLDERS))
    own_names = [name for name in FOLDERS if name != "data"]
    for names in (TRAIN_FOLDERS, VAL_FOLDERS):
        if folder := choose_copy([path for path in folders if subfolders(path, names)], own_names):
            return folder
    raise absent(settings, "train/", HOW_TO_GET)


def _read_train(root: Path) -> ClassFolders | None:
    """Return None if there are no training images, which scoring does not need."""
    train = ClassFolders(root)
    if not len(train.listing.names):
        return None
    for archive in sorted(root.glob("n*.tar")):
        if archive.stem not in train.classes:
            raise FeatmixError(
                f"{archive} is still packed. Unpack each WNID.tar into a folder {root / 'WNID'}."
            )
    train.require_classes()
    for name in sorted(train.classes):
        if not WNID.fullmatch(name):
            raise FeatmixError(
                f"{root / name} is not named by a WNID, such as n01440764, so its place among "
                "ImageNet's classes is unknown. Rename or remove it, or use dataset=folder."
            )
    return train


def _find_solution(val_root: Path) -> Path | None:
    """Kaggle keeps the file beside ILSVRC/, three folders above the images."""
    found = []
    for folder in (val_root, *val_root.parents):
        if (folder / SOLUTION).is_file():
            found.append(folder / SOLUTION)
        if plain(folder.name) not in map(plain, (*FOLDERS, *VAL_FOLDERS)):
            break
    return choose(found, (), "They differ: keep Kaggle's, and move the other away.")


def _val_wnids(
    val: ClassFolders, solution: dict[str, str], solution_file: Path | None
) -> tuple[dict[str, str], bool]:
    """Return each image's WNID by name, and whether any image lies outside the class folders."""
    wnids, flat = {}, False
    for name in map(os.fsdecode, val.listing.names.tolist()):
        folder, listed = name.partition("/")[0], solution.get(_image_id(name))
        if WNID.fullmatch(folder):
            if listed not in (None, folder):
                raise FeatmixError(
                    f"{val.root / name} is {listed} according to {solution_file}. Sort val/ "
                    "again by that file, or remove the file if it is the one that is wrong."
                )
            wnids[name] = folder
        elif listed:
            wnids[name], flat = listed, True
        elif solution_file:
            raise FeatmixError(
                f"{solution_file} has no label for {val.root / name}. Get the whole file from "
                "Kaggle's ImageNet Object Localization Challenge, or remove the image."
            )
        else:
            raise FeatmixError(
                f"{val.root} has images without labels, such as {name}. Put {SOLUTION} from "
                "Kaggle's ImageNet Object Localization Challenge beside val/, or sort the images "
                "into val/WNID/. The devkit's class numbers are in another order."
            )
    return wnids, flat


def _flat_images(
    val: ClassFolders, wnids: dict[str, str], solution: dict[str, str], label_of: dict[str, int]
) -> FileImages:
    size_of = dict(zip(wnids, val.listing.sizes.tolist(), strict=True))
    # Images that are listed but absent join the split, so that they are reported as missing.
    lost = solution.keys() - _image_ids(val.root, wnids).keys()
    wnids = wnids | {
        f"{image}.JPEG": solution[image] for image in lost if solution[image] in label_of
    }
    # The order is that of class folders, so that both layouts give the same subsets.
    names = sorted(wnids, key=lambda name: (wnids[name], name.rpartition("/")[2]))
    labels = np.array([label_of[wnids[name]] for name in names])
    sizes = np.array([size_of.get(name, MISSING) for name in names])
    return FileImages.from_names(val.root, names, labels, sizes=sizes)


def _image_id(name: str) -> str:
    return name.rpartition("/")[2].rsplit(".", 1)[0]


def _image_ids(val_root: Path, names: Iterable[str]) -> dict[str, str]:
    ids: dict[str, str] = {}
    for name in names:
        first = ids.setdefault(_image_id(name), name)
        if first != name:
            raise FeatmixError(
                f"{val_root} holds one image twice, as {first} and {name}. Keep either the flat "
                "files or the sorted ones."
            )
    return ids


def _read_solution(path: Path) -> dict[str, str]:
    """Return the WNID by image id. A row holds the id, and the WNID before each of its boxes."""
    lines = read_lines(path)
    start = next((at for at, line in enumerate(lines) if "imageid" in plain(line)), None)
    if start is None:
        raise FeatmixError(f"{path} lacks the header ImageId,PredictionString. Restore it.")
    # Spreadsheets save with the separator of their locale.
    rows = csv.reader(lines[start:], delimiter=max(",;\t|", key=lines[start].count))
    solution: dict[str, str] = {}
    try:
        header = [plain(cell) for cell in next(rows)]
        id_column, label_column = header.index("imageid"), header.index("predictionstring")
        for row in rows:
            if not "".join(row).strip():
                continue
            image = _image_id(row[id_column].strip(' "'))
            if not image:
                raise ValueError
            (wnid,) = set(WNID.findall(row[label_column]))
            if solution.setdefault(image, wnid) != wnid:
                raise FeatmixError(f"{path} gives {image} two different labels. Restore the file.")
    except FeatmixError:
        raise
    except (ValueError, IndexError, csv.Error):
        number = start + rows.line_num
        raise FeatmixError(
            f"{path}, line {number}: expected ImageId,PredictionString with one WNID an image, "
            f"found {lines[number - 1][:80]!r}."
        ) from None
    return solution
