"""CIFAR-10 and CIFAR-100: the python archive, the binary archive, or class folders.

Every layout gives a class its official label. Class folders hold the images in another order than
an archive does, so their runs differ.
"""

import codecs
import pickle
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from featmix.data.dataset import Counts, Dataset
from featmix.data.download import SOURCES
from featmix.data.images import ArrayImages, FileImages, ImageSet
from featmix.data.lists import read_names
from featmix.data.locate import (
    absent,
    candidates,
    choose_copy,
    image_folder,
    plain,
    root_of,
    subfolders,
)
from featmix.data.samples import Unreadable
from featmix.data.settings import DatasetSettings, register_dataset
from featmix.data.threads import in_threads
from featmix.datasets.class_folders import TEST, TRAIN, VAL, ClassFolders, numbered
from featmix.errors import FeatmixError, did_you_mean

SIDE = 32
IMAGE_BYTES = 3 * SIDE * SIDE
MEAN = (125.3 / 255, 123.0 / 255, 113.9 / 255)
STD = (63.0 / 255, 62.1 / 255, 66.7 / 255)
FOLDER_ENDINGS = ("batches-py", "python", "batches-bin", "binary", "dataset", "images", "png")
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


class CifarFormat(NamedTuple):
    """The files of one official archive."""

    kind: str  # "python" or "binary"
    train: tuple[str, ...]
    test: str
    names: str
    # A label lies under this key of a pickle, or in the last of this many leading bytes.
    label_key: str = ""
    label_bytes: int = 0


_BATCHES = tuple(f"data_batch_{number}" for number in range(1, 6))
_BINARY_BATCHES = tuple(f"{batch}.bin" for batch in _BATCHES)
FORMATS = {
    "cifar10": (
        CifarFormat("python", _BATCHES, "test_batch", "batches.meta", label_key="label"),
        CifarFormat("binary", _BINARY_BATCHES, "test_batch.bin", "batches.meta.txt", label_bytes=1),
    ),
    "cifar100": (
        CifarFormat("python", ("train",), "test", "meta", label_key="fine_label"),
        CifarFormat("binary", ("train.bin",), "test.bin", "fine_label_names.txt", label_bytes=2),
    ),
}


class CifarFiles(FileImages):
    """CIFAR's images in class folders. A run holds them in memory, as it holds an archive's."""

    def load(self, index: int) -> Image.Image:
        image = super().load(index)
        if image.size != (SIDE, SIDE):
            reason = f"it has {image.width} × {image.height} pixels, not CIFAR's {SIDE} × {SIDE}"
            raise Unreadable.at(self.path(index), reason)
        return image

    def prepared(self) -> ArrayImages:
        self.require_files()
        pixels = np.empty((len(self), SIDE, SIDE, 3), dtype=np.uint8)
        images = in_threads(self.load, range(len(self)), 1, 64, title=f"Reading {self.root}")
        for index, image in enumerate(images):
            pixels[index] = np.asarray(image)
        return ArrayImages(pixels, self.labels)


@register_dataset("cifar10")
@register_dataset("cifar100")
def read(settings: DatasetSettings) -> Dataset:
    name, folder = settings.name, _locate(settings)
    archive = _archive_in(folder, name)
    dataset = _read_archive(name, folder, archive) if archive else _read_folders(name, folder)
    dataset.folder, dataset.mean, dataset.std = folder, MEAN, STD
    dataset.official = Counts(50_000, 10_000, len(CLASSES[name].split()))
    return dataset


def _locate(settings: DatasetSettings) -> Path:
    """The layouts hold the same images, and are tried in a fixed order."""
    name, root = settings.name, root_of(settings)
    dashed = name.replace("cifar", "cifar-")
    names = [*(f"{dashed}-{ending}" for ending in FOLDER_ENDINGS), dashed, name, "cifar"]
    folders = list(candidates(root, names))
    layouts = [[path for path in folders if _archive_in(path, name) == a] for a in FORMATS[name]]
    layouts.append([path for path in folders if subfolders(path, TRAIN)])
    # A lone test/ counts only in a folder named after CIFAR. Elsewhere it may be another set's.
    layouts.append([f for f in folders if "cifar" in plain(f.name) and subfolders(f, TEST)])
    for copies in layouts:
        if folder := choose_copy(copies, names):
            return folder
    for folder in folders:
        if any((folder / known.names).is_file() for known in FORMATS[name]):
            raise FeatmixError(
                f"{folder} has {name}'s class names but none of its batch files. Restore them, "
                "or move the folder away to download it."
            )
    for other in FORMATS:
        if _archive_in(root, other):
            raise FeatmixError(f"{root} holds {other}, not {name}. Change dataset or dataset.root.")
    raise absent(settings, "batch files or train/", SOURCES[name])


