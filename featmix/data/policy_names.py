"""What `dataset.auto_augment` may hold. Imports no torch.

timm skips the parts of a string that it cannot read, so a typing error would train another recipe.
"""

import re

from featmix.errors import FeatmixError

TORCHVISION_POLICIES = ("trivial", "cifar10", "imagenet", "svhn")
_DECIMAL = r"\d+(?:\.\d+)?"
_RAND_PARTS = {
    "m": r"\d\d?",
    "n": r"[1-9]",
    "p": r"0\.\d+|1(?:\.0+)?",
    "mstd": _DECIMAL,
    "mmax": r"[1-9]|[12]\d|30",
    "inc": r"[01]",
    "t": r"weights|3a|3aw",
}
# The values that may follow each key, by the string's first word.
_PARTS: dict[str, dict[str, str]] = {
    "rand": _RAND_PARTS,
    **{name: {"mstd": _DECIMAL} for name in ("original", "originalr", "v0", "v0r", "3a")},
    **{name: {} for name in TORCHVISION_POLICIES},
}
_DEFAULT_MAGNITUDE = 10


def check_policy(name: str) -> None:
    if fault := _fault(name):
        raise FeatmixError(f"dataset.auto_augment={name} is not allowed: {fault}")


def _fault(name: str) -> str | None:
    family, *parts = name.split("-")
    if family not in _PARTS:
        return f"it must be null, or begin with one of {', '.join(_PARTS)}."
    values: dict[str, str] = {}
    for part in parts:
        keys = (
            key
            for key, value in _PARTS[family].items()
            if re.fullmatch(f"(?a){key}({value})", part)
        )
        if (key := next(keys, None)) is None:
            return f"cannot read '-{part}'. {_usage(family)}"
        if key in values:
            return f"it sets {key} twice."
        values[key] = part.removeprefix(key)
    magnitude, limit = (int(values.get(key, _DEFAULT_MAGNITUDE)) for key in ("m", "mmax"))
    if "m" in values and magnitude > limit:
        return f"timm would cut the magnitude to {limit}. Lower m, or raise mmax (at most 30)."
    return None


def _usage(family: str) -> str:
    if family == "rand":
        return (
            "RandAugment takes m (a whole number), n (1 to 9), p (0 to 1), mstd, mmax (1 to 30), "
            "inc (0 or 1) and t (weights, 3a or 3aw), as in rand-m9-mstd0.5-inc1."
        )
    if _PARTS[family]:
        return f"{family} takes only mstd, as in {family}-mstd0.5."
    return f"{family} takes no further parts."
