"""Loads a trained network from a run's folder, an export or another tool's weights file.

`read_model` reads the files, and `build_model` makes the network from them. `featmix eval` starts
its ranks between the two steps. Everything else calls `load_model`, which takes both.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, cast

import numpy as np
import torch

from featmix import plugins, rng
from featmix.augment.augmented import Augmented
from featmix.backbones.weights import ExportFolder, refuse_other_grid
from featmix.config.compose import stored_config
from featmix.config.overrides import parse
from featmix.config.pretraining import PretrainingSettings
from featmix.config.schema import Config
from featmix.console import warn
from featmix.data.catalog import open_dataset
from featmix.data.dataset import Dataset
from featmix.data.images import ArrayImages
from featmix.errors import FeatmixError
from featmix.inference.classifier import Classifier
from featmix.inference.weights_file import FileOptions, WeightsFile
from featmix.ranks import ALONE, Ranks
from featmix.registry import BACKBONES, METHODS, TASKS
from featmix.runs.folder import RunFolder
from featmix.training.checkpoint import read_weights, restore_net
from featmix.training.context import RunContext, open_context
from featmix.training.prepare import create_task
from featmix.training.task import Task
from featmix.training.trainer import augmentations, make_net

# These settings may differ between training and predicting.
PREDICT_KEYS = (
    *("runtime.device", "runtime.precision", "train.batch_size"),
    *("dataset.cut_banner", "dataset.pixel_range"),
)


@dataclass(frozen=True)
class SavedModel:
    """All that was read from the disk."""

    path: Path
    config: Config  # with the command's overrides
    checkpoint: dict[str, Any]  # the tensors, and what `Task.model_card` gave
    description: str  # says in words which weights these are
    weights: str = "last"
    is_run: bool = False
    result: dict[str, Any] | None = None  # of a finished run
    provenance: dict[str, Any] | None = None
    file: WeightsFile | None = None  # Such a file holds its own tensors, and has no model card.


class LoadedModel(NamedTuple):
    task: Task
    net: Augmented  # in evaluation mode
    description: str


def load_run(run: str | Path, weights: str = "last") -> Classifier:
    """Load a run or an export as a `Classifier`.

    The model is on the CPU, in evaluation mode.

        model = load_run("runs/NAME")
        logits = model(model.preprocess("photo.jpg")[None])
        name = model.classes[logits.argmax()]

    Args:
        run: The folder of a run or of an export.
        weights: "last", "best" (on validation) or "ema".
    """
    plugins.load_plugins()
    task, net, description = load_model(Path(run).expanduser(), weights, ["runtime.device=cpu"])
    return cast(Classifier, task.inference_model(net, description))


def load_model(path: Path, weights: str = "last", overrides: Sequence[str] = ()) -> LoadedModel:
    """Load a network for new inputs. Its task's dataset has the classes, and no samples."""
    saved = read_model(path, weights, overrides, PREDICT_KEYS)
    if not any(line.startswith("dataset.cut_banner=") for line in overrides):
        saved.config.dataset.cut_banner = False  # New photos do not have Aircraft's banner.
    return build_model(saved)


def read_model(
    path: Path,
    weights: str | None,
    overrides: Sequence[str],
    keys: Sequence[str],
    file_options: FileOptions | None = None,
) -> SavedModel:
    """Read whatever lies at `path`.

    Args:
        keys: how the overrides for a run or an export may begin, beside the tasks' own keys.
        file_options: with these, `path` may be a weights file, which the overrides describe.
    """
    folder = RunFolder(path if path.is_dir() else path.parent)
    is_run = folder.config.is_file() and path in (folder.path, folder.checkpoint, folder.best)
    if file_options and not (is_run or path.is_dir()):
        if weights:
            raise FeatmixError("--weights is for runs. Of a file, --no-ema takes the other copy.")
        file = WeightsFile(path, overrides, file_options)
        return SavedModel(path, file.config, file.card, str(path), file=file)
    if file_options and (file_options.no_ema or file_options.class_map):
        raise FeatmixError("--no-ema and --class-map are for weights files, not for runs.")
    allowed = with_task_keys(keys)
    if refused := [
        o.input_line for o in parse(overrides) if not o.key_or_group.startswith(allowed)
    ]:
        raise FeatmixError(
            f"{refused[0]} is no file, and no setting that this command may change. These are: "
            f"{', '.join(allowed)}"
        )

    if ExportFolder(path).is_export:
        saved = _read_export(ExportFolder(path), weights or "last", overrides)
    elif not is_run:
        raise FeatmixError(f"{path} is neither a run folder, with a config.yaml, nor an export.")
    elif path != folder.best:
        saved = _read_run(folder, weights or "last", overrides)
    elif weights in (None, "best"):
        saved = _read_run(folder, "best", overrides)
    else:
        raise FeatmixError(f"{path} holds only --weights best. Give the run's folder.")
    if (dataset := saved.config.dataset).pixel_range is None:
        # featmix 0.1 stored no range, and read its own data with the format's whole range.
        is_moved = any(line.startswith("dataset.root=") for line in overrides)
        decoding = saved.checkpoint.get("decoding", {})
        dataset.pixel_range = decoding.get("pixel_range", None if is_moved else [])
    return saved


def with_task_keys(keys: Sequence[str]) -> tuple[str, ...]:
    """Add the settings that any task allows to change after training."""
    return (*keys, *sorted({key for task in TASKS.values() for key in task.target.eval_keys}))


