"""The base class of all methods. A method is settings and pure functions; it holds no state."""

import dataclasses
from collections.abc import Callable, Sequence, Set
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from torch import Tensor, nn

from featmix.augment.batch import Batch
from featmix.augment.layers import Layer, find_layer
from featmix.augment.plan import Draw
from featmix.augment.settings import NEEDS, MethodSettings, Phase
from featmix.errors import FeatmixError
from featmix.settings import check_type

if TYPE_CHECKING:
    from featmix.augment.stack import Augmented
    from featmix.augment.tiles import Tile
    from featmix.config.schema import Config


@dataclasses.dataclass(frozen=True)
class Context:
    """What a method may use in one step. Tensors are on the images' device."""

    draw: Draw  # empty in evaluation
    perm: Tensor
    predict: Callable[[Tensor], Tensor]  # the network as it is evaluated; changes no state
    weights: nn.Module | None  # what `create_weights` returned
    padding: Tensor | None = None  # (B, T) bool, for sequences: true beyond a sample's end

    def acts_at(self, layer: Layer) -> Tensor:
        return self.draw["on"] & self.draw["acts"][layer.index]


class Augmentation(MethodSettings):
    """`draw` runs on the host. `apply` and `at_layer` are pure and of fixed shape, read nothing
    back from the device, and return their input's values exactly where `draw["on"]` is false."""

    # Such a method is off for a batch of one.
    needs_partner: ClassVar[bool] = True
    # Whether a sample's target weights still sum to 1.
    keeps_target_sums: ClassVar[bool] = True
    # Such a method is refused where the targets' columns are the batch's samples.
    needs_classes: ClassVar[bool] = False
    # For `featmix preview`: a sentence for the title; whether `at_layer` keeps the features' scale.
    plot_note: ClassVar[str] = ""
    keeps_feature_scale: ClassVar[bool] = True

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        cls.key = cls.key or f"aug.{cls.__name__.lower()}"  # until it is registered

    def __post_init__(self) -> None:
        fields, hints = {each.name: each for each in dataclasses.fields(self)}, self.type_hints()
        for name in fields:
            check_type(self.path(name), getattr(self, name), hints[name])
        self.check()
        for name, reason in self.inactive().items():
            if getattr(self, name) != fields[name].default:
                raise FeatmixError(f"{self.path(name)} has no effect: {reason}. Leave it out.")

    def in_run(self, config: "Config") -> "Augmentation":
        """The form that it takes in a run of `featmix train`."""
        return self

    def draw(self, rng: np.random.Generator, shape: Sequence[int], progress: float) -> Draw:
        """All random values for inputs of `shape`, as CPU tensors of the same keys and shapes in
        every step. "on" says whether it applies: a bool for the batch, or one for each sample."""
        raise NotImplementedError

    def draw_layers(self, rng: np.random.Generator, size: int, layers: Sequence[Layer]) -> Draw:
        """The further values that depend on the method's layers, for a batch of `size`. With
        "acts", a bool for each layer, the pass skips the layers where it is false. "perms" are
        permutations (..., B) of the method's own, which partners that a caller gives replace."""
        return {}

    def check_model(self, model: nn.Module, images: Tensor, context: Context) -> None:
        """Refuse a model on which the method cannot run. The images may be blank."""

    def suited_settings(self, model: nn.Module, images: Tensor) -> dict[str, Any]:
        """Values for unset settings whose usual value fails on this model. They must lead to the
        same `layers`. Refuses a model on which training would have no meaning. It is called once,
        with the starting weights, and never for a stored run. The images may be blank."""
        return {}

    def widen_targets(self, targets: Tensor) -> Tensor:
        """Give targets the shape that the method needs. Called in both modes, applied or not."""
        return targets

    def apply(self, batch: Batch, context: Context) -> Batch:
        """Change pixels and targets, before the model runs."""
        return batch

    def layers(self, model: nn.Module) -> list[Layer]:
        """The layers whose outputs go through `at_layer`."""
        return []

    def find_layer(self, model: nn.Module, name: str, channels: str = "traced") -> Layer:
        """For `layers`: "stem", "stageN" or a module's path."""
        return find_layer(model, name, key=self.key, channels=channels)

    def at_layer(self, features: Tensor, layer: Layer, context: Context) -> Tensor:
        """Replace a layer's output. `features` is (B, C, ...), whatever the model's layout."""
        return features

    def create_weights(self, model: nn.Module) -> nn.Module | None:
        """The method's own parameters. The stack owns them, so the model's stay plain."""
        return None

    def acts_at_layer(self, draw: Draw, layer: Layer) -> bool:
        """For plots: whether it changes that layer's output when it is on."""
        return "acts" not in draw or bool(draw["acts"][layer.index])

    def plot(self, net: "Augmented", batch: Batch) -> list["Tile"]:
        """Tiles for `featmix preview`, as many for each sample, in the batch's order. A sample's
        partner is the next one. By default, the preview shows a layer before and after."""
        return []

    def plot_region(self, batch: Batch, draw: Draw, perm: Tensor) -> Tensor | None:
        """The pixels (B, H, W) that `featmix preview` should outline in the network's input."""
        return None

    @classmethod
    def check_contract(cls) -> None:
        """Called when an outside class is registered."""
        if cls.draw is Augmentation.draw:
            raise FeatmixError(f"The method {cls.__name__} lacks draw(self, rng, shape, progress).")
        if not isinstance(cls.phase, Phase):
            raise FeatmixError(f"{cls.__name__}.phase must be a featmix.Phase, such as Phase.MIX.")
        if isinstance(cls.excludes, str):
            raise FeatmixError(f'{cls.__name__}.excludes must be a tuple: ("{cls.excludes}",).')
        if not isinstance(cls.needs, Set) or not cls.needs <= NEEDS:
            raise FeatmixError(f"{cls.__name__}.needs must be a set of {', '.join(sorted(NEEDS))}.")
