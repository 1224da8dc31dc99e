"""Feature moments, and their exchange between samples. Tensors are (B, C, ...)."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from featmix.errors import FeatmixError

NORMS = ("pono", "instance", "layer", "group")


def exchange_moments(
    x: Tensor,
    perm: Tensor,
    norm: str = "pono",
    groups: int = 1,
    eps: float = 1e-5,
    positive_only: bool = False,
) -> Tensor:
    """Give each sample its partner's feature moments.

    This is MoEx's operation alone, and leaves the labels to you. It computes h'_i = (h_i − μ_i) ·
    σ_π(i) / σ_i + μ_π(i), with σ = sqrt(Var + ε), and keeps x's shape, dtype and memory format.

    Args:
        x: Features (B, C, ...). For tokens (B, L, C), pass `x.mT` and transpose the result.
        perm: Sample i takes the moments of sample `perm[i]`.
        norm: Take the moments over the channels ("pono"), the positions ("instance") or both
            ("layer", "group").
        groups: The number of channel groups, for "pono" and "group".
        eps: ε, which is added to the variance.
        positive_only: Take the moments over the entries above zero only.
    """
    perm = torch.as_tensor(perm, device=x.device)
    if perm.shape != x.shape[:1] or perm.dtype not in (torch.int64, torch.int32):
        raise FeatmixError(
            f"perm must hold one integer index for each sample of x {tuple(x.shape)}, "
            f"but it is {perm.dtype} of shape {tuple(perm.shape)}."
        )
    return Moments(norm, groups, eps, positive_only).exchange(x, perm)


def require_map(x: Tensor) -> None:
    if x.ndim != 4 or x.shape[2:].numel() < 2:
        raise FeatmixError(
            f"its output {tuple(x.shape[1:])} is not a map of several positions, so its channels "
            "have no standard deviation. Use larger images."
        )


def channel_moments(x: Tensor, eps: float, inside: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """μ and σ (B, C, 1, 1) of each channel of a map, over the positions `inside` (1, H, W)."""
    require_map(x)
    if inside is None:
        return Moments("instance", eps=eps).of(x)
    h, count = x.to(torch.promote_types(x.dtype, torch.float32)), inside.sum()
    mean = (h * inside).sum((2, 3), keepdim=True) / count
    variance = ((h - mean) * inside).square().sum((2, 3), keepdim=True) / (count - 1)
    return mean, (variance + eps).sqrt()


@dataclass(frozen=True)
class Moments:
    """One way of taking μ and σ."""

    norm: str = "pono"
    groups: int = 1
    eps: float = 1e-5
    positive_only: bool = False

    def of(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """μ and σ with x's number of axes; axis 1 counts the groups (instance: the channels)."""
        h, axes = self._grouped(x)
        mean = self._mean(h, axes)
        return mean.flatten(1, 2), self._std(h, h - mean, axes).flatten(1, 2)

    def exchange(
        self, x: Tensor, perm: Tensor, which: str = "both", on: Tensor | None = None
    ) -> Tensor:
        """Exchange `both` moments, the `mean` or the `std`. If `on` is false, the result
        is exactly x."""
        h, axes = self._grouped(x)
        mean = self._mean(h, axes)
        # `on` gates the small moments, which costs far less than choosing between two maps.
        if on is not None:
            mean = torch.where(on, mean, 0)
        centred = h - mean
        if which != "mean":
            std = self._std(h, centred, axes)
            scale = std.index_select(0, perm) / std
            centred = centred * (scale if on is None else torch.where(on, scale, 1))
        new_mean = mean if which == "std" else mean.index_select(0, perm)
        return cast_back(centred.add_(new_mean).flatten(1, 2), h, x.dtype)

    def exchange_padded(
        self, x: Tensor, perm: Tensor, which: str, on: Tensor, padding: Tensor
    ) -> Tensor:
        """As `exchange`, for sequences (B, C, T). Their `padding` (B, T) enters no moment and stays
        as it is. So does a position whose moments would come from its partner's padding."""
        if x.shape[2:] != padding.shape[1:]:
            raise FeatmixError("its output is not one vector for each token. Name another layer.")
        h, axes = self._grouped(x)
        real = ~padding[:, None, None].expand_as(h)
        counted = real & (h > 0) if self.positive_only else real
        count = counted.sum(axes, keepdim=True)
        mean = h.where(counted, 0).sum(axes, keepdim=True) / count.clamp(min=1)
        centred = h - mean
        if which != "mean":
            squares = centred.where(counted, 0).square().sum(axes, keepdim=True)
            freedom = (count if self.positive_only else count - 1).clamp(min=1)
            std = (squares / freedom + self.eps).sqrt()
            centred = centred * (std[perm] / std)
        exchanged = centred + (mean if which == "std" else mean[perm])
        acts = on & real & real.any(axes, keepdim=True)[perm]
        return cast_back(exchanged.where(acts, h).flatten(1, 2), h, x.dtype)

    def _mean(self, h: Tensor, axes: list[int]) -> Tensor:
        if self.positive_only:
            return h.relu().sum(axes, keepdim=True) / _positives(h, axes)
        return h.sum(axes, keepdim=True) / _entries(h, axes)

    def _std(self, h: Tensor, centred: Tensor, axes: list[int]) -> Tensor:
        # A sum of squared deviations cannot go negative, and on a CPU it is many times faster
        # than torch.var over the channels.
        count: Tensor | int = _entries(h, axes) - 1
        if self.positive_only:
            centred, count = centred * (h > 0), _positives(h, axes)
        return ((centred * centred).sum(axes, keepdim=True) / count + self.eps).sqrt()

    def _grouped(self, x: Tensor) -> tuple[Tensor, list[int]]:
        """x as (B, groups, C / groups, ...) in at least float32, and the axes to reduce."""
        self._check(x)
        h = x.to(torch.promote_types(x.dtype, torch.float32)).unflatten(1, (self.groups, -1))
        positions = list(range(3, h.ndim))
        axes = {"pono": [2], "instance": positions}.get(self.norm, [2, *positions])
        if _entries(h, axes) < 2:
            remedy = {
                "pono": "a layer with more channels, fewer groups or another norm",
                "instance": "an earlier layer, larger images or another norm",
            }.get(self.norm, "an earlier layer or fewer groups")
            raise FeatmixError(
                f"norm={self.norm} would take each moment over a single value of features "
                f"{tuple(x.shape[1:])}. Use {remedy}."
            )
        return h, axes

    def _check(self, x: Tensor) -> None:
        if self.norm not in NORMS:
            raise FeatmixError(f"norm={self.norm} is not allowed: use one of {', '.join(NORMS)}.")
        if not self.eps > 0:
            raise FeatmixError(f"eps={self.eps} is not allowed: it must be above 0.")
        if x.ndim < 2 or not x.is_floating_point():
            raise FeatmixError(
                f"Moments need float features (B, C, ...), not {x.dtype} {tuple(x.shape)}."
            )
        if self.groups != 1 and self.norm in ("instance", "layer"):
            raise FeatmixError(f"groups has no effect with norm={self.norm}. Leave it out.")
        if self.groups < 1 or x.shape[1] % self.groups:
            raise FeatmixError(
                f"groups={self.groups} does not divide the {x.shape[1]} channels. Use a divisor."
            )


def cast_back(out: Tensor, h: Tensor, dtype: torch.dtype) -> Tensor:
    """`out` as `dtype`, where it was computed from `h`, a float32 copy of such features."""
    if dtype == torch.float16:
        out = _saturate_half(out)
        if h.requires_grad:
            h.register_hook(_saturate_half)
    return out.to(dtype)


def _entries(h: Tensor, axes: list[int]) -> int:
    return math.prod(h.shape[axis] for axis in axes)


def _positives(h: Tensor, axes: list[int]) -> Tensor:
    return (h > 0).sum(axes, keepdim=True).clamp(min=1)


def _saturate_half(values: Tensor) -> Tensor:
    """Beside a flat map, σ_π(i) / σ_i alone can pass float16's range. Infinities that arrive here
    stay, because loss scaling looks for them."""
    limit = torch.finfo(torch.float16).max
    return torch.where(values.isinf(), values, values.clamp(-limit, limit))
