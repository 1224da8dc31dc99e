"""A table's plan: whether each cell can run, what is left of it, and what that costs here."""

import math
import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import cycle, islice
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
import torch

from featmix.errors import DeviceLost, FeatmixError
from featmix.report.cells import ComposedCell
from featmix.report.measures import check_metric
from featmix.report.recipes import frozen, settings_of
from featmix.runs.provenance import refuse_other_code
from featmix.training.context import RunContext
from featmix.training.optim import no_full_batch
from featmix.training.prepare import PRETRAINING, build_trainer, create_task, prepare_run, with_seed
from featmix.training.runtime import explaining_sticky_errors
from featmix.training.stage import Stage
from featmix.training.trainer import Trainer

# These keys and the methods' names decide what a step costs.
WORKLOAD = ("dataset.", "backbone.", "task.", "train.batch_size")
TIMED_STEPS, ENOUGH_SECONDS = 10, 2.0
# A CPU's time grows in step with the batch, and a batch past its memory would kill the process.
CPU_TRIAL_BYTES = 2**29


class Cost(NamedTuple):
    train_seconds: float  # for one image, loading included
    test_seconds: float
    memory: int  # bytes, for one step
    available: int
    fast_paths: str = ""  # those that were timed
    metrics: tuple[str, ...] = ()  # those that the timed evaluation gave
    mean_batch: int = 0  # where the task's batches vary in size

    @property
    def fits(self) -> bool:
        return self.memory <= self.available


@dataclass
class CellPlan:
    cell: ComposedCell
    done: int = 0
    left: int = 0  # not counting the runs in an earlier cell's plan
    seconds: float = 0.0
    memory: int = 0
    device: str = ""
    fast_paths: str = ""
    problem: str = ""


def plan_cells(
    cells: Sequence[ComposedCell], seeds: Sequence[int], metrics: Sequence[str]
) -> Iterator[CellPlan]:
    costs: dict[Any, Cost] = {}
    planned: set[str] = set()
    for cell in cells:
        plan = CellPlan(cell)
        try:
            with explaining_sticky_errors():
                run = prepare_run(cell.config)
                _add_runs(plan, run, seeds, costs, planned)
                if cost := costs.get(_workload(run)):
                    _check_metrics(metrics, run, cost)
        except DeviceLost:
            raise
        except FeatmixError as error:
            plan.problem = str(error)
        yield plan


def _check_metrics(metrics: Sequence[str], run: Stage, cost: Cost) -> None:
    """ROC AUC and metrics of single classes are not checked: the timed batches lack classes."""
    own, classes = create_task(run.context).metric.name, run.context.dataset.classes
    for asked in metrics:
        if not asked.endswith(("roc_auc", *(f"_{name}" for name in classes))):
            check_metric(asked, own, cost.metrics, run.context.config.dataset.name)


def _add_runs(
    plan: CellPlan, run: Stage, seeds: Sequence[int], costs: dict[Any, Cost], planned: set[str]
) -> None:
    plan.device = run.context.runtime.description
    stages = {}
    for seed in seeds:
        final = with_seed(run, seed)
        if not final.fresh:
            refuse_other_code(final.folder, final.context.config.run)
        plan.done += final.reusable
        if not final.reusable and final.hash not in planned:
            plan.left += 1
            for name, stage in {**final.needs, "final": final}.items():
                if not stage.reusable and stage.hash not in planned:
                    planned.add(stage.hash)
                    stages[stage.hash] = name, stage
    for name, stage in stages.values():
        if (workload := _workload(stage)) not in costs:
            costs[workload] = measure(stage.context)
        cost = costs[workload]
        plan.memory, plan.fast_paths = max(plan.memory, cost.memory), cost.fast_paths
        if not cost.fits:
            accumulation = stage.context.config.train.accumulation
            accumulation *= math.ceil(1.2 * cost.memory / cost.available)
            key = ("+pretraining.overrides." if name == PRETRAINING else "") + "train.accumulation"
            raise FeatmixError(
                f"A step does not fit into this device's {cost.available / 2**30:.0f} GiB. "
                f"Set runtime.recompute=true, or split the batch, as with {key}={accumulation}."
            )
        plan.seconds += _seconds(stage, cost)


def _workload(run: Stage) -> tuple[Any, ...]:
    config = run.context.config
    settings = settings_of(config.recipe())
    keys = (*WORKLOAD, *(f"{section}." for section in config.task_settings.sections))
    shape = {key: value for key, value in settings.items() if key.startswith(keys)}
    return frozen(shape), tuple(config.aug.methods), config.train.accumulation, repr(config.runtime)


