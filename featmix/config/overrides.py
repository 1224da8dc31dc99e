"""A command line's overrides, and whether each does anything."""

from collections.abc import Iterable, Sequence
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override

from featmix.config.messages import plain_config_errors
from featmix.config.schema import Config
from featmix.errors import FeatmixError


def parse(overrides: Sequence[str], config_loader: Any = None) -> list[Override]:
    """A loader is needed only to expand `glob()`."""
    with plain_config_errors():
        return OverridesParser.create(config_loader).parse_overrides(list(overrides))


def refuse_unused(overrides: Sequence[str], configs: Iterable[Config]) -> None:
    """Refuse a typed override that has no effect on any job of the command."""
    inactive_by_job = [config.inactive_keys() for config in configs]
    for override in parse(overrides):
        reasons = [_reason(override.key_or_group, inactive) for inactive in inactive_by_job]
        if reasons and all(reasons):
            raise FeatmixError(f"{override.input_line} would have no effect: {reasons[0]}.")


def _reason(key: str, inactive: dict[str, str]) -> str | None:
    found = (why for name, why in inactive.items() if key == name or key.startswith(f"{name}."))
    return next(found, None)
