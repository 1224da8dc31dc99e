"""What passes from one method to the next, and the one way in which targets are mixed."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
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
    # Further tensors of the samples, such as Attribute Mix's "masks" (B, H, W).
    extras: Mapping[str, Tensor] = field(default_factory=dict)
    # After a paste, the terms of the targets. Each is a target and a map (H, W) of where its
    # pixels lie, and weighs the mean of that map.
    regions: tuple[tuple[Tensor, Tensor], ...] = ()

    def with_images(self, images: Tensor) -> Self:
        return replace(self, images=images)

    def with_partners(self, perm: Tensor, weight: Tensor) -> Self:
        """t'_i = (1 − weight) · t_i + weight · t_π(i), where `weight` is () or (B,).

        t is the current target, not the label, so a stack's weights multiply out exactly.
        """

        def mix(t: Tensor) -> Tensor:
            return torch.lerp(t, t[perm], per_sample(weight, t))

        regions = tuple((mix(t), area) for t, area in self.regions)
        return replace(self, targets=mix(self.targets), regions=regions).marked(perm, weight > 0)

    def with_pasted(
        self, perm: Tensor, mask: Tensor, move: Callable[[Tensor], Tensor] = lambda x: x
    ) -> Self:
        """Take the partner's pixels where `mask` (H, W) is true, after `move` has rearranged the
        last two axes. Each target weighs the fraction of the pixels that it is left with."""
        weight = mask.sum().to(self.targets.dtype) / mask.numel()
        before = self.regions or [(self.targets, torch.ones_like(mask, dtype=weight.dtype))]
        regions = (
            *((t, area * ~mask) for t, area in before),
            *((t[perm], move(area) * mask) for t, area in before),
        )
        batch = self.with_partners(perm, weight)
        targets = batch.targets
        if self.regions:  # the mask may cover more of one earlier region than of another
            counted = torch.stack([t * area.mean() for t, area in regions]).sum(0)
            targets = counted.where(weight > 0, targets)
        images = move(self.images[perm]).where(mask, self.images)
        return replace(batch, images=images, targets=targets, regions=regions)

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
