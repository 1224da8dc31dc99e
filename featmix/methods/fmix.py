"""FMix (Harris and others, 2020)."""

from collections.abc import Sequence

import numpy as np
import torch

from featmix.augment.batch import Batch
from featmix.augment.boxes import image_sides
from featmix.augment.method import (
    MIXING_PROBABILITY,
    Augmentation,
    Context,
    Draw,
    Phase,
    bernoulli,
    register_method,
)
from featmix.settings import setting


@register_method("fmix")
class FMix(Augmentation):
    """Paste a smooth, random region of the partner, and mix the labels by area.

    The fraction λ of the pixels where a random field is highest stays, with one mask a batch. The
    label follows the rounded area; the released code gives it λ. There are no soft masks.

    Harris and others, "FMix: Enhancing Mixed Sample Data Augmentation", arXiv:2002.12047. Checked
    against Westlake-AI/openmixup.
    """

    phase, order = Phase.MIX, 26
    pastes = True

    alpha: float = setting(1.0, "The kept area is drawn from Beta(α, α).", above=0)
    decay_power: float = setting(
        3.0, "A larger power gives fewer, smoother regions.", minimum=0, maximum=20
    )
    spectrum: str = setting(
        "full",
        "Draw noise at every frequency, or at the few that the released code fills.",
        choices=("full", "released"),
    )
    p: float = setting(1.0, MIXING_PROBABILITY, minimum=0, maximum=1)

    def draw(self, rng: np.random.Generator, shape: Sequence[int], progress: float) -> Draw:
        height, width = image_sides(shape, self.key)
        on, lam = bernoulli(rng, self.p), rng.beta(self.alpha, self.alpha)
        field = self._field(rng.standard_normal((height, width // 2 + 1, 2)), width)
        pasted = torch.zeros(height * width, dtype=torch.bool)
        pasted[field.argsort(axis=None, kind="stable")[: round((1 - lam) * field.size)]] = True
        return {"on": on, "pasted": pasted.view(height, width)}

    def apply(self, batch: Batch, context: Context) -> Batch:
        pasted = context.draw["pasted"] & context.draw["on"]
        return batch.with_pasted(context.perm, pasted)

    def _field(self, noise: np.ndarray, width: int) -> np.ndarray:
        """(H, W), from real and imaginary noise (H, W // 2 + 1, 2) at each frequency."""
        height = len(noise)
        frequency = np.hypot(np.fft.fftfreq(height)[:, None], np.fft.rfftfreq(width))
        scaled = noise / frequency.clip(min=1 / max(height, width))[..., None] ** self.decay_power
        # The released code takes the two parts from the first axis, in place of the last.
        axis = 0 if self.spectrum == "released" else -1
        real, imaginary = (scaled.take(part, axis, mode="clip") for part in (0, 1))
        return np.fft.irfft2(real + 1j * imaginary, (height, width))
