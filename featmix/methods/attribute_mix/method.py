"""Attribute Mix (Li, Zhang, Xiong and Tian, 2020)."""

import math
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from featmix.augment.batch import Batch
from featmix.augment.boxes import image_sides
from featmix.augment.method import Augmentation, Context, Draw, Phase, register_method
from featmix.config.schema import Config, ConfigHooks
from featmix.errors import FeatmixError
from featmix.methods.attribute_mix.head import (
    AttributeNet,
    Attributes,
)
from featmix.methods.attribute_mix.masks import (
    MASKS_FILE,
    MiningSettings,
    attribute_targets,
    empty_masks,
    erase,
    read_arrays,
)
from featmix.methods.attribute_mix.mining import REVISIONS, mining_stage
from featmix.methods.attribute_mix.plots import draw_masks
from featmix.registry import TASKS
from featmix.settings import setting
from featmix.tasks.classification.task import Classification
from featmix.training.checkpoint import read_checkpoint
from featmix.training.context import RunContext
from featmix.training.stage import (
    HasStages,
    Stages,
)
from featmix.training.task import Task


@register_method("attribute_mix")
class AttributeMix(Augmentation, ConfigHooks, HasStages):
    """Blend a part of the partner into the same part of each image, and mix their labels.

    With partner b and its mask M of attribute j shifted onto sample a's attribute j:

        x' = (1 − M) ⊙ x_a + M ⊙ (λ · x_a + (1 − λ) · x_b)        t' = λ · t_a + (1 − λ) · t_b

    Masks are (B, H, W), with j + 1 on attribute j. Targets are (B, C, k).

    Li, Zhang, Xiong and Tian, "Attribute Mix: Semantic Data Augmentation for Fine Grained
    Recognition", arXiv:2004.02684.
    """

    phase, order = Phase.SALIENCY, 10
    sections = {"mining": MiningSettings}
    stage_revisions = REVISIONS
    keeps_target_sums = False  # An erased attribute has no target.
    plot_note = "A blended patch is outlined in white."
    erases = True

    # Masks are stored as uint8.
    k: int = setting(3, "Number of attributes (parts) of each class.", minimum=1, maximum=255)
    alpha: float = setting(1.0, "Each sample's λ is drawn from Beta(α, α).", above=0)
    decay: str = setting(
        "cosine", "How the probability of mixing falls over the run.", choices=("cosine", "none")
    )
    labels: str = setting(
        "all", "Mix all k labels, or only the blended attribute's.", choices=("all", "slot")
    )
    erased: float = setting(
        0.25,
        "Fraction of the samples that are shown erased and unmixed.",
        minimum=0,
        maximum=1,
    )
    mix: bool = setting(True, "`false` trains the attribute head without mixing, as a control.")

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
        draw, perm, x, t = context.draw, context.perm, batch.images, batch.targets
        masks = _masks_of(batch)
        x_b, mask = align(x, masks, perm, draw["slot"])
        blended = draw["on"] & draw["blended"] & mask.flatten(1).any(1)
        weight = blended * (1 - draw["lam"])
        x = torch.lerp(x, x_b, (mask * weight.to(x.dtype)[:, None, None])[:, None])
        label_weight = weight.to(t.dtype)[:, None, None]
        if self.labels == "slot":
            slots = torch.arange(self.k, device=t.device)
            label_weight = label_weight * (slots == draw["slot"][:, None, None])
        t = torch.lerp(t, t[perm], label_weight)
        # Erase after the blend, so that an erased sample still lends its partner the whole image.
        x, t = erase(x, t, masks, draw["depth"] * draw["on"])
        return replace(batch, images=x, targets=t).marked(perm, blended)

    def plot_region(self, batch: Batch, draw: Draw, perm: Tensor) -> Tensor:
        _, mask = align(batch.images, _masks_of(batch), perm, draw["slot"])
        return mask & (draw["on"] & draw["blended"])[:, None, None]

    def inactive(self) -> dict[str, str]:
        inactive = {}
        if not self.mix:
            inactive = dict.fromkeys(("alpha", "decay", "labels"), f"{self.path('mix')} is false")
        if self.k == 1:
            inactive |= dict.fromkeys(("labels", "erased"), "it needs more than one attribute")
        return inactive

    def inactive_beside(self, config: Config) -> dict[str, str]:
        if has_attribute_head(config):
            return {}
        return {"erased": f"task={config.task.name} has no attribute maps to keep apart"}

    def check_config(self, config: Config) -> None:
        task = TASKS[name := str(config.task.name)].target
        if not issubclass(task, Classification) or task.samples != "images":
            raise FeatmixError(
                f"Attribute Mix needs a subclass of Classification for images, so it cannot serve "
                f"task={name}."
            )
        if not has_attribute_head(config) and not self.mix:
            raise FeatmixError(
                f"{self.path('mix')}=false trains the attribute head, which task={name} lacks. "
                "Its control is aug=none."
            )

    def stages(self, context: RunContext, earlier: Stages) -> Stages:
        return {"mining": mining_stage(context, self.k)}

    def in_run(self, config: Config) -> "AttributeMix":
        return self if has_attribute_head(config) else AveragedAttributeMix(**asdict(self))

    def adapt_task(self, task: Task) -> Task:
        context = task.context
        if has_attribute_head(context.config):
            return Attributes(context, self.k)
        if task.train_samples() is not context.dataset.train:
            raise FeatmixError(
                f"task={context.config.task.name} has its own train_samples, and Attribute "
                "Mix has masks only for the dataset's."
            )
        assert isinstance(task, Classification)
        size = context.config.dataset.image_size
        task.train_masks = empty_masks(len(context.dataset.train), size)
        return task

    def report_stages(self, context: RunContext, stages: Stages, out: Path) -> dict[str, Any]:
        draw_masks(out, context.dataset.train, _mined_masks(stages), context.dataset.classes)
        schedule = stages["mining"].workload.train
        if schedule and has_attribute_head(context.config):
            return {"mining_epochs": schedule.epochs}
        return {}

    def use_stages(self, task: Task, stages: Stages) -> None:
        assert isinstance(task, Classification)
        task.train_masks = _mined_masks(stages)

    def load_weights(self, model: nn.Module, stages: Stages) -> None:
        """Only mining by erasure trains a network, and only the attribute head fits that one."""
        mining = stages["mining"]
        if mining.workload.train and isinstance(model, AttributeNet):
            model.load_state_dict(read_checkpoint(mining.folder.checkpoint)["model"])


