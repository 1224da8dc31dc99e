"""A command's jobs as one sweep: checked before the first, and summarised after the last."""

import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Any

from hydra._internal.callbacks import Callbacks
from hydra.core.global_hydra import GlobalHydra
from hydra.core.plugins import Plugins
from hydra.core.utils import configure_log
from hydra.types import HydraContext
from omegaconf import OmegaConf

from featmix import plugins
from featmix.config.compose import checking, compose_job, compose_shared
from featmix.config.errors import plain_config_errors
from featmix.config.overrides import (
    grid_jobs,
    keeping_text,
    quoted,
    refuse_too_many,
    refuse_unused,
    search_jobs,
)
from featmix.config.schema import Config
from featmix.config.sources import plain
from featmix.console import say
from featmix.errors import FeatmixError
from featmix.launch.job import SUCCESSES, Outcome, best_trial, read_outcomes, run_in_sweep, summary
from featmix.launch.launchers import is_other_rank, plain_slurm_errors, refuse_inactive_setting
from featmix.runs.folder import RunFolder
from featmix.runs.settings import RunSettings

LOCAL_LAUNCHERS = ("BasicLauncher", "JoblibLauncher")


class Sweep:
    """Runs jobs through Hydra's launcher. Hydra must be `composing`.

    Args:
        overrides: those of the command. They choose the launcher, the sweeper and run.root.
        is_trial: whether the jobs are trials of a search that another tool drives.
    """

    def __init__(
        self, overrides: Sequence[str], config_name: str = "config", is_trial: bool = False
    ) -> None:
        self._config = compose_shared(overrides, config_name)
        refuse_inactive_setting(overrides, self._config)
        self._overrides, self._config_name, self._is_trial = overrides, config_name, is_trial
        self._jobs: list[list[str]] = []
        self._loader = GlobalHydra.instance().config_loader()
        with plain_config_errors():
            root = str(OmegaConf.select(self._config, "run.root", default=RunSettings().root))
        time = f"{datetime.now():%Y%m%d-%H%M%S-%f}"
        self._folder = Path(root).expanduser().absolute() / ".sweeps" / time

        # The launcher puts these before each job's overrides.
        hydra = self._config.hydra
        self._hydra_overrides: list[str] = plain(hydra.overrides.hydra)
        hydra.sweep.dir = str(self._folder)
        hydra.overrides.hydra += [
            f"hydra.sweep.dir={quoted(str(self._folder))}",
            "hydra.output_subdir=null",
            "hydra/job_logging=quiet",
        ]

    @property
    def is_local(self) -> bool:
        return self._config.hydra.launcher._target_.endswith(LOCAL_LAUNCHERS)

    def run(self) -> bool:
        """Check and run the grid or search of the overrides. Return True if all jobs finished."""
        sweeper = self._config.hydra.sweeper
        typed = self._job_overrides(self._overrides)
        params = (f"{key}={value}" for key, value in (sweeper.get("params") or {}).items())
        overrides = keeping_text([*params, *typed])
        if sweeper._target_.endswith(".BasicSweeper"):
            jobs = grid_jobs(overrides, self._loader)
            refuse_unused(overrides, self._checked(jobs))
            self.launch(jobs)
        else:
            self._check_search(overrides)
            with self._running(is_trial=True) as arguments:
                Plugins.instance().instantiate_sweeper(**arguments).sweep(keeping_text(typed))
        return is_other_rank() or all(outcome.status in SUCCESSES for outcome in self.outcomes())

    def launch(self, jobs: Sequence[Sequence[str]]) -> None:
        """Run a list of jobs, which need not form a grid."""
        refuse_too_many(len(jobs))
        self._jobs = [self._job_overrides(job) for job in jobs]
        at_once = self._config.hydra.sweeper.get("max_batch_size") or len(jobs)
        with self._running(self._is_trial) as arguments:
            launcher = Plugins.instance().instantiate_launcher(**arguments)
            for first in range(0, len(jobs), at_once):
                for job in launcher.launch(self._jobs[first : first + at_once], first):
                    job.return_value  # noqa: B018 - This raises an error that the job did not record.

    def outcomes(self) -> list[Outcome]:
        return read_outcomes(self._folder, self._jobs)

    def _job_overrides(self, overrides: Sequence[str]) -> list[str]:
        return [line for line in overrides if line not in self._hydra_overrides]

    def _checked(self, jobs: list[list[str]]) -> Iterator[Config]:
        for job in checking(jobs, "jobs"):
            yield compose_job([*self._hydra_overrides, *job], self._config_name)

    def _check_search(self, overrides: list[str]) -> None:
        sweeper = self._config.hydra.sweeper
        if "maximize" in str(sweeper.get("direction")):
            raise FeatmixError(
                "hydra.sweeper.direction=maximize would find the worst run: a job returns its "
                "error, or 100 minus its score. Use minimize."
            )
        if str(OmegaConf.select(sweeper, "sampler._target_")).endswith("GridSampler"):
            grid_jobs(overrides, self._loader)  # This refuses a grid too large for Optuna to list.
        jobs, complete = search_jobs(overrides)
        configs = list(self._checked(jobs))
        if complete:
            refuse_unused(overrides, configs)
        say(
            "The search minimises the last epoch's error on the val split, the EMA's if there is "
            "one."
        )

    @contextmanager
    def _running(self, is_trial: bool) -> Iterator[dict[str, Any]]:
        """Make the sweep's folder, yield the arguments for Hydra's plugins, and summarise."""
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            # Jobs may start days later, and must run the plugins as they are now.
            os.environ.update(plugins.snapshot(self._folder))
        except OSError as error:
            raise FeatmixError(
                f"Cannot write to {self._folder} ({error.strerror}). Choose another run.root."
            ) from error
        context = HydraContext(self._loader, Callbacks(self._config))
        job = partial(run_in_sweep, hydra_overrides=self._hydra_overrides, is_trial=is_trial)
        log_level = logging.root.level
        configure_log(self._config.hydra.hydra_logging)
        try:
            with plain_config_errors(), plain_slurm_errors(self._config.hydra.launcher):
                yield {"hydra_context": context, "task_function": job, "config": self._config}
        finally:
            logging.root.setLevel(log_level)  # Hydra leaves INFO, at which libraries are noisy.
            self._summarise()

    def _summarise(self) -> None:
        outcomes = self.outcomes()
        # If no job has started, the error that follows says why.
        if is_other_rank() or all(outcome.status == "not started" for outcome in outcomes):
            return
        text = summary(outcomes)
        if not self._jobs:  # A search has no list of jobs.
            text += best_trial(outcomes)
        (self._folder / "summary.txt").write_text(text + "\n", encoding="utf-8")
        say(f"\nSweep summary ({self._folder / 'summary.txt'})\n{text}")
        if all(outcome.status in SUCCESSES for outcome in outcomes):
            for outcome in outcomes:
                RunFolder(Path(outcome.folder)).end_fresh_start()
