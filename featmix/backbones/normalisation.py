"""The input normalisation for weights from a file."""

from typing import Any

from torch import nn

from featmix.backbones.foreign import IMAGENET, Normalisation
from featmix.backbones.settings import own_networks
from featmix.backbones.stated import Statement, stated_value
from featmix.backbones.weights import Weights
from featmix.data.dataset import Dataset
from featmix.data.settings import DatasetSettings
from featmix.errors import FeatmixError
from featmix.settings import as_typed


def normalisation_for(
    weights: Weights,
    source: str,
    name: str,
    model: nn.Module,
    typed: DatasetSettings,
    dataset: Dataset,
) -> tuple[list[float], list[float], str]:
    """The mean, the standard deviation, and both in words. The config's win over the file's, those
    over timm's for the backbone's name, and those over the dataset's."""
    stated = _stated(weights, source, typed)
    mean, std = stated[0] or weights.mean, stated[1] or weights.std
    origin = "as set" if typed.mean or typed.std else "as it was trained"
    if not (mean and std):
        datasets, possible = (list(dataset.mean), list(dataset.std)), _published(name, model)
        # ImageNet's is the default of most names, and says little about weights for these classes.
        if possible == [IMAGENET] != [datasets] and weights.has_classifier:
            possible.append(datasets)
        if len(possible) > 1 and "mean" not in typed.inactive():
            raise FeatmixError(
                f"{source} does not state its normalisation, and {name} is trained with several. "
                f"Set the one that applies: {', or '.join(_as_typed(*pair) for pair in possible)}."
            )
        default = possible[0] if len(possible) == 1 else datasets
        origin = "the dataset's" if default == datasets else f"timm's for {name}"
        origin = f"partly {origin}" if mean or std else origin
        mean, std = mean or default[0], std or default[1]
    return mean, std, f"normalised with {_as_typed(mean, std)} ({origin})"


def _stated(weights: Weights, source: str, typed: DatasetSettings) -> list[Any]:
    """The file's mean and standard deviation, or the config's in their place."""
    values = []
    for key in ("mean", "std"):
        given = (
            [Statement(key, f"dataset.{key}", getattr(typed, key))] if getattr(typed, key) else []
        )
        # A layer is a part of the network, so the config cannot overrule it.
        stated = [*weights.normaliser, *(given or weights.stated)]
        values.append(stated_value(stated, key, source))
    return values


def _published(name: str, model: nn.Module) -> list[Normalisation]:
    if name in own_networks():
        return []
    from featmix.backbones.timm_models import published_normalisations  # slow to import

    return published_normalisations(name, model)


def _as_typed(mean: list[float], std: list[float]) -> str:
    return f"dataset.mean={as_typed(mean, rounded=True)} dataset.std={as_typed(std, rounded=True)}"
