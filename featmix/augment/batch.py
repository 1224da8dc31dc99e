"""What passes from one method to the next, and the one way in which targets are mixed."""

from dataclasses import dataclass, replace
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from featmix.errors import FeatmixError


@dataclass(frozen=True)
class Batch:
    images: Tensor  # (B, ...)
    targets: Tensor  # (B, C) or (B, C, k)
    mixed: Tensor  # (B,) bool: holds something of another sample
    masks: Tensor | None = None  # (B, H, W) uint8

    def with_images(self, images: Tensor) -> Self:
        return replace(self, images=images)

    def with_partners(self, perm: Tensor, weight: Tensor) -> Self:
        """t'_i = (1 − weight) · t_i + weight · t_π(i), where `weight` is () or (B,).

        t is the current target, not the label, so a stack's weights multiply out exactly.
        """
        targets = torch.lerp(self.targets, self.targets[perm], per_sample(weight, self.targets))
        return replace(self, targets=targets).marked(perm, weight > 0)

    def with_pasted(self, perm: Tensor, partners: Tensor, mask: Tensor) -> Self:
        """Take the pixels of `partners` where `mask` (..., H, W) is true. The partner's target
        weighs the fraction that was pasted."""
        weight = mask.sum().to(self.targets.dtype) / mask.numel()
        return self.with_images(partners.where(mask, self.images)).with_partners(perm, weight)

    def marked(self, perm: Tensor, took_part: Tensor) -> Self:
        """Count as mixed the samples that took part, unless they are their own partner."""
        has_partner = perm != torch.arange(len(perm), device=perm.device)
        return replace(self, mixed=self.mixed | (took_part & has_partner))


def per_sample(values: Tensor, like: Tensor) -> Tensor:
    """Values () or (B,) with the type and number of axes of `like` (B, ...)."""
    return values.to(like.dtype).reshape(-1, *[1] * (like.ndim - 1))


def soft_targets(labels: Tensor, images: Tensor, num_classes: int) -> Tensor:
    """Class indices (B,) as one-hot rows; targets (B, C) or (B, C, k) in at least float32."""
    size = len(images)
    are_indices = labels.shape == (size,) and not labels.is_floating_point()
    if not are_indices and not (labels.ndim <= 3 and labels.shape[:2] == (size, num_classes)):
        raise FeatmixError(
            f"The labels are {labels.dtype} of shape {tuple(labels.shape)}. For {size} images and "
            f"num_classes={num_classes}, give integers ({size},) or soft targets "
            f"({size}, {num_classes})."
        )
    if are_indices:
        # On a GPU this test would wait for the device; there, one_hot's own assertion fails.
        if labels.is_cpu and (int(labels.min()) < 0 or int(labels.max()) >= num_classes):
            raise FeatmixError(
                f"The labels run from {int(labels.min())} to {int(labels.max())}, but "
                f"num_classes={num_classes} allows 0 to {num_classes - 1}."
            )
        labels = F.one_hot(labels.long(), num_classes)
    is_double = torch.float64 in (labels.dtype, images.dtype)
    return labels.to(images.device, torch.float64 if is_double else torch.float32)


def blend(x: Tensor, perm: Tensor, weight: Tensor, key: str) -> Tensor:
    """(1 − weight) · x_i + weight · x_π(i)."""
    if not x.is_floating_point():
        raise FeatmixError(f"{key} cannot blend {x.dtype} images. Convert them to float.")
    # In half precision the pixels' weight would round away from the labels'.
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    return torch.lerp(wide, wide[perm], weight.to(wide.dtype)).to(x.dtype)
