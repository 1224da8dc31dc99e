"""The dataset's own test images, changed to show how robust a classifier is."""

from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import torch
from torch import Tensor

from featmix.augment.augmented import Augmented
from featmix.console import complain
from featmix.data.loader import LabelledBatch
from featmix.errors import FeatmixError
from featmix.inference.eval_sets import OWN_SETS, Scored
from featmix.inference.predict import write_csv
from featmix.rng import generator
from featmix.tasks.classification.eval_sets import ClassifiedSet
from featmix.training.task import Task

BLANKED_PERCENTS = range(0, 100, 10)
# A patch is a ViT's. A small image gets smaller patches, so that it still has enough of them.
PATCH_SIDE, MIN_PATCHES_A_SIDE = 16, 8
USUAL_LEVELS = 8  # FGSM's step, out of 255


def own_set(task: Task, name: str) -> ClassifiedSet:
    """Open one of the `OWN_SETS`."""
    if name == "occlusion":
        return OccludedSet.of_split(task, name)
    if not name.startswith("fgsm"):
        return ClassifiedSet.of_split(task, name)
    match = OWN_SETS.fullmatch(name)
    levels = float((match and match["levels"]) or USUAL_LEVELS)
    if levels > 255:
        raise FeatmixError(f"--test-set {name}: the step is counted in 255ths, and is at most 255.")
    name = "fgsm" if levels == USUAL_LEVELS else f"fgsm_{levels:g}"
    complain(f"{name} moves each pixel by {levels:g}/255.")
    return AttackedSet.of_split(task, name, epsilon=levels / 255)


@dataclass(kw_only=True)
class OccludedSet(ClassifiedSet):
    """Scores the images with a growing share of their patches set to the normalisation's mean."""

    percent: int = 0

    def eval_step(self, net: Augmented, batch: LabelledBatch) -> Any:
        height, width = batch.images.shape[2:]
        down, across = (max(MIN_PATCHES_A_SIDE, side // PATCH_SIDE) for side in (height, width))
        # An image's order of patches depends on its index alone, and not on the run's seed.
        draws = (generator(0, "occlusion", index) for index in batch.indices.tolist())
        order = np.stack([draw.permutation(down * across).reshape(down, across) for draw in draws])
        patches = order < round(self.percent / 100 * down * across)
        rows, columns = np.arange(height) * down // height, np.arange(width) * across // width
        blanked = torch.from_numpy(patches[:, None, rows[:, None], columns])
        images = batch.images.clone().masked_fill_(blanked.to(batch.images.device), 0)
        return super().eval_step(net, batch._replace(images=images))

    def score(self, net: Augmented) -> Scored:
        metrics, predictions = {}, {}
        for percent in BLANKED_PERCENTS:
            part, description = replace(self, percent=percent), f"{percent} % blanked"
            metrics[percent], predictions[percent,] = part.score_part(
                net, self.samples, description
            )
        names, blanked = list(metrics[0]), BLANKED_PERCENTS[1:]
        errors = {percent: metrics[percent]["top1_error"] for percent in metrics}

        def write(folder: Path) -> None:
            from featmix.tasks.classification.score_files import draw_occlusion  # needs matplotlib

            rows = ([percent, *(own[name] for name in names)] for percent, own in metrics.items())
            write_csv(folder / "occlusion.csv", ["blanked", *names], rows)
            draw_occlusion(folder / "occlusion.png", errors, len(self.samples))
            self.write(
                folder,
                title=f"occlusion, {blanked[0]} to {blanked[-1]} % pooled",
                parts=predictions,
                columns=("blanked",),
                pooled=[(percent,) for percent in blanked],
            )

        means = {name: fmean(metrics[percent][name] for percent in blanked) for name in names}
        return Scored(means | {f"blanked{p}_error": error for p, error in errors.items()}, write)


@dataclass(kw_only=True)
class AttackedSet(ClassifiedSet):
    """FGSM: x' = clip(x + ε · sign(∇ₓ loss), 0, 1), for pixels x from 0 to 1."""

    epsilon: float

    def eval_step(self, net: Augmented, batch: LabelledBatch) -> Any:
        context, images = self.task.context, batch.images
        # A backward pass may not fit into the memory with more images than in training.
        size = context.micro_batch_size
        parts = zip(images.split(size), batch.labels.split(size), strict=True)
        signs = torch.cat([self._gradient(net, *part).sign() for part in parts])
        mean, std = images.new_tensor([context.mean, context.std])[:, :, None, None]
        attacked = (images + self.epsilon / std * signs).clamp(-mean / std, (1 - mean) / std)
        return super().eval_step(net, batch._replace(images=attacked))

    @torch.enable_grad()
    def _gradient(self, net: Augmented, images: Tensor, labels: Tensor) -> Tensor:
        """Return a positive multiple of each image's gradient of the cross-entropy.

        The cross-entropy is softplus(margin). Its own gradient rounds to nothing where the network
        is confident, which would make the network look robust. The margin's gradient does not.
        """
        images, own = images.detach().requires_grad_(), labels[:, None]
        logits = self.task.class_logits(net, images)  # type: ignore[attr-defined]
        margins = logits.scatter(1, own, -torch.inf).logsumexp(1) - logits.gather(1, own)[:, 0]
        if margins.requires_grad:
            (gradient,) = torch.autograd.grad(margins.sum(), images, allow_unused=True)
            if gradient is not None:
                return gradient
        raise FeatmixError(f"{self.name} needs a gradient, and the network detaches its input.")
