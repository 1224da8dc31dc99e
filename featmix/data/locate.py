"""Finding a dataset's folder from `dataset.root`, under the names that people give it."""

import filecmp
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path

from featmix.data.download import DownloadSource
from featmix.data.listing import COMPANION_SUFFIXES, is_junk
from featmix.data.settings import DatasetSettings
from featmix.errors import FeatmixError

# Kaggle's ImageNet lies four folders down.
MAX_DEPTH = 5
ONE_COPY = "Set dataset.root to the one that you mean, or move the other away."

SEARCHED_FOLDERS = 200
EXPORT = "Export the images to train/CLASS/ and test/CLASS/, or read them with a dataset plugin."
SHARDS = "Use dataset=folder, with a dataset.root that holds the shards and no image files."
# Most readers do not open these containers of images, but an error can name them.
PACKED_FILES = (
    (r".*\.parquet", "a Parquet file", SHARDS),
    (r".*\.arrow", "an Arrow file", EXPORT),
    (r".*\.tfrec.*|(train|validation|test)-\d+-of-\d+", "a TFRecord shard", EXPORT),
    (r".*\.(mdb|lmdb)", "an LMDB database", EXPORT),
    (r".*\.(rec|beton|mds|h5|hdf5|npz)|.*-ubyte(\.gz)?", "a file of packed images", EXPORT),
    (r"(.*[-_.])?\d{3,}\.tar(\.gz)?", "a WebDataset shard or another tar archive", SHARDS),
    (
        r".*\.(tar|tgz|tar\.\w+|zip|7z|rar)",
        "an archive (or a WebDataset shard)",
        "Unpack it first.",
    ),
)


class DatasetAbsent(FeatmixError):
    """There is no copy of the dataset at all, as opposed to a damaged copy."""

    source: DownloadSource | None = None


def root_of(settings: DatasetSettings) -> Path:
    root = Path(settings.root).expanduser().absolute()
    if root.is_file():
        raise FeatmixError(
            f"dataset.root={root} is a file. Give a folder: the unpacked dataset's, or its parent."
        )
    return root


def plain(name: str) -> str:
    """Return the name without its case and punctuation."""
    return re.sub(r"[\W_]", "", name.lower())


def subfolders(folder: Path, names: Sequence[str]) -> list[Path]:
    """Return the subfolders with any of these names, however punctuated, in the names' order."""
    names = [plain(name) for name in names]
    if not folder.is_dir():
        return []
    named = [path for path in folder.iterdir() if plain(path.name) in names]
    found = [path for path in named if path.is_dir() and not is_junk(path.name)]
    return sorted(found, key=lambda path: (names.index(plain(path.name)), path.name))


def candidates(root: Path, names: Sequence[str], depth: int = MAX_DEPTH) -> Iterator[Path]:
    """Yield the folders reached through `names`, innermost first, and lastly the root itself."""
    if depth:
        for folder in subfolders(root, names):
            yield from candidates(folder, names, depth - 1)
    yield root


def is_backup_name(name: str) -> bool:
    """Return True for names that mark something as put aside, such as _test or test~."""
    return not (name[:1].isalnum() and name[-1:].isalnum())


def choose(paths: Iterable[Path], names: Sequence[str], remedy: str) -> Path | None:
    """Return the one path that is meant, or None if there is none. Refuse a tie, with `remedy`.

    A spelling in `names` beats other spellings of that name, and the names of backups. Links to one
    folder, and files with the same bytes, count once.
    """
    found = list(paths)
    # Only the parts in which the paths differ are compared.
    shared = set.intersection(*(set(enumerate(path.parts)) for path in found)) if found else set()
    own = {path: [at[1] for at in enumerate(path.parts) if at not in shared] for path in found}

    def beats(one: Path, other: Path) -> bool:
        if not own[one] or own[one][0] not in names or not own[other] or own[other][0] in names:
            return False
        return is_backup_name(own[other][0]) or plain(own[one][0]) == plain(own[other][0])

    best: list[Path] = []
    for path in found:
        is_beaten = any(beats(other, path) for other in found)
        if not is_beaten and not any(_is_same(path, other) for other in best):
            best.append(path)
    if len(best) > 1:
        raise FeatmixError(f"{' and '.join(map(str, best))} fit equally well. {remedy}")
    return next(iter(best), None)


