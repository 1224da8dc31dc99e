"""The base class of all methods. A method is settings and pure functions; it holds no state."""

import dataclasses
from collections.abc import Callable, Sequence
from functools import cache
from importlib import import_module
from typing import Any, ClassVar

import numpy as np
from torch import Tensor, nn

from featmix.augment.batch import Batch
from featmix.augment.layers import Layer
from featmix.augment.plan import Draw
from featmix.augment.settings import METHODS, MethodSettings, check_stack
from featmix.console import warn
from featmix.errors import FeatmixError
from featmix.settings import Settings


@dataclasses.dataclass(frozen=True)
class Context:
    """What a method may use in one step. Tensors are on the images' device."""

    draw: Draw  # empty in evaluation
    perm: Tensor
    predict: Callable[[Tensor], Tensor]  # the network as it is evaluated; changes no state
    weights: nn.Module | None  # what `create_weights` returned

    def acts_at(self, layer: Layer) -> Tensor:
        return self.draw["on"] & self.draw["acts"][layer.index]


@dataclasses.dataclass(kw_only=True)
class Augmentation(MethodSettings):
    """`draw` runs on the host. `apply` and `at_layer` are pure and of fixed shape, read nothing
    back from the device, and return their input's values exactly where `draw["on"]` is false."""

    # Such a method's coin is off for a batch of one.
    needs_partner: ClassVar[bool] = True

    def __post_init__(self) -> None:
        fields = {field.name: field for field in dataclasses.fields(self)}
        for name, field in fields.items():
            value = getattr(self, name)
            if not _is_of_type(value, field.type):
                expected = getattr(field.type, "__name__", field.type)
                raise FeatmixError(f"{self.path(name)}={value!r} must be of type {expected}.")
        self.check()
        for name, reason in self.inactive().items():
            if getattr(self, name) != fields[name].default:
                raise FeatmixError(f"{self.path(name)} has no effect: {reason}. Leave it out.")

    def draw(self, rng: np.random.Generator, shape: Sequence[int], progress: float) -> Draw:
        """All random values for inputs of `shape`, drawn whether or not the coin is on."""
        raise NotImplementedError

    def draw_layers(self, rng: np.random.Generator, size: int, layers: Sequence[Layer]) -> Draw:
        """The further values that depend on the method's layers, for a batch of `size`. With
        "acts", a bool for each layer, the pass skips the layers where it is false."""
        return {}

    def check_model(self, model: nn.Module, images: Tensor, context: Context) -> None:
        """Refuse, or warn of, a model that does not suit the method. The images may be blank."""

    def widen_targets(self, targets: Tensor) -> Tensor:
        """Give targets the shape that the method needs. Called whatever the coin and the mode."""
        return targets

    def apply(self, batch: Batch, context: Context) -> Batch:
        """Change pixels and targets, before the model runs."""
        return batch

    def layers(self, model: nn.Module) -> list[Layer]:
        """The layers whose outputs go through `at_layer`."""
        return []

    def at_layer(self, features: Tensor, layer: Layer, context: Context) -> Tensor:
        """Replace a layer's output. `features` is (B, C, ...), whatever the model's layout."""
        return features

    def create_weights(self, model: nn.Module) -> nn.Module | None:
        """The method's own parameters. The stack owns them, so the model's stay plain."""
        return None


@cache
def warn_once(message: str) -> None:
    """For `check_model`: one command builds its network several times."""
    warn(message)


def _is_of_type(value: Any, kind: Any) -> bool:
    if kind == list[str] | None:
        is_list = isinstance(value, list) and all(isinstance(entry, str) for entry in value)
        return value is None or is_list
    return isinstance(value, int | float if kind is float else kind)


def from_settings(name: str, settings: Settings) -> Augmentation:
    """The method called `name`. Idle options are dropped: a sweep sets them for all jobs."""
    check_stack([name])
    module = METHODS[name].module or name
    (method,) = (
        member
        for member in vars(import_module(f"featmix.augment.{module}")).values()
        if isinstance(member, type)
        and issubclass(member, Augmentation)
        and issubclass(member, METHODS[name])
    )
    inactive = settings.inactive()
    return method(**{key: value for key, value, _ in settings.entries() if key not in inactive})
