"""The methods, backbones, datasets and tasks that featmix knows, by name.

The built-in ones register themselves when they are imported, as a plugin does.
"""

import inspect
import pkgutil
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from typing import Any, ClassVar, TypeVar, get_type_hints

from featmix.errors import FeatmixError, did_you_mean
from featmix.plugins import source_digest
from featmix.settings import Settings, is_builtin, validated

T = TypeVar("T")


class Component(Settings):
    """The settings of a method or a task."""

    # Part of a run's hash. Raise it when a correction changes results. An outside class that does
    # not set it is known by a digest of its source. An inherited revision does not replace that.
    revision: ClassVar[int] = 1
    # Further top-level sections of the config, which count while it is in use. A subclass of one
    # of featmix's own sections, under that section's name, adds keys to it.
    sections: ClassVar[Mapping[str, type[Settings]]] = {}


@dataclass(frozen=True)
class Entry:
    group: str
    name: str
    target: Any  # a class or a function
    task: str | None  # of a dataset, or of a backbone that suits only its inputs
    origin: str  # the module that has registered it

    @property
    def is_builtin(self) -> bool:
        return self.origin.startswith("featmix.")

    def revisions(self) -> dict[str, int | str]:
        """What an outside part adds to a run's hash."""
        if self.is_builtin:
            return {}
        key, target = f"{self.group}.{self.name}", self.target
        revision = vars(target).get("revision")
        if revision is None:
            revision = source_digest(self.origin, target.__module__)
        if revision is None:
            raise FeatmixError(f"The source of {key} cannot be read. Give it a `revision`.")
        # A correction to one of featmix's classes reaches its subclasses too.
        bases = filter(is_builtin, getattr(target, "__mro__", ()))
        corrected = [str(base.revision) for base in bases if vars(base).get("revision", 1) != 1]
        return {key: "+".join([str(revision), *corrected]) if corrected else revision}

    def create(self, settings: Settings) -> Any:
        """A method or task. Inactive settings are dropped, since a sweep sets them for all jobs."""
        inactive = settings.inactive()
        values = {name: value for name, value, _ in settings.entries() if name not in inactive}
        return self.target(**values)

    def options(self) -> dict[str, inspect.Parameter]:
        """The keywords that a backbone's or dataset's function takes after its first argument."""
        return dict(list(inspect.signature(self.target).parameters.items())[1:])

    def check_options(self, given: dict[str, Any]) -> None:
        known, key = self.options(), f"{self.group}.options"
        kinds = {parameter.kind for parameter in known.values()}
        if inspect.Parameter.VAR_KEYWORD not in kinds and (unknown := given.keys() - known.keys()):
            name = min(unknown)
            raise FeatmixError(f"{self.name} has no option {name}.{did_you_mean(name, known)}")
        function = getattr(self.target, "func", self.target)  # of a functools.partial
        for name, parameter in known.items():
            is_starred = parameter.kind in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
            if name in given:
                hints = get_type_hints(function.__init__ if inspect.isclass(function) else function)
                validated(f"{key}.{name}", given[name], hints.get(name, Any))
            elif parameter.default is parameter.empty and not is_starred:
                raise FeatmixError(f"{self.group}={self.name} needs +{key}.{name}=VALUE.")


class Registry(Mapping[str, Entry]):
    def __init__(self, group: str, noun: str, base: str = "") -> None:
        self.group, self.noun = group, noun  # in the config, and in words
        self.base = base  # the public class that its entries extend, if they are `Component`s
        self.entries: dict[str, Entry] = {}

    def decorator(self, name: str, task: str | None = None) -> Callable[[T], T]:
        """Registers what it is applied to. The module that applies it is the entry's origin."""
        noun = self.noun
        if not isinstance(name, str):
            raise FeatmixError(f'Give the {noun} a name, as in @register_{noun}("my_{noun}").')

        def register(target: Any) -> Any:
            origin = sys._getframe(1).f_globals["__name__"]
            if self.base and not is_builtin(target):
                if not hasattr(target, "check_contract"):
                    raise FeatmixError(f"{target.__name__} must be a subclass of {self.base}.")
                target.check_contract()
            self._add(Entry(self.group, name, target, task, origin))
            if self.base:
                target.key = f"{self.group}.{name}"
            return target

        return register

    def _add(self, entry: Entry) -> None:
        name = entry.name
        if not re.fullmatch(r"[a-z][a-z0-9_]*", name):
            raise FeatmixError(
                f"{name!r} cannot be a name for {self.group}=. Give lower-case letters, digits "
                f'and underscores, as in @register_{self.noun}("my_{self.noun}").'
            )
        if name in (self.entries if entry.is_builtin else self):
            raise FeatmixError(f"{self.group}={name} is registered twice. Choose another name.")
        self.entries[name] = entry

    def __getitem__(self, name: str) -> Entry:
        _import_builtins()
        return self.entries[name]

    def __iter__(self) -> Iterator[str]:
        _import_builtins()
        return iter(sorted(self.entries))

    def __len__(self) -> int:
        _import_builtins()
        return len(self.entries)

    def require(self, name: str) -> Entry:
        if name not in self:
            raise FeatmixError(
                f"{self.group}={name} is not registered.{did_you_mean(name, self)} If it is a "
                "plugin's, add --plugin FILE or install its package."
            )
        return self[name]


METHODS = Registry("aug", "method", "featmix.Augmentation")
TASKS = Registry("task", "task", "featmix.Task")
BACKBONES, DATASETS = Registry("backbone", "backbone"), Registry("dataset", "dataset")
REGISTRIES = (METHODS, BACKBONES, DATASETS, TASKS)


@cache
def _import_builtins() -> None:
    import_module("featmix.backbones.create")
    for package in map(import_module, ("featmix.datasets", "featmix.tasks", "featmix.methods")):
        for module in pkgutil.iter_modules(package.__path__, f"{package.__name__}."):
            import_module(module.name)
