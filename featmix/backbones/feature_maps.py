"""Gives a backbone's features as a map (B, C, h, w), whatever layout the backbone uses."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from featmix.errors import FeatmixError
from featmix.settings import height_and_width

# Only the backbone's own head reads these options of timm.
HEAD_OPTIONS = ("drop_rate", "global_pool")


def final_map(backbone: Any, images: Tensor) -> Tensor:
    """Return the features that the backbone's head would read."""
    return as_map(backbone, backbone.forward_features(images), images.shape[2:])


def as_map(backbone: Any, features: Tensor, image_shape: Sequence[int]) -> Tensor:
    """Arrange a transformer's patches as in the image, without class and register tokens."""
    if features.ndim == 3:
        patches = features[:, getattr(backbone, "num_prefix_tokens", 0) :]
        return patches.unflatten(1, _patch_grid(backbone, image_shape)).permute(0, 3, 1, 2)
    is_nhwc = getattr(backbone, "output_fmt", None) == "NHWC"
    return features.permute(0, 3, 1, 2) if is_nhwc else features


def final_channels(backbone: Any, image_size: int | Sequence[int], user: str) -> int:
    """Count the channels of `final_map`. If there is no such map, say that `user` needs one."""
    name = type(backbone).__name__
    if not (hasattr(backbone, "forward_features") and hasattr(backbone, "reset_classifier")):
        raise FeatmixError(
            f"{user} needs timm's forward_features and reset_classifier, and {name} lacks them."
        )
    if getattr(getattr(backbone, "patch_drop", None), "prob", 0):
        raise FeatmixError(f"{user} needs every patch. Leave backbone.options.patch_drop_rate out.")
    shape = height_and_width(image_size)
    with torch.no_grad():
        features = backbone.eval().forward_features(torch.zeros(1, 3, *shape))
    backbone.train()
    if getattr(backbone, "aux_logits", False) and not isinstance(features, Tensor):
        raise FeatmixError(
            f"{user} replaces the classifier, and has no use for an auxiliary one. Leave "
            "backbone.options.aux_logits out."
        )
    if not _is_map(backbone, features, shape):
        raise FeatmixError(
            f"{user} needs a backbone that ends in a feature map or in one token for each patch, "
            f"and {name} does not. Choose another, such as a ResNet, ViT or Swin."
        )
    channels, height, width = as_map(backbone, features, shape).shape[1:]
    if min(height, width) < 2:
        raise FeatmixError(
            f"At dataset.image_size={image_size} this backbone ends in a {height} × {width} map, "
            "which cannot show where parts are. Raise the size, or choose a backbone for small "
            "images."
        )
    return channels


def _is_map(backbone: nn.Module, features: Any, image_shape: Sequence[int]) -> bool:
    if not isinstance(features, Tensor) or features.ndim != 3:
        return isinstance(features, Tensor) and features.ndim == 4
    rows, columns = _patch_grid(backbone, image_shape)
    return 0 < rows * columns == features.shape[1] - getattr(backbone, "num_prefix_tokens", 0)


def _patch_grid(backbone: Any, image_shape: Sequence[int]) -> tuple[int, int]:
    """Return the rows and columns, or zeros if the patch embedding is not timm's usual one."""
    grid = getattr(getattr(backbone, "patch_embed", None), "dynamic_feat_size", None)
    return grid(tuple(image_shape)) if grid else (0, 0)


def resize_and_normalise(maps: Tensor, size: Sequence[int]) -> Tensor:
    """Resize maps (B, 1, h, w) to (B, *size), and scale each from 0 to 1. A flat map gives 0."""
    # Subtract the minimum first too, as interpolation would turn a constant into rounding noise.
    maps = maps - maps.amin((2, 3), keepdim=True)
    maps = F.interpolate(maps, tuple(size), mode="bilinear", align_corners=True)[:, 0]
    maps = maps - maps.amin((1, 2), keepdim=True)
    return maps / maps.amax((1, 2), keepdim=True).clamp(min=torch.finfo(maps.dtype).tiny)


def refuse_head_options(options: dict[str, Any], user: str) -> None:
    """Call this while a run is hashed, so that a stored run with these options still loads."""
    if unused := list(filter(options.get, HEAD_OPTIONS)):
        raise FeatmixError(
            f"backbone.options.{unused[0]} would have no effect: it is for the backbone's own "
            f"head, which {user} replaces. Leave it out."
        )
