"""Mixing augmentations for PyTorch. The names in `__all__` are the whole public interface."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from featmix.errors import FeatmixError

if TYPE_CHECKING:
    from featmix.methods.attribute_mix.method import AttributeMix
    from featmix.methods.crossnorm.method import CrossNorm
    from featmix.methods.cutmix.method import CutMix
    from featmix.methods.cutout.method import Cutout
    from featmix.methods.dropblock.method import DropBlock
    from featmix.methods.label_smoothing.method import LabelSmoothing
    from featmix.methods.manifold_mixup.method import ManifoldMixup
    from featmix.methods.mixup.method import Mixup
    from featmix.methods.moex.method import MoEx
    from featmix.augment.moments import exchange_moments
    from featmix.methods.selfnorm.method import SelfNorm
    from featmix.methods.shakedrop.method import ShakeDrop
    from featmix.methods.snapmix.method import SnapMix
    from featmix.augment.stack import Augmented
    from featmix.methods.stochastic_depth.method import StochasticDepth
    from featmix.backbones.create import create_backbone

__all__ = [
    "AttributeMix",
    "Augmented",
    "CrossNorm",
    "CutMix",
    "Cutout",
    "DropBlock",
    "FeatmixError",
    "LabelSmoothing",
    "ManifoldMixup",
    "Mixup",
    "MoEx",
    "SelfNorm",
    "ShakeDrop",
    "SnapMix",
    "StochasticDepth",
    "create_backbone",
    "exchange_moments",
]

# Imported on first use: torch takes seconds, and `--help` or a config error should not wait.
_HOMES = {
    "AttributeMix": "augment.attribute_mix",
    "Augmented": "augment.stack",
    "CrossNorm": "augment.crossnorm",
    "CutMix": "augment.cutmix",
    "Cutout": "augment.cutout",
    "DropBlock": "augment.dropblock",
    "LabelSmoothing": "augment.label_smoothing",
    "ManifoldMixup": "augment.manifold_mixup",
    "Mixup": "augment.mixup",
    "MoEx": "augment.moex",
    "SelfNorm": "augment.selfnorm",
    "ShakeDrop": "augment.shakedrop",
    "SnapMix": "augment.snapmix",
    "StochasticDepth": "augment.stochastic_depth",
    "create_backbone": "backbones.create",
    "exchange_moments": "augment.moments",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'featmix' has no attribute {name!r}")
    return getattr(import_module(f"featmix.{_HOMES[name]}"), name)
