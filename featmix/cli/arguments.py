"""The arguments that several commands share."""

import argparse
import os
import re
from pathlib import Path

from featmix import plugins
from featmix.config.overrides import refuse_ignored


def add_overrides(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "overrides",
        nargs="*",
        default=[],
        metavar="KEY=VALUE",
        help="choose an option or set a key",
    )
    parser.add_argument(
        "-cd",
        "--config-dir",
        action="append",
        default=[],
        metavar="FOLDER",
        help="also search this folder for config files",
    )
    _add_plugin(parser)


def parse_with_overrides(
    parser: argparse.ArgumentParser, arguments: list[str], takes_paths: bool = False
) -> argparse.Namespace:
    """Parse flags and overrides in any order. With `takes_paths`, other words go to `paths`."""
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


def add_weights(parser: argparse.ArgumentParser, default: str | None = None) -> None:
    parser.add_argument(
        "--weights",
        choices=("last", "best", "ema"),
        default=default,
        help="use a run's last weights (the default), its best on validation, or its EMA",
    )


def add_trained_run(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", type=Path, metavar="RUN", help="a run's folder, or an export")
    add_weights(parser, default="last")
    _add_plugin(parser)


def _add_plugin(parser: argparse.ArgumentParser) -> None:
    """This is only for the help, as `main` has already read the option."""
    parser.add_argument("--plugin", action="append", metavar="PATH", help=plugins.HELP)
