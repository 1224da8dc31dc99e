"""The whole config, typed, and the checks that span its sections."""

from collections.abc import Iterable, Iterator, Sequence, Set
from dataclasses import asdict, field, replace
from functools import reduce
from typing import Any, ClassVar, TypeVar

from featmix.augment.method import Augmentation, alternatives, in_order
from featmix.backbones.settings import BackboneSettings
from featmix.config.pretraining import OWN_BACKBONE_KEYS, PretrainingSettings
from featmix.config.training import TRAINING_REVISION, OptimSettings, RuntimeSettings, TrainSettings
from featmix.data.settings import CLASS_KEYS, CROP_KEYS, PIXEL_KEYS, DatasetSettings
from featmix.errors import FeatmixError
from featmix.registry import BACKBONES, DATASETS, METHODS, TASKS, Component, Registry
from featmix.runs.identity import stack_label
from featmix.runs.settings import RunSettings, WandbSettings
from featmix.settings import Rule, Settings, setting

Section = TypeVar("Section", bound=Settings)


class ConfigHooks(Component):
    """For a task, or a method that depends on other sections of the config."""

    def inactive_beside(self, config: "Config") -> dict[str, str]:
        """As `inactive`, for the fields that other sections leave without effect."""
        return {}

    def check_config(self, config: "Config") -> None:
        """Refuse a config that it cannot work with."""


class TaskSettings(ConfigHooks):
    """What a `Task` declares to the config."""

    # What its datasets hold, and what its backbones read. Tasks that agree in these share them.
    samples: ClassVar[str] = "images"
    inputs: ClassVar[str] = "images"
    # A method suits the task if it needs nothing else: of "grid", "labels" and "eval_hooks".
    provides: ClassVar[Set[str]] = frozenset()
    # False if tensors change size from step to step. No step is then compiled or replayed.
    static_shapes: ClassVar[bool] = True
    # How often a training step calls each layer of its backbone.
    passes: ClassVar[int] = 1
    # The keys of `dataset` that it reads, beside those that all tasks read.
    dataset_keys: ClassVar[tuple[str, ...]] = (*CLASS_KEYS, *PIXEL_KEYS, *CROP_KEYS)
    # Its own keys that `featmix eval` may change.
    eval_keys: ClassVar[tuple[str, ...]] = ()

    def suits(self, method: Augmentation) -> bool:
        """`method` may also be the class."""
        hooks_fit = "eval_hooks" in self.provides or not method.acts_in_eval
        return method.needs <= self.provides and hooks_fit

    def why_unsuitable(self, method: Augmentation) -> str:
        """Sentences, for a method that needs more than the task provides."""
        missing = " and ".join(sorted(method.needs - self.provides))
        return f"it needs {missing}, which the task lacks."

    def backbone_input(self, config: "Config") -> tuple[int, int | Sequence[int]]:
        """What an image network is built for: 3 channels or 1, and a side or (H, W)."""
        return 3, config.dataset.image_size


class TaskChoice(Settings):
    """The `task` section. `config_class` gives it a subsection for each registered task."""

    key = "task"

    name: str | None = setting(None, "Set by `task=`. Default: the dataset's.", in_recipe=False)

    def inactive(self) -> dict[str, str]:
        return {name: f"the task is {self.name}" for name in TASKS if name != self.name}


class AugChoice(Settings):
    """The `aug` section. It has a subsection for every registered method, chosen or not, so that
    an experiment's `aug.moex.p` does no harm beside `aug=none`."""

    key = "aug"

    active: dict[str, bool] = setting({}, "Set by `aug=`.", in_recipe=False)
    one_of: list[str] = setting(
        [], "Each batch gets only one of these methods, with equal chance.", neutral=[]
    )

    @property
    def chosen(self) -> dict[str, Any]:
        """The settings of all that `aug=` names, in the order of application."""
        return in_order(getattr(self, name) for name in METHODS if self.active.get(name))

    @property
    def methods(self) -> dict[str, Augmentation]:
        """The chosen methods that act on a batch."""
        return {name: method for name, method in self.chosen.items() if not method.extends}

    @property
    def alternatives(self) -> list[str]:
        """The active methods of `one_of`, in the order of application, if there are several."""
        names = [name for name in self.methods if name in self.one_of]
        return names if len(names) > 1 else []

    @property
    def label(self) -> str:
        extended = {method.extends for method in self.chosen.values()}
        return stack_label((n for n in self.chosen if n not in extended), self.alternatives)

    def inactive(self) -> dict[str, str]:
        unused = (name for name in METHODS if not self.active.get(name))
        inactive = {name: f"aug= does not include {name}" for name in unused}
        if self.one_of and not self.alternatives:
            inactive["one_of"] = "aug= includes fewer than two of its methods"
        return inactive

    def recipe(self) -> dict[str, Any]:
        return super().recipe() | ({"one_of": self.alternatives} if self.alternatives else {})

    def check(self) -> None:
        for name in (*self.active, *self.one_of):
            if (base := METHODS.require(name).target.extends) and name in self.one_of:
                raise FeatmixError(f"{name} acts through {base}. Name that in aug.one_of.")
        alternatives(self.methods, self.alternatives)
        for name, method in self.chosen.items():
            if method.extends and method.extends not in self.chosen:
                raise FeatmixError(f"{name} builds on {method.extends}. Use aug={name}.")
        super().check()


