"""featmix preview: a plot of what the augmentations do, or of where trained runs look."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from hydra.core.global_hydra import GlobalHydra

from featmix.cli.arguments import add_overrides, add_weights, parse_with_overrides
from featmix.config.compose import compose_job, composing
from featmix.config.overrides import grid_jobs, keeping_text, refuse_unused
from featmix.config.schema import Config
from featmix.console import say
from featmix.errors import FeatmixError
from featmix.files import check_replaceable, writing_outputs
from featmix.inference.preview import preview_config, preview_configs, preview_runs

MAX_COLUMNS = 12
EXAMPLES = """examples:
  featmix preview dataset=cifar100 'aug=[cutmix,moex]'
  featmix preview dataset=cub aug=mixup,cutmix,puzzlemix
  featmix preview runs/RUN runs/OTHER_RUN"""


def main(arguments: list[str]) -> int:
    options = parse_with_overrides(build_parser(), arguments, takes_paths=True)
    out: Path = options.out.expanduser()
    if out.suffix.lower() != ".png" or not out.parent.is_dir():
        raise FeatmixError(f"--out {out} must be a .png file in a folder that exists.")
    check_replaceable(out)
    runs = [Path(word).expanduser() for word in dict.fromkeys(options.paths)]
    if options.weights and not runs:
        raise FeatmixError("--weights is for a trained run. Give its folder.")
    _refuse_too_many(len(runs))
    configs = {} if runs else _configs(options.overrides, options.config_dir)
    with writing_outputs(out.parent) as scratch:
        if runs:
            preview_runs(runs, options.weights or "last", options.overrides, scratch / out.name)
        elif len(configs) > 1:
            preview_configs(configs, scratch / out.name)
        else:
            preview_config(configs[""], scratch / out.name)
        names = sorted(file.name for file in scratch.iterdir())
    for name in names:
        say(f"Wrote {out.with_name(name)}")
    return 0


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="featmix preview",
        usage="%(prog)s [options] [RUN ...] [KEY=VALUE ...]",
        description="Draw augmented samples with their mixed labels; KEY=A,B draws configs side by "
        "side.\nA method's stages run first. Given run folders, draw their activation maps and "
        "mixes.",
        epilog=EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument(
        "-o",
        "--out",
        type=Path,
        default=Path("preview.png"),
        metavar="FILE.png",
        help="default: preview.png",
    )
    parser.add_argument(
        "-m", "--multirun", action="store_true", help="accepted, but not needed for KEY=A,B"
    )
    add_weights(parser)
    add_overrides(parser)
    return parser


def _configs(overrides: Sequence[str], config_dirs: Sequence[str]) -> dict[str, Config]:
    """Return each job's config, named by the overrides in which the jobs differ."""
    with composing(config_dirs):
        jobs = grid_jobs(keeping_text(overrides), GlobalHydra.instance().config_loader())
        _refuse_too_many(len(jobs))
        shared = set(jobs[0]).intersection(*jobs)
        names = (" ".join(line for line in job if line not in shared) for job in jobs)
        configs = dict(zip(names, map(compose_job, jobs), strict=True))
    refuse_unused(overrides, configs.values())
    return configs


def _refuse_too_many(columns: int) -> None:
    if columns > MAX_COLUMNS:
        raise FeatmixError(f"A preview has room for {MAX_COLUMNS} configs or runs, not {columns}.")
