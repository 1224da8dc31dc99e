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

MIXING_PROBABILITY = "The probability that a batch is mixed."
# A grid of pixels; one class for each sample; a network that may change at test time too.
NEEDS = frozenset({"grid", "labels", "eval_hooks"})

# One method's random values. "on" says if it applies: a bool for the batch, or one per sample.
Draw = dict[str, Tensor]


class Phase(IntEnum):
    """When a method applies in a stack.

    Attributes:
        SALIENCY: First come methods that mix by masks or maps of the unchanged images.
        ERASE: Erasing precedes mixing, or it would hide pixels that the labels still count.
        MIX: Methods that mix pixels.
        FEATURE: Methods that act at the model's layers.
        LABEL: Methods that change only the targets.
    """

    SALIENCY = 1
    ERASE = 2
    MIX = 3
    FEATURE = 4
    LABEL = 5


@dataclasses.dataclass
class Context:
    """What a method's hooks may use in one step.

    All tensors are on the images' device.

    Attributes:
        draw: The values from `Augmentation.draw`. It is empty in evaluation.
        perm: (B,). The partner of sample i is `perm[i]`.
        weights: The module that `create_weights` returned.
        model: The model without any method, for further training passes.
        predict: Returns the logits of images in evaluation mode.
        input_gradient: Returns the gradient of a batch's mean cross-entropy with respect to its
            images. Like `predict`, it changes no weight, gradient or statistic.
        unnormalize: Turns the network's input back into pixels from 0 to 1.
        padding: For sequences, (B, T) bool, true beyond a sample's end. Otherwise None.
        logits: The logits of the training pass, once it has run.
        taps: That pass's outputs at the layers of `Augmentation.taps`, in the model's layout.
        saved: A dict in which a hook leaves tensors for later hooks of the same pass.
    """

    draw: Draw
    perm: Tensor
    weights: Any
    model: nn.Module
    predict: Callable[[Tensor], Tensor]
    input_gradient: Callable[[Batch], Tensor]
    unnormalize: Callable[[Tensor], Tensor]
    padding: Tensor | None = None
    logits: Any = None
    taps: list[Tensor] = dataclasses.field(default_factory=list)
    saved: dict[str, Any] = dataclasses.field(default_factory=dict)

    def acts_at(self, layer: Layer) -> Tensor:
        return self.draw["on"] & self.draw["acts"][layer.index]


