"""A dataset in Parquet or WebDataset shards: its splits, its labels and its groups."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from decimal import Decimal
from pathlib import Path

import numpy as np

from featmix import console
from featmix.data.dataset import Dataset
from featmix.data.images import FileImages
from featmix.data.listing import IMAGE_SUFFIXES, is_junk, suffix_of
from featmix.data.locate import plain
from featmix.data.samples import Unreadable, naming_file
from featmix.data.settings import DatasetSettings
from featmix.data.shards import ShardImages
from featmix.data.splits import group_ids
from featmix.datasets.class_folders import NAMES, SPLIT_OF_WORD, split_of
from featmix.datasets.folder_reading import (
    DECIMAL,
    ROLES,
    is_ignored,
    require_same_names,
    settle_splits,
)
from featmix.datasets.list_tables import determines
from featmix.datasets.parquet import index_parquet
from featmix.datasets.shard_index import (
    ShardIndex,
    cached_index,
    choose_column,
    names_a_group,
    names_a_label,
)
from featmix.datasets.webdataset import index_tar
from featmix.errors import FeatmixError

# This matches train-00000-of-00002-HASH.parquet, train-000000.tar and train.parquet.
SHARD_NAME = re.compile(
    r"(?P<series>.*?)([-_.]?(?P<number>\d+)(-of-(?P<total>\d+).*?)?)?"
    r"\.(?P<format>parquet|tar)(?P<compression>\.(gz|bz2|xz|zst))?"
)
CLASS_FILES = ("classes.txt", "classnames.txt")
# A repository of shards may have a few pictures for its README.
MAX_PICTURES, MAX_FOLDERS = 20, 2000
# `datasets` gives the label -1 to the images of a test split whose labels are secret.
NO_LABEL = (b"", b"-1", b"nan")
# Reading is slow if a frame is this large, and also this many times its image.
LARGE_FRAME_BYTES, LARGE_FRAME_RATIO = 300_000, 4


def find_shards(folder: Path) -> list[str]:
    """Return the shards below the folder, or none if it is a dataset of image files."""
    shards, pictures = [], 0
    for count, (parent, folders, files) in enumerate(os.walk(folder, followlinks=True)):
        folders[:] = sorted(name for name in folders if not is_junk(name))
        below = Path(parent).relative_to(folder)
        files = [name for name in files if not is_junk(name)]
        pictures += (images := sum(suffix_of(name) in IMAGE_SUFFIXES for name in files))
        is_in_split = images and any(map(split_of, below.parts))
        if is_in_split or pictures > MAX_PICTURES or count > MAX_FOLDERS:
            return []
        shards += [(below / name).as_posix() for name in files if SHARD_NAME.fullmatch(name)]
    # Without a number, a file may be an ordinary archive, or a table about the images.
    is_sure = any(re.search(r"\d{3}\.(tar|parquet)|\d-of-\d", name) for name in shards)
    is_likely = not pictures and any(name.endswith(("parquet", "tar")) for name in shards)
    return shards if is_sure or is_likely else []


def choose_shards(
    files: Iterable[str], settings: DatasetSettings, where: object
) -> tuple[dict[str, list[str]], list[str]]:
    """Return the shards of each split, in order, and notes. Only the files' names are read."""
    subsets: dict[str, dict[str, list[re.Match[str]]]] = defaultdict(lambda: defaultdict(list))
    for path in sorted(files, key=lambda path: (len(path), path)):
        if (shard := SHARD_NAME.fullmatch(path)) and not is_ignored(path, settings):
            *folders, series = shard["series"].split("/")
            if folders and not split_of(series) and split_of(folders[-1]):
                series = folders.pop()
            subset = "/".join(name for name in folders if plain(name) not in SPLIT_OF_WORD)
            subsets[subset or "."][series].append(shard)
    if not subsets:
        raise FeatmixError(f"dataset.ignore leaves no shard of {where}. Change it.")
    wanted = [name for name in subsets if settings.subset in (None, name, Path(name).name)]
    if len(wanted) != 1:
        raise FeatmixError(
            f"{where} has shards in {', '.join(sorted(subsets)[:20])}. Choose one of these "
            f"folders, as in dataset.subset={min(subsets)}."
        )
    by_series, chosen = subsets[wanted[0]], {}
    for split in NAMES:
        names = [name for name in by_series if split_of(name) == split]
        if len(names := [name for name in names if name in NAMES[split]] or names) > 1:
            raise FeatmixError(
                f"In {where}, {' and '.join(names)} could each be the {split} split. Leave out "
                f"the others, as in \"dataset.ignore=['*{names[-1]}*']\"."
            )
        if names:
            chosen[split] = by_series.pop(names[0])
    if not chosen:
        chosen["train"] = [shard for name in sorted(by_series) for shard in by_series.pop(name)]
    for shards in chosen.values():
        _require_whole(shards, settings, where)
    unused = [shards[0].string for shards in by_series.values()]
    notes = [f"{name} and its like are not read, as they are in no split." for name in unused]
    return {split: [shard.string for shard in chosen[split]] for split in chosen}, notes


