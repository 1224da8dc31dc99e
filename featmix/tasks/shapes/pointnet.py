"""PointNet++ (Qi, Yi, Su and Guibas, 2017), in the form that the MoEx authors train."""

import math
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor, nn

from featmix.backbones.settings import register_backbone
from featmix.errors import FeatmixError

MOST_NEIGHBOURS = 64
DROPOUT = 0.5


class Groups(NamedTuple):
    """All E pairs of a centre and a neighbour. Every centre has at least one neighbour."""

    centres: Tensor  # (B, M, 3)
    centre: Tensor  # (E,) among all B · M centres
    neighbour: Tensor  # (E,) among all B · N points
    offsets: Tensor  # (E, 3) from the centre to the neighbour


def farthest_points(points: Tensor, count: int) -> Tensor:
    """(B, count) indices: the first point, and then always the one farthest from those chosen."""
    axes = points.transpose(1, 2).contiguous()  # A CPU cannot vectorise over three coordinates.
    distances = torch.full_like(axes[:, 0], torch.inf)
    chosen = [torch.zeros(len(points), 1, dtype=torch.int64, device=points.device)]
    for _ in range(count - 1):
        latest = axes.gather(2, chosen[-1][:, None].expand(-1, 3, 1))
        distances = distances.minimum((axes - latest).square().sum(1))
        chosen.append(distances.argmax(1, keepdim=True))
    return torch.cat(chosen, 1)


class FarthestPointSampling(nn.Module):
    """(B, N, 3) to its first ⌈ratio · N⌉ farthest points, in the order of their choice."""

    # This launches six small kernels for each point, so a GPU replays it as one CUDA graph.
    replayable = True

    def __init__(self, ratio: float) -> None:
        super().__init__()
        self.ratio = ratio

    @torch.no_grad()
    def forward(self, points: Tensor) -> Tensor:
        chosen = farthest_points(points, math.ceil(self.ratio * points.shape[1]))
        return points.take_along_dim(chosen[..., None], 1)


@torch.no_grad()
def group(points: Tensor, centres: Tensor, radius: float, most: int) -> Groups:
    """Pair each centre with the first `most` points that are nearer than `radius`."""
    count = centres.shape[1]
    squared = sum((centres[:, :, None, a] - points[:, None, :, a]).square() for a in range(3))
    near = torch.as_tensor(squared) < radius**2
    cloud, centre, neighbour = (near & (near.cumsum(2, dtype=torch.int16) <= most)).nonzero().T
    offsets = points[cloud, neighbour] - centres[cloud, centre]
    return Groups(centres, cloud * count + centre, cloud * points.shape[1] + neighbour, offsets)


def mlp(*widths: int) -> nn.Sequential:
    layers: list[nn.Module] = []
    for inputs, outputs in pairwise(widths):
        layers += [nn.Linear(inputs, outputs), nn.ReLU(inplace=True), nn.BatchNorm1d(outputs)]
    return nn.Sequential(*layers)


class SetAbstraction(nn.Module):
    """For each centre, the maximum over its neighbours of MLP(their features, their offsets).

    Only real neighbours pass through the MLP. Filling each group up with copies, as dense
    implementations do, would change BatchNorm's statistics.
    """

    def __init__(self, radius: float, *widths: int) -> None:
        super().__init__()
        self.radius, self.mlp = radius, mlp(*widths)

    def forward(self, features: Tensor | None, groups: Groups) -> Tensor:
        """(B, N, C) to (B, M, C')."""
        x = groups.offsets
        if features is not None:
            x = torch.cat([features.flatten(0, 1).index_select(0, groups.neighbour), x], 1)
        x = self.mlp(x)
        clouds, centres, _ = groups.centres.shape
        highest = x.new_full((clouds * centres, x.shape[1]), -torch.inf)
        highest = highest.scatter_reduce(0, groups.centre[:, None].expand_as(x), x, "amax")
        return highest.view(clouds, centres, -1)


@register_backbone("pointnet2", task="shapes")
class PointNet2(nn.Module):
    """Point clouds (B, N, 3), scaled into (−1, 1), to logits."""

    def __init__(self, num_classes: int) -> None:
        super().__init__()
        self.sampling = FarthestPointSampling(0.5)
        self.level1 = SetAbstraction(0.2, 3, 64, 64, 128)
        self.level2 = SetAbstraction(0.4, 128 + 3, 128, 128, 256)
        self.whole = mlp(256 + 3, 256, 512, 1024)
        self.head = nn.Sequential(
            *(nn.Linear(1024, 512), nn.ReLU(), nn.Dropout(DROPOUT)),
            *(nn.Linear(512, 256), nn.ReLU(), nn.Dropout(DROPOUT)),
        )
        self.fc = nn.Linear(256, num_classes)
        self.feature_info = [
            {"module": "level1", "num_chs": 128, "reduction": 2},
            {"module": "level2", "num_chs": 256, "reduction": 8},
        ]

    def get_classifier(self) -> nn.Module:
        return self.fc

    def forward(self, points: Tensor) -> Tensor:
        if points.ndim != 3 or points.shape[2] != 3:
            raise FeatmixError(
                f"pointnet2 reads point clouds (B, N, 3), not {tuple(points.shape)}."
            )
        features, first = None, self.sampling(points)
        # Sampling from the first level's centres would choose them in the same order again.
        second = first[:, : math.ceil(first.shape[1] / 4)]
        for level, centres in ((self.level1, first), (self.level2, second)):
            groups = group(points, centres, level.radius, MOST_NEIGHBOURS)
            features, points = level(features, groups), centres
        assert features is not None
        x = self.whole(torch.cat([features, points], 2).flatten(0, 1))
        return self.fc(self.head(x.view(len(points), -1, x.shape[1]).amax(1)))
