"""Runs a command's work in this process, or on several ranks."""

import os
from contextlib import suppress

from featmix.config.schema import Config
from featmix.files import cache_folder
from featmix.launch.launched import given_place
from featmix.launch.work import Notes, Work
from featmix.ranks import ALONE


def on_ranks(work: Work, config: Config, notes: Notes) -> Notes:
    """`work` must be importable by its name."""
    share_compiled_code()
    if place := given_place(config):
        from featmix.training.process_group import join

        with (ranks := join(place)).working():
            work(config, ranks, notes)
    elif config.runtime.device_count > 1:
        from featmix.launch.spawn import run_in_ranks  # imports torch

        run_in_ranks(work, config, notes)
    else:
        from featmix.training import cuda_errors  # imports torch

        # Ranks end with their job, and this process goes on to a sweep's next one.
        with (
            cuda_errors.explaining_sticky_errors(),
            cuda_errors.explaining_out_of_memory("before the work began"),
        ):
            work(config, ALONE, notes)
    return notes


def share_compiled_code() -> None:
    """Before torch names a temporary folder, so that all jobs and nodes share what is compiled."""
    with suppress(OSError, RuntimeError):
        (compiled := cache_folder() / "compiled").mkdir(parents=True, exist_ok=True)
        os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", str(compiled))
