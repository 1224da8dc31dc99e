"""Defaults that follow from the parts that were chosen.

The recipes in conf/ state them through these resolvers. A value that the user writes replaces the
whole `${...}`, and a run stores the resolved value, so neither is ever adapted.
"""

import math
import os
from contextlib import suppress
from dataclasses import replace
from statistics import median
from typing import Any

from omegaconf import OmegaConf

from featmix.backbones.settings import has_pretrained_weights
from featmix.data.settings import DatasetSettings
from featmix.registry import DATASETS, TASKS

# The input size of a plugin's dataset, until its images have been looked at.
FROM_IMAGES = "from_images"
SMALLEST_INPUT, LARGEST_INPUT = 32, 224
# Above this, a plugin's dataset has the fine-tuning recipe of dataset=folder.
LARGEST_SMALL_INPUT = 64
MEASURED_IMAGES = 16

_typical_sides: dict[tuple[Any, str, str], int] = {}


def follows_its_images(dataset: str | None) -> bool:
    """Whether it is a plugin's dataset of images, which has no recipe in conf/."""
    entry = DATASETS.get(str(dataset))
    task = entry and not entry.is_builtin and TASKS.get(str(entry.task))
    return bool(task and task.target.samples == "images")


def input_size_for(settings: DatasetSettings) -> int:
    """The short side of a typical image, rounded down to a multiple of 32."""
    settings = replace(settings, image_size=SMALLEST_INPUT)
    settings.make_paths_absolute()
    # Every job of a sweep asks.
    key = (DATASETS[settings.name].target, settings.root, repr(settings.options))
    if key not in _typical_sides:
        _typical_sides[key] = _typical_side(settings)
    return min(max(_typical_sides[key] // 32 * 32, SMALLEST_INPUT), LARGEST_INPUT)


def _typical_side(settings: DatasetSettings) -> int:
    from featmix.data.catalog import read_dataset
    from featmix.data.images import ArrayImages, FileImages, TorchImages
    from featmix.data.samples import Unreadable

    dataset = read_dataset(settings, needs_train=False)
    images, sides = dataset.train or dataset.test, []
    if isinstance(images, FileImages | ArrayImages | TorchImages):
        for index in range(0, len(images), math.ceil(len(images) / MEASURED_IMAGES)):
            with suppress(Unreadable):  # `featmix data check` must get as far as listing these
                sides.append(min(images.load(index).size))
    return int(median(sides or [0]))


def _has_start(*, _root_: Any) -> bool:
    backbone = _root_.backbone
    return bool(backbone.pretrained or backbone.weights or any(_root_.pretraining.values()))


def _warmup(length: float, *, _root_: Any) -> float:
    """A warm-up that would take the whole run takes a fifth of it."""
    epochs = int(_root_.train.epochs)
    return length if length < epochs else epochs / 5


def _averaged(count: int, *, _root_: Any) -> int:
    """An average that would span the whole run spans a fifth of it."""
    epochs = int(_root_.train.epochs)
    return math.ceil(epochs / 5) if 1 < epochs <= count else count


def _micro_batches(max_images: int, *, _root_: Any) -> int:
    """The number of micro-batches that puts at most `max_images` on a device at once."""
    devices = _root_.runtime.devices
    if not str(devices).isdecimal():  # auto: as many as torchrun or submitit has started
        variable = "SLURM_NTASKS" if "SUBMITIT_EXECUTOR" in os.environ else "WORLD_SIZE"
        devices = os.environ.get(variable, 1)
    return math.ceil(int(_root_.train.batch_size) / max(int(devices), 1) / max_images)


def _slurm_memory(gb_per_cpu: int, *, _parent_: Any) -> int | None:
    """The memory for a node. Slurm refuses two ways of asking for memory at once."""
    further = _parent_.additional_parameters
    if _parent_.mem_per_cpu or _parent_.mem_per_gpu or any(k.startswith("mem") for k in further):
        return None
    return gb_per_cpu * (_parent_.cpus_per_task or 1) * _parent_.tasks_per_node


def register_resolvers() -> None:
    resolvers: dict[str, Any] = {
        "if": lambda condition, value, otherwise: value if condition else otherwise,
        "has_pretrained_weights": has_pretrained_weights,
        "has_starting_weights": _has_start,
        "scaled_rate": lambda lr, batch, base_batch: round(lr * int(batch) / base_batch, 12),
        "warmup_epochs": _warmup,
        "averaged_epochs": _averaged,
        "micro_batches": _micro_batches,
        "device_count": lambda devices: 1 if devices == "auto" else devices,
        "slurm_gpus": lambda devices, tasks, nodes: devices if tasks * nodes == 1 else tasks,
        "slurm_cpus": lambda n, devices, tasks, nodes: n * devices if tasks * nodes == 1 else n,
        "slurm_memory": _slurm_memory,
    }
    for name, resolver in resolvers.items():
        OmegaConf.register_new_resolver(f"featmix.{name}", resolver, replace=True)
