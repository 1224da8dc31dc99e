"""The settings that a weights file states, wherever in the file they lie."""

import re
from argparse import Namespace
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import torch

from featmix.errors import FeatmixError
from featmix.settings import as_typed

# What only training needs. It has no part in a network's predictions.
TRAINING = re.compile(r"loss|criterion|optim|schedul|metric|history|class_weight|\baux", re.I)
# The names under which tools state each setting. featmix has no key for an `unread` one.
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
    "unread": r"normali[sz](e|ation)|(norm|mean)_(stats|std)|((val|test|eval)_)?transforms?"
    r"|preprocess(ing)?|input_(space|range)|channel_order|colou?r_(mode|space)",
}
MAX_DEPTH = 5  # an unpickled dict may contain itself


class Statement(NamedTuple):
    """`setting` is a key of NAMES, or "names" for a list of names that may be the classes."""

    setting: str
    place: str  # such as args.img_size
    value: Any


def statements(entries: Any, prefix: str = "") -> Iterator[Statement]:
    """Of a checkpoint's entries at any depth, each in the form of featmix's `dataset` key."""
    entries = vars(entries) if isinstance(entries, Namespace) else entries
    if not isinstance(entries, dict) or prefix.count(".") > MAX_DEPTH:
        return
    found = []
    for key, value in entries.items():
        place, name = f"{prefix}{key}", str(key).rpartition(".")[2].lower()
        matching = [setting for setting, names in NAMES.items() if re.fullmatch(names, name)]
        setting = matching[-1] if matching else "names"
        if not TRAINING.search(place):
            with suppress(TypeError, ValueError, RuntimeError):  # the entry means something else
                found.append(Statement(setting, place, _read(setting, name, value)))
            yield from statements(value, f"{place}.")
    found = [one for one in found if one.value is not None]
    is_out_of_255 = any(one.setting == "mean" and max(one.value) > 1 for one in found)
    for one in found:
        is_scaled = is_out_of_255 and one.setting in ("mean", "std")
        yield one._replace(value=[value / 255 for value in one.value]) if is_scaled else one


def _read(setting: str, name: str, value: Any) -> Any:
    """None if the value states no such setting."""
    if setting in ("classes", "names"):
        return _class_names(value, is_certain=setting == "classes")
    if value is None or isinstance(value, dict) or str(value).lower() in ("", "rgb"):
        return None
    if setting in ("mean", "std"):
        numbers = torch.as_tensor(value, dtype=torch.float64)
        # A lone number, such as sigma=0.25, is usually another quantity.
        is_grey = numbers.numel() == 1 and (numbers.ndim > 0 or name == setting)
        channels = numbers.flatten().expand(3).tolist()
        if isinstance(value, torch.Tensor):  # 0.1 is 0.10000000149 in float32
            channels = [float(f"{channel:g}") for channel in channels]
        return channels if is_grey or numbers.numel() == 3 else None
    if setting in ("image_size", "resize"):
        sides = [int(side) for side in (value[-2:] if isinstance(value, list | tuple) else [value])]
        return sides[0] if len(set(sides)) == 1 else sides
    if setting == "squash":
        return value == "squash"
    return float(value) if setting == "crop_fraction" else str(value)


def _class_names(value: Any, is_certain: bool) -> list[str] | None:
    """From a list, a dict from names to logits, or a dict from logits to names."""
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
    """None if the file does not state it. Statements that disagree are refused."""
    found = {as_typed(one.value, rounded=True): one for one in stated if one.setting == setting}
    if len(found) > 1:
        both = " and ".join(f"{one.place}={typed:.60}" for typed, one in found.items())
        raise FeatmixError(
            f"For {source}, {both} disagree. Leave one out; for the file's, set "
            "backbone.ignore=[NAME]."
        )
    return next((one.value for one in found.values()), None)
