"""featmix train: a Hydra application."""

import os
import sys
from unittest.mock import patch

import hydra

from featmix.config.assembly import describe_plugins, register_options
from featmix.config.locations import CONF_DIR
from featmix.config.messages import plain_config_errors
from featmix.console import say
from featmix.errors import FeatmixError
from featmix.launch.job import run_job
from featmix.launch.supervisor import Refused, Supervisor

MULTIRUN_FLAGS = ("-m", "--multirun")


def main(arguments: list[str]) -> int:
    register_options()
    application = hydra.main(str(CONF_DIR), "config", version_base="1.3")(run_job)
    # Hydra's parser refuses overrides on both sides of -m.
    arguments = sorted(arguments, key=lambda argument: argument not in MULTIRUN_FLAGS)
    try:
        with (
            patch.object(sys, "argv", ["featmix train", *arguments]),
            # Makes Hydra raise its errors instead of printing them, so that we can word them.
            patch.dict(os.environ, HYDRA_FULL_ERROR="1"),
            plain_config_errors(),
        ):
            application()
    except Refused as refusal:
        raise FeatmixError(refusal.code) from None
    finally:
        all_well = Supervisor.close_sweep()
        if {"-h", "--help"} & set(arguments):
            say(describe_plugins())
    return 0 if all_well else 1
