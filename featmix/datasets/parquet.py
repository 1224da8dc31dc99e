"""Finds where each image lies in a Parquet file, so that it can be read without its row group.

pyarrow reads no less than a row group, which is 100 MB in the files of `datasets`. But a page of
the file holds each image's bytes in one piece. So pyarrow reads the images once, and each is looked
up in the pages. Recent releases of `datasets` do not compress these pages. Earlier ones put a whole
row group into one snappy page, but snappy compresses in blocks that can be expanded singly.
"""

import json
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from featmix.data.listing import pack
from featmix.data.samples import content_digest
from featmix.data.settings import DatasetSettings
from featmix.data.shards import CODECS, PLACE, expand
from featmix.datasets.shard_index import ShardIndex, as_cells, choose_column, is_needed
from featmix.errors import FeatmixError

SNAPPY_BLOCK = 65536
REWRITE = "write it again with `datasets`, or with pyarrow's default encodings"


def index_parquet(path: Path, settings: DatasetSettings) -> ShardIndex:
    try:
        from pyarrow import default_memory_pool, parquet
    except ImportError:
        raise FeatmixError(
            "Reading Parquet needs featmix's extra `parquet`: pip install pyarrow."
        ) from None
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - 4))
        if file.read() != b"PAR1":
            raise ValueError("it is cut off, or is not Parquet; download or copy it again")
        table = parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False)
        leaves = {leaf.path: number for number, leaf in enumerate(table.schema)}
        fields = {field.name: field.type for field in table.schema_arrow}
        images = {name: f"{name}.bytes" for name in fields if f"{name}.bytes" in leaves}
        images |= {
            name: name for name in fields if name in leaves and "binary" in str(fields[name])
        }
        image = choose_column("image", "file_column", settings.file_column, list(images), [], path)
        places: list[tuple[int, ...]] = []
        for group in range(table.num_row_groups):
            chunk = table.metadata.row_group(group).column(leaves[images[image]])
            places += _places(_values(table, images[image], [group]), _pages(file, chunk))

    # An image's own name may be missing, or may recur in another class, so its row comes first.
    names = [str(row) for row in range(len(places))]
    if f"{image}.path" in leaves:
        paths = _values(table, f"{image}.path", range(table.num_row_groups))
        names = [f"{row}/{Path(own).name}" if own else str(row) for row, own in enumerate(paths)]
    metadata = json.loads((table.schema_arrow.metadata or {}).get(b"huggingface", "{}"))
    features = metadata.get("info", {}).get("features") or {}
    scalars = [name for name in fields if name in leaves and name not in images]
    classes = {name: features.get(name, {}).get("names", []) for name in scalars}
    headers = [name for name in scalars if classes[name] or is_needed(name, settings)]
    columns = table.read(headers, use_threads=False).to_pydict()
    default_memory_pool().release_unused()  # The pool would keep the pages' memory.
    return ShardIndex(
        names=pack(names),
        places=np.array(places, PLACE),
        headers=np.array(headers, str),
        cells=as_cells([columns[header] for header in headers], len(names)),
        classes=np.array([(h, name) for h in headers for name in classes[h]], str).reshape(-1, 2),
        all_headers=np.array(scalars, str),
    )


def _values(table: Any, leaf: str, groups: Iterable[int]) -> Iterator[Any]:
    for batch in table.iter_batches(64, list(groups), [leaf], use_threads=False):
        (values,) = batch.columns
        yield from (values.flatten()[0] if values.type.num_fields else values).to_pylist()


class Page(NamedTuple):
    """A page's expanded bytes, and where its blocks begin and end, in them and in the file."""

    content: bytes
    codec: int
    bounds: list[int]
    offsets: list[int]

    def place(self, start: int, size: int) -> tuple[int, ...]:
        """Return a `PLACE` with the fewest blocks that hold these bytes of the content."""
        if CODECS[self.codec] == "uncompressed":
            return self.offsets[0] + start, self.codec, size, size, 0, size
        first, last = bisect_right(self.bounds, start) - 1, bisect_left(self.bounds, start + size)
        stored, expanded = (at[last] - at[first] for at in (self.offsets, self.bounds))
        return self.offsets[first], self.codec, stored, expanded, start - self.bounds[first], size


