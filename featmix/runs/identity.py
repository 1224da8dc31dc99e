"""A run is named by a digest of everything that decides its result."""

import hashlib
import json
from collections.abc import Iterable, Sequence
from typing import Any

HASH_DIGITS = 10


def digest(identity: dict[str, Any]) -> str:
    text = json.dumps(_canonical(identity), sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(text.encode()).hexdigest()[:HASH_DIGITS]


def _canonical(value: Any) -> Any:
    """Treat 1 and 1.0 as one value, and an absent part as the same as an empty one."""
    if isinstance(value, dict):
        parts = {key: _canonical(part) for key, part in value.items()}
        return {key: part for key, part in parts.items() if part is not None and part != {}}
    if isinstance(value, list | tuple):
        return [_canonical(part) for part in value]
    if isinstance(value, float) and value.is_integer():
        return int(value)
    return value


def stack_label(names: Iterable[str], one_of: Sequence[str] = ()) -> str:
    """Name a stack of methods: "a+b", or "a_or_b+c" where each batch gets one of a and b."""
    parts = ("_or_".join(one_of) if name in one_of else name for name in names)
    return "+".join(dict.fromkeys(parts)) or "none"
