"""Find `stem`, `stageN` or a module path in a model that knows nothing of featmix."""

import re
from dataclasses import dataclass

from torch import nn

from featmix.errors import FeatmixError, did_you_mean

MAX_PATHS_LISTED = 30

# Patterns of (stem, stage ends). They go before timm's feature_info, which puts the stem of a
# ResNet or DenseNet ahead of the max-pool; the MoEx authors exchange behind it.
_FAMILIES = (
    (r"maxpool", r"layer\d+"),
    (r"features[._]pool0", r"features[._]denseblock\d+"),
    (r"conv_proj", r"encoder\.layers\.encoder_layer_\d+"),
)
# These number their parts, so only the class tells them from any other Sequential.
_NUMBERED_CLASSES = {
    "torchvision.models.convnext.ConvNeXt",
    "torchvision.models.swin_transformer.SwinTransformer",
}
_NUMBERED_FAMILY = (r"features\.0", r"features\.\d*[13579]")


@dataclass(frozen=True)
class Layer:
    """A module at which a method acts.

    `Augmentation.find_layer` makes one. Its `path` leads from the model's root, `name` is what the
    user gave, and `index` is its position among the method's layers.
    """

    path: str  # from the model's root
    name: str  # as the user gave it
    key: str  # the method's config key, for messages
    channels: str = "auto"  # first, last, traced; auto is traced, with a setting to fall back on
    option: str | None = "layer"  # the setting that named it; None where the method chose it
    index: int = 0  # among the method's layers
    depth: float = 1.0  # n / N, for residual block n of N
    width: int = 0  # a residual block's channels
    twins: tuple[str, ...] = ()  # the same layer's paths in the model's other backbones

    def error(self, reason: str) -> FeatmixError:
        if self.option is None:
            return FeatmixError(f"{self.key}, at {self.path}: {reason}")
        alias = "" if self.name == self.path else f" ({self.path})"
        return FeatmixError(f"{self.key}.{self.option}={self.name}{alias}: {reason}")


def find_layer(
    model: nn.Module, name: str, *, key: str, channels: str = "auto", option: str = "layer"
) -> Layer:
    return find_sites(model, [name], key=key, channels=channels, option=option)[0]


def find_sites(
    model: nn.Module, names: list[str], *, key: str, channels: str, option: str = "sites"
) -> list[Layer]:
    """The layers that a method's setting `option` names."""
    known, prefixes, layers = layer_names(model), _backbones(model), []
    for index, name in enumerate(names):
        paths = [known[name]] if name in known else [known.get(p + name, "") for p in prefixes]
        if not paths or not all(paths):
            raise FeatmixError(
                f"{key}.{option}={name} is not a layer of this model.{did_you_mean(name, known)}\n"
                f"{describe_layers(model)}"
            )
        layers.append(Layer(paths[0], name, key, channels, option, index, twins=tuple(paths[1:])))
    return layers


def first_backbone(model: nn.Module) -> nn.Module:
    """The first network of a known family in the model; without one, the model itself."""
    return next(iter(_backbones(model).values()), model)


def stage_names(model: nn.Module, key: str) -> list[str]:
    stages = [name for name in _sites(first_backbone(model)) if name != "stem"]
    if not stages:
        raise FeatmixError(
            f"featmix does not know this model's stages. Name the layers in {key}.sites.\n"
            f"{describe_layers(model)}"
        )
    return stages


def layer_names(model: nn.Module) -> dict[str, str]:
    """Every name that a layer goes by, with its path. A real path wins over an alias."""
    names = _aliases(model)
    backbones = _backbones(model)
    if len(backbones) == 1:
        ((prefix, backbone),) = backbones.items()
        names |= {path: prefix + path for path in _paths(backbone)}
    return names | {path: path for path in _paths(model)}


def describe_layers(model: nn.Module) -> str:
    """The aliases, and the outermost module paths."""
    paths = _paths(model)
    outermost = set(sorted(paths, key=lambda path: path.count("."))[:MAX_PATHS_LISTED])
    listed = ", ".join(path for path in paths if path in outermost) or "none"
    if len(paths) > len(outermost):
        listed += f" and {len(paths) - len(outermost)} more, as in model.named_modules()"
    aliases = ", ".join(_aliases(model))
    if aliases:
        return f"The layers are {aliases}, and the module paths {listed}."
    return f"The layers are the module paths {listed}."


def _paths(model: nn.Module) -> list[str]:
    return [path for path, _ in model.named_modules(remove_duplicate=False) if path]


def _aliases(model: nn.Module) -> dict[str, str]:
    """`stem` and `stageN`; `left.stem` and so on where the model holds several backbones."""
    backbones = _backbones(model)
    return {
        (prefix if len(backbones) > 1 else "") + alias: prefix + path
        for prefix, backbone in backbones.items()
        for alias, path in _sites(backbone).items()
    }


def _backbones(model: nn.Module, prefix: str = "") -> dict[str, nn.Module]:
    """The outermost networks of a known family, by the prefix of their paths."""
    if _sites(model):
        return {prefix: model}
    found: dict[str, nn.Module] = {}
    for name, child in model.named_children():
        found |= _backbones(child, f"{prefix}{name}.")
    return found


def _sites(net: nn.Module) -> dict[str, str]:
    paths = _paths(net)
    stem, stages = _by_family(net, paths) or _by_feature_info(net, paths)
    sites = {"stem": stem} | {f"stage{n}": path for n, path in enumerate(stages, start=1)}
    return {alias: path for alias, path in sites.items() if path in paths}


def _by_family(net: nn.Module, paths: list[str]) -> tuple[str, list[str]] | None:
    classes = {f"{cls.__module__}.{cls.__name__}" for cls in type(net).__mro__}
    families = (_NUMBERED_FAMILY,) if classes & _NUMBERED_CLASSES else _FAMILIES
    for stem, stage in families:
        found = [path for path in paths if re.fullmatch(f"{stem}|{stage}", path)]
        if len(found) > 1 and re.fullmatch(stem, found[0]):
            return found[0], found[1:]
    return None


def _by_feature_info(net: nn.Module, paths: list[str]) -> tuple[str, list[str]]:
    info = getattr(net, "feature_info", None)
    info = getattr(info, "info", info)  # timm's features_only models wrap the list
    if not isinstance(info, list) or not info:
        return "", []
    ends = [entry.get("module", "") for entry in info]
    # Many timm models list only their stages there.
    for stem in ("stem", "patch_embed"):
        if stem in paths:
            return stem, [end for end in ends if end.split(".")[0] != stem]
    if "conv_stem" in paths:
        return "bn1", [end for end in ends if end != "bn1"]
    if info[0].get("reduction", 1) > 2:
        return "", ends
    return ends[0], ends[1:]
