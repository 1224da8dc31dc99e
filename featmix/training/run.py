"""Runs a stage: reuses, resumes or replaces its folder, and writes its result."""

import time
import traceback
from contextlib import suppress
from dataclasses import replace
from typing import Any

from featmix.console import say, warn
from featmix.errors import FeatmixError
from featmix.files import naming_full_disk
from featmix.plugins import snapshot_files, write_snapshot
from featmix.runs.folder import Labels, read_labels, refuse_if_dropped, relabel
from featmix.runs.provenance import edits_since, record_provenance, refuse_other_code
from featmix.runs.result import is_folder_dataset
from featmix.runs.scores import set_aside_stale
from featmix.runs.stop import stop_on_signals
from featmix.runs.tracker import Tracker, WandbRun, log_reused
from featmix.training.checkpoint import read_checkpoint
from featmix.training.stage import Stage


def run_stage(stage: Stage, command: str) -> bool:
    """Bring a stage's folder to its result, and return True if there was work to do.

    Every rank must call it, after the stages in `stage.needs`. `command` is an id that all jobs of
    one command share.
    """
    folder, ranks, settings = stage.folder, stage.context.runtime.ranks, stage.context.config.run
    if not ranks.is_main:
        if has_work := ranks.broadcast(False):
            with stop_on_signals(ranks):
                stage.work(folder, Tracker())
        return has_work
    if not stage.reusable:
        claim = folder.claim(command, wait=not stage.is_final)
        with claim as held_before, naming_full_disk(folder.path):
            labels = read_labels(folder)  # They outlast a restart.
            # The plugins may have come from this folder, so they are read before it moves.
            plugin_files = snapshot_files(stage.outside_modules)
            if _should_restart(stage, held_before):
                folder.set_aside()
            if not folder.finished:
                _refuse_other_code(stage)
                refuse_if_dropped(folder.checkpoint)  # Otherwise it would start from step 0.
                if stage.is_final:
                    labels = labels.updated(settings.name, settings.tags)
                _work(stage, labels, plugin_files)
                return True
    _refuse_other_code(stage)
    ranks.broadcast(False)
    if stage.is_final:
        say(f"Already finished: {folder.path}")
        relabel(folder, settings.name, settings.tags)
        log_reused(_wandb_run(stage, read_labels(folder)))
    else:
        say(f"Using the finished stage: {folder.path}")
    return False


def _work(stage: Stage, labels: Labels, plugin_files: dict[str, bytes]) -> None:
    folder, context, config = stage.folder, stage.context, stage.context.config
    say(f"Run folder: {folder.path}")
    for_repeats = replace(config.run, fresh=False, keep_other_code=False, trial=False)
    folder.begin(labels.put_in(replace(config, run=for_repeats).stored()), stage.fresh)
    write_snapshot(folder.path, plugin_files)
    inputs = {"identity": stage.identity, "contents": stage.contents}
    machine = {"device": context.runtime.description, "setup": context.runtime.setup}
    provenance = record_provenance(folder, stage.modules, machine, inputs)
    result: dict[str, Any] = {"kind": stage.kind, "hash": stage.hash}
    result["data_shortfalls"] = context.dataset.shortfalls
    if is_folder_dataset(config.dataset.name):  # Results are copied without their config.yaml.
        result["dataset_root"] = config.dataset.root
    tracker, exit_code = Tracker(), 1
    try:
        tracker.start(_wandb_run(stage, labels))
        with stop_on_signals(context.runtime.ranks):
            context.runtime.ranks.broadcast(True)
            is_resumed, began = bool(folder.save_times()), time.monotonic()
            result |= stage.work(folder, tracker)
            # Only a training keeps its time across a resume.
            result.setdefault("seconds", None if is_resumed else time.monotonic() - began)
            set_aside_stale(folder.path, result)
            folder.write_result(
                {**result, "arrays": folder.array_digests(), "provenance": provenance}
            )
            exit_code = 0
            if not stage.is_final:
                folder.end_fresh_start()
            tracker.summarise(folder)
    except Exception:
        with suppress(OSError):  # The disk may be full.
            folder.error.write_text(traceback.format_exc(), encoding="utf-8")
        raise
    finally:
        tracker.finish(exit_code)


def _should_restart(stage: Stage, held_before: bool) -> bool:
    """Return True if the existing folder must be set aside, and the stage begun again.

    `held_before` is True if another job of this command has used the folder.
    """
    folder, is_fresh = stage.folder, stage.fresh and not held_before
    if folder.finished and is_fresh:
        return True  # The result is not read, since it may be damaged.
    if changed := " and ".join(stage.changed_inputs()):
        if not is_fresh:
            _refuse_other_copy(stage, changed)
        warn(f"The {changed} have changed since {folder.path} read them, so it is trained again.")
        return True
    if folder.finished or folder.weights_dropped or held_before:
        return is_fresh
    if not folder.save_times():
        return False
    if is_fresh:
        return not _can_resume_fresh_start(stage)
    # Before its first step, a run has only its initial weights, and this code should draw those.
    has_no_step = folder.metrics.exists() and not folder.metrics.stat().st_size
    return has_no_step and bool(edits_since(folder))


def _can_resume_fresh_start(stage: Stage) -> bool:
    """A run that `run.fresh` began and that was stopped goes on, if nothing has changed since."""
    folder = stage.folder
    if not folder.begun_afresh.exists() or edits_since(folder):
        return False
    with suppress(FeatmixError):
        return not folder.checkpoint.exists() or bool(read_checkpoint(folder.checkpoint))
    return False


def _refuse_other_copy(stage: Stage, changed: str) -> None:
    """Two copies of a dataset that differ but share a hash would replace each other's runs."""
    here = there = stage.context.config.dataset.root
    with suppress(FeatmixError, OSError, KeyError):
        there = stage.folder.read_config()["dataset"]["root"]
    if there != here:
        raise FeatmixError(
            f"{stage.folder.path} read the copy in {there}. The {changed} in {here} differ from "
            "that copy's, and the hash cannot tell. Choose another run.root to keep both runs, "
            "or replace that one with run.fresh=true."
        )


def _refuse_other_code(stage: Stage) -> None:
    refuse_other_code(stage.folder, stage.context.config.run, stage.has_own_command)


def _wandb_run(stage: Stage, labels: Labels) -> WandbRun:
    config = stage.context.config
    # A teacher or a pre-training must not pass for a result.
    kind = "stage" if stage.kind == "train" and not stage.is_final else stage.kind
    return WandbRun(
        config.wandb,
        stage.folder.path,
        kind,
        labels.put_in(config.in_effect()),
        is_final=stage.is_final,
        name=labels.name,
        tags=labels.tags,
        log_plots=_may_log_plots(stage),
    )


def _may_log_plots(stage: Stage) -> bool:
    """Plots show samples. A copy that differs from the official one may be the user's own data."""
    config, dataset = stage.context.config, stage.context.dataset
    if config.wandb.log_plots is not None:
        return config.wandb.log_plots
    return config.dataset.is_published and not dataset.shortfalls and "pool" not in stage.data
