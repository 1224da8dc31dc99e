"""The files of a dataset's folder that may be its lists."""

import os
import re
from pathlib import Path

from featmix.data.listing import is_junk
from featmix.data.locate import is_backup_name
from featmix.datasets.split_names import (
    IMAGE_FOLDERS,
    NAMES,
    folders_in,
    split_of,
    words_of,
)
from featmix.errors import FeatmixError

SUFFIXES = (".csv", ".tsv", ".txt", ".jsonl")
# With a split's name, the words of a usual name for a list or for a folder of lists.
USUAL = re.compile(
    r"(label|annotation|anno|list|split|set|image|file)s?|meta|metadata|data|classes|ground|truth|gt"
)
# These have a row for each test image, with made-up labels.
GUESSES = re.compile(r"submi|predict|(?<![a-z])preds?(?![a-z])|pseudo|sample.?sub", re.IGNORECASE)
# The columns that `featmix predict` and `featmix eval` write.
PREDICTION_COLUMNS = {"file", "class", "probability"}
# More text files than this in one folder belong to its images, one each.
MAX_LISTS = 100
UNUSUAL = 3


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
        if holds_guesses(path):
            raise FeatmixError(
                f"By its name or its columns, {path} holds predictions, not labels. Take it out of "
                "dataset.lists. If its labels are true, rename it and remove any `probability`."
            )
    return paths


def holds_guesses(path: Path) -> bool:
    with path.open(encoding="utf-8", errors="replace") as file:
        header = words_of(file.readline(1000))
    return bool(GUESSES.search(path.stem)) or PREDICTION_COLUMNS.issubset(header)


def text_files(folder: Path) -> list[Path]:
    """Those that may be lists."""
    names = [name for name in os.listdir(folder) if name.lower().endswith(SUFFIXES)]  # noqa: PTH208
    paths = [folder / name for name in sorted(names) if not is_junk(name)]
    if len(paths) > MAX_LISTS:
        paths = [path for path in paths if path.suffix.lower() != ".txt" or _is_usual(path.stem)]
    return [path for path in paths if path.is_file()]


def find_lists(root: Path) -> dict[str | None, list[list[Path]]]:
    """By split, or None for all splits: groups of equally good names, the best group first."""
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
            if (is_table or (is_named and not is_sidecar)) and not holds_guesses(path):
                ranks = ranked.setdefault(split_of_list(path, root), {})
                ranks.setdefault(_rank(path, root), []).append(path)
    return {split: [ranks[rank] for rank in sorted(ranks)] for split, ranks in ranked.items()}


def first_partition(groups: dict[str | None, list[list[Path]]]) -> list[Path]:
    """train1, val1 and test1, where the lists are numbered alike for training and testing."""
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
    """test_v2.csv counts as such beside train_v2.csv."""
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
