"""W&B's environment variables: how they are read, and which of them a run may see."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from featmix.console import warn

# `wandb agent` sets these. Any run that sees them becomes the trial, whatever id it asks for.
TRIAL_VARIABLES = ("WANDB_SWEEP_ID", "WANDB_RUN_ID", "WANDB_SWEEP_PARAM_PATH")


def trial_id() -> str | None:
    """The id under which `wandb agent` expects this command's run, if an agent started it."""
    variables = read_variables()
    return variables.get("WANDB_RUN_ID") if "WANDB_SWEEP_ID" in variables else None


def leave_trial() -> None:
    """For the later jobs of a command, which would overwrite the first one's metric."""
    if trial_id():
        warn("A W&B trial is one run, so of this command only its first job is in the sweep.")
        del os.environ["WANDB_RUN_ID"]


def read_variables() -> dict[str, str]:
    """As scripts mean them. W&B itself refuses an empty value, `a,b,` and `OFFLINE`."""
    variables = {name: os.environ[name].strip() for name in _names()}
    tags = map(str.strip, variables.get("WANDB_TAGS", "").split(","))
    variables["WANDB_TAGS"] = ",".join(filter(None, tags))
    variables["WANDB_MODE"] = variables.get("WANDB_MODE", "").lower()
    return {name: value for name, value in variables.items() if value}


@contextmanager
def only_variables(variables: dict[str, str]) -> Iterator[None]:
    """Within the block, these are all of W&B's variables."""
    before = {name: os.environ.pop(name) for name in _names()}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            os.environ.pop(name, None)
        os.environ.update(before)


def _names() -> list[str]:
    # W&B itself sets and clears WANDB_SERVICE, as its process starts and ends.
    return [name for name in os.environ if name.startswith("WANDB_") and name != "WANDB_SERVICE"]
