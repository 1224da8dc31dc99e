"""ModelNet10 and ModelNet40, as CLASS/train/*.off and CLASS/test/*.off.

A mesh is parsed once, kept as arrays in the cache, and sampled as a point cloud.
"""

import hashlib
import io
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

import numpy as np

from featmix import console
from featmix.data.dataset import Counts, Dataset
from featmix.data.listing import is_junk
from featmix.data.locate import ONE_COPY, absent, candidates, choose, root_of, subfolder
from featmix.data.samples import SampleSet, Unreadable
from featmix.data.settings import DatasetSettings, register_dataset
from featmix.data.threads import in_threads
from featmix.errors import FeatmixError
from featmix.files import cache_folder, replacing

# Raise this number when a file would be parsed or cached differently.
FORMAT = 2
MAX_BYTES = 1 << 30
# The MoEx authors scale vertices to lie strictly inside (−1, 1).
MAX_COORDINATE = 0.999999
# Some official files have the counts on the header's line, as in `OFF490 518 0`.
COUNTS = re.compile(r"\s*C?OFF\s*(\d+)\s+(\d+)")

OFFICIAL = {"modelnet10": Counts(3991, 908, 10), "modelnet40": Counts(9843, 2468, 40)}
TEN = frozenset("bathtub bed chair desk dresser monitor night_stand sofa table toilet".split())  # noqa: SIM905
HOW_TO_GET = (
    "Unpack ModelNet10.zip or ModelNet40.zip from modelnet.cs.princeton.edu there. "
    "Copies with points in place of meshes (.txt, .h5) cannot be used."
)


class UnreadableMesh(Unreadable):
    noun = "mesh"


class Mesh(NamedTuple):
    vertices: np.ndarray  # (V, 3) float32, centred on their mean and scaled
    faces: np.ndarray  # (F, 3) int32
    cumulative_areas: np.ndarray  # (F,) float64

    def digest(self) -> str:
        content = self.vertices.astype("<f4").tobytes() + self.faces.astype("<i4").tobytes()
        return hashlib.sha256(content).hexdigest()

    def sample(self, points: int, seed: int) -> np.ndarray:
        """(points, 3) float32, uniform over the surface."""
        draws = np.random.default_rng(seed)
        # trimesh's sampler would pass over all the faces at each call.
        chosen = self.cumulative_areas.searchsorted(
            draws.random(points) * self.cumulative_areas[-1]
        )
        a, b, c = self.vertices[self.faces[chosen].T].astype(np.float64)
        weights = draws.random((points, 2))
        # A point in the parallelogram's other half is mirrored into the triangle.
        u, v = np.where(weights.sum(1, keepdims=True) > 1, 1 - weights, weights).T[..., None]
        return (u * (b - a) + v * (c - a) + a).astype(np.float32)


def require_trimesh() -> ModuleType:
    try:
        import trimesh
    except ImportError:
        raise FeatmixError(
            "Reading meshes needs trimesh, which is featmix's extra `shapes`: pip install trimesh."
        ) from None
    return trimesh


def load_mesh(path: Path) -> Mesh:
    if stored := _stored(path, *Mesh._fields):
        return Mesh(*stored)
    stamp, mesh = _stamp(path), parse(path)
    with suppress(OSError, RuntimeError):  # A cache is optional. RuntimeError means no home folder.
        _cache_file(path).parent.mkdir(parents=True, exist_ok=True)
        with replacing(_cache_file(path)) as file:
            np.savez(file, stamp=stamp, digest=mesh.digest(), **mesh._asdict())
    return mesh


def mesh_digest(path: Path) -> str:
    """Digest the geometry, so that line ends and comments do not change a run's hash."""
    stored = _stored(path, "digest")
    return str(stored[0]) if stored else load_mesh(path).digest()


def parse(path: Path) -> Mesh:
    trimesh = require_trimesh()
    text = re.sub(r"#.*", "", _text(path))
    if not (counts := COUNTS.match(text)):
        reason = "it does not begin with OFF and two counts" if text.strip() else "it is empty"
        raise UnreadableMesh.at(path, reason)
    expected = f"{int(counts[1]):,} vertices and {int(counts[2]):,} faces"
    try:
        content = trimesh.exchange.off.load_off(io.StringIO(text))
        vertices, faces = content["vertices"], np.asarray(content["faces"], dtype=np.int64)
        if _is_cut_off(text, counts) or faces.min(initial=0) < 0:
            raise ValueError("faces are missing or wrong")
        corners = vertices[faces.reshape(-1, 3)]
    except (ValueError, IndexError, OverflowError) as error:
        raise UnreadableMesh.at(path, f"its lines are not the {expected} of its header") from error
    if not np.isfinite(vertices).all():
        raise UnreadableMesh.at(path, "a vertex is not a finite number")
    if not len(faces) or not trimesh.triangles.area(corners).any():
        raise UnreadableMesh.at(path, "it has no surface to take points from")
    centred = vertices - vertices.mean(0)
    scaled = (centred * (MAX_COORDINATE / np.abs(centred).max())).astype(np.float32)
    areas = trimesh.triangles.area(scaled[faces].astype(np.float64))
    return Mesh(scaled, faces.astype(np.int32), areas.cumsum())


