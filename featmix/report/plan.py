"""A table's plan: whether each cell can run, what is left of it, and what that costs here."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from featmix.errors import DeviceLost, FeatmixError
from featmix.report.cells import CellConfig
from featmix.report.measures import check_metric
from featmix.report.results import frozen, settings_of
from featmix.report.timing import Cost, measure
from featmix.runs.provenance import refuse_other_code
from featmix.training.optim import no_full_batch
from featmix.training.prepare import PRETRAINING, create_task, prepare_run, with_seed
from featmix.training.runtime import explaining_sticky_errors
from featmix.training.stage import Stage

# With the methods' names, these decide what a step costs.
WORKLOAD = ("dataset.", "backbone.", "task.", "train.batch_size")


@dataclass
class CellPlan:
    cell: CellConfig
    done: int = 0
    left: int = 0  # without the runs that an earlier cell has in its plan
    seconds: float = 0.0
    memory: int = 0
    device: str = ""
    fast_paths: str = ""
    problem: str = ""


def plan_cells(
    cells: Sequence[CellConfig], seeds: Sequence[int], metrics: Sequence[str]
) -> Iterator[CellPlan]:
    costs: dict[Any, Cost] = {}
    planned: set[str] = set()
    for cell in cells:
        plan = CellPlan(cell)
        try:
            with explaining_sticky_errors():
                run = prepare_run(cell.config)
                _fill_in(plan, run, seeds, costs, planned)
                if cost := costs.get(_workload(run)):
                    _check_metrics(metrics, run, cost)
        except DeviceLost:
            raise
        except FeatmixError as error:
            plan.problem = str(error)
        yield plan


def _check_metrics(metrics: Sequence[str], run: Stage, cost: Cost) -> None:
    """The timed batches lack some classes, and so those classes' own metrics."""
    own, classes = create_task(run.context).metric.name, run.context.dataset.classes
    for asked in metrics:
        if not asked.endswith(tuple(f"_{name}" for name in classes)):
            check_metric(asked, own, cost.metrics, run.context.config.dataset.name)


def _fill_in(
    plan: CellPlan, run: Stage, seeds: Sequence[int], costs: dict[Any, Cost], planned: set[str]
) -> None:
    plan.device = run.context.runtime.description
    jobs = {}
    for seed in seeds:
        final = with_seed(run, seed)
        if not final.fresh:
            refuse_other_code(final.folder, final.context.config.run)
        plan.done += final.reusable
        if not final.reusable and final.hash not in planned:
            plan.left += 1
            for name, job in {**final.needs, "final": final}.items():
                if not job.reusable and job.hash not in planned:
                    planned.add(job.hash)
                    jobs[job.hash] = name, job
    for name, job in jobs.values():
        if (workload := _workload(job)) not in costs:
            costs[workload] = measure(job.context)
        cost = costs[workload]
        plan.memory, plan.fast_paths = max(plan.memory, cost.memory), cost.fast_paths
        if not cost.fits:
            accumulation = job.context.config.train.accumulation
            accumulation *= math.ceil(1.2 * cost.memory / cost.available)
            key = ("+pretraining.overrides." if name == PRETRAINING else "") + "train.accumulation"
            raise FeatmixError(
                f"A step does not fit into this device's {cost.available / 2**30:.0f} GiB. "
                f"Set runtime.recompute=true, or split the batch, as with {key}={accumulation}."
            )
        plan.seconds += _seconds(job, cost)


def _workload(run: Stage) -> tuple[Any, ...]:
    config = run.context.config
    settings = settings_of(config.recipe())
    keys = (*WORKLOAD, *(f"{section}." for section in config.task_settings.sections))
    shape = {key: value for key, value in settings.items() if key.startswith(keys)}
    return frozen(shape), tuple(config.aug.methods), config.train.accumulation, repr(config.runtime)


def _seconds(job: Stage, cost: Cost) -> float:
    dataset = job.context.dataset
    train, images = job.workload
    if train is None:
        return images * cost.test_seconds
    if train.drop_last:
        if images < train.batch_size:
            raise no_full_batch(train.batch_size, images)
        images -= images % train.batch_size
    held_out = sum(map(len, dataset.splits().values())) - len(dataset.train)
    held_out *= 1 if train.ema_decay is None else 2  # the EMA is scored too
    seconds = train.epochs * images * cost.train_seconds
    seconds += math.ceil(train.epochs / train.eval_every) * held_out * cost.test_seconds
    if job.fresh or not job.folder.metrics.exists():
        return seconds
    steps_taken = job.folder.metrics.read_bytes().count(b"\n")
    steps = train.epochs * math.ceil(images / (cost.mean_batch or train.batch_size))
    return seconds * max(0, 1 - steps_taken / steps)
