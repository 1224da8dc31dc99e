"""The attribute head, with k maps for each of C classes, and the task that trains it."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from featmix.augment.augmented import Augmented, Plan
from featmix.backbones.create import start_backbone
from featmix.backbones.feature_maps import (
    HEAD_OPTIONS,
    as_map,
    final_channels,
    final_map,
    refuse_head_options,
)
from featmix.backbones.settings import BackboneSettings
from featmix.data.images import ImageSet
from featmix.data.loader import BatchSource, LabelledBatch
from featmix.errors import FeatmixError
from featmix.methods.attribute_mix.masks import (
    attribute_targets,
    empty_masks,
)
from featmix.tasks.classification.metrics import sample_outputs
from featmix.tasks.classification.task import Classification
from featmix.training.context import RunContext
from featmix.training.task import StepOutput

INITIAL_STD = 0.01


class AttributeNet(nn.Module):
    """A 1 × 1 convolution, then a global average. Channel c · k + j is attribute j of class c."""

    def __init__(
        self, backbone: nn.Module, num_classes: int, k: int, image_size: int | Sequence[int]
    ) -> None:
        super().__init__()
        self.backbone = backbone
        channels = final_channels(backbone, image_size, "Attribute Mix")
        self.attributes = nn.Conv2d(channels, num_classes * k, 1)
        backbone.reset_classifier(0)  # type: ignore[operator]
        nn.init.normal_(self.attributes.weight, std=INITIAL_STD)
        # Each sigmoid starts at the class prior 1 / C; at 1 / 2 the negatives swamp the loss.
        assert self.attributes.bias is not None
        nn.init.constant_(self.attributes.bias, -math.log(max(num_classes - 1, 1)))

    def forward(self, images: Tensor) -> Tensor:
        """(B, 3, H, W) to logits (B, C · k)."""
        maps = self.attributes(final_map(self.backbone, images))
        return maps.mean((2, 3), dtype=torch.promote_types(maps.dtype, torch.float32))


def by_class(channels: Tensor, k: int) -> Tensor:
    """(B, C · k, ...) to (B, C, k, ...)."""
    return channels.unflatten(1, (-1, k))


def class_scores(logits: Tensor, k: int) -> Tensor:
    """(B, C · k) to (B, C): a class scores the mean of its k logits."""
    return by_class(logits, k).mean(2)


def logits_and_maps(net: Augmented, images: Tensor, classes: Tensor) -> tuple[Tensor, Tensor]:
    """Return the logits, and the k maps (B, k, h, w) of each image's class, in evaluation mode."""
    seen: list[Tensor] = []
    head = net.model.get_submodule("attributes")
    with head.register_forward_hook(lambda _module, _inputs, maps: seen.append(maps)):
        logits = net(images)
    maps = seen[-1].unflatten(1, (net.num_classes, -1))
    return logits, maps[torch.arange(len(maps), device=maps.device), classes].float()


@torch.no_grad()
def fold_head(model: AttributeNet, k: int, plain: Any, images: Tensor) -> None:
    """Make `plain`, the same backbone with a classifier, give the class scores of `model`.

    The means over the map and over j are linear, so class c gets the mean of its k filters.
    """
    has_head = hasattr(plain, "get_classifier") and hasattr(plain, "forward_head")
    head, classifier = model.attributes, plain.get_classifier() if has_head else None
    assert head.bias is not None
    weight, bias = (part.unflatten(0, (-1, k)).mean(1) for part in (head.weight, head.bias))
    plain.eval().load_state_dict(model.backbone.state_dict(), strict=False)
    generator = torch.Generator().manual_seed(0)
    images = torch.randn(images.shape, generator=generator)
    if (
        isinstance(classifier, nn.Linear | nn.Conv2d)
        and classifier.bias is not None
        and classifier.weight.numel() == weight.numel()
        # A ViT's kind of pooling decides whether its last norm comes before the head.
        and _are_close(final_map(plain, images), final_map(model.backbone, images))
    ):
        classifier.weight.copy_(weight.reshape_as(classifier.weight))
        classifier.bias.copy_(bias)
        # On such maps, a norm, an activation or another pooling in its head would show.
        features = torch.randn(plain.forward_features(images).shape, generator=generator)
        scores = class_scores(head(as_map(plain, features, images.shape[2:])).mean((2, 3)), k)
        if _are_close(plain.forward_head(features), scores):
            return
    raise FeatmixError(
        f"The head of {type(plain).__name__} is not just an average and a linear layer, so "
        "Attribute Mix's head does not fold into it. featmix.load_run takes the run's folder."
    )


def averaging_options(backbone: nn.Module) -> dict[str, Any]:
    """Return the options that make a ViT's head an average and a linear layer."""
    is_vit = type(backbone).__name__ == "VisionTransformer"
    return {"global_pool": "avg", "fc_norm": False} if is_vit else {}


def _are_close(one: Tensor, other: Tensor) -> bool:
    return torch.allclose(one, other, rtol=1e-4, atol=1e-4)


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
    """Trains k attributes a class with binary cross-entropy, and is scored as a classifier."""

    def __init__(self, context: RunContext, k: int) -> None:
        self.setup(context)
        self.k = k
        # The methods replace these once their stages have finished.
        self.images: ImageSet = context.dataset.train
        self.train_masks: np.ndarray = empty_masks(
            len(self.images), context.config.dataset.image_size
        )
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
        return super().build_loader(samples, split, self.train_masks if split == "train" else None)

    def targets(self, batch: LabelledBatch, num_classes: int) -> Tensor:
        labelled = attribute_targets(F.one_hot(batch.labels, num_classes).float(), self.k)
        if self.pool_targets is None:
            return labelled
        rows = batch.indices - len(self.context.dataset.train)
        return torch.where(
            (rows >= 0)[:, None, None], self.pool_targets[rows.clamp(min=0)], labelled
        )

    def train_step(self, net: Augmented, batch: LabelledBatch, plan: Plan) -> StepOutput:
        out = net.run(batch.images, self.targets(batch, net.num_classes), plan, batch.masks)
        return StepOutput(attribute_loss(out.logits, out.targets), out.mixed.sum())

    def class_logits(self, net: Augmented, images: Tensor) -> Tensor:
        return class_scores(net(images), self.k)

    def eval_step(self, net: Augmented, batch: LabelledBatch) -> Tensor:
        logits, maps = logits_and_maps(net, batch.images, batch.labels)
        outputs = sample_outputs(class_scores(logits, self.k), batch.labels, self.absent_classes)
        return torch.column_stack([outputs, map_correlation(maps)])

    def compute_metrics(self, outputs: list[Tensor]) -> dict[str, float]:
        metrics = super().compute_metrics(outputs)
        if self.k > 1:
            metrics["map_correlation"] = torch.cat([rows[:, -1] for rows in outputs]).mean().item()
        return metrics

    def plain_backbone(self, model: nn.Module) -> tuple[BackboneSettings, dict[str, Tensor]]:
        assert isinstance(model, AttributeNet)
        config, classes = self.context.config, len(self.context.dataset.classes)
        options = {k: v for k, v in config.backbone.options.items() if k not in HEAD_OPTIONS}
        settings = replace(config.backbone, options=options | averaging_options(model.backbone))
        plain = start_backbone(settings, classes, config.dataset.image_size).model
        fold_head(model, self.k, plain, self.example_batch())
        return settings, plain.state_dict()
