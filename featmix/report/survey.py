"""Which runs of a table are finished. Only a run's hash can tell, and that needs its data."""

from collections.abc import Collection
from dataclasses import replace

from featmix.report.cells import CellConfig
from featmix.report.fill import best_group
from featmix.report.results import RunResult
from featmix.runs.folder import RunFolder
from featmix.training.prepare import prepare_run, with_seed


def finished_folders(
    cell: CellConfig, alike: Collection[RunResult], here: bool
) -> dict[int, RunFolder]:
    """By seed, those of `alike`, the finished runs of the cell's recipe, that it would reuse."""
    config = cell.config
    if not here:
        # The jobs run elsewhere, so this machine says nothing of their precision or devices.
        conditions, runtime = best_group(cell, alike)[0].conditions, config.runtime
        runtime = replace(runtime, device="cpu", cuda_graph=False)
        if runtime.precision == "auto":
            runtime.precision = conditions["precision"]
        if runtime.devices == "auto":
            runtime.devices = conditions["batch_split.devices"]
        config = replace(config, runtime=runtime)
    run = prepare_run(config)
    jobs = {seed: with_seed(run, seed) for seed in {each.seed for each in alike}}
    return {seed: job.folder for seed, job in jobs.items() if job.reusable}
