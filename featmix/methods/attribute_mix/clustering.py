"""Finds parts in a ViT's patch tokens by two k-means, without labels (after Amir et al., 2021)."""

import warnings
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from featmix import rng
from featmix.data.image_loader import make_loader
from featmix.data.images import ImageSet
from featmix.data.settings import DatasetSettings
from featmix.errors import FeatmixError
from featmix.methods.attribute_mix.masks import MiningSettings, read_arrays, write_arrays
from featmix.training.evaluation import Split
from featmix.training.runtime import Runtime

REGIONS = 24
FITTED_TOKENS = 30_000
# A region is foreground if it has under this fraction of the usual share of border patches.
BORDER_SHARE = 0.25
RESTARTS = 4
# If a larger share of the images has no foreground, the others' is a detail and not the object.
MAX_EMPTY = 0.1
BATCH_SIZE = 16
# Fewer patches a side would all lie on the border.
MIN_PATCHES = 3
FITTED_IMAGES = 256
CLUSTERS_FILE = "clusters.npz"


class Clusters(NamedTuple):
    mean: Tensor  # (D,) of all tokens
    regions: Tensor  # (R, D) centres
    is_foreground: Tensor  # (R,) bool
    parts: Tensor  # (k, D) centres

    @classmethod
    def fit(cls, tokens: Tensor, k: int, has_background: bool) -> "Clusters":
        """Fit on tokens (N, h, w, D). The parts are numbered from the top of the image down."""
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
        if (empty := int((~foreground.flatten(1).any(1)).sum())) > MAX_EMPTY * len(tokens):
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
    """Return a bool for each of `count` regions, given every patch's region (N, h, w)."""
    border = torch.ones(region.shape[1:], dtype=torch.bool)
    border[1:-1, 1:-1] = False
    at_border, in_all = (r.flatten().bincount(minlength=count) for r in (region[:, border], region))
    return at_border < BORDER_SHARE * border.float().mean() * in_all


def _within_image(unit: Tensor, foreground: Tensor) -> Tensor:
    """Subtract each image's foreground mean, or the clusters would follow species, not parts."""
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


def load_vit(settings: MiningSettings) -> Any:
    """Load the ViT on the CPU, with its position embedding resampled for `mining.image_size`."""
    # timm takes seconds to import, and featmix's own networks do without it.
    import timm

    from featmix.backbones.timm_models import one_line

    name, size = settings.model, settings.image_size
    try:
        with torch.random.fork_rng(devices=[]):
            vit: Any = timm.create_model(name, pretrained=True, img_size=size)
        patch = max(vit.patch_embed.patch_size)
    except Exception as error:  # The cause may be the name, the network, the cache or an argument.
        raise FeatmixError(
            f"mining.model={name} cannot be loaded as a pretrained ViT: {one_line(error)}\n"
            "Name one of timm's ViTs. Without a network, fill the Hugging Face cache first, or "
            "give a copy of the model's repository as mining.model=local-dir:FOLDER."
        ) from error
    if size % patch or size < MIN_PATCHES * patch:
        raise FeatmixError(
            f"mining.image_size={size} must be a multiple of {name}'s {patch}-pixel patches, and "
            f"at least {MIN_PATCHES * patch}."
        )
    if not hasattr(vit, "forward_intermediates"):
        raise FeatmixError(f"mining.model={name} does not give its patch tokens. Choose another.")
    return vit.eval()


class PatchTokens:
    def __init__(self, settings: MiningSettings, runtime: Runtime) -> None:
        self.vit, self.runtime = load_vit(settings).to(runtime.device), runtime
        self.size = settings.image_size

    def split(self, images: ImageSet, batch_size: int = BATCH_SIZE) -> Split:
        """Load whole images, squashed and normalised for this ViT whatever `dataset` says."""
        config, runtime = self.vit.pretrained_cfg, self.runtime
        loader = make_loader(
            images,
            DatasetSettings(image_size=self.size, crop="resized", interpolation="bicubic"),
            view="whole",
            mean=config["mean"],
            std=config["std"],
            seed=0,
            device=runtime.device,
            workers=runtime.workers,
        )
        return Split(loader, len(images), batch_size, runtime.ranks)

    def __call__(self, images: Tensor) -> Tensor:
        """(B, 3, H, W) to the last layer's patch tokens (B, h, w, D), on the CPU."""
        with torch.no_grad(), self.runtime.autocast():
            maps = [
                self.vit.forward_intermediates(x, indices=1, norm=True, intermediates_only=True)[0]
                for x in images.split(BATCH_SIZE)
            ]
        tokens = torch.cat(maps).movedim(1, -1).float().cpu().contiguous()
        if not tokens.isfinite().all():
            raise FeatmixError(
                "mining.model's tokens are not finite. Set runtime.precision=float32."
            )
        return tokens


def read_clusters(folder: Path) -> Clusters:
    arrays = read_arrays(folder / CLUSTERS_FILE)
    return Clusters(*(torch.from_numpy(arrays[name]) for name in Clusters._fields))


def fit_clusters(
    tokens: PatchTokens, images: ImageSet, k: int, has_background: bool, folder: Path
) -> Clusters:
    """Fit the clusters on a sample of the images, unless the folder has them already."""
    ranks, path = tokens.runtime.ranks, folder / CLUSTERS_FILE
    if not ranks.broadcast(path.exists()):
        order = rng.generator(0, "clustering").permutation(len(images))
        split = tokens.split(images.subset(np.sort(order[:FITTED_IMAGES])))
        with closing(split.loader):
            batches = split.map(lambda _, batch: tokens(batch.images), "fitting the clusters")
            sample = torch.cat([found for _, found in batches])
        # Every rank fits, so that all of them raise its errors.
        fitted = Clusters.fit(sample, k, has_background)
        if ranks.is_main:
            write_arrays(path, **{name: part.numpy() for name, part in fitted._asdict().items()})
    return Clusters(*ranks.broadcast(list(read_clusters(folder)) if ranks.is_main else []))
