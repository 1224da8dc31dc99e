"""Mirrors a run to W&B, online if the user is logged in. Nothing here can fail a run."""

import json
import os
import shlex
import uuid
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from featmix.console import say, warn
from featmix.files import write_text
from featmix.runs.folder import Row, RunFolder
from featmix.runs.identity import digest
from featmix.runs.result import Result, without_test
from featmix.runs.settings import WandbSettings

# A key does not mean that the node has a network, so no call may wait for one for long.
CONNECT_SECONDS = 30
UPLOAD_SECONDS = 120


@dataclass(frozen=True)
class WandbRun:
    """Describes the W&B run to open."""

    settings: WandbSettings
    folder: Path
    kind: str
    config: dict[str, Any]
    # False for a stage or a table, which take neither an agent's trial nor the bare $WANDB_NAME.
    is_final: bool = True
    # The name takes the place of $WANDB_NAME, and the tags are added to $WANDB_TAGS.
    name: str | None = None
    tags: Sequence[str] = ()
    log_plots: bool = False
    # A finished folder is only read, so W&B's files then go to W&B's default place.
    is_reused: bool = False

    @property
    def trial(self) -> str | None:
        return trial_id() if self.is_final else None

    def open(self) -> Any:
        """Return the `wandb.Run`, or None if W&B is disabled."""
        _tidy_variables()
        mode = self.settings.mode
        if mode == "auto":
            mode = os.environ.get("WANDB_MODE", "auto")
        if mode == "disabled":
            return None
        id_file = RunFolder(self.folder).wandb_id
        try:
            run = self._init(mode, id_file.read_text().strip() if id_file.exists() else None)
        except Exception as error:
            end_session()
            # The cause may be the id itself: W&B never reuses that of a deleted run.
            run = self._init("offline", earlier_id=None)
            warn(f"This run is logged offline ({error}). {how_to_upload(run)}")
        if not self.is_reused:
            write_text(id_file, run.id)
        if not run.offline:
            say(f"W&B: {run.url}")
        return run

    def _init(self, mode: str, earlier_id: str | None) -> Any:
        import wandb

        if "WANDB_SWEEP_ID" in os.environ:
            wandb.teardown()  # A session reads the agent's variables only when it starts.
        if wandb.run is None:
            # Unless it is silent, a login waits for the server, to greet the user by name.
            session = wandb.setup(wandb.Settings(silent=True)).settings
            if mode == "online":
                session.mode = "online"  # Otherwise `wandb offline` would make the login fail.
            if not self.trial:  # Otherwise the run would become the trial, whatever its id.
                session.sweep_id = session.sweep_param_path = None
        is_online = mode not in ("offline", "dryrun") and _is_logged_in()
        if mode == "online" and not is_online:
            raise ConnectionError("run `wandb login`, and finish any offline W&B run of your own")
        return wandb.init(
            **self._names(),
            mode="online" if is_online else "offline",
            # The id is not the hash, since W&B never reuses an id and a run may be trained again.
            id=self.trial or earlier_id or uuid.uuid4().hex[:12],
            resume="allow" if is_online else None,
            reinit="create_new",
            dir=None if self.is_reused else self.folder,
            config=self.config,
            allow_val_change=True,
            settings=wandb.Settings(
                console="off",
                silent=True,
                init_timeout=CONNECT_SECONDS,
                finish_timeout=UPLOAD_SECONDS,
                finish_timeout_raises=True,
            ),
        )

    def _names(self) -> dict[str, Any]:
        """Return where the run appears in W&B. The config wins over W&B's variables."""
        settings, variable = self.settings, os.environ.get
        project = settings.project or variable("WANDB_PROJECT") or "featmix"
        team, _, project = project.rpartition("/")
        name = variable("WANDB_NAME")
        if name and not self.is_final:
            name = f"{name}-{self.kind}"
        job_type = variable("WANDB_JOB_TYPE") if self.is_final else None
        tags = [*filter(None, variable("WANDB_TAGS", "").split(",")), *self.tags]
        return {
            "project": project,
            "entity": team or settings.entity or variable("WANDB_ENTITY"),
            "group": _shortened(settings.group or variable("WANDB_RUN_GROUP", ""), 128) or None,
            "name": _shortened(self.name or name or self.folder.name, 128),
            "job_type": _shortened(job_type or self.kind, 64),
            "tags": list(dict.fromkeys(tags)),
        }


