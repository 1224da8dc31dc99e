"""Conditions such as `aug=none,moex`, which choose a table's runs and its baselines."""

import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import fields
from functools import cache
from typing import Any, NamedTuple

from featmix.backbones.settings import BackboneSettings
from featmix.config.training import OptimSettings, TrainSettings
from featmix.data.settings import DatasetSettings
from featmix.errors import FeatmixError, did_you_mean
from featmix.registry import METHODS
from featmix.report.dataset_names import path_endings
from featmix.report.results import Flat, RunResult, listing, methods_in, settings_of
from featmix.runs.result import is_folder_dataset
from featmix.runs.stored import PARSE_ERRORS, StoredRun
from featmix.settings import Rule, as_typed, flatten

SECTIONS: tuple[Any, ...] = (DatasetSettings, BackboneSettings, TrainSettings, OptimSettings)
GROUPS = ("dataset", "backbone", "optim", "task")  # `dataset=` stands for `dataset.name=`
PLUMBING = ("run.", "runtime.", "wandb.")
TAGS, ROOT = "run.tags", "dataset.root"
COMMA_OUTSIDE_BRACKETS = re.compile(r",(?![^\[]*\])")


class Condition(NamedTuple):
    key: str
    values: list[str]  # as typed; one of them must hold

    def __str__(self) -> str:
        return f"{self.key}={','.join(self.values)}"


class Subject(NamedTuple):
    """A run, or a cell of a table file."""

    settings: Flat
    config: Callable[[], Flat]  # slow to read, and needed only for keys that no recipe holds

    def values(self, key: str) -> Sequence[Any]:
        """One value, which is None if the key has no effect here; or all of its tags, or all the
        names of an own dataset."""
        if (
            key == "dataset.name"
            and is_folder_dataset(self.settings.get(key))
            and ROOT in self.settings
        ):
            return [self.settings[key], *path_endings(self.settings[ROOT])]
        if key in self.settings:
            return [self.settings[key]]
        if is_method_setting(key) and not _is_active(key, self.settings):
            return [None]
        rule = _rules().get(key)
        if key.startswith(PLUMBING) or (rule and not rule.in_recipe):
            value = self.config().get(key)
            return (value or [None]) if key == TAGS else [value]
        # A recipe leaves out the value that gives the behaviour from before a key was added.
        return [flatten({key: rule.neutral}).get(key) if rule else None]


def parse_condition(typed: str) -> Condition:
    key, _, text = (part.strip() for part in typed.partition("="))
    values = [value.strip() for value in COMMA_OUTSIDE_BRACKETS.split(text)]
    if not key or not all(values):
        raise FeatmixError(f"{typed} is not KEY=VALUE, as in aug=moex or optim.lr=0.1,0.2.")
    return Condition(f"{key}.name" if key in GROUPS else key, values)


def subject_of(run: RunResult) -> Subject:
    settings = run.conditions | run.settings | {"seed": run.seed}
    settings |= {ROOT: run.dataset_root} if run.dataset_root else {}
    return Subject(settings, lambda: flatten(run.stored.config))


def stored_recipe(run: StoredRun) -> tuple[Flat, int] | None:
    """Return a training's settings and seed, finished or not, if its folder tells them."""
    with suppress(*PARSE_ERRORS):
        if run.kind == "train":
            recipe = run.identity["recipe"] if run.identity else _recipe_from_config(run.config)
            return settings_of(recipe), int(recipe["seed"])
    return None


def _recipe_from_config(config: dict[str, Any]) -> dict[str, Any]:
    """For a folder without provenance.json. Hydra would need plugins, and 0.1 s for each."""
    methods = [name for name, is_active in config["aug"]["active"].items() if is_active]
    recipe = {
        "seed": config["seed"],
        "aug": {name: config["aug"].get(name, {}) for name in methods},
    }
    for section in _sections(methods):
        name = section.key.removeprefix("aug.")
        branch = recipe if name == section.key else recipe["aug"]
        values = config[name] if branch is recipe else branch[name]
        names = section.__dataclass_fields__
        own = section(**{key: values[key] for key in values if key in names})
        try:
            kept, left_out = own.recipe(), {*names, *own.inactive()}
        except FeatmixError:  # a plugin's dataset
            kept, left_out = {}, {"root"}
        # Tasks add keys of their own to a section.
        branch[name] = kept | {key: values[key] for key in values if key not in left_out}
    return recipe


def matches(subject: Subject, conditions: Sequence[Condition]) -> bool:
    return all(
        any(_is(key, value, typed) for value in subject.values(key) for typed in values)
        for key, values in conditions
    )


