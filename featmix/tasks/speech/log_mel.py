"""Log-mel spectrograms of a batch, on its device, with librosa's conventions."""

import numpy as np
import torch
from torch import Tensor

from featmix.tasks.speech import HOP, RATE, WINDOW
from featmix.upload import send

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
        with torch.autocast(power.device.type, enabled=False):  # float16 cannot hold the power
            levels = 10 * (power @ self.filters.T).mT.clamp(min=LEAST_POWER).log10()
        return (levels - levels.amax((1, 2), keepdim=True)).clamp(min=-RANGE_DB)


def dot(first: Tensor, second: Tensor) -> Tensor:
    """Re(first · conj(second)), of two STFTs. Of one with itself, it is the power."""
    return first[..., 0] * second[..., 0] + first[..., 1] * second[..., 1]


def as_images(decibels: Tensor) -> Tensor:
    """(B, 1, mels, frames), from −2 to 2, with the highest band in the top row.

    Centred, since convolutions pad with zeros and Cutout fills with them."""
    return (decibels.flip(1)[:, None] / (RANGE_DB / 4) + 2).contiguous()


def mel_filters(mels: int) -> np.ndarray:
    """(mels, frequencies): triangles of equal area, up to half the sampling rate."""
    steps = np.linspace(0, KNEE_MEL + np.log(RATE / 2 / KNEE_HZ) / LOG_STEP, mels + 2)
    above = np.exp(LOG_STEP * (steps - KNEE_MEL))
    edges = KNEE_HZ * np.where(steps < KNEE_MEL, steps / KNEE_MEL, above)[:, None]
    low, centre, high, hz = edges[:-2], edges[1:-1], edges[2:], np.fft.rfftfreq(WINDOW, 1 / RATE)
    triangles = np.minimum((hz - low) / (centre - low), (high - hz) / (high - centre)).clip(min=0)
    return triangles * 2 / (high - low)
