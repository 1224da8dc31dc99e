"""A piece of work with a folder of its own: done once, continued if stopped, then reused."""

import json
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from featmix.console import say, warn
from featmix.errors import FeatmixError
from featmix.files import naming_full_disk, write_text
from featmix.ranks import ALONE, Ranks
from featmix.runs.folder import RunFolder, read_labels, refuse_if_dropped, relabel
from featmix.runs.identity import digest
from featmix.runs.provenance import (
    Provenance,
    changed_contents,
    code_provenance,
    edited_source,
    other_code,
    saved_versions,
)
from featmix.runs.scores import set_aside_stale
from featmix.runs.settings import RunSettings, WandbSettings
from featmix.runs.stop import stop_on_signals
from featmix.runs.tracker import Tracker, WandbRun, log_reused

Result = dict[str, Any]
HOW_TO_REPEAT = "To train it again with this code, add run.fresh=true."


def refuse_other_code(folder: RunFolder, run: RunSettings, advice: str = HOW_TO_REPEAT) -> None:
    """Only the user knows whether an edit moves a result. Other libraries or devices are merely
    recorded, since a cluster may change those under a run."""
    if not run.keep_other_code and (edits := _edits_since(folder)):
        raise FeatmixError(
            f"{folder.path} was made with {edits}. If the edit changes no result, keep it with "
            f"run.keep_other_code=true. {advice}"
        )


