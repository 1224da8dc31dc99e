"""The base class of all methods, and the order in which methods apply."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from enum import IntEnum
from typing import Any, ClassVar, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from featmix.augment.batch import Batch
from featmix.augment.layers import Layer, find_layer
from featmix.augment.tiles import Tile
from featmix.errors import FeatmixError
from featmix.registry import METHODS, Component
from featmix.settings import validated

MIXING_PROBABILITY = "probability that a batch is mixed"
# A grid of pixels; one class for each sample; a network that may change at test time too.
NEEDS = frozenset({"grid", "labels", "eval_hooks"})

# One method's random values. "on" says if it applies: a bool for the batch, or one per sample.
Draw = dict[str, Tensor]


class Phase(IntEnum):
    """When a method applies, in a stack of several."""

    SALIENCY = 1  # It mixes by masks or maps of the images, so it needs them unchanged.
    ERASE = 2  # After mixing, it would hide pixels that the labels still count.
    MIX = 3
    FEATURE = 4
    LABEL = 5


@dataclasses.dataclass
class Context:
    """What a method may use in one step. Tensors are on the images' device."""

    draw: Draw  # empty in evaluation
    perm: Tensor  # (B,): the partner of sample i is perm[i]
    weights: Any  # what `create_weights` returned
    # The model without any method, for further training passes.
    model: nn.Module
    # The logits of the network as it is evaluated, and the gradient of their mean cross-entropy
    # with respect to `batch.images`. Neither changes a weight, a gradient or a statistic.
    predict: Callable[[Tensor], Tensor]
    input_gradient: Callable[[Batch], Tensor]
    # From the network's input back to pixels between 0 and 1.
    unnormalize: Callable[[Tensor], Tensor]
    padding: Tensor | None = None  # (B, T) bool, for sequences: true beyond a sample's end
    # After the training pass: its logits, and the outputs of the layers in `taps`.
    logits: Any = None
    taps: list[Tensor] = dataclasses.field(default_factory=list)
    # A hook can leave tensors here for the method's later hooks in the same pass.
    saved: dict[str, Any] = dataclasses.field(default_factory=dict)

    def acts_at(self, layer: Layer) -> Tensor:
        return self.draw["on"] & self.draw["acts"][layer.index]


