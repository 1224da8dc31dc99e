"""The input normalisation for weights from a file."""

from functools import cache

from torch import nn

from featmix.backbones.foreign import IMAGENET, Normalisation
from featmix.backbones.settings import own_networks
from featmix.backbones.weights import Weights
from featmix.config.schema import Config
from featmix.console import complain
from featmix.data.dataset import Dataset

# A command prepares its run several times, and a sweep each of its jobs.
complain_once = cache(complain)


def normalisation_for(
    weights: Weights, source: str, config: Config, dataset: Dataset, model: nn.Module
) -> tuple[list[float], list[float], str]:
    """The mean, the standard deviation, and both in words. The config's win over the file's, those
    over timm's for the backbone's name, and those over the dataset's."""
    typed, name = config.dataset, config.backbone.name
    mean, std = typed.mean or weights.mean, typed.std or weights.std
    origin = "as set" if typed.mean or typed.std else "as it was trained"
    if not (mean and std):
        published, default = _published(name, model), (list(dataset.mean), list(dataset.std))
        origin = "the dataset's"
        # ImageNet's is the default of most names, and says little about a file.
        if len(published) == 1 and published != [IMAGENET]:
            default, origin = published[0], f"timm's for {name}"
        elif others := [each for each in published if each != default]:
            complain_once(
                f"warning: {source} does not say its normalisation, and timm has weights for "
                f"{name} that expect {_as_typed(*others[0])}. Set that if these are such weights."
            )
        origin = f"partly {origin}" if mean or std else origin
        mean, std = mean or default[0], std or default[1]
    return mean, std, f"normalised with {_as_typed(mean, std)} ({origin})"


def _published(name: str, model: nn.Module) -> list[Normalisation]:
    if name in own_networks():
        return []
    from featmix.backbones.timm_models import published_normalisations  # slow to import

    return published_normalisations(name, model)


def _as_typed(mean: list[float], std: list[float]) -> str:
    means, stds = (",".join(f"{value:g}" for value in values) for values in (mean, std))
    return f"dataset.mean=[{means}] dataset.std=[{stds}]"