def _archive_in(folder: Path, name: str) -> CifarFormat | None:
    for archive in FORMATS[name]:
        if any((folder / file).is_file() for file in (*archive.train, archive.test)):
            return archive
    return None


def _read_folders(name: str, folder: Path) -> Dataset:
    classes, notes = CLASSES[name].split(), []
    by_name = numbered([plain(known) for known in classes])

    def images(root: Path) -> ImageSet:
        # The innermost folder is the class, since some copies of CIFAR-100 have SUPERCLASS/CLASS/.
        tree, label_of = ClassFolders(root, level=-1), {}
        tree.require_classes()
        notes.extend(tree.notes)
        for found in sorted(tree.classes):
            label = int(found) if found.isdecimal() else by_name.get(plain(found))
            if label is None or label >= len(classes):
                raise FeatmixError(
                    f"{root} has a folder {found}, which is no class of {name}."
                    f"{did_you_mean(found, classes)} Rename it, correct dataset.root, "
                    "or use dataset=folder."
                )
            label_of[found] = label
        return tree.images(label_of, CifarFiles)

    train_root = image_folder(folder, *TRAIN)
    test_root = image_folder(folder, *TEST) or image_folder(folder, *VAL)
    if test_root is None:
        raise FeatmixError(f"{folder} has train/ but no test/. Restore test/CLASS/.")
    train = images(train_root) if train_root else CifarFiles.from_names(folder, [], [])
    test, layout = images(test_root), "class folders"
    return Dataset(name=name, classes=classes, train=train, test=test, layout=layout, notes=notes)


def _read_archive(name: str, folder: Path, archive: CifarFormat) -> Dataset:
    classes = official = CLASSES[name].split()
    if (folder / archive.names).is_file():
        classes = read_class_names(archive, folder / archive.names)
    batches, errors = [], []
    train_files = archive.train if any((folder / file).exists() for file in archive.train) else ()
    for file in (*train_files, archive.test):
        try:
            batches.append(_read_batch(archive, folder / file, len(classes)))
        except FeatmixError as error:
            errors.append(str(error))
    if errors:
        raise FeatmixError("\n".join(errors))

    relabel = np.arange(len(classes))
    label_of = numbered([plain(known) for known in official])
    if all(plain(found) in label_of for found in classes):
        relabel, classes = np.array([label_of[plain(found)] for found in classes]), official
    elif len(classes) > len(official):
        raise FeatmixError(
            f"{folder / archive.names} names {len(classes)} classes, not {len(official)}. "
            "Restore it, or remove it to use the official names."
        )

    def joined(batches: list[tuple[np.ndarray, np.ndarray]]) -> ArrayImages:
        pixels, labels = zip(*batches, strict=True)
        return ArrayImages(np.concatenate(pixels), relabel[np.concatenate(labels)])

    test = joined(batches[-1:])
    return Dataset(
        name=name,
        classes=classes,
        train=joined(batches[:-1]) if train_files else test.subset(np.arange(0)),
        test=test,
        layout=f"the {archive.kind} archive",
        notes=[] if train_files else [f"{folder / archive.train[0]} is missing."],
    )


def _read_batch(archive: CifarFormat, path: Path, classes: int) -> tuple[np.ndarray, np.ndarray]:
    """Return pixels (N, 32, 32, 3) and labels (N,)."""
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


def read_class_names(archive: CifarFormat, path: Path) -> list[str]:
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
        except Exception as error:  # A damaged pickle can raise anything.
            raise _invalid(path, f"is damaged or not CIFAR's ({error})") from error


_NUMPY_BUILDERS = {
    "multiarray._reconstruct": lambda *_: np.empty(0, dtype=np.uint8),
    "multiarray.scalar": np.int64(0).__reduce__()[0],
    "numeric._frombuffer": np.empty(1).__reduce_ex__(5)[0],
}
_ALLOWED = {
    # This is only ever an argument of _reconstruct, so it need not be callable.
    "numpy.ndarray": None,
    "numpy.dtype": np.dtype,
    # Python 3 writes bytes with this function in protocol 2.
    "_codecs.encode": lambda text, _: codecs.encode(text, "latin-1"),
    **{
        f"numpy.{core}.{name}": builder
        for core in ("core", "_core")
        for name, builder in _NUMPY_BUILDERS.items()
    },
}


class _ArraysOnly(pickle.Unpickler):
    """Loads arrays and plain data, so that a file cannot run code."""

    def find_class(self, module: str, name: str) -> Any:
        if f"{module}.{name}" not in _ALLOWED:
            raise pickle.UnpicklingError(f"it asks for {module}.{name}; only arrays are loaded")
        return _ALLOWED[f"{module}.{name}"]
