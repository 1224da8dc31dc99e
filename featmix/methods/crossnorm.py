"""CrossNorm (Tang, Gao, Zhu, Zhang, Li and Metaxas, 2021)."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from featmix.augment.batch import Batch
from featmix.augment.boxes import box_mask
from featmix.augment.feature_methods import BlockMethod, place_setting
from featmix.augment.layers import Layer
from featmix.augment.method import Context, Draw, Phase, bernoulli, register_method
from featmix.augment.moments import channel_moments
from featmix.errors import FeatmixError
from featmix.settings import setting

EPS = 1e-5
MIN_AREA = 0.1
WHOLE_MAP = (0.0, 1.0, 0.0, 1.0)


@register_method("crossnorm")
class CrossNorm(BlockMethod):
    """Give each channel the moments of the partner's, at `units` random residual blocks.

    h'_i = (h_i − μ_i) · σ_π(i) / σ_i + μ_π(i). The partner's moments come from its style box; the
    sample's own come from its content box, and only that box changes. Targets stay as they are. All
    units share the step's permutation; in the authors' code, each draws its own.

    Tang, Gao, Zhu, Zhang, Li and Metaxas, "CrossNorm and SelfNorm for Generalization under
    Distribution Shifts", arXiv:2102.02811.
    """

    phase, order = Phase.FEATURE, 50
    needs = frozenset({"grid"})

    place: str | None = place_setting("block")
    mode: str = setting(
        "both",
        "Which moments come from a random box. `channels` swaps moments within each image.",
        choices=("neither", "style", "content", "both", "channels"),
    )
    p: float = setting(0.25, "The probability of acting on a batch.", minimum=0, maximum=1)
    units: int = setting(2, "Number of random residual blocks at which it acts.", minimum=1)

    def draw(self, rng: np.random.Generator, shape: Sequence[int], progress: float) -> Draw:
        return {"on": bernoulli(rng, self.p)}

    def draw_layers(self, rng: np.random.Generator, size: int, layers: Sequence[Layer]) -> Draw:
        # The units come first in the stream, so that all modes share them.
        acts = rng.permutation(len(layers)) < self.units
        draw: dict[str, np.ndarray] = {"acts": acts}
        for role in ("style", "content"):
            draw[role] = np.tile(WHOLE_MAP, (len(layers), 1))
            if self.mode in (role, "both"):
                draw[role][acts] = [_draw_box(rng) for _ in range(self.units)]
        if self.mode == "channels":
            draw["channel_keys"] = rng.random((len(layers), max(layer.width for layer in layers)))
        return {name: torch.from_numpy(values) for name, values in draw.items()}

    def apply(self, batch: Batch, context: Context) -> Batch:
        return batch if self.mode == "channels" else batch.marked(context.perm, context.draw["on"])

    def layers(self, model: nn.Module) -> list[Layer]:
        layers = super().layers(model)
        if self.units > len(layers):
            raise FeatmixError(
                f"{self.path('units')}={self.units} is more than the model's {len(layers)} "
                f"residual blocks. Use at most {len(layers)}."
            )
        return layers

    def at_layer(self, features: Tensor, layer: Layer, context: Context) -> Tensor:
        draw, n = context.draw, layer.index
        content = _region(draw["content"][n], features)
        mean, std = channel_moments(features, EPS, content)
        if self.mode == "channels":
            order = draw["channel_keys"][n, : features.shape[1]].argsort()
            new_mean, new_std = mean[:, order], std[:, order]
        else:
            style = channel_moments(features, EPS, _region(draw["style"][n], features))
            new_mean, new_std = (moment[context.perm] for moment in style)
        crossed = ((features - mean) * (new_std / std) + new_mean).to(features.dtype)
        return features.where(~(content & context.acts_at(layer)), crossed)


def _draw_box(rng: np.random.Generator) -> np.ndarray:
    """Top, bottom, left and right, as fractions of the map's sides."""
    while True:
        reach = math.sqrt(rng.random()) / 2
        y, x = rng.random(2)
        box = np.clip([y - reach, y + reach, x - reach, x + reach], 0, 1)
        if (box[1] - box[0]) * (box[3] - box[2]) > MIN_AREA:
            return box


def _region(box: Tensor, features: Tensor) -> Tensor:
    """(1, H, W) bool: the box in whole pixels, at least two a side so that it has a variance."""
    height, width = features.shape[-2:]
    edges = []
    for (start, end), side in ((box[:2], height), (box[2:], width)):
        first = (start * side).round().clamp(max=side - 2)
        edges += [first, (end * side).round().maximum(first + 2)]
    return box_mask(torch.stack(edges), height, width)
