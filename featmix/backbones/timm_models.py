"""timm's models and weights. What timm would ignore silently is an error here.

timm takes seconds to import, so other modules import this one only when they need it.
"""

import inspect
import textwrap
from collections.abc import Callable
from typing import Any

import timm
import torch
from timm.models import DenseNet, get_pretrained_cfg, is_model_in_modules, split_model_name_tag
from torch import nn

from featmix.backbones.settings import RESERVED_OPTIONS, own_networks
from featmix.backbones.weights import StateDict
from featmix.errors import FeatmixError, did_you_mean

# The modules whose models are timm's ResNet class.
RESNET_MODULES = ["resnet", "res2net", "resnest"]


def create_model(name: str, num_classes: int, options: dict[str, Any]) -> nn.Module:
    """Build the model with random weights."""
    _check_name(name)
    if is_model_in_modules(name, RESNET_MODULES):
        # timm starts each block's last BatchNorm scale at zero; the papers' recipes do not.
        options = {"zero_init_last": False, **options}
    try:
        if name == "densenet265":
            model: nn.Module = DenseNet(
                growth_rate=32, block_config=(6, 12, 64, 48), num_classes=num_classes, **options
            )
        else:
            model = timm.create_model(name, num_classes=num_classes, **options)
    except Exception as error:  # timm's models refuse their arguments with every kind of error.
        raise FeatmixError(
            f"timm cannot build {name} with the options {options}: {one_line(error)}"
        ) from error
    _refuse_swallowed_options(name, model, options)
    return model


def has_fixed_input_size(name: str) -> bool:
    """Return True if the model is built for one `img_size`, as ViT and Swin are."""
    return default_config(name).get("fixed_input_size", False)


def pretrained_weights(
    name: str, options: dict[str, Any]
) -> tuple[StateDict, list[float], list[float]]:
    """Return the state dict, and the mean and std that it expects."""
    try:
        # timm checks that every tensor is there only when the model keeps its own classes.
        with torch.random.fork_rng(devices=[]):
            source: Any = timm.create_model(name, pretrained=True, **options)
    except Exception as error:  # The download, the cache, the file or a shape may be at fault.
        raise FeatmixError(
            f"The pretrained weights of {name} cannot be loaded: {one_line(error)}\n"
            "Run once with a network to fill the Hugging Face cache, give a file as "
            "backbone.weights, or set backbone.pretrained=false to train from scratch."
        ) from error
    config = source.pretrained_cfg
    return source.state_dict(), list(config["mean"]), list(config["std"])


def default_config(name: str) -> dict[str, Any]:
    """Return timm's settings for a model. A name without a tag stands for its default weights."""
    try:
        config = get_pretrained_cfg(name)
    except RuntimeError:  # This timm does not know the tag.
        return {}
    return {} if config is None else vars(config)


def published_normalisations(name: str, model: Any) -> list[tuple[list[float], list[float]]]:
    """Return each mean and std that timm has weights with. The name may lack its tag."""
    if ":" in name:
        return [(list(model.pretrained_cfg["mean"]), list(model.pretrained_cfg["std"]))]
    names = [name] if split_model_name_tag(name)[1] else timm.list_pretrained(f"{name}.*")
    found = [(list(c["mean"]), list(c["std"])) for c in map(default_config, names) if c]
    return [pair for n, pair in enumerate(found) if pair not in found[:n]]


def architecture_of(model: Any) -> dict[str, Any]:
    """Return the name and options that rebuild a model without its hf-hub: or local-dir:."""
    config = model.pretrained_cfg
    options = dict(getattr(model, "pretrained_model_args", {}))
    if config.get("fixed_input_size"):
        options.setdefault("img_size", list(config["input_size"][1:]))
    own = {key: value for key, value in options.items() if key not in RESERVED_OPTIONS}
    return {"name": config["architecture"], "options": own}


def one_line(error: Exception) -> str:
    return textwrap.shorten(str(error), 200) or type(error).__name__


def _check_name(name: str) -> None:
    # timm looks up hf-hub:OWNER/MODEL and local-dir:FOLDER itself.
    if ":" in name or name in own_networks():
        return
    architecture, tag = split_model_name_tag(name)
    if not timm.is_model(architecture):
        raise FeatmixError(
            f"backbone.name={name} is neither a timm model nor one of {', '.join(own_networks())}."
            + did_you_mean(architecture, [*own_networks(), *timm.list_models()])
        )
    if tag and not default_config(name):
        raise FeatmixError(
            f"backbone.name={name}: timm has no weights tagged {tag} for {architecture}."
            + did_you_mean(name, timm.list_pretrained(f"{architecture}.*"))
        )


def _refuse_swallowed_options(name: str, model: nn.Module, options: dict[str, Any]) -> None:
    """Some classes, such as Swin's, accept any keyword and drop those that they do not know."""
    signature = inspect.getfullargspec(type(model).__init__)
    if signature.varkw is None or "cfg" in signature.args:  # A config class refuses them.
        return
    takers: list[Callable[..., Any]] = [timm.create_model]
    takers += [vars(base)["__init__"] for base in type(model).__mro__ if "__init__" in vars(base)]
    known = {key for taker in takers for key in inspect.signature(taker).parameters}
    if unknown := sorted(options.keys() - known - {"img_size", "features_only", "out_indices"}):
        raise FeatmixError(f"{name} has no option {unknown[0]}." + did_you_mean(unknown[0], known))