def _require_whole(shards: list[re.Match[str]], settings: DatasetSettings, where: object) -> None:
    """Refuse compressed shards, the remains of an earlier export, and gaps in the numbers."""
    first, numbers = shards[0], set()
    for shard in shards:
        if shard["compression"]:
            raise FeatmixError(
                f"{shard.string} in {where} is compressed, so it cannot be read in place. "
                "Decompress the shards to .tar files, as gunzip does."
            )
        number = shard["series"], int(shard["number"] or -1)
        if number in numbers or shard.group("total", "format") != first.group("total", "format"):
            raise FeatmixError(
                f"{where} has shards of two exports, such as {first.string} and {shard.string}. "
                "Move the outdated ones away, or name them in dataset.ignore."
            )
        numbers.add(number)
    if first["total"] or (first["number"] or "").startswith("0"):
        own = {number for series, number in numbers if series == first["series"]}
        total = int(first["total"] or 0)
        begin = int(0 not in own and (not total or total in own))  # Some tools count from 1.
        before, after = first.string[: first.start("number")], first.string[first.end("number") :]
        for expected in range(begin, begin + total if total else max(own)):
            name = f"{before}{expected:0{len(first['number'])}}{after}"
            if expected not in own and not is_ignored(name, settings):
                raise FeatmixError(
                    f"The shard {name} is missing from {where}. Download or copy it again; to do "
                    "without it, name it in dataset.ignore."
                )


def read_shards(
    folder: Path, files: Iterable[str], settings: DatasetSettings, as_test_set: bool = False
) -> Dataset:
    """With `as_test_set`, training shards are read only if there are no others, for testing."""
    shards, notes = choose_shards(files, settings, folder)
    if as_test_set:
        train = shards.pop("train", [])
        shards = shards or {"test": train}
    indexes = _read_indexes(folder, [name for names in shards.values() for name in names], settings)
    header = _label_header(folder, list(indexes.values()), settings)
    cells, left_out = {}, []
    for split, names in shards.items():
        labels = np.concatenate([indexes[name].column(header) for name in names])
        if not (unlabelled := np.isin(labels, NO_LABEL)).all():
            cells[split] = labels
        if unlabelled.any():
            left_out.append(f"without {unlabelled.sum():,} unlabelled {split} images")
    classes, label_of = _classes(folder, indexes, header, cells)

    splits: dict[str, FileImages] = {}
    for split, labels in cells.items():
        parts = {name: indexes[name] for name in shards[split]}
        values, inverse = np.unique(labels, return_inverse=True)
        numbers = np.array([label_of.get(value, -1) for value in values.tolist()])[inverse]
        images = _images(folder, parts, numbers.clip(0), classes)
        images.groups = _groups(folder, list(parts.values()), header, settings)
        splits[split] = (
            images if numbers.min() >= 0 else images.subset(np.flatnonzero(numbers >= 0))
        )
        frame, size = images.places["expanded"].mean(), images.sizes.mean()
        if frame > max(LARGE_FRAME_BYTES, LARGE_FRAME_RATIO * size):
            notes.append(
                f"Loading the {split} images is slow: about {frame / 1e6:.1f} MB must be "
                "decompressed for each. Write the shards again with snappy, or uncompressed."
            )
    present = {name: {classes[n] for n in splits[name].present_classes()} for name in splits}
    if "train" in splits:
        if len(present["train"]) < 2:
            raise FeatmixError(
                f"The training shards in {folder} have only one class in {header}, and there "
                "must be two or more. The label -1 counts as no label."
            )
        for split in sorted(splits.keys() - {"train"}):
            require_same_names(present["train"], "train", present[split], split)
    sources = {id(splits[split]): shards[split] for split in splits}
    is_test_drawn = settle_splits(splits, folder, settings)
    layout = [
        f"{_described(sources[id(splits[name])])}{'' if is_test_drawn else f' for {ROLES[name]}'}"
        for name in ROLES
        if name in splits
    ]
    nothing = FileImages.from_names(folder, [], [])
    return Dataset(
        name=settings.name,
        classes=classes,
        train=splits.get("train", nothing),
        test=splits.get("test", nothing),
        val=splits.get("val"),
        layout=", ".join([*layout, f"labels from {header}", *left_out]),
        announces_layout=True,
        is_test_drawn=is_test_drawn,
        folder=folder,
        notes=notes,
    )


def _described(shards: Sequence[str]) -> str:
    return shards[0] if len(shards) == 1 else f"{shards[0]} and {len(shards) - 1:,} more"


