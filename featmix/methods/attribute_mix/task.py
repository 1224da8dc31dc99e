"""k attributes a class: binary cross-entropy, scored as a classifier."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from featmix.augment.augmented import Augmented, Plan
from featmix.backbones.create import start_backbone
from featmix.backbones.feature_maps import HEAD_OPTIONS, refuse_head_options
from featmix.backbones.settings import BackboneSettings
from featmix.data.images import ImageSet
from featmix.data.loader import Batch, BatchSource
from featmix.methods.attribute_mix import AttributeMixSettings
from featmix.methods.attribute_mix.head import (
    AttributeNet,
    averaging_options,
    class_scores,
    fold_head,
    logits_and_maps,
)
from featmix.methods.attribute_mix.masks import empty_masks
from featmix.methods.attribute_mix.method import attribute_targets
from featmix.tasks.classification.task import Classification, sample_outputs
from featmix.training.context import RunContext
from featmix.training.task import StepOutput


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
    def __init__(self, context: RunContext) -> None:
        self.setup(context)
        self.k = context.config.section(AttributeMixSettings).k
        # The run replaces these once its stages have finished.
        self.images: ImageSet = context.dataset.train
        self.masks = empty_masks(len(self.images), context.config.dataset.image_size)
        # (N, C, k), for the pool's images, which follow the dataset's in `images`.
        self.pool_targets: Tensor | None = None

    def fingerprint(self) -> dict[str, Any]:
        refuse_head_options(self.context.config.backbone.options, "Attribute Mix")
        return super().fingerprint()

    def build_model(self) -> AttributeNet:
        context, size = self.context, self.context.config.dataset.image_size
        context.seed_weights("attribute head")
        return AttributeNet(context.backbone(), len(context.dataset.classes), self.k, size)

    def train_samples(self) -> ImageSet:
        return self.images

    def build_loader(
        self, samples: Any, split: str, masks: np.ndarray | None = None
    ) -> BatchSource:
        return super().build_loader(samples, split, self.masks if split == "train" else None)

    def targets(self, batch: Batch, num_classes: int) -> Tensor:
        labelled = attribute_targets(F.one_hot(batch.labels, num_classes).float(), self.k)
        if self.pool_targets is None:
            return labelled
        rows = batch.indices - len(self.context.dataset.train)
        return torch.where(
            (rows >= 0)[:, None, None], self.pool_targets[rows.clamp(min=0)], labelled
        )

    def train_step(self, net: Augmented, batch: Batch, plan: Plan) -> StepOutput:
        out = net.run(batch.images, self.targets(batch, net.num_classes), plan, batch.masks)
        return StepOutput(attribute_loss(out.logits, out.targets), out.mixed.sum())

    def class_logits(self, net: Augmented, images: Tensor) -> Tensor:
        return class_scores(net(images), self.k)

    def eval_step(self, net: Augmented, batch: Batch) -> Tensor:
        logits, maps = logits_and_maps(net, batch.images, batch.labels)
        outputs = sample_outputs(class_scores(logits, self.k), batch.labels, self.absent_classes)
        return torch.column_stack([outputs, map_correlation(maps)])

    def compute_metrics(self, outputs: list[Tensor]) -> dict[str, float]:
        metrics = super().compute_metrics([each[:, :-1] for each in outputs])
        if self.k > 1:
            metrics["map_correlation"] = torch.cat(outputs)[:, -1].mean().item()
        return metrics

    def plain_backbone(self, model: nn.Module) -> tuple[BackboneSettings, dict[str, Tensor]]:
        assert isinstance(model, AttributeNet)
        config, classes = self.context.config, len(self.context.dataset.classes)
        options = {k: v for k, v in config.backbone.options.items() if k not in HEAD_OPTIONS}
        settings = replace(config.backbone, options=options | averaging_options(model.backbone))
        plain = start_backbone(settings, classes, config.dataset.image_size).model
        fold_head(model, self.k, plain, self.example_batch())
        return settings, plain.state_dict()
