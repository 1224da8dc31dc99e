"""What one shard holds, in any format. It is found once, and then kept in the cache."""

import re
import time
from collections.abc import Callable, Collection, Iterable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from featmix.data.cache import SETTLED_AFTER_NS, file_stamp, load_arrays, store_arrays
from featmix.data.locate import plain
from featmix.data.settings import DatasetSettings
from featmix.datasets.class_folders import words_of
from featmix.datasets.list_tables import GROUP_WORDS, LABEL_HEADERS
from featmix.errors import FeatmixError

# Raise the number when a shard would be indexed differently.
CACHE_KIND = "shards-1"
LABEL_NAME = re.compile("|".join([*LABEL_HEADERS, "cls", "(fine|coarse)labels?"]))


class ShardIndex(NamedTuple):
    names: np.ndarray  # (N,) bytes: each image's name within the shard
    places: np.ndarray  # (N,) of the dtype PLACE
    headers: np.ndarray  # (C,) str: the columns that could be labels or groups, or were asked for
    cells: np.ndarray  # (C, N) bytes: their values as text; a missing value is empty
    classes: np.ndarray  # (K, 2) str: a header and one of its class names, in the labels' order
    all_headers: np.ndarray  # str, for messages

    def column(self, header: str) -> np.ndarray:
        rows = self.cells[self.headers == header]
        return rows[0] if len(rows) else np.zeros(len(self.names), "S1")

    def class_names(self, header: str) -> list[str]:
        return self.classes[self.classes[:, 0] == header, 1].tolist()


def cached_index(
    path: Path, settings: DatasetSettings, read: Callable[[Path, DatasetSettings], ShardIndex]
) -> ShardIndex:
    stamp, stored = file_stamp(path), load_arrays(CACHE_KIND, path)
    key = repr((stamp, settings.file_column, settings.label_column, settings.group_column))
    if stored.pop("key", None) == key:
        return ShardIndex(**stored)
    is_settled = stamp[2] < time.time_ns() - SETTLED_AFTER_NS
    index = read(path, settings)
    if is_settled:
        store_arrays(CACHE_KIND, path, key=key, **index._asdict())
    return index


def as_cells(columns: Collection[Iterable[Any]], rows: int) -> np.ndarray:
    texts = [[b"" if x is None else str(x).strip().encode() for x in column] for column in columns]
    return np.array(texts, np.bytes_).reshape(len(columns), rows)


def names_a_label(header: str) -> bool:
    return bool(LABEL_NAME.fullmatch(plain(header)))


def names_a_group(header: str) -> bool:
    return any(GROUP_WORDS.fullmatch("".join(words_of(header)[-n:])) for n in (1, 2, 3))


def is_needed(header: str, settings: DatasetSettings) -> bool:
    """Other columns, such as captions, could be larger than the rest of the index."""
    is_asked = header in (settings.label_column, settings.group_column)
    return is_asked or names_a_label(header) or names_a_group(header)


def choose_column(
    what: str, key: str, asked: str | None, likely: list[str], others: Iterable[str], where: Path
) -> str:
    """Return the column that `dataset.KEY` asks for, or else the only likely one."""
    known = list(dict.fromkeys([*likely, *others]))
    if asked in known or (asked is None and len(likely) == 1):
        return asked or likely[0]
    if asked is None and likely:
        raise FeatmixError(
            f"In {where}, {' and '.join(likely)} could each be the {what}. Choose one, as in "
            f"dataset.{key}={likely[0]}."
        )
    finding = f"has no {what} column {asked}" if asked else f"has no column that holds one {what}"
    remedy = f"Set dataset.{key} to one of: {', '.join(known[:20])}." if known else ""
    raise FeatmixError(f"{where} {finding}{'' if asked else ' a row'}. {remedy}".strip())
