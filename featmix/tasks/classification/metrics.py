"""A classifier's outputs for each sample, and the metrics that follow from them."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from featmix.data.samples import SampleSet

CALIBRATION_BINS = 15
SUMMARY_COLUMNS = 6
# ROC AUC keeps every sample's score for every class, which beyond this would take gigabytes.
MAX_AUC_CLASSES = 5000
AUC_CLASSES_AT_ONCE = 50


def sample_outputs(scores: Tensor, labels: Tensor, absent: Tensor | None = None) -> Tensor:
    """Turn scores (B, C) into (B, 6 + C).

    The columns are label, right, right within five, confidence, loss and predicted class, and then
    each class's log-probability. The `absent` classes, (C,) bool, take no part.
    """
    # Under autocast, a plugin's logits are bfloat16, which cannot hold a label above 256.
    scores = scores.to(torch.promote_types(scores.dtype, torch.float32))
    if absent is not None:
        scores = scores.masked_fill(absent, -torch.inf)
    top = scores.topk(min(5, scores.shape[1])).indices
    hits = top == labels[:, None]
    log_p = scores.log_softmax(1)
    loss = -log_p.gather(1, labels[:, None])[:, 0]
    columns = (labels, hits[:, 0], hits.any(1), log_p.amax(1).exp(), loss, top[:, 0])
    # In float32, the sum in the softmax would round all confident predictions to one score.
    has_auc = scores.shape[1] <= MAX_AUC_CLASSES
    for_auc = [scores.double().log_softmax(1).float()] if has_auc else []
    return torch.column_stack([part.to(scores.dtype) for part in (*columns, *for_auc)])


def classification_metrics(outputs: list[Tensor], num_classes: int) -> dict[str, float]:
    """Sum up the batches' `sample_outputs`. All metrics but the loss are in per cent."""
    summary = torch.cat([batch[:, :SUMMARY_COLUMNS] for batch in outputs]).cpu().double()
    labels, right, within_five, confidence, loss, predicted = summary.unbind(1)
    count, labels = len(labels), labels.long()
    sizes, hits = labels.bincount(None, num_classes), labels.bincount(right, num_classes)
    # As in scikit-learn, a class counts for F1 if it is some sample's label or prediction.
    f1 = 2 * hits / (sizes + predicted.long().bincount(None, num_classes))
    metrics = {
        "top1_error": 100 * (count - right.sum().item()) / count,
        "top5_error": 100 * (count - within_five.sum().item()) / count,
        "loss": loss.mean().item(),
        "calibration_error": 100 * calibration_error(confidence, right),
        "mean_class_accuracy": 100 * (hits / sizes)[sizes > 0].mean().item(),
        "macro_f1": 100 * f1.nanmean().item(),
    }
    log_p = [batch[:, SUMMARY_COLUMNS : SUMMARY_COLUMNS + num_classes] for batch in outputs]
    # A class needs samples of another to be ranked against.
    if sizes.count_nonzero() > 1 and log_p[0].shape[1] == num_classes and not loss.isnan().any():
        metrics["roc_auc"] = 100 * roc_auc(log_p, labels.numpy())
    return metrics


def roc_auc(scores: list[Tensor], labels: np.ndarray) -> float:
    """Return the mean AUC of one class against the rest, over the classes that have samples.

    A class's AUC is the chance that one of its samples scores higher for it than a sample of
    another class does, where a tie counts half. `scores` are the batches' (B, C).
    """
    count, areas = scores[0].shape[1], []
    # Of two classes, the second is the positive one. Joining all columns would double the memory.
    for first in range(1 if count == 2 else 0, count, AUC_CLASSES_AT_ONCE):
        block = torch.cat([batch[:, first : first + AUC_CLASSES_AT_ONCE] for batch in scores])
        for label, column in enumerate(block.T.contiguous().cpu().numpy(), start=first):
            is_own = labels == label
            if is_own.any():
                own, rest = column[is_own], np.sort(column[~is_own])
                below, up_to = rest.searchsorted(own, "left"), rest.searchsorted(own, "right")
                areas.append((below + up_to).mean() / (2 * len(rest)))
    return float(np.mean(areas))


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
    summary = torch.cat([rows[:, :SUMMARY_COLUMNS] for rows in outputs])
    columns = summary.detach().cpu().double().numpy().T
    if len(columns) < SUMMARY_COLUMNS or not np.array_equal(columns[0], samples.labels):
        return None
    _, right, _, confidence, _, predicted = columns
    if not np.array_equal(right, predicted == samples.labels):
        return None
    return Predictions(samples, predicted.astype(np.int64), confidence)
