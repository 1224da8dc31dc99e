"""From a name in a list to the image below the dataset's folder."""

import os
import re
import unicodedata
from collections import Counter
from functools import cache
from pathlib import Path
from urllib.parse import unquote

from featmix.data.listing import IMAGE_SUFFIXES, listing_of
from featmix.datasets.split_names import IMAGE_FOLDERS, NAMES, split_of
from featmix.errors import FeatmixError

NO_NAMES = frozenset({"", ".", ".."})
NUMBERED = re.compile(r"0*(\d+)(\.0)?")
# What Label Studio's export puts before the name of an uploaded file, or of a local one.
LINK = re.compile(r".*/data/(upload/\d+/[0-9a-f]{8}-|local-files/\?d=)(?P<name>.+)")


def image_suffix(name: str) -> str:
    """An image's suffix with its dot, in lower case; else nothing."""
    _, dot, suffix = name.lower().rpartition(".")
    return dot + suffix if dot and suffix in IMAGE_SUFFIXES else ""


def split_of_path(path: str) -> str | None:
    return split_of(home_of(path).rpartition("/")[2])


def _parts(name: str) -> list[str]:
    """Without the suffix, and without what Windows, macOS and spreadsheets change in a name."""
    stem, dot, suffix = unicodedata.normalize("NFC", name).casefold().rpartition(".")
    name = stem if dot and suffix in IMAGE_SUFFIXES else stem + dot + suffix
    parts = name.replace("\\", "/").split("/")
    if not NO_NAMES.isdisjoint(parts):
        parts = [part for part in parts if part not in NO_NAMES] or [""]
    if parts[-1][:1].isdecimal() and (number := NUMBERED.fullmatch(parts[-1])):
        parts[-1] = number[1]
    return parts


def home_of(path: str) -> str:
    """The image's top folder, or the split's folder within that: train_images, images/val."""
    return _home_of_folder(path.rpartition("/")[0])


@cache
def _home_of_folder(folder: str) -> str:
    top, *below = folder.split("/")
    return f"{top}/{below[0]}" if below and not split_of(top) and split_of(below[0]) else top


class ImagePaths:
    """Every image below `root`, by each ending of its path."""

    def __init__(self, root: Path) -> None:
        self.root, listing = root, listing_of(root)
        names = map(os.fsdecode, listing.names.tolist())
        self.sizes: dict[str, int] = dict(zip(names, listing.sizes.tolist(), strict=True))
        self._by_ending: dict[str, list[str]] = {}
        for path in self.sizes:
            parts = _parts(path)
            for start in range(len(parts)):
                self._by_ending.setdefault("/".join(parts[start:]), []).append(path)

    def matches(self, name: str) -> list[str]:
        """The paths that end in `name`; else that in which it ends, as from another machine."""
        parts, suffix = _parts(name), image_suffix(name)
        for start in range(len(parts)):
            found = self._by_ending.get("/".join(parts[start:]), [])
            if start:
                found = [path for path in found if path.count("/") == len(parts) - start - 1]
            if found := [path for path in found if path.lower().endswith(suffix)]:
                return found
        link = LINK.fullmatch(name)
        return self.matches(unquote(link["name"])) if link else []

    def find(self, names: list[str], split: str | None, beside: Path) -> list[list[str]]:
        """The best matches of each name of one split, whose list is in the folder `beside`.

        The list as a whole decides where its images lie. Otherwise test/7.png would stand in
        for a missing train/7.png."""
        found = [self.matches(name) for name in names]
        covered = Counter(home for paths in found for home in set(map(home_of, paths)))
        homes = self._homes(covered, found, split, os.path.relpath(beside, self.root))
        best = []
        for name, paths in zip(names, found, strict=True):
            at_home = [path for path in paths if home_of(path) in homes]
            if len(paths) == len(at_home) == 1:
                best.append(paths)
                continue
            name = name.replace("\\", "/")
            # A name that says its home needs no such help.
            said = [path for path in paths if "/" in path and path.count("/") <= name.count("/")]
            paths = at_home if beside.name in homes and at_home else said or at_home
            if len(paths) > 1:
                spelt = re.compile(rf"(.*/)?{re.escape(name)}(\.\w+)?")
                paths = [path for path in paths if spelt.fullmatch(path)] or paths
            best.append(paths)
        return best

    def _homes(
        self, covered: Counter[str], found: list[list[str]], split: str | None, beside: str
    ) -> set[str]:
        splits = {home: split_of(home.rpartition("/")[2]) for home in covered}
        large = [home for home in covered if 2 * covered[home] > len(found)]
        if beside in large and split_of(beside):
            return {beside}
        own = [home for home in covered if split and splits[home] == split]
        if any(home in large for home in own):
            return set(_exact(own, NAMES[str(split)]) or own)
        # Lists often part the images of train/, but no list trains on those of test/.
        homes = [home for home in covered if split != "train" or splits[home] in (None, "train")]
        if all(len({home_of(path) for path in paths}) < 2 for paths in found):
            return set(homes)
        training = [home for home in homes if splits[home] == "train"]
        usual = _exact(homes, NAMES["train"]) or training or _exact(homes, IMAGE_FOLDERS)
        return set(usual or homes)


def _exact(homes: list[str], names: tuple[str, ...]) -> list[str]:
    named = [home for home in homes if home.rpartition("/")[2].lower() in names]
    return [home for home in named if home.islower()] or named


def only(paths: list[str], name: str, place: str) -> str:
    if len(paths) > 1:
        raise FeatmixError(
            f"{place}: {name} may be {paths[0]} or {paths[1]}. Write the whole path in the list, "
            "or set dataset.root to the images' folder and name the list in dataset.lists."
        )
    return paths[0]
