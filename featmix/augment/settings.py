"""What a method's settings declare, and the order in which methods apply. Imports no torch."""

from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from enum import IntEnum
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar

from featmix.errors import FeatmixError
from featmix.registry import METHODS, Component
from featmix.settings import setting

if TYPE_CHECKING:
    from featmix.training.run import Run

NORMS = ("pono", "instance", "layer", "group")
MIXING_PROBABILITY = "probability that a batch is mixed"
SITE_PROBABILITY = "probability that a site acts on a batch"
# A grid of pixels; one class for each sample; a network that may change at test time too.
NEEDS = frozenset({"grid", "labels", "eval_hooks"})


class Phase(IntEnum):
    """When a method applies, in a stack."""

    SALIENCY = 1  # mixes by masks or maps of the images, so it needs them unchanged
    ERASE = 2  # after mixing, it would hide pixels that the labels still count
    MIX = 3
    FEATURE = 4
    LABEL = 5


class MethodSettings(Component):
    # Methods apply in the order of (phase, order, name).
    phase: ClassVar[Phase] = Phase.MIX
    order: ClassVar[int] = 100
    # What the task must provide, of `NEEDS`.
    needs: ClassVar[Set[str]] = frozenset({"grid", "labels"})
    # The methods beside which this one has no meaning.
    excludes: ClassVar[tuple[str, ...]] = ()
    # Whether it is part of the network: its `at_layer` is called in evaluation too.
    acts_in_eval: ClassVar[bool] = False
    # Whether it pastes a region of the partner, which may cover what an earlier method pasted.
    pastes: ClassVar[bool] = False
    # The method that this one extends, through `wrap_run` alone: it acts on no batch itself.
    extends: ClassVar[str] = ""
    # By name, the revisions of its stages.
    stage_revisions: ClassVar[Mapping[str, int]] = {}
    # A tag and a sentence, with which tables mark its rows.
    table_remark: ClassVar[tuple[str, str] | None] = None

    @classmethod
    def method_name(cls) -> str:
        return cls.key.removeprefix("aug.")

    @classmethod
    def remarks_on(cls, settings: Mapping[str, Any]) -> list[tuple[str, str]]:
        """Like `table_remark`, for any row, from its settings by their dotted keys."""
        return []

    def wrap_run(self, run: "Run") -> "Run":
        """A run with the method's stages, head or extra data."""
        return run

    def image_folders(self) -> dict[str, str]:
        """By title, the folders of further images that `featmix data check` should read."""
        return {}


Method = TypeVar("Method", bound=MethodSettings)


def register_method(name: str) -> Callable[[type[Method]], type[Method]]:
    """Class decorator: makes a subclass of `Augmentation` the option `aug=NAME`."""
    return METHODS.decorator(name)


class SitesSettings(MethodSettings):
    """A method that acts at a list of layers."""

    sites: list[str] | None = None

    def check(self) -> None:
        super().check()
        if self.sites is not None and not 0 < len(set(self.sites)) == len(self.sites):
            raise FeatmixError(
                f"{self.path('sites')}={self.sites} must name at least one layer, and each once."
            )


class StatisticsSettings(SitesSettings):
    """A method that changes each channel's statistics at some layers, and keeps the labels."""

    phase = Phase.FEATURE
    needs = frozenset({"grid"})

    p: float = setting(0.5, SITE_PROBABILITY, minimum=0, maximum=1)


def place_setting(default: str | None) -> Any:
    meaning = "act on a residual block's output, or on its branch; null chooses by the depth"
    return setting(default, meaning, choices=("block", "branch"), neutral="block")


class PlaceSettings(MethodSettings):
    """A method that acts at each residual block."""

    place: str | None = place_setting(None)


def in_order(methods: Iterable[Method]) -> dict[str, Method]:
    """By name, in the order of application. Refuses a stack without a meaning."""
    listed = sorted(methods, key=lambda each: (each.phase, each.order, each.method_name()))
    names = [method.method_name() for method in listed]
    for name, method in zip(names, listed, strict=True):
        if names.count(name) > 1:
            raise FeatmixError(f"The augmentation {name} is listed twice. List it once.")
        for other in set(method.excludes).intersection(names):
            raise FeatmixError(f"{name} and {other} do not stack. Choose one of them.")
    return dict(zip(names, listed, strict=True))


def alternatives(methods: Mapping[str, MethodSettings], one_of: Sequence[str]) -> list[str]:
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


def pastes_twice(methods: Mapping[str, MethodSettings], one_of: Sequence[str]) -> bool:
    """Return True if two methods may paste into one batch."""
    pasting = {name for name, method in methods.items() if method.pastes}
    return len(pasting.difference(one_of)) + bool(pasting.intersection(one_of)) > 1


def stack_label(names: Iterable[str], one_of: Sequence[str] = ()) -> str:
    """Such as "a+b", or "a_or_b+c" where each batch gets one of a and b."""
    parts = ("_or_".join(one_of) if name in one_of else name for name in names)
    return "+".join(dict.fromkeys(parts)) or "none"
