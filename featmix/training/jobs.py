"""A run's or a stage's identity, and the job that carries it."""

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch

from featmix import plugins
from featmix.augment.method import Augmentation
from featmix.config.schema import Config
from featmix.config.training import TrainSettings, check_devices
from featmix.data.dataset import Dataset
from featmix.errors import FeatmixError
from featmix.registry import BACKBONES, DATASETS, METHODS, TASKS, Entry
from featmix.runs.folder import RunFolder
from featmix.runs.job import Job, Result
from featmix.runs.provenance import module_digests
from featmix.runs.result import is_folder_dataset
from featmix.runs.tracker import Tracker
from featmix.settings import flatten
from featmix.training.checkpoint import read_checkpoint
from featmix.training.context import RunContext
from featmix.training.task import Task

RESERVED_KEYS = frozenset(
    {"recipe", "data", "weights", "precision", "revisions", "batch_split", "stages", "pretraining"}
    | {"edited_files", "loaded_weights", "suited_settings"}
)


def identity_of(
    task: Task, recipe: dict[str, Any], revisions: Mapping[str, int | str]
) -> dict[str, Any]:
    """A recipe, and what else moves its result."""
    context, own = task.context, task.fingerprint()
    for key in own.keys() & RESERVED_KEYS:
        raise FeatmixError(
            f"{type(task).__name__}.fingerprint gives {key}, a key of featmix's. Rename it."
        )
    return {
        **own,
        "recipe": recipe,
        "data": context.dataset.fingerprint(),
        "weights": context.start.fingerprint,
        "precision": context.runtime.precision,
        "revisions": {**context.config.shared_revisions(), **revisions},
    }


def batch_split(context: RunContext, section: str, train: TrainSettings) -> dict[str, int]:
    """How a batch is split, for the hash. Refuses a split that cannot work."""
    runtime = context.runtime
    check_devices(section, train.batch_size, train.accumulation, runtime.devices)
    is_split = runtime.devices * train.accumulation > 1
    if runtime.cuda_graph is True and (runtime.recompute or is_split):
        raise FeatmixError(
            "runtime.cuda_graph=true does not work beside several devices, runtime.recompute "
            f"or {section}.accumulation. Set runtime.cuda_graph=auto."
        )
    return {"devices": runtime.devices, "accumulation": train.accumulation}


def make_job(
    context: RunContext,
    kind: str,
    label: str,
    identity: dict[str, Any],
    work: Callable[[RunFolder, Tracker], Result],
    more_contents: Callable[[], dict[str, str]] = dict,
) -> Job:
    """`more_contents` gives digests of the files that it depends on, besides the dataset's."""
    config = context.config
    facts: dict[str, Any] = {"data_shortfalls": context.dataset.shortfalls}
    if is_folder_dataset(config.dataset.name):  # results are copied without their config.yaml
        facts["dataset_root"] = config.dataset.root
    if unnamed := _unnamed_plugins(context, identity):
        identity = identity | {"revisions": identity["revisions"] | {"plugins": unnamed}}
    modules = module_digests([work.__module__, "featmix.training.prepare", *_modules(config)])
    if unnamed or not all(entry.is_builtin for entry in _entries(config)):
        modules |= plugins.executed_files
    for_repeats = replace(config.run, fresh=False, keep_other_code=False, trial=False)
    return Job(
        kind=kind,
        label=f"{config.dataset.name}-{config.backbone.label}-{label}-s{config.seed}",
        identity=identity,
        config=replace(config, run=for_repeats).stored(),
        shown_config=config.in_effect(),
        device=context.runtime.description,
        run=config.run,
        wandb=config.wandb,
        work=lambda folder, tracker: facts | work(folder, tracker),
        ranks=context.runtime.ranks,
        modules=modules,
        contents=cache(lambda: context.dataset.contents() | more_contents()),
        can_resume=_can_resume,
        has_other_classes=partial(_has_other_classes, context.dataset),
    )


def has_outside_layers(context: RunContext) -> bool:
    """Whether outside code builds any part of the network or of the methods' weights."""
    config = context.config
    parts = [e.load() for e in _entries(config) if not e.is_builtin and e.group != "dataset"]
    if any(getattr(p, "create_weights", None) is not Augmentation.create_weights for p in parts):
        return True
    identity = {"recipe": config.recipe(), "revisions": config.revisions()}
    return bool(_unnamed_plugins(context, identity))


def _entries(config: Config) -> list[Entry]:
    """The registered parts that a run and its pre-training use."""
    methods = (METHODS[name] for name in config.aug.chosen)
    parts = (DATASETS[config.dataset.name], BACKBONES.get(config.backbone.name))
    own = list(filter(None, (*parts, TASKS[str(config.task.name)], *methods)))
    earlier = config.pretraining_config()
    return own + _entries(earlier) if earlier else own


def _modules(config: Config) -> Iterator[str]:
    """Of those parts, and of the classes that they extend."""
    for entry in _entries(config):
        target = entry.load()
        yield from (base.__module__ for base in getattr(target, "__mro__", [target]))


def _unnamed_plugins(context: RunContext, identity: dict[str, Any]) -> str:
    """The revisions of the outside code that reaches a job other than as one of its parts.

    A plugin is left out only if it merely offers things by name, and the job names none of them.
    """
    parts = [
        entry.origin
        for entry in _entries(context.config)
        if not entry.is_builtin and f"{entry.group}.{entry.name}" in identity["revisions"]
    ]
    modules = plugins.acting_plugins()
    names = {*map(str, flatten(identity.get("recipe", {})).values())}
    names |= plugins.quoted_names(*parts, *modules)
    modules |= {BACKBONES[name].origin for name in names if name in BACKBONES}
    if timm := sys.modules.get("timm"):  # whatever registers with timm has imported it
        names.add(getattr(context.start.model, "pretrained_cfg", {}).get("architecture", ""))
        modules |= {timm.models.model_entrypoint(n).__module__ for n in names if timm.is_model(n)}
    roots = {module.partition(".")[0] for module in modules} - {*plugins.reached_from(*parts)}
    revisions = plugins.plugin_revisions()
    return "+".join(sorted(revisions[root] for root in roots & revisions.keys()))


def _has_other_classes(dataset: Dataset, folder: RunFolder) -> bool:
    """The hash holds the labels as numbers, and the checkpoint their names."""
    if dataset.official or not folder.checkpoint.exists():
        return False
    with suppress(Exception):  # a damaged file fails in every way, and is named when it is needed
        card = torch.load(folder.checkpoint, "cpu", weights_only=True, mmap=True)
        return card["classes"] != dataset.classes
    return False


def _can_resume(folder: RunFolder) -> bool:
    with suppress(FeatmixError):
        return not folder.checkpoint.exists() or bool(read_checkpoint(folder.checkpoint))
    return False