def _is_same(one: Path, other: Path) -> bool:
    return one.samefile(other) or filecmp.cmp(one, other, shallow=False)


def choose_copy(folders: Sequence[Path], names: Sequence[str]) -> Path | None:
    """Prefer a folder with the dataset's name, as a train/ in the root may be another set's."""
    named = [folder for folder in folders if plain(folder.name) in map(plain, names)]
    return choose(named or folders, names, ONE_COPY)


def find_folder(
    settings: DatasetSettings,
    names: Sequence[str],
    signs: Sequence[str],
    remedy: str | DownloadSource,
) -> Path:
    """Return the candidate that holds any of the entries `signs`."""
    held = {
        folder: found
        for folder in candidates(root_of(settings), names)
        if (found := {sign for sign in signs if (folder / sign).exists()})
    }
    # Stray lists above a copy are not a second copy.
    copies = [
        folder
        for folder in held
        if not any(
            folder in other.parents and len(held[other]) > len(held[folder]) for other in held
        )
    ]
    if chosen := choose(copies, names, ONE_COPY):
        return chosen
    raise absent(settings, signs[0], remedy)


def absent(settings: DatasetSettings, sought: str, remedy: str | DownloadSource) -> DatasetAbsent:
    """Return the error for an absent dataset. `remedy` is advice, or the archive to download."""
    root, source = root_of(settings), remedy if isinstance(remedy, DownloadSource) else None
    finding = f"no {sought} in {root}" if root.exists() else f"{root} does not exist"
    if source:
        download = f"featmix data download dataset={settings.name}"
        remedy = f"Or: {download}. For class folders, use dataset=folder."
    else:
        remedy = f"{remedy}{packed_hint(root)}"
    error = DatasetAbsent(
        f"Cannot find {settings.name}: {finding}. Set dataset.root (or $FEATMIX_DATA) to the "
        f"dataset's folder or its parent. {remedy}"
    )
    error.source = source
    return error


def subfolder(folder: Path, *names: str) -> Path | None:
    """Return the one subfolder that has any of these names."""
    remedy = f"Name the one that you mean {names[0]}, and move or rename the other."
    found = choose(subfolders(folder, names), names, remedy)
    if found and is_backup_name(found.name):
        raise FeatmixError(
            f"{found} seems to be put aside. Rename it to {names[0]}, or move it away."
        )
    return found


def image_folder(folder: Path, *names: str) -> Path | None:
    """Return `subfolder`, which archives often double, as in cars_train/cars_train/."""
    if (found := subfolder(folder, *names)) is None:
        return None
    content = (path for path in found.iterdir() if _is_content(path))
    first, second = next(content, None), next(content, None)
    if first and not second and first.is_dir() and plain(first.name) in map(plain, names):
        return first
    return found


def _is_content(path: Path) -> bool:
    is_companion = path.suffix[1:].lower() in COMPANION_SUFFIXES and not path.is_dir()
    return not (is_companion or is_junk(path.name))


def packed_hint(folder: Path) -> str:
    """Return sentences to append to a message if the folder holds packed images."""
    walk = islice(os.walk(folder), SEARCHED_FOLDERS)
    files = sorted((name, parent) for parent, _, names in walk for name in names[:1000])
    for pattern, kind, remedy in PACKED_FILES:
        for name, parent in files:
            if re.fullmatch(pattern, name, re.IGNORECASE):
                return f" {Path(parent, name)} is {kind}, which is not read here. {remedy}"
    return ""
