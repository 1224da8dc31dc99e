"""The attribute head: k maps for each of C classes, on a backbone's last map or patch tokens."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from featmix.augment.augmented import Augmented
from featmix.backbones.feature_maps import as_map, final_channels, final_map
from featmix.errors import FeatmixError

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
    """The options with which its head is an average and a linear layer, where it has such."""
    is_vit = type(backbone).__name__ == "VisionTransformer"
    return {"global_pool": "avg", "fc_norm": False} if is_vit else {}


def _are_close(one: Tensor, other: Tensor) -> bool:
    return torch.allclose(one, other, rtol=1e-4, atol=1e-4)
