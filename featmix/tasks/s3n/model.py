"""One backbone, run on the image and on two warps of it."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from featmix.backbones.feature_maps import final_map
from featmix.tasks.s3n.peaks import (
    CELLS,
    find_peaks,
    response_map,
    split_at_random,
    split_extremes,
)
from featmix.tasks.s3n.warp import Warps


class Output(NamedTuple):
    logits: Tensor  # (B, C), from all three branches
    raw: Tensor  # (B, C), as are the next two
    discriminative: Tensor
    complementary: Tensor
    response: Tensor  # (B, 31, 31)
    warps: list[Tensor]


class S3NNet(nn.Module):
    is_sparse: Tensor
    test_uniform: Tensor

    def __init__(self, backbone: nn.Module, channels: int, num_classes: int) -> None:
        super().__init__()
        self.backbone = backbone
        self.warps = Warps()
        self.necks = nn.ModuleList(_neck(channels) for _ in range(2))
        self.classifiers = nn.ModuleList(nn.Linear(n * channels, num_classes) for n in (3, 1, 1, 1))
        # Saved with the weights, which are tested by the rule of their last training step.
        self.register_buffer("is_sparse", torch.tensor(False))
        # One draw for all test images, so that none depends on its batch or its place in a set.
        self.register_buffer("test_uniform", torch.rand(CELLS, CELLS))

    def forward(self, images: Tensor, uniform: Tensor | None = None) -> Output:
        """`uniform` (B, 31, 31) is a training step's draw. Without it, the test rule applies."""
        features = final_map(self.backbone, images)
        with torch.autocast(images.device.type, enabled=False):
            s = self._response(features)
            warps = self.warps(images, s, self._peaks(s, uniform))
        maps = [
            neck(final_map(self.backbone, x)) for neck, x in zip(self.necks, warps, strict=True)
        ]
        pooled = [each.mean((2, 3)) for each in (features, *maps)]
        inputs = (torch.cat(pooled, 1), *pooled)
        main, raw, first, second = (f(x) for f, x in zip(self.classifiers, inputs, strict=True))
        return Output(main, raw, first, second, s, warps)

    @torch.no_grad()
    def _response(self, features: Tensor) -> Tensor:
        weight, bias = self.classifiers[1].parameters()
        class_maps = F.linear(features.movedim(1, -1).to(weight.dtype), weight, bias)
        return response_map(class_maps.movedim(-1, 1))

    def _peaks(self, s: Tensor, uniform: Tensor | None) -> Tensor:
        peaks = find_peaks(s)
        if uniform is not None:
            return split_at_random(peaks, s, uniform).where(self.is_sparse, peaks)
        at_random = split_at_random(peaks, s, self.test_uniform)
        return split_extremes(peaks, s).where(self.is_sparse, at_random)


def _neck(channels: int) -> nn.Module:
    convolution = nn.Conv2d(channels, channels, 3, stride=2, padding=1, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(channels), nn.ReLU())
