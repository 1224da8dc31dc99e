"""A run's or a stage's identity, and the job that carries it."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cache
from typing import Any

from featmix.config.schema import Config
from featmix.errors import FeatmixError
from featmix.registry import BACKBONES, DATASETS, METHODS, TASKS
from featmix.runs.folder import RunFolder
from featmix.runs.job import Job, Result
from featmix.runs.source import module_digests
from featmix.runs.tracker import Tracker
from featmix.tables.dataset_names import is_own
from featmix.training.checkpoint import read_checkpoint
from featmix.training.context import RunContext
from featmix.training.settings import TrainSettings, check_devices
from featmix.training.task import Task

RESERVED_KEYS = frozenset(
    {"recipe", "data", "weights", "precision", "revisions", "batch_split", "stages", "pretraining"}
    | {"edited_files"}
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
    if is_own(config.dataset.name):  # results are copied without their config.yaml
        facts["dataset_root"] = config.dataset.root
    return Job(
        kind=kind,
        label=f"{config.dataset.name}-{config.backbone.label}-{label}-s{config.seed}",
        identity=identity,
        config=replace(config, run=replace(config.run, fresh=False)).stored(),
        shown_config=config.in_effect(),
        device=context.runtime.description,
        run=config.run,
        wandb=config.wandb,
        work=lambda folder, tracker: facts | work(folder, tracker),
        ranks=context.runtime.ranks,
        modules=module_digests([work.__module__, "featmix.pipeline.prepare", *_modules(config)]),
        contents=cache(lambda: context.dataset.contents() | more_contents()),
        can_resume=_can_resume,
    )


def _modules(config: Config) -> Iterator[str]:
    """Of the registered parts that a run uses, and of the classes that those extend."""
    methods = (METHODS[name] for name in config.aug.chosen)
    parts = (DATASETS[config.dataset.name], BACKBONES.get(config.backbone.name))
    for entry in filter(None, (*parts, TASKS[str(config.task.name)], *methods)):
        target = entry.load()
        yield from (each.__module__ for each in getattr(target, "__mro__", [target]))


def _can_resume(folder: RunFolder) -> bool:
    with suppress(FeatmixError):
        return not folder.checkpoint.exists() or bool(read_checkpoint(folder.checkpoint))
    return False