def _edits_since(folder: RunFolder) -> str:
    """Since the last code that saved work. The user has chosen to keep any work before that."""
    saved = saved_versions(folder.read_provenance(), folder.save_times())
    return edited_source(saved[-1]) if saved else ""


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
    is_stage: bool = False  # of another run, which the command has asked for
    modules: dict[str, str] = field(default_factory=dict)  # digests of the code that it runs
    contents: Callable[[], dict[str, str]] = dict  # digests of the files that it reads, by split
    can_resume: Callable[[RunFolder], bool] = lambda folder: True
    has_other_classes: Callable[[RunFolder], bool] = lambda folder: False
    how_to_repeat: str = HOW_TO_REPEAT

    @property
    def hash(self) -> str:
        return digest(self.identity)

    @property
    def folder(self) -> RunFolder:
        return RunFolder(Path(self.run.root) / f"{self.label}-{self.hash}")

    @property
    def reusable(self) -> bool:
        return self.folder.finished and not self.run.fresh and not self._changed_inputs()

    def as_stage(self, after: "Job | None" = None) -> "Job":
        """Other runs share a stage, so `run.fresh` spares one that this very code has finished,
        unless the stage before it starts afresh."""
        fresh = self.run.fresh
        if fresh and self.folder.finished and not (after and after.run.fresh):
            changes = other_code(self.folder.read_provenance() or {})
            fresh = bool(changes) and not self.run.keep_other_code
        return replace(self, is_stage=True, run=replace(self.run, fresh=fresh))

    def in_sweep(self) -> "Job":
        """A stopped sweep with `run.fresh` keeps the runs that it has finished."""
        folder = self.folder
        if self.run.fresh and folder.finished and folder.begun_afresh.exists():
            return replace(self, run=replace(self.run, fresh=bool(_edits_since(folder))))
        return self

    def edited_files(self) -> dict[str, str]:
        """The digests of a finished stage's arrays, where they are not as the stage wrote them."""
        if not self.reusable or not (now := self.folder.array_digests()):
            return {}
        written = self.folder.read_result().get("arrays", {})
        return {name: now[name] for name in now if written.get(name, now[name]) != now[name]}

    def finish(self, command: str, wait: bool = False) -> bool:
        """Bring the folder to its result. Returns whether there was work to do."""
        folder = self.folder
        if not self.ranks.is_main:
            if has_work := self.ranks.broadcast(False):
                with stop_on_signals(self.ranks):
                    self.work(folder, Tracker())
            return has_work
        if not self.reusable:
            with folder.claim(command, wait) as held_before, naming_full_disk(folder.path):
                labelled = self._with_labels()
                if self._starts_again(held_before):
                    folder.set_aside()
                if not folder.finished:
                    refuse_other_code(folder, self.run, self.how_to_repeat)
                    refuse_if_dropped(folder.checkpoint)  # or it would start from step 0
                    labelled._work_in(folder)
                    return True
        refuse_other_code(folder, self.run, self.how_to_repeat)
        self.ranks.broadcast(False)
        state = "Using the finished stage" if self.is_stage else "Already finished"
        say(f"{state}: {folder.path}")
        if not self.is_stage:
            relabel(folder, self.run.name, self.run.tags)
        log_reused(self._wandb_run())
        return False

    def _with_labels(self) -> "Job":
        """The folder's name and tags, updated by the command's. Those are not for its stages."""
        labels = read_labels(self.folder)
        if not self.is_stage:
            labels = labels.updated(self.run.name, self.run.tags)
        shown = labels.put_in(self.shown_config)
        return replace(self, config=labels.put_in(self.config), shown_config=shown)

    def _changed_inputs(self) -> list[str]:
        """What the hash's fingerprints can miss: the classes' names, and edits that keep a file's
        name and size."""
        seen = (self.folder.read_provenance() or {}).get("contents")
        splits = changed_contents(seen, self.contents()) if seen else []
        changed = [f"{split} files" for split in splits]
        return [*changed, "class names"] if self.has_other_classes(self.folder) else changed

    def _starts_again(self, held_before: bool) -> bool:
        """Whether what the folder holds must make way."""
        folder = self.folder
        if folder.finished and self.run.fresh and not held_before:
            return True  # unread, as its result may be damaged
        if changed := self._changed_inputs():
            self._refuse_other_copy(changed, held_before)
            warn(
                f"The {' and '.join(changed)} have changed since {folder.path} read them, "
                "so it is trained again."
            )
            return True
        if folder.finished or folder.weights_dropped or held_before:
            return self.run.fresh and not held_before
        if not folder.save_times():
            return False
        if self.run.fresh:
            # A fresh start that was stopped goes on, if that is as good as another.
            is_sound = folder.begun_afresh.exists() and not _edits_since(folder)
            return not (is_sound and self.can_resume(folder))
        # Before its first step a run has only initial weights, which this code should draw.
        has_no_step = folder.metrics.exists() and not folder.metrics.stat().st_size
        return has_no_step and bool(_edits_since(folder))

    def _refuse_other_copy(self, changed: list[str], held_before: bool) -> None:
        """Two copies that differ but share a hash would push each other's runs aside in turn."""
        here = there = self.config["dataset"]["root"]
        with suppress(FeatmixError, OSError, KeyError):
            there = self.folder.read_config()["dataset"]["root"]
        if there != here and (held_before or not self.run.fresh):
            raise FeatmixError(
                f"{self.folder.path} read the copy in {there}. The {' and '.join(changed)} in "
                f"{here} differ from that copy's, and the hash cannot tell. Choose another "
                "run.root to keep both runs, or replace that one with run.fresh=true."
            )

    def _record_provenance(self) -> Provenance:
        folder, save_times = self.folder, self.folder.save_times()
        code = code_provenance(self.modules) | {"device": self.device}
        own = code | {"identity": self.identity, "contents": self.contents()}
        saved = saved_versions(folder.read_provenance(), save_times)
        # This code's own earlier work is listed too, in case this start saves nothing.
        stopped = own | {"earlier": saved, "save_times": save_times}
        write_text(folder.provenance, json.dumps(stopped))
        earlier = [version for version in saved if version != code]
        return own | {"earlier": earlier} if earlier else own

    def _wandb_run(self) -> WandbRun:
        # A teacher or a pre-training must not pass for a result.
        kind = "stage" if self.is_stage and self.kind == "train" else self.kind
        wanted = WandbRun(self.wandb, self.folder.path, kind, self.shown_config, not self.is_stage)
        name, tags = read_labels(self.folder)
        return replace(wanted, name=name, tags=tags)

    def _work_in(self, folder: RunFolder) -> None:
        say(f"Run folder: {folder.path}")
        folder.begin(self.config)
        if self.run.fresh:
            folder.begun_afresh.touch()
        provenance = self._record_provenance()
        tracker = Tracker()
        exit_code = 1
        try:
            tracker.start(self._wandb_run())
            with stop_on_signals(self.ranks):
                self.ranks.broadcast(True)
                result = self.work(folder, tracker)
                facts = {"arrays": folder.array_digests(), "provenance": provenance}
                set_aside_stale(folder.path, result)
                folder.write_result({"kind": self.kind, "hash": self.hash, **result, **facts})
                exit_code = 0
                if self.is_stage:
                    folder.end_fresh_start()
                tracker.summarise(folder)
        except Exception:
            with suppress(OSError):  # the disk may be full
                folder.error.write_text(traceback.format_exc(), encoding="utf-8")
            raise
        finally:
            tracker.finish(exit_code)
