"""Typed settings. A field states its default, range, meaning and part in a run's identity once;
the config schema, the Python classes, the recipe and the config reference all read it there."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from copy import copy
from pathlib import Path
from typing import Any, ClassVar

from featmix.errors import FeatmixError


@dataclasses.dataclass(frozen=True, kw_only=True)
class Rule:
    """What a setting may hold. For a list, the bounds apply to each entry."""

    meaning: str
    minimum: float | None = None
    maximum: float | None = None
    above: float | None = None
    below: float | None = None
    choices: Sequence[Any] = ()
    # False for paths, logging and speed switches, which do not move a result.
    in_recipe: bool = True
    is_path: bool = False
    # A key added after a release names the value that gives the earlier behaviour. The recipe
    # leaves that value out, as it does None, so earlier runs keep their hashes.
    neutral: Any = None

    def allowed(self) -> str:
        if self.choices:
            return "one of " + ", ".join(str(choice).lower() for choice in self.choices)
        bounds = {
            "at least": self.minimum,
            "above": self.above,
            "at most": self.maximum,
            "below": self.below,
        }
        return " and ".join(f"{word} {at:g}" for word, at in bounds.items() if at is not None)

    def admits(self, value: Any) -> bool:
        if self.choices:
            return value in self.choices
        if not self.allowed():
            return True
        return (
            isinstance(value, int | float)
            and math.isfinite(value)
            and (self.minimum is None or value >= self.minimum)
            and (self.above is None or value > self.above)
            and (self.maximum is None or value <= self.maximum)
            and (self.below is None or value < self.below)
        )


def setting(default: Any, meaning: str, **rule: Any) -> Any:
    """A dataclass field with a `Rule`."""
    metadata = {"rule": Rule(meaning=meaning, **rule)}
    if isinstance(default, list | dict):
        return dataclasses.field(default_factory=lambda: copy(default), metadata=metadata)
    return dataclasses.field(default=default, metadata=metadata)


@dataclasses.dataclass(kw_only=True)
class Settings:
    """One section of the config. Fields are `setting`s or further sections."""

    key: ClassVar[str] = ""

    def path(self, name: str) -> str:
        """The name as it is typed on the command line."""
        return f"{self.key}.{name}" if self.key else name

    def inactive(self) -> dict[str, str]:
        """The fields that have no effect beside the other values, each with the reason."""
        return {}

    def entries(self) -> Iterator[tuple[str, Any, Rule | None]]:
        """Each field's name, value and rule; a section has no rule."""
        for field in dataclasses.fields(self):
            yield field.name, getattr(self, field.name), field.metadata.get("rule")

    def check(self) -> None:
        """Refuse a value out of range. Subclasses add the checks that span several fields."""
        inactive = self.inactive()
        for name, value, rule in self.entries():
            if isinstance(value, Settings):
                if name not in inactive:
                    value.check()
            elif rule is not None and rule.is_path and value == "":
                raise FeatmixError(f"{self.path(name)} is empty. Is a shell variable unset?")
            elif rule is not None and value is not None:
                entries = value if isinstance(value, list | tuple) else [value]
                if not all(rule.admits(entry) for entry in entries):
                    raise FeatmixError(
                        f"{self.path(name)}={value} is not allowed: it must be {rule.allowed()}."
                    )

    def make_paths_absolute(self) -> None:
        for name, value, rule in self.entries():
            if isinstance(value, Settings):
                value.make_paths_absolute()
            elif rule is not None and rule.is_path and value is not None:
                setattr(self, name, str(Path(value).expanduser().absolute()))

    def recipe(self) -> dict[str, Any]:
        """The values that decide a result, as plain data."""
        inactive = self.inactive()
        recipe: dict[str, Any] = {}
        for name, value, rule in self.entries():
            if name in inactive or value is None:
                continue
            if isinstance(value, Settings):
                recipe[name] = value.recipe()
            elif rule is not None and rule.in_recipe and value != rule.neutral:
                recipe[name] = value
        return recipe
