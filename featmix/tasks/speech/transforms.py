"""The audio augmentations: drawn on the host, and applied to a whole batch on the device."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from featmix.tasks.speech import SpeechSettings
from featmix.tasks.speech.log_mel import dot

GAIN = (0.7, 1.1)


class Changes(NamedTuple):
    """Each is (B, 1)."""

    gain: Tensor
    step: Tensor  # samples read for each one written
    rate: Tensor  # frames read for each one written
    shift: Tensor  # frames of delay
    noise: Tensor  # the noise's weight


def draw_changes(rng: np.random.Generator, count: int, settings: SpeechSettings) -> np.ndarray:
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
