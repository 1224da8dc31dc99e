"""featmix preview: a plot of what the augmentations do."""

import argparse
import uuid
from pathlib import Path

from featmix.cli.arguments import parse_with_overrides
from featmix.config.compose import config_from
from featmix.console import say
from featmix.errors import FeatmixError
from featmix.files import check_replaceable, writing_outputs


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="featmix preview",
        description="Draw augmented training samples with their mixed labels. A method with "
        "stages runs them first, and their plots are written beside this one.",
        epilog="example: featmix preview dataset=cifar100 'aug=[cutmix,moex]'",
    )
    parser.add_argument(
        "-o", "--out", type=Path, default=Path("preview.png"), help="default: preview.png"
    )
    options = parse_with_overrides(parser, arguments)
    out: Path = options.out.expanduser()
    if out.suffix.lower() != ".png" or not out.parent.is_dir():
        raise FeatmixError(f"--out {out} must be a .png file in a folder that exists.")
    check_replaceable(out)
    config = config_from(options.overrides, options.config_dir)

    from featmix.training.prepare import prepare_run  # imports torch

    run = prepare_run(config)
    run.prepare_plots(uuid.uuid4().hex)
    with writing_outputs(out.parent) as scratch:
        run.plot_inputs(scratch)
        names = {plot: f"{out.stem}-{plot.stem}{out.suffix}" for plot in sorted(scratch.iterdir())}
        for plot, name in names.items():
            plot.rename(scratch / name)
        run.plot_samples(scratch / out.name)
    for name in (*names.values(), out.name):
        say(f"Wrote {out.with_name(name)}")
    return 0
