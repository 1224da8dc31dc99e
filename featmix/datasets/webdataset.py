"""Finds the samples of a WebDataset shard: a tar archive of files such as KEY.jpg and KEY.cls."""

import json
import tarfile
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np

from featmix.data.listing import USUAL_SUFFIXES, is_junk, pack, suffix_of
from featmix.data.settings import DatasetSettings
from featmix.data.shards import PLACE
from featmix.datasets.shard_index import ShardIndex, as_cells, choose_column, is_needed

CUT_OFF = "it is cut off or damaged; download or copy it again"
COMPRESSED = (b"\x1f\x8b", b"BZh9", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd")


def index_tar(path: Path, settings: DatasetSettings) -> ShardIndex:
    """A sample's columns are the suffixes of its text files, and the keys of its .json."""
    images: dict[str, dict[str, tuple[str, int, int]]] = defaultdict(dict)
    rows: dict[str, dict[str, Any]] = defaultdict(dict)
    with path.open("rb") as file:
        if file.read(8).startswith(COMPRESSED):
            raise ValueError("it is compressed, so it cannot be read in place; decompress it")
        file.seek(0)
        try:
            with tarfile.TarFile(fileobj=file) as archive:
                members, end = archive.getmembers(), archive.offset
        except tarfile.ReadError:
            raise ValueError(CUT_OFF) from None
        # tarfile stops silently at a missing or damaged header. A whole archive ends in zeros.
        file.seek(end)
        if set(file.read(4 * tarfile.RECORDSIZE)) != {0}:
            raise ValueError(CUT_OFF)
        for member in members:
            name = member.name.removeprefix("./")
            if member.isdir() or any(map(is_junk, name.split("/"))):
                continue
            if not member.isreg():
                raise ValueError(f"its {name} is a link; pack it with tar -h --hard-dereference")
            part = name.rpartition("/")[2].partition(".")[2]
            key = name.removesuffix(f".{part}")
            file.seek(member.offset_data)
            if part in images.get(key, ()):
                raise ValueError(f"it holds {name} twice; give each sample its own key")
            if suffix_of(part) in USUAL_SUFFIXES:
                images[key][part] = name, member.offset_data, member.size
            elif part == "json":
                rows[key] = _scalars(name, file.read(member.size)) | rows[key]
            elif part == "txt" or is_needed(part, settings):
                rows[key][part] = file.read(member.size).decode("utf-8-sig", "replace")

    all_headers = list(dict.fromkeys(header for key in images for header in rows[key]))
    headers = [header for header in all_headers if is_needed(header, settings)]
    if members and not images:
        raise ValueError("it holds no images; if it is an ordinary archive, unpack it first")
    if bare := [key for key in rows if key not in images and rows[key].keys() & headers]:
        raise ValueError(f"its sample {bare[0]} has a label and no image; write the shard again")
    found = [_image(parts, settings.file_column, path / key) for key, parts in images.items()]
    return ShardIndex(
        names=pack(name for name, _, _ in found),
        places=np.array([(at, 0, size, size, 0, size) for _, at, size in found], PLACE),
        headers=np.array(headers, str),
        cells=as_cells(
            [[rows[key].get(header) for key in images] for header in headers], len(found)
        ),
        classes=np.empty((0, 2), str),
        all_headers=np.array(all_headers, str),
    )


def _image(
    parts: dict[str, tuple[str, int, int]], asked: str | None, where: Path
) -> tuple[str, int, int]:
    return parts[choose_column("image", "file_column", asked, list(parts), [], where)]


def _scalars(name: str, text: bytes) -> dict[str, Any]:
    try:
        content = json.loads(text)
    except ValueError as error:
        raise ValueError(f"its {name} is not JSON ({error}); write the shard again") from None
    fields = content if isinstance(content, dict) else {"label": content}
    return {key: value for key, value in fields.items() if not isinstance(value, list | dict)}
