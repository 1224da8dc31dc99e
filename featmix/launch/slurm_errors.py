"""submitit's errors, as a line that names the cause."""

import subprocess
from collections.abc import Iterator
from contextlib import contextmanager

from featmix.errors import FeatmixError


@contextmanager
def plain_slurm_errors() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        text = " ".join(str(error).split())
        if 'Could not detect "srun"' in text:
            raise FeatmixError(
                "This machine has no Slurm: srun is not on the PATH. Submit from a login node, or "
                "use hydra/launcher=local."
            ) from error
        if not type(error).__module__.startswith("submitit."):
            raise
        if isinstance(error.__cause__, subprocess.CalledProcessError):
            cause = text.replace("sbatch: error: ", "") or f"exit code {error.__cause__.returncode}"
            raise FeatmixError(
                f"sbatch refused the jobs: {cause.rstrip('.')}. Set the partition, account and "
                "limits as hydra.launcher.KEY=VALUE."
            ) from error
        if type(error).__name__ == "FailedJobError":
            raise  # it holds the job's own traceback
        lines = str(error).splitlines()
        raise FeatmixError(
            f"Slurm: {lines[0].rstrip('.')}. The logs are in the sweep's .submitit folder. Repeat "
            "the command to go on."
        ) from error
