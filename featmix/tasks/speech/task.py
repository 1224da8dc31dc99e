"""Classifies audio clips with image networks, on their log-mel spectrograms."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from featmix.augment.augmented import Augmented
from featmix.augment.method import Augmentation
from featmix.config.schema import Config
from featmix.console import warn
from featmix.data.loader import BatchSource, LabelledBatch, ThreadLoader, to_device
from featmix.data.settings import CLASS_KEYS
from featmix.errors import FeatmixError
from featmix.rng import generator
from featmix.settings import height_and_width, setting
from featmix.tasks.classification.predict import classify_files, files_in
from featmix.tasks.classification.task import Classification
from featmix.tasks.speech.audio import (
    RATE,
    cut_notes,
    duration_of,
    list_clips,
    padded,
    read_clip,
    require_libraries,
)
from featmix.tasks.speech.datasets import ClipSettings
from featmix.tasks.speech.features import (
    HOP,
    Changes,
    LogMel,
    as_images,
    augmented_power,
    spectrograms,
)
from featmix.training.optim import balanced_batches
from featmix.training.task import register_task

GAIN = (0.7, 1.1)


@register_task("speech")
class Speech(Classification):
    samples = "audio clips"
    provides = frozenset({"grid", "labels", "eval_hooks"})
    sections = {"dataset": ClipSettings}
    dataset_keys = (*CLASS_KEYS, "seconds", "version")
    eval_keys = ("dataset.seconds",)

    mels: int = setting(32, "The spectrogram's height, in mel bands.", minimum=8, maximum=256)
    balanced: bool = setting(
        True, "Draw an epoch's clips with replacement, with all classes equally likely."
    )
    p: float = setting(
        0.5, "The probability of each audio augmentation for each clip.", minimum=0, maximum=1
    )
    speed: float = setting(
        0.2, "Greatest relative change of speed and pitch together.", minimum=0, maximum=0.5
    )
    stretch: float = setting(
        0.2, "Greatest relative change of speed alone.", minimum=0, maximum=0.5
    )
    shift: int = setting(8, "Greatest shift in time, in frames of 32 ms.", minimum=0, maximum=1000)
    noise: float = setting(0.45, "Greatest weight of background noise.", minimum=0, below=1)

    def inactive(self) -> dict[str, str]:
        strengths = () if self.p else ("speed", "stretch", "shift", "noise")
        return dict.fromkeys(strengths, "task.speech.p is 0")

    def backbone_input(self, config: Config) -> tuple[int, int | Sequence[int]]:
        return 1, (self.mels, 1 + config.section(ClipSettings).clip_length // HOP)

    def suits(self, method: Augmentation) -> bool:
        return super().suits(method) and not method.stage_revisions

    def why_unsuitable(self, method: Augmentation) -> str:
        if method.stage_revisions:
            return "its stages read photographs."
        return super().why_unsuitable(method)

    def example_batch(self) -> Tensor:
        channels, size = self.backbone_input(self.context.config)
        return torch.zeros(2, channels, *height_and_width(size), device=self.context.runtime.device)

    def build_loader(
        self, samples: Any, split: str, masks: np.ndarray | None = None
    ) -> BatchSource:
        device, length = self.context.runtime.device, round(samples.seconds * RATE)
        log_mel, noise_pieces = LogMel(self.mels, device), None
        if self.noise and len(samples.noise):
            repeated = np.resize(samples.noise, max(len(samples.noise), 2 * length))
            noise_pieces = np.lib.stride_tricks.sliding_window_view(repeated, length)

        def make(index: int, epoch: int) -> np.ndarray:
            return padded(samples.load(index), length)

        def collate(clips: list[np.ndarray], indices: np.ndarray, epoch: int) -> LabelledBatch:
            waves, *rest = to_device(device, np.stack(clips), samples.labels[indices], indices)
            if split != "train" or not self.p:
                return LabelledBatch(spectrograms(log_mel, waves), *rest)
            # The whole batch is the seed, so a clip that an epoch draws twice differs each time.
            rng = generator(self.data_seed, "audio", epoch, *indices)
            return LabelledBatch(self._augmented(log_mel, waves, noise_pieces, rng), *rest)

        return ThreadLoader(make, collate, self.context.runtime.workers)

    def draw_changes(self, rng: np.random.Generator, count: int) -> np.ndarray:
        """Return (5, count, 1), in the order of `Changes`."""
        drawn = [
            rng.uniform(*GAIN, count),
            1 / (1 + rng.uniform(-self.speed, self.speed, count)),
            1 + rng.uniform(-self.stretch, self.stretch, count),
            rng.integers(-self.shift, self.shift + 1, count),
            rng.uniform(0, self.noise, count),
        ]
        unchanged = np.array([[1], [1], [1], [0], [0]])
        is_on = rng.random((len(drawn), count)) < self.p
        return np.where(is_on, drawn, unchanged).astype(np.float32)[..., None]

    def _augmented(
        self, log_mel: LogMel, waves: Tensor, pieces: np.ndarray | None, rng: np.random.Generator
    ) -> Tensor:
        """Return augmented spectrograms. Each clip's noise is one of the `pieces`."""

        def with_changes(waves: Tensor) -> tuple[Tensor, Changes]:
            (changes,) = to_device(waves.device, self.draw_changes(rng, len(waves)))
            return waves, Changes(*changes)

        clips, noise = with_changes(waves), None
        if pieces is not None:
            chosen = pieces[rng.integers(len(pieces), size=len(waves))]
            noise = with_changes(*to_device(waves.device, chosen))
        return as_images(log_mel.decibels(augmented_power(log_mel.stft, clips, noise)))

    def batch_indices(self, samples: Any, epoch: int) -> list[np.ndarray]:
        if not self.balanced:
            return super().batch_indices(samples, epoch)
        size = self.context.config.train.batch_size
        return balanced_batches(samples.labels, size, self.data_seed, epoch)

    def eval_batch_size(self) -> int:
        return self.context.micro_batch_size

    def fingerprint(self) -> dict[str, Any]:
        """Leave out the normalisation, which is for pixels."""
        return super(Classification, self).fingerprint()

    def picture(self, image: Tensor) -> np.ndarray:
        from matplotlib import colormaps  # matplotlib is slow to import.

        return colormaps["magma"]((image[0].float().cpu().numpy() + 2) / 4)[..., :3]

    def plot_batch(self, path: Path, net: Augmented, batch: LabelledBatch) -> None:
        from featmix.tasks.classification.plots import MixingPlot

        note = "Time runs to the right, and frequency up."
        plot = MixingPlot(net, self.context.dataset.classes, self.picture, model_note=note)
        plot.draw(path, batch, batch.labels)

    def predict(
        self, net: Augmented, paths: list[Path], top: int = 1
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
        yield from classify_files(files, read, logits, classes, batch_size, top)


def _clips_in(folder: Path) -> list[Path]:
    names, notes = list_clips(folder)
    for note in notes:
        warn(note)
    if not names:
        raise FeatmixError("it holds no audio files")
    return [folder / name for name in names]
