"""MGE-CNN's losses."""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from featmix.augment.augmented import Augmented, Plan
from featmix.data.batch import Batch
from featmix.tasks.classification.task import at_least_float32
from featmix.tasks.classification.views import WithViews
from featmix.tasks.mge_cnn import MgeCnnSettings
from featmix.tasks.mge_cnn.model import EXPERTS, Expert, MgeNet, Output
from featmix.training.task import StepOutput


class MgeCnn(MgeCnnSettings, WithViews):
    def build_model(self) -> MgeNet:
        classes, example = len(self.context.dataset.classes), self.example_batch().cpu()
        experts = [Expert(*self.headless_backbone(), classes, example) for _ in range(EXPERTS)]
        return MgeNet(experts, *self.headless_backbone(), self.threshold)

    def train_step(self, net: Augmented, batch: Batch, plan: Plan) -> StepOutput:
        with net.augment(batch.images, batch.labels, plan) as mixed:
            out = net.model(mixed.images, mixed.targets.argmax(1))
        losses = mge_losses(out, mixed.targets)
        return StepOutput(torch.stack([*losses.values()]).sum(), mixed.mixed.sum(), losses)

    def views(self, output: Output) -> dict[str, Tensor]:
        views: dict[str, Tensor] = {}
        for n, (activation, crop) in enumerate(zip(output.maps, output.crops, strict=True), 1):
            views |= {f"expert {n}'s map": activation, f"expert {n + 1}'s crop": crop}
        return views


def mge_losses(out: Output, targets: Tensor) -> dict[str, Tensor]:
    """Ten cross-entropies and two diversity terms, summed by kind."""

    def cross_entropy(logits: Tensor) -> Tensor:
        return F.cross_entropy(at_least_float32(logits), targets)

    joint = [at_least_float32(expert.joint) for expert in out.experts]
    terms = {
        "gate_loss": [cross_entropy(out.logits)],
        "experts_loss": [cross_entropy(logits) for expert in out.experts for logits in expert],
        "diversity_loss": [diversity(*pair, targets.argmax(1)) for pair in pairwise(joint)],
    }
    return {name: torch.stack(each).sum() for name, each in terms.items()}


def diversity(earlier: Tensor, later: Tensor, classes: Tensor) -> Tensor:
    """From two experts' logits, with probabilities q and p: the mean over samples and classes of
    exp(−q_c · (log q_c − log p_c)), which counts as 1 for the true class. Only p learns."""
    log_q, log_p = earlier.detach().log_softmax(1), later.log_softmax(1)
    return (log_q.exp() * (log_p - log_q)).scatter(1, classes[:, None], 0).exp().mean()
