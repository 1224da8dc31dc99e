"""Commands whose output nobody reads any more."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from featmix import console
from tests.report.made_up import make_runs, read_csv
from tests.running import command, folders

pytestmark = pytest.mark.slow


def exit_code(channel, *arguments):
    reader, writer = channel()
    # Only buffered text fails again at exit.
    environment = os.environ | {"PYTHONUNBUFFERED": "", "TERM": "xterm"}
    line = [sys.executable, "-m", "featmix", *arguments]
    with subprocess.Popen(line, stdout=writer, stderr=writer, env=environment) as process:
        os.close(writer)
        if channel is os.openpty:  # once the progress bar has begun
            while b"training" not in os.read(reader, 4096):
                pass
        os.close(reader)
        return process.wait(timeout=300)


@pytest.mark.parametrize("channel", [os.pipe, os.openpty])
def test_a_sweep_goes_on(tmp_path, channel):
    assert exit_code(channel, *command(tmp_path, "seed=0,1"), "-m") == 0
    assert [(folder / "result.json").exists() for folder in folders(tmp_path)] == [True, True]


def test_a_report_is_written(tmp_path):
    make_runs(tmp_path, "aug=none", [10])
    assert exit_code(os.pipe, "report", str(tmp_path)) == 0
    assert read_csv(tmp_path / "report")[0]["last_mean"] == "10.0"


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")
def test_a_full_disk_is_still_an_error(monkeypatch):
    with pytest.raises(OSError, match="No space"), Path("/dev/full").open("w") as full:
        monkeypatch.setattr(sys, "stdout", full)
        console.say("a result")
