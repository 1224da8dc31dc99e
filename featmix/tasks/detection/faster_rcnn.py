"""Faster R-CNN with a feature pyramid, from torchvision's parts, on a timm backbone.

torchvision is slow to import, so only the functions that need it import it.
"""

from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from featmix.augment.hooks import leaving_no_trace
from featmix.errors import FeatmixError
from featmix.settings import Settings, setting
from featmix.tasks.detection.average_precision import Detections, Objects

STRIDES = (4, 8, 16, 32)
LEVELS = [f"p{level}" for level in (2, 3, 4, 5)]
ANCHOR_RATIOS = (0.5, 1.0, 2.0)
POOLED_SIDE = 7
MAX_DETECTIONS = 100

Pyramid = dict[str, Tensor]


class DetectorSettings(Settings):
    key = "detector"

    channels: int = setting(256, "Width of the feature pyramid.", minimum=1, maximum=4096)
    hidden: int = setting(1024, "Width of the box head's two layers.", minimum=1, maximum=16384)
    smallest_anchor: int = setting(
        32, "The finest level's anchor side in pixels. Each further level doubles it.", minimum=1
    )
    proposals: int = setting(1000, "Regions proposed for an image.", minimum=1, maximum=100_000)
    regions: int = setting(
        512, "The box head learns from this many proposals per image.", minimum=4, maximum=100_000
    )
    min_score: float = setting(
        0.05, "Detections with a lower score are dropped.", minimum=0, below=1
    )
    freeze: bool = setting(
        True,
        "Keep the starting weights of the stem, the first stage and every BatchNorm.",
        needs_weights=True,
    )


class Overflow(ArithmeticError):
    """torchvision drops boxes that are not finite, which would pass for a low score."""


class FasterRCNN(nn.Module):
    """Calling it gives the pyramid, so that methods attach to the backbone as in a classifier.
    `losses` and `detect` go on from there."""

    def __init__(self, backbone: Any, num_classes: int, settings: DetectorSettings) -> None:
        from torchvision.models.detection.anchor_utils import AnchorGenerator
        from torchvision.models.detection.faster_rcnn import FastRCNNPredictor, TwoMLPHead
        from torchvision.models.detection.roi_heads import RoIHeads
        from torchvision.models.detection.rpn import RegionProposalNetwork, RPNHead
        from torchvision.ops import FeaturePyramidNetwork, MultiScaleRoIAlign
        from torchvision.ops.feature_pyramid_network import LastLevelMaxPool
        from torchvision.ops.poolers import LevelMapper

        super().__init__()
        widths, channels = _widths(backbone), settings.channels
        backbone.reset_classifier(0)
        self.backbone = backbone
        self.fpn = FeaturePyramidNetwork(widths, channels, LastLevelMaxPool())
        sides = tuple((settings.smallest_anchor << level,) for level in range(len(LEVELS) + 1))
        self.rpn = RegionProposalNetwork(
            AnchorGenerator(sides, (ANCHOR_RATIOS,) * len(sides)),
            RPNHead(channels, len(ANCHOR_RATIOS)),
            fg_iou_thresh=0.7,
            bg_iou_thresh=0.3,
            batch_size_per_image=256,
            positive_fraction=0.5,
            pre_nms_top_n={"training": 2 * settings.proposals, "testing": settings.proposals},
            post_nms_top_n={"training": settings.proposals, "testing": settings.proposals},
            nms_thresh=0.7,
        )
        pool = MultiScaleRoIAlign(LEVELS, POOLED_SIDE, sampling_ratio=2)
        # torchvision would guess the strides from the first batch, which a resumed run lacks.
        pool.scales = [1 / stride for stride in STRIDES]
        pool.map_levels = LevelMapper(2, 5, canonical_scale=7 * settings.smallest_anchor)
        self.roi_heads = RoIHeads(
            pool,
            TwoMLPHead(channels * POOLED_SIDE**2, settings.hidden),
            FastRCNNPredictor(settings.hidden, num_classes + 1),  # 0 is the background
            fg_iou_thresh=0.5,
            bg_iou_thresh=0.5,
            batch_size_per_image=settings.regions,
            positive_fraction=0.25,
            bbox_reg_weights=None,
            score_thresh=settings.min_score,
            nms_thresh=0.5,
            detections_per_img=MAX_DETECTIONS,
        )
        for head in (self.rpn.head, self.roi_heads.box_predictor):
            head.register_forward_hook(_as_float32)

    def get_classifier(self) -> nn.Module:
        return self.roi_heads.box_predictor

    def forward(self, images: Tensor) -> Pyramid:
        pyramid = self.fpn(OrderedDict(zip(LEVELS, _maps(self.backbone, images), strict=True)))
        # The anchors take the pyramid's dtype.
        return {name: level.float() for name, level in pyramid.items()}

    def losses(self, images: Tensor, pyramid: Pyramid, objects: Sequence[Objects]) -> Tensor:
        """Sum the four losses. Difficult objects are learned like any other."""
        from torchvision.models.detection.image_list import ImageList

        sizes = [image.size for image in objects]
        targets = [{"boxes": image.boxes, "labels": image.classes + 1} for image in objects]
        proposals, first = self.rpn(ImageList(images, sizes), pyramid, targets)
        _, second = self.roi_heads(pyramid, proposals, sizes, targets)
        return torch.stack([*first.values(), *second.values()]).sum()

    def detect(
        self, images: Tensor, pyramid: Pyramid, sizes: list[tuple[int, int]]
    ) -> list[Detections]:
        """Call it in evaluation mode. `sizes` are the heights and widths without padding."""
        from torchvision.models.detection.image_list import ImageList

        proposals, _ = self.rpn(ImageList(images, sizes), pyramid)
        found, _ = self.roi_heads(pyramid, proposals, sizes)
        return [Detections(d["boxes"], d["labels"] - 1, d["scores"]) for d in found]


def _as_float32(head: nn.Module, _: Any, outputs: Any) -> Any:
    """Boxes take the type of a head's outputs, and bfloat16 would move them by several pixels."""

    def widened(output: Any) -> Any:
        if not isinstance(output, Tensor):
            return [widened(part) for part in output]
        if not head.training and not output.isfinite().all():
            raise Overflow
        return output.float()

    return widened(outputs)


def _maps(backbone: Any, images: Tensor) -> list[Tensor]:
    return backbone.forward_intermediates(images, indices=len(STRIDES), intermediates_only=True)


def _widths(backbone: nn.Module) -> list[int]:
    height, width = 64, 96
    try:
        with leaving_no_trace(backbone):
            maps = _maps(backbone, torch.zeros(1, 3, height, width))
    except (AttributeError, AssertionError, RuntimeError, IndexError):
        maps = []
    if [x.shape[2:] for x in maps] != [(height // s, width // s) for s in STRIDES]:
        raise FeatmixError(
            "A detector needs a timm backbone that takes any image size, with maps at strides "
            "4, 8, 16 and 32. Use a ResNet, such as backbone=resnet50, or a ConvNeXt."
        )
    return [x.shape[1] for x in maps]