def check_conditions(
    conditions: Sequence[Condition], subjects: Sequence[Subject], option: str, noun: str = "run"
) -> None:
    """Refuses a key or a value that no subject has, and conditions that none meets together."""
    for key, values in conditions:
        found = list(dict.fromkeys(value for each in subjects for value in each.values(key)))
        if found == [None]:
            raise FeatmixError(f"{option}: no {noun} has {key}.{_known_keys(key, subjects)}")
        for typed in values:
            if not any(_is(key, value, typed) for value in found):
                known = [as_typed(value) for value in sorted(found, key=rank)]
                raise FeatmixError(
                    f"{option}: no {noun} has {key}={typed}.{did_you_mean(typed, known)} "
                    f"Its values are: {listing(known)}."
                )
    if not any(matches(subject, conditions) for subject in subjects):
        raise FeatmixError(f"{option}: no {noun} has {' and '.join(map(str, conditions))} at once.")


def unset_values(settings: Flat, keys: Sequence[str], has_start: bool) -> Flat:
    """Of keys that a recipe lacks, those that do have an effect, each with its value.

    `has_start` tells whether the run began with trained weights.
    """
    unset = {}
    for key in keys:
        is_idle = not has_start and _rules().get(key, Rule(meaning="")).needs_weights
        # Only a pre-training takes backbone.pretrained out of a recipe.
        if _is_active(key, settings) and not is_idle and key != "backbone.pretrained":
            unset[key] = Subject(settings, dict).values(key)[0]
    is_stack = len(methods_in(settings["aug"])) > 1
    return unset | ({"aug.one_of": ()} if "aug.one_of" in keys and is_stack else {})


def _is_active(key: str, settings: Flat) -> bool:
    """Whether the key is in a section that this recipe uses, and has an effect there."""
    for section in _sections(methods_in(settings["aug"])):
        names = {f"{section.key}.{each.name}": each.name for each in fields(section)}
        if key in names:
            own = {name: settings[each] for each, name in names.items() if each in settings}
            return names[key] not in section(**own).inactive()
    return False


def rank(value: Any) -> tuple[int, float, str]:
    """A sort key: absent first, then numbers by size, then text."""
    if value in (None, "none"):
        return 0, 0, ""
    return (1, value, "") if isinstance(value, int | float) else (2, 0, as_typed(value))


def is_method_setting(key: str) -> bool:
    sections = {"aug", *(name for entry in METHODS.values() for name in entry.target.sections)}
    return key.partition(".")[0] in sections or key.startswith("pretraining.aug.")


def _sections(methods: Iterable[str]) -> tuple[Any, ...]:
    targets = [METHODS[name].target for name in methods if name in METHODS]
    return *SECTIONS, *targets, *(each for target in targets for each in target.sections.values())


def _is(key: str, value: Any, typed: str) -> bool:
    """Whether `typed` spells the value, as 1e-3 does 0.001 and [moex,cutmix] does cutmix+moex."""
    if key == "aug":
        parts = re.split(r"[+,\s]+", typed.strip("[] "))
        parts += filter(None, [METHODS[each].target.extends for each in parts if each in METHODS])
        ours, theirs = ({frozenset(methods_in(p)) for p in ps} for ps in (value.split("+"), parts))
        return ours == theirs
    if isinstance(value, tuple):
        items = [item.strip() for item in typed.strip("[]").split(",") if item.strip()]
        return len(items) == len(value) and all(map(_is, [key] * len(items), value, items))
    if isinstance(value, str):
        return value in (typed, typed.strip("'\""))
    if value is None or isinstance(value, bool):
        return as_typed(value) == typed.lower()
    with suppress(ValueError):
        return bool(value == (int(typed) if typed.isdecimal() else float(typed)))
    return False


def _known_keys(key: str, subjects: Sequence[Subject]) -> str:
    keys = {each for subject in subjects for each in subject.settings}
    keys |= {each for each in subjects[0].config() if each.startswith("run.")}
    keys -= {key}
    endings = sorted(each for each in keys if each.endswith(f".{key}"))
    hint = f" Did you mean {endings[0]}?" if endings else did_you_mean(key, keys)
    return f"{hint} The keys are: {', '.join(sorted(keys))}."


def _rules() -> dict[str, Rule]:
    return _rules_of(_sections(METHODS))


@cache
def _rules_of(sections: tuple[Any, ...]) -> dict[str, Rule]:
    return {
        f"{section.key}.{each.name}": each.metadata["rule"]
        for section in sections
        for each in fields(section)
        if "rule" in each.metadata
    }
