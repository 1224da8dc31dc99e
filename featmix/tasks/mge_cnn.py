"""MGE-CNN, a mixture of granularity-specific experts (Zhang, Huang, Liu and Tao, 2019).

Each of three experts sees a crop of the previous expert's image, and a gate weighs their logits.

This code was written from a description of what lbzhang/MGE-CNN computes, and holds none of its
code. Methods that count residual blocks count through the four backbones as through one network.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from featmix.augment.augmented import Augmented, Plan
from featmix.augment.hooks import leaving_no_trace
from featmix.augment.layers import layer_names
from featmix.backbones.feature_maps import as_map, final_map, resize_and_normalise
from featmix.data.loader import LabelledBatch
from featmix.errors import FeatmixError
from featmix.settings import setting
from featmix.tasks.classification.task import at_least_float32
from featmix.tasks.classification.views import WithViews
from featmix.training.task import StepOutput, register_task

EXPERTS = 3
PARTS_PER_CLASS = 10
JOINT_LENGTH = 10
GATE_WIDTH = 512


def activation_map(features: Tensor, weights: Tensor, image_shape: Sequence[int]) -> Tensor:
    """Σ_d max(w_d, 0) · A_d at the image's size, (B, H, W), from 0 to 1. A flat map gives 0.

    With each sample's class weights w (B, D), this is Grad-CAM without negative gradients.
    """
    maps = (weights.relu()[:, :, None, None] * features).sum(1, keepdim=True)
    return resize_and_normalise(maps, image_shape)


def bounding_boxes(inside: Tensor) -> Tensor:
    """(B, H, W) bool to (B, 4): the first and last row, then the first and last column.

    Where that box has no height or no width, it is the whole image.
    """
    spans = [_span(inside.any(2)), _span(inside.any(1))]
    is_box = (spans[0][0] < spans[0][1]) & (spans[1][0] < spans[1][1])
    edges = []
    for (first, last), side in zip(spans, inside.shape[1:], strict=True):
        edges += [first.where(is_box, 0), last.where(is_box, side - 1)]
    return torch.stack(edges, 1)


def _span(inside: Tensor) -> tuple[Tensor, Tensor]:
    at = torch.arange(inside.shape[1], device=inside.device)
    return at.where(inside, len(at)).amin(1), at.where(inside, -1).amax(1)


def resized_crops(images: Tensor, boxes: Tensor) -> Tensor:
    """Resize each box bilinearly to the size of its image, with corners aligned."""
    lines = []
    for edges, side in zip(boxes.to(images.dtype).split(2, 1), images.shape[2:], strict=True):
        first, last = (2 * edges / (side - 1) - 1).split(1, 1)
        steps = torch.linspace(0, 1, side, device=images.device, dtype=images.dtype)
        lines.append(torch.lerp(first, last, steps))
    grid = torch.stack(torch.broadcast_tensors(lines[1][:, None], lines[0][:, :, None]), 3)
    crops = F.grid_sample(images, grid, padding_mode="border", align_corners=True)
    return crops.contiguous(memory_format=torch.channels_last)


class ExpertLogits(NamedTuple):
    whole: Tensor  # (B, C) each
    part: Tensor
    joint: Tensor


class MgeOutput(NamedTuple):
    logits: Tensor  # (B, C): the gate's sum
    experts: list[ExpertLogits]
    maps: list[Tensor]  # (B, H, W): the two that gave the crops
    crops: list[Tensor]


class Expert(nn.Module):
    def __init__(
        self, backbone: nn.Module, channels: int, num_classes: int, example: Tensor
    ) -> None:
        super().__init__()
        self.backbone, self.part_layer = backbone, _last_stage_but_one(backbone)
        with leaving_no_trace(backbone):
            early, _ = self._features(example)
        parts = PARTS_PER_CLASS * num_classes
        self.detectors = nn.Conv2d(early.shape[1], parts, 1, padding=1)
        self.whole = nn.Linear(channels, num_classes)
        self.part = nn.Linear(parts, num_classes)
        self.joint = nn.Linear(channels + parts, num_classes)

    def forward(self, images: Tensor) -> tuple[ExpertLogits, Tensor]:
        """Return the logits and the last feature maps. Only `whole` trains the backbone."""
        early, features = self._features(images)
        whole, part = features.mean((2, 3)), self.detectors(early.detach()).amax((2, 3)).relu()
        joint = torch.cat([JOINT_LENGTH * F.normalize(x.detach()) for x in (whole, part)], 1)
        return ExpertLogits(self.whole(whole), self.part(part), self.joint(joint)), features

    def _features(self, images: Tensor) -> tuple[Tensor, Tensor]:
        seen: list[Tensor] = []
        layer = self.backbone.get_submodule(self.part_layer)
        with layer.register_forward_hook(lambda _module, _inputs, output: seen.append(output)):
            features = final_map(self.backbone, images)
        return as_map(self.backbone, seen[-1], images.shape[2:]), features


class MgeNet(nn.Module):
    def __init__(
        self, experts: Sequence[Expert], gate_backbone: nn.Module, channels: int, threshold: float
    ) -> None:
        super().__init__()
        self.experts, self.gate_backbone = nn.ModuleList(experts), gate_backbone
        self.gate = nn.Sequential(nn.Linear(channels, GATE_WIDTH), nn.Linear(GATE_WIDTH, EXPERTS))
        self.threshold = threshold

    def forward(self, images: Tensor, classes: Tensor | None = None) -> MgeOutput:
        """The crops are for `classes` (B,), or else for those that each expert predicts."""
        view, experts, maps, crops = images, [], [], []
        for expert in self.experts:
            logits, features = expert(view)
            experts.append(logits)
            if len(experts) < EXPERTS:
                chosen = logits.whole.argmax(1) if classes is None else classes
                weights = expert.get_parameter("whole.weight").detach()[chosen]
                maps.append(activation_map(features.detach(), weights, images.shape[2:]))
                view = resized_crops(view, bounding_boxes(maps[-1] >= self.threshold))
                crops.append(view)
        gate = self.gate(final_map(self.gate_backbone, images).mean((2, 3)))
        shares = gate.softmax(1, dtype=images.dtype)
        joint = torch.stack([logits.joint.detach() for logits in experts], 1)
        return MgeOutput((shares[:, :, None] * joint).sum(1), experts, maps, crops)


def _last_stage_but_one(backbone: nn.Module) -> str:
    names = layer_names(backbone)
    stages = [names[name] for n in range(len(names)) if (name := f"stage{n + 1}") in names]
    if len(stages) < 2:
        raise FeatmixError(
            f"MGE-CNN finds parts in a backbone's last stage but one, and featmix does not know "
            f"the stages of {type(backbone).__name__}. Choose another backbone."
        )
    return stages[-2]


@register_task("mge_cnn")
class MgeCnn(WithViews):
    threshold: float = setting(
        0.2,
        "A crop encloses the pixels whose activation, scaled from 0 to 1, reaches this value.",
        minimum=0,
        maximum=1,
    )

    def build_model(self) -> MgeNet:
        classes, example = len(self.context.dataset.classes), self.example_batch().cpu()
        experts = [Expert(*self.headless_backbone(), classes, example) for _ in range(EXPERTS)]
        return MgeNet(experts, *self.headless_backbone(), self.threshold)

    def train_step(self, net: Augmented, batch: LabelledBatch, plan: Plan) -> StepOutput:
        with net.augment(batch.images, batch.labels, plan) as mixed:
            out = net.model(mixed.images, mixed.targets.argmax(1))
        losses = mge_losses(out, mixed.targets)
        return StepOutput(torch.stack([*losses.values()]).sum(), mixed.mixed.sum(), losses)

    def views(self, output: MgeOutput) -> dict[str, Tensor]:
        views: dict[str, Tensor] = {}
        for n, (activation, crop) in enumerate(zip(output.maps, output.crops, strict=True), 1):
            views |= {f"expert {n}'s map": activation, f"expert {n + 1}'s crop": crop}
        return views


def mge_losses(out: MgeOutput, targets: Tensor) -> dict[str, Tensor]:
    """Ten cross-entropies and two diversity terms, summed by kind."""

    def cross_entropy(logits: Tensor) -> Tensor:
        return F.cross_entropy(at_least_float32(logits), targets)

    joint = [at_least_float32(expert.joint) for expert in out.experts]
    terms = {
        "gate_loss": [cross_entropy(out.logits)],
        "experts_loss": [cross_entropy(logits) for expert in out.experts for logits in expert],
        "diversity_loss": [diversity(*pair, targets.argmax(1)) for pair in pairwise(joint)],
    }
    return {name: torch.stack(losses).sum() for name, losses in terms.items()}


def diversity(earlier: Tensor, later: Tensor, classes: Tensor) -> Tensor:
    """From two experts' logits, with probabilities q and p: the mean over samples and classes of
    exp(−q_c · (log q_c − log p_c)), which counts as 1 for the true class. Only p learns."""
    log_q, log_p = earlier.detach().log_softmax(1), later.log_softmax(1)
    return (log_q.exp() * (log_p - log_q)).scatter(1, classes[:, None], 0).exp().mean()
