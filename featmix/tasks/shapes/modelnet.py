"""ModelNet10 and ModelNet40, as CLASS/train/*.off and CLASS/test/*.off.

A mesh is parsed once, kept as arrays in the cache, and sampled as a point cloud.
"""

import hashlib
import io
import re
from pathlib import Path
from types import ModuleType
from typing import Any, BinaryIO, NamedTuple, Self

import numpy as np

from featmix.data.cache import file_stamp, load_arrays, store_arrays
from featmix.data.dataset import Counts, Dataset
from featmix.data.listing import is_junk
from featmix.data.locate import ONE_COPY, absent, candidates, choose, root_of, subfolder
from featmix.data.samples import UNKNOWN, FileSamples, naming_file
from featmix.data.settings import DatasetSettings, register_dataset
from featmix.errors import FeatmixError

# Change this name when a file would be parsed or cached differently.
CACHE = "meshes-2"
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
    stamp, stored = file_stamp(path), load_arrays(CACHE, path)
    if stored and tuple(stored.pop("stamp")) == stamp:
        return Mesh(**stored)
    with naming_file(path):
        mesh = parse(path)
    store_arrays(CACHE, path, stamp=stamp, **mesh._asdict())
    return mesh


def parse(path: Path) -> Mesh:
    trimesh = require_trimesh()
    if path.stat().st_size > MAX_BYTES:
        raise ValueError(f"it is above the limit of {MAX_BYTES >> 30} GiB")
    try:
        text = re.sub(r"#.*", "", path.read_text(encoding="utf-8-sig"))
    except UnicodeDecodeError:
        raise ValueError("it is not UTF-8 text") from None
    if not (counts := COUNTS.match(text)):
        reason = "it does not begin with OFF and two counts" if text.strip() else "it is empty"
        raise ValueError(reason)
    expected = f"{int(counts[1]):,} vertices and {int(counts[2]):,} faces"
    try:
        content = trimesh.exchange.off.load_off(io.StringIO(text))
        vertices, faces = content["vertices"], np.asarray(content["faces"], dtype=np.int64)
        if _is_cut_off(text, counts) or faces.min(initial=0) < 0:
            raise ValueError("faces are missing or wrong")
        corners = vertices[faces.reshape(-1, 3)]
    except (ValueError, IndexError, OverflowError) as error:
        raise ValueError(f"its lines are not the {expected} of its header") from error
    if not np.isfinite(vertices).all():
        raise ValueError("a vertex is not a finite number")
    if not len(faces) or not trimesh.triangles.area(corners).any():
        raise ValueError("it has no surface to take points from")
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


class ShapeSet(FileSamples[Mesh]):
    """Only the geometry counts, so that line ends and comments do not change a run's hash."""

    noun = "shape"
    facts_kind, fact_fields = f"{CACHE}-digests", [("geometry", "S64")]

    def inspect(self, file: BinaryIO) -> tuple[Any, ...]:
        return UNKNOWN, self.decode(file).digest()

    def fingerprint(self) -> str:
        self.require_readable()
        content = self.labels.astype("<i8").tobytes() + self.facts()["geometry"].tobytes()
        return hashlib.sha256(content).hexdigest()[:16]

    def prepared(self) -> Self:
        """Parsing is slow, so `fingerprint` checks only the meshes that a run uses."""
        return self

    def contents(self) -> None:
        return None

    def digests(self) -> None:
        """ModelNet is scored as it is published, so copies between its splits are not removed."""
        return None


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
        names, labels = [path for path, _ in found], [label for _, label in found]
        return ShapeSet(folder, names, labels, lambda file: load_mesh(Path(file.name)))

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
