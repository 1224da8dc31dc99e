"""One class an image: cross-entropy on soft targets, and the usual error figures."""

import torch
import torch.nn.functional as F
from torch import Tensor

from featmix.augment.plan import Plan
from featmix.augment.stack import Augmented
from featmix.data.batch import Batch
from featmix.training.task import Loss, Metric, Task

CALIBRATION_BINS = 15


class Classification(Task):
    metric = Metric("top1_error", "min")

    def __init__(self, per_class_metric: bool = False) -> None:
        self.per_class_metric = per_class_metric

    def targets(self, batch: Batch, num_classes: int) -> Tensor:
        """What the augmentations start from."""
        return batch.labels

    def loss(self, net: Augmented, batch: Batch, plan: Plan) -> Loss:
        out = net.run(batch.images, self.targets(batch, net.num_classes), plan, batch.masks)
        return Loss(F.cross_entropy(at_least_float32(out.logits), out.targets), out.mixed.sum())

    def judge(self, net: Augmented, batch: Batch) -> Tensor:
        return judge(at_least_float32(net(batch.images)), batch.labels)

    def summarise(self, verdicts: list[Tensor]) -> dict[str, float]:
        return summarise(torch.cat(verdicts).cpu().double(), self.per_class_metric)


def at_least_float32(logits: Tensor) -> Tensor:
    return logits.to(torch.promote_types(logits.dtype, torch.float32))


def judge(scores: Tensor, labels: Tensor) -> Tensor:
    """(B, C) scores to (B, 5): label, right, right within five, confidence, loss."""
    hits = scores.topk(min(5, scores.shape[1])).indices == labels[:, None]
    log_p = scores.log_softmax(1)
    loss = -log_p.gather(1, labels[:, None])[:, 0]
    columns = (labels, hits[:, 0], hits.any(1), log_p.amax(1).exp(), loss)
    return torch.stack([column.to(scores.dtype) for column in columns], dim=1)


def summarise(verdicts: Tensor, per_class_metric: bool) -> dict[str, float]:
    """Errors and accuracies are in per cent."""
    labels, right, within_five, confidence, loss = verdicts.unbind(1)
    count = len(labels)
    metrics = {
        "top1_error": 100 * (count - right.sum().item()) / count,
        "top5_error": 100 * (count - within_five.sum().item()) / count,
        "loss": loss.mean().item(),
        "calibration_error": 100 * calibration_error(confidence, right),
    }
    if per_class_metric:
        images = labels.long().bincount()
        accuracies = labels.long().bincount(right)[images > 0] / images[images > 0]
        metrics["mean_class_accuracy"] = 100 * accuracies.mean().item()
    return metrics


def calibration_error(confidence: Tensor, right: Tensor) -> float:
    """ECE = Σ_b (n_b / n) · |accuracy_b − confidence_b|, over bins of equal width."""
    bins = (confidence.nan_to_num() * CALIBRATION_BINS).ceil().long().clamp(1, CALIBRATION_BINS)
    return bins.bincount(right - confidence).abs().sum().item() / len(right)
