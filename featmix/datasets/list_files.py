"""Which files of a user's folder are lists of images, and which images their rows name."""

import os
import re
import unicodedata
from collections import Counter
from functools import cache
from pathlib import Path
from urllib.parse import unquote

from featmix.data.listing import IMAGE_SUFFIXES, is_junk, listing_of
from featmix.data.locate import is_backup_name
from featmix.datasets.class_folders import (
    IMAGE_FOLDERS,
    NAMES,
    folders_in,
    split_of,
    words_of,
)
from featmix.errors import FeatmixError

SUFFIXES = (".csv", ".tsv", ".txt", ".jsonl")
# A usual name for a list, or for a folder of lists, has only these words and a split's name.
USUAL = re.compile(
    r"(label|annotation|anno|list|split|set|image|file)s?|meta|metadata|data|classes|ground|truth|gt"
)
# Files with such names have a row for each test image, with made-up labels.
PREDICTIONS = re.compile(
    r"submi|predict|(?<![a-z])preds?(?![a-z])|pseudo|sample.?sub", re.IGNORECASE
)
# `featmix predict` and `featmix eval` write these columns.
PREDICTION_COLUMNS = {"file", "class", "probability"}
# More text files than this in one folder belong to its images, one each.
MAX_LISTS = 100
# This is the worst rank of a list's name.
UNUSUAL = 3

NO_NAMES = frozenset({"", ".", ".."})
NUMBERED = re.compile(r"0*(\d+)(\.0)?")
# Label Studio's export puts this before the name of an uploaded or a local file.
LINK = re.compile(r".*/data/(upload/\d+/[0-9a-f]{8}-|local-files/\?d=)(?P<name>.+)")


def split_of_list(path: Path, root: Path) -> str | None:
    in_own_folder = path.parent != root and root in path.parents
    return split_of(path.stem) or (split_of(path.parent.name) if in_own_folder else None)


def asked_lists(root: Path, names: list[str]) -> list[Path]:
    paths = [root / Path(name).expanduser() for name in names]
    for path in paths:
        if not path.is_file():
            raise FeatmixError(
                f"There is no file {path}. dataset.lists is relative to dataset.root."
            )
        if holds_predictions(path):
            raise FeatmixError(
                f"By its name or its columns, {path} holds predictions, not labels. Take it out of "
                "dataset.lists. If its labels are true, rename it and remove any `probability`."
            )
    return paths


def holds_predictions(path: Path) -> bool:
    with path.open(encoding="utf-8", errors="replace") as file:
        header = words_of(file.readline(1000))
    return bool(PREDICTIONS.search(path.stem)) or PREDICTION_COLUMNS.issubset(header)


def text_files(folder: Path) -> list[Path]:
    """Return the files of one folder that may be lists."""
    names = [name for name in os.listdir(folder) if name.lower().endswith(SUFFIXES)]  # noqa: PTH208
    paths = [folder / name for name in sorted(names) if not is_junk(name)]
    if len(paths) > MAX_LISTS:
        paths = [path for path in paths if path.suffix.lower() != ".txt" or _is_usual(path.stem)]
    return [path for path in paths if path.is_file()]


def find_lists(root: Path) -> dict[str | None, list[list[Path]]]:
    """Return, by split, groups of lists with equally good names, the best group first.

    The key None holds the lists whose names give no split.
    """
    folders = [
        folder
        for folder in folders_in(root)
        if split_of(folder.name) or folder.name.lower() in IMAGE_FOLDERS or _is_usual(folder.name)
    ]
    ranked: dict[str | None, dict[int, list[Path]]] = {}
    for folder in (root, *folders):
        for path in text_files(folder):
            words = words_of(path.stem)
            is_named = any(split_of(word) or USUAL.fullmatch(word) for word in words)
            # An image may have a text file of its own beside it.
            is_sidecar = folder != root and any(
                len(word) > 2 and word.isdecimal() for word in words
            )
            is_table = folder == root and path.suffix.lower() != ".txt"
            if (is_table or (is_named and not is_sidecar)) and not holds_predictions(path):
                ranks = ranked.setdefault(split_of_list(path, root), {})
                ranks.setdefault(_rank(path, root), []).append(path)
    return {split: [ranks[rank] for rank in sorted(ranks)] for split, ranks in ranked.items()}


def first_partition(groups: dict[str | None, list[list[Path]]]) -> list[Path]:
    """Return train1, val1 and test1, if the training and test lists are numbered alike."""
    numbers: dict[str, dict[str, Path]] = {}
    for split in NAMES:
        paths = groups.get(split, [[]])[0]
        found = [re.fullmatch(r"[a-z]+_?0*(\d+)", path.stem.lower()) for path in paths]
        numbers[split] = {m[1]: path for m, path in zip(found, paths, strict=True) if m}
        if len(numbers[split]) < len(paths):
            return []
    if len(numbers["train"]) < 2 or numbers["train"].keys() != numbers["test"].keys():
        return []
    return [paths["1"] for paths in numbers.values() if "1" in paths]


