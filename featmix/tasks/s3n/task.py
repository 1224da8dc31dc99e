"""S3N's draws, loss and learning rates."""

from dataclasses import replace
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from featmix import rng
from featmix.augment.augmented import Augmented, Plan
from featmix.data.batch import Batch
from featmix.tasks.classification.task import at_least_float32
from featmix.tasks.classification.views import WithViews
from featmix.tasks.s3n import S3NSettings
from featmix.tasks.s3n.model import Output, S3NNet
from featmix.tasks.s3n.peaks import CELLS
from featmix.training.task import StepOutput
from featmix.upload import send

TRUE_CLASS_SHARE = 0.85
WARP_LR_SCALE = 1e-4


class S3N(S3NSettings, WithViews):
    def build_model(self) -> S3NNet:
        return S3NNet(*self.headless_backbone(), len(self.context.dataset.classes))

    def param_groups(self, model: nn.Module) -> list[dict[str, Any]]:
        assert isinstance(model, S3NNet)
        return [
            {"params": model.classifiers.parameters(), "lr": self.context.new_lr},
            {"params": model.warps.parameters(), "lr_scale": WARP_LR_SCALE},
        ]

    def draw(
        self, net: Augmented, batch: Batch, position: tuple[int, ...], progress: float
    ) -> Plan:
        plan = super().draw(net, batch, position, progress)
        generator = rng.generator(self.context.config.seed, self.key, *position)
        own = {
            "uniform": torch.from_numpy(
                generator.random((len(plan.perm), CELLS, CELLS), "float32")
            ),
            "is_sparse": torch.tensor(progress >= self.sparse_after),
        }
        return replace(plan, draws=plan.draws | {self.key: own})

    def train_step(self, net: Augmented, batch: Batch, plan: Plan) -> StepOutput:
        model, device = cast(S3NNet, net.model), batch.images.device
        draw = {name: send(value, device) for name, value in plan.draws[self.key].items()}
        model.is_sparse.copy_(draw["is_sparse"])
        with net.augment(batch.images, batch.labels, plan) as mixed:
            out = model(mixed.images, draw["uniform"])
        losses = s3n_losses(out, mixed.targets)
        return StepOutput(torch.stack([*losses.values()]).sum(), mixed.mixed.sum(), losses)

    def views(self, output: Output) -> dict[str, Tensor]:
        first, second = output.warps
        return {"class response": output.response, "discriminative": first, "complementary": second}


def s3n_losses(out: Output, targets: Tensor) -> dict[str, Tensor]:
    smooth = smoothed(targets)
    pairs = {
        "main_loss": (out.logits, targets),
        "raw_loss": (out.raw, smooth),
        "discriminative_loss": (out.discriminative, targets),
        "complementary_loss": (out.complementary, smooth),
    }
    return {name: F.cross_entropy(at_least_float32(z), t) for name, (z, t) in pairs.items()}


def smoothed(targets: Tensor) -> Tensor:
    """Each class keeps 0.85 of its weight, and shares the rest equally among the others."""
    others = (targets.sum(1, keepdim=True) - targets) / max(targets.shape[1] - 1, 1)
    return torch.lerp(others, targets, TRUE_CLASS_SHARE)