class Augmentation(Component):
    """The base class of all methods.

    A subclass's annotated fields are its settings (see `setting`). It must define `draw`, and may
    define any other hook. It keeps all state in the module from `create_weights`.

    A CUDA graph runs `apply`, `at_layer`, `after_forward` and `losses` in every step. So these
    hooks use fixed shapes and read nothing back from the device. Where `draw["on"]` is false, they
    return their input's exact values and losses of 0. Write `torch.where(on, ...)`, not `if on`.

    Attributes:
        phase: A stack is sorted by `Phase`, then by `order`, then by name.
        order: By default, a method follows featmix's own methods of its phase.
        needs: What the task must provide: "grid" (pixels), "labels" (one class per sample) or
            "eval_hooks" (a network that may change at test time).
        excludes: The names of the methods that this one cannot be stacked with.
        acts_in_eval: If true, `at_layer` also runs in evaluation, with an empty draw.
        needs_partner: If true, the method is off for a batch of one.
        keeps_target_sums: False if a sample's target may no longer sum to 1.
        capturable: False if a hook reads values back from the device. The run then uses no CUDA
            graph, and skips the hooks when the method is off.
        reads_network: True if its mixes depend on what the network has learned. The preview of an
            untrained network then says so.
    """

    phase: ClassVar[Phase] = Phase.MIX
    order: ClassVar[int] = 100
    needs: ClassVar[Set[str]] = frozenset({"grid", "labels"})
    excludes: ClassVar[tuple[str, ...]] = ()
    acts_in_eval: ClassVar[bool] = False
    # True if it pastes a region of the partner, which may cover what an earlier method pasted.
    pastes: ClassVar[bool] = False
    needs_partner: ClassVar[bool] = True
    keeps_target_sums: ClassVar[bool] = True
    # A method that needs classes is refused where the targets' columns are the batch's samples.
    needs_classes: ClassVar[bool] = False
    capturable: ClassVar[bool] = True
    # For `featmix preview`: a sentence for the title; whether `at_layer` keeps the features' scale.
    plot_note: ClassVar[str] = ""
    keeps_feature_scale: ClassVar[bool] = True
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
        """Return all of a step's random values, as CPU tensors.

        The dict has the same keys and shapes in every step. Its entry "on" says whether the method
        applies, as one bool for the batch or one for each sample.

        Args:
            rng: The only source of randomness that the method may use.
            shape: The shape of the batch's inputs.
            progress: The fraction of the run that is done, from 0 to 1.
        """
        raise NotImplementedError

    def draw_layers(self, rng: np.random.Generator, size: int, layers: Sequence[Layer]) -> Draw:
        """Further random values that depend on the method's layers, for a batch of `size`.

        "acts" is a bool for each layer; the pass skips the layers where it is false. "perms" are
        the method's own permutations (..., B); partners that a caller gives replace them.
        """
        return {}

    def check_model(self, model: nn.Module, images: Tensor, context: Context) -> None:
        """Raise `FeatmixError` for an unsuitable model.

        Args:
            model: The model without any method.
            images: Two inputs, which may be blank.
            context: The method's context for those inputs.
        """

    def suited_settings(self, model: nn.Module, images: Tensor) -> dict[str, Any]:
        """Return defaults that must differ for this model.

        Return values only for unset settings, and only such as lead to the same `layers`. Refuse a
        model on which training would have no meaning. This is called once, with the starting
        weights, and never for a stored run. The run's hash holds the result.
        """
        return {}

    def widen_targets(self, targets: Tensor) -> Tensor:
        """Give targets the shape that the method needs. Called in both modes, applied or not."""
        return targets

    def apply(self, batch: Batch, context: Context) -> Batch:
        """Change images and targets before the model runs.

        Args:
            batch: The batch so far. Return a copy from `with_images`, `with_partners`,
                `with_pasted`, `with_targets` or `map_targets`.
            context: This step's draw and partners.
        """
        return batch

    def layers(self, model: nn.Module) -> list[Layer]:
        """List the layers for `at_layer`. Get each from `find_layer`."""
        return []

    def find_layer(self, model: nn.Module, name: str, channels: str = "traced") -> Layer:
        """Look up a `Layer` by name.

        Args:
            model: The model that `layers` or `taps` received.
            name: "stem", "stageN" or a path from `model.named_modules()`.
            channels: "first" or "last" names the channel axis. By default, featmix finds the axis
                by following it through a forward pass.
        """
        return find_layer(model, name, key=self.key, channels=channels)

    def at_layer(self, features: Tensor, layer: Layer, context: Context) -> Tensor:
        """Return a layer's new output.

        Args:
            features: The layer's output as (B, C, ...), whatever the model's layout.
            layer: One of the method's `layers`.
            context: This step's draw and partners.
        """
        return features

    def create_weights(self, model: nn.Module) -> nn.Module | None:
        """Return a module of the method's own parameters.

        The module is trained and saved beside the model, and hooks find it in `context.weights`. A
        part that is returned in `eval()` mode and has nothing to learn, such as a teacher, stays in
        that mode.
        """
        return None

    def param_groups(self, weights: Any) -> list[dict[str, Any]]:
        """Return optimiser groups for the method's parameters. Each has "lr" or "lr_scale"."""
        return []

    def taps(self, model: nn.Module) -> list[Layer]:
        """List the layers whose outputs become `context.taps`. Their order is kept."""
        return []

    def after_forward(self, batch: Batch, context: Context) -> Batch:
        """Change the targets once the logits are known. `context.taps` is known too."""
        return batch

    def losses(self, batch: Batch, context: Context) -> dict[str, Tensor]:
        """Return a dict of further losses.

        Each is a scalar that is added to the task's loss and logged under its key. `batch` has the
        final images and targets.
        """
        return {}

    def after_step(self, weights: Any, model: nn.Module, progress: float) -> None:
        """Update `weights` after each optimiser step.

        This runs without gradients, and outside any CUDA graph.

        Args:
            weights: The module from `create_weights`. Keep all state in its parameters and buffers,
                so that a run can resume.
            model: The model without any method.
            progress: The fraction of the run that is done.
        """

    @classmethod
    def has_hook(cls, hook: str) -> bool:
        return getattr(cls, hook) is not getattr(Augmentation, hook)

    def acts_at_layer(self, draw: Draw, layer: Layer) -> bool:
        """For plots: return True if the method changes that layer's output when it is on."""
        return "acts" not in draw or bool(draw["acts"][layer.index])

    def plot(self, net: Any, batch: Batch) -> list[Tile]:
        """Return `Tile`s for `featmix preview`.

        Return equally many for each sample, in the batch's order. Without tiles, the preview shows
        a hooked layer before and after the method.

        Args:
            net: The `Augmented` network.
            batch: The samples. Each sample's partner is the next sample.
        """
        return []

    def plot_region(self, batch: Batch, draw: Draw, perm: Tensor) -> Tensor | None:
        """Return the pixels that the preview outlines. The result is (B, H, W), or None."""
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
    """Make an `Augmentation` subclass the option `aug=NAME`.

    Args:
        name: A new name, of lower-case letters, digits and underscores.
    """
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
