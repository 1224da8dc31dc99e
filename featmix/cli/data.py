"""featmix data: check or download a dataset."""

import argparse

from featmix.cli.arguments import add_overrides, parse_with_overrides
from featmix.config.compose import config_from
from featmix.console import say
from featmix.data.catalog import download_dataset
from featmix.data.check import check_dataset


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="featmix data",
        description="Check every file of a dataset, or download it.",
        epilog="example: featmix data check dataset=cub dataset.root=/datasets",
    )
    parser.add_argument("action", choices=("check", "download"), help="what to do")
    add_overrides(parser)
    return parser


def main(arguments: list[str]) -> int:
    options = parse_with_overrides(build_parser(), arguments)
    config = config_from(options.overrides, options.config_dir)
    if options.action == "download":
        download_dataset(config.dataset)
        return 0
    methods = config.aug.chosen.values()
    folders = {title: path for method in methods for title, path in method.image_folders().items()}
    report = check_dataset(config.dataset, folders)
    say("\n".join(report.lines()))
    return 0 if report.ok else 1
