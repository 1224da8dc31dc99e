"""A piece of work with a folder of its own: done once, continued if stopped, then reused."""

import traceback
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from featmix.console import say, warn
from featmix.ranks import ALONE, Ranks
from featmix.runs.folder import RunFolder
from featmix.runs.identity import digest
from featmix.runs.provenance import code_provenance, other_code
from featmix.runs.settings import RunSettings, WandbSettings
from featmix.runs.stop import stop_on_signals
from featmix.runs.tracker import Tracker

Result = dict[str, Any]


@dataclass(kw_only=True)
class Job:
    kind: str  # "train", or the name of a stage
    label: str  # the folder's name, up to the hash
    identity: dict[str, Any]
    config: dict[str, Any]  # whole, for config.yaml
    shown_config: dict[str, Any]  # without inactive settings, for W&B
    device: str
    run: RunSettings
    wandb: WandbSettings
    work: Callable[[RunFolder, Tracker], Result]  # every rank calls it; rank 0's result counts
    ranks: Ranks = ALONE

    @property
    def hash(self) -> str:
        return digest(self.identity)

    @property
    def folder(self) -> RunFolder:
        return RunFolder(Path(self.run.root) / f"{self.label}-{self.hash}")

    @property
    def reusable(self) -> bool:
        return self.folder.finished and not self.run.fresh

    def as_stage(self, after: "Job | None" = None) -> "Job":
        """Other runs share a stage, so `run.fresh` spares one that this very code has finished,
        unless the stage before it starts afresh."""
        if not self.run.fresh or not self.folder.finished or (after and after.run.fresh):
            return self
        outdated = other_code(self.folder.read_result()["provenance"])
        return replace(self, run=replace(self.run, fresh=bool(outdated)))

    def finish(self, command: str, wait: bool = False) -> bool:
        """Bring the folder to its result. Returns whether there was work to do."""
        folder = self.folder
        if not self.ranks.is_main:
            if has_work := self.ranks.broadcast(False):
                with stop_on_signals(self.ranks):
                    self.work(folder, Tracker())
            return has_work
        if not self.reusable:
            with folder.claim(command, wait) as held_before:
                # A fresh start that was stopped goes on, like any other run.
                going_on = folder.begun_afresh.exists() and not folder.finished
                if self.run.fresh and not held_before and not going_on:
                    folder.set_aside()
                if not folder.finished:
                    self._work_in(folder)
                    return True
        self.ranks.broadcast(False)
        say(f"Already finished: {folder.path}")
        if changes := other_code(folder.read_result()["provenance"]):
            warn(f"Other code made that run ({changes}). run.fresh=true trains it afresh.")
        return False

    def _work_in(self, folder: RunFolder) -> None:
        say(f"Run folder: {folder.path}")
        folder.begin(self.config)
        if self.run.fresh:
            folder.begun_afresh.touch()
        provenance = {**code_provenance(), "device": self.device, "identity": self.identity}
        tracker = Tracker()
        exit_code = 1
        try:
            tracker.start(self.wandb, folder.path, self.kind, self.shown_config)
            with stop_on_signals(self.ranks):
                self.ranks.broadcast(True)
                result = self.work(folder, tracker)
                folder.write_result(
                    {"kind": self.kind, "hash": self.hash, **result, "provenance": provenance}
                )
                exit_code = 0
                metrics = {key: result[key] for key in result if key not in ("history", "stages")}
                tracker.summarise(metrics, sorted(folder.path.glob("*.png")))
        except Exception:
            folder.error.write_text(traceback.format_exc(), encoding="utf-8")
            raise
        finally:
            tracker.finish(exit_code)
