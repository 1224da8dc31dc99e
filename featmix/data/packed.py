"""Containers of images that featmix does not open, so that an error can name them."""

import os
import re
from itertools import islice
from pathlib import Path

SEARCHED_FOLDERS = 200
EXPORT = "Export the images to train/CLASS/ and test/CLASS/, or read them with a dataset plugin."
UNPACK = "Unpack it first."
KINDS = (
    (r".*\.parquet", "a Parquet file", EXPORT),
    (r".*\.arrow", "an Arrow file", EXPORT),
    (r".*\.tfrec.*|(train|validation|test)-\d+-of-\d+", "a TFRecord shard", EXPORT),
    (r".*\.(mdb|lmdb)", "an LMDB database", EXPORT),
    (r".*\.(rec|beton|mds|h5|hdf5|npz)|.*-ubyte(\.gz)?", "a file of packed images", EXPORT),
    (r"(.*[-_.])?\d{3,}\.tar(\.gz)?", "a WebDataset shard or another tar archive", EXPORT),
    (r".*\.(tar|tgz|tar\.\w+|zip|7z|rar)", "an archive (or a WebDataset shard)", UNPACK),
)


def packed_hint(folder: Path) -> str:
    """Sentences to append to a message, or nothing when the folder holds no such file."""
    walk = islice(os.walk(folder), SEARCHED_FOLDERS)
    files = sorted((name, parent) for parent, _, names in walk for name in names[:1000])
    for pattern, kind, remedy in KINDS:
        for name, parent in files:
            if re.fullmatch(pattern, name, re.IGNORECASE):
                return f" {Path(parent, name)} is {kind}, which featmix does not read. {remedy}"
    return ""
