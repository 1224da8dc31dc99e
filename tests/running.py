"""Runs featmix's commands on tiny settings, in this process or in one that can be killed."""

import json
import multiprocessing
import os
import pkgutil
import shutil
import socket
from pathlib import Path
from unittest.mock import patch

import pytest
import torch

from featmix.cli.main import main

needs_compiler = pytest.mark.skipif(not shutil.which("g++"), reason="torch.compile needs g++")

# Five steps an epoch, the last of them short.
TINY = (
    "backbone.depth=8",
    "dataset.train_size=70",
    "dataset.test_size=30",
    "train.batch_size=16",
    "train.epochs=2",
    "runtime.device=cpu",
)


def command(root, *overrides, base=TINY):
    typed = {override.partition("=")[0] for override in overrides}
    kept = [override for override in base if override.partition("=")[0] not in typed]
    return ["train", *kept, *overrides, f"run.root='{root}'"]


def train(root, *overrides, base=TINY):
    """The folder of the run that was made or continued last."""
    assert main(command(root, *overrides, base=base)) == 0
    results = [path for folder in folders(root) for path in folder.glob("result.json")]
    return max(results, key=lambda path: path.stat().st_mtime_ns).parent


def folders(root, label="*"):
    return sorted(path for path in Path(root).glob(f"*-{label}-s*") if path.is_dir())


def result(folder):
    return json.loads((folder / "result.json").read_text())


def rows(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def untimed(rows):
    return [{key: value for key, value in row.items() if "second" not in key} for row in rows]


def weights(folder):
    return torch.load(folder / "checkpoint.pt")["model"]


def same_weights(one, other):
    a, b = weights(one), weights(other)
    return a.keys() == b.keys() and all(torch.equal(a[name], b[name]) for name in a)


def at_call(target, call, action):
    """A patch that does `action` just before the given call of the function `target`."""
    original, calls = pkgutil.resolve_name(target), []

    def counted(*arguments, **keywords):
        calls.append(None)
        if len(calls) == call:
            action()
        return original(*arguments, **keywords)

    return patch(target, counted)


def signalled(arguments, target, call, number):
    """The exit code of a command whose process gets a signal at that call of `target`."""
    process = _start(_run_until_signal, arguments, target, call, number)
    process.join(300)
    return process.exitcode


def on_ranks(count, arguments, signal_at=None):
    """The exit codes of a command on ranks that meet as torchrun's do; they start faster than
    featmix's own. `signal_at` is (rank, target, call, signal)."""
    meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    processes = []
    for rank in range(count):
        place = {"RANK": rank, "WORLD_SIZE": count, "LOCAL_RANK": rank, "LOCAL_WORLD_SIZE": count}
        variables = {**os.environ, **meeting, **{name: str(n) for name, n in place.items()}}
        fate = signal_at[1:] if signal_at and signal_at[0] == rank else ()
        processes.append(_start(_run_as_rank, variables, arguments, fate))
    for process in processes:
        process.join(300)
        process.kill()
    return [process.exitcode for process in processes]


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _start(function, *arguments):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["featmix.methods.attribute_mix", "torch._dynamo", __name__])
    process = context.Process(target=function, args=arguments)
    process.start()
    return process


def _run_as_rank(variables, arguments, fate):
    os.environ.update(variables)
    if fate:
        _run_until_signal(arguments, *fate)
    raise SystemExit(main(arguments))


def _run_until_signal(arguments, target, call, number):
    with at_call(target, call, lambda: os.kill(os.getpid(), number)):
        raise SystemExit(main(arguments))
