"""Spectrograms (B, 1, mels, frames): threads read the files, and the device does the rest."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from featmix.data.batch import Batch
from featmix.data.thread_loader import ThreadLoader
from featmix.rng import generator
from featmix.tasks.speech import RATE, SpeechSettings
from featmix.tasks.speech.audio_files import padded
from featmix.tasks.speech.log_mel import LogMel, as_images, dot
from featmix.tasks.speech.samples import ClipSet
from featmix.tasks.speech.transforms import Changes, augmented_power, draw_changes


class ClipLoader(ThreadLoader[np.ndarray]):
    def __init__(
        self,
        clips: ClipSet,
        settings: SpeechSettings,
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


def spectrograms(log_mel: LogMel, waves: Tensor) -> Tensor:
    """The network's input for waves (B, samples), without augmentation."""
    spectra = log_mel.stft(waves)
    return as_images(log_mel.decibels(dot(spectra, spectra)))
