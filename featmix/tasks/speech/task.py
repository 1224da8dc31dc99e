"""Classifies audio clips with image networks, on their log-mel spectrograms."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from featmix.augment.augmented import Augmented
from featmix.augment.method import Augmentation
from featmix.config.schema import Config
from featmix.console import warn
from featmix.data.loader import Batch, BatchSource, ThreadLoader
from featmix.data.settings import CLASS_KEYS
from featmix.errors import FeatmixError
from featmix.rng import generator
from featmix.settings import height_and_width, setting
from featmix.tasks.classification.predict import classify_files, files_in
from featmix.tasks.classification.task import Classification
from featmix.tasks.speech.audio import (
    RATE,
    ClipSet,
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
from featmix.training.task import register_task

GAIN = (0.7, 1.1)


@register_task("speech")
class Speech(Classification):
    samples = "audio clips"
    provides = frozenset({"grid", "labels", "eval_hooks"})
    sections = {"dataset": ClipSettings}
    dataset_keys = (*CLASS_KEYS, "seconds", "version")
    eval_keys = ("dataset.seconds",)

    mels: int = setting(32, "Mel bands: the spectrogram's height.", minimum=8, maximum=256)
    balanced: bool = setting(
        True, "Draw an epoch's clips with replacement, with all classes equally likely."
    )
    p: float = setting(
        0.5, "Probability of each audio augmentation, for each clip.", minimum=0, maximum=1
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
        """Leave out the normalisation, which is for pixels."""
        return super(Classification, self).fingerprint()

    def plot_batch(self, path: Path, net: Augmented, batch: Batch) -> None:
        from matplotlib import colormaps  # matplotlib is slow to import.

        from featmix.tasks.classification.plots import MixingPlot

        class SpectrogramPlot(MixingPlot):
            def pixels(self, image: Tensor) -> np.ndarray:
                return colormaps["magma"]((image[0].float().cpu().numpy() + 2) / 4)[..., :3]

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


def draw_changes(rng: np.random.Generator, count: int, settings: Speech) -> np.ndarray:
    """(5, count, 1), in the order of `Changes`."""
    drawn = [
        rng.uniform(*GAIN, count),
        1 / (1 + rng.uniform(-settings.speed, settings.speed, count)),
        1 + rng.uniform(-settings.stretch, settings.stretch, count),
        rng.integers(-settings.shift, settings.shift + 1, count),
        rng.uniform(0, settings.noise, count),
    ]
    unchanged = np.array([[1], [1], [1], [0], [0]])
    is_on = rng.random((len(drawn), count)) < settings.p
    return np.where(is_on, drawn, unchanged).astype(np.float32)[..., None]


class ClipLoader(ThreadLoader[np.ndarray]):
    def __init__(
        self,
        clips: ClipSet,
        settings: Speech,
        *,
        view: str,
        seed: int,
        device: torch.device,
        workers: int,
    ) -> None:
        super().__init__(clips, device, workers)
        self.clips, self.settings, self.seed = clips, settings, seed
        self.augments = view == "train" and settings.p > 0
        self.length, self.log_mel = round(clips.seconds * RATE), LogMel(settings.mels, device)
        self._noise_pieces = None
        if self.augments and settings.noise and len(clips.noise):
            repeated = np.resize(clips.noise, max(len(clips.noise), 2 * self.length))
            self._noise_pieces = np.lib.stride_tricks.sliding_window_view(repeated, self.length)

    def make(self, index: int, epoch: int) -> np.ndarray:
        return padded(self.clips.load(index), self.length)

    def collate(self, samples: list[np.ndarray], indices: np.ndarray) -> Batch:
        return Batch(*map(self.upload, (np.stack(samples), self.labels[indices], indices)))

    def batches(self, index_batches: Sequence[np.ndarray], epoch: int) -> Iterator[Batch]:
        for indices, batch in zip(
            index_batches, super().batches(index_batches, epoch), strict=True
        ):
            if self.augments:
                # Seeded by the whole batch, so a clip that an epoch draws twice differs each time.
                rng = generator(self.seed, "audio", epoch, *indices)
                yield batch._replace(images=self._augmented(batch.images, rng))
            else:
                yield batch._replace(images=spectrograms(self.log_mel, batch.images))

    def _augmented(self, waves: Tensor, rng: np.random.Generator) -> Tensor:
        def with_changes(waves: Tensor) -> tuple[Tensor, Changes]:
            return waves, Changes(*self.upload(draw_changes(rng, len(waves), self.settings)))

        clips, noise, pieces = with_changes(waves), None, self._noise_pieces
        if pieces is not None:
            noise = with_changes(self.upload(pieces[rng.integers(len(pieces), size=len(waves))]))
        return as_images(self.log_mel.decibels(augmented_power(self.log_mel.stft, clips, noise)))
