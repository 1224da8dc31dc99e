"""The arguments that several commands share."""

import argparse
import os
import re
from pathlib import Path

from featmix import plugins
from featmix.config.overrides import refuse_ignored


def parse_with_overrides(
    parser: argparse.ArgumentParser, arguments: list[str], takes_paths: bool = False
) -> argparse.Namespace:
    """Parse flags and overrides in any order. With `takes_paths`, other words go to `paths`."""
    parser.add_argument(
        "overrides", nargs="*", default=[], metavar="KEY=VALUE", help="options and settings"
    )
    parser.add_argument(
        "-cd",
        "--config-dir",
        action="append",
        default=[],
        metavar="FOLDER",
        help="a further folder of config files",
    )
    parser.add_argument("--plugin", metavar="PATH", help=plugins.HELP)  # `main` has read it.
    options = parser.parse_intermixed_args(arguments)
    options.paths = [word for word in options.overrides if takes_paths and not is_override(word)]
    options.overrides = [word for word in options.overrides if word not in options.paths]
    refuse_ignored(options.overrides)
    return options


def is_override(word: str) -> bool:
    """Return True for KEY=VALUE and ~KEY, unless a file has that name."""
    # Unlike Path.exists, this does not raise for a name that is too long.
    is_file = os.path.exists(word)  # noqa: PTH110
    return bool(re.match(r"[+~]*[\w.@/]+=|~[\w.]+\Z", word)) and not is_file


def add_trained_run(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", type=Path, metavar="RUN", help="a run's folder, or an export")
    parser.add_argument(
        "--weights",
        choices=("last", "best", "ema"),
        default="last",
        help="of the last epoch (the default), of the best one on validation, or their EMA",
    )
    parser.add_argument("--plugin", metavar="PATH", help=plugins.HELP)  # `main` has read it.
