"""What a command line's overrides mean: its jobs, and whether each override does anything."""

from collections.abc import Sequence
from itertools import product
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import IntervalSweep, Override

from featmix.config.messages import plain_config_errors
from featmix.config.schema import Config
from featmix.errors import FeatmixError


def parse(overrides: Sequence[str], config_loader: Any = None) -> list[Override]:
    """A loader is needed only to expand `glob()`."""
    with plain_config_errors():
        return OverridesParser.create(config_loader).parse_overrides(list(overrides))


def expand_sweep(overrides: Sequence[str], config_loader: Any = None) -> list[list[str]]:
    """The overrides of each job of a grid sweep, in Hydra's order.

    A search's `interval(a, b)` is represented by its middle.
    """
    choices = {}
    for override in parse(overrides, config_loader):
        key, value = override.get_key_element(), override.value()
        if isinstance(value, IntervalSweep):
            assert value.start is not None and value.end is not None
            middle = (value.start + value.end) / 2
            choices[key] = [f"{key}={int(middle) if middle >= 1 else middle}"]
        elif override.is_sweep_override():
            choices[key] = [f"{key}={each}" for each in override.sweep_string_iterator()]
        else:
            choices[key] = [str(override.input_line)]
    return [list(job) for job in product(*choices.values())]


def refuse_unused(overrides: Sequence[str], configs: Sequence[Config]) -> None:
    """Refuse a typed override that has no effect on any job of the command."""
    inactive_by_job = [config.inactive_keys() for config in configs]
    for override in parse(overrides):
        reasons = [_reason(override.key_or_group, inactive) for inactive in inactive_by_job]
        if reasons and all(reasons):
            raise FeatmixError(f"{override.input_line} would have no effect: {reasons[0]}.")


def _reason(key: str, inactive: dict[str, str]) -> str | None:
    found = (why for name, why in inactive.items() if key == name or key.startswith(f"{name}."))
    return next(found, None)
