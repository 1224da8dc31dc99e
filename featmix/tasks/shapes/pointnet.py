"""PointNet++ (Qi, Yi, Su and Guibas, 2017), in the form that the MoEx authors train."""

import math
from itertools import pairwise

import torch
from torch import Tensor, nn

from featmix.errors import FeatmixError
from featmix.tasks.shapes.point_groups import FarthestPointSampling, Groups, group

MOST_NEIGHBOURS = 64
DROPOUT = 0.5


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
        # To sample those centres again would choose them in the same order.
        second = first[:, : math.ceil(first.shape[1] / 4)]
        for level, centres in ((self.level1, first), (self.level2, second)):
            groups = group(points, centres, level.radius, MOST_NEIGHBOURS)
            features, points = level(features, groups), centres
        assert features is not None
        x = self.whole(torch.cat([features, points], 2).flatten(0, 1))
        return self.fc(self.head(x.view(len(points), -1, x.shape[1]).amax(1)))
