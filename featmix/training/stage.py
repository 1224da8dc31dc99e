"""A stage is a piece of work with a folder of its own: done once, resumed if stopped, then reused.

Training is the last stage of a run. Mining masks and learning subwords are stages before it.
"""

import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from featmix import plugins
from featmix.config.schema import Config
from featmix.config.training import TrainSettings, check_devices
from featmix.data.samples import SampleSet
from featmix.errors import FeatmixError
from featmix.registry import BACKBONES, DATASETS, METHODS, TASKS, Entry
from featmix.runs.folder import RunFolder
from featmix.runs.identity import digest
from featmix.runs.provenance import changed_contents, module_digests, other_code
from featmix.runs.tracker import Tracker
from featmix.settings import flatten
from featmix.training.context import RunContext
from featmix.training.task import Task

# The keys of an identity that a task's fingerprint must not use.
RESERVED_KEYS = frozenset(
    {"recipe", "data", "weights", "precision", "revisions", "batch_split", "stages", "pretraining"}
    | {"edited_files", "loaded_weights", "suited_settings"}
)

# Every rank calls a stage's work. What it returns on rank 0 goes into result.json.
StageWork = Callable[[RunFolder, Tracker], dict[str, Any]]
Stages = Mapping[str, "Stage"]


class Workload(NamedTuple):
    """What a stage computes, for an estimate of its time."""

    train: TrainSettings | None = None  # None if it trains nothing
    samples: int = 0  # in an epoch, or in all if it trains nothing


@dataclass(frozen=True, kw_only=True)
class Stage:
    """Make one with `new_stage`."""

    kind: str  # "train", "mining", "pool" or "subwords"
    label: str  # the folder's name, up to the hash
    context: RunContext
    identity: dict[str, Any]  # all that decides the result
    work: StageWork
    needs: Stages = field(default_factory=dict)  # all that must finish first, in order
    data: Mapping[str, SampleSet]  # the samples that it reads, by name
    workload: Workload = field(default_factory=Workload)
    is_final: bool = False  # True for the training that the command asks for
    has_own_command: bool = False  # True if only that command may restart it, as for a pre-training
    fresh: bool = False  # True if an existing folder is to be replaced
    modules: dict[str, str] = field(default_factory=dict)  # digests of the code that it runs
    outside_modules: frozenset[str] = frozenset()  # those whose source its folder keeps

    @cached_property
    def hash(self) -> str:
        return digest(self.identity)

    @cached_property
    def folder(self) -> RunFolder:
        return RunFolder(Path(self.context.config.run.root) / f"{self.label}-{self.hash}")

    @cached_property
    def contents(self) -> dict[str, str]:
        """A digest of the files of each part of `data`, where one is known."""
        return {name: found for name, part in self.data.items() if (found := part.contents())}

    @property
    def reusable(self) -> bool:
        return self.folder.finished and not self.fresh and not self.changed_inputs()

    def changed_inputs(self) -> list[str]:
        """Name what differs from the folder's inputs, although the hash is the same.

        The hash holds the labels as numbers, and misses edits that keep a file's name and size.
        """
        recorded = (self.folder.read_provenance() or {}).get("contents")
        splits = changed_contents(recorded, self.contents) if recorded else []
        changed = [f"{split} files" for split in splits]
        dataset = self.context.dataset
        if not dataset.official and self.folder.checkpoint.exists():
            with suppress(Exception):  # A damaged checkpoint is reported when it is needed.
                card = torch.load(self.folder.checkpoint, "cpu", weights_only=True, mmap=True)
                if card["classes"] != dataset.classes:
                    changed.append("class names")
        return changed


class HasStages:
    """A further base class for a method or task that needs work done before the training.

    In each hook, `stages` are all of the run's earlier stages, by name.
    """

    def stages(self, context: RunContext, earlier: Stages) -> Stages:
        """Describe its stages. `earlier` are those of the method that it extends."""
        raise NotImplementedError

    def in_run(self, config: Config) -> Any:
        """Return the form that a method takes in a run with this config."""
        return self

    def adapt_task(self, task: Task) -> Task:
        """Return the task to train or score with. No stage need have run."""
        return task

    def report_stages(self, context: RunContext, stages: Stages, out: Path) -> dict[str, Any]:
        """Write plots of the stages' outputs to `out`, and return further keys for result.json."""
        return {}

    def use_stages(self, task: Task, stages: Stages) -> None:
        """Give the stages' outputs to the task, before it builds its model."""

    def load_weights(self, model: nn.Module, stages: Stages) -> None:
        """Load the weights that a stage has trained, if the run starts from those."""


