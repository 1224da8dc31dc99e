"""From `--test-set NAME`, `NAME=PATH` or `PATH` to a test set."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from featmix.data.locate import plain, subfolder
from featmix.errors import FeatmixError, did_you_mean
from featmix.inference.eval_sets import OWN, EvalSet, no_other_sets, own_split
from featmix.runs.scores import PLAIN
from featmix.tasks.classification.eval_sets import corruptions, folders
from featmix.tasks.classification.eval_sets.classified import ClassifiedSet
from featmix.tasks.classification.task import Classification

# Each benchmark's folder as its archive unpacks, and its reader.
BENCHMARKS = {
    "cifar10_c": ("CIFAR-10-C", corruptions.read_cifar_c),
    "cifar100_c": ("CIFAR-100-C", corruptions.read_cifar_c),
    "imagenet_c": ("ImageNet-C", corruptions.read_imagenet_c),
    "imagenet_a": ("imagenet-a", folders.read_imagenet_subset),
    "imagenet_r": ("imagenet-r", folders.read_imagenet_subset),
}
BY_PLAIN_NAME = {plain(name): name for name in BENCHMARKS}
SPLITS = ("train", "val", "test")  # tables take these from result.json


def find_eval_set(task: Classification, asked: str, overrides: Mapping[str, Any]) -> EvalSet:
    if asked == OWN:
        return ClassifiedSet(**own_split(task))
    if task.samples != "images":
        raise no_other_sets(task.context.config)
    name, folder = _name_and_folder(asked)
    try:
        if name not in BENCHMARKS:
            assert folder is not None
            return folders.read_folder(name, folder, task, overrides)
        folder = folder or _locate(name, Path(task.context.config.dataset.root).expanduser())
        while inner := subfolder(folder, name):  # its parent was given, or the archive doubled it
            folder = inner
        return BENCHMARKS[name][1](name, folder, task, overrides)
    except OSError as error:
        raise FeatmixError(f"Cannot read {error.filename or name}: {error.strerror}.") from error


def _name_and_folder(asked: str) -> tuple[str, Path | None]:
    """A folder that is named as a benchmark is that benchmark."""
    name, is_named, path = asked.partition("=")
    if not is_named or os.path.isdir(asked):  # noqa: PTH112
        name, path = "", asked
    folder = Path(os.path.abspath(os.path.expanduser(path)))  # noqa: PTH100, PTH111
    if not (path and os.path.isdir(folder)):  # noqa: PTH112
        if not name and os.sep not in path and plain(path) in BY_PLAIN_NAME:
            return BY_PLAIN_NAME[plain(path)], None
        raise FeatmixError(
            f"--test-set {asked} is neither a folder nor one of {', '.join([OWN, *BENCHMARKS])}."
            f"{did_you_mean(asked, BENCHMARKS)}"
        )
    name = name or re.sub(r"[^\w.-]+", "_", folder.name).strip("_.-")
    if name.lower() in SPLITS or not PLAIN.fullmatch(name):
        raise FeatmixError(
            f"{name!r} cannot name the scores on {folder}. Give --test-set NAME=PATH, with a NAME "
            f"of up to 40 letters, digits, _, - and dots that is none of {', '.join(SPLITS)}."
        )
    return BY_PLAIN_NAME.get(plain(name), name), folder


def _locate(name: str, root: Path) -> Path:
    """`root` may be the dataset's own folder, so its parent counts too."""
    places = [root.absolute(), root.absolute().parent]
    if "FEATMIX_DATA" in os.environ:
        places.append(Path(os.environ["FEATMIX_DATA"]).expanduser().absolute())
    for place in places:
        if folder := subfolder(place, name):
            return folder
    raise FeatmixError(
        f"There is no {BENCHMARKS[name][0]}/ in {' or '.join(map(str, dict.fromkeys(places)))}. "
        f"Unpack it there, or give --test-set {name}=PATH."
    )
