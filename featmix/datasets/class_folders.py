"""Images laid out as SPLIT/CLASS/image, and the names that people give the splits."""

import os
import re
import unicodedata
from collections.abc import Mapping
from functools import cache
from pathlib import Path

import numpy as np

from featmix.data.images import FileImages
from featmix.data.listing import is_junk, listing_of, skipped_notes
from featmix.data.locate import choose, image_folder, packed_hint
from featmix.errors import FeatmixError

TRAIN = ("train", "training")
VAL = ("val", "valid", "validation")
TEST = ("test", "testing")
NAMES = {"train": TRAIN, "val": VAL, "test": TEST}
SPLIT_OF_WORD = {word: split for split in NAMES for word in NAMES[split]} | {"trainval": "train"}
IMAGE_FOLDERS = ("images", "image", "imgs", "img", "jpg", "jpegimages", "photos", "data")
# Folders with such names only keep a directory small, and are not classes.
SHARD = re.compile(r"(.*[\W_])?(shard|part|batch|chunk|bucket|images|folder)([\W_]?\d+|[\W_].)")


class ClassFolders:
    """The images below `root`. The part `level` of an image's folder path names its class."""

    def __init__(self, root: Path, level: int = 0) -> None:
        self.root = root
        self.listing = listing_of(root)
        self.notes = skipped_notes(root, self.listing)
        # macOS and Linux store accented letters differently. The root gets "", which is no class.
        self._class_of_folder = [
            unicodedata.normalize("NFC", folder.split("/")[level])
            for folder in self.listing.folder_names()
        ]
        filled = zip(self._class_of_folder, self.listing.counts, strict=True)
        self.classes = {name for name, count in filled if name and count}

    def require_classes(self) -> None:
        if loose := self.listing.counts[0]:
            raise FeatmixError(
                f"{self.root} has {loose:,} images outside any class folder, such as "
                f"{os.fsdecode(self.listing.names[0])}. Move each into its CLASS/ folder."
            )
        if not self.classes:
            raise FeatmixError(
                f"{self.root} has no images."
                + (packed_hint(self.root) or " It needs one folder of images for each class.")
            )

    def class_by_path(self) -> dict[str, str]:
        self.require_classes()
        classes = np.repeat(self._class_of_folder, self.listing.counts).tolist()
        return dict(zip(map(os.fsdecode, self.listing.names), classes, strict=True))

    def images(self, label_of: Mapping[str, int], cls: type[FileImages] = FileImages) -> FileImages:
        """An image whose folder is not in `label_of` gets the label -1."""
        by_folder = [label_of.get(name, -1) for name in self._class_of_folder]
        labels = np.repeat(by_folder, self.listing.counts)
        return cls.from_names(self.root, self.listing.names, labels, sizes=self.listing.sizes)


def numbered(classes: list[str]) -> dict[str, int]:
    return {name: label for label, name in enumerate(classes)}


def spelling(name: str) -> str:
    """Return a key that is the same for names that seem to be one class."""
    name = unicodedata.normalize("NFKC", name).rstrip(".")
    if re.fullmatch(r"-?\d{1,18}", name):
        return str(int(name))
    return " ".join(name.casefold().replace("_", " ").replace("-", " ").split())


def words_of(name: str) -> list[str]:
    """Split a name into words: TrainImages_2 gives train, images and 2."""
    return [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+", name)]


@cache
def split_of(name: str) -> str | None:
    """Return the split that the name mentions, if it mentions exactly one."""
    words = [word.removesuffix("set") for word in words_of(name)]
    splits = {SPLIT_OF_WORD[word] for word in words if word in SPLIT_OF_WORD}
    return splits.pop() if len(splits) == 1 else None


def folders_in(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if not is_junk(path.name) and path.is_dir())


def split_folders(folder: Path) -> dict[str, Path]:
    """Return the folder of each split.

    Longer names count if they differ only in the split, as seg_train/ and seg_test/ do. A name such
    as train_mini/ counts if it has the class folders of val/.
    """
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
