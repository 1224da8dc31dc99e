"""Runs a command's work in this process, or on several ranks. Run as a module, it is one rank.

torchrun's ranks would outlive a killed parent. Those of torch's `start_processes` would run the
user's script again, and cannot start from a joblib worker ("cannot find context for 'loky'").
"""

import json
import os
import pkgutil
import signal
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from featmix import plugins
from featmix.config.compose import to_config
from featmix.config.schema import Config
from featmix.errors import FeatmixError
from featmix.files import write_text
from featmix.launch.launchers import given_place
from featmix.ranks import ALONE, Ranks
from featmix.runs.stop import SIGNALS, Stopped
from featmix.training import runtime
from featmix.training.distributed import Place, join
from featmix.training.runtime import usable_cores

# Plain data that the work reads and adds to. The caller gets rank 0's, also after a failure.
Notes = dict[str, Any]
Work = Callable[[Config, Ranks, Notes], None]

# After one rank has failed, the others get this long to close their files.
GRACE_SECONDS = 10
POLL_SECONDS = 0.05


def on_ranks(work: Work, config: Config, notes: Notes) -> Notes:
    """Call `work` on every rank. It must be importable by its name."""
    if place := given_place(config):
        with (ranks := join(place)).working():
            work(config, ranks, notes)
    elif config.runtime.device_count > 1:
        _spawn(work, config, notes)
    else:
        # Spawned ranks end with their job, but this process goes on to a sweep's next job.
        with (
            runtime.explaining_sticky_errors(),
            runtime.explaining_out_of_memory("before the work began"),
        ):
            work(config, ALONE, notes)
    return notes


def _spawn(work: Work, config: Config, notes: Notes) -> None:
    count = config.runtime.device_count
    with TemporaryDirectory(prefix="featmix-ranks-") as name:
        folder = Path(name)
        request = {"work": f"{work.__module__}:{work.__name__}", "config": asdict(config)}
        write_text(folder / "request.json", json.dumps(request | {"notes": notes}))
        codes, signals = _watch([_start(folder, rank, count) for rank in range(count)])
        written = [json.loads(path.read_bytes()) for path in folder.glob("report-*")]
    reports = {report["rank"]: report for report in written}
    notes.update(reports.get(0, {}).get("notes", {}))
    if signals:
        raise Stopped(128 + signals[0])
    _raise_first_failure(codes, reports)


def _start(folder: Path, rank: int, count: int) -> subprocess.Popen[bytes]:
    defaults = {"OMP_NUM_THREADS": str(max(1, usable_cores() // count))}
    if sys.platform == "linux":
        defaults["GLOO_SOCKET_IFNAME"] = "lo"
    same_code = plugins.snapshot(folder) | {"PYTHONPATH": os.pathsep.join(sys.path)}
    return subprocess.Popen(
        [sys.executable, "-P", "-m", __name__, str(folder), str(rank)],
        env=defaults | os.environ | same_code,
        stdin=subprocess.PIPE,  # The pipe closes if this process dies.
        start_new_session=True,  # Ctrl-C then reaches a rank only once, through `_watch`.
    )


def _watch(processes: list[subprocess.Popen[bytes]]) -> tuple[list[int | None], list[int]]:
    """Return the exit codes (None for a rank that had to be killed), and the forwarded signals."""
    signals = []

    def forward(number: int, _frame: object) -> None:
        signals.append(number)
        for process in processes:
            process.send_signal(number)

    in_main = threading.current_thread() is threading.main_thread()
    handlers = {number: signal.signal(number, forward) for number in SIGNALS if in_main}
    deadline = float("inf")
    try:
        while None in (codes := [process.poll() for process in processes]):
            # A rank that was asked to stop has not failed, so rank 0 keeps its time to save.
            if any(code and code - 128 not in SIGNALS for code in codes):
                deadline = min(deadline, time.monotonic() + GRACE_SECONDS)
            if time.monotonic() > deadline:
                break
            time.sleep(POLL_SECONDS)
        return codes, signals
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        for process in processes:
            process.kill()
            process.communicate()


def _raise_first_failure(codes: list[int | None], reports: dict[int, Any]) -> None:
    """The errors of the other ranks only say that they have lost a connection."""
    for rank, code in enumerate(codes):
        if code and rank not in reports:
            how = f"was killed by {signal.Signals(-code).name}" if code < 0 else "has crashed"
            raise FeatmixError(
                f"Rank {rank} {how}. Is the memory too small? Repeat the command to go on."
            )
    for report in sorted(reports.values(), key=lambda report: report["time"]):
        if "stopped" in report:
            raise Stopped(report["stopped"])
        if "user_error" in report:
            raise FeatmixError(report["user_error"])
        if "crash" in report:
            raise RuntimeError(f"Rank {report['rank']} has failed: {report['crash']}")


def _run_rank(folder: Path, rank: int) -> int:
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    plugins.load_plugins()
    request = json.loads((folder / "request.json").read_bytes())
    config, report = to_config(request["config"]), {"rank": rank, "notes": request["notes"]}
    count, code = config.runtime.device_count, 1
    try:
        ranks = join(Place(rank, count, rank, count, (folder / "meeting").as_uri()))
        with ranks.working():
            pkgutil.resolve_name(request["work"])(config, ranks, report["notes"])
        code = 0
    except (Stopped, KeyboardInterrupt) as stop:
        code = report["stopped"] = getattr(stop, "code", 128 + signal.SIGINT)
    except FeatmixError as error:
        report["user_error"] = str(error)
    except Exception as error:
        report["crash"] = f"{type(error).__name__}: {error}\n{traceback.format_exc()}"
    write_text(folder / f"report-{rank}.json", json.dumps(report | {"time": time.time_ns()}))
    return code


def _exit_with_parent() -> None:
    """An orphaned rank would go on training, and hold the run's lock."""
    with suppress(OSError):
        os.read(0, 1)
    os._exit(1)


if __name__ == "__main__":
    sys.exit(_run_rank(Path(sys.argv[1]), int(sys.argv[2])))
