"""Log-mel spectrograms with librosa's conventions, and the audio augmentations.

Both work on a whole batch on its device. The augmentations are drawn on the host.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from featmix.tasks.speech.audio import RATE
from featmix.upload import send

WINDOW, HOP = 2048, 512  # of the STFT, in samples
LEAST_POWER = 1e-10
RANGE_DB = 80
# Slaney's mel scale is linear up to 1 kHz, which is 15 mel. Above, 27 mel are a factor of 6.4.
KNEE_HZ, KNEE_MEL, LOG_STEP = 1000, 15, np.log(6.4) / 27


class LogMel:
    def __init__(self, mels: int, device: torch.device) -> None:
        self.window = send(torch.hann_window(WINDOW), device)
        self.filters = send(torch.from_numpy(mel_filters(mels)).float(), device)

    def stft(self, waves: Tensor) -> Tensor:
        """(B, samples) to (B, frames, frequencies, 2): the real and imaginary parts."""
        spectra = torch.stft(
            waves, WINDOW, HOP, window=self.window, pad_mode="constant", return_complex=True
        )
        return torch.view_as_real(spectra.mT)

    def decibels(self, power: Tensor) -> Tensor:
        """(B, frames, frequencies) to (B, mels, frames), from −80 to each clip's maximum at 0."""
        with torch.autocast(power.device.type, enabled=False):  # The power overflows float16.
            levels = 10 * (power @ self.filters.T).mT.clamp(min=LEAST_POWER).log10()
        return (levels - levels.amax((1, 2), keepdim=True)).clamp(min=-RANGE_DB)


def dot(first: Tensor, second: Tensor) -> Tensor:
    """Re(first · conj(second)), of two STFTs. Of one with itself, it is the power."""
    return first[..., 0] * second[..., 0] + first[..., 1] * second[..., 1]


def as_images(decibels: Tensor) -> Tensor:
    """(B, 1, mels, frames), from −2 to 2, with the highest band in the top row.

    The values are centred, since convolutions pad with zeros and Cutout fills with them."""
    return (decibels.flip(1)[:, None] / (RANGE_DB / 4) + 2).contiguous()


def spectrograms(log_mel: LogMel, waves: Tensor) -> Tensor:
    """The network's input for waves (B, samples), without augmentation."""
    spectra = log_mel.stft(waves)
    return as_images(log_mel.decibels(dot(spectra, spectra)))


def mel_filters(mels: int) -> np.ndarray:
    """(mels, frequencies): triangles of equal area, up to half the sampling rate."""
    steps = np.linspace(0, KNEE_MEL + np.log(RATE / 2 / KNEE_HZ) / LOG_STEP, mels + 2)
    above = np.exp(LOG_STEP * (steps - KNEE_MEL))
    edges = KNEE_HZ * np.where(steps < KNEE_MEL, steps / KNEE_MEL, above)[:, None]
    low, centre, high, hz = edges[:-2], edges[1:-1], edges[2:], np.fft.rfftfreq(WINDOW, 1 / RATE)
    triangles = np.minimum((hz - low) / (centre - low), (high - hz) / (high - centre)).clip(min=0)
    return triangles * 2 / (high - low)


class Changes(NamedTuple):
    """The strength of each augmentation for each clip, as (B, 1)."""

    gain: Tensor
    step: Tensor  # samples read for each one written
    rate: Tensor  # frames read for each one written
    shift: Tensor  # frames of delay
    noise: Tensor  # the noise's weight


def augmented_power(
    stft: Callable[[Tensor], Tensor],
    clips: tuple[Tensor, Changes],
    noise: tuple[Tensor, Changes] | None,
) -> Tensor:
    """From waves (B, samples), each with its changes, to power (B, frames, frequencies)."""
    magnitude, phase = _changed(stft, *clips)
    if noise is None:
        return magnitude.square()
    noise_magnitude, noise_phase = _changed(stft, *noise)
    weight = clips[1].noise[..., None]
    own, added = (1 - weight) * magnitude, weight * noise_magnitude
    return own.square() + added.square() + 2 * own * added * dot(phase, noise_phase)


def _changed(
    stft: Callable[[Tensor], Tensor], waves: Tensor, changes: Changes
) -> tuple[Tensor, Tensor]:
    """The STFT's magnitude, and its phase as a unit vector.

    The magnitude is a phase vocoder's. The phase is left unstretched: no wave is made from it, and
    it only meets that of unrelated noise."""
    samples = torch.arange(waves.shape[1], device=waves.device)
    spectra = stft(changes.gain * interpolate(waves[..., None], samples * changes.step)[..., 0])
    magnitude = dot(spectra, spectra).sqrt()
    frames = torch.arange(spectra.shape[1], device=waves.device)
    phase = spectra / magnitude.clamp(min=1e-12)[..., None]
    return interpolate(magnitude, (frames - changes.shift) * changes.rate), phase


def interpolate(values: Tensor, positions: Tensor) -> Tensor:
    """Values (B, T, C), linearly at positions (B, T) along T. Outside, they are zero."""
    length = values.shape[1]
    positions = torch.where(positions < 0, length, positions).clamp(max=length)
    rows, before = torch.arange(len(values), device=values.device)[:, None], positions.long()
    values = F.pad(values, (0, 0, 0, 2))
    return values[rows, before].lerp(values[rows, before + 1], positions.frac()[..., None])
