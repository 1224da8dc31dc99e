"""Base classes of the methods that act on features at several layers."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from featmix.augment.batch import Batch
from featmix.augment.layers import Layer, describe_layers, find_sites, first_backbone
from featmix.augment.method import Augmentation, Context, Draw, Phase
from featmix.augment.moments import cast_back, require_map
from featmix.errors import FeatmixError
from featmix.settings import setting

SITE_PROBABILITY = "The probability that a site acts on a batch."


class SitesMethod(Augmentation):
    """A method that acts at a list of layers."""

    sites: list[str] | None = None

    def check(self) -> None:
        super().check()
        if self.sites is not None and not 0 < len(set(self.sites)) == len(self.sites):
            raise FeatmixError(
                f"{self.path('sites')}={self.sites} must name at least one layer, and each once."
            )


class StatisticsMethod(SitesMethod):
    """Changes each channel's statistics at some layers, and keeps the targets. Each site acts with
    probability p, on draws of its own."""

    phase = Phase.FEATURE
    needs = frozenset({"grid"})

    p: float = setting(0.5, SITE_PROBABILITY, minimum=0, maximum=1)

    def default_sites(self, backbone: nn.Module) -> list[str]:
        """The authors' sites, in a ResNet or a network like it."""
        raise NotImplementedError

    def draw_sites(self, rng: np.random.Generator, sites: int, size: int) -> Draw:
        """Random values with an entry for each site, for a batch of `size`."""
        raise NotImplementedError

    def change(self, h: Tensor, draw: Draw) -> Tensor:
        """The new map (B, C, H, W), from one site's values. `h` is in at least float32."""
        raise NotImplementedError

    def draw(self, rng: np.random.Generator, shape: Sequence[int], progress: float) -> Draw:
        return {"on": torch.tensor(False)}  # `draw_layers` decides

    def draw_layers(self, rng: np.random.Generator, size: int, layers: Sequence[Layer]) -> Draw:
        coins = torch.from_numpy(rng.random(len(layers)))
        on = coins.min() < self.p
        # Where no site acts, one is still named, so that forcing the method on does something.
        acts = (coins < self.p) | (coins == coins.min())
        return {"on": on, "acts": acts, **self.draw_sites(rng, len(layers), size)}

    def apply(self, batch: Batch, context: Context) -> Batch:
        if (perms := context.draw.get("perms")) is None:
            return batch
        has_partner = perms != torch.arange(perms.shape[1], device=perms.device)
        mixed = (has_partner & context.draw["acts"][:, None]).any(0) & context.draw["on"]
        return replace(batch, mixed=batch.mixed | mixed)

    def layers(self, model: nn.Module) -> list[Layer]:
        backbone = first_backbone(model)
        names = self.sites or (_is_like_a_resnet(backbone) and self.default_sites(backbone))
        if not names:
            raise FeatmixError(
                f"{self.method_name()} has default sites only in ResNets, DenseNets and featmix's "
                f"CIFAR networks. Name layers that give feature maps in {self.path('sites')}.\n"
                f"{describe_layers(model)}"
            )
        return find_sites(model, names, key=self.key, channels="traced")

    def at_layer(self, features: Tensor, layer: Layer, context: Context) -> Tensor:
        require_map(features)
        # The method is off, but a variance over one sample would still put NaN in the gradients.
        if len(features) == 1:
            return features
        draw = {key: value[layer.index] for key, value in context.draw.items() if key != "on"}
        h = features.to(torch.promote_types(features.dtype, torch.float32))
        changed = cast_back(self.change(h, draw), h, features.dtype)
        return features.where(~context.acts_at(layer), changed)


def draw_perms(rng: np.random.Generator, sites: int, size: int) -> Tensor:
    """(sites, B): a permutation of the batch for each site."""
    return torch.from_numpy(rng.permuted(np.tile(np.arange(size), (sites, 1)), axis=1))


