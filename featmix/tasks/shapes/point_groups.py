"""The geometry of PointNet++: which points become centres, and which are their neighbours."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn


class Groups(NamedTuple):
    """Each pair of a centre and a neighbour. A centre has at least one: itself, or earlier ones."""

    centres: Tensor  # (B, M, 3)
    centre: Tensor  # (E,) among all B · M centres
    neighbour: Tensor  # (E,) among all B · N points
    offsets: Tensor  # (E, 3) from the centre to the neighbour


def farthest_points(points: Tensor, count: int) -> Tensor:
    """(B, count) indices: the first point, and then always the one farthest from those chosen."""
    axes = points.transpose(1, 2).contiguous()  # a CPU cannot vectorise over three coordinates
    distances = torch.full_like(axes[:, 0], torch.inf)
    chosen = [torch.zeros(len(points), 1, dtype=torch.int64, device=points.device)]
    for _ in range(count - 1):
        latest = axes.gather(2, chosen[-1][:, None].expand(-1, 3, 1))
        distances = distances.minimum((axes - latest).square().sum(1))
        chosen.append(distances.argmax(1, keepdim=True))
    return torch.cat(chosen, 1)


class FarthestPointSampling(nn.Module):
    """(B, N, 3) to its first ⌈ratio · N⌉ farthest points, in the order of their choice."""

    # Six small kernels for each point, which a GPU takes as one CUDA graph.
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
    """Each centre with the first `most` points that are nearer than `radius`."""
    count = centres.shape[1]
    squared = sum((centres[:, :, None, a] - points[:, None, :, a]).square() for a in range(3))
    near = torch.as_tensor(squared) < radius**2
    cloud, centre, neighbour = (near & (near.cumsum(2, dtype=torch.int16) <= most)).nonzero().T
    offsets = points[cloud, neighbour] - centres[cloud, centre]
    return Groups(centres, cloud * count + centre, cloud * points.shape[1] + neighbour, offsets)