def _is_cut_off(text: str, counts: re.Match[str]) -> bool:
    """trimesh takes a file that ends among its faces for a whole one."""
    lines = [line for line in text[counts.end() :].split("\n")[1:] if line.strip()]
    faces = lines[int(counts[1]) :][: int(counts[2])]
    corners, *listed = faces[-1].split() if faces else ["0"]
    return len(faces) < int(counts[2]) or len(listed) < int(corners)


def _text(path: Path) -> str:
    if _stamp(path)[0] > MAX_BYTES:
        raise UnreadableMesh.at(path, f"it is above the limit of {MAX_BYTES >> 30} GiB")
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise UnreadableMesh.at(path, "it is not UTF-8 text") from None
    except OSError as error:
        raise UnreadableMesh.at(path, str(error.strerror)) from error


def _stamp(path: Path) -> list[int]:
    try:
        status = path.stat()
    except OSError as error:
        raise UnreadableMesh.at(path, str(error.strerror)) from error
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns]


def _cache_file(path: Path) -> Path:
    key = hashlib.sha256(os.fsencode(path.resolve())).hexdigest()[:24]
    return cache_folder() / "meshes" / f"{key}-v{FORMAT}.npz"


def _stored(path: Path, *names: str) -> list[np.ndarray] | None:
    try:
        with _cache_file(path).open("rb") as file, np.load(file, allow_pickle=False) as arrays:
            is_current = arrays["stamp"].tolist() == _stamp(path)
            return [arrays[name] for name in names] if is_current else None
    except Exception:  # The file is missing, or fails the archive's checksums.
        return None


class ShapeSet(SampleSet):
    noun = "shape"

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


@register_dataset("modelnet10", task="shapes")
@register_dataset("modelnet40", task="shapes")
def modelnet(settings: DatasetSettings) -> Dataset:
    require_trimesh()
    folder, classes = _find(settings)
    _refuse_the_other_set(settings.name, folder, classes)

    def split(name: str) -> ShapeSet:
        found = [
            (path.relative_to(folder).as_posix(), label)
            for label, class_name in enumerate(classes)
            if (part := subfolder(folder / class_name, name))
            for path in sorted(part.iterdir())
            if path.suffix.lower() == ".off" and not is_junk(path.name)
        ]
        return ShapeSet(folder, [path for path, _ in found], np.array([n for _, n in found]))

    return Dataset(
        name=settings.name,
        classes=classes,
        train=split("train"),
        test=split("test"),
        layout="CLASS/train/ and CLASS/test/",
        folder=folder,
        mean=(0.0, 0.0, 0.0),
        std=(1.0, 1.0, 1.0),
        official=OFFICIAL[settings.name],
    )


def _find(settings: DatasetSettings) -> tuple[Path, list[str]]:
    """PyTorch Geometric keeps the meshes in raw/."""
    names = (settings.name.replace("modelnet", "ModelNet"), "modelnet", "raw")
    copies = {}
    for folder in candidates(root_of(settings), names):
        meshes = folder.glob("*/[tT][rReE]*/*.[oO][fF][fF]")
        if classes := {path.parts[-3] for path in meshes if not is_junk(path.parts[-3])}:
            copies[folder] = sorted(classes)
    if chosen := choose(copies, names, ONE_COPY):
        return chosen, copies[chosen]
    raise absent(settings, "CLASS/train/*.off", HOW_TO_GET)


def _refuse_the_other_set(name: str, folder: Path, classes: list[str]) -> None:
    if name == "modelnet10" and len(classes) > len(TEN):
        raise FeatmixError(
            f"{folder} has {len(classes)} classes, and ModelNet10 has 10. For ModelNet40, use "
            "dataset=modelnet40; otherwise, remove the further folders."
        )
    if name == "modelnet40" and set(classes) == TEN:
        raise FeatmixError(f"{folder} has the classes of ModelNet10. Use dataset=modelnet10.")
