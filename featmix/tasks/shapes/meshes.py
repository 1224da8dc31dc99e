"""OFF meshes: parsed once, kept as arrays in the cache, and sampled as point clouds."""

import hashlib
import io
import os
import re
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

import numpy as np

from featmix.data.samples import Unreadable
from featmix.errors import FeatmixError
from featmix.files import cache_folder, replacing

# Raise it when a file would be parsed or stored differently.
FORMAT = 2
MAX_BYTES = 1 << 30
# As the MoEx authors scale them: strictly inside (−1, 1).
REACH = 0.999999
# Some official files have the counts on the header's line, as in `OFF490 518 0`.
COUNTS = re.compile(r"\s*C?OFF\s*(\d+)\s+(\d+)")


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
        # Not trimesh's sampler, which passes over all the faces at each call.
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
    with suppress(OSError, RuntimeError):  # no cache only costs time; RuntimeError: no home
        _cache_file(path).parent.mkdir(parents=True, exist_ok=True)
        with replacing(_cache_file(path)) as file:
            np.savez(file, stamp=stamp, digest=mesh.digest(), **mesh._asdict())
    return mesh


def mesh_digest(path: Path) -> str:
    """Of the geometry, so that line ends and comments do not move a run's hash."""
    stored = _stored(path, "digest")
    return str(stored[0]) if stored else load_mesh(path).digest()


def parse(path: Path) -> Mesh:
    trimesh = require_trimesh()
    text = re.sub(r"#.*", "", _text(path))
    if not (counts := COUNTS.match(text)):
        reason = "it does not begin with OFF and two counts" if text.strip() else "it is empty"
        raise UnreadableMesh.at(path, reason)
    promise = f"{int(counts[1]):,} vertices and {int(counts[2]):,} faces"
    try:
        content = trimesh.exchange.off.load_off(io.StringIO(text))
        vertices, faces = content["vertices"], np.asarray(content["faces"], dtype=np.int64)
        if _is_cut_off(text, counts) or faces.min(initial=0) < 0:
            raise ValueError("faces are missing or wrong")
        corners = vertices[faces.reshape(-1, 3)]
    except (ValueError, IndexError, OverflowError) as error:
        raise UnreadableMesh.at(path, f"its lines are not the {promise} of its header") from error
    if not np.isfinite(vertices).all():
        raise UnreadableMesh.at(path, "a vertex is not a finite number")
    if not len(faces) or not trimesh.triangles.area(corners).any():
        raise UnreadableMesh.at(path, "it has no surface to take points from")
    centred = vertices - vertices.mean(0)
    scaled = (centred * (REACH / np.abs(centred).max())).astype(np.float32)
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
    except Exception:  # absent, or damaged: the archive has checksums
        return None
