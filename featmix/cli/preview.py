"""featmix preview: a plot of what the augmentations do."""

import argparse
import uuid
from pathlib import Path

from featmix.cli.arguments import parse_with_overrides
from featmix.config.compose import config_from
from featmix.console import say
from featmix.errors import FeatmixError
from featmix.files import check_replaceable, writing_outputs
from featmix.training.prepare import (
    PRETRAINING,
    build_trainer,
    plot_samples,
    prepare_run,
    report_stages,
)
from featmix.training.run import run_stage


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

    run = prepare_run(config)
    # A plot is not worth days of pre-training.
    stages = {name: stage for name, stage in run.needs.items() if name != PRETRAINING}
    command = uuid.uuid4().hex
    for stage in stages.values():
        run_stage(stage, command)
    with writing_outputs(out.parent) as scratch:
        report_stages(run.context, stages, scratch)
        names = []
        for file in sorted(scratch.iterdir()):
            if file.suffix == ".png":
                names.append(f"{out.stem}-{file.stem}{out.suffix}")
                file.rename(scratch / names[-1])
            else:
                file.unlink()
        plot_samples(build_trainer(run.context, stages), scratch / out.name)
    for name in (*names, out.name):
        say(f"Wrote {out.with_name(name)}")
    return 0
