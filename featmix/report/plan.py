"""A table's plan: whether each cell can run, what is left of it, and what that costs here."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from featmix.errors import DeviceLost, FeatmixError
from featmix.report.cells import ComposedCell
from featmix.report.measures import check_metric
from featmix.report.recipes import frozen, settings_of
from featmix.report.timing import Cost, measure
from featmix.runs.provenance import refuse_other_code
from featmix.training.optim import no_full_batch
from featmix.training.prepare import PRETRAINING, create_task, prepare_run, with_seed
from featmix.training.runtime import explaining_sticky_errors
from featmix.training.stage import Stage

# These keys and the methods' names decide what a step costs.
WORKLOAD = ("dataset.", "backbone.", "task.", "train.batch_size")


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
    """Metrics of single classes are not checked, since the timed batches lack some classes."""
    own, classes = create_task(run.context).metric.name, run.context.dataset.classes
    for asked in metrics:
        if not asked.endswith(tuple(f"_{name}" for name in classes)):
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
