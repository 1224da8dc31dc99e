"""What other tools' checkpoints say: where the weights lie, and how their inputs were prepared."""

import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from torch import Tensor

from featmix.errors import FeatmixError

StateDict = dict[str, Tensor]
Normalisation = tuple[list[float], list[float]]

IMAGENET: Normalisation = ([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
USUAL_KEYS = ("model", "state_dict", "model_state_dict", "net")
EMA = re.compile(r"(?<![a-z])ema(?![a-z])", re.IGNORECASE)
# What DataParallel puts before the names, and torch.compile anywhere in them.
WRAPPERS = re.compile(r"^(?:module\.|_orig_mod\.)+|(?<=\.)_orig_mod\.")
HUB_FILES = ("model.safetensors", "pytorch_model.bin")


def find_state_dict(content: Any, path: Path, ema: bool) -> tuple[StateDict, str]:
    """The weights, and which they are in words. As in timm, an EMA copy wins, if `ema`."""
    if _is_state_dict(content):
        return _unwrapped(content), "the weights"
    entries = content if isinstance(content, dict) else {}
    found = {str(key): _unwrapped(each) for key, each in entries.items() if _is_state_dict(each)}
    plain = [key for key in USUAL_KEYS if key in found][:1]
    plain = plain or [key for key in found if not EMA.search(key)]
    # An average of the parameters alone lacks BatchNorm's statistics.
    size = min((len(found[key]) for key in plain), default=0)
    averages = [key for key in found if EMA.search(key) and len(found[key]) >= size]
    chosen = averages if ema and averages else plain
    if not chosen:
        raise FeatmixError(f'{path} holds no state dict, bare or under a key such as "state_dict".')
    if len(chosen) > 1:
        raise FeatmixError(
            f"{path} holds several state dicts: {', '.join(chosen)}. Save the one to use alone."
        )
    (key,) = chosen
    # Lightning's WeightAveraging puts the average in the usual place.
    if key == "state_dict" and "current_model_state" in found:
        if ema:
            return found[key], 'the averaged weights under "state_dict"'
        key = "current_model_state"
    which = f'the {"EMA " * (key in averages)}weights under "{key}"'
    passed_over = [
        str(each) for each in entries if EMA.search(str(each)) and entries[each] is not None
    ]
    if passed_over and key not in averages:
        which += f' (not the EMA under "{passed_over[0]}")'
    return found[key], which


def _is_state_dict(value: Any) -> bool:
    return (
        isinstance(value, dict)
        and bool(value)
        and all(isinstance(name, str) and isinstance(t, Tensor) for name, t in value.items())
    )


def _unwrapped(state_dict: StateDict) -> StateDict:
    """`n_averaged` is the step counter of torch's AveragedModel."""
    return {WRAPPERS.sub("", name): t for name, t in state_dict.items() if name != "n_averaged"}


def _arguments(content: dict[str, Any]) -> dict[str, Any]:
    arguments = content.get("args")
    return arguments if isinstance(arguments, dict) else getattr(arguments, "__dict__", {})


def timm_arguments(content: dict[str, Any]) -> dict[str, Any] | None:
    """Of a checkpoint of timm's train.py; None for any other file."""
    arguments, version = _arguments(content), content.get("version")
    is_timms = isinstance(version, int) and version == 2 and "state_dict" in content
    return (
        {"model": content.get("arch"), **arguments}
        if is_timms or "class_map" in arguments
        else None
    )


def is_torchvisions(content: dict[str, Any]) -> bool:
    """Whether torchvision's reference script for classification saved it."""
    return "val_resize_size" in _arguments(content)


def stated_normalisation(content: dict[str, Any], path: Path) -> tuple[Any, Any]:
    """The mean and the standard deviation; None for what the file does not tell."""
    if is_torchvisions(content):
        return IMAGENET
    if (arguments := timm_arguments(content)) is not None:
        from featmix.backbones.timm_models import default_normalisation  # slow to import

        mean, std = default_normalisation(str(arguments["model"])) or (None, None)
        return _per_channel(arguments.get("mean")) or mean, _per_channel(
            arguments.get("std")
        ) or std
    if path.name in HUB_FILES:
        with suppress(OSError, ValueError, KeyError, TypeError):  # none, or not timm's
            config = json.loads(path.with_name("config.json").read_bytes())["pretrained_cfg"]
            return _per_channel(config["mean"]), _per_channel(config["std"])
    return None, None


def _per_channel(values: Any) -> list[float] | None:
    """timm takes one value for all three."""
    return [float(value) for value in values] * (3 // len(values)) if values else None
