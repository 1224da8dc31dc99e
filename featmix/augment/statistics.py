"""What the methods share that change each channel's statistics, at several sites."""

import re
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

from featmix.augment.batch import Batch
from featmix.augment.layers import Layer, describe_layers, find_sites, first_backbone
from featmix.augment.method import Augmentation, Context
from featmix.augment.moments import cast_back, require_map
from featmix.augment.plan import Draw
from featmix.augment.settings import StatisticsSettings
from featmix.errors import FeatmixError


class StatisticsMethod(StatisticsSettings, Augmentation):
    """Each site acts with probability p, on draws of its own. Targets stay as they are."""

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
