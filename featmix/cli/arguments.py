"""The arguments that the commands beside `train` share with it."""

import argparse
from pathlib import Path

from featmix import plugins
from featmix.config.overrides import name_replaced


def parse_with_overrides(
    parser: argparse.ArgumentParser, arguments: list[str]
) -> argparse.Namespace:
    parser.add_argument(
        "overrides", nargs="*", default=[], metavar="KEY=VALUE", help="as for featmix train"
    )
    parser.add_argument(
        "-cd",
        "--config-dir",
        action="append",
        default=[],
        metavar="FOLDER",
        help="a further folder of config files",
    )
    parser.add_argument("--plugin", metavar="PATH", help=plugins.HELP)  # `main` has taken it
    options = parser.parse_intermixed_args(arguments)
    name_replaced(options.overrides)
    return options


def add_trained_run(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", type=Path, metavar="RUN", help="a run's folder, or an export")
    parser.add_argument(
        "--weights",
        choices=("last", "best", "ema"),
        default="last",
        help="of the last epoch (the default), of the best one on validation, or their EMA",
    )
    parser.add_argument("--plugin", metavar="PATH", help=plugins.HELP)  # `main` has taken it