def _seconds(stage: Stage, cost: Cost) -> float:
    dataset = stage.context.dataset
    train, images = stage.workload
    if train is None:
        return images * cost.test_seconds
    if train.drop_last:
        if images < train.batch_size:
            raise no_full_batch(train.batch_size, images)
        images -= images % train.batch_size
    held_out = sum(map(len, dataset.splits().values())) - len(dataset.train)
    held_out *= 1 if train.ema_decay is None else 2  # The EMA is scored too.
    seconds = train.epochs * images * cost.train_seconds
    seconds += math.ceil(train.epochs / train.eval_every) * held_out * cost.test_seconds
    if stage.fresh or not stage.folder.metrics.exists():
        return seconds
    steps_taken = stage.folder.metrics.read_bytes().count(b"\n")
    steps = train.epochs * math.ceil(images / (cost.mean_batch or train.batch_size))
    return seconds * max(0, 1 - steps_taken / steps)


def measure(context: RunContext) -> Cost:
    """Return what a run costs on this machine, from a few real steps."""
    trainer = build_trainer(context)
    config, device, images = context.config, context.runtime.device, trainer.task.train_samples()
    devices = context.runtime.devices
    epoch, batch_size = trainer.task.batch_indices(images, 0), config.train.batch_size
    is_regular = all(len(indices) == batch_size for indices in epoch[:-1])
    if not is_regular:  # The cost of a batch by tokens depends on which samples share it.
        batch_size = round(fmean(map(len, epoch)))
    micro_size = min(-(-batch_size // (config.train.accumulation * devices)), len(images))

    with (
        trainer.runtime.configured(),
        closing(trainer.task.build_loader(images, "train")) as loader,
    ):

        def batches(size: int, count: int) -> Iterator[Any]:
            if is_regular:
                return loader.batches(np.split(np.arange(size * count) % len(images), count), 0)
            own = islice(cycle(epoch), count)
            return loader.batches([b[: -(-len(b) * size // batch_size)] for b in own], 0)

        # Whether the loss would diverge at the full learning rate is not the question here.
        trainer.set_lr(0.0)
        (pair,) = batches(2, 1)
        weights, per_image = _bytes_kept(trainer, pair)
        memory = weights + micro_size * per_image
        if device.type == "cuda":
            torch.cuda.empty_cache()
            size, available = micro_size, torch.cuda.get_device_properties(device).total_memory
        else:
            size = min(micro_size, max(2, CPU_TRIAL_BYTES // per_image))
            available = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")

        try:
            compile = context.runtime.compile
            in_use = trainer.prepare(list(batches(size, config.train.accumulation)), compile)
            if device.type == "cuda":
                torch.cuda.reset_peak_memory_stats(device)
            seconds, metrics = _seconds_per_image(
                trainer, lambda: batches(size, TIMED_STEPS + 1), size
            )
            if device.type == "cuda":
                memory = torch.cuda.max_memory_reserved(device)
                seconds = [value / devices for value in seconds]  # as if GPUs scaled perfectly
        except torch.OutOfMemoryError:
            return Cost(float("nan"), float("nan"), max(memory, available + 1), available)
    notes = ", ".join(in_use.names())
    mean_batch = 0 if is_regular else batch_size
    return Cost(seconds[0], seconds[1], memory, available, notes, metrics, mean_batch)


def _seconds_per_image(
    trainer: Trainer, batches: Callable[[], Iterator[Any]], size: int
) -> tuple[list[float], tuple[str, ...]]:
    """Time training and testing, each after a warm-up batch. Also return the metrics' names."""
    metrics: set[str] = set()

    def train(step: int, batch: Any) -> None:
        trainer.step([batch], [1.0], step, 0.0)

    def test(_: int, batch: Any) -> None:
        with torch.no_grad(), trainer.runtime.autocast():
            outputs = trainer.task.eval_step(trainer.net.eval(), batch)
            metrics.update(trainer.task.compute_metrics([outputs]))

    def pace(act: Callable[[int, Any], None], batches: Iterator[Any]) -> float:
        act(0, next(batches))
        trainer.runtime.synchronize()
        began = time.perf_counter()
        for step, batch in enumerate(batches, 1):
            act(step, batch)
            if time.perf_counter() - began > ENOUGH_SECONDS:
                break
        trainer.runtime.synchronize()
        return (time.perf_counter() - began) / step

    trainer.enter_training_mode()
    return [pace(act, batches()) / size for act in (train, test)], tuple(metrics)


def _bytes_kept(trainer: Trainer, batch: Any) -> tuple[int, int]:
    """Return the bytes of the weights, gradients and momenta, and of one sample's activations."""
    weights = {p.untyped_storage().data_ptr(): p.nbytes for p in trainer.net.parameters()}
    saved = {}

    def note(tensor: torch.Tensor) -> torch.Tensor:
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    trainer.enter_training_mode()
    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        trainer.step([batch], [1.0], 0, 0.0)
    activations = sum(size for address, size in saved.items() if address not in weights)
    return 3 * sum(weights.values()), activations // 2
