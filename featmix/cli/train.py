"""featmix train: one run, or a sweep."""

import argparse
import ast
import os
from collections.abc import Iterator
from typing import Any

from hydra.core.utils import env_override
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from featmix.cli.arguments import add_overrides, parse_with_overrides
from featmix.config.compose import compose_job, compose_shared, compose_whole, composing
from featmix.config.config_path import overrides_for_copied_run, primary_config
from featmix.config.errors import GROUPS, options_of, plain_config_errors
from featmix.config.options import describe_plugins
from featmix.config.overrides import parse, quoted, refuse_unused
from featmix.console import say
from featmix.errors import FeatmixError
from featmix.launch.job import run_alone, under_wandb_agent
from featmix.launch.launchers import refuse_inactive_setting
from featmix.launch.sweep import Sweep
from featmix.yaml_files import leaves

EXAMPLES = """examples:
  featmix train dataset=cifar100 backbone=pyramidnet200 aug=moex aug.moex.p=0.25
  featmix train experiment=moex/cifar100_pyramidnet200
  featmix train -m 'aug=none,moex,[cutmix,moex]' seed=0,1,2"""
FLAGS_WITH_VALUES = ("--cfg", "--config-path", "--config-name", "--config-dir")
SWEEPER_PARAMS = "hydra.sweeper.params"


def main(arguments: list[str]) -> int:
    parser = build_parser()
    arguments = [line for argument in arguments for line in _from_wandb_agent(argument)]
    arguments = [line for argument in arguments for line in _from_sweeper_params(argument)]
    options = parse_with_overrides(parser, arguments)
    if options.multirun and options.cfg:
        raise FeatmixError("--cfg takes one job. Drop -m, and give one value each.")
    if options.resolve and not (options.cfg or options.help):
        raise FeatmixError("--resolve has no effect without --cfg job.")
    folder, name = primary_config(options.config_path, options.config_name)
    overrides = overrides_for_copied_run(folder) if folder else []
    overrides += options.overrides

    with composing(options.config_dir, folder):
        shared = compose_shared(overrides, name)
        if options.help:
            say(parser.format_help())
            say("\n".join(f"{group}: {', '.join(options_of(group))}" for group in GROUPS))
            say(f"\n{_as_yaml(shared, 'job', options.resolve)}\n{describe_plugins()}")
        elif options.cfg:
            refuse_unused(overrides, [compose_job(overrides, name)])
            print(_as_yaml(compose_whole(overrides, name), options.cfg, options.resolve), end="")
        elif options.multirun or shared.hydra.mode == RunMode.MULTIRUN:
            return 0 if Sweep(overrides, name, is_trial=under_wandb_agent()).run() else 1
        else:
            _train_one(overrides, name, shared)
    return 0


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="featmix train",
        description="Train one run or, with -m, a sweep. Repeat a command to resume it.",
        epilog=EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        add_help=False,
    )
    parser.add_argument("-h", "--help", action="store_true", help="list the options and the keys")
    parser.add_argument("-m", "--multirun", action="store_true", help="train a grid or a search")
    parser.add_argument(
        "-c", "--cfg", choices=("job", "hydra", "all"), help="show the config without training"
    )
    parser.add_argument("--resolve", action="store_true", help="show each ${...} as its value")
    parser.add_argument(
        "-cp", "--config-path", metavar="PATH", help="use another primary config, or a run's"
    )
    parser.add_argument(
        "-cn", "--config-name", default="config", metavar="NAME", help="the primary config's name"
    )
    add_overrides(parser)
    return parser


def _train_one(overrides: list[str], config_name: str, shared: DictConfig) -> None:
    hydra = shared.hydra
    if not hydra.launcher._target_.endswith(".BasicLauncher"):
        raise FeatmixError(
            "hydra/launcher has no effect without -m: the job would run here. Add -m."
        )
    if not hydra.sweeper._target_.endswith(".BasicSweeper") or hydra.sweeper.params:
        raise FeatmixError("hydra/sweeper has no effect without -m. Add -m.")
    refuse_inactive_setting(overrides, shared)
    config = compose_job(overrides, config_name)
    try:
        refuse_unused(overrides, [config])
    except FeatmixError as error:
        # W&B gives each trial all of a sweep's keys, and the other trials are not known here.
        if not os.environ.get("WANDB_SWEEP_ID"):
            raise
        say(f"In this trial, {error}")
    with env_override(hydra.job.env_set):
        run_alone(config)


def _as_yaml(composed: DictConfig, part: str, resolve: bool) -> str:
    with plain_config_errors():
        if part == "job":
            composed = OmegaConf.masked_copy(composed, [str(k) for k in composed if k != "hydra"])
        if resolve:
            OmegaConf.resolve(composed)
    return OmegaConf.to_yaml({"hydra": composed.hydra} if part == "hydra" else composed)


def _from_wandb_agent(argument: str) -> Iterator[str]:
    """`wandb agent` passes --KEY=VALUE, with the value as Python prints it."""
    key, equals, text = argument.partition("=")
    if key in FLAGS_WITH_VALUES or not (key.startswith("--") and equals):
        yield argument
        return
    try:
        value = ast.literal_eval(text) if text.startswith(("{", "[", "None")) else text
    except (ValueError, SyntaxError):
        value = text
    for name, leaf in leaves({key.removeprefix("--"): value}):  # W&B's parameters may nest.
        yield _override(name, leaf)


def _from_sweeper_params(argument: str) -> Iterator[str]:
    """Turn +hydra.sweeper.params={seed:'0,1'} into seed=0,1. Hydra cannot add to empty params."""
    key, _, text = argument.lstrip("+").partition("=")
    if not f"{key}.".startswith(f"{SWEEPER_PARAMS}."):
        yield argument
        return
    (override,) = parse([argument])
    value = text if override.is_sweep_override() else override.value()
    if key == SWEEPER_PARAMS and not isinstance(value, dict):
        raise FeatmixError(f"{argument} names no key. Write +{SWEEPER_PARAMS}.KEY=A,B.")
    for name, leaf in leaves({key: value}):
        yield _override(name.removeprefix(f"{SWEEPER_PARAMS}."), leaf)


def _override(key: str, value: Any) -> str:
    line = f"{key}={'null' if value is None else value}"
    try:
        parse([line])
    except FeatmixError:
        return f"{key}={quoted(str(value))}"
    return line
