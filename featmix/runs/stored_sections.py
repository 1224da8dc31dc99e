"""Reads single sections of a run's config.yaml. Parsing all of it takes milliseconds."""

import re
from functools import lru_cache
from pathlib import Path
from typing import Any

import yaml

from featmix.errors import FeatmixError

LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
SECTION, SUBSECTION = re.compile(rb"\n(?=\w)"), re.compile(rb"\n  (?=\w)")


def read_sections(path: Path, *names: str) -> dict[str, Any]:
    """Return the top-level keys `names` that the file has, or else all. Runs share the values,
    so they must not be changed."""
    text = path.read_bytes()
    blocks = {block.partition(b":")[0]: block for block in SECTION.split(text)}
    try:
        config = None
        if b"seed" in blocks and b"run" in blocks:
            keys = [name.encode() for name in names] or list(blocks)
            config = _by_section([blocks.get(key, b"") for key in keys])
        if config is None:  # not laid out as featmix writes it
            config = yaml.load(text, LOADER)
    except (yaml.YAMLError, ValueError) as error:
        raise FeatmixError(f"{path} is damaged: it is not valid YAML.") from error
    if not isinstance(config, dict) or not (b"run" in blocks or "run" in config):
        raise FeatmixError(f"{path} is damaged: it is not a whole featmix config.")
    return {name: config[name] for name in names or config if name in config}


def _by_section(blocks: list[bytes]) -> dict[str, Any] | None:
    try:
        return _merged(blocks)
    except (yaml.YAMLError, TypeError, AttributeError):  # such as an alias of another section
        return None


def _merged(blocks: list[bytes]) -> dict[str, Any]:
    return {key: value for block in blocks if block for key, value in _parse(block).items()}


@lru_cache(4096)  # most sections and keys are the same in many runs
def _parse(block: bytes) -> dict[str, Any]:
    head, *parts = SUBSECTION.split(block)
    if parts and re.fullmatch(rb"\w+:", head):
        return {head[:-1].decode(): _merged([b"  " + part for part in parts])}
    return yaml.load(block, LOADER)
