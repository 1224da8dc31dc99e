"""Whether a config's dataset, task, backbone and methods suit each other."""

from typing import TYPE_CHECKING

from featmix.errors import FeatmixError
from featmix.registry import BACKBONES, DATASETS, METHODS, TASKS, Registry

if TYPE_CHECKING:
    from featmix.config.schema import Config


def check_fit(config: "Config") -> None:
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
            suitable = ", ".join(n for n, each in METHODS.items() if task.suits(each.target))
            raise FeatmixError(
                f"aug={name} does not suit dataset={dataset}: {task.why_unsuitable(method)} "
                f"These do: {suitable or 'none'}."
            )


def _with_inputs(registry: Registry, inputs: str) -> str:
    tasks = [name for name, entry in TASKS.items() if entry.target.inputs == inputs]
    names = " or ".join(name for name, entry in registry.items() if entry.task in tasks)
    return names and f"{registry.group}={names}"
