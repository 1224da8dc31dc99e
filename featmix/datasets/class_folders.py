"""A split laid out as CLASS/image, which CIFAR, ImageNet and users' own sets share."""

import os
import re
import unicodedata
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from featmix.data.images import FileImages
from featmix.data.listing import listing_of, skipped_notes
from featmix.data.locate import packed_hint
from featmix.errors import FeatmixError

TRAIN = ("train", "training")
VAL = ("val", "valid", "validation")
TEST = ("test", "testing")


class ClassFolders:
    def __init__(self, root: Path, level: int = 0) -> None:
        """`level` is the part of an image's folder path that names its class."""
        self.root = root
        self.listing = listing_of(root)
        self.notes = skipped_notes(root, self.listing)
        # macOS and Linux store an accented letter differently. "" is the root: no class.
        self._owners = [
            unicodedata.normalize("NFC", folder.split("/")[level])
            for folder in self.listing.folder_names()
        ]
        filled = zip(self._owners, self.listing.counts, strict=True)
        self.classes = {owner for owner, count in filled if owner and count}

    def require_classes(self) -> None:
        if loose := self.listing.counts[0]:
            raise FeatmixError(
                f"{self.root} has {loose:,} images outside any class folder, such as "
                f"{os.fsdecode(self.listing.names[0])}. Move each into its CLASS/ folder."
            )
        if not self.classes:
            raise FeatmixError(
                f"{self.root} has no images."
                + (packed_hint(self.root) or " It needs one folder of them a class.")
            )

    def labels(self, label_of: Mapping[str, int]) -> np.ndarray:
        """Each image's label; -1 where its folder is not in `label_of`."""
        return np.repeat([label_of.get(owner, -1) for owner in self._owners], self.listing.counts)

    def class_by_path(self) -> dict[str, str]:
        self.require_classes()
        owners = np.repeat(self._owners, self.listing.counts).tolist()
        return dict(zip(map(os.fsdecode, self.listing.names), owners, strict=True))

    def images(self, label_of: Mapping[str, int]) -> FileImages:
        names, sizes = self.listing.names, self.listing.sizes
        return FileImages.from_names(self.root, names, self.labels(label_of), sizes=sizes)


def numbered(classes: list[str]) -> dict[str, int]:
    return {name: label for label, name in enumerate(classes)}


def spelling(name: str) -> str:
    """The same for names that seem to be one class."""
    name = unicodedata.normalize("NFKC", name).rstrip(".")
    if re.fullmatch(r"-?\d{1,18}", name):
        return str(int(name))
    return " ".join(name.casefold().replace("_", " ").replace("-", " ").split())
