"""A command line's overrides, and whether each does anything."""

from collections.abc import Iterable, Sequence
from itertools import accumulate
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override

from featmix.config.messages import GROUPS, plain_config_errors
from featmix.config.schema import Config
from featmix.console import warn
from featmix.errors import FeatmixError
from featmix.yaml_files import MOST_LEVELS

STACKING = " Methods stack as a list: 'aug=[cutmix,moex]'."


def parse(overrides: Sequence[str], config_loader: Any = None) -> list[Override]:
    """A loader is needed only to expand `glob()`."""
    for line in overrides:
        levels = accumulate((letter in "[{(") - (letter in "]})") for letter in line)
        if max(levels, default=0) > MOST_LEVELS:
            raise FeatmixError(
                f"{line:.40}… is nested too deeply. The limit is {MOST_LEVELS} levels."
            )
    with plain_config_errors():
        return OverridesParser.create(config_loader).parse_overrides(list(overrides))


def name_replaced(overrides: Sequence[str]) -> None:
    """The last override of a key wins. Whoever types two options may expect to get both."""
    plain = [each for each in parse(overrides) if not (each.is_add() or each.is_delete())]
    last = {each.key_or_group: each for each in plain}
    for each in plain:
        key, winner = each.key_or_group, last[each.key_or_group]
        if (key in GROUPS or each.is_sweep_override()) and each.input_line != winner.input_line:
            warn(f"{winner.input_line} replaces {each.input_line}.{STACKING * (key == 'aug')}")


def refuse_added_option(overrides: Sequence[str]) -> None:
    """Beside aug=cutmix, Hydra drops +aug=moex without a word."""
    lines = {line.partition("=")[0]: line for line in overrides}
    for group in GROUPS:
        chosen, added = lines.get(group), lines.get(f"+{group}")
        if chosen and added and added != f"+{chosen}":
            raise FeatmixError(
                f"{chosen} and {added} both choose the {group}. Keep one, without the +."
                + STACKING * (group == "aug")
            )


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
