"""From a config to the stage that trains it, with the stages that it needs."""

from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from featmix import rng
from featmix.augment.hooks import leaving_no_trace
from featmix.augment.method import Augmentation, pastes_twice
from featmix.backbones.weights import (
    load_backbone,
    patch_grid,
    refuse_other_grid,
    weights_fingerprint,
)
from featmix.config.schema import Config
from featmix.console import say
from featmix.data.dataset import Dataset
from featmix.data.splits import has_uneven_classes
from featmix.ranks import ALONE, Ranks
from featmix.registry import TASKS
from featmix.runs.folder import RunFolder
from featmix.runs.provenance import other_code
from featmix.runs.tracker import Tracker
from featmix.training.context import (
    RunContext,
    having_seen,
    open_context,
    refuse_unrecorded_start,
    seeded_start,
)
from featmix.training.loop import make_training, train, warmup_steps
from featmix.training.stage import (
    HasStages,
    Stage,
    Stages,
    Workload,
    batch_split,
    folder_label,
    new_stage,
    parts_of,
    training_identity,
    unnamed_plugins,
)
from featmix.training.task import Task
from featmix.training.trainer import Trainer, augmentations, make_net, make_trainer

PRETRAINING = "pretraining"
PLOTTED_SAMPLES = 8


def prepare_run(config: Config, ranks: Ranks = ALONE, dataset: Dataset | None = None) -> Stage:
    """Open the data and build the network, so that their errors come before any training."""
    context, trainer = _open_and_build(config, ranks, dataset)
    return _final_stage(context, trainer)


def with_seed(stage: Stage, seed: int) -> Stage:
    """Return the run with another seed, for its hash and folder. It builds no network, and must
    not be trained, since it keeps the first seed's initial weights."""
    return _final_stage(stage.context.with_seed(seed))


def create_task(context: RunContext) -> Task:
    """Set up the run's task, without the outputs of any stage."""
    config = context.config
    task: Task = TASKS[str(config.task.name)].create(config.task_settings)
    task.setup(context)
    for component in _with_stages(config):
        task = component.adapt_task(task)
    return task


def build_trainer(context: RunContext, stages: Stages | None = None) -> Trainer:
    """Build the run's trainer, with the outputs of its finished `stages` if those are given."""
    config, stages = context.config, stages or {}
    if PRETRAINING in stages:
        backbone = replace(config.backbone, weights=str(stages[PRETRAINING].folder.path))
        start = seeded_start(replace(config, backbone=backbone), context.dataset)
        context = replace(context, start=start)
    task, components = create_task(context), _with_stages(config) if stages else []
    for component in components:
        component.use_stages(task, stages)
    trainer = make_trainer(task, augmentations(config))
    for component in components:
        component.load_weights(trainer.net.model, stages)
    return trainer


def report_stages(context: RunContext, stages: Stages, out: Path) -> dict[str, Any]:
    """Write plots of the finished stages' outputs, and return further keys for result.json."""
    facts: dict[str, Any] = {}
    for component in _with_stages(context.config):
        facts |= component.report_stages(context, stages, out)
    return facts


def plot_samples(trainer: Trainer, path: Path) -> None:
    task = trainer.task
    samples = task.train_samples()
    chosen = plotted_indices(task.context.config.seed, len(samples))
    task.plot_batch(path, trainer.net, one_batch(task, samples, "train", chosen))


def plotted_indices(seed: int, total: int) -> np.ndarray:
    return rng.generator(seed, "picture").permutation(total)[:PLOTTED_SAMPLES]


def one_batch(task: Task, samples: Any, split: str, indices: np.ndarray) -> Any:
    with closing(task.build_loader(samples, split)) as loader:
        (batch,) = loader.batches([indices], 0)
    return batch