def has_usual_name(path: Path, root: Path, train_lists: list[Path]) -> bool:
    """A name such as test_v2.csv counts as usual beside train_v2.csv."""
    words = {word for word in words_of(path.stem) if not split_of(word)}
    is_paired = any(words <= set(words_of(other.stem)) for other in train_lists)
    return _rank(path, root) != UNUSUAL or (is_paired and not is_backup_name(path.stem))


def _is_usual(name: str) -> bool:
    words = words_of(name)
    return bool(words) and all(split_of(word) or USUAL.fullmatch(word) for word in words)


def _rank(path: Path, root: Path) -> int:
    """Lower is better: train.csv, then Train.csv, then _train.csv and train_old.csv."""
    names = [*path.relative_to(root).parent.parts, path.stem.replace("_classes", "classes")]
    if not all(_is_usual(name) and not is_backup_name(name) for name in names):
        return UNUSUAL
    return 2 if "trainval" in path.stem.lower() else int(not "".join(names).islower())


def image_suffix(name: str) -> str:
    """Return an image's suffix with its dot, in lower case, or "" for any other name."""
    _, dot, suffix = name.lower().rpartition(".")
    return dot + suffix if dot and suffix in IMAGE_SUFFIXES else ""


def split_of_path(path: str) -> str | None:
    return split_of(base_of(path).rpartition("/")[2])


def _parts(name: str) -> list[str]:
    """Split a path, without its suffix and what systems and spreadsheets change."""
    stem, dot, suffix = unicodedata.normalize("NFC", name).casefold().rpartition(".")
    name = stem if dot and suffix in IMAGE_SUFFIXES else stem + dot + suffix
    parts = name.replace("\\", "/").split("/")
    if not NO_NAMES.isdisjoint(parts):
        parts = [part for part in parts if part not in NO_NAMES] or [""]
    if parts[-1][:1].isdecimal() and (number := NUMBERED.fullmatch(parts[-1])):
        parts[-1] = number[1]
    return parts


def base_of(path: str) -> str:
    """Return an image's top folder, or the split's folder in that, such as images/val."""
    return _base_of_folder(path.rpartition("/")[0])


@cache
def _base_of_folder(folder: str) -> str:
    top, *below = folder.split("/")
    return f"{top}/{below[0]}" if below and not split_of(top) and split_of(below[0]) else top


class ImagePaths:
    """Finds any image below `root` by an ending of its path."""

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
        """Return the paths that end in `name`. A name from another machine may end in a path."""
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
        """Return the best matches of each name of one split, whose list is in the folder `beside`.

        The list as a whole decides where its images lie. Otherwise test/7.png would stand in
        for a missing train/7.png.
        """
        found = [self.matches(name) for name in names]
        covered = Counter(base for paths in found for base in set(map(base_of, paths)))
        bases = self._bases(covered, found, split, os.path.relpath(beside, self.root))
        best = []
        for name, paths in zip(names, found, strict=True):
            in_bases = [path for path in paths if base_of(path) in bases]
            if len(paths) == len(in_bases) == 1:
                best.append(paths)
                continue
            name = name.replace("\\", "/")
            # A name that includes its base folder needs no help from the other names.
            explicit = [
                path for path in paths if "/" in path and path.count("/") <= name.count("/")
            ]
            paths = in_bases if beside.name in bases and in_bases else explicit or in_bases
            if len(paths) > 1:
                spelt = re.compile(rf"(.*/)?{re.escape(name)}(\.\w+)?")
                paths = [path for path in paths if spelt.fullmatch(path)] or paths
            best.append(paths)
        return best

    def _bases(
        self, covered: Counter[str], found: list[list[str]], split: str | None, beside: str
    ) -> set[str]:
        """Choose the list's base folders. `covered` counts the names that each one matches."""
        splits = {base: split_of(base.rpartition("/")[2]) for base in covered}
        large = [base for base in covered if 2 * covered[base] > len(found)]
        if beside in large and split_of(beside):
            return {beside}
        own = [base for base in covered if split and splits[base] == split]
        if any(base in large for base in own):
            return set(_exact(own, NAMES[str(split)]) or own)
        # Lists often divide the images of train/, but no list trains on those of test/.
        bases = [base for base in covered if split != "train" or splits[base] in (None, "train")]
        if all(len({base_of(path) for path in paths}) < 2 for paths in found):
            return set(bases)
        training = [base for base in bases if splits[base] == "train"]
        usual = _exact(bases, NAMES["train"]) or training or _exact(bases, IMAGE_FOLDERS)
        return set(usual or bases)


def _exact(bases: list[str], names: tuple[str, ...]) -> list[str]:
    named = [base for base in bases if base.rpartition("/")[2].lower() in names]
    return [base for base in named if base.islower()] or named


def single_match(paths: list[str], name: str, place: str) -> str:
    if len(paths) > 1:
        raise FeatmixError(
            f"{place}: {name} may be {paths[0]} or {paths[1]}. Write the whole path in the list, "
            "or set dataset.root to the images' folder and name the list in dataset.lists."
        )
    return paths[0]
