"""Finds the settings that another tool's weights file states, wherever in the file they lie."""

import json
import re
from argparse import Namespace
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import safe_open

from featmix.errors import FeatmixError
from featmix.settings import as_typed

Normalisation = tuple[list[float], list[float]]

IMAGENET: Normalisation = ([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
HUB_FILES = ("model.safetensors", "pytorch_model.bin")
# Entries with these names have no part in a network's predictions.
TRAINING_ONLY = re.compile(r"loss|criterion|optim|schedul|metric|history|class_weight|\baux", re.I)
# The names under which other tools state each setting.
NAMES = {
    "mean": r"(?!running)(\w+_)?(means?|mu)",
    "std": r"(\w+_)?(stds?|sigma)",
    "image_size": r"(img|image|input|((val|test|eval)_)?crop)_?size|imgsz|resolution",
    "resize": r"((val|test|eval)_)?resize(_size)?",
    "crop_fraction": r"crop_(pct|fraction)|eval_crop_ratio",
    "squash": r"crop_mode",
    "interpolation": r"interpolation",
    "classes": r"\w*((class|label)(es|s|_?(names|map|list)|_?(to|2)\w+)|(to_|2)(class|label))",
    "architecture": r"arch(itecture)?|model(_name)?",
    "unsupported": r"normali[sz](e|ation)|(norm|mean)_(stats|std)|((val|test|eval)_)?transforms?"
    r"|preprocess(ing)?|input_(space|range)|channel_order|colou?r_(mode|space)",
}
MAX_DEPTH = 5  # A loaded dict may contain itself.


class Statement(NamedTuple):
    setting: str  # a key of NAMES, or "names" for any other list of names, which may be the classes
    place: str  # such as args.img_size
    value: Any  # in the form that featmix's `dataset` key takes


def stated_in(entries: dict[str, Any], path: Path) -> list[Statement]:
    """Return what a checkpoint's `entries`, its metadata and a hub's config.json state."""
    defaults: dict[str, Any] = {}
    if is_torchvisions(entries):
        defaults = {"mean": IMAGENET[0], "std": IMAGENET[1]}
    elif (arguments := timm_arguments(entries)) is not None:
        from featmix.backbones.timm_models import default_config  # slow to import

        defaults = default_config(str(arguments["model"]))
    if path.suffix.lower() == ".safetensors":
        with safe_open(path, "pt") as file:
            entries = dict(file.metadata() or {})
        for key, text in entries.items():
            with suppress(ValueError):  # Plain text stays as it is.
                entries[key] = json.loads(text)
    if path.name in HUB_FILES and (config := path.with_name("config.json")).exists():
        try:
            entries = entries | {"config": json.loads(config.read_bytes())}
        except (OSError, ValueError) as error:
            raise FeatmixError(f"{config} cannot be read: {error}. Copy it again.") from error
    stated = list(statements(entries))
    given = {statement.setting for statement in stated}
    return stated + [s for s in statements(defaults, "defaults.") if s.setting not in given]


def timm_arguments(entries: dict[str, Any]) -> dict[str, Any] | None:
    """Return the arguments of timm's train.py, or None if another tool saved the checkpoint."""
    arguments, version = _arguments(entries), entries.get("version")
    is_timms = isinstance(version, int) and version == 2 and "state_dict" in entries
    if is_timms or "class_map" in arguments:
        return {"model": entries.get("arch"), **arguments}
    return None


def is_torchvisions(entries: dict[str, Any]) -> bool:
    """Return True if torchvision's reference script for classification saved the checkpoint."""
    return "val_resize_size" in _arguments(entries)


def _arguments(entries: dict[str, Any]) -> dict[str, Any]:
    arguments = entries.get("args")
    return arguments if isinstance(arguments, dict) else getattr(arguments, "__dict__", {})


def statements(entries: Any, prefix: str = "") -> Iterator[Statement]:
    """Yield the settings among a checkpoint's entries, at any depth."""
    entries = vars(entries) if isinstance(entries, Namespace) else entries
    if not isinstance(entries, dict) or prefix.count(".") > MAX_DEPTH:
        return
    found = []
    for key, value in entries.items():
        place, name = f"{prefix}{key}", str(key).rpartition(".")[2].lower()
        matching = [setting for setting, names in NAMES.items() if re.fullmatch(names, name)]
        setting = matching[-1] if matching else "names"
        if not TRAINING_ONLY.search(place):
            with suppress(TypeError, ValueError, RuntimeError):  # The entry means something else.
                if (converted := _convert(setting, name, value)) is not None:
                    found.append(Statement(setting, place, converted))
            yield from statements(value, f"{place}.")
    is_out_of_255 = any(setting == "mean" and max(value) > 1 for setting, _, value in found)
    for setting, place, value in found:
        is_scaled = is_out_of_255 and setting in ("mean", "std")
        yield Statement(setting, place, [x / 255 for x in value] if is_scaled else value)


def _convert(setting: str, name: str, value: Any) -> Any:
    """Return None if the value states no such setting."""
    if setting in ("classes", "names"):
        return _class_names(value, is_certain=setting == "classes")
    if value is None or isinstance(value, dict) or str(value).lower() in ("", "rgb"):
        return None
    if setting in ("mean", "std"):
        numbers = torch.as_tensor(value, dtype=torch.float64)
        # A lone number, such as sigma=0.25, is usually another quantity.
        is_grey = numbers.numel() == 1 and (numbers.ndim > 0 or name == setting)
        channels = numbers.flatten().expand(3).tolist()
        if isinstance(value, torch.Tensor):  # In float32, 0.1 is 0.10000000149.
            channels = [float(f"{channel:g}") for channel in channels]
        return channels if is_grey or numbers.numel() == 3 else None
    if setting in ("image_size", "resize"):
        sides = [int(side) for side in (value[-2:] if isinstance(value, list | tuple) else [value])]
        return sides[0] if len(set(sides)) == 1 else sides
    if setting == "squash":
        return value == "squash"
    return float(value) if setting == "crop_fraction" else str(value)


def _class_names(value: Any, is_certain: bool) -> list[str] | None:
    """Read a list, a dict from names to logits, or a dict from logits to names."""
    if isinstance(value, dict):
        logits, numbered = list(range(len(value))), {str(key): value[key] for key in value}
        if all(type(logit) is int for logit in value.values()):
            is_order = is_certain or sorted(value.values()) == logits
            value = sorted(value, key=value.__getitem__) if is_order else None
        else:
            value = [numbered.get(str(logit)) for logit in logits]
    kinds = (str, int) if is_certain else (str,)
    is_list = isinstance(value, list | tuple) and all(isinstance(name, kinds) for name in value)
    return [str(name) for name in value] if is_list and value else None


def stated_value(stated: Sequence[Statement], setting: str, source: object) -> Any:
    """Return None if the file does not state the setting. Refuse statements that disagree."""
    found = {as_typed(s.value): s for s in stated if s.setting == setting}
    if len(found) > 1:
        both = " and ".join(f"{statement.place}={text:.60}" for text, statement in found.items())
        raise FeatmixError(
            f"For {source}, {both} disagree. Leave one out; for the file's, set "
            "backbone.ignore=[NAME]."
        )
    return next((statement.value for statement in found.values()), None)