def training_stage(
    context: RunContext, needs: Stages, trainer: Trainer | None = None, **fields: Any
) -> Stage:
    """Describe a training. `trainer` is one that was built without the outputs of `needs`."""
    config, splits = context.config, context.dataset.splits()
    label = config.aug.label
    if config.task.name != config.dataset.task:
        label = f"{config.task.name}-{label}"
    # Samples that a stage adds, such as a pool, are all taken to be trained on.
    added = {n: part for s in needs.values() for n, part in s.data.items() if n not in splits}
    workload = Workload(config.train, len(splits["train"]) + sum(map(len, added.values())))
    if pretraining := needs.get(PRETRAINING):
        label += f"-after_{pretraining.context.config.aug.label}"
        added = {f"pre-training {name}": part for name, part in pretraining.data.items()}
        workload = workload._replace(samples=len(splits["train"]))
    return new_stage(
        context,
        "train",
        _identity(context, trainer.task if trainer else create_task(context), needs),
        # A stage's outputs may change the network, and meanwhile it needs the device's memory.
        partial(_train, context, needs, None if needs else trainer),
        label=folder_label(config, label),
        needs=needs,
        data=splits | added,
        workload=workload,
        **fields,
    )


def _with_stages(config: Config) -> list[HasStages]:
    """Return the task and methods that have stages. A method follows the one that it extends."""
    methods = sorted(config.aug.chosen.values(), key=lambda method: bool(method.extends))
    return [part for part in (config.task_settings, *methods) if isinstance(part, HasStages)]


def _open_and_build(
    config: Config, ranks: Ranks, dataset: Dataset | None = None
) -> tuple[RunContext, Trainer]:
    if pretraining := config.pretraining_config():
        config = replace(config, backbone=replace(config.backbone, pretrained=False))
    context = open_context(config, ranks, dataset)
    refuse_unrecorded_start(context)
    if pretraining:
        context = _after_pretraining(context, pretraining)
    trainer = build_trainer(context)
    suited = trainer.net.suited_settings(trainer.task.example_batch())
    trainer.net.use_settings(suited)
    return replace(context, suited_settings=suited), trainer


def _after_pretraining(context: RunContext, config: Config) -> RunContext:
    """Return the context of a run that will start from the backbone that `config` trains."""
    # A pre-training takes days and other tables show it, so only its own command restarts it.
    config = replace(config, run=replace(config.run, fresh=False))
    earlier, trainer = _open_and_build(config, context.runtime.ranks)
    # Without this, a ViT for another input size would be refused only after its training.
    load_backbone(context.backbone(), earlier.start.model.state_dict(), "the pre-training")
    refuse_other_grid(context.start.model, patch_grid(earlier.start.model), "the pre-training")
    context = having_seen(context, trainer.task.model_card().get("seen"))
    return replace(
        context,
        pretraining=earlier,
        start=context.start._replace(fingerprint=PRETRAINING),  # The stage's hash stands for it.
        mean=context.config.dataset.mean or earlier.mean,
        std=context.config.dataset.std or earlier.std,
    )


def _final_stage(context: RunContext, trainer: Trainer | None = None) -> Stage:
    needs: dict[str, Stage] = {}
    if context.pretraining:
        needs[PRETRAINING] = training_stage(context.pretraining, {}, has_own_command=True)
    for component in _with_stages(context.config):
        needs |= component.stages(context, dict(needs))
    return training_stage(context, needs, trainer, is_final=True)


def _train(
    context: RunContext, needs: Stages, trainer: Trainer | None, folder: RunFolder, tracker: Tracker
) -> dict[str, Any]:
    dataset, is_main = context.dataset, context.runtime.ranks.is_main
    for name, values in context.suited_settings.items():
        typed = " ".join(f"aug.{name}.{key}={value}" for key, value in values.items())
        say(f"To suit this network: {typed}")
    facts = report_stages(context, needs, folder.path) if is_main else {}
    trainer = trainer or build_trainer(context, needs)
    if is_main and any(isinstance(method, HasStages) for method in trainer.net.methods.values()):
        with leaving_no_trace(trainer.net):
            plot_samples(trainer, folder.path / "samples.png")

    result = train(make_training(trainer), folder, tracker, context.config.run)

    if is_main:
        trainer.task.plot_results(folder.path, trainer.net)
    splits = dataset.splits()
    result["uneven_splits"] = [name for name in splits if has_uneven_classes(splits[name].labels)]
    result["left_out"] = dataset.left_out
    if context.pretraining:
        earlier = [f"Pre-training: {line}" for line in context.pretraining.dataset.shortfalls]
        result["data_shortfalls"] = [*dataset.shortfalls, *earlier]
    # Results are copied off clusters without their stages, and tables must still tell them apart.
    for name, stage in needs.items():
        result.setdefault("stages", {})[stage.hash] = stage.identity
        if changes := other_code(stage.folder.read_provenance() or {}):
            result.setdefault("other_code", {})[name] = changes
    return result | facts


