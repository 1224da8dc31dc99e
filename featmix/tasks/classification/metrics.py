"""A classifier's outputs for each sample, and the metrics that follow from them."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from featmix.data.samples import SampleSet

CALIBRATION_BINS = 15


def sample_outputs(scores: Tensor, labels: Tensor, absent: Tensor | None = None) -> Tensor:
    """Turn scores (B, C) into (B, 6): label, right, right within five, confidence, loss, class.

    The `absent` classes, (C,) bool, take no part.
    """
    if absent is not None:
        scores = scores.masked_fill(absent, -torch.inf)
    top = scores.topk(min(5, scores.shape[1])).indices
    hits = top == labels[:, None]
    log_p = scores.log_softmax(1)
    loss = -log_p.gather(1, labels[:, None])[:, 0]
    columns = (labels, hits[:, 0], hits.any(1), log_p.amax(1).exp(), loss, top[:, 0])
    return torch.stack([column.to(scores.dtype) for column in columns], dim=1)


def error_metrics(outputs: Tensor) -> dict[str, float]:
    """Errors and accuracies are in per cent."""
    labels, right, within_five, confidence, loss = outputs[:, :5].unbind(1)
    count, class_sizes = len(labels), labels.long().bincount()
    accuracies = (labels.long().bincount(right) / class_sizes)[class_sizes > 0]
    return {
        "top1_error": 100 * (count - right.sum().item()) / count,
        "top5_error": 100 * (count - within_five.sum().item()) / count,
        "loss": loss.mean().item(),
        "calibration_error": 100 * calibration_error(confidence, right),
        "mean_class_accuracy": 100 * accuracies.mean().item(),
    }


def calibration_error(confidence: Tensor, right: Tensor) -> float:
    """ECE = Σ_b (n_b / n) · |accuracy_b − confidence_b|, over bins of equal width."""
    return confidence_bins(confidence).bincount(right - confidence).abs().sum().item() / len(right)


def confidence_bins(confidence: Tensor) -> Tensor:
    """Return each sample's bin, numbered from 1."""
    return (confidence.nan_to_num() * CALIBRATION_BINS).ceil().long().clamp(1, CALIBRATION_BINS)


class Predictions(NamedTuple):
    samples: SampleSet
    predicted: np.ndarray  # (N,) classes
    confidence: np.ndarray  # (N,) the probability of that class


def predictions_in(outputs: list[Any], samples: SampleSet) -> Predictions | None:
    """Read rows that begin as `sample_outputs` gives them. Return None for any other outputs."""
    if not all(isinstance(rows, Tensor) and rows.ndim == 2 for rows in outputs):
        return None
    columns = np.concatenate([rows.detach().cpu().double().numpy() for rows in outputs]).T
    if len(columns) < 6 or not np.array_equal(columns[0], samples.labels):
        return None
    _, right, _, confidence, _, predicted = columns[:6]
    if not np.array_equal(right, predicted == samples.labels):
        return None
    return Predictions(samples, predicted.astype(np.int64), confidence)
