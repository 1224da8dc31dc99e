"""The pictures of `featmix preview`: what configs do to samples, and where trained runs look."""

import uuid
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from featmix.augment.augmented import Augmented
from featmix.augment.tiles import Column, evenly_spread, save_side_by_side
from featmix.config.schema import Config
from featmix.data.catalog import open_dataset
from featmix.data.dataset import Dataset
from featmix.errors import FeatmixError
from featmix.inference.load import LoadedModel, build_model, read_model
from featmix.training.prepare import (
    PLOTTED_SAMPLES,
    PRETRAINING,
    build_trainer,
    one_batch,
    plot_samples,
    plotted_indices,
    prepare_run,
    report_stages,
)
from featmix.training.run import run_stage
from featmix.training.stage import HasStages, Stage, Stages
from featmix.training.task import Task

# These settings may differ between a run and its preview.
RUN_KEYS = ("dataset.root", "dataset.image_size", "runtime.device")
MIXED_PAIRS = 6
MIXES_TITLE = "A sample, its partner, and the network's input with its target; each is a new draw."


def preview_config(config: Config, path: Path) -> None:
    """Draw at `path`, and the plots of any stages beside it. The folder must be empty."""
    run = prepare_run(config)
    stages = _finished_stages(run)
    report_stages(run.context, stages, path.parent)
    for file in list(path.parent.iterdir()):
        if file.suffix == ".png":
            file.rename(path.with_stem(f"{path.stem}-{file.stem}"))
        else:
            file.unlink()
    plot_samples(build_trainer(run.context, stages), path)


def preview_configs(configs: Mapping[str, Config], path: Path) -> None:
    columns, seed = {}, next(iter(configs.values())).seed
    datasets: dict[str, Dataset] = {}  # Each is read once, and gives its warnings once.
    for name, config in configs.items():
        key = repr(config.dataset)
        if key not in datasets:
            datasets[key] = open_dataset(config.dataset)
        run = prepare_run(config, dataset=datasets[key])
        trainer = build_trainer(run.context, _finished_stages(run))
        columns[name] = _mixes(trainer.task, trainer.net, seed, is_trained=False)
    save_side_by_side(path, MIXES_TITLE, columns)


def preview_runs(runs: Sequence[Path], weights: str, overrides: Sequence[str], path: Path) -> None:
    """Draw the activation maps at `path`, and beside it the mixes under the trained weights."""
    names = [run.resolve().name for run in runs]
    names = names if len(set(names)) == len(names) else list(map(str, runs))
    models = {name: _load(run, weights, overrides) for name, run in zip(names, runs, strict=True)}
    maps, mixes = {}, {}
    for (name, (task, net, _)), chosen in zip(models.items(), _held_out(models), strict=True):
        dataset = task.context.dataset
        maps[name] = task.maps_column(net, one_batch(task, dataset.test, "test", chosen))
        # A method with stages needs their outputs. Its run folder has a samples.png instead.
        has_stages = any(isinstance(method, HasStages) for method in net.methods.values())
        if net.methods and len(dataset.train) and not has_stages:
            mixes[name] = _mixes(task, net, seed=0, is_trained=True)
    title = (
        f"Test images, and the true class's activation map by the {weights} weights; red is high."
    )
    save_side_by_side(path, title, maps)
    if mixes:
        title = f"With the trained weights. {MIXES_TITLE}"
        save_side_by_side(path.with_stem(f"{path.stem}-mixes"), title, mixes)


def _finished_stages(run: Stage) -> Stages:
    # A plot is not worth days of pre-training.
    stages = {name: stage for name, stage in run.needs.items() if name != PRETRAINING}
    command = uuid.uuid4().hex
    for stage in stages.values():
        run_stage(stage, command)
    return stages


def _mixes(task: Task, net: Augmented, seed: int, is_trained: bool) -> Column:
    # A pool's images follow the dataset's own, and other columns lack them.
    samples = task.train_samples()
    chosen = plotted_indices(seed, min(len(samples), len(task.context.dataset.train)))
    return task.mixes_column(
        net, one_batch(task, samples, "train", chosen[:MIXED_PAIRS]), is_trained
    )


def _load(run: Path, weights: str, overrides: Sequence[str]) -> LoadedModel:
    saved = read_model(run, weights, overrides, RUN_KEYS)
    if not saved.is_run:
        raise FeatmixError(f"{run} is an export, and does not record its dataset. Give the run.")
    model = build_model(saved, with_data=True)
    model.net.use_settings((saved.provenance or {}).get("identity", {}).get("suited_settings", {}))
    return model


def _held_out(models: Mapping[str, LoadedModel]) -> list[np.ndarray]:
    """Return, for each run, where its test split has the samples that all runs are shown."""
    datasets = [model.task.context.dataset for model in models.values()]
    places = [
        {(data.name, data.test.name(index)): index for index in range(len(data.test))}
        for data in datasets
    ]
    shared = [key for key in places[0] if all(key in place for place in places)]
    if not shared:
        raise FeatmixError(f"{' and '.join(models)} share no test sample. Preview each alone.")
    chosen = [shared[index] for index in evenly_spread(len(shared), PLOTTED_SAMPLES)]
    return [np.array([place[key] for key in chosen]) for place in places]
