"""S3N, selective sparse sampling (Ding, Zhou, Zhu, Ye and Jiao, 2019).

One backbone runs on the image, and on two warps that enlarge the peaks of its class response.
Peaks are kept as masks, so that all shapes are fixed.

This code was written from a description of what Yao-DD/S3N computes, and holds none of its code.
The authors change the rule for peaks after 21 of 60 epochs; here that is the fraction
`sparse_after` of any run.
"""

from dataclasses import replace
from typing import Any, NamedTuple, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from featmix import rng
from featmix.augment.augmented import Augmented, Plan
from featmix.backbones.feature_maps import final_map, resize_and_normalise
from featmix.data.loader import LabelledBatch
from featmix.settings import setting
from featmix.tasks.classification.task import at_least_float32
from featmix.tasks.classification.views import WithViews
from featmix.training.task import StepOutput, register_task
from featmix.upload import send

TRUE_CLASS_SHARE = 0.85
WARP_LR_SCALE = 1e-4


CELLS = 31
TOP_CLASSES = 5
SURE_ENTROPY = 0.2

BASE_DENSITY = 0.09
RADII = (0.09, 0.3)  # discriminative, complementary
KERNEL_SIDE, HALF_HEIGHT_WIDTH = 61, 13


def response_map(class_maps: Tensor) -> Tensor:
    """(B, C, h, w) to s (B, 31, 31), from 0 to 1: the top class's map if the top five's entropy
    is low, and else their mean. A flat map gives 0."""
    resized = F.interpolate(class_maps, (CELLS, CELLS), mode="bilinear", align_corners=True)
    p, top = resized.mean((2, 3)).softmax(1).topk(min(TOP_CLASSES, class_maps.shape[1]))
    maps = class_maps.take_along_dim(top[:, :, None, None], 1)
    is_sure = torch.special.entr(p).sum(1) < SURE_ENTROPY
    chosen = maps[:, :1].where(is_sure[:, None, None, None], maps.mean(1, keepdim=True))
    return resize_and_normalise(chosen, (CELLS, CELLS))


def find_peaks(s: Tensor) -> Tensor:
    """(B, h, w) bool: the 3 × 3 local maxima at or above the mean. A flat map has none."""
    is_local = s == F.max_pool2d(s[:, None], 3, stride=1, padding=1)[:, 0]
    return is_local & (s >= s.mean((1, 2), keepdim=True)) & (s > 0)


def split_at_random(peaks: Tensor, s: Tensor, uniform: Tensor) -> Tensor:
    """(2, B, h, w): a peak is discriminative with chance s, and else complementary."""
    return torch.stack([peaks & (uniform < s), peaks & (uniform >= s)])


def split_extremes(peaks: Tensor, s: Tensor) -> Tensor:
    """(2, B, h, w): the highest peak is discriminative, and the lowest complementary."""
    heights = torch.stack([s, -s]).masked_fill(~peaks, -torch.inf).flatten(2)
    cells = torch.arange(heights.shape[2], device=s.device)
    return peaks & (cells == heights.argmax(2, keepdim=True)).unflatten(2, s.shape[1:])


class Warps(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.radii = nn.Parameter(torch.tensor(RADII))
        self.kernel = nn.Parameter(gaussian_kernel(KERNEL_SIDE, HALF_HEIGHT_WIDTH))

    def forward(self, images: Tensor, s: Tensor, peaks: Tensor) -> list[Tensor]:
        """The discriminative and the complementary warp, from their peaks (2, B, h, w)."""
        s = s.where(peaks.any(0), 1)  # Away from the peaks, s may be 0.
        heights = (peaks[0] * s, peaks[1] / s)
        densities = (density(h, r, s) for h, r in zip(heights, self.radii, strict=True))
        return [sample(images, source_grid(d, self.kernel)) for d in densities]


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
    # A bump is the product of a column and a row: both are (B, n, n, n), with a bump per cell.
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

    It is written out, since `runtime.deterministic` refuses torch's backward pass on a GPU.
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


class S3NOutput(NamedTuple):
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
        # This is a buffer, so that weights are tested by the rule of their last training step.
        self.register_buffer("is_sparse", torch.tensor(False))
        # All test images share one draw, so that no prediction depends on the image's batch.
        self.register_buffer("test_uniform", torch.rand(CELLS, CELLS))

    def forward(self, images: Tensor, uniform: Tensor | None = None) -> S3NOutput:
        """`uniform` (B, 31, 31) is a training step's draw. Without it, the test rule applies."""
        features = final_map(self.backbone, images)
        with torch.autocast(images.device.type, enabled=False):
            s = self._response(features)
            warps = self.warps(images, s, self._peaks(s, uniform))
        maps = [
            neck(final_map(self.backbone, x)) for neck, x in zip(self.necks, warps, strict=True)
        ]
        pooled = [x.mean((2, 3)) for x in (features, *maps)]
        inputs = (torch.cat(pooled, 1), *pooled)
        main, raw, first, second = (f(x) for f, x in zip(self.classifiers, inputs, strict=True))
        return S3NOutput(main, raw, first, second, s, warps)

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


def s3n_losses(out: S3NOutput, targets: Tensor) -> dict[str, Tensor]:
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


@register_task("s3n")
class S3N(WithViews):
    passes = 3

    sparse_after: float = setting(
        0.35,
        "After this fraction of the run, each peak goes to only one warp, and testing uses only "
        "the highest and lowest peaks.",
        minimum=0,
        maximum=1,
    )

    def build_model(self) -> S3NNet:
        return S3NNet(*self.headless_backbone(), len(self.context.dataset.classes))

    def param_groups(self, model: nn.Module) -> list[dict[str, Any]]:
        assert isinstance(model, S3NNet)
        return [
            {"params": model.classifiers.parameters(), "lr": self.context.new_lr},
            {"params": model.warps.parameters(), "lr_scale": WARP_LR_SCALE},
        ]

    def draw(
        self, net: Augmented, batch: LabelledBatch, position: tuple[int, ...], progress: float
    ) -> Plan:
        plan = super().draw(net, batch, position, progress)
        generator = rng.generator(self.context.config.seed, self.key, *position)
        uniform = generator.random((len(plan.perm), CELLS, CELLS), "float32")
        own = {
            "uniform": torch.from_numpy(uniform),
            "is_sparse": torch.tensor(progress >= self.sparse_after),
        }
        return replace(plan, draws=plan.draws | {self.key: own})

    def train_step(self, net: Augmented, batch: LabelledBatch, plan: Plan) -> StepOutput:
        model, device = cast(S3NNet, net.model), batch.images.device
        draw = {name: send(value, device) for name, value in plan.draws[self.key].items()}
        model.is_sparse.copy_(draw["is_sparse"])
        with net.augment(batch.images, batch.labels, plan) as mixed:
            out = model(mixed.images, draw["uniform"])
        losses = s3n_losses(out, mixed.targets)
        return StepOutput(torch.stack([*losses.values()]).sum(), mixed.mixed.sum(), losses)

    def views(self, output: S3NOutput) -> dict[str, Tensor]:
        first, second = output.warps
        return {"class response": output.response, "discriminative": first, "complementary": second}
