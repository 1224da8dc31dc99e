"""Each method's settings, and the order in which methods apply. No torch."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import ClassVar

from featmix.errors import FeatmixError, did_you_mean
from featmix.settings import Settings, setting

NORMS = ("pono", "instance", "layer", "group")
_COIN = "chance that a batch is mixed"


@dataclass(kw_only=True)
class MethodSettings(Settings):
    # Part of a run's hash. Raise it when a correction changes the method's results.
    revision: ClassVar[int] = 1
    # The methods beside which this one has no meaning.
    excludes: ClassVar[tuple[str, ...]] = ()
    # Whether it is part of the network: its `at_layer` is called in evaluation too.
    acts_in_eval: ClassVar[bool] = False
    # The file in featmix/augment that holds the method, where it has another name.
    module: ClassVar[str] = ""

    @classmethod
    def method_name(cls) -> str:
        return cls.key.removeprefix("aug.")


@dataclass(kw_only=True)
class AttributeMixSettings(MethodSettings):
    key: ClassVar[str] = "aug.attribute_mix"
    revision: ClassVar[int] = 1

    # Masks are stored as uint8.
    k: int = setting(3, "attributes of each class", minimum=1, maximum=255)
    alpha: float = setting(1.0, "each sample's λ is drawn from Beta(α, α)", above=0)
    decay: str = setting(
        "cosine", "how the chance of mixing falls over the run", choices=("cosine", "none")
    )
    labels: str = setting(
        "all", "mix all k labels, or only the blended attribute's", choices=("all", "slot")
    )
    erased: float = setting(
        0.25,
        "share of the samples that are shown erased and unmixed, which keeps the k maps apart",
        minimum=0,
        maximum=1,
    )
    mix: bool = setting(True, "false trains the attribute head without mixing: the fair control")

    def inactive(self) -> dict[str, str]:
        inactive = {}
        if not self.mix:
            inactive = dict.fromkeys(("alpha", "decay", "labels"), f"{self.path('mix')} is false")
        if self.k == 1:
            inactive |= dict.fromkeys(("labels", "erased"), "it needs more than one attribute")
        return inactive


@dataclass(kw_only=True)
class SnapMixSettings(MethodSettings):
    key: ClassVar[str] = "aug.snapmix"
    revision: ClassVar[int] = 1
    excludes: ClassVar[tuple[str, ...]] = ("attribute_mix",)

    alpha: float = setting(5.0, "each box's area is drawn from Beta(α, α)", above=0)
    p: float = setting(1.0, _COIN, minimum=0, maximum=1)


@dataclass(kw_only=True)
class CutoutSettings(MethodSettings):
    key: ClassVar[str] = "aug.cutout"
    revision: ClassVar[int] = 1

    size: int | None = setting(
        None, "side of the square in pixels; null is half the image's shorter side", minimum=1
    )
    p: float = setting(1.0, "chance that a batch gets its squares", minimum=0, maximum=1)


@dataclass(kw_only=True)
class MixupSettings(MethodSettings):
    key: ClassVar[str] = "aug.mixup"
    revision: ClassVar[int] = 1

    alpha: float = setting(1.0, "a sample's own share is drawn from Beta(α, α)", above=0)
    p: float = setting(1.0, _COIN, minimum=0, maximum=1)


@dataclass(kw_only=True)
class CutMixSettings(MethodSettings):
    key: ClassVar[str] = "aug.cutmix"
    revision: ClassVar[int] = 1

    alpha: float = setting(1.0, "the kept area is drawn from Beta(α, α)", above=0)
    p: float = setting(0.5, _COIN, minimum=0, maximum=1)


@dataclass(kw_only=True)
class SitesSettings(MethodSettings):
    """A method that acts at a list of layers."""

    sites: list[str] | None = None

    def check(self) -> None:
        super().check()
        if self.sites is not None and not 0 < len(set(self.sites)) == len(self.sites):
            raise FeatmixError(
                f"{self.path('sites')}={self.sites} must name at least one layer, and each once."
            )


@dataclass(kw_only=True)
class ManifoldMixupSettings(SitesSettings):
    key: ClassVar[str] = "aug.manifold_mixup"
    revision: ClassVar[int] = 1

    sites: list[str] | None = setting(
        None, "where a batch may be mixed: input, or layers; null is the input and every stage"
    )
    alpha: float = setting(1.0, "a sample's own share is drawn from Beta(α, α)", above=0)
    p: float = setting(1.0, _COIN, minimum=0, maximum=1)


@dataclass(kw_only=True)
class KeptMomentsSettings(MethodSettings):
    key: ClassVar[str] = "aug.moments"
    revision: ClassVar[int] = 1
    acts_in_eval: ClassVar[bool] = True
    excludes: ClassVar[tuple[str, ...]] = ("moex",)
    module: ClassVar[str] = "kept_moments"

    keep: str = setting(
        "moments",
        "what the rest of the network sees of the layer's features, also in evaluation",
        choices=("random", "moments", "normalised", "both"),
    )
    layer: str = setting("stem", "where the features are split: stem, stageN or a module path")

    def inactive(self) -> dict[str, str]:
        unchanged = f"{self.path('keep')}=both leaves the features as they are"
        return {"layer": unchanged} if self.keep == "both" else {}


@dataclass(kw_only=True)
class DropBlockSettings(SitesSettings):
    key: ClassVar[str] = "aug.dropblock"
    revision: ClassVar[int] = 1

    sites: list[str] | None = setting(None, "the layers that lose squares; null: the last 2 stages")
    rate: float = setting(0.1, "share of a map that the squares would cover", minimum=0, below=1)
    size: int = setting(4, "side of a square, in positions of the map", minimum=1)


@dataclass(kw_only=True)
class StochasticDepthSettings(MethodSettings):
    key: ClassVar[str] = "aug.stochastic_depth"
    revision: ClassVar[int] = 1

    rate: float = setting(0.25, "chance that the last block is dropped", minimum=0, below=1)
    per: str = setting("batch", "what a block is dropped for", choices=("batch", "sample"))


@dataclass(kw_only=True)
class ShakeDropSettings(MethodSettings):
    key: ClassVar[str] = "aug.shakedrop"
    revision: ClassVar[int] = 1
    acts_in_eval: ClassVar[bool] = True

    rate: float = setting(0.5, "chance that the last block is perturbed", minimum=0, maximum=1)


@dataclass(kw_only=True)
class PlaceSettings(MethodSettings):
    """A method that acts at each residual block."""

    place: str = setting(
        "block",
        "act on a residual block's output, or on its branch before the shortcut is added",
        choices=("block", "branch"),
        neutral="block",
    )


@dataclass(kw_only=True)
class CrossNormSettings(PlaceSettings):
    key: ClassVar[str] = "aug.crossnorm"
    revision: ClassVar[int] = 1

    mode: str = setting(
        "both",
        "which side is cropped to a box; channels swaps moments within each image",
        choices=("neither", "style", "content", "both", "channels"),
    )
    p: float = setting(0.25, "chance that a batch has acting units", minimum=0, maximum=1)
    units: int = setting(2, "residual blocks, drawn each batch, at which it acts", minimum=1)


@dataclass(kw_only=True)
class SelfNormSettings(PlaceSettings):
    key: ClassVar[str] = "aug.selfnorm"
    revision: ClassVar[int] = 1
    acts_in_eval: ClassVar[bool] = True


@dataclass(kw_only=True)
class MoExSettings(MethodSettings):
    key: ClassVar[str] = "aug.moex"
    revision: ClassVar[int] = 1

    p: float = setting(0.5, _COIN, minimum=0, maximum=1)
    lam: float = setting(0.9, "λ, the weight of a sample's own label", minimum=0, maximum=1)
    layer: str = setting("stem", "where moments are exchanged: stem, stageN or a module path")
    norm: str = setting("pono", "the axes that moments are taken over", choices=NORMS)
    groups: int = setting(1, "channel groups, for the norms pono and group", minimum=1)
    positive_only: bool = setting(False, "take moments over the entries above zero only")
    exchange: str = setting(
        "both",
        "the moments to exchange; none only mixes the labels",
        choices=("both", "mean", "std", "none"),
    )
    channels: str = setting(
        "auto",
        "the channel axis of the layer's output, where featmix cannot trace it",
        choices=("auto", "first", "last"),
    )

    def inactive(self) -> dict[str, str]:
        if self.exchange == "none":
            unused = ("layer", "norm", "groups", "positive_only", "channels")
            return dict.fromkeys(unused, f"{self.path('exchange')}=none takes no moments")
        inactive = {}
        if self.norm in ("instance", "layer"):
            inactive["groups"] = f"{self.path('norm')}={self.norm} has no groups; pono and group do"
        if self.norm == "layer":
            inactive["channels"] = f"{self.path('norm')}=layer treats all axes alike"
        return inactive


@dataclass(kw_only=True)
class LabelSmoothingSettings(MethodSettings):
    key: ClassVar[str] = "aug.label_smoothing"
    revision: ClassVar[int] = 1

    epsilon: float = setting(0.1, "ε, the weight spread over all classes", minimum=0, below=1)


# In the order of application: pixels, features, labels. Cutout precedes the methods that mix, or
# its square would hide part of a pasted box whose label weight still counts it.
METHODS: dict[str, type[MethodSettings]] = {
    "attribute_mix": AttributeMixSettings,
    "snapmix": SnapMixSettings,
    "cutout": CutoutSettings,
    "mixup": MixupSettings,
    "cutmix": CutMixSettings,
    "manifold_mixup": ManifoldMixupSettings,
    "moments": KeptMomentsSettings,
    "dropblock": DropBlockSettings,
    "stochastic_depth": StochasticDepthSettings,
    "shakedrop": ShakeDropSettings,
    "crossnorm": CrossNormSettings,
    "selfnorm": SelfNormSettings,
    "moex": MoExSettings,
    "label_smoothing": LabelSmoothingSettings,
}


def check_stack(names: Iterable[str]) -> list[str]:
    """Refuse a stack without a meaning. Returns its names in the order of application."""
    listed = list(names)
    for name in listed:
        if name not in METHODS:
            raise FeatmixError(
                f"There is no augmentation {name!r}.{did_you_mean(name, METHODS)} "
                f"The methods are {', '.join(METHODS)}."
            )
        if listed.count(name) > 1:
            raise FeatmixError(f"The augmentation {name} is listed twice. List it once.")
        for other in METHODS[name].excludes:
            if other in listed:
                raise FeatmixError(f"{name} and {other} do not stack. Choose one of them.")
    return [name for name in METHODS if name in listed]
