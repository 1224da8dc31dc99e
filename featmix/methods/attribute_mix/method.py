import math
from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from featmix.augment.batch import Batch
from featmix.augment.boxes import image_sides
from featmix.augment.method import Context, Draw
from featmix.errors import FeatmixError
from featmix.methods.attribute_mix import AttributeMixSettings, has_attribute_head

if TYPE_CHECKING:
    from featmix.config.schema import Config


class AttributeMix(AttributeMixSettings):
    """With partner b and its mask M of attribute j shifted onto sample a's attribute j:

        x' = (1 − M) ⊙ x_a + M ⊙ (λ · x_a + (1 − λ) · x_b)        t' = λ · t_a + (1 − λ) · t_b

    Masks are (B, H, W), with j + 1 on attribute j. Targets are (B, C, k).
    """

    keeps_target_sums = False  # an erased attribute has none
    plot_note = "A blended patch is outlined in white."
    erases = True

    def in_run(self, config: "Config") -> "AttributeMix":
        return self if has_attribute_head(config) else AveragedAttributeMix(**asdict(self))

    def draw(self, rng: np.random.Generator, shape: Sequence[int], progress: float) -> Draw:
        image_sides(shape, self.key)
        size = shape[0]
        # Erasure comes first in the stream, so that the control without mixing shares it.
        erased = (rng.random(size) < self.erased) & (self.k > 1) & self.erases
        depth = rng.integers(1, max(self.k, 2), size) * erased
        slot = rng.integers(self.k, size=size)
        lam = rng.beta(self.alpha, self.alpha, size)
        floor = least_lambda(progress) if self.mix and self.decay == "cosine" else 0.0
        blended = (lam >= floor) & ~erased & self.mix
        draw = {
            "on": blended | erased,
            "blended": blended,
            "depth": depth,
            "slot": slot,
            "lam": lam,
        }
        return {name: torch.from_numpy(values) for name, values in draw.items()}

    def widen_targets(self, targets: Tensor) -> Tensor:
        if targets.ndim == 3 and targets.shape[2] != self.k:
            raise FeatmixError(f"The targets have {targets.shape[2]} attributes, but k={self.k}.")
        return targets if targets.ndim == 3 else attribute_targets(targets, self.k)

    def apply(self, batch: Batch, context: Context) -> Batch:
        if batch.masks is None:
            raise FeatmixError("Attribute Mix needs masks: call net(images, labels, masks=masks).")
        draw, perm, x, t = context.draw, context.perm, batch.images, batch.targets
        x_b, mask = align(x, batch.masks, perm, draw["slot"])
        blended = draw["on"] & draw["blended"] & mask.flatten(1).any(1)
        weight = blended * (1 - draw["lam"])
        x = torch.lerp(x, x_b, (mask * weight.to(x.dtype)[:, None, None])[:, None])
        label_weight = weight.to(t.dtype)[:, None, None]
        if self.labels == "slot":
            slots = torch.arange(self.k, device=t.device)
            label_weight = label_weight * (slots == draw["slot"][:, None, None])
        t = torch.lerp(t, t[perm], label_weight)
        # After the blend, so that an erased sample still lends its partner the whole image.
        x, t = erase(x, t, batch.masks, draw["depth"] * draw["on"])
        return replace(batch, images=x, targets=t).marked(perm, blended)

    def plot_region(self, batch: Batch, draw: Draw, perm: Tensor) -> Tensor:
        assert batch.masks is not None
        _, mask = align(batch.images, batch.masks, perm, draw["slot"])
        return mask & (draw["on"] & draw["blended"])[:, None, None]


class AveragedAttributeMix(AttributeMix):
    """For a model without the attribute head. Targets stay (B, C), as the mean over the k
    attributes, and no sample is erased. The masks may come with the draw."""

    erases = False

    def widen_targets(self, targets: Tensor) -> Tensor:
        return targets

    def apply(self, batch: Batch, context: Context) -> Batch:
        masks, x = context.draw.get("masks", batch.masks), batch.images
        if masks is not None and masks.shape[1:] != x.shape[2:]:
            raise FeatmixError(
                f"Attribute Mix has masks {tuple(masks.shape)} for images {tuple(x.shape)}. "
                "Resize the images after net.augment, not before."
            )
        targets = attribute_targets(batch.targets, self.k)
        mixed = super().apply(replace(batch, targets=targets, masks=masks), context)
        return replace(mixed, targets=mixed.targets.mean(2))


def least_lambda(progress: float) -> float:
    """γ(t) = (1 − cos(π · t / T)) / 2. A sample is mixed only if λ ≥ γ(t)."""
    return (1 - math.cos(math.pi * progress)) / 2


def attribute_targets(targets: Tensor, k: int) -> Tensor:
    """(B, C) to (B, C, k): a class has all of its k attributes."""
    return targets[:, :, None].repeat(1, 1, k)


def align(images: Tensor, masks: Tensor, perm: Tensor, slot: Tensor) -> tuple[Tensor, Tensor]:
    """Each partner's image and mask of attribute `slot`, shifted by whole pixels so that the
    mask's centroid lands on that of the sample's own.

    What leaves the frame is dropped. The mask is empty where either sample lacks the attribute.
    """
    value = (slot + 1)[:, None, None]
    own, partners = masks == value, masks[perm] == value
    rows, rows_inside = _sources(own.sum(2), partners.sum(2))
    columns, columns_inside = _sources(own.sum(1), partners.sum(1))
    source = (perm[:, None, None], rows[:, :, None], columns[:, None, :])
    inside = rows_inside[:, :, None] & columns_inside[:, None, :]
    return images.movedim(1, -1)[source].movedim(-1, 1), (masks[source] == value) & inside


def _sources(own: Tensor, partners: Tensor) -> tuple[Tensor, Tensor]:
    """From both masks' pixel counts along one axis (B, L): the partner's position that each
    position takes, and whether there is one."""
    at = torch.arange(own.shape[1], device=own.device)

    def centroid(counts: Tensor) -> Tensor:
        return (counts * at).sum(1) / counts.sum(1).clamp(min=1)

    source = at - (centroid(own) - centroid(partners)).round().long()[:, None]
    inside = (source >= 0) & (source < len(at)) & own.any(1, keepdim=True)
    return source.clamp(0, len(at) - 1), inside


def erase(images: Tensor, targets: Tensor, masks: Tensor, depth: Tensor) -> tuple[Tensor, Tensor]:
    """Zero the pixels and the targets (B, C, k) of each sample's attributes 0 … depth − 1."""
    slots = torch.arange(targets.shape[2], device=targets.device)
    return erase_pixels(images, masks, depth), targets * (slots >= depth[:, None, None])


def erase_pixels(images: Tensor, masks: Tensor, depth: Tensor) -> Tensor:
    gone = (masks > 0) & (masks <= depth[:, None, None])
    return images.clone().masked_fill_(gone[:, None], 0)
