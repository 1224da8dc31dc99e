"""Starts a job's ranks on this machine, and watches them. Run as a module, it is one of them.

torch's `start_processes` is not used: its children run the user's script again, which fails without
a `__main__` guard, and they cannot start from a joblib worker ("cannot find context for 'loky'").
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
from featmix.launch.work import Notes, Work
from featmix.runs.stop import SIGNALS, Stopped
from featmix.training.process_group import Place, join
from featmix.training.runtime import usable_cores

# After one rank has failed, the others get this long to close their records.
GRACE_SECONDS = 10
POLL_SECONDS = 0.05


def run_in_ranks(work: Work, config: Config, notes: Notes) -> None:
    count = config.runtime.device_count
    with TemporaryDirectory(prefix="featmix-ranks-") as name:
        folder = Path(name)
        request = {"work": f"{work.__module__}:{work.__name__}", "config": asdict(config)}
        write_text(folder / "request.json", json.dumps(request | {"notes": notes}))
        codes, signals = _watch([_start(folder, rank, count) for rank in range(count)])
        reports = {int(p.stem[7:]): json.loads(p.read_bytes()) for p in folder.glob("report-*")}
    notes.update(reports.get(0, {}).get("notes", {}))
    _raise_first_cause(codes, reports, signals)


def _start(folder: Path, rank: int, count: int) -> subprocess.Popen[bytes]:
    defaults = {"OMP_NUM_THREADS": str(max(1, usable_cores() // count))}
    if sys.platform == "linux":
        defaults["GLOO_SOCKET_IFNAME"] = "lo"
    return subprocess.Popen(
        [sys.executable, "-P", "-m", __name__, str(folder), str(rank)],
        env={
            **defaults,
            **os.environ,
            **plugins.snapshot(folder),
            "PYTHONPATH": os.pathsep.join(sys.path),
        },
        stdin=subprocess.PIPE,  # closes if this process dies
        start_new_session=True,  # so that Ctrl-C reaches a rank once, from here
    )


def _watch(processes: list[subprocess.Popen[bytes]]) -> tuple[list[int | None], list[int]]:
    """Each rank's exit code, or None if it had to be killed; and the signals passed on to them."""
    signals = []

    def pass_on(number: int, _frame: object) -> None:
        signals.append(number)
        for process in processes:
            process.send_signal(number)

    in_main = threading.current_thread() is threading.main_thread()
    earlier = {number: signal.signal(number, pass_on) for number in SIGNALS if in_main}
    deadline = float("inf")
    try:
        while None in (codes := [process.poll() for process in processes]):
            # A rank that has stopped on request leaves rank 0 its time to save.
            if any(code and code - 128 not in SIGNALS for code in codes):
                deadline = min(deadline, time.monotonic() + GRACE_SECONDS)
            if time.monotonic() > deadline:
                break
            time.sleep(POLL_SECONDS)
        return codes, signals
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)
        for process in processes:
            process.kill()
            process.communicate()


def _raise_first_cause(
    codes: list[int | None], reports: dict[int, Any], signals: list[int]
) -> None:
    """The other ranks' errors only say that they have lost a connection."""
    if signals:
        raise Stopped(128 + signals[0])
    for rank, code in enumerate(codes):
        if code and rank not in reports:
            how = f"was killed by {signal.Signals(-code).name}" if code < 0 else "has crashed"
            raise FeatmixError(
                f"Rank {rank} {how}. Is the memory too small? Repeat the command to go on."
            )
    for rank, report in sorted(reports.items(), key=lambda entry: entry[1]["time"]):
        if "stopped" in report:
            raise Stopped(report["stopped"])
        if "refusal" in report:
            raise FeatmixError(report["refusal"])
        if "trace" in report:
            raise RuntimeError(f"Rank {rank} has failed: {report['error']}\n{report['trace']}")


def _be_rank(folder: Path, rank: int) -> int:
    threading.Thread(target=_end_with_parent, daemon=True).start()
    plugins.load_plugins()
    request = json.loads((folder / "request.json").read_bytes())
    config, report = to_config(request["config"]), {"notes": request["notes"]}
    count, code = config.runtime.device_count, 1
    try:
        ranks = join(Place(rank, count, rank, count, (folder / "meeting").as_uri()))
        with ranks.working():
            pkgutil.resolve_name(request["work"])(config, ranks, report["notes"])
        code = 0
    except Stopped as stop:
        assert isinstance(stop.code, int)
        code = report["stopped"] = stop.code
    except KeyboardInterrupt:
        code = report["stopped"] = 128 + signal.SIGINT
    except FeatmixError as error:
        report["refusal"] = str(error)
    except Exception as error:
        report |= {"error": f"{type(error).__name__}: {error}", "trace": traceback.format_exc()}
    write_text(folder / f"report-{rank}.json", json.dumps(report | {"time": time.time_ns()}))
    return code


def _end_with_parent() -> None:
    """Left behind, the ranks would train on, and hold the run's lock."""
    with suppress(OSError):
        os.read(0, 1)
    os._exit(1)


if __name__ == "__main__":
    sys.exit(_be_rank(Path(sys.argv[1]), int(sys.argv[2])))