def draw_perms_and_lams(rng: np.random.Generator, alpha: float, sites: int, size: int) -> Draw:
    """(sites, B) each: a partner, and λ ~ Beta(α, α), for each site and sample."""
    perms = draw_perms(rng, sites, size)
    return {"perms": perms, "lam": torch.from_numpy(rng.beta(alpha, alpha, (sites, size))).float()}


def convolutions(backbone: nn.Module) -> list[str]:
    return [path for path, module in backbone.named_modules() if isinstance(module, nn.Conv2d)]


def _is_like_a_resnet(backbone: nn.Module) -> bool:
    return any(
        re.fullmatch(r"layer1|.*denseblock1", path) or hasattr(module, "branch_end")
        for path, module in backbone.named_modules()
    )


# As many as ResNet-50 has. The first gradient grows exponentially with the number of SelfNorm's
# gates on the shortcuts: 18 can make it 45 times as large, and 36 can make it 4,000 times.
MAX_GATED_SHORTCUTS = 16
# Each branch's last BatchNorm. By the block's `forward`, which a subclass may have replaced.
_LAST_NORMS = {
    f"{library}.models.resnet.{block}.forward": norm
    for library in ("timm", "torchvision")
    for block, norm in (("BasicBlock", "bn2"), ("Bottleneck", "bn3"))
}


def place_setting(default: str | None) -> Any:
    meaning = (
        "Act on a residual block's output, or on its branch. "
        f"`null` is `branch` beyond {MAX_GATED_SHORTCUTS} blocks."
    )
    return setting(default, meaning, choices=("block", "branch"), neutral="block")


class BlockMethod(Augmentation):
    """Acts at each block's output or, by default in a deep network, at each branch."""

    place: str | None = place_setting(None)

    def layers(self, model: nn.Module) -> list[Layer]:
        return residual_layers(model, self.key, self.place or self._default_place(model))

    def suited_settings(self, model: nn.Module, images: Tensor) -> dict[str, Any]:
        is_moved = self.place is None and self._default_place(model) == "branch"
        return {"place": "branch"} if is_moved else {}

    def _default_place(self, model: nn.Module) -> str:
        is_deep = len(residual_layers(model, self.key, "block")) > MAX_GATED_SHORTCUTS
        return "branch" if is_deep else "block"


def residual_layers(model: nn.Module, key: str, place: str) -> list[Layer]:
    """From the first block to the last: what the "block" returns, or what its "branch" adds to
    the shortcut."""
    found = [
        (f"{path}.{branch[0]}" if place == "branch" else path, branch[1])
        for path, block in model.named_modules()
        if path and (branch := _branch(block))
    ]
    if not found:
        raise FeatmixError(
            f"{key} acts on residual blocks, and {type(model).__name__} has none that featmix "
            "knows. Use a CIFAR ResNet, PyramidNet, WRN, or a ResNet or ResNeXt of timm or "
            "torchvision."
        )
    return [
        Layer(path, path, key, "first", None, index=n, depth=(n + 1) / len(found), width=width)
        for n, (path, width) in enumerate(found)
    ]


def _branch(block: nn.Module) -> tuple[str, int] | None:
    """The child that ends a block's branch, and the number of its channels."""
    forward = type(block).forward
    norm = _LAST_NORMS.get(f"{forward.__module__}.{getattr(forward, '__qualname__', '')}")
    name = getattr(block, "branch_end", norm)
    if name is None:
        return None
    last = block.get_submodule(name)
    sizes = ("num_features", "num_channels", "out_channels")
    width = next((getattr(last, size) for size in sizes if hasattr(last, size)), None)
    if width is None:
        raise FeatmixError(
            f"The branch of {type(block).__name__} ends in {name}, a {type(last).__name__}. "
            "It must end in a convolution, a BatchNorm or a GroupNorm."
        )
    # timm's channel attention comes between the last norm and the sum.
    has_attention = name == norm and getattr(block, "se", None) is not None
    return "se" if has_attention else name, width