class Augmentation(Component):
    """A method is settings and pure functions; it holds no state.

    `draw` runs on the host. `apply` and `at_layer` work on tensors of fixed shape, read nothing
    back from the device, and return their input's values exactly where `draw["on"]` is false.
    """

    # Methods apply in the order of (phase, order, name).
    phase: ClassVar[Phase] = Phase.MIX
    order: ClassVar[int] = 100
    # What the task must provide, of `NEEDS`.
    needs: ClassVar[Set[str]] = frozenset({"grid", "labels"})
    # The names of the methods that this one cannot be stacked with.
    excludes: ClassVar[tuple[str, ...]] = ()
    # True for a part of the network, whose `at_layer` is called in evaluation too.
    acts_in_eval: ClassVar[bool] = False
    # True if it pastes a region of the partner, which may cover what an earlier method pasted.
    pastes: ClassVar[bool] = False
    # A method that needs a partner is off for a batch of one.
    needs_partner: ClassVar[bool] = True
    # False if a sample's target weights may no longer sum to 1.
    keeps_target_sums: ClassVar[bool] = True
    # A method that needs classes is refused where the targets' columns are the batch's samples.
    needs_classes: ClassVar[bool] = False
    # False if it reads values back from the device, as a solver on the host does. The run then
    # uses no CUDA graph.
    capturable: ClassVar[bool] = True
    # For `featmix preview`: a sentence for the title; whether `at_layer` keeps the features' scale.
    plot_note: ClassVar[str] = ""
    keeps_feature_scale: ClassVar[bool] = True
    # True if its mixes depend on what the network has learned. The preview then says so.
    reads_network: ClassVar[bool] = False
    # The name of the method that this one extends. Such a method acts on no batch itself.
    extends: ClassVar[str] = ""
    # By name, the revisions of its stages.
    stage_revisions: ClassVar[Mapping[str, int]] = {}

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        cls.key = cls.key or f"aug.{cls.__name__.lower()}"  # until it is registered

    def __post_init__(self) -> None:
        fields, hints = {field.name: field for field in dataclasses.fields(self)}, self.type_hints()
        for name in fields:
            validated(self.path(name), getattr(self, name), hints[name])
        self.check()
        for name, reason in self.inactive().items():
            if getattr(self, name) != fields[name].default:
                raise FeatmixError(f"{self.path(name)} has no effect: {reason}. Leave it out.")

    @classmethod
    def method_name(cls) -> str:
        return cls.key.removeprefix("aug.")

    def image_folders(self) -> dict[str, str]:
        """By title, the folders of further images that `featmix data check` should read."""
        return {}

    def draw(self, rng: np.random.Generator, shape: Sequence[int], progress: float) -> Draw:
        """All random values for inputs of `shape`, as CPU tensors of the same keys and shapes in
        every step. "on" says whether it applies: a bool for the batch, or one for each sample."""
        raise NotImplementedError

    def draw_layers(self, rng: np.random.Generator, size: int, layers: Sequence[Layer]) -> Draw:
        """Further random values that depend on the method's layers, for a batch of `size`.

        "acts" is a bool for each layer; the pass skips the layers where it is false. "perms" are
        the method's own permutations (..., B); partners that a caller gives replace them.
        """
        return {}

    def check_model(self, model: nn.Module, images: Tensor, context: Context) -> None:
        """Refuse a model on which the method cannot run. The images may be blank."""

    def suited_settings(self, model: nn.Module, images: Tensor) -> dict[str, Any]:
        """Return values for unset settings whose usual value fails on this model.

        They must lead to the same `layers`. Refuse a model on which training would have no
        meaning. This is called once, with the starting weights, and never for a stored run.
        """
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
        """Find a layer for `layers` by its name: "stem", "stageN" or a module's path."""
        return find_layer(model, name, key=self.key, channels=channels)

    def at_layer(self, features: Tensor, layer: Layer, context: Context) -> Tensor:
        """Replace a layer's output. `features` is (B, C, ...), whatever the model's layout."""
        return features

    def create_weights(self, model: nn.Module) -> nn.Module | None:
        """The method's own parameters. `Augmented` holds them, so the model's stay plain."""
        return None

    def param_groups(self, weights: Any) -> list[dict[str, Any]]:
        """Optimiser groups, with "lr" or "lr_scale", for parameters of `create_weights`."""
        return []

    def taps(self, model: nn.Module) -> list[Layer]:
        """The layers whose outputs in the training pass become `context.taps`."""
        return []

    def after_forward(self, batch: Batch, context: Context) -> Batch:
        """Change the targets, once `context.logits` and `context.taps` are known."""
        return batch

    def losses(self, batch: Batch, context: Context) -> dict[str, Tensor]:
        """Scalars that are added to the task's loss, and logged under their names."""
        return {}

    def after_step(self, weights: Any, model: nn.Module, progress: float) -> None:
        """Update `weights` after each optimiser step. It runs without gradients."""

    @classmethod
    def has_hook(cls, hook: str) -> bool:
        return getattr(cls, hook) is not getattr(Augmentation, hook)

    def acts_at_layer(self, draw: Draw, layer: Layer) -> bool:
        """For plots: return True if the method changes that layer's output when it is on."""
        return "acts" not in draw or bool(draw["acts"][layer.index])

    def plot(self, net: Any, batch: Batch) -> list[Tile]:
        """Tiles for `featmix preview`, equally many for each sample, in the batch's order.

        `net` is the `Augmented`, and a sample's partner is the next sample. Without tiles, the
        preview shows a layer before and after the method.
        """
        return []

    def plot_region(self, batch: Batch, draw: Draw, perm: Tensor) -> Tensor | None:
        """The pixels (B, H, W) that `featmix preview` should outline in the network's input."""
        return None

    @classmethod
    def check_contract(cls) -> None:
        if cls.draw is Augmentation.draw:
            raise FeatmixError(f"The method {cls.__name__} lacks draw(self, rng, shape, progress).")
        if not isinstance(cls.phase, Phase):
            raise FeatmixError(f"{cls.__name__}.phase must be a featmix.Phase, such as Phase.MIX.")
        if isinstance(cls.excludes, str):
            raise FeatmixError(f'{cls.__name__}.excludes must be a tuple: ("{cls.excludes}",).')
        if not isinstance(cls.needs, Set) or not cls.needs <= NEEDS:
            raise FeatmixError(f"{cls.__name__}.needs must be a set of {', '.join(sorted(NEEDS))}.")


Method = TypeVar("Method", bound=Augmentation)


def register_method(name: str) -> Callable[[type[Method]], type[Method]]:
    """Class decorator: makes a subclass of `Augmentation` the option `aug=NAME`."""
    return METHODS.decorator(name)


def bernoulli(rng: np.random.Generator, p: float) -> Tensor:
    return torch.tensor(bool(rng.random() < p))


def in_order(methods: Iterable[Augmentation]) -> dict[str, Augmentation]:
    """The methods by name, in the order of application. Refuses a stack without a meaning."""
    listed = sorted(methods, key=lambda method: (method.phase, method.order, method.method_name()))
    names = [method.method_name() for method in listed]
    for name, method in zip(names, listed, strict=True):
        if names.count(name) > 1:
            raise FeatmixError(f"The augmentation {name} is listed twice. List it once.")
        if excluded := set(method.excludes).intersection(names):
            raise FeatmixError(f"{name} and {min(excluded)} do not stack. Choose one of them.")
    return dict(zip(names, listed, strict=True))


def alternatives(methods: Mapping[str, Augmentation], one_of: Sequence[str]) -> list[str]:
    """The names in `one_of`, in the order of `methods`. Refuses a choice without a meaning."""
    names = [name for name in methods if name in one_of]
    if len(names) != len(one_of) or len(names) == 1:
        raise FeatmixError(
            f"one_of={one_of!r} must name two or more of these, each once: {', '.join(methods)}."
        )
    for name in names:
        if methods[name].acts_in_eval:
            raise FeatmixError(f"{name} is part of the network, so one_of cannot leave it out.")
    return names


def pastes_twice(methods: Mapping[str, Augmentation], one_of: Sequence[str]) -> bool:
    """Return True if two methods may paste into one batch."""
    pasting = {name for name, method in methods.items() if method.pastes}
    return len(pasting.difference(one_of)) + bool(pasting.intersection(one_of)) > 1
