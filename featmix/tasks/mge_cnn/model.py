"""Three experts, each on a crop of what the one before saw, and a gate that weighs them."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from featmix.augment.hooks import leaving_no_trace
from featmix.augment.layers import layer_names
from featmix.backbones.feature_maps import as_map, final_map
from featmix.errors import FeatmixError
from featmix.tasks.mge_cnn.crop import activation_map, bounding_boxes, resized_crops

EXPERTS = 3
PARTS_PER_CLASS = 10
JOINT_LENGTH = 10
GATE_WIDTH = 512


class ExpertLogits(NamedTuple):
    whole: Tensor  # (B, C) each
    part: Tensor
    joint: Tensor


class Output(NamedTuple):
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
        """Also returns the last feature maps. Only `whole` trains the backbone."""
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

    def forward(self, images: Tensor, classes: Tensor | None = None) -> Output:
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
        joint = torch.stack([each.joint.detach() for each in experts], 1)
        return Output((shares[:, :, None] * joint).sum(1), experts, maps, crops)


def _last_stage_but_one(backbone: nn.Module) -> str:
    names = layer_names(backbone)
    stages = [names[name] for n in range(len(names)) if (name := f"stage{n + 1}") in names]
    if len(stages) < 2:
        raise FeatmixError(
            f"MGE-CNN finds parts in a backbone's last stage but one, and featmix does not know "
            f"the stages of {type(backbone).__name__}. Choose another backbone."
        )
    return stages[-2]
