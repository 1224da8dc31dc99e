"""Mirrors a run to W&B. Nothing here can fail a run."""

import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from featmix.console import warn
from featmix.runs.folder import RunFolder
from featmix.runs.metrics_file import Row
from featmix.runs.wandb_run import WandbRun, end_broken_session, how_to_upload


class Tracker:
    """Does nothing until `start` succeeds, and nothing more after a W&B failure."""

    def __init__(self) -> None:
        self._run: Any = None
        self._broken = False
        self._next_step = 0

    def start(self, wanted: WandbRun) -> None:
        with self._harmless():
            self._run = run = wanted.open()
            if run is None:
                return
            # An online run keeps its rows; a new offline file starts empty and gets them all.
            self._next_step = run.step
            run.define_metric("*", step_metric="step")
            # A sweep's parameter `aug` takes the place of our section of that name.
            for key, section in wanted.config.items():
                if isinstance(section, dict) and not isinstance(run.config.get(key), dict):
                    run.config[f"{key}_settings"] = section

    def log(self, rows: Iterable[Row]) -> None:
        if self._run is None or self._broken:
            return
        with self._harmless():
            for row in rows:
                if row["step"] >= self._next_step:
                    self._run.log(row, step=int(row["step"]), commit=True)

    def log_epochs(self, folder: RunFolder) -> None:
        """Of a run that finished earlier. Results are also copied without their metrics.jsonl."""
        if self._run is None or not folder.metrics.exists():
            return
        with self._harmless(), folder.metrics.open() as lines:
            self.log(row for row in map(json.loads, lines) if "train/loss" in row)

    def summarise(self, folder: RunFolder) -> None:
        """Log a finished run's result and plots."""
        if self._run is None or self._broken:
            return
        with self._harmless():
            import wandb

            result = folder.read_result()
            # A sweep's metric, such as val/top1_error, must be a key at the top.
            last_epoch = result["history"][-1] if result.get("history") else {}
            shown = result.keys() - {"history", "stages", "arrays", "provenance"}
            self._run.summary.update(last_epoch | {key: result[key] for key in sorted(shown)})
            plots = sorted(folder.path.glob("*.png"))
            if images := {path.stem: wandb.Image(str(path)) for path in plots}:
                self._run.log(images)

    def log_table(self, columns: Iterable[str], lines: list[list[Any]]) -> None:
        if self._run is None or self._broken:
            return
        with self._harmless():
            import wandb

            self._run.log({"table": wandb.Table(columns=list(columns), data=lines)})

    def finish(self, exit_code: int) -> None:
        """Always called, or the next job of a sweep would join this run."""
        if self._run is not None:
            with self._harmless():
                advice = how_to_upload(self._run)
                try:
                    self._run.finish(exit_code=exit_code)
                except TimeoutError:
                    warn(f"W&B did not get the whole log in time. {advice}")
            self._run = None
            if self._broken:
                with self._harmless():
                    end_broken_session()

    @contextmanager
    def _harmless(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if not self._broken:
                warn(f"W&B failed ({error}). The run goes on; its folder holds the whole record.")
            self._broken = True


def log_reused(wanted: WandbRun) -> None:
    """A trial of W&B's sweep must report its metric, even if its run has finished earlier."""
    if wanted.trial:
        tracker, folder = Tracker(), RunFolder(wanted.folder)
        tracker.start(replace(wanted, is_reused=True))
        tracker.log_epochs(folder)
        tracker.summarise(folder)
        tracker.finish(0)
