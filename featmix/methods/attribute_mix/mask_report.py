"""How well masks meet a dataset's boxes and part locations. Nothing else reads annotations.

Objects are mostly centred, so each figure is compared with centred discs of the same area.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from featmix.console import say, warn
from featmix.data.dataset import Annotation, Dataset, annotations
from featmix.errors import FeatmixError


def report_on(masks: np.ndarray, k: int, dataset: Dataset, files: np.ndarray) -> dict[str, Any]:
    """Print and return the report on the masks of the training images, which `files` names."""
    try:
        by_name = annotations(dataset)
    except FeatmixError as error:
        warn(f"{error}\nThe masks are reported without annotations; training needs none.")
        by_name = None
    report = mask_report(masks, k, [by_name[name] for name in files] if by_name else None)
    say(describe(report))
    if len(bare := files[~masks.any((1, 2))]):
        warn(f"{len(bare):,} images, such as {bare[0]}, have an empty mask, and are never mixed.")
    return report


def mask_report(
    masks: np.ndarray, k: int, annotations: Sequence[Annotation] | None
) -> dict[str, Any]:
    """Return percentages. A list has an entry for each attribute."""
    counts = np.stack([np.bincount(mask.ravel(), minlength=k + 1)[1:] for mask in masks])
    report: dict[str, Any] = {
        "area": (100 * counts.mean(0) / masks[0].size).tolist(),
        "empty": (100 * (counts == 0).mean(0)).tolist(),
    }
    if annotations is not None:
        report |= _inside_boxes(masks, counts, annotations) | _parts_covered(masks, annotations)
        report |= _correspondence(masks, annotations)
    return report


def describe(report: dict[str, Any]) -> str:
    def percent(key: str) -> str:
        return " / ".join(f"{value:.0f}" for value in np.atleast_1d(report[key])) + " %"

    lines = [f"The masks cover {percent('area')} of an image."]
    for key, words in (
        ("inside_box", "Inside the object's box"),
        ("parts", "Visible parts covered"),
    ):
        if key in report:
            lines.append(f"{words}: {percent(key)} (centred discs: {percent(f'{key}_centred')}).")
    if "nmi" in report:
        lines.append(f"Against the parts' names: NMI {report['nmi']:.1f}, ARI {report['ari']:.1f}.")
    return "\n".join(lines)


def _rank_from_centre(grid: int) -> np.ndarray:
    """(G, G): the cells of rank below n are a centred disc of n cells."""
    offsets = np.arange(grid) - (grid - 1) / 2
    distances = (offsets[:, None] ** 2 + offsets**2).ravel()
    return distances.argsort(kind="stable").argsort().reshape(grid, grid)


def _inside_boxes(
    masks: np.ndarray, counts: np.ndarray, annotations: Sequence[Annotation]
) -> dict[str, list[float]]:
    k, grid = counts.shape[1], masks.shape[1]
    centres, rank = (np.arange(grid) + 0.5) / grid, _rank_from_centre(grid)
    inside, inside_centred, total = np.zeros((3, k))
    for mask, areas, (box, *_) in zip(masks, counts, annotations, strict=True):
        if box is not None:
            left, top, right, bottom = box
            cells = np.outer(
                (centres >= top) & (centres <= bottom), (centres >= left) & (centres <= right)
            )
            inside += np.bincount(mask[cells], minlength=k + 1)[1:]
            inside_centred += (rank[cells] < areas[:, None]).sum(1)
            total += areas
    if not total.any():
        return {}
    total = np.maximum(total, 1)
    return {
        "inside_box": (100 * inside / total).tolist(),
        "inside_box_centred": (100 * inside_centred / total).tolist(),
    }


def _parts_covered(masks: np.ndarray, annotations: Sequence[Annotation]) -> dict[str, float]:
    grid = masks.shape[1]
    rank = _rank_from_centre(grid)
    covered = covered_centred = total = 0
    for mask, (_, parts, _) in zip(masks, annotations, strict=True):
        if parts is not None:
            y, x = _cells_at(parts, grid)
            covered += int((mask[y, x] > 0).sum())
            covered_centred += int((rank[y, x] < np.count_nonzero(mask)).sum())
            total += len(parts)
    if not total:
        return {}
    return {"parts": 100 * covered / total, "parts_centred": 100 * covered_centred / total}


def _correspondence(masks: np.ndarray, annotations: Sequence[Annotation]) -> dict[str, float]:
    """NMI and ARI × 100 between the visible keypoints of all images and the masks' values at them,
    as in Choudhury et al. (2021). The background counts as a value."""
    keypoints, values = [], []
    for mask, (_, parts, part_ids) in zip(masks, annotations, strict=True):
        if parts is not None and part_ids is not None:
            keypoints += part_ids.tolist()
            values += mask[_cells_at(parts, len(mask))].tolist()
    if not keypoints:
        return {}
    from sklearn import metrics  # slow to import

    return {
        "nmi": 100 * float(metrics.normalized_mutual_info_score(keypoints, values)),
        "ari": 100 * float(metrics.adjusted_rand_score(keypoints, values)),
    }


def _cells_at(points: np.ndarray, grid: int) -> tuple[np.ndarray, np.ndarray]:
    """The rows and columns under points (P, 2), whose x and y are fractions."""
    x, y = np.minimum((points * grid).astype(int), grid - 1).T
    return y, x
