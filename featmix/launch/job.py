"""One job of a command: a run after its stages, and how it ended if it is part of a sweep."""

import gc
import json
import math
import os
import traceback
import uuid
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig

from featmix.config.compose import compose_job
from featmix.config.schema import Config
from featmix.config.sources import plain
from featmix.console import complain, say
from featmix.data.catalog import open_dataset
from featmix.errors import DeviceLost, FeatmixError
from featmix.files import write_text
from featmix.launch.launchers import is_other_rank, requeue_if_asked, take_own_gpus, under_torchrun
from featmix.launch.ranks import Notes, on_ranks
from featmix.plugins import load_plugins
from featmix.ranks import Ranks
from featmix.runs.provenance import edits_since
from featmix.runs.result import Result
from featmix.runs.tracker import leave_trial, trial_id
from featmix.training.prepare import prepare_run
from featmix.training.run import run_stage

TRIAL_VAL_FRACTION = 0.1
OUTCOME_FILE = "outcome.json"
SUCCESSES = ("trained", "reused")

# The sweeps in which this worker process trains no more.
_lost_gpu_in: set[Path] = set()


def under_wandb_agent() -> bool:
    return bool(trial_id() or os.environ.get("WANDB_SWEEP_PARAM_PATH"))


def run_alone(config: Config) -> None:
    config.run.trial = config.run.trial or under_wandb_agent()
    on_ranks(train, config, {"command": uuid.uuid4().hex})


def run_in_sweep(_: DictConfig, hydra_overrides: list[str], is_trial: bool) -> float | None:
    """Hydra's launchers call this. Return a trial's error, for the sweeper to minimise."""
    hydra = HydraConfig.get()
    overrides = plain(hydra.overrides.task)
    job_folder, sweep = Path(hydra.runtime.output_dir), Path(hydra.sweep.dir).absolute()
    notes: Notes = {"command": str(sweep), "status": "unfinished", "detail": "", "folder": ""}
    notes |= {"objective": None, "test": ""}

    def write_outcome() -> None:
        if not is_other_rank():
            known = (notes[key] for key in ("status", "detail", "folder", "objective", "test"))
            Outcome(hydra.job.num, overrides, *known).write(job_folder)

    if sweep in _lost_gpu_in:
        notes |= {"status": "not started", "detail": "Its worker lost the GPU. Repeat the command."}
        write_outcome()
        return math.inf
    write_outcome()
    try:
        load_plugins()  # A launcher's worker process starts here.
        # The launcher's own composition knows neither the plugins nor that typed options win.
        config = compose_job([*hydra_overrides, *overrides], str(hydra.job.config_name))
        config.run.trial = config.run.trial or is_trial
        if hydra.job.num > 0:
            leave_trial()
        group = config.wandb.group or os.environ.get("WANDB_RUN_GROUP")
        config.wandb.group = group or f"sweep-{sweep.name}"
        if hydra.runtime.choices["hydra/launcher"] == "local":
            take_own_gpus(config, sweep, hydra.launcher.n_jobs)
        return on_ranks(train, config, notes)["objective"]
    except (SystemExit, KeyboardInterrupt) as stop:
        notes["status"] = "stopped"
        requeue_if_asked(getattr(stop, "code", None))
        raise
    except Exception as error:
        _record_failure(error, job_folder, notes)
        if under_torchrun():
            raise SystemExit(1) from error  # The ranks are out of step, and would stay so.
        if isinstance(error, DeviceLost):
            if hydra.launcher._target_.endswith("BasicLauncher"):
                raise SystemExit(1) from error
            # To exit here would make joblib kill the other workers' runs.
            _lost_gpu_in.add(sweep)
        # Raising the error would end a search, and keep this job's tensors alive.
        return math.inf
    finally:
        write_outcome()
        gc.collect()


def _ensure_validation(config: Config) -> None:
    """Set dataset.val_fraction if the run would have no validation split."""
    dataset, earlier = config.dataset, config.pretraining.resolved
    if not dataset.val_fraction and open_dataset(dataset).val is None:
        if earlier and earlier.dataset == dataset:
            # A pre-training on the same samples must hold out the same ones.
            earlier.dataset.val_fraction = TRIAL_VAL_FRACTION
        dataset.val_fraction = TRIAL_VAL_FRACTION
        say(f"The search holds out a validation split: dataset.val_fraction={TRIAL_VAL_FRACTION}.")


def train(config: Config, ranks: Ranks, notes: Notes) -> None:
    if config.run.trial:
        _ensure_validation(config)
    final, is_sweep = prepare_run(config, ranks), "status" in notes
    if is_sweep and final.fresh and final.folder.finished and final.folder.begun_afresh.exists():
        # A sweep with run.fresh=true that was stopped keeps the runs that it has finished.
        final = replace(final, fresh=bool(edits_since(final.folder)))
    if len(set(ranks.gather(final.hash))) > 1:
        raise FeatmixError(
            "The ranks differ in their settings, data, weights or precision. Give every node the "
            "same command and the same files."
        )
    if not ranks.broadcast(final.reusable):
        for stage in final.needs.values():
            notes["folder"] = str(stage.folder.path)
            run_stage(stage, notes["command"])
    notes["folder"] = str(final.folder.path)
    notes["status"] = "trained" if run_stage(final, notes["command"]) else "reused"
    if not is_sweep:
        final.folder.end_fresh_start()
    # Every rank's sweeper needs a trial's objective, and only rank 0 may see the folder.
    result = ranks.broadcast(final.folder.read_result() if ranks.is_main else {})
    _show_result(Result.model_validate(result), config.run.trial, notes)


