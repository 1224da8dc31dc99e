"""featmix preview: a plot of what the augmentations do."""

import argparse
import uuid
from pathlib import Path
from tempfile import TemporaryDirectory

from featmix.cli.arguments import parse_with_overrides
from featmix.config.compose import config_from
from featmix.console import say
from featmix.errors import FeatmixError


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
    config = config_from(options.overrides, options.config_dir)

    from featmix.pipeline.prepare import prepare_run  # imports torch

    run = prepare_run(config)
    run.prepare_plots(uuid.uuid4().hex)
    with TemporaryDirectory(dir=out.parent) as scratch:
        run.plot_inputs(Path(scratch))
        for plot in sorted(Path(scratch).iterdir()):
            say(f"Wrote {plot.replace(out.with_stem(f'{out.stem}-{plot.stem}'))}")
    run.plot_samples(out)
    say(f"Wrote {out}")
    return 0
