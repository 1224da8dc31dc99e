"""Labelled meshes on disk."""

import hashlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from featmix import console
from featmix.data.samples import SampleSet
from featmix.data.threads import in_threads
from featmix.tasks.shapes.meshes import Mesh, load_mesh, mesh_digest


class ShapeSet(SampleSet):
    noun = "shape"
    on_disk = True

    def __init__(self, root: Path, names: Sequence[str], labels: np.ndarray) -> None:
        self.root, self.names = root, list(names)
        self.labels = np.asarray(labels, dtype=np.int64)
        self._fingerprint = ""

    def name(self, index: int) -> str:
        return self.names[index]

    def load(self, index: int) -> Mesh:
        return load_mesh(self.root / self.names[index])

    def subset(self, indices: np.ndarray) -> "ShapeSet":
        return ShapeSet(self.root, [self.names[index] for index in indices], self.labels[indices])

    def fingerprint(self) -> str:
        """Parses each mesh that is not cached yet, so a damaged one is found before training."""
        if not self._fingerprint:
            digest = hashlib.sha256(self.labels.astype("<i8").tobytes())
            with console.progress("Reading meshes", len(self)) as advance:
                for each in in_threads(mesh_digest, [self.root / name for name in self.names], 2):
                    digest.update(each.encode())
                    advance(1)
            self._fingerprint = digest.hexdigest()[:16]
        return self._fingerprint
