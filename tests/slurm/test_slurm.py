"""The Slurm preset against a real Slurm. `make test-slurm` runs these."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from featmix.cli.main import main
from tests.running import TINY, command, folders, result, rows, same_weights, train, untimed
from tests.slurm.conftest import ask, wait_until

pytestmark = [pytest.mark.slurm, pytest.mark.usefixtures("slurm")]

TWO_TASKS = (
    "hydra/launcher=slurm",
    *(f"hydra.launcher.{s}" for s in ("tasks_per_node=2", "cpus_per_task=1", "gpus_per_node=null")),
)
GRIDMASK = Path(__file__).parents[2] / "examples" / "gridmask.py"
# Long enough to be caught in the middle.
RECIPE = ("aug=[gridmask,moex]", "train.epochs=60", "train.eval_every=20")


def test_jobs_that_are_out_of_time_or_pre_empted_requeue_and_go_on(tmp_path):
    root = tmp_path / "slurm"
    plugin = Path(shutil.copy(GRIDMASK, tmp_path))
    arguments = [*command(root, *RECIPE, *TWO_TASKS, "seed=0,1", f"--plugin={plugin}"), "-m"]
    sweep = subprocess.Popen(
        [sys.executable, "-m", "featmix", *arguments], stdout=subprocess.PIPE, text=True
    )
    try:
        # Slurm warns of the time limit with SIGUSR2, and pre-empts as `scontrol requeue` does.
        breaks = {0: ("scancel", "--signal=USR2"), 1: ("scontrol", "requeue")}

        def break_those_under_way():
            assert sweep.poll() is None
            for seed in list(breaks):
                if any(path.stat().st_size for path in root.glob(f"*-s{seed}-*/metrics.jsonl")):
                    plugin.write_text("raise SystemExit('edited since it was submitted')")
                    array = ask("squeue", "-h", "-o", "%F").split()[0]
                    subprocess.run([*breaks.pop(seed), f"{array}_{seed}"], check=True)
            return not breaks

        wait_until(break_those_under_way, "both jobs to train")
        summary = sweep.communicate(timeout=900)[0]
    finally:
        sweep.kill()
    assert sweep.returncode == 0 and "2 jobs: 2 trained." in summary

    logs = [path.read_text() for path in root.glob(".sweeps/*/.submitit/*/*_0_log.out")]
    assert len(logs) == 2
    assert all("Saved after step" in log and "Resuming after step" in log for log in logs)
    for seed, requeued in enumerate(folders(root)):
        alike = (f"seed={seed}", "runtime.devices=2", f"--plugin={GRIDMASK}")
        unbroken = train(tmp_path / "unbroken", *RECIPE, *alike)
        assert requeued.name == unbroken.name and same_weights(requeued, unbroken)
        assert untimed(rows(requeued)) == untimed(rows(unbroken))


def test_a_table_becomes_an_array_and_survives_a_failed_cell(tmp_path, capsys):
    table = tmp_path / "table.yaml"
    table.write_text(f"base: {' '.join(TINY)}\nrows: {{A: aug=none, B: optim.lr=1e30}}\nseeds: [0]")
    arguments = ["reproduce", str(table), *TWO_TASKS, f"run.root={tmp_path / 'runs'}"]
    assert main(arguments) == 1
    out = capsys.readouterr().out
    assert "2 jobs: 1 trained, 1 failed." in out and "Lower optim.lr" in out
    (done,) = (folder for folder in folders(tmp_path / "runs") if (folder / "result.json").exists())
    assert result(done)["provenance"]["identity"]["batch_split"]["devices"] == 2
    assert main(arguments) == 1
    assert "1 of 2 runs are finished" in capsys.readouterr().out
