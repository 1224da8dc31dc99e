"""From the `dataset` settings to samples that are ready to train on."""

from dataclasses import replace
from typing import Any

import numpy as np

from featmix import console, rng
from featmix.data.cache import MISSING
from featmix.data.dataset import Dataset
from featmix.data.download import install
from featmix.data.images import FileImages, TorchImages, measure_pixel_range, set_pixel_range
from featmix.data.locate import DatasetAbsent, root_of
from featmix.data.samples import SampleSet
from featmix.data.settings import DatasetSettings
from featmix.data.splits import PUBLISHED_OVERLAP, balanced, hold_out, long_tailed
from featmix.errors import FeatmixError
from featmix.registry import DATASETS


def open_dataset(
    settings: DatasetSettings, for_scoring: bool = False, classes: list[str] | None = None
) -> Dataset:
    """Read a dataset, check its files, and take the subsets that the settings ask for.

    For scoring, the training samples may be absent. The test samples then take their labels from
    the network's `classes`, because they may lack some classes.
    """
    try:
        dataset = read_dataset(settings, needs_train=not for_scoring)
    except DatasetAbsent as absent:
        if not (absent.source and absent.source.is_automatic):
            raise
        download_dataset(settings)
        dataset = read_dataset(settings)
    if dataset.faults:
        raise dataset.faults[0]

    if for_scoring and not _has_files(dataset.train):
        dataset = _without_train(dataset, classes)
        if settings.val_fraction:
            console.warn("The validation split is not scored: it is part of the training set.")
        settings = replace(settings, train_size=None, imbalance=1.0, val_fraction=0.0)
    if settings.first_classes:
        dataset = _first_classes(dataset, settings.first_classes)

    train, test = dataset.train.prepared(), dataset.test.prepared()
    val = None if dataset.val is None else dataset.val.prepared()
    scale_deep_images(dataset, settings, may_measure=not for_scoring)
    train = balanced_subset(train, settings.train_size, "train_size")
    if settings.imbalance > 1:
        train = _long_tailed(train, dataset.classes, settings.imbalance)
    test = balanced_subset(test, settings.test_size, "test_size")
    if settings.val_fraction:
        if val is not None:
            raise FeatmixError(
                f"{dataset.folder} has validation {val.noun}s of its own. Remove "
                "dataset.val_fraction."
            )
        by_content = settings.splits_by_content
        train, val = hold_out(train, settings.val_fraction, "val_fraction", by_content)

    if dataset.announces_layout:
        console.say_once(f"Reading {dataset.folder}: {dataset.layout}.")
    if dataset.shortfalls:
        console.warn(
            f"{dataset.folder} is not the official {dataset.name}, so results are not comparable "
            f"with published ones. {' '.join(dataset.shortfalls)}"
        )
    for note in dataset.notes:
        console.warn(note)
    return replace(dataset, train=train, test=test, val=val)


def read_dataset(settings: DatasetSettings, needs_train: bool = True) -> Dataset:
    """Return the whole copy as its lists and folders describe it. Its files may be damaged."""
    dataset = _call_reader(settings)
    if dataset.is_test_drawn and not len(dataset.test):
        dataset = _with_drawn_test(dataset, settings)
    if settings.is_published:
        dataset.tolerated_overlap = max(dataset.tolerated_overlap, PUBLISHED_OVERLAP)
    has_train, plural = bool(len(dataset.train)), f"{dataset.train.noun}s"
    for split, samples in dataset.splits().items():
        if len(samples) or (split == "train" and not needs_train):
            continue
        if dataset.faults:
            raise dataset.faults[0]
        use = ", so it serves only `featmix eval`" if split == "train" and len(dataset.test) else ""
        raise FeatmixError(
            f"{dataset.folder or dataset.name} has no {split} {plural}{use}. Restore that split. "
            f"{' '.join(dataset.notes)}".strip()
        )
    if dataset.official:
        for samples in dataset.splits().values():
            if isinstance(samples, FileImages):
                samples.set_decoding(as_stored=True)  # The published results read them so.
        nouns = (f"training {plural}", f"test {plural}", "classes")
        dataset.shortfalls += [
            f"The copy has {found:,} {noun}; the official set has {official:,}."
            for noun, found, official in zip(nouns, dataset.counts(), dataset.official, strict=True)
            if found != official and (has_train or noun == nouns[1])
        ]
    labels = dataset.test.labels
    unlearnable = labels[~np.isin(labels, dataset.train.present_classes())]
    if len(unlearnable) and dataset.classes and has_train:
        dataset.notes.append(
            f"{len(unlearnable):,} of the {len(labels):,} test {plural} belong to classes "
            f"without training {plural}, such as {dataset.classes[unlearnable[0]]}."
        )
    return dataset


