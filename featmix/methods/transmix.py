"""TransMix (Chen, Sun, He, Torr, Yuille and Bai, 2022, arXiv:2111.09833)."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from featmix.augment.batch import Batch
from featmix.augment.boxes import box_mask, draw_box, image_sides
from featmix.augment.layers import Layer
from featmix.augment.method import (
    MIXING_PROBABILITY,
    Augmentation,
    Context,
    Draw,
    Phase,
    bernoulli,
    register_method,
)
from featmix.errors import FeatmixError
from featmix.settings import setting


@register_method("transmix")
class TransMix(Augmentation):
    """Paste a box as CutMix does, and correct the labels by a vision transformer's attention.

    The partner's label weighs the mean of two fractions: the box's part of the area, and its part
    of the attention that the last block's class token pays to the patches. In a stack, every pasted
    region is weighed in this way.

    Chen, Sun, He, Torr, Yuille and Bai, "TransMix: Attend to Mix for Vision Transformers",
    arXiv:2111.09833.
    """

    phase, order = Phase.MIX, 21
    pastes = True
    excludes = ("attribute_mix",)
    reads_network = True

    alpha: float = setting(1.0, "The kept area is drawn from Beta(α, α).", above=0)
    p: float = setting(1.0, MIXING_PROBABILITY, minimum=0, maximum=1)

    def draw(self, rng: np.random.Generator, shape: Sequence[int], progress: float) -> Draw:
        height, width = image_sides(shape, self.key)
        return {"on": bernoulli(rng, self.p), "box": draw_box(rng, self.alpha, height, width)}

    def apply(self, batch: Batch, context: Context) -> Batch:
        pasted = box_mask(context.draw["box"], *batch.images.shape[2:]) & context.draw["on"]
        return batch.with_pasted(context.perm, pasted)

    def taps(self, model: nn.Module) -> list[Layer]:
        # Fused attention does not return its weights, so they are computed again from these.
        path, vit = _find_vit(model)
        attention = f"{path}blocks.{len(vit.blocks) - 1}.attn"
        return [self.find_layer(model, f"{attention}.{name}") for name in ("q_norm", "k_norm")]

    def after_forward(self, batch: Batch, context: Context) -> Batch:
        if not batch.regions:
            raise FeatmixError(
                "aug=transmix weighs the pasted regions, and a later method of the stack has "
                "replaced their targets. Let that method use batch.map_targets, or drop one."
            )
        _, vit = _find_vit(context.model)
        queries, keys = (tap.detach().to(batch.targets.dtype) for tap in context.taps)
        scores = (queries[:, :, :1] * keys).sum(3) * vit.blocks[-1].attn.scale
        attention = scores.softmax(2).mean(1)[:, vit.num_prefix_tokens :]
        importance = _on_pixels(attention, vit.patch_embed, batch.images)
        targets = (batch.targets + batch.region_targets(importance)) / 2
        return batch.with_targets(targets.where(context.draw["on"], batch.targets))


def _on_pixels(attention: Tensor, patch_embed: Any, images: Tensor) -> Tensor:
    """(B, 1, H, W) with a mean of 1. A patch's attention lies on its top left pixel, because the
    authors shrink the box to the grid of patches by taking the nearest pixel."""
    (height, width), (rows, columns) = (
        images.shape[2:],
        patch_embed.dynamic_feat_size(images.shape[2:]),
    )
    weights = F.normalize(attention, p=1).view(-1, 1, rows, columns) * (height * width)
    top = torch.arange(rows, device=images.device) * height // rows
    left = torch.arange(columns, device=images.device) * width // columns
    pixels = weights.new_zeros(len(images), 1, height, width)
    pixels[:, :, top[:, None], left] = weights
    return pixels


def _find_vit(model: nn.Module) -> tuple[str, Any]:
    """Return the vision transformer in `model`, and the prefix of its modules' paths."""
    from timm.layers import Attention, PatchEmbed  # timm is slow to import.
    from timm.models import VisionTransformer

    for path, module in model.named_modules():
        if (
            isinstance(module, VisionTransformer)
            and module.global_pool == "token"
            and isinstance(module.patch_embed, PatchEmbed)
            and isinstance(getattr(module.blocks[-1], "attn", None), Attention)
        ):
            return path and f"{path}.", module
    raise FeatmixError(
        "aug=transmix reads the attention of a class token to the patches, and "
        f"{type(model).__name__} classifies from no such token. Use one of timm's vision "
        "transformers, such as backbone=timm backbone.name=deit_tiny_patch16_224."
    )
