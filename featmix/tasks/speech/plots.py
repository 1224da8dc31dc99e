"""Augmented spectrograms, with their mixed labels."""

import numpy as np
from matplotlib import colormaps
from torch import Tensor

from featmix.tasks.classification.plots import MixingPlot


class SpectrogramPlot(MixingPlot):
    def pixels(self, image: Tensor) -> np.ndarray:
        """All on one colour scale."""
        return colormaps["magma"]((image[0].float().cpu().numpy() + 2) / 4)[..., :3]
