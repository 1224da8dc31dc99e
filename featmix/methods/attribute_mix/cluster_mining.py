"""Mining by clustering: fit the clusters on a sample, then stream every image through them."""

import time
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from featmix import rng
from featmix.console import say
from featmix.data.batch import Batch
from featmix.data.image_set import ImageSet
from featmix.methods.attribute_mix.clustering import Clusters
from featmix.methods.attribute_mix.masks import file_names, read_arrays, write_arrays
from featmix.methods.attribute_mix.patch_tokens import PatchTokens
from featmix.runs.stop import Stopped

CLUSTERS_FILE = "clusters.npz"
UNFINISHED_FILE = "masks-unfinished.npz"
FITTED_IMAGES = 256


def read_clusters(folder: Path) -> Clusters:
    arrays = read_arrays(folder / CLUSTERS_FILE)
    return Clusters(*(torch.from_numpy(arrays[name]) for name in Clusters._fields))


@dataclass(frozen=True)
class ClusterMining:
    tokens: PatchTokens
    images: ImageSet
    k: int
    has_background: bool
    folder: Path

    def run(self, masks: np.ndarray, checkpoint_minutes: float) -> None:
        """Fills in `masks`, on rank 0. Every rank must call it."""
        ranks, unfinished = self.tokens.runtime.ranks, self.folder / UNFINISHED_FILE
        clusters, done = self._clusters(), 0
        if ranks.is_main and unfinished.exists():
            saved = read_arrays(unfinished, self.images)
            masks[:], done = saved["masks"], int(saved["done"])
        done, saved_at = ranks.broadcast(done), time.monotonic()

        def find(_: slice, batch: Batch) -> Tensor:
            return clusters.masks(self.tokens(batch.images), masks.shape[1])

        def save() -> None:
            if ranks.is_main:
                files = file_names(self.images)
                write_arrays(unfinished, files=files, masks=masks, done=np.array(done))

        split = self.tokens.split(self.images)
        try:
            with closing(split.loader):
                for rows, found in split.map(find, "finding the parts", done):
                    masks[rows], done = found.numpy(), rows.stop
                    if time.monotonic() - saved_at >= 60 * checkpoint_minutes:
                        save()
                        saved_at = time.monotonic()
        except (Stopped, torch.OutOfMemoryError):
            save()
            say(f"Saved after {done:,} images. Repeat the command to go on.")
            raise

    def _clusters(self) -> Clusters:
        ranks, path = self.tokens.runtime.ranks, self.folder / CLUSTERS_FILE
        if not ranks.broadcast(path.exists()):
            fitted = self._fit()  # on every rank, so that all of them raise its errors
            if ranks.is_main:
                write_arrays(path, **{name: t.numpy() for name, t in fitted._asdict().items()})
        return Clusters(*ranks.broadcast(list(read_clusters(self.folder)) if ranks.is_main else []))

    def _fit(self) -> Clusters:
        order = rng.generator(0, "clustering").permutation(len(self.images))
        split = self.tokens.split(self.images.subset(np.sort(order[:FITTED_IMAGES])))
        with closing(split.loader):
            batches = split.map(lambda _, batch: self.tokens(batch.images), "fitting the clusters")
            tokens = torch.cat([each for _, each in batches])
        return Clusters.fit(tokens, self.k, self.has_background)
