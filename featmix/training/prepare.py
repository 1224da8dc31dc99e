"""Config in, run out."""

from dataclasses import replace

from featmix.backbones.foreign import normalisation_for
from featmix.config.schema import Config
from featmix.console import complain_once
from featmix.data.catalog import open_dataset
from featmix.data.dataset import Dataset
from featmix.ranks import ALONE, Ranks
from featmix.training.context import RunContext, having_seen, refuse_unrecorded_start
from featmix.training.pretrained import PretrainedRun
from featmix.training.run import Run, seeded_start
from featmix.training.runtime import resolve_runtime


def prepare_run(config: Config, ranks: Ranks = ALONE, dataset: Dataset | None = None) -> Run:
    """Opens the data and builds the network, so that their errors come before any training."""
    if pretraining := config.pretraining_config():
        config = replace(config, backbone=replace(config.backbone, pretrained=False))
    run = Run(open_context(config, ranks, dataset))
    refuse_unrecorded_start(run.context)
    if pretraining:
        earlier = prepare_run(pretraining, ranks)
        seen = earlier.blank_task().model_card().get("seen")
        run = PretrainedRun.after(earlier, having_seen(run.context, seen))
    run = wrapped_by_methods(config.task_settings.wrap_run(run))
    run.validate()
    return run


def wrapped_by_methods(run: Run) -> Run:
    """A method that extends another comes last."""
    chosen = run.context.config.aug.chosen.values()
    for method in sorted(chosen, key=lambda each: bool(each.extends)):
        run = method.wrap_run(run)
    return run


def open_context(config: Config, ranks: Ranks, dataset: Dataset | None) -> RunContext:
    runtime = resolve_runtime(config.runtime, ranks)
    if not config.task_settings.static_shapes:
        cuda_graph = runtime.cuda_graph and "auto"  # of single modules, at most
        runtime = replace(runtime, compile=False, cuda_graph=cuda_graph, fixed_shapes=False)
    dataset = dataset or open_dataset(config.dataset)
    start = seeded_start(config, dataset)
    mean = config.dataset.mean or start.mean or dataset.mean
    std = config.dataset.std or start.std or dataset.std
    if start.foreign:
        source = str(config.backbone.weights)
        mean, std, chosen = normalisation_for(
            start.foreign, source, config.backbone.name, start.model, config.dataset, dataset
        )
        complain_once(f"Starting from {start.foreign.which} in {source}, {chosen}.")
    return having_seen(RunContext(config, runtime, dataset, start, mean, std), start.seen)
