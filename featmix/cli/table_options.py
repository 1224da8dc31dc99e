"""The options that `featmix report` and `featmix reproduce` share."""

import argparse
from dataclasses import replace

from featmix.errors import FeatmixError
from featmix.report.view import PARSERS, View

HELP = {
    "metric": ("A,B", "any recorded metrics; SPLIT/METRIC gives one its own split"),
    "split": ("NAME", "test (the default), val, train, or a test set of featmix eval"),
    "statistic": ("NAME", "a run's value: last (the default) or median_of_last_10"),
    "where": ("KEY=A,B", "keep only what has one of these values; may be repeated"),
    "baseline": ("KEY=VALUE", "compare with the rows that have this value; may be repeated"),
    "decimals": ("N", "one number, or one for each metric"),
    "label": ("tab:NAME", "the table's \\label in LaTeX"),
}


def add_table_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("what the table shows")
    for name, (metavar, meaning) in HELP.items():
        group.add_argument(f"--{name}", action="append", metavar=metavar, help=meaning)
    group.add_argument("--sort", action="store_true", help="best row first, by the first metric")


def typed_view(options: argparse.Namespace, view: View) -> View:
    """Returns `view` with each typed option in place of its own; `--where` narrows it further."""
    changes = {}
    for name, parse in PARSERS.items():
        try:
            if typed := getattr(options, name):
                changes[name] = parse(typed)
        except FeatmixError as error:
            raise FeatmixError(f"--{name}: {error}") from error
    changes["where"] = [*view.where, *changes.get("where", [])]
    if "metric" in changes and len(view.decimals) > 1:
        changes.setdefault("decimals", [])
    view = replace(
        view, **changes, sort=view.sort or options.sort, is_metric_typed=bool(options.metric)
    )
    view.columns()  # raises now, and not after the training
    return view
