"""The attribute head: k maps for each of C classes, on any convolutional backbone."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from featmix.augment.stack import Augmented
from featmix.errors import FeatmixError
from featmix.settings import height_and_width

INITIAL_STD = 0.01


class AttributeNet(nn.Module):
    """A 1 × 1 convolution, then a global average. Channel c · k + j is attribute j of class c."""

    def __init__(
        self, backbone: nn.Module, num_classes: int, k: int, image_size: int | Sequence[int]
    ) -> None:
        super().__init__()
        self.backbone = backbone
        self.attributes = nn.Conv2d(_feature_channels(backbone, image_size), num_classes * k, 1)
        backbone.reset_classifier(0)  # type: ignore[operator]
        nn.init.normal_(self.attributes.weight, std=INITIAL_STD)
        # Each sigmoid starts at the class prior 1 / C; at 1 / 2 the negatives swamp the loss.
        assert self.attributes.bias is not None
        nn.init.constant_(self.attributes.bias, -math.log(max(num_classes - 1, 1)))

    def forward(self, images: Tensor) -> Tensor:
        """(B, 3, H, W) to logits (B, C · k)."""
        maps = self.attributes(self.backbone.forward_features(images))  # type: ignore[operator]
        return maps.mean((2, 3), dtype=torch.promote_types(maps.dtype, torch.float32))


def by_class(channels: Tensor, k: int) -> Tensor:
    """(B, C · k, ...) to (B, C, k, ...)."""
    return channels.unflatten(1, (-1, k))


def class_scores(logits: Tensor, k: int) -> Tensor:
    """(B, C · k) to (B, C): a class scores the mean of its k logits."""
    return by_class(logits, k).mean(2)


def logits_and_maps(net: Augmented, images: Tensor, classes: Tensor) -> tuple[Tensor, Tensor]:
    """In evaluation mode: the logits, and the k maps (B, k, h, w) of each image's given class."""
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
    weight, bias = (each.unflatten(0, (-1, k)).mean(1) for each in (head.weight, head.bias))
    plain.eval().load_state_dict(model.backbone.state_dict(), strict=False)
    if (
        isinstance(classifier, nn.Linear | nn.Conv2d)
        and classifier.bias is not None
        and classifier.weight.numel() == weight.numel()
    ):
        classifier.weight.copy_(weight.reshape_as(classifier.weight))
        classifier.bias.copy_(bias)
        # On such maps, a norm, an activation or another pooling in its head would show.
        shape, generator = plain.forward_features(images).shape, torch.Generator().manual_seed(0)
        maps = torch.randn(shape, generator=generator)
        scores = class_scores(head(maps).mean((2, 3)), k)
        if torch.allclose(plain.forward_head(maps), scores, rtol=1e-4, atol=1e-4):
            return
    raise FeatmixError(
        f"The head of {type(plain).__name__} is not just an average and a linear layer, so "
        "Attribute Mix's head does not fold into it. featmix.load_run takes the run's folder."
    )


def _feature_channels(backbone: nn.Module, image_size: int | Sequence[int]) -> int:
    if not all(hasattr(backbone, name) for name in ("forward_features", "reset_classifier")):
        raise FeatmixError(
            f"Attribute Mix needs timm's forward_features and reset_classifier, and "
            f"{type(backbone).__name__} lacks them."
        )
    with torch.no_grad():
        blank = torch.zeros(1, 3, *height_and_width(image_size))
        features = backbone.eval().forward_features(blank)  # type: ignore[operator]
    backbone.train()
    if getattr(backbone, "aux_logits", False) and not isinstance(features, Tensor):
        raise FeatmixError(
            "Attribute Mix replaces the classifier, and has no use for an auxiliary one. Leave "
            "backbone.options.aux_logits out."
        )
    channels_last = getattr(backbone, "output_fmt", None) == "NHWC"
    if not isinstance(features, Tensor) or features.ndim != 4 or channels_last:
        raise FeatmixError(
            f"Attribute Mix needs a convolutional backbone, and {type(backbone).__name__} does not "
            "end in a feature map (B, C, H, W). Choose another backbone."
        )
    height, width = features.shape[2:]
    if min(height, width) < 2:
        raise FeatmixError(
            f"At dataset.image_size={image_size} this backbone ends in a {height} × {width} map, "
            "which cannot show where parts are. Raise the size, or choose a backbone for small "
            "images."
        )
    return features.shape[1]