def download_dataset(settings: DatasetSettings) -> None:
    """Fetch the dataset unless a copy exists. A damaged copy is an error, and is left as it is."""

    def why_absent() -> DatasetAbsent | None:
        try:
            dataset = read_dataset(settings)
        except DatasetAbsent as absent:
            return absent
        for samples in dataset.splits().values():
            for files in samples.files():
                files.require_files()
        found = f"is already in {dataset.folder}" if dataset.folder else "needs no download"
        console.say(" ".join([f"{settings.name} {found}.", *dataset.shortfalls]))
        return None

    if absent := why_absent():
        if absent.source is None:
            raise FeatmixError(f"dataset={settings.name} cannot be downloaded. {absent}")
        install(absent.source, root_of(settings), why_absent)


def scale_deep_images(dataset: Dataset, settings: DatasetSettings, may_measure: bool) -> None:
    """Give all splits one range: `dataset.pixel_range`, or else that of the training images."""
    splits = dataset.splits().values()
    measured = measure_pixel_range(dataset.train, splits) if may_measure else None
    for samples in splits:
        set_pixel_range(samples, settings.pixel_range, measured)


def balanced_subset(samples: SampleSet, size: int | None, key: str) -> SampleSet:
    """Return `size` samples, as the setting `dataset.KEY` asks, or all samples if it is None."""
    if size is None:
        return samples
    if size > len(samples):
        raise FeatmixError(
            f"dataset.{key}={size} is more than the {len(samples):,} {samples.noun}s that there "
            "are. Lower it, or set it to null."
        )
    return samples.subset(balanced(samples.labels, size))


def _call_reader(settings: DatasetSettings) -> Dataset:
    settings.check()
    options = {} if "options" in settings.inactive() else settings.options
    entry = DATASETS[settings.name]
    try:
        if entry.is_builtin:
            return entry.target(settings, **options)
        # A split that a plugin draws must be the same in every run.
        with rng.fork_global_generators(0):
            return _checked(entry.target(settings, **options), settings.name)
    except OSError as error:
        where = error.filename or settings.root
        raise FeatmixError(f"Cannot read {where}: {error.strerror}.") from error


def _checked(dataset: Any, name: str) -> Dataset:
    """Check a plugin's dataset, and wrap any split that is a torch `Dataset`."""
    if not isinstance(dataset, Dataset):
        raise FeatmixError(f"dataset={name} must return a featmix.Dataset, not {dataset!r:.80}.")
    splits = dataset.splits()
    for split, samples in splits.items():
        if not isinstance(samples, SampleSet):
            splits[split] = samples = TorchImages(samples, f"dataset={name}'s {split} split")
        if np.ndim(samples.labels) != 1:
            raise FeatmixError(
                f"dataset={name}'s {split} labels have the shape {np.shape(samples.labels)}, and "
                "featmix trains on one label a sample. Give each the number of its class."
            )
        if (count := len(dataset.classes)) and not np.isin(samples.labels, range(count)).all():
            raise FeatmixError(
                f"dataset={name} has {count} classes, so labels 0 to {count - 1}, but its {split} "
                f"labels run from {samples.labels.min()} to {samples.labels.max()}."
            )
    return replace(dataset, classes=list(map(str, dataset.classes)), **splits)


def _with_drawn_test(dataset: Dataset, settings: DatasetSettings) -> Dataset:
    fraction = settings.test_fraction
    train, test = hold_out(dataset.train, fraction, "test_fraction", settings.splits_by_content)
    layout = (
        f"{dataset.layout}, split into {len(train):,} training and {len(test):,} test "
        f"{test.noun}s (dataset.test_fraction={fraction:g}, the same for every seed)"
    )
    return replace(dataset, train=train, test=test, layout=layout, announces_layout=True)


def _has_files(samples: SampleSet) -> bool:
    """An official list may name training images of which none is there."""
    if isinstance(samples, FileImages):
        return bool((samples.sizes != MISSING).any())
    return len(samples) > 0


def _without_train(dataset: Dataset, classes: list[str] | None) -> Dataset:
    dataset = replace(dataset, train=dataset.train.subset(np.arange(0)))
    if not classes or not set() < set(dataset.classes) <= set(classes):
        return dataset
    label_of = {name: label for label, name in enumerate(classes)}
    relabel = np.array([label_of[name] for name in dataset.classes])
    for samples in dataset.splits().values():
        samples.labels = relabel[samples.labels]
    return replace(dataset, classes=classes)


def _first_classes(dataset: Dataset, count: int) -> Dataset:
    if count > len(dataset.classes):
        raise FeatmixError(
            f"dataset.first_classes={count} is more than the {len(dataset.classes):,} classes that "
            "there are. Lower it, or set it to null."
        )
    splits: dict[str, Any] = {
        name: samples.subset(np.flatnonzero(samples.labels < count))
        for name, samples in dataset.splits().items()
    }
    return replace(dataset, classes=dataset.classes[:count], **splits)


def _long_tailed(samples: SampleSet, classes: list[str], imbalance: float) -> SampleSet:
    kept = samples.subset(long_tailed(samples.labels, len(classes), imbalance))
    if len(lost := np.setdiff1d(samples.labels, kept.labels)):
        raise FeatmixError(
            f"dataset.imbalance={imbalance:g} leaves the class {classes[lost[0]]} without training "
            f"{samples.noun}s. Lower it."
        )
    return kept
