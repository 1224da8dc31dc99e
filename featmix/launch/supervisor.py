"""Checks a whole command before its first job, and sums up a sweep after its last."""

import os
from pathlib import Path
from typing import Any, ClassVar

from hydra.core.global_hydra import GlobalHydra
from hydra.experimental.callback import Callback
from omegaconf import DictConfig, OmegaConf

from featmix import plugins
from featmix.config.compose import compose_job, job_config, refuse_chdir
from featmix.config.messages import plain_config_errors
from featmix.config.overrides import expand_sweep, refuse_unused
from featmix.console import say
from featmix.errors import FeatmixError
from featmix.launch.launched import is_other_rank
from featmix.launch.local_jobs import refuse_inactive_setting
from featmix.runs.folder import RunFolder
from featmix.runs.sweep import SUCCESSES, read_outcomes, summary

BASIC = "hydra._internal.core_plugins.basic_"


class Refused(SystemExit):
    """Hydra turns a callback's exception into a warning, but lets a `SystemExit` through."""


class Supervisor(Callback):
    # Hydra makes the instance, and skips `on_multirun_end` when a sweep is cut short.
    _sweep: ClassVar[tuple[Path, list[list[str]]] | None] = None

    def on_run_start(self, config: DictConfig, **kwargs: Any) -> None:
        try:
            if not config.hydra.launcher._target_.startswith(BASIC):
                raise FeatmixError(
                    "hydra/launcher has no effect without -m: the job would run here. Add -m."
                )
            refuse_unused(config.hydra.overrides.task, [job_config(config)])
            refuse_inactive_setting(config)
        except FeatmixError as error:
            raise Refused(str(error)) from None

    def on_multirun_start(self, config: DictConfig, **kwargs: Any) -> None:
        sweeper = config.hydra.sweeper
        try:
            refuse_chdir(config)
            refuse_inactive_setting(config)
            with plain_config_errors():
                overrides = [
                    f"{key}={value}" for key, value in (sweeper.get("params") or {}).items()
                ]
                overrides += OmegaConf.to_container(config.hydra.overrides.task)  # type: ignore[arg-type]
                jobs = expand_sweep(overrides, GlobalHydra.instance().config_loader())
                refuse_unused(overrides, [compose_job(job, kwargs["config_name"]) for job in jobs])
                folder = Path(config.hydra.sweep.dir).absolute()
            # A search decides its jobs as it goes.
            self.open_sweep(folder, jobs if sweeper._target_.startswith(BASIC) else [])
        except FeatmixError as error:
            raise Refused(str(error)) from None

    @classmethod
    def open_sweep(cls, folder: Path, jobs: list[list[str]]) -> None:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            # Jobs may start days later, and must run the plugins as they are now.
            os.environ.update(plugins.snapshot(folder))
        except OSError as error:
            raise FeatmixError(
                f"Cannot write to {folder} ({error.strerror}). Choose another run.root."
            ) from error
        cls._sweep = None if is_other_rank() else (folder, jobs)

    @classmethod
    def close_sweep(cls) -> bool:
        """Print the summary of the sweep, if there was one. Returns whether all went well."""
        sweep, cls._sweep = cls._sweep, None
        if sweep is None or not (outcomes := read_outcomes(*sweep)):
            return True
        text = summary(outcomes)
        (sweep[0] / "summary.txt").write_text(text + "\n", encoding="utf-8")
        say(f"\nSweep summary ({sweep[0] / 'summary.txt'})\n{text}")
        all_well = all(outcome.status in SUCCESSES for outcome in outcomes)
        for outcome in outcomes if all_well else ():
            RunFolder(Path(outcome.folder)).end_fresh_start()
        return all_well
