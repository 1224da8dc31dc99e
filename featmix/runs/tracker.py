"""Mirrors a run to W&B. The only module that knows wandb; nothing in it can fail a run."""

import os
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from featmix.console import say, warn
from featmix.files import write_text
from featmix.runs.metrics_file import Row
from featmix.runs.settings import WandbSettings

# A key does not mean that the node has a network, so no call may wait for one for long.
CONNECT_SECONDS = 30
UPLOAD_SECONDS = 120


class Tracker:
    """Does nothing until `start` succeeds, and nothing more after a W&B failure."""

    def __init__(self) -> None:
        self._run: Any = None
        self._broken = False
        self._next_step = 0

    def start(
        self, settings: WandbSettings, folder: Path, kind: str, config: dict[str, Any]
    ) -> None:
        mode = settings.mode
        if mode == "auto":
            mode = os.environ.get("WANDB_MODE") or "auto"
        if mode == "disabled":
            return
        with self._harmless():
            run = _open_run(mode, settings, folder, kind, config)
            self._run = run
            # An online run keeps its rows; a new offline file starts empty and gets them all.
            self._next_step = run.step
            run.define_metric("*", step_metric="step")
            if not run.offline:
                say(f"W&B: {run.url}")

    def log(self, rows: Iterable[Row]) -> None:
        if self._run is None or self._broken:
            return
        with self._harmless():
            for row in rows:
                if row["step"] >= self._next_step:
                    self._run.log(row, step=int(row["step"]), commit=True)

    def summarise(self, metrics: dict[str, Any], plots: Iterable[Path]) -> None:
        if self._run is None or self._broken:
            return
        with self._harmless():
            import wandb

            if images := {path.stem: wandb.Image(str(path)) for path in plots}:
                self._run.log(images)
            self._run.summary.update(metrics)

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
                self._run.finish(exit_code=exit_code)
            self._run = None

    @contextmanager
    def _harmless(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._broken = True
            warn(f"W&B failed ({error}). The run goes on; its folder holds the whole record.")


def _open_run(
    mode: str, settings: WandbSettings, folder: Path, kind: str, config: dict[str, Any]
) -> Any:
    import wandb

    def init(mode: Any) -> Any:
        return wandb.init(
            mode=mode,
            id=_run_id(folder),
            resume="allow" if mode == "online" else None,
            reinit="create_new",
            dir=folder,
            name=folder.name,
            job_type=kind,
            project=settings.project,
            entity=settings.entity,
            group=settings.group,
            config=config,
            allow_val_change=True,
            settings=wandb.Settings(
                console="off",
                silent=True,
                init_timeout=CONNECT_SECONDS,
                finish_timeout=UPLOAD_SECONDS,
            ),
        )

    if mode in ("auto", "online"):
        try:
            if wandb.login(prompt=False, verify=False):
                return init("online")
            if mode == "online":
                warn("Not logged in to W&B, so this run is logged offline. See `wandb login`.")
        except Exception as error:
            warn(f"W&B is out of reach ({error}), so this run is logged offline.")
    return init("offline")


def _run_id(folder: Path) -> str:
    """Random, not the hash: W&B never reuses an id, and a run may be trained afresh."""
    path = folder / "wandb-id.txt"
    if not path.exists():
        write_text(path, uuid.uuid4().hex[:12])
    return path.read_text().strip()
