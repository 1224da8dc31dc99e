"""k attributes a class: binary cross-entropy, scored as a classifier."""

import torch
import torch.nn.functional as F
from torch import Tensor

from featmix.methods.attribute_mix.head import class_scores, logits_and_maps
from featmix.methods.attribute_mix.method import attribute_targets
from featmix.augment.plan import Plan
from featmix.augment.stack import Augmented
from featmix.data.batch import Batch
from featmix.tasks.classification.task import Classification, judge
from featmix.training.task import Loss


def attribute_loss(logits: Tensor, targets: Tensor) -> Tensor:
    """Logits (B, C · k) against targets (B, C, k): summed over the channels, and divided by k.

    Averaged over the channels instead, the gradient would shrink with the number of classes.
    """
    total = F.binary_cross_entropy_with_logits(logits, targets.flatten(1), reduction="sum")
    return total / (len(targets) * targets.shape[2])


def map_correlation(maps: Tensor) -> Tensor:
    """(B, k, h, w) to (B,): the mean correlation over pairs of maps; 1 if they have collapsed."""
    k = maps.shape[1]
    unit = F.normalize((maps - maps.mean((2, 3), keepdim=True)).flatten(2), dim=2)
    return (unit.sum(1).square().sum(1) - unit.square().sum((1, 2))) / (k * (k - 1))


class Attributes(Classification):
    def __init__(self, k: int, per_class_metric: bool = False) -> None:
        super().__init__(per_class_metric)
        self.k = k

    def targets(self, batch: Batch, num_classes: int) -> Tensor:
        return attribute_targets(F.one_hot(batch.labels, num_classes).float(), self.k)

    def loss(self, net: Augmented, batch: Batch, plan: Plan) -> Loss:
        out = net.run(batch.images, self.targets(batch, net.num_classes), plan, batch.masks)
        return Loss(attribute_loss(out.logits, out.targets), out.mixed.sum())

    def judge(self, net: Augmented, batch: Batch) -> Tensor:
        logits, maps = logits_and_maps(net, batch.images, batch.labels)
        verdict = judge(class_scores(logits, self.k), batch.labels)
        return torch.column_stack([verdict, map_correlation(maps)])

    def summarise(self, verdicts: list[Tensor]) -> dict[str, float]:
        metrics = super().summarise([verdict[:, :-1] for verdict in verdicts])
        if self.k > 1:
            metrics["map_correlation"] = torch.cat(verdicts)[:, -1].mean().item()
        return metrics


class AttributesWithPool(Attributes):
    """The samples from `first_pool_index` on take their targets (N, C, k) from a table."""

    def __init__(self, pool_targets: Tensor, first_pool_index: int, per_class_metric: bool) -> None:
        super().__init__(pool_targets.shape[2], per_class_metric)
        self.pool_targets = pool_targets
        self.first_pool_index = first_pool_index

    def targets(self, batch: Batch, num_classes: int) -> Tensor:
        rows = batch.indices - self.first_pool_index
        from_pool = (rows >= 0)[:, None, None]
        labelled = super().targets(batch, num_classes)
        return torch.where(from_pool, self.pool_targets[rows.clamp(min=0)], labelled)
