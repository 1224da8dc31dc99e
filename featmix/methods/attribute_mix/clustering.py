"""Parts from a ViT's patch tokens by two k-means, without labels (after Amir et al., 2021)."""

import warnings
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from featmix.errors import FeatmixError

REGIONS = 24
FITTED_TOKENS = 30_000
# A region is foreground if it has under this fraction of the usual share of border patches.
BORDER_SHARE = 0.25
RESTARTS = 4
# Where more of the images have no foreground, what the others have is some detail, not the object.
MOST_EMPTY = 0.1


class Clusters(NamedTuple):
    mean: Tensor  # (D,) of all tokens
    regions: Tensor  # (R, D) centres
    is_foreground: Tensor  # (R,) bool
    parts: Tensor  # (k, D) centres

    @classmethod
    def fit(cls, tokens: Tensor, k: int, has_background: bool) -> "Clusters":
        """From tokens (N, h, w, D). The parts are numbered from the top of the image down."""
        mean = tokens.mean((0, 1, 2))
        unit = F.normalize(tokens - mean, dim=-1)
        if has_background:
            regions = _k_means(unit.flatten(0, 2), REGIONS, restarts=1)
            region = _scores(unit, regions).argmax(-1)
            is_foreground = _avoids_border(region, len(regions))
            foreground = is_foreground[region]
        else:
            regions, is_foreground = torch.zeros_like(mean)[None], torch.tensor([True])
            foreground = torch.ones(unit.shape[:3], dtype=torch.bool)
        if (empty := int((~foreground.flatten(1).any(1)).sum())) > MOST_EMPTY * len(tokens):
            raise FeatmixError(
                f"Clustering found no foreground in {empty} of {len(tokens)} images: what they "
                "show also lies along the borders, or the images are too few. If the objects fill "
                "the frame, set mining.foreground=all."
            )
        points = _within_image(unit, foreground)[foreground]
        parts = _k_means(points, k, RESTARTS)
        part = _scores(points, parts).argmax(-1)
        sizes = part.bincount(minlength=k)
        if not sizes.all():
            raise FeatmixError(
                f"The images' foreground has fewer than {k} different patches. Lower "
                "aug.attribute_mix.k, or raise mining.image_size."
            )
        heights = part.bincount(foreground.nonzero()[:, 1].double()) / sizes
        return cls(mean, regions, is_foreground, parts[heights.argsort(stable=True)])

    def masks(self, tokens: Tensor, grid: int) -> Tensor:
        """Tokens (B, h, w, D) to masks (B, G, G). An image's mask depends on it alone."""
        unit = F.normalize(tokens - self.mean, dim=-1)
        foreground = self.is_foreground[_scores(unit, self.regions).argmax(-1)]
        scores = _scores(_within_image(unit, foreground), self.parts)
        maps = torch.cat([foreground[..., None], scores], dim=-1).movedim(-1, 1)
        maps = F.interpolate(maps, (grid, grid), mode="bilinear")
        return ((maps[:, 1:].argmax(1) + 1) * (maps[:, 0] > 0.5)).to(torch.uint8)


def _avoids_border(region: Tensor, count: int) -> Tensor:
    """For each of `count` regions, from every patch's region (N, h, w)."""
    border = torch.ones(region.shape[1:], dtype=torch.bool)
    border[1:-1, 1:-1] = False
    at_border, in_all = (r.flatten().bincount(minlength=count) for r in (region[:, border], region))
    return at_border < BORDER_SHARE * border.float().mean() * in_all


def _within_image(unit: Tensor, foreground: Tensor) -> Tensor:
    """Takes off each image's own foreground mean. With it, clusters follow species, not parts."""
    weights = foreground / foreground.sum((1, 2), keepdim=True).clamp(min=1)
    return F.normalize(unit - torch.einsum("bhw,bhwd->bd", weights, unit)[:, None, None], dim=-1)


def _scores(points: Tensor, centres: Tensor) -> Tensor:
    """(..., D) to (..., K): highest for the nearest centre."""
    return points @ centres.T - centres.square().sum(1) / 2


def _k_means(points: Tensor, count: int, restarts: int) -> Tensor:
    # scikit-learn takes a second to import, which runs that reuse their masks do without.
    from sklearn.cluster import KMeans
    from sklearn.exceptions import ConvergenceWarning
    from threadpoolctl import threadpool_limits

    sample = points.numpy()[np.random.default_rng(0).permutation(len(points))[:FITTED_TOKENS]]
    # Several threads would sum in any order. The caller deals with too few different points.
    with threadpool_limits(1), warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)
        fitted = KMeans(min(count, len(sample)), n_init=restarts, random_state=0).fit(sample)
    return torch.from_numpy(fitted.cluster_centers_)
