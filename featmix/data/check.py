"""`featmix data check`: read every file of a copy, and report all that is wrong with it."""

import hashlib
import os
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from PIL import Image

from featmix import console
from featmix.data import index
from featmix.data.dataset import Dataset
from featmix.data.file_cache import UNKNOWN, file_digest
from featmix.data.file_images import FileImages, list_images
from featmix.data.image_set import ImageSet
from featmix.data.leaks import find_leaks, leak_warnings
from featmix.data.reading import read_dataset
from featmix.data.samples import SampleSet, Unreadable
from featmix.data.settings import DatasetSettings
from featmix.data.threads import batches, in_threads
from featmix.errors import FeatmixError


@dataclass
class CheckReport:
    dataset: Dataset | None  # None when not even its layout could be read
    problems: list[str] = field(default_factory=list)
    further_images: dict[str, int] = field(default_factory=dict)  # by their folder's title
    warnings: list[str] = field(default_factory=list)  # on blank images, and shared samples

    @property
    def ok(self) -> bool:
        """Whether the copy can be trained on. It may still be smaller than the official set."""
        return not self.problems

    def lines(self) -> list[str]:
        dataset = self.dataset
        if dataset is None:
            return list(self.problems)
        lines = [f"Dataset: {dataset.name}"]
        if dataset.folder:
            lines.append(f"Folder: {dataset.folder}")
        lines.append(f"Layout: {dataset.layout}")
        sample = dataset.train.noun
        nouns = (f"Training {sample}s", f"Test {sample}s", *["Classes"] * bool(dataset.classes))
        for place, noun in enumerate(nouns):
            official = f" (official: {dataset.official[place]:,})" if dataset.official else ""
            lines.append(f"{noun}: {dataset.counts()[place]:,}{official}")
        if dataset.val is not None:
            lines.append(f"Validation {sample}s: {len(dataset.val):,}")
        lines += [f"{title} images: {count:,}" for title, count in self.further_images.items()]
        if dataset.shortfalls:
            lines.append("Results on this copy are not comparable with published ones.")
        lines += dataset.notes + [f"Warning: {warning}" for warning in self.warnings]
        if self.ok:
            return [*lines, f"Every {sample} is readable."]
        return [*lines, *self.problems, f"Missing or unreadable files: {len(self.problems):,}"]


def check_dataset(settings: DatasetSettings, folders: dict[str, str] | None = None) -> CheckReport:
    """Checks the whole copy, whatever subset the settings ask for. Never downloads."""
    settings.check()
    try:
        with index.rebuilding():
            dataset = read_dataset(settings)
    except FeatmixError as error:
        return CheckReport(None, str(error).splitlines())
    report = CheckReport(dataset)
    splits = dataset.splits()
    further = []
    for title, folder in (folders or {}).items():
        with index.rebuilding():
            further.append(list_images(folder, unchecked=True))
        report.further_images[title] = len(further[-1])
    report.problems = [error.summary for error in dataset.faults]
    pixels = {}
    for name, samples in splits.items():
        # Other samples in memory were checked as they were read.
        if samples.on_disk or isinstance(samples, ImageSet):
            problems, pixels[name] = _read(samples)
            report.problems += problems
    report.problems += unreadable_files(further)
    for files in [files for samples in splits.values() for files in _files(samples)] + further:
        if not files.as_stored:
            files.findings(check_dates=True)
        for remark, indices in files.remarked().items():
            report.warnings += [f"{files.path(at)} is {remark}." for at in indices]
    report.warnings += [leak.message for leak in find_leaks(dataset, pixels)]
    if report.ok and not isinstance(dataset.train, ImageSet):  # a digest needs a readable file
        report.warnings += leak_warnings(dataset)
    return report


def unreadable_files(on_disk: Sequence[SampleSet]) -> list[str]:
    """Each such file's path, with the reason."""
    return [problem for samples in on_disk for problem in _read(samples)[0]]


class _Batch(NamedTuple):
    problems: list[str]
    pixels: list[int]  # each image's digest, after decoding
    files: list[int]  # each file's


def _read(samples: SampleSet) -> tuple[list[str], np.ndarray]:
    """The problems, and the digests of the pixels. Those of the files go to the cache."""
    found, work, began = _Batch([], [], []), batches(len(samples), 64), time.time_ns()
    threads = min(32, (os.cpu_count() or 1) + 2)
    with console.progress("Checking files", len(samples)) as advance:
        for batch in in_threads(lambda places: _read_batch(samples, places), work, threads):
            found.problems.extend(batch.problems)
            found.pixels.extend(batch.pixels)
            found.files.extend(batch.files)
            advance(len(batch.pixels))
    digests = np.array(found.files, dtype=np.uint64)
    for files in _files(samples):
        own, digests = np.split(digests, [len(files)])
        files.digest_cache().store(own, began)
    return found.problems, np.array(found.pixels, dtype=np.uint64)


def _read_batch(samples: SampleSet, places: range) -> _Batch:
    batch = _Batch([], [], [])
    for place in places:
        try:
            batch.pixels.append(_pixel_digest(samples.load(place)))
        except Unreadable as error:
            batch.problems.append(error.summary)
            batch.pixels.append(UNKNOWN)
    if _files(samples):  # now, while the system still has their bytes in memory
        for files in _files(samples.subset(np.array(places))):
            batch.files.extend(file_digest(files.path(at)) for at in range(len(files)))
    return batch


def _pixel_digest(sample: object) -> int:
    if not isinstance(sample, Image.Image):
        return UNKNOWN
    return int.from_bytes(hashlib.sha256(f"{sample.size}".encode() + sample.tobytes()).digest()[:8])


def _files(samples: SampleSet) -> list[FileImages]:
    return samples.files() if isinstance(samples, ImageSet) else []
