"""DropBlock (Ghiasi, Lin and Le, 2018)."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from featmix.augment.feature_methods import SitesMethod
from featmix.augment.layers import Layer, find_sites, stage_names
from featmix.augment.method import Context, Draw, Phase, register_method
from featmix.errors import FeatmixError
from featmix.settings import setting


@register_method("dropblock")
class DropBlock(SitesMethod):
    """Zero squares of each channel, and scale what is left by (all entries) / (kept entries).

    The squares come from torch's generator, so `Augmented`'s seed and step do not decide them.

    Ghiasi, Lin and Le, "DropBlock: A regularization method for convolutional networks",
    arXiv:1810.12890.
    """

    phase, order = Phase.FEATURE, 20
    needs = frozenset({"grid"})
    needs_partner = False

    sites: list[str] | None = setting(None, "Layers to act at. Default: the last two stages.")
    rate: float = setting(
        0.1, "Fraction of a map that the squares would cover without overlap.", minimum=0, below=1
    )
    size: int = setting(4, "A square's side, in positions of the map.", minimum=1)

    def draw(self, rng: np.random.Generator, shape: Sequence[int], progress: float) -> Draw:
        return {"on": torch.tensor(self.rate > 0)}

    def layers(self, model: nn.Module) -> list[Layer]:
        names = self.sites or stage_names(model, self.key)[-2:]
        return find_sites(model, names, key=self.key, channels="traced")

    def at_layer(self, features: Tensor, layer: Layer, context: Context) -> Tensor:
        if features.ndim != 4:
            raise FeatmixError(f"DropBlock needs maps (C, H, W), not {tuple(features.shape[1:])}.")
        kept = ~(_dropped(features, self.rate, self.size) & context.draw["on"])
        return features * kept * (kept.numel() / kept.sum().clamp(min=1).double())


def _dropped(x: Tensor, rate: float, size: int) -> Tensor:
    """Each place where a square fits starts one with chance γ = rate · H · W / (size² · places).

    torchvision's mask is this one, but it refuses an even size. timm's also starts squares where
    they do not fit, and so drops far more than `rate` of a small map.
    """
    batch, channels, height, width = x.shape
    size = min(size, height, width)
    rows, columns = height - size + 1, width - size + 1
    gamma = rate * height * width / (size**2 * rows * columns)
    # Too large to draw on the host, so it comes from torch's generator, as dropout does.
    starts = torch.empty(batch, channels, rows, columns, device=x.device).bernoulli_(gamma)
    return F.max_pool2d(F.pad(starts, [size - 1] * 4), size, stride=1) > 0
