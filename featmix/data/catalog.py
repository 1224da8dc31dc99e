"""From the `dataset` settings to samples that are ready to train on."""

from dataclasses import replace

from featmix import console
from featmix.data import subsets
from featmix.data.dataset import Dataset
from featmix.data.download import download_dataset
from featmix.data.locate import DatasetAbsent
from featmix.data.reading import read_dataset
from featmix.data.samples import SampleSet
from featmix.data.settings import DatasetSettings
from featmix.errors import FeatmixError


def open_dataset(settings: DatasetSettings) -> Dataset:
    try:
        dataset = read_dataset(settings)
    except DatasetAbsent as absent:
        if not (absent.source and absent.source.is_automatic):
            raise
        download_dataset(settings)
        dataset = read_dataset(settings)
    for error in dataset.faults:
        raise error

    train, test = dataset.train.prepared(), dataset.test.prepared()
    val = None if dataset.val is None else dataset.val.prepared()
    train = _balanced(train, settings.train_size, "train_size")
    test = _balanced(test, settings.test_size, "test_size")
    if settings.val_fraction:
        if val is not None:
            raise FeatmixError(
                f"{dataset.folder} has validation images of its own. Remove dataset.val_fraction."
            )
        train, val = _hold_out(train, settings.val_fraction)

    if dataset.shortfalls:
        console.warn(
            f"{dataset.folder} is not the official {dataset.name}, so results are not comparable "
            f"with published ones. {' '.join(dataset.shortfalls)}"
        )
    for note in dataset.notes:
        console.warn(note)
    return replace(dataset, train=train, test=test, val=val)


def _balanced(samples: SampleSet, size: int | None, key: str) -> SampleSet:
    if size is None:
        return samples
    if size > len(samples):
        raise FeatmixError(
            f"dataset.{key}={size} is more than the {len(samples):,} {samples.noun}s that there "
            "are. Lower it, or set it to null."
        )
    return samples.subset(subsets.balanced(samples.labels, size))


def _hold_out(samples: SampleSet, fraction: float) -> tuple[SampleSet, SampleSet]:
    kept, held = subsets.stratified(samples.labels, fraction)
    if not len(held):
        raise FeatmixError(
            f"dataset.val_fraction={fraction} holds out none of the {len(samples):,} training "
            f"{samples.noun}s (each class keeps one). Raise it, or train on more."
        )
    return samples.subset(kept), samples.subset(held)