class AveragedAttributeMix(AttributeMix):
    """For a task that keeps its own heads. No sample is erased, and the targets stay (B, C), as
    the mean over the k attributes."""

    erases = False

    def widen_targets(self, targets: Tensor) -> Tensor:
        return targets

    def apply(self, batch: Batch, context: Context) -> Batch:
        targets = attribute_targets(batch.targets, self.k)
        mixed = super().apply(replace(batch, targets=targets), context)
        return replace(mixed, targets=mixed.targets.mean(2))


def has_attribute_head(config: Config) -> bool:
    """Any task but plain classification keeps its own heads."""
    return config.task.name == "classification"


def _mined_masks(stages: Stages) -> np.ndarray:
    mining = stages["mining"]
    return read_arrays(mining.folder.path / MASKS_FILE, mining.context.dataset.train)["masks"]


def _masks_of(batch: Batch) -> Tensor:
    if (masks := batch.extras.get("masks")) is None:
        raise FeatmixError(
            "Attribute Mix needs masks: call net(images, labels, masks=masks). In a task, "
            "build_loader must pass on the batches that Classification makes of the same samples."
        )
    if masks.shape != (len(batch.images), *batch.images.shape[2:]):
        raise FeatmixError(
            f"The masks {tuple(masks.shape)} must be (B, H, W) for images "
            f"{tuple(batch.images.shape)}. Resize the images after net.augment, not before."
        )
    return masks


def least_lambda(progress: float) -> float:
    """γ(t) = (1 − cos(π · t / T)) / 2. A sample is mixed only if λ ≥ γ(t)."""
    return (1 - math.cos(math.pi * progress)) / 2


def align(images: Tensor, masks: Tensor, perm: Tensor, slot: Tensor) -> tuple[Tensor, Tensor]:
    """Return each partner's image and mask of attribute `slot`, shifted by whole pixels so that
    the mask's centroid lands on that of the sample's own.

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
    """Return the partner's position that each position takes, and whether there is one.

    The arguments are both masks' pixel counts along one axis, (B, L).
    """
    at = torch.arange(own.shape[1], device=own.device)

    def centroid(counts: Tensor) -> Tensor:
        return (counts * at).sum(1) / counts.sum(1).clamp(min=1)

    source = at - (centroid(own) - centroid(partners)).round().long()[:, None]
    inside = (source >= 0) & (source < len(at)) & own.any(1, keepdim=True)
    return source.clamp(0, len(at) - 1), inside