def _read_run(folder: RunFolder, weights: str, overrides: Sequence[str]) -> SavedModel:
    # The result is read first, or a run that finishes meanwhile would pass with earlier weights.
    result = folder.read_result() if folder.finished else None
    if result and result.get("last") is None:
        raise FeatmixError(f"{folder.path} is a stage that trains no network. Give a run's folder.")
    config, checkpoint = stored_config(folder.config, overrides), read_weights(folder, weights)
    provenance = result["provenance"] if result else folder.read_provenance()
    _refuse_edited_plugins(config, (provenance or {}).get("identity", {}).get("revisions", {}))
    if (record := checkpoint.get("record")) is None:  # The best epoch's file has no record.
        time = f"epoch {checkpoint['epoch']}"
    else:
        time = f"epoch {len(record['history'])}" if result else f"step {record['step']}"
    if not result:
        warn(f"This run has not finished: these are its weights after {time}.")
    kind = "EMA" if weights == "ema" else weights
    description = f"the {kind} weights ({time}) of {folder.path.resolve().name}"
    checkpoint["provenance"] = provenance or {}
    return SavedModel(
        folder.path, config, checkpoint, description, weights, True, result, provenance
    )


def _read_export(folder: ExportFolder, weights: str, overrides: Sequence[str]) -> SavedModel:
    checkpoint = folder.read()
    if weights != "last":
        raise FeatmixError(
            f"{folder.path} is an export, and holds only {checkpoint['description']}. Leave the "
            "choice of weights out."
        )
    checkpoint["augmentations"]["_extra_state"] = torch.tensor(0)  # `Augmented` counts its calls.
    config = stored_config(folder.config, overrides)
    return SavedModel(folder.path, config, checkpoint, checkpoint["description"])


def _refuse_edited_plugins(config: Config, trained_with: dict[str, Any]) -> None:
    """Refuse outside code that computes the outputs, if it is not what trained the weights."""
    methods = [METHODS[name] for name, method in config.aug.chosen.items() if method.acts_in_eval]
    parts = [BACKBONES.get(config.backbone.name), TASKS[str(config.task.name)], *methods]
    for key, now in (item for part in parts if part for item in part.revisions().items()):
        # The revisions of featmix's own base classes follow a plus sign.
        was = str(trained_with.get(key, now)).partition("+")[0]
        if was != str(now).partition("+")[0]:
            raise FeatmixError(
                f"The code of {key} has changed since this run. Load the plugin as it was. Or, if "
                f'the edit changes no output, give its class or function revision = "{was}".'
            )
    needed = set(trained_with.get("plugins", "").split("+")) - {""}
    if missing := needed - set(plugins.plugin_revisions().values()):
        raise FeatmixError(
            "This run was trained with a plugin that is now missing or edited. Load it as it was, "
            "with --plugin or $FEATMIX_PLUGINS. Or, if the edit changes no output, set "
            f'__revision__ = "{min(missing)}" at its top.'
        )


def build_model(saved: SavedModel, ranks: Ranks = ALONE, with_data: bool = False) -> LoadedModel:
    """Build the network and load its weights. The global random generators are left as they were.

    `with_data` opens the dataset, whose held-out splits lack what the weights have seen.
    """
    with rng.fork_global_generators(saved.config.seed):
        context = _open_context(saved, ranks, with_data)
        if saved.file:
            context = saved.file.with_normalisation(context)
        task = create_task(context)
        if not saved.file:
            task.load_model_card(saved.checkpoint)
        net = make_net(task, augmentations(context.config))
    if saved.file:
        saved.file.load_into(net, context)
    else:
        _restore(saved, net, task)
    return LoadedModel(task, net.eval(), saved.description)


def _open_context(saved: SavedModel, ranks: Ranks, with_data: bool) -> RunContext:
    """Leave out the starting weights and the stages. They would be replaced, and may be gone."""
    config, card = saved.config, saved.checkpoint
    backbone = replace(config.backbone, pretrained=False, weights=None, freeze=None)
    if architecture := card.get("architecture"):  # This is what hf-hub:OWNER/MODEL stood for.
        backbone.name = architecture["name"]
        backbone.options = architecture["options"] | backbone.options
    if backbone.name not in BACKBONES:  # A stored config may hold nulls, which timm ignored.
        backbone.options = {k: v for k, v in backbone.options.items() if v is not None}
    mean, std = config.dataset.mean or card.get("mean"), config.dataset.std or card.get("std")
    settings = replace(config.dataset, mean=mean, std=std)
    config = replace(config, backbone=backbone, dataset=settings, pretraining=PretrainingSettings())
    classes = card.get("classes", [])
    if with_data:
        dataset = open_dataset(settings, for_scoring=True, classes=classes)
    else:
        empty = ArrayImages(np.empty((0, 1, 1, 3), np.uint8), np.empty(0))
        dataset = Dataset(name=settings.name, classes=classes, train=empty, test=empty)
    if not saved.file and dataset.classes != classes:
        raise FeatmixError(
            f"{saved.path} was trained on other classes than those of {dataset.folder}. Point "
            "dataset.root at a copy with the same classes."
        )
    context = open_context(config, ranks, dataset, card.get("seen"))
    refuse_other_grid(context.start.model, card.get("patch_grid"), str(saved.path))
    return context


def _restore(saved: SavedModel, net: Augmented, task: Task) -> None:
    try:
        restore_net(net, saved.checkpoint)
    except RuntimeError as error:
        raise FeatmixError(
            f"The weights in {saved.path} do not fit the network of its config. "
            f"{' '.join(str(error).split()):.250}"
        ) from error
    if "task" in saved.checkpoint:  # An export has no state of the task.
        task.load_state_dict(saved.checkpoint["task"])
