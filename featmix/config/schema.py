"""The whole config, typed. Imports no torch, so errors and recipes come at once."""

from collections.abc import Iterator
from dataclasses import asdict, field, replace
from functools import reduce
from typing import Any, TypeVar

from featmix.backbones.settings import BackboneSettings
from featmix.config.choices import AugChoice, TaskChoice
from featmix.config.fit import check_fit
from featmix.config.pretraining import OWN_BACKBONE_KEYS, PretrainingSettings
from featmix.config.training import (
    TRAINING_REVISION,
    OptimSettings,
    RuntimeSettings,
    TrainSettings,
)
from featmix.data.settings import DatasetSettings
from featmix.errors import FeatmixError
from featmix.registry import BACKBONES, DATASETS, METHODS, TASKS, Component
from featmix.runs.settings import RunSettings, WandbSettings
from featmix.settings import Rule, Settings, setting
from featmix.training.task_settings import TaskSettings

Section = TypeVar("Section", bound=Settings)


class Config(Settings):
    """The framework's own sections. `assembly` adds those of the methods and tasks."""

    seed: int = setting(0, "Decides the initial weights, order, crops and mixing.", minimum=0)
    dataset: DatasetSettings = field(default_factory=DatasetSettings)
    backbone: BackboneSettings = field(default_factory=BackboneSettings)
    aug: AugChoice = field(default_factory=AugChoice)
    task: TaskChoice = field(default_factory=TaskChoice)
    pretraining: PretrainingSettings = field(default_factory=PretrainingSettings)
    train: TrainSettings = field(default_factory=TrainSettings)
    optim: OptimSettings = field(default_factory=OptimSettings)
    runtime: RuntimeSettings = field(default_factory=RuntimeSettings)
    run: RunSettings = field(default_factory=RunSettings)
    wandb: WandbSettings = field(default_factory=WandbSettings)

    def section(self, kind: type[Section]) -> Section:
        """The settings under `kind.key`."""
        return reduce(getattr, kind.key.split("."), self)  # type: ignore[return-value]

    @property
    def task_settings(self) -> TaskSettings:
        return getattr(self.task, str(self.task.name))

    @property
    def components(self) -> list[Component]:
        """The task and the methods in use."""
        return [self.task_settings, *self.aug.chosen.values()]

    def inactive(self) -> dict[str, str]:
        used = {
            *Config.__dataclass_fields__,
            *(s for each in self.components for s in each.sections),
        }
        return {
            section: f"it belongs to {entry.group}={entry.name}"
            for entry in (*METHODS.values(), *TASKS.values())
            for section in entry.target.sections
            if section not in used
        }

    def check(self) -> None:
        self.dataset.check()
        TASKS.require(str(self.task.name))
        self.aug.check()
        check_fit(self)
        super().check()
        for each in self.components:
            each.check_config(self)
        if not (earlier := self.pretraining_config()):
            return
        if self.backbone.weights is not None:
            raise FeatmixError("backbone.weights and pretraining both give the start. Drop one.")
        for name, method in (self.aug.methods | earlier.aug.methods).items():
            if method.stage_revisions:
                raise FeatmixError(
                    f"aug={name} has stages of its own, and does not work with pretraining. Train "
                    "the first run, and give its folder to the second as backbone.weights."
                )
        for name, method in earlier.aug.methods.items():
            if method.acts_in_eval:
                raise FeatmixError(
                    f"pretraining.aug={name} acts at test time too, and a run takes only the "
                    "plain backbone of its pre-training. Choose another method."
                )
        earlier.check()

    def pretraining_config(self) -> "Config | None":
        """It follows this config's seed, network and plumbing, also after a `replace`."""
        if (own := self.pretraining.resolved) is None:
            return None
        start = {key: getattr(own.backbone, key) for key in OWN_BACKBONE_KEYS}
        shared = {key: getattr(self, key) for key in ("seed", "runtime", "run", "wandb")}
        return replace(own, backbone=replace(self.backbone, **start), **shared)

    def inactive_keys(self) -> dict[str, str]:
        """Each key or section that has no effect on this job, with the reason."""
        inactive = dict(_inactive_below(self))
        for each in self.components:
            inactive |= {each.path(name): why for name, why in each.inactive_beside(self).items()}
        earlier = self.pretraining_config()
        if earlier:
            inactive["backbone.pretrained"] = "the pre-training gives the starting weights"
        elif not self.backbone.pretrained and self.backbone.weights is None:
            needing = (key for key, rule in rules_of(self) if rule.needs_weights)
            inactive |= dict.fromkeys(needing, "there are no starting weights")
        if not any(each.task_settings.static_shapes for each in (self, earlier) if each):
            for key in ("compile", "cuda_graph"):
                if getattr(self.runtime, key) is True:
                    inactive[f"runtime.{key}"] = "this task's tensors change size from step to step"
        return inactive

    def recipe(self) -> dict[str, Any]:
        """The config without paths, logging, speed switches and inactive settings."""
        plumbing = ["pretraining", "runtime", "run", "wandb"]
        recipe = _without(super().recipe(), [*plumbing, *self.inactive_keys()])
        for registry in (BACKBONES, DATASETS):
            section = recipe[registry.group]
            # The hash takes None for absent, and a plugin's option may have another default.
            if (
                (entry := registry.get(section["name"]))
                and "options" in section
                and entry.options()
            ):
                section["options"] = {
                    k: "null" if v is None else v for k, v in section["options"].items()
                }
        task = recipe.pop("task")
        if self.task.name != self.dataset.task or any(task.values()):
            recipe["task"] = {"name": self.task.name, **task}
        if earlier := self.pretraining_config():
            recipe["pretraining"] = {"methods": earlier.aug.label} | earlier.recipe()
            del recipe["pretraining"]["seed"]
        return recipe

    def shared_revisions(self) -> dict[str, int | str]:
        """Of the code that a run and all of its stages go through."""
        entries = (
            DATASETS[self.dataset.name],
            BACKBONES.get(self.backbone.name),
            TASKS[str(self.task.name)],
        )
        outside = {
            key: value for each in entries if each for key, value in each.revisions().items()
        }
        # A built-in task's first revision is left out, as the hashes of earlier runs lack it.
        task = self.task_settings
        own = {task.key: task.revision} if task.revision != 1 else {}
        return {"training": TRAINING_REVISION, **own, **outside}

    def method_revisions(self) -> dict[str, int | str]:
        revisions: dict[str, int | str] = {}
        for name, method in self.aug.chosen.items():
            revisions |= METHODS[name].revisions() or {name: method.revision}
        return revisions

    def revisions(self) -> dict[str, int | str]:
        """Of all the code that a run or any of its stages goes through."""
        revisions = self.shared_revisions() | self.method_revisions()
        for method in self.aug.chosen.values():
            revisions |= method.stage_revisions
        if earlier := self.pretraining_config():
            revisions |= earlier.revisions()
        return revisions

    def stored(self) -> dict[str, Any]:
        """For config.yaml: without unused plugins' settings, so that it opens without them."""
        outside = [each for each in (*METHODS.values(), *TASKS.values()) if not each.is_builtin]
        keys = {f"{each.group}.{each.name}" for each in outside}
        keys |= {section for each in outside for section in each.target.sections}
        keys |= {
            f"dataset.{key}" for each in outside for key in getattr(each.target, "dataset_keys", ())
        }
        stored = _without(asdict(self), list(keys & self.inactive_keys().keys()))
        if self.pretraining.resolved is not None:
            stored["pretraining"]["resolved"] = self.pretraining.resolved.stored()
        return stored

    def in_effect(self) -> dict[str, Any]:
        """The config without inactive settings, with the active methods as one name."""
        unused = [*self.inactive_keys(), *["aug.one_of"] * (not self.aug.alternatives)]
        shown = _without(asdict(self), ["aug.active", "pretraining", *unused])
        shown["aug"]["name"] = self.aug.label
        if earlier := self.pretraining_config():
            shown["pretraining"] = _without(earlier.in_effect(), ["runtime", "run", "wandb"])
        return shown


def rules_of(section: Settings) -> Iterator[tuple[str, Rule]]:
    """Each key below the section, as it is typed, with its rule."""
    for name, value, rule in section.entries():
        if isinstance(value, Settings):
            yield from rules_of(value)
        elif rule is not None:
            yield section.path(name), rule


def _inactive_below(section: Settings) -> Iterator[tuple[str, str]]:
    inactive = section.inactive()
    for name, value, _ in section.entries():
        if name in inactive:
            yield section.path(name), inactive[name]
        elif isinstance(value, Settings):
            yield from _inactive_below(value)


def _without(tree: dict[str, Any], keys: list[str]) -> dict[str, Any]:
    for key in keys:
        *parents, last = key.split(".")
        branch = tree
        for parent in parents:
            branch = branch.get(parent, {})
        branch.pop(last, None)
    return tree