def _places(images: Iterator[bytes | None], pages: Iterator[Page]) -> Iterator[tuple[int, ...]]:
    """The pages hold the images in order, except that a dictionary page holds copies only once."""
    known: dict[int, tuple[int, ...]] = {}
    page, start = Page(b"", 0, [], []), 0
    for image in images:
        if not image:
            raise ValueError(
                "a row has no image bytes; if it has only a path, embed the images, as "
                "`push_to_hub` does, or else remove the row"
            )
        if (digest := content_digest(image)) not in known:
            while (start := page.content.find(image, start)) < 0:
                if (following := next(pages, None)) is None:
                    raise ValueError(f"its encoding splits the images' bytes; {REWRITE}")
                page, start = following, 0
            known[digest] = page.place(start, len(image))
        yield known[digest]


def _pages(file: BinaryIO, chunk: Any) -> Iterator[Page]:
    """The numbers are those of PageHeader's fields in Parquet's parquet.thrift."""
    offset = chunk.dictionary_page_offset or chunk.data_page_offset
    end, compression = offset + chunk.total_compressed_size, chunk.compression.lower()
    while offset < end:
        file.seek(offset)
        header = _thrift_struct(file)
        # A page of version 2 begins with its levels, which are never compressed.
        version_2 = header.get(8, {})
        levels = version_2.get(5, 0) + version_2.get(6, 0)
        start, offset = file.tell() + levels, file.tell() + header[3]
        name = compression if version_2.get(7, True) else "uncompressed"
        codec, size = CODECS.index("lz4_raw" if name == "lz4" else name), header[2] - levels
        file.seek(start)
        if name == "snappy":
            _varint(file)
            start = file.tell()
            yield _snappy_page(file.read(offset - start), start, size)
        else:
            content = expand(file.read(offset - start), codec, size)
            yield Page(content, codec, [0, size], [start, offset])


def _snappy_page(stream: bytes, offset: int, size: int) -> Page:
    """Find snappy's blocks by walking its elements. Each holds bytes, or copies earlier ones."""
    codec, bounds, ends, at, expanded = CODECS.index("snappy"), [0], [0], 0, 0
    while at < len(stream):
        length, kind = divmod(stream[at], 4)
        if kind == 0:
            digits = stream[at + 1 : at + length - 58] if length >= 60 else b""
            length = int.from_bytes(digits, "little") if digits else length
            at += len(digits) + length + 2
        else:
            length = length % 8 + 3 if kind == 1 else length
            at += (2, 3, 5)[kind - 1]
        expanded += length + 1
        if expanded % SNAPPY_BLOCK == 0 or expanded == size:
            bounds.append(expanded)
            ends.append(at)
    # The format allows a copy to reach into an earlier block, though the usual writers never do.
    with suppress(OSError):
        spans = zip(pairwise(ends), pairwise(bounds), strict=True)
        blocks = [expand(stream[a:b], codec, high - low) for (a, b), (low, high) in spans]
        return Page(b"".join(blocks), codec, bounds, [offset + end for end in ends])
    return Page(expand(stream, codec, size), codec, [0, size], [offset, offset + len(stream)])


def _thrift_struct(file: BinaryIO) -> dict[int, Any]:
    """Read a struct in Thrift's compact protocol, with the types that a page's header has."""
    fields: dict[int, Any] = {}
    number = 0
    while head := file.read(1)[0]:
        step, kind = divmod(head, 16)
        number = number + step if step else _varint(file) // 2
        match kind:
            case 1 | 2:
                fields[number] = kind == 1
            case 4 | 5 | 6:  # The lowest bit is the sign, and no size is negative.
                fields[number] = _varint(file) // 2
            case 8:
                fields[number] = file.read(_varint(file))
            case 12:
                fields[number] = _thrift_struct(file)
            case _:
                raise ValueError(f"a page has an unknown header; {REWRITE}")
    return fields


def _varint(file: BinaryIO) -> int:
    more, digit = divmod(file.read(1)[0], 128)
    return digit + 128 * _varint(file) if more else digit
