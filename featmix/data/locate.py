"""Finding a dataset's folder from `dataset.root`, under the names that people give it."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from featmix.data.listing import COMPANION_SUFFIXES, is_junk
from featmix.data.settings import DatasetSettings
from featmix.errors import FeatmixError

# Kaggle's ImageNet lies four folders down.
MAX_DEPTH = 5


class Source(NamedTuple):
    url: str
    md5: tuple[str, ...]  # any of these
    folder: str  # the archive's top folder
    is_automatic: bool = False  # small enough to fetch without being asked

    @property
    def archive(self) -> str:
        return self.url.rpartition("/")[2]


class DatasetAbsent(FeatmixError):
    """No trace of the dataset, as opposed to a damaged copy."""

    source: Source | None = None


def root_of(settings: DatasetSettings) -> Path:
    root = Path(settings.root).expanduser().absolute()
    if root.is_file():
        raise FeatmixError(
            f"dataset.root={root} is a file. Give a folder: the unpacked dataset's, or its parent."
        )
    return root


def plain(name: str) -> str:
    """A name without its case and punctuation."""
    return re.sub(r"[\W_]", "", name.lower())


def subfolders(folder: Path, names: Sequence[str]) -> list[Path]:
    """The subfolders whose plain name is one of `names`, in that order."""
    if not folder.is_dir():
        return []
    named = [path for path in folder.iterdir() if plain(path.name) in names]
    found = [path for path in named if path.is_dir() and not is_junk(path.name)]
    return sorted(found, key=lambda path: (names.index(plain(path.name)), path.name))


def candidates(root: Path, names: Sequence[str], depth: int = MAX_DEPTH) -> Iterator[Path]:
    """Folders reached through `names`, innermost first, and lastly the root itself."""
    if depth:
        for folder in subfolders(root, names):
            yield from candidates(folder, names, depth - 1)
    yield root


def find_folder(
    settings: DatasetSettings, names: Sequence[str], signs: Sequence[str], remedy: str | Source
) -> Path:
    """The first candidate that holds any of the entries `signs`."""
    root = root_of(settings)
    for folder in candidates(root, names):
        if any((folder / sign).exists() for sign in signs):
            return folder
    raise absent(settings, signs[0], remedy)


def absent(settings: DatasetSettings, sought: str, remedy: str | Source) -> DatasetAbsent:
    """`remedy` says how to get the dataset, or is its archive."""
    root, source = root_of(settings), remedy if isinstance(remedy, Source) else None
    finding = f"no {sought} in {root}" if root.exists() else f"{root} does not exist"
    if source:
        download = f"featmix data download dataset={settings.name}"
        remedy = f"Or: {download}. For class folders, use dataset=folder."
    error = DatasetAbsent(
        f"Cannot find {settings.name}: {finding}. Set dataset.root (or $FEATMIX_DATA) to the "
        f"dataset's folder or its parent. {remedy}"
    )
    error.source = source
    return error


def image_folder(folder: Path, *names: str) -> Path | None:
    """The subfolder of that name. Archives often double it, as in cars_train/cars_train/."""
    for found in subfolders(folder, names):
        content = (path for path in found.iterdir() if _is_content(path))
        first, second = next(content, None), next(content, None)
        if first and not second and first.is_dir() and plain(first.name) in names:
            return first
        return found
    return None


def _is_content(path: Path) -> bool:
    is_companion = path.suffix[1:].lower() in COMPANION_SUFFIXES and not path.is_dir()
    return not (is_companion or is_junk(path.name))
