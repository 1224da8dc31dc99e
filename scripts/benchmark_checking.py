"""The CPU time of `featmix train -m` from its start to its first job, for sweeps of 1,000 jobs.

It exits with 1 if a sweep misses the target.
"""

import os
import subprocess
import sys
from tempfile import TemporaryDirectory

TARGET_SECONDS = 30
SWEEPS = {
    "keys": "aug=moex aug.moex.p=range(0.05,1,0.1) aug.moex.lam=range(0.05,1,0.1) seed=range(10)",
    # No two of these jobs are composed of the same files.
    "groups": "dataset=digits,cifar10,cifar100,imagenet "
    "backbone=resnet20,resnet110,wrn28_10,resnet18,resnet50 "
    "optim=sgd_step,sgd_cosine,sgd_finetune,adam,adamw "
    "aug=none,moex,cutmix,mixup,cutout,dropblock,cnsn,manifold_mixup,[cutmix,moex],[mixup,moex]",
}
UNTIL_FIRST_JOB = """
import os, sys
from featmix.cli import main, train
train.run_job = lambda cfg: os._exit(0)
main.main(sys.argv[1:])
sys.exit("No job was started.")
"""


def cpu_seconds(overrides: list[str]) -> float:
    before = os.times()
    with TemporaryDirectory() as runs:
        arguments = ["train", "-m", *overrides, f"run.root='{runs}'"]
        done = subprocess.run(
            [sys.executable, "-c", UNTIL_FIRST_JOB, *arguments],
            stdout=subprocess.PIPE,
            text=True,
            check=True,
        )
    assert "Checking 1,000 jobs" in done.stdout, done.stdout
    after = os.times()
    return (
        after.children_user + after.children_system - before.children_user - before.children_system
    )


def main() -> int:
    times = []
    for name, sweep in SWEEPS.items():
        times.append(cpu_seconds(sweep.split()))
        print(f"1,000 jobs that vary {name}: {times[-1]:.1f} CPU seconds.", flush=True)
    return int(max(times) >= TARGET_SECONDS)


if __name__ == "__main__":
    sys.exit(main())
