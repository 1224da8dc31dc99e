"""CIFAR's classes, and the files of its python and binary archives."""

import codecs
import pickle
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from featmix.data.lists import read_names
from featmix.errors import FeatmixError

SIDE = 32
IMAGE_BYTES = 3 * SIDE * SIDE

CLASSES = {
    "cifar10": "airplane automobile bird cat deer dog frog horse ship truck",
    "cifar100": """
        apple aquarium_fish baby bear beaver bed bee beetle bicycle bottle bowl boy bridge bus
        butterfly camel can castle caterpillar cattle chair chimpanzee clock cloud cockroach
        couch crab crocodile cup dinosaur dolphin elephant flatfish forest fox girl hamster
        house kangaroo keyboard lamp lawn_mower leopard lion lizard lobster man maple_tree
        motorcycle mountain mouse mushroom oak_tree orange orchid otter palm_tree pear
        pickup_truck pine_tree plain plate poppy porcupine possum rabbit raccoon ray road rocket
        rose sea seal shark shrew skunk skyscraper snail snake spider squirrel streetcar
        sunflower sweet_pepper table tank telephone television tiger tractor train trout tulip
        turtle wardrobe whale willow_tree wolf woman worm
    """,
}


class Archive(NamedTuple):
    kind: str  # "python" or "binary"
    train: tuple[str, ...]
    test: str
    names: str
    # Where a label lies: under this key of a pickle, or in the last of so many leading bytes.
    label_key: str = ""
    label_bytes: int = 0


_BATCHES = tuple(f"data_batch_{number}" for number in range(1, 6))
_BINARY_BATCHES = tuple(f"{batch}.bin" for batch in _BATCHES)
ARCHIVES = {
    "cifar10": (
        Archive("python", _BATCHES, "test_batch", "batches.meta", label_key="label"),
        Archive("binary", _BINARY_BATCHES, "test_batch.bin", "batches.meta.txt", label_bytes=1),
    ),
    "cifar100": (
        Archive("python", ("train",), "test", "meta", label_key="fine_label"),
        Archive("binary", ("train.bin",), "test.bin", "fine_label_names.txt", label_bytes=2),
    ),
}


def read_batch(archive: Archive, path: Path, classes: int) -> tuple[np.ndarray, np.ndarray]:
    """Pixels (N, 32, 32, 3) and labels (N,)."""
    if not path.is_file():
        raise _invalid(path, "is missing")
    if archive.kind == "python":
        pixels, labels = _unpickle(path, "data", f"{archive.label_key}s")
    else:
        raw, record = np.fromfile(path, dtype=np.uint8), archive.label_bytes + IMAGE_BYTES
        if len(raw) % record:
            raise _invalid(path, f"is cut short: it does not hold whole records of {record} bytes")
        rows = raw.reshape(-1, record)
        pixels, labels = rows[:, archive.label_bytes :], rows[:, archive.label_bytes - 1]
    if not pixels.size:
        raise _invalid(path, "is empty")
    if pixels.shape[1:] in ((IMAGE_BYTES,), (3, SIDE, SIDE)):
        pixels = pixels.reshape(-1, 3, SIDE, SIDE).transpose(0, 2, 3, 1)
    if pixels.shape[1:] != (SIDE, SIDE, 3) or pixels.dtype != np.uint8:
        raise _invalid(path, f"holds {pixels.dtype} of shape {pixels.shape}, not CIFAR's images")
    if labels.shape != (len(pixels),):
        raise _invalid(path, f"has {len(pixels):,} images but labels of shape {labels.shape}")
    if not np.isin(labels, np.arange(classes)).all():
        raise _invalid(path, f"has labels outside 0 to {classes - 1}")
    return pixels, labels.astype(np.int64)


def read_class_names(archive: Archive, path: Path) -> list[str]:
    if archive.kind == "binary":
        return read_names(path)
    (names,) = _unpickle(path, f"{archive.label_key}_names")
    return [_text(name) for name in names.ravel().tolist()]


def _invalid(path: Path, reason: str) -> FeatmixError:
    return FeatmixError(f"{path} {reason}. Restore it, or move its folder away to download CIFAR.")


def _text(value: Any) -> str:
    return value.decode("latin-1") if isinstance(value, bytes) else str(value)


def _unpickle(path: Path, *keys: str) -> list[np.ndarray]:
    with path.open("rb") as file:
        try:
            content = _ArraysOnly(file, encoding="latin1").load()
            # Copies that passed through Python 3 often have bytes as keys.
            entries = {_text(key): value for key, value in content.items()}
            return [np.asarray(entries[key]) for key in keys]
        except KeyError as error:
            raise _invalid(path, f"has no entry {error}") from error
        except Exception as error:  # a damaged pickle can raise anything
            raise _invalid(path, f"is damaged or not CIFAR's ({error})") from error


_NUMPY_BUILDERS = {
    "multiarray._reconstruct": lambda *_: np.empty(0, dtype=np.uint8),
    "multiarray.scalar": np.int64(0).__reduce__()[0],
    "numeric._frombuffer": np.empty(1).__reduce_ex__(5)[0],
}
_ALLOWED = {
    # Only ever an argument of _reconstruct, so it need not be callable.
    "numpy.ndarray": None,
    "numpy.dtype": np.dtype,
    # How Python 3 writes bytes in protocol 2.
    "_codecs.encode": lambda text, _: codecs.encode(text, "latin-1"),
    **{
        f"numpy.{core}.{name}": builder
        for core in ("core", "_core")
        for name, builder in _NUMPY_BUILDERS.items()
    },
}


class _ArraysOnly(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if f"{module}.{name}" not in _ALLOWED:
            raise pickle.UnpicklingError(f"it asks for {module}.{name}; only arrays are loaded")
        return _ALLOWED[f"{module}.{name}"]