def _read_indexes(
    folder: Path, shards: Sequence[str], settings: DatasetSettings
) -> dict[str, ShardIndex]:
    """The error has a line for each shard that cannot be read."""
    indexes, faults = {}, []
    with console.progress(f"Indexing {folder}", len(shards)) as advance:
        for name in shards:
            try:
                with naming_file(path := folder / name), path.open("rb") as file:
                    if file.read(24) == b"version https://git-lfs.":
                        raise ValueError("it is only a Git LFS pointer; run `git lfs pull`")
                    read = index_parquet if name.endswith(".parquet") else index_tar
                    indexes[name] = cached_index(path, settings, read)
            except Unreadable as error:
                faults.append(f"Cannot use {error.summary}.")
            advance(1)
    if faults:
        raise FeatmixError("\n".join(faults))
    return indexes


def _label_header(folder: Path, indexes: list[ShardIndex], settings: DatasetSettings) -> str:
    likely: list[str] = []
    for header in dict.fromkeys(header for index in indexes for header in index.headers.tolist()):
        # timm's shards have each label twice, in the .cls and in the .json.
        is_copy = any(
            all(np.array_equal(index.column(header), index.column(other)) for index in indexes)
            and not any(index.class_names(header) != index.class_names(other) for index in indexes)
            for other in likely
        )
        if not is_copy and (names_a_label(header) or indexes[0].class_names(header)):
            likely.append(header)
    if not (others := [header for index in indexes for header in index.all_headers.tolist()]):
        raise FeatmixError(
            f"The images in the shards of {folder} have no labels. Parquet needs a column of them, "
            "and WebDataset a KEY.cls or KEY.json for each. Unpack an ordinary archive first."
        )
    return choose_column("label", "label_column", settings.label_column, likely, others, folder)


def _classes(
    folder: Path, indexes: dict[str, ShardIndex], header: str, cells: dict[str, np.ndarray]
) -> tuple[list[str], dict[bytes, int]]:
    """Return the classes' names, and the label that each cell stands for."""
    values = {value for split in cells.values() for value in np.unique(split).tolist()}
    if not (texts := sorted(value.decode() for value in values - set(NO_LABEL))):
        raise FeatmixError(
            f"No image in {folder} has a label in {header}. Set dataset.label_column."
        )
    stated = {tuple(index.class_names(header)): name for name, index in indexes.items()}
    stated.pop((), None)
    if len(stated) > 1:
        raise FeatmixError(
            f"{' and '.join(list(stated.values())[:2])} in {folder} number their classes "
            "differently. Write all shards with the same ClassLabel."
        )
    if not stated and all(map(str.isdecimal, texts)):
        files = (above / name for above in Path(min(indexes)).parents for name in CLASS_FILES)
        if file := next((file for file in files if (folder / file).is_file()), None):
            lines = (folder / file).read_text("utf-8-sig", "replace").strip().splitlines()
            stated[tuple(line.strip() for line in lines)] = str(file)
    if not stated:
        texts = sorted(texts, key=Decimal) if all(map(DECIMAL.fullmatch, texts)) else texts
        return texts, {text.encode(): label for label, text in enumerate(texts)}
    ((classes, source),) = stated.items()
    if unknown := [text for text in texts if not text.isdecimal() or int(text) >= len(classes)]:
        raise FeatmixError(
            f"{folder} has the label {unknown[0]}, but {source} names only the classes 0 to "
            f"{len(classes) - 1}. Give it a name for each class, counted from 0."
        )
    return list(classes), {text.encode(): int(text) for text in texts}


def _images(
    folder: Path, indexes: dict[str, ShardIndex], labels: np.ndarray, classes: list[str]
) -> ShardImages:
    names = [np.char.add(os.fsencode(f"{name}/"), index.names) for name, index in indexes.items()]
    numbers = np.repeat(np.arange(len(names), dtype=np.int32), list(map(len, names)))
    places = np.concatenate([index.places for index in indexes.values()])
    return ShardImages(
        folder, list(indexes), numbers, np.concatenate(names), places, labels, classes
    )


def _groups(
    folder: Path, indexes: list[ShardIndex], label_header: str, settings: DatasetSettings
) -> np.ndarray | None:
    def cells(header: str) -> list[str]:
        return [cell.decode() for index in indexes for cell in index.column(header).tolist()]

    if (asked := settings.group_column) is None:
        for header in filter(names_a_group, indexes[0].headers.tolist()):
            count = len(set(values := cells(header)))
            if 2 < count < len(values) and not determines(cells(label_header), values):
                raise FeatmixError(
                    f"The column {header} in {folder} puts the images into {count:,} groups. Set "
                    f"dataset.group_column={header} to keep each group on one side of a split, "
                    "or dataset.group_column=none."
                )
    if asked in (None, "none"):
        return None
    others = indexes[0].all_headers.tolist()
    return group_ids(cells(choose_column("group", "group_column", asked, [], others, folder)))
