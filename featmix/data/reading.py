"""A dataset's copy on disk, read by its reader and compared with the official set."""

from collections.abc import Callable

import numpy as np

from featmix.data.dataset import Dataset
from featmix.tasks.classification.readers import aircraft
from featmix.tasks.classification.readers import cars
from featmix.tasks.classification.readers import cifar
from featmix.tasks.classification.readers import cub
from featmix.tasks.classification.readers import digits
from featmix.tasks.classification.readers import folder
from featmix.tasks.classification.readers import imagenet
from featmix.tasks.shapes import modelnet
from featmix.tasks.detection import voc
from featmix.data.settings import DatasetSettings
from featmix.errors import FeatmixError

READERS: dict[str, Callable[[DatasetSettings], Dataset]] = {
    "digits": digits.read,
    "cifar10": cifar.read,
    "cifar100": cifar.read,
    "imagenet": imagenet.read,
    "cub": cub.read,
    "aircraft": aircraft.read,
    "cars": cars.read,
    "folder": folder.read,
    "modelnet10": modelnet.read,
    "modelnet40": modelnet.read,
    "voc": voc.read,
}


def read_dataset(settings: DatasetSettings) -> Dataset:
    """The whole copy as its lists and folders describe it. Its image files may yet be faulty."""
    settings.check()
    try:
        dataset = READERS[settings.name](settings)
    except OSError as error:
        where = error.filename or settings.root
        raise FeatmixError(f"Cannot read {where}: {error.strerror}.") from error
    plural = f"{dataset.train.noun}s"
    for split, samples in dataset.splits().items():
        if not len(samples):
            empty = FeatmixError(f"{dataset.folder} has no {split} {plural}. Restore that split.")
            raise next(iter(dataset.faults), empty)
    if dataset.official:
        nouns = (f"training {plural}", f"test {plural}", "classes")
        dataset.shortfalls += [
            f"The copy has {found:,} {noun}; the official set has {official:,}."
            for noun, found, official in zip(nouns, dataset.counts(), dataset.official, strict=True)
            if found != official
        ]
    unlearnable = dataset.test.labels[
        ~np.isin(dataset.test.labels, dataset.train.present_classes())
    ]
    if len(unlearnable):
        dataset.notes.append(
            f"{len(unlearnable):,} of the {len(dataset.test):,} test {plural} belong to classes "
            f"without training {plural}, such as {dataset.classes[unlearnable[0]]}."
        )
    return dataset
