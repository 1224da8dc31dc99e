"""Which split the name of a folder or a list stands for."""

import re
from functools import cache
from pathlib import Path

from featmix.data.listing import is_junk
from featmix.data.locate import choose, image_folder
from featmix.datasets.class_folders import TEST, TRAIN, VAL

NAMES = {"train": TRAIN, "val": VAL, "test": TEST}
SPLIT_OF_WORD = {word: split for split in NAMES for word in NAMES[split]} | {"trainval": "train"}
IMAGE_FOLDERS = ("images", "image", "imgs", "img", "jpg", "jpegimages", "photos", "data")
# Names of folders that only keep a directory small.
SHARD = re.compile(r"(.*[\W_])?(shard|part|batch|chunk|bucket|images|folder)([\W_]?\d+|[\W_].)")


def words_of(name: str) -> list[str]:
    """TrainImages_2 has train, images and 2."""
    return [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+", name)]


@cache
def split_of(name: str) -> str | None:
    """The one split that is among its words."""
    words = [word.removesuffix("set") for word in words_of(name)]
    splits = {SPLIT_OF_WORD[word] for word in words if word in SPLIT_OF_WORD}
    return splits.pop() if len(splits) == 1 else None


def folders_in(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if not is_junk(path.name) and path.is_dir())


def split_folders(folder: Path) -> dict[str, Path]:
    """By split. Longer names count in a set whose names differ in the split alone, such as
    seg_train/ and seg_test/. So does train_mini/, if it has the class folders of val/."""
    found = {split: root for split in NAMES if (root := image_folder(folder, *NAMES[split]))}
    if "train" in found:
        return found
    sets: dict[tuple[str, ...], list[Path]] = {}
    for path in folders_in(folder):
        if split_of(path.name):
            rest = tuple(word for word in words_of(path.name) if not split_of(word))
            sets.setdefault(rest, []).append(path)
    paired = [path for rest, paths in sets.items() if rest and len(paths) > 1 for path in paths]
    if classes := {path.name for root in found.values() for path in folders_in(root)}:
        training = [
            path for paths in sets.values() for path in paths if split_of(path.name) == "train"
        ]
        paired += [path for path in training if classes & {sub.name for sub in folders_in(path)}]
    for split in sorted(NAMES.keys() - found.keys()):
        paths = [path for path in paired if split_of(path.name) == split]
        if chosen := choose(paths, (), f"Name the one that you mean {split}."):
            found[split] = image_folder(folder, chosen.name) or chosen
    return found