def new_stage(
    context: RunContext, kind: str, identity: dict[str, Any], work: StageWork, **fields: Any
) -> Stage:
    """Make a stage, with a record of the code that it runs. `fields` go to `Stage`."""
    config, parts = context.config, parts_of(context.config)
    if unnamed := unnamed_plugins(context, identity):
        revisions = {"plugins": "+".join(sorted(unnamed.values()))}
        identity = identity | {"revisions": identity["revisions"] | revisions}
    targets = [part.target for part in parts]
    roots = [base.__module__ for target in targets for base in getattr(target, "__mro__", [target])]
    modules = module_digests(["featmix.training.prepare", *roots])
    own_parts = [part for part in parts if not part.is_builtin]
    outside = {*unnamed, *(name for p in own_parts for name in (p.origin, p.target.__module__))}
    if outside:
        modules |= plugins.executed_files
    outside.update(*(stage.outside_modules for stage in fields.get("needs", {}).values()))
    fields = {"label": folder_label(config, kind), "data": context.dataset.splits(), **fields}
    fields["outside_modules"] = frozenset(outside)
    stage = Stage(
        kind=kind, context=context, identity=identity, work=work, modules=modules, **fields
    )
    return replace(stage, fresh=config.run.fresh and _obeys_fresh(stage))


def _obeys_fresh(stage: Stage) -> bool:
    """Other runs share an earlier stage, so `run.fresh` keeps one that this code has finished."""
    if stage.is_final or not stage.folder.finished or any(s.fresh for s in stage.needs.values()):
        return True
    is_other_code = bool(other_code(stage.folder.read_provenance() or {}))
    return is_other_code and not stage.context.config.run.keep_other_code


def folder_label(config: Config, name: str) -> str:
    return f"{config.dataset.name}-{config.backbone.label}-{name}-s{config.seed}"


def training_identity(
    task: Task, recipe: dict[str, Any], revisions: Mapping[str, int | str]
) -> dict[str, Any]:
    """Return a recipe together with the data, weights and code that also decide its result."""
    context, fingerprint = task.context, task.fingerprint()
    if reserved := fingerprint.keys() & RESERVED_KEYS:
        raise FeatmixError(
            f"{type(task).__name__}.fingerprint gives {min(reserved)}, a key of featmix's. "
            "Rename it."
        )
    return {
        **fingerprint,
        "recipe": recipe,
        "data": context.dataset.fingerprint(),
        "weights": context.start.fingerprint,
        "precision": context.runtime.precision,
        "revisions": {**context.config.shared_revisions(), **revisions},
    }


def batch_split(context: RunContext, section: str, train: TrainSettings) -> dict[str, int]:
    """Return how a batch is split, for the hash. Refuse a split that cannot work."""
    runtime = context.runtime
    check_devices(section, train.batch_size, train.accumulation, runtime.devices)
    is_split = runtime.devices * train.accumulation > 1
    if runtime.cuda_graph is True and (runtime.recompute or is_split):
        raise FeatmixError(
            "runtime.cuda_graph=true does not work beside several devices, runtime.recompute "
            f"or {section}.accumulation. Set runtime.cuda_graph=auto."
        )
    return {"devices": runtime.devices, "accumulation": train.accumulation}


def parts_of(config: Config) -> list[Entry]:
    """Return the registered dataset, backbone, task and methods of a run and its pre-training."""
    parts = [DATASETS[config.dataset.name], TASKS[str(config.task.name)]]
    parts += [METHODS[name] for name in config.aug.chosen]
    if config.backbone.name in BACKBONES:
        parts.append(BACKBONES[config.backbone.name])
    pretraining = config.pretraining_config()
    return parts + parts_of(pretraining) if pretraining else parts


def unnamed_plugins(context: RunContext, identity: dict[str, Any]) -> dict[str, str]:
    """Return, by module, the revisions of the plugins that affect a stage and are no part of it.

    A plugin is left out only if it merely registers names, and the stage uses none of them.
    """
    named = [
        part.origin
        for part in parts_of(context.config)
        if not part.is_builtin and f"{part.group}.{part.name}" in identity["revisions"]
    ]
    modules = plugins.acting_plugins()
    names = {*map(str, flatten(identity.get("recipe", {})).values())}
    names |= plugins.quoted_names(*named, *modules)
    modules |= {BACKBONES[name].origin for name in names if name in BACKBONES}
    if timm := sys.modules.get("timm"):  # A plugin that registers a model with timm imports it.
        names.add(getattr(context.start.model, "pretrained_cfg", {}).get("architecture", ""))
        modules |= {timm.models.model_entrypoint(n).__module__ for n in names if timm.is_model(n)}
    roots = {module.partition(".")[0] for module in modules} - {*plugins.reached_from(*named)}
    revisions = plugins.plugin_revisions()
    return {root: revisions[root] for root in roots & revisions.keys()}
