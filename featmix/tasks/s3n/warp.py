"""Resamples an image so that it has more pixels around the peaks."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

BASE_DENSITY = 0.09
RADII = (0.09, 0.3)  # discriminative, complementary
KERNEL_SIDE, HALF_HEIGHT_WIDTH = 61, 13


class Warps(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.radii = nn.Parameter(torch.tensor(RADII))
        self.kernel = nn.Parameter(gaussian_kernel(KERNEL_SIDE, HALF_HEIGHT_WIDTH))

    def forward(self, images: Tensor, s: Tensor, peaks: Tensor) -> list[Tensor]:
        """The discriminative and the complementary warp, from their peaks (2, B, h, w)."""
        s = s.where(peaks.any(0), 1)  # elsewhere it may be 0
        heights = (peaks[0] * s, peaks[1] / s)
        densities = (density(*each, s) for each in zip(heights, self.radii, strict=True))
        return [sample(images, source_grid(each, self.kernel)) for each in densities]


def gaussian_kernel(side: int, half_height_width: float) -> Tensor:
    offsets = torch.arange(side) - side // 2
    line = 0.5 ** (2 * offsets / half_height_width).square()
    return line.outer(line)


def density(heights: Tensor, radius: Tensor, s: Tensor) -> Tensor:
    """D(x) = 0.09 + Σ_p height_p · exp(−|x − p|² / 2σ_p²), where σ_p = n · radius · √s_p.

    `heights`, which is 0 off the peaks, `s` and D are (B, n, n).
    """
    side = s.shape[1]
    cells = torch.arange(side, device=s.device, dtype=s.dtype)
    exponents = -0.5 * (cells[:, None] - cells).square()
    variances = ((side * radius).square() * s)[..., None]
    # A bump is the product of a column and a row: (B, n, n, n) each, for every cell's bump.
    down, across = (exponents[:, None] / variances).exp(), (exponents / variances).exp()
    return BASE_DENSITY + torch.einsum("bijy,bijx->byx", heights[..., None] * down, across)


def source_grid(density: Tensor, kernel: Tensor) -> Tensor:
    """(B, n, n) to the (x, y) from which each cell samples, (B, 2, n, n), from 0 to 1:

    u(x) = Σ_x' D(x') · k(x' − x) · x' / Σ_x' D(x') · k(x' − x)
    """
    side, reach = density.shape[1], len(kernel) // 2
    cells = torch.arange(side, device=kernel.device)
    offsets = torch.arange(-reach, reach + 1, device=kernel.device)
    # reads[i, o, a] is 1 if cell i finds cell a's density at offset o; the edge repeats outside.
    # As matrix products, a kernel this wide is much faster on a CPU than as a convolution.
    reads = ((cells[:, None] + offsets).clamp(0, side - 1)[:, :, None] == cells).to(kernel.dtype)
    kernels = torch.stack([kernel, kernel * offsets, kernel * offsets[:, None]])
    weights = torch.einsum("kiav,jvb->kijab", torch.einsum("kuv,iua->kiav", kernels, reads), reads)
    total, moments = torch.einsum("kijab,nab->nkij", weights, density).split([1, 2], 1)
    own = torch.stack(torch.meshgrid(cells, cells, indexing="xy"))
    return ((own + moments / total) / (side - 1)).clamp(0, 1)


def sample(images: Tensor, grid: Tensor) -> Tensor:
    """Bilinear `grid_sample` with corners aligned, on a `source_grid` resized to the images.

    Written out, since on a GPU `runtime.deterministic` refuses the backward pass of torch's.
    """
    height, width = images.shape[2:]
    x, y = F.interpolate(grid, (height, width), mode="bilinear", align_corners=True).unbind(1)
    x, y = x * (width - 1), y * (height - 1)
    # The clamps come last, so that a diverged run has valid indices and reports its loss.
    left, top = x.long().clamp(0, width - 2), y.long().clamp(0, height - 2)
    pixels, index = images.movedim(1, -1).flatten(0, 2), torch.arange(len(x), device=x.device)
    corner = (index[:, None, None] * height + top) * width + left
    upper, lower = (
        torch.lerp(pixels[first], pixels[first + 1], (x - left)[..., None])
        for first in (corner, corner + width)
    )
    return torch.lerp(upper, lower, (y - top)[..., None]).movedim(-1, 1)
