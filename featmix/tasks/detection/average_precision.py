"""Pascal VOC's average precision at an overlap of 0.5, by the rules of its devkit."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

LEAST_OVERLAP = 0.5


class Objects(NamedTuple):
    """What a detector should find in one image."""

    boxes: Tensor  # (K, 4) left, top, right, bottom, in the input's pixels
    classes: Tensor  # (K,) int64
    difficult: Tensor  # (K,) bool
    size: tuple[int, int]  # the image's height and width, without the batch's padding


class Detections(NamedTuple):
    """What a detector has found in one image."""

    boxes: Tensor  # (D, 4) left, top, right, bottom
    classes: Tensor  # (D,) int64
    scores: Tensor  # (D,)


def match(found: Detections, objects: Objects) -> dict[str, Tensor]:
    """One image's matches: which of its detections hit an object, and the objects' classes.

    From the highest score down, a detection goes to the object of its class that it overlaps most.
    It misses if that object is taken, even if another is free. If that object is marked difficult,
    the detection is left out.
    """
    from torchvision.ops import box_iou  # torchvision is slow to import.

    order = found.scores.cpu().argsort(descending=True, stable=True)
    boxes, classes, scores = (tensor.cpu()[order] for tensor in found)
    targets, wanted, difficult = (tensor.cpu() for tensor in objects[:3])
    hits = torch.zeros(len(order), dtype=torch.bool)
    counts = torch.ones_like(hits)
    if len(targets):
        overlaps = box_iou(boxes.double(), targets.double()) * (classes[:, None] == wanted)
        best, nearest = overlaps.max(1)
        taken = set()
        for detection in (best >= LEAST_OVERLAP).nonzero()[:, 0].tolist():
            target = int(nearest[detection])
            counts[detection] = not difficult[target]
            hits[detection] = target not in taken
            taken.add(target)
    return {
        "classes": classes[counts],
        "scores": scores[counts],
        "hits": hits[counts],
        "wanted": wanted[~difficult],
    }


def average_precisions(matches: Sequence[dict[str, Tensor]]) -> dict[int, tuple[float, float]]:
    """By class, in the 11-point form of 2007 and the all-point form. A class without objects has
    no recall, and is left out."""
    every = {key: torch.cat([image[key] for image in matches]) for key in matches[0]}
    order = every["scores"].argsort(descending=True, stable=True)
    classes, hits = every["classes"][order], every["hits"][order]
    return {
        label: _both_forms(hits[classes == label], objects)
        for label, objects in enumerate(every["wanted"].bincount().tolist())
        if objects
    }


def _both_forms(hits: Tensor, objects: int) -> tuple[float, float]:
    found = hits.cumsum(0)
    precision = found.double() / torch.arange(1, len(hits) + 1)
    # At each recall, the best precision at that recall or above.
    envelope = precision.flip(0).cummax(0).values.flip(0)
    # Compare whole numbers, since a recall of 3/10 lies below 3 · 0.1 in floating point.
    eleven = sum(envelope[10 * found >= tenth * objects][:1].sum().item() for tenth in range(11))
    return eleven / 11, envelope[hits].sum().item() / objects
