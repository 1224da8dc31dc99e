"""What passes from one method to the next, and the one way in which targets are mixed."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from featmix.errors import FeatmixError


@dataclass(frozen=True)
class Batch:
    """The images and targets that a method's hooks receive.

    A batch is immutable. Its methods return a changed copy.

    Attributes:
        images: The inputs (B, ...), as earlier methods have left them.
        targets: Soft targets (B, C), or attribute targets (B, C, k).
        mixed: (B,) bool, true where a sample holds something of another.
        extras: Further tensors of the samples, such as Attribute Mix's "masks" (B, H, W).
        regions: After a paste, pairs of a target and a map of its pixels, which is (H, W) for the
            whole batch or (B, 1, H, W). Each target weighs the mean of its map.
        partners: Each sample's partner (B,) in the first method that mixed, or else None.
    """

    images: Tensor
    targets: Tensor
    mixed: Tensor
    extras: Mapping[str, Tensor] = field(default_factory=dict)
    regions: tuple[tuple[Tensor, Tensor], ...] = ()
    partners: Tensor | None = None

    def with_images(self, images: Tensor) -> Self:
        """Replace the images."""
        return replace(self, images=images)

    def with_targets(self, targets: Tensor) -> Self:
        """Replace the targets. This also clears `regions`."""
        return replace(self, targets=targets, regions=())

    def map_targets(self, function: Callable[[Tensor], Tensor]) -> Self:
        """Apply a linear function to the targets. Each region's target is mapped too."""
        regions = tuple((function(t), area) for t, area in self.regions)
        return replace(self, targets=function(self.targets), regions=regions)

    def with_partners(self, perm: Tensor, weight: Tensor) -> Self:
        """Mix each target with its partner's.

        The result is (1 − weight) · t_i + weight · t_π(i). Here t is the current target, not the
        label, so a stack's weights multiply out exactly.

        Args:
            perm: Each sample's partner (B,), usually `context.perm`.
            weight: The weight of the partner's target, as a tensor () or (B,).
        """

        def mix(t: Tensor) -> Tensor:
            return torch.lerp(t, t[perm], per_sample(weight, t))

        regions: list[tuple[Tensor, Tensor]] = []
        for t, area in self.regions:
            if area.ndim < 4:
                regions.append((mix(t), area))
            else:  # The partner's term lies elsewhere in its own image.
                w = per_sample(weight, t)
                regions += [((1 - w) * t, area), (w * t[perm], area[perm])]
        batch = replace(self, targets=mix(self.targets), regions=tuple(regions))
        return batch.marked(perm, weight > 0)

    def with_pasted(
        self, perm: Tensor, mask: Tensor, move: Callable[[Tensor], Tensor] = lambda x: x
    ) -> Self:
        """Paste the partner's pixels, and mix the targets by area.

        Args:
            perm: Each sample's partner (B,), usually `context.perm`.
            mask: (H, W) for the whole batch, or (B, 1, H, W). It holds bools, or the partner's
                fraction of each pixel.
            move: A function that first rearranges the last two axes of the partner.
        """
        share = mask.to(self.targets.dtype)
        weight = share.sum() / share.numel() if share.ndim < 4 else share.mean((1, 2, 3))
        before = self.regions or [(self.targets, torch.ones_like(share))]
        regions = (
            *((t, area * (1 - share)) for t, area in before),
            *((t[perm], move(area if area.ndim < 4 else area[perm]) * share) for t, area in before),
        )
        batch = replace(self.with_partners(perm, weight), regions=regions)
        if self.regions:  # The mask may cover more of one earlier region than of another.
            is_pasted = per_sample(weight, batch.targets) > 0
            batch = replace(batch, targets=batch.region_targets().where(is_pasted, batch.targets))
        partners = move(self.images[perm])
        if mask.dtype == torch.bool:
            return batch.with_images(partners.where(mask, self.images))
        return batch.with_images(blend(self.images, partners, share))

    def region_targets(self, importance: Tensor | None = None) -> Tensor:
        """Weigh the pasted targets by their visible pixels.

        Args:
            importance: How much each pixel counts, as (B, 1, H, W) with a mean of 1 in each sample.
                TransMix passes its attention.
        """
        terms = []
        for t, area in self.regions:
            counted = area if importance is None else area * importance
            fraction = counted.mean() if counted.ndim < 4 else counted.mean((1, 2, 3))
            terms.append(t * per_sample(fraction, t))
        return torch.stack(terms).sum(0)

    def marked(self, perm: Tensor, took_part: Tensor) -> Self:
        """Count as mixed the samples that took part, unless they are their own partner."""
        has_partner = perm != torch.arange(len(perm), device=perm.device)
        partners = perm if self.partners is None else self.partners
        return replace(self, mixed=self.mixed | (took_part & has_partner), partners=partners)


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


def blend(x: Tensor, other: Tensor, weight: Tensor) -> Tensor:
    """(1 − weight) · x + weight · other."""
    if not x.is_floating_point():
        raise FeatmixError(f"featmix cannot blend {x.dtype} images. Convert them to float.")
    # In half precision the pixels' weight would round away from the labels'.
    wide = torch.promote_types(x.dtype, torch.float32)
    return torch.lerp(x.to(wide), other.to(wide), weight.to(wide)).to(x.dtype)


def full_precision(like: Tensor) -> AbstractContextManager[Any]:
    """Turn autocast off on the tensor's device."""
    return nullcontext() if like.is_meta else torch.autocast(like.device.type, enabled=False)
