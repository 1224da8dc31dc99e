"""How mined masks meet a dataset's boxes and part locations. Nothing else reads annotations.

Objects are mostly centred, so each value stands beside that of centred discs of the same area.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from featmix.data.dataset import Annotation


def mask_report(
    masks: np.ndarray, k: int, annotations: Sequence[Annotation] | None
) -> dict[str, Any]:
    """Percentages; a list has an entry for each attribute."""
    counts = np.stack([np.bincount(mask.ravel(), minlength=k + 1)[1:] for mask in masks])
    report: dict[str, Any] = {
        "area": (100 * counts.mean(0) / masks[0].size).tolist(),
        "empty": (100 * (counts == 0).mean(0)).tolist(),
    }
    if annotations is not None:
        report |= _inside_boxes(masks, counts, annotations) | _parts_covered(masks, annotations)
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
    for mask, areas, (box, _) in zip(masks, counts, annotations, strict=True):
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
    for mask, (_, parts) in zip(masks, annotations, strict=True):
        if parts is not None:
            x, y = np.minimum((parts * grid).astype(int), grid - 1).T
            covered += int((mask[y, x] > 0).sum())
            covered_centred += int((rank[y, x] < np.count_nonzero(mask)).sum())
            total += len(parts)
    if not total:
        return {}
    return {"parts": 100 * covered / total, "parts_centred": 100 * covered_centred / total}
