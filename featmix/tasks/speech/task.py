"""What differs from classifying images."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from featmix.augment.augmented import Augmented
from featmix.console import warn
from featmix.data.batch import Batch, BatchSource
from featmix.errors import FeatmixError
from featmix.rng import generator
from featmix.settings import height_and_width
from featmix.tasks.classification.predict import classify_files, files_in
from featmix.tasks.classification.task import Classification
from featmix.tasks.speech import ClipSettings, SpeechSettings
from featmix.tasks.speech.audio_files import (
    cut_notes,
    duration_of,
    list_clips,
    padded,
    read_clip,
    require_libraries,
)
from featmix.tasks.speech.loader import ClipLoader, spectrograms
from featmix.tasks.speech.log_mel import LogMel


class Speech(SpeechSettings, Classification):
    def example_batch(self) -> Tensor:
        channels, size = self.backbone_input(self.context.config)
        return torch.zeros(2, channels, *height_and_width(size), device=self.context.runtime.device)

    def build_loader(
        self, samples: Any, split: str, masks: np.ndarray | None = None
    ) -> BatchSource:
        runtime = self.context.runtime
        return ClipLoader(
            samples,
            self,
            view=split,
            seed=self.data_seed,
            device=runtime.device,
            workers=runtime.workers,
        )

    def batch_indices(self, samples: Any, epoch: int) -> list[np.ndarray]:
        if not self.balanced:
            return super().batch_indices(samples, epoch)
        count, size = len(samples), self.context.config.train.batch_size
        chances = 1 / np.bincount(samples.labels)[samples.labels]
        rng = generator(self.data_seed, "order", epoch)
        drawn = rng.choice(count, count, p=chances / chances.sum())
        return np.split(drawn, range(size, count, size))

    def eval_batch_size(self) -> int:
        return self.context.micro_batch_size

    def fingerprint(self) -> dict[str, Any]:
        """Without a normalisation, which is for pixels."""
        return super(Classification, self).fingerprint()

    def plot_batch(self, path: Path, net: Augmented, batch: Batch) -> None:
        from featmix.tasks.speech.plots import SpectrogramPlot  # matplotlib is slow to import

        note = "Time runs to the right, and frequency up."
        plot = SpectrogramPlot(net, self.context.dataset.classes, (), (), model_note=note)
        plot.draw(path, batch, batch.labels)

    def predict(
        self, net: Augmented, paths: list[Path]
    ) -> Iterable[Mapping[str, Any] | FeatmixError]:
        require_libraries()
        context, settings = self.context, self.context.config.section(ClipSettings)
        log_mel, seconds = LogMel(self.mels, context.runtime.device), settings.clip_seconds

        def read(file: Path) -> Tensor:
            return torch.from_numpy(padded(read_clip(file, seconds), settings.clip_length))

        def logits(waves: Tensor) -> Tensor:
            return self.class_logits(net, spectrograms(log_mel, waves.to(context.runtime.device)))

        files, errors = files_in(paths, _clips_in)
        yield from errors
        for note in cut_notes(files, np.array(list(map(duration_of, files))), seconds):
            warn(note)
        classes, batch_size = context.dataset.classes, self.eval_batch_size()
        yield from classify_files(files, read, logits, classes, batch_size)


def _clips_in(folder: Path) -> list[Path]:
    names, notes = list_clips(folder)
    for note in notes:
        warn(note)
    if not names:
        raise FeatmixError("it holds no audio files")
    return [folder / name for name in names]
