"""The `backbone` section of the config."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from featmix.errors import FeatmixError
from featmix.registry import BACKBONES
from featmix.settings import Settings, setting

SHAPE_KEYS = ("depth", "alpha", "width", "growth", "shortcut")

Factory = TypeVar("Factory")


def register_backbone(name: str, task: str | None = None) -> Callable[[Factory], Factory]:
    """Make a network the option `backbone=NAME`.

    Decorate a class or function `(num_classes, **options) -> nn.Module`. Its keywords are set as in
    `+backbone.options.width=64`. For the layer names "stem" and "stageN", give the network a module
    `stem` and timm's `feature_info`. Fine-tuning replaces what `get_classifier()` returns, or else
    the last `nn.Linear`.

    Args:
        name: A new name, of lower-case letters, digits and underscores.
        task: If given, the backbone is refused for tasks that have other inputs than this one.
    """
    return BACKBONES.decorator(name, task)


@dataclass(frozen=True)
class Family:
    """A network of n blocks a stage, whose depth is `per_block` · n + `other_layers`."""

    shape_keys: tuple[str, ...]
    per_block: int
    other_layers: int
    label: str

    def blocks(self, depth: int) -> int:
        return (depth - self.other_layers) // self.per_block

    def depth(self, blocks: int) -> int:
        return self.per_block * blocks + self.other_layers


FAMILIES = {
    "pyramidnet": Family(("depth", "alpha"), 9, 2, "pyramidnet{depth}"),
    "cifar_resnet": Family(("depth", "shortcut"), 6, 2, "resnet{depth}"),
    "wide_resnet": Family(("depth", "width"), 6, 4, "wrn{depth}_{width}"),
    "cifar_densenet": Family(("depth", "growth"), 6, 4, "densenet{depth}"),
}


def own_networks() -> list[str]:
    """Return the names that timm does not know. None of them has pretrained weights."""
    return [*BACKBONES, "densenet265"]


def has_pretrained_weights(name: str) -> bool:
    """The fine-tuning recipes ask this, and train a network without such weights from scratch."""
    return name not in own_networks()


# These options make timm load weights that the run's hash does not see, or drop the classifier.
RESERVED_OPTIONS = {
    "pretrained": "use backbone.pretrained",
    "pretrained_cfg": "put the tag in backbone.name",
    "pretrained_cfg_overlay": "use backbone.weights",
    "checkpoint_path": "use backbone.weights",
    "num_classes": "the dataset decides it",
    "in_chans": "images are always RGB",
    "features_only": "training needs the classifier",
    "name": "use backbone.name",
}


class BackboneSettings(Settings):
    key = "backbone"

    name: str = setting(
        "",
        "`pyramidnet`, `cifar_resnet`, `wide_resnet`, `cifar_densenet`, another registered "
        "network, or any timm model.",
    )
    depth: int | None = setting(
        None, "Layers of a PyramidNet or CIFAR network.", minimum=1, maximum=2000
    )
    alpha: float | None = setting(
        None, "The total width that PyramidNet's blocks gain.", minimum=0, maximum=2000
    )
    width: int | None = setting(None, "A Wide ResNet's widening factor.", minimum=1, maximum=64)
    growth: int | None = setting(None, "A CIFAR DenseNet's growth rate.", minimum=1, maximum=512)
    shortcut: str = setting(
        "projection",
        "A CIFAR ResNet's downsampling shortcut.",
        choices=("projection", "pad"),
        neutral="projection",
    )
    pretrained: bool = setting(False, "Start from timm's weights.")
    weights: str | None = setting(
        None, "Start from this file or finished run instead.", in_recipe=False, is_path=True
    )
    # This key is hashed indirectly, through the loaded tensors and the normalisation.
    ignore: list[str] = setting(
        [], "Parts of a weights file to skip, as in `[teacher]`.", in_recipe=False
    )
    freeze: str | None = setting(None, "Freeze everything up to and including this layer.")
    # `setting` makes a fresh dict for each instance.
    options: dict[str, Any] = setting(
        {}, "The network's arguments, as in `+backbone.options.drop_path_rate=0.1`.", neutral={}
    )

    @property
    def label(self) -> str:
        """The network's part of a run folder's name."""
        if self.name in FAMILIES:
            return FAMILIES[self.name].label.format(depth=self.depth, width=self.width)
        architecture = self.name.rstrip("/").rpartition("/")[2].partition(".")[0]
        return re.sub(r"[^A-Za-z0-9_]", "_", architecture)[:64]

    def arguments(self) -> dict[str, Any]:
        """Return the options of `create_backbone`."""
        if self.name in FAMILIES:
            return {key: getattr(self, key) for key in FAMILIES[self.name].shape_keys}
        return {} if "options" in self.inactive() else dict(self.options)

    def inactive(self) -> dict[str, str]:
        family = FAMILIES.get(self.name)
        if family is None and self.name in BACKBONES and not BACKBONES[self.name].options():
            inactive = dict.fromkeys((*SHAPE_KEYS, "options"), f"{self.name} has a fixed shape")
        elif family is None:
            reason = f"{self.name} has a fixed shape; its own arguments go in backbone.options"
            inactive = dict.fromkeys(SHAPE_KEYS, reason)
        else:
            reason = f"{self.name} takes only {' and '.join(map(self.path, family.shape_keys))}"
            inactive = {
                key: reason for key in (*SHAPE_KEYS, "options") if key not in family.shape_keys
            }
        if self.weights is not None:
            inactive["pretrained"] = "backbone.weights gives the starting weights"
        return inactive

    def check(self) -> None:
        if not self.name.strip():
            raise FeatmixError("No network is named: set backbone.name, as in backbone.name=vgg11.")
        super().check()
        if self.freeze == "":
            raise FeatmixError("backbone.freeze is empty. For none, use backbone.freeze=null.")
        if self.name in own_networks() and self.pretrained and self.weights is None:
            raise FeatmixError(
                f"{self.name} has no pretrained weights. Set backbone.pretrained=false to train it "
                "from scratch, or give backbone.weights."
            )
        if self.name in FAMILIES:
            self._check_shape(FAMILIES[self.name])
            return
        if self.name in BACKBONES:
            BACKBONES[self.name].check_options(self.arguments())
            return
        for option, remedy in RESERVED_OPTIONS.items():
            if option in self.options:
                raise FeatmixError(f"backbone.options.{option} cannot be set: {remedy}.")

    def _check_shape(self, family: Family) -> None:
        for key, value in self.arguments().items():
            if value is None:
                raise FeatmixError(f"{self.name} needs backbone.{key}.")
            if key not in ("alpha", "shortcut") and not isinstance(value, int):
                raise FeatmixError(f"backbone.{key}={value} must be a whole number.")
        assert self.depth is not None
        blocks = max(family.blocks(self.depth), 1)
        if family.depth(blocks) != self.depth:
            raise FeatmixError(
                f"backbone.depth={self.depth} is not a depth of {self.name}: it must be "
                f"{family.per_block}n + {family.other_layers}, such as {family.depth(blocks)} "
                f"or {family.depth(blocks + 1)}."
            )