def _identity(context: RunContext, task: Task, needs: Stages) -> dict[str, Any]:
    """Return all that decides a training's result. A part that came after the first release is
    left out where it has no effect, so that earlier runs keep their hashes."""
    config = context.config
    recipe, revisions = config.recipe(), config.method_revisions()
    if pastes_twice(config.aug.methods, config.aug.alternatives):
        revisions["overlapping_pastes"] = 2
    if "label_smoothing" in revisions and len(context.dataset.classes) < 2:
        revisions["label_smoothing"] = 2  # Revision 1 did not smooth a single logit.
    warmup = warmup_steps(task)
    optional = {
        "suited_settings": context.suited_settings,
        "warmup_steps": warmup if warmup != recipe["optim"].get("warmup_steps", 0) else None,
        "edited_files": {
            name: found
            for stage in needs.values()
            if stage.reusable
            for name, found in stage.folder.edited_arrays().items()
        },
        "loaded_weights": _loaded_weights(context) if _has_outside_layers(context) else None,
    }
    if PRETRAINING in needs:  # Tables pool only the runs whose pre-trainings agree in these.
        earlier = needs[PRETRAINING].identity
        optional[PRETRAINING] = {k: earlier[k] for k in earlier if k not in ("recipe", "stages")}
    return {
        **training_identity(task, recipe, revisions),
        **{key: part for key, part in optional.items() if part},
        "batch_split": batch_split(context, "train", config.train),
        "stages": {name: stage.hash for name, stage in needs.items()},
    }


def _has_outside_layers(context: RunContext) -> bool:
    """Return True if a plugin builds any part of the network, or of the methods' weights."""
    config = context.config
    outside = [p.target for p in parts_of(config) if not p.is_builtin and p.group != "dataset"]
    if any(getattr(p, "create_weights", None) is not Augmentation.create_weights for p in outside):
        return True
    identity = {"recipe": config.recipe(), "revisions": config.revisions()}
    return bool(unnamed_plugins(context, identity))


def _loaded_weights(context: RunContext) -> str | None:
    """Return a fingerprint of the weights that a plugin loads by itself, such as a teacher's.

    They are recognised by being the same for two seeds.
    """
    one, other = _initial_tensors(context, seed=0), _initial_tensors(context, seed=1)
    alike = {name: one[name] for name in one.keys() & other if one[name].equal(other[name])}
    return weights_fingerprint(alike) if alike else None


def _initial_tensors(context: RunContext, seed: int) -> dict[str, torch.Tensor]:
    """Leave out the starting weights, which have their own fingerprint, and constant tensors."""
    backbone = replace(context.config.backbone, pretrained=False, weights=None)
    context = context.with_config(seed=seed, backbone=backbone)
    context = replace(context, start=seeded_start(context.config, context.dataset))
    net = make_net(create_task(context), augmentations(context.config))
    parameters = [*net.model.named_parameters("model"), *net.weights.named_parameters()]
    frozen = tuple(
        f"{name}."
        for name, weights in net.weights.items()
        if not any(parameter.requires_grad for parameter in weights.parameters())
    )
    return {
        name: tensor.detach().to("cpu", torch.float32)
        for name, tensor in (*parameters, *net.weights.named_buffers())
        if name.startswith(frozen) or (tensor != tensor.flatten()[:1]).any()
    }