def trial_id() -> str | None:
    """Return the id under which `wandb agent` expects this command's run, if there is one."""
    return os.environ.get("WANDB_RUN_ID") if os.environ.get("WANDB_SWEEP_ID") else None


def leave_trial() -> None:
    """Keep a command's later jobs out of the trial, whose metric they would overwrite."""
    if trial_id():
        warn("A W&B trial is one run, so of this command only its first job is in the sweep.")
        del os.environ["WANDB_RUN_ID"]


def how_to_upload(run: Any) -> str:
    """Without the flag, `wandb sync` skips a run that began online."""
    command = "wandb sync" if run.offline else "wandb sync --include-online"
    return f"Upload it with: {command} {shlex.quote(str(Path(run.dir).parent))}"


def end_session() -> None:
    """Let the next run start W&B anew after a failure, unless the user has a run open."""
    import wandb

    if wandb.run is None:  # featmix's own runs never become wandb.run.
        with suppress(SystemExit, OSError):  # W&B's own process may have died.
            wandb.teardown()


def _tidy_variables() -> None:
    """W&B refuses what scripts often set: an empty value, `OFFLINE`, `a,b,` and `TEAM/PROJECT`."""
    variables = {
        name: text.strip() for name, text in os.environ.items() if name.startswith("WANDB_")
    }
    tags = map(str.strip, variables.get("WANDB_TAGS", "").split(","))
    variables["WANDB_TAGS"] = ",".join(filter(None, tags))
    variables["WANDB_MODE"] = variables.get("WANDB_MODE", "").lower()
    team, _, variables["WANDB_PROJECT"] = variables.get("WANDB_PROJECT", "").rpartition("/")
    variables["WANDB_ENTITY"] = team or variables.get("WANDB_ENTITY", "")
    for name, text in variables.items():
        if text:
            os.environ[name] = text
        else:
            os.environ.pop(name, None)


def _is_logged_in() -> bool:
    import wandb

    # While the user has a run open, wandb.login() is always False. So follow that run.
    if wandb.run is not None:
        return not (wandb.run.offline or wandb.run.disabled)
    return wandb.login(prompt=False, verify=False)


def _shortened(name: str, limit: int) -> str:
    """The client accepts longer names than the server. The digest keeps two of them apart."""
    return name if len(name) <= limit else f"{name[: limit - 9]}-{digest({'name': name})[:8]}"


class Tracker:
    """Does nothing until `start` succeeds, and nothing more after a W&B failure."""

    def __init__(self) -> None:
        self._run: Any = None
        self._broken = False
        self._next_step = 0
        self._log_plots = False
        self._is_trial = False  # A trial of a search must show no test figure.

    def start(self, wanted: WandbRun) -> None:
        self._log_plots = wanted.log_plots
        self._is_trial = wanted.config.get("run", {}).get("trial", False)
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
                    shown = without_test(row) if self._is_trial else row
                    self._run.log(shown, step=int(row["step"]), commit=True)

    def log_epochs(self, folder: RunFolder) -> None:
        """Log the epochs of a run that finished earlier, if it was copied with its metrics."""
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
            summary = last_epoch | {key: result[key] for key in sorted(shown)}
            if self._is_trial:
                summary = without_test(summary)
                if "val" in summary.get("last", {}):  # Some stages score nothing.
                    summary["objective"] = Result.model_validate(result).objective
            self._run.summary.update(summary)
            plots = sorted(folder.path.glob("*.png")) if self._log_plots else []
            if images := {path.stem: wandb.Image(str(path)) for path in plots}:
                self._run.log(images)

    def log_table(self, columns: Iterable[str], lines: list[list[Any]]) -> None:
        if self._run is None or self._broken:
            return
        with self._harmless():
            import wandb

            self._run.log({"table": wandb.Table(columns=list(columns), data=lines)})

    def finish(self, exit_code: int) -> None:
        """This must always be called, or the next job of a sweep would join this W&B run."""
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
                end_session()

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