def _show_result(result: Result, is_trial: bool, notes: Notes) -> None:
    assert result.last
    splits = list(result.last.by_split)
    if is_trial:
        splits.remove("test")
        notes |= {"objective": result.objective, "test": _in_short(result, "test")}
    for split in splits:
        _say_result(result, split)
    notes["detail"] = ", ".join(_in_short(result, split) for split in splits)


def _in_short(result: Result, split: str) -> str:
    return split + "".join(f" {name} {value:.2f}" for name, value in result.headline(split).items())


def _say_result(result: Result, split: str) -> None:
    assert result.best
    best, chosen = result.headline(split, result.best), f"best epoch {result.best.epoch}"
    if split == "test" and result.best.val:
        chosen = f"epoch {result.best.epoch}, the best on val"
    for name, value in result.headline(split).items():
        # A run that an earlier release began may lack a metric in its best epoch.
        at_best = f" ({chosen}: {best[name]:.2f})" if name in best else ""
        say(f"{split.capitalize()} {name}: {value:.2f}{at_best}")


def _record_failure(error: Exception, job_folder: Path, notes: Notes) -> None:
    trace = traceback.format_exc()
    expected = isinstance(error, FeatmixError)
    message = str(error) if expected else f"{type(error).__name__}: {error}"
    complain(f"error: {message}" if expected else trace)
    if is_other_rank():
        name = f"error-task-{os.environ.get('SLURM_PROCID') or os.environ['RANK']}.txt"
        (job_folder / name).write_text(f"{message}\n\n{trace}", encoding="utf-8")
        return
    (job_folder / "error.txt").write_text(trace, encoding="utf-8")
    # A task that failed first is the cause of this one's lost connection.
    for earlier in job_folder.glob("error-task-*.txt"):
        message = message if expected else earlier.read_text(encoding="utf-8")
    notes |= {"status": "failed", "detail": message.partition("\n")[0]}
    if not notes["folder"] or not Path(notes["folder"]).exists():
        notes["folder"] = str(job_folder)


@dataclass
class Outcome:
    """How a job of a sweep ended. Jobs may run on other machines, so they report in files."""

    number: int
    overrides: list[str]
    # "trained", "reused", "failed", "stopped", "not started"; "unfinished" while it runs.
    status: str
    detail: str = ""
    folder: str = ""
    objective: float | None = None  # what a search minimises
    test: str = ""  # a trial's test figures, which are shown only if the search chooses it

    def write(self, job_folder: Path) -> None:
        write_text(job_folder / OUTCOME_FILE, json.dumps(asdict(self), indent=1) + "\n")


def read_outcomes(sweep_folder: Path, planned: Sequence[list[str]]) -> list[Outcome]:
    outcomes = {n: Outcome(n, overrides, "not started") for n, overrides in enumerate(planned)}
    for path in sweep_folder.rglob(OUTCOME_FILE):
        outcome = Outcome(**json.loads(path.read_bytes()))
        outcomes[outcome.number] = outcome
    return [outcomes[number] for number in sorted(outcomes)]


def summary(outcomes: Sequence[Outcome]) -> str:
    """Return a line for each job, named by the overrides that vary, and then a count."""
    names = _names(outcomes)
    name_width = max(map(len, names))
    status_width = max(len(outcome.status) for outcome in outcomes)
    lines = [
        f"{'#' + str(outcome.number):>4}  {name:{name_width}}  {outcome.status:{status_width}}  "
        f"{outcome.detail}  {outcome.folder}".rstrip()
        for outcome, name in zip(outcomes, names, strict=True)
    ]
    statuses = [outcome.status for outcome in outcomes]
    counts = ", ".join(f"{statuses.count(status)} {status}" for status in dict.fromkeys(statuses))
    return "\n".join([*lines, f"{len(outcomes)} jobs: {counts}."])


def best_trial(outcomes: Sequence[Outcome]) -> str:
    """Return a line to append to a search's summary, or nothing if no trial has finished."""
    scored = [(o.objective, index) for index, o in enumerate(outcomes) if o.objective is not None]
    if not scored:
        return ""
    _, index = min(scored)
    best = outcomes[index]
    line = f"#{best.number}  {_names(outcomes)[index]}  {best.detail}"
    if all(outcome.status in (*SUCCESSES, "failed") for outcome in outcomes):
        return f"\nBest on the val split: {line}, {best.test}"
    return f"\nBest so far on the val split: {line}"


def _names(outcomes: Sequence[Outcome]) -> list[str]:
    shared = set.intersection(*(set(outcome.overrides) for outcome in outcomes))
    return [" ".join(line for line in job.overrides if line not in shared) for job in outcomes]