class Config(Settings):
    """The framework's own sections. `config_class` adds those of the methods and tasks."""

    seed: int = setting(0, "Seeds the weights, order, crops and mixing.", minimum=0)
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

    @property
    def hooks(self) -> list[ConfigHooks]:
        return [part for part in self.components if isinstance(part, ConfigHooks)]

    def inactive(self) -> dict[str, str]:
        used = set(Config.__dataclass_fields__).union(*(part.sections for part in self.components))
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
        _check_fit(self)
        super().check()
        for part in self.hooks:
            part.check_config(self)
        if earlier := self.pretraining_config():
            self._check_pretraining(earlier)

    def _check_pretraining(self, earlier: "Config") -> None:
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
        """The pre-training's config, with this config's seed, network, runtime and logging."""
        if (own := self.pretraining.resolved) is None:
            return None
        start = {key: getattr(own.backbone, key) for key in OWN_BACKBONE_KEYS}
        shared = {key: getattr(self, key) for key in ("seed", "runtime", "run", "wandb")}
        return replace(own, backbone=replace(self.backbone, **start), **shared)

    def inactive_keys(self) -> dict[str, str]:
        """Each key or section that has no effect on this job, with the reason."""
        inactive = dict(_inactive_below(self))
        for part in self.hooks:
            inactive |= {part.path(name): why for name, why in part.inactive_beside(self).items()}
        if "labels" not in self.task_settings.provides:
            inactive["train.balanced"] = f"the samples of task={self.task.name} have no class"
        earlier = self.pretraining_config()
        if earlier:
            inactive["backbone.pretrained"] = "the pre-training gives the starting weights"
        elif not self.backbone.pretrained and self.backbone.weights is None:
            needing = (key for key, rule in rules_of(self) if rule.needs_weights)
            inactive |= dict.fromkeys(needing, "there are no starting weights")
        if not any(run.task_settings.static_shapes for run in (self, earlier) if run):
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
            entry = registry.get(section["name"])
            if entry and not entry.is_builtin and "options" in section and entry.options():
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
        """The revisions of the code that a run and all of its stages go through."""
        entries = (
            DATASETS[self.dataset.name],
            BACKBONES.get(self.backbone.name),
            TASKS[str(self.task.name)],
        )
        outside: dict[str, int | str] = {}
        for entry in filter(None, entries):
            outside |= entry.revisions()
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
        """The revisions of all the code that a run or any of its stages goes through."""
        revisions = self.shared_revisions() | self.method_revisions()
        for method in self.aug.chosen.values():
            revisions |= method.stage_revisions
        if earlier := self.pretraining_config():
            revisions |= earlier.revisions()
        return revisions

    def stored(self) -> dict[str, Any]:
        """For config.yaml: without unused plugins' settings, so that it opens without them."""
        keys: set[str] = set()
        for entry in (*METHODS.values(), *TASKS.values()):
            if not entry.is_builtin:
                keys |= {f"{entry.group}.{entry.name}", *entry.target.sections}
                keys |= {f"dataset.{key}" for key in getattr(entry.target, "dataset_keys", ())}
        stored = _without(asdict(self), keys & self.inactive_keys().keys())
        if self.pretraining.resolved is not None:
            stored["pretraining"]["resolved"] = self.pretraining.resolved.stored()
        return stored

    def in_effect(self) -> dict[str, Any]:
        """The config without inactive settings, with the active methods as one name."""
        shown = _without(asdict(self), ["aug.active", "pretraining", *self.inactive_keys()])
        if not self.aug.alternatives:
            shown["aug"].pop("one_of", None)
        shown["aug"]["name"] = self.aug.label
        if earlier := self.pretraining_config():
            shown["pretraining"] = _without(earlier.in_effect(), ["runtime", "run", "wandb"])
        return shown


def _check_fit(config: Config) -> None:
    """Refuse a dataset, task, backbone and methods that do not suit each other."""
    task, dataset, backbone = config.task_settings, config.dataset.name, config.backbone.name
    if (held := TASKS[config.dataset.task].target.samples) != task.samples:
        raise FeatmixError(
            f"task={config.task.name} needs {task.samples}, and dataset={dataset} holds {held}."
        )
    # timm's networks and featmix's own read images, unless they are registered for a task.
    entry = BACKBONES.get(backbone)
    reads = TASKS.require(entry.task).target.inputs if entry and entry.task else "images"
    if reads != task.inputs and (not entry or entry.task or entry.is_builtin):
        remedy = _with_inputs(BACKBONES, task.inputs) or _with_inputs(DATASETS, reads)
        raise FeatmixError(
            f"dataset={dataset} gives {task.inputs}, and {backbone} reads {reads}. Use {remedy}."
        )
    for name, method in config.aug.methods.items():
        if not task.suits(method):
            suitable = ", ".join(n for n, entry in METHODS.items() if task.suits(entry.target))
            raise FeatmixError(
                f"aug={name} does not suit dataset={dataset}: {task.why_unsuitable(method)} "
                f"These do: {suitable or 'none'}."
            )


def _with_inputs(registry: Registry, inputs: str) -> str:
    tasks = [name for name, entry in TASKS.items() if entry.target.inputs == inputs]
    names = " or ".join(name for name, entry in registry.items() if entry.task in tasks)
    return names and f"{registry.group}={names}"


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


def _without(tree: dict[str, Any], keys: Iterable[str]) -> dict[str, Any]:
    for key in keys:
        *parents, last = key.split(".")
        branch = tree
        for parent in parents:
            branch = branch.get(parent, {})
        branch.pop(last, None)
    return tree
