"""`featmix data check`: read every file of a copy, and report all that is wrong with it."""

import os
from typing import NamedTuple

import numpy as np

from featmix.data.catalog import read_dataset, scale_deep_images
from featmix.data.dataset import Dataset
from featmix.data.images import FileImages, list_images
from featmix.data.listing import rebuilding
from featmix.data.samples import UNKNOWN, SampleSet, Unreadable
from featmix.data.settings import DatasetSettings
from featmix.data.shards import ShardImages
from featmix.data.splits import describe_left_out, without_seen
from featmix.data.threads import in_threads
from featmix.errors import FeatmixError


class CheckReport(NamedTuple):
    summary: list[str]  # This is empty if not even the layout could be read.
    problems: list[str]

    @property
    def ok(self) -> bool:
        """Whether the copy can be trained on. It may still be smaller than the official set."""
        return not self.problems

    def lines(self) -> list[str]:
        if self.summary and self.problems:
            return [*self.summary, *self.problems, f"Problems: {len(self.problems):,}"]
        return self.summary or self.problems


def check_dataset(settings: DatasetSettings, folders: dict[str, str] | None = None) -> CheckReport:
    """Check the whole copy, whatever subset the settings ask for. Nothing is downloaded.

    `folders` are further folders of images to check, by their titles, such as a method's pool.
    """
    settings.check()
    with rebuilding():
        try:
            dataset = read_dataset(settings)
        except FeatmixError as error:
            return CheckReport([], str(error).splitlines())
        further = {title: list_images(path, True) for title, path in (folders or {}).items()}
    summary, problems = _summary(dataset, further), [error.summary for error in dataset.faults]
    for samples in (*dataset.splits().values(), *further.values()):
        problems += _unreadable_files(samples)
    if problems:
        return CheckReport(summary, problems)
    try:
        scale_deep_images(dataset, settings, may_measure=True)
        scored = without_seen(dataset)
    except FeatmixError as error:
        return CheckReport(summary, [str(error)])
    for name, count in scored.left_out.items():
        summary.append(describe_left_out(name, scored.splits()[name], count))
    return CheckReport([*summary, f"Every {dataset.train.noun} is readable."], [])


def _summary(dataset: Dataset, further: dict[str, FileImages]) -> list[str]:
    lines, noun = [f"Dataset: {dataset.name}"], dataset.train.noun
    if dataset.folder:
        lines.append(f"Folder: {dataset.folder}")
    lines.append(f"Layout: {dataset.layout}")
    titles = [f"Training {noun}s", f"Test {noun}s", "Classes"]
    for place, title in enumerate(titles if dataset.classes else titles[:2]):
        official = f" (official: {dataset.official[place]:,})" if dataset.official else ""
        lines.append(f"{title}: {dataset.counts()[place]:,}{official}")
    if dataset.val is not None:
        lines.append(f"Validation {noun}s: {len(dataset.val):,}")
    lines += [f"{title} images: {len(images):,}" for title, images in further.items()]
    if dataset.shortfalls:
        lines.append("Results on this copy are not comparable with published ones.")
    return lines + dataset.notes


def _unreadable_files(samples: SampleSet) -> list[str]:
    """Return a line for each unreadable file, with the reason."""
    indices = np.arange(len(samples))
    # Inspecting has decoded the other files already. A subclass may check more as it loads.
    if type(samples) in (FileImages, ShardImages) and (digests := samples.digests()) is not None:
        indices = indices[digests == UNKNOWN]

    def problem_of(index: int) -> str:
        try:
            samples.load(index)
        except Unreadable as error:
            return error.summary
        return ""

    # Only featmix's own sets of files are known to be safe in threads.
    threads = min(32, (os.cpu_count() or 1) + 2) if samples.files() else 1
    found = in_threads(problem_of, indices.tolist(), threads, chunk_size=64, title="Checking files")
    return [problem for problem in found if problem]
