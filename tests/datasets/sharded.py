"""Writes one list of images as class folders, as Parquet and as WebDataset shards."""

import io
import json
import tarfile

import numpy as np
import pyarrow as pa
from PIL import Image
from pyarrow import parquet

CLASSES = ["ant", "bee", "cat"]


def samples(count, seed=0, side=12, kind="PNG"):
    """(name, bytes, label) of noise, in the order in which class folders are read."""
    rng, made = np.random.default_rng(seed), []
    for number in range(count):
        pixels, file = rng.integers(256, size=(side, side, 3), dtype=np.uint8), io.BytesIO()
        pixels[: side // 3] //= 128  # This part compresses.
        Image.fromarray(pixels).save(file, kind)
        made.append((f"{seed}_{number:03}.{kind.lower()}", file.getvalue(), 3 * number // count))
    return made


def write_folder(folder, rows):
    for name, content, label in rows:
        (folder / CLASSES[label]).mkdir(parents=True, exist_ok=True)
        (folder / CLASSES[label] / name).write_bytes(content)


def write_parquet(path, rows, columns=None, classes=CLASSES, image="image", **options):
    """`classes` makes each column a ClassLabel, as `datasets` stores one."""
    columns = columns or {"label": [label for *_, label in rows]}
    table = pa.table(
        {image: [{"bytes": content, "path": name} for name, content, _ in rows]} | columns
    )
    if classes:
        features = {name: {"names": classes, "_type": "ClassLabel"} for name in columns}
        info = {"info": {"features": {image: {"_type": "Image"}} | features}}
        table = table.replace_schema_metadata({"huggingface": json.dumps(info)})
    path.parent.mkdir(parents=True, exist_ok=True)
    parquet.write_table(table, path, **options)
    return path


def write_tar(path, rows, beside=lambda label: {"cls": str(label)}):
    path.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, "w") as archive:
        for name, content, label in rows:
            key = name.partition(".")[0]
            texts = {f"{key}.{suffix}": text.encode() for suffix, text in beside(label).items()}
            for member, data in ({name: content} | texts).items():
                info = tarfile.TarInfo(member)
                info.size = len(data)
                archive.addfile(info, io.BytesIO(data))
    return path


def write_all(root, **splits):
    """Write root/folder, root/parquet and root/tar, with two shards a split."""
    for split, rows in splits.items():
        write_folder(root / "folder" / split, rows)
        for number, half in enumerate([rows[: len(rows) // 2], rows[len(rows) // 2 :]]):
            write_parquet(root / f"parquet/data/{split}-{number:05}-of-00002.parquet", half)
            write_tar(root / f"tar/{split}-{number:06}.tar", half)
    (root / "tar/classes.txt").write_text("\n".join(CLASSES))
    return root


def contents(images):
    return [images.read(index, lambda file: file.read()) for index in range(len(images))]
