"""`featmix data check`: read every file of a copy, and report all that is wrong with it."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field

from featmix import console
from featmix.data import index
from featmix.data.dataset import Dataset
from featmix.data.file_images import list_images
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
        for place, noun in enumerate((f"Training {sample}s", f"Test {sample}s", "Classes")):
            official = f" (official: {dataset.official[place]:,})" if dataset.official else ""
            lines.append(f"{noun}: {dataset.counts()[place]:,}{official}")
        if dataset.val is not None:
            lines.append(f"Validation images: {len(dataset.val):,}")
        lines += [f"{title} images: {count:,}" for title, count in self.further_images.items()]
        if dataset.shortfalls:
            lines.append("Results on this copy are not comparable with published ones.")
        lines += dataset.notes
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
    # Images in memory were checked as they were read.
    on_disk = [images for images in dataset.splits().values() if images.on_disk]
    for title, folder in (folders or {}).items():
        with index.rebuilding():
            on_disk.append(list_images(folder, unchecked=True))
        report.further_images[title] = len(on_disk[-1])
    report.problems = [error.summary for error in dataset.faults] + unreadable_files(on_disk)
    return report


def unreadable_files(on_disk: Sequence[SampleSet]) -> list[str]:
    """Each such file's path, with the reason."""
    found = []
    work = [(images, batch) for images in on_disk for batch in batches(len(images), 64)]
    threads = min(32, (os.cpu_count() or 1) + 2)
    with console.progress("Checking files", sum(map(len, on_disk))) as advance:
        for done, problems in enumerate(in_threads(lambda job: _problems(*job), work, threads)):
            found += problems
            advance(len(work[done][1]))
    return found


def _problems(images: SampleSet, batch: range) -> list[str]:
    problems = []
    for place in batch:
        try:
            images.load(place)
        except Unreadable as error:
            problems.append(error.summary)
    return problems
