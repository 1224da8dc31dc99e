"""Typed settings. A field states its default, range, meaning and part in a run's identity once;
the config schema, the Python classes, the recipe and the config reference all read it there."""

import dataclasses
import inspect
import json
import math
from collections.abc import Iterator, Sequence
from copy import copy
from functools import cache
from pathlib import Path
from typing import Any, ClassVar, dataclass_transform, get_origin, get_type_hints

from pydantic import ConfigDict, TypeAdapter, ValidationError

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
    # Whether it has an effect only on a run with starting weights.
    needs_weights: bool = False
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


ANY_VALUE = Rule(meaning="")


def setting(default: Any, meaning: str = "", **rule: Any) -> Any:
    """Declare a checked setting of a method or task.

        p: float = setting(0.5, "Probability per batch.", minimum=0, maximum=1)

    Args:
        default: A number, a bool, text, a list or None.
        meaning: The description that `featmix train --help` shows.
        **rule: The inclusive bounds `minimum` and `maximum`, the exclusive bounds `above` and
            `below`, or the allowed `choices`. For a list, they apply to each entry.
    """
    return _field(default, Rule(meaning=meaning, **rule))


def _field(default: Any, rule: Rule) -> Any:
    if isinstance(default, list | dict):
        return dataclasses.field(default_factory=lambda: copy(default), metadata={"rule": rule})
    return dataclasses.field(default=default, metadata={"rule": rule})


def height_and_width(size: int | Sequence[int]) -> tuple[int, int]:
    """From a square's side, or from [H, W]."""
    height, width = size if isinstance(size, Sequence) else (size, size)
    return height, width


def flatten(tree: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Return nested settings by dotted keys, with hashable values. None is left out."""
    flat: dict[str, Any] = {}
    for key, value in tree.items():
        if isinstance(value, dict):
            flat |= flatten(value, f"{prefix}{key}.")
        elif value is not None:
            flat[prefix + key] = _hashable(value)
    return flat


def _hashable(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return tuple(map(_hashable, value))
    return json.dumps(value, sort_keys=True) if isinstance(value, dict) else value


def as_typed(value: Any, *, rounded: bool = False) -> str:
    """Return a value as it is typed in an override. `rounded` keeps six digits of a float."""
    if isinstance(value, list | tuple):
        return f"[{','.join(as_typed(item, rounded=rounded) for item in value)}]"
    if isinstance(value, float) and rounded:
        return f"{value:g}"
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    return value if isinstance(value, str) else json.dumps(value, default=str)


def is_builtin(defined: Any) -> bool:
    return defined.__module__.startswith("featmix.")


def validated(key: str, value: Any, hint: Any, convert: bool = False) -> Any:
    """Return `value` as the type `hint`. With `convert`, "3" may become 3 and a list a tuple."""
    # YAML reads `no` and `off` as False, which must never pass for the number 0.
    entries = value if isinstance(value, list) else [value]
    is_strict = not convert or any(isinstance(entry, bool) for entry in entries)
    try:
        return _validator(hint).validate_python(value, strict=is_strict)
    except ValidationError:
        expected = hint if get_origin(hint) else hint.__name__
        raise FeatmixError(
            f"{key}={value!r:.200} has the wrong type: it must be of type {expected}."
        ) from None


@cache
def _validator(hint: Any) -> TypeAdapter[Any]:
    config = ConfigDict(arbitrary_types_allowed=True, coerce_numbers_to_str=True)
    return TypeAdapter(hint, config=config)


@dataclass_transform(kw_only_default=True)
@dataclasses.dataclass(kw_only=True)
class Settings:
    """One section of the config. A subclass becomes a dataclass of `setting`s and sections."""

    key: ClassVar[str] = ""

    def __init_subclass__(cls) -> None:
        if not is_builtin(cls):
            _complete_fields(cls)
        own = {
            name: field for name, field in vars(cls).items() if isinstance(field, dataclasses.Field)
        }
        dataclasses.dataclass(cls, kw_only=True)
        if not is_builtin(cls):
            # Users may add @dataclass themselves, and it must find the same fields.
            for name, field in own.items():
                setattr(cls, name, field)

    @classmethod
    @cache
    def type_hints(cls) -> dict[str, Any]:
        return get_type_hints(cls)

    def path(self, name: str) -> str:
        """The name as it is typed on the command line."""
        return f"{self.key}.{name}" if self.key else name

    def inactive(self) -> dict[str, str]:
        """The fields that have no effect beside the other values, each with the reason."""
        return {}

    def entries(self) -> Iterator[tuple[str, Any, Rule | None]]:
        """Each field's name, value and rule; a section has no rule."""
        for field in dataclasses.fields(self):
            value, rule = getattr(self, field.name), field.metadata.get("rule", ANY_VALUE)
            yield field.name, value, None if isinstance(value, Settings) else rule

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


def _complete_fields(cls: type[Settings]) -> None:
    """In an outside class, no value may be silently ignored or left out of the hash."""
    annotations, inherited = inspect.get_annotations(cls), cls.__dataclass_fields__
    fields = {field.name: field for field in dataclasses.fields(cls)}
    for name in [*annotations, *(name for name in fields if name in vars(cls))]:
        value = vars(cls).get(name, dataclasses.MISSING)
        is_field = isinstance(value, dataclasses.Field)
        if name not in fields and (
            name in inherited or any(hasattr(b, name) for b in cls.__bases__)
        ):
            if is_field:
                raise FeatmixError(f"{cls.__name__}.{name} is one of featmix's names. Rename it.")
            annotations[name] = ClassVar  # such as `order: int = 5`
        elif "ClassVar" not in str(annotations.get(name)):
            if value is dataclasses.MISSING:
                raise FeatmixError(f"The setting {cls.__name__}.{name} needs a default.")
            rule = fields[name].metadata.get("rule") if name in fields else None
            if not is_field:
                setattr(cls, name, _field(value, rule or ANY_VALUE))
            if name not in annotations:
                annotations[name] = fields[name].type
    cls.__annotations__ = annotations
