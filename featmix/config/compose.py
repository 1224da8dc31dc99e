"""From Hydra's config files and overrides to a checked `Config`."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import fields, is_dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, TypeVar

from hydra import compose, initialize_config_dir
from hydra.core.config_search_path import SearchPathQuery
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.types import Override
from hydra.core.plugins import Plugins
from omegaconf import DictConfig, OmegaConf, open_dict
from omegaconf.errors import ConfigAttributeError, ConfigKeyError, OmegaConfBaseException

from featmix import plugins
from featmix.config import defaults
from featmix.config.errors import plain_config_errors, unknown_key
from featmix.config.options import (
    OPTION_GROUPS,
    OPTIONS_ALONE,
    config_class,
    default_config,
    register_options,
    registered,
)
from featmix.config.overrides import keeping_text, parse, refuse_added_option, refuse_unused
from featmix.config.pretraining import PretrainingSettings
from featmix.config.schema import Config
from featmix.config.sources import PRIMARY, UserFolder, load_file, plain
from featmix.config.training import refuse_overlong
from featmix.console import progress, say
from featmix.errors import FeatmixError
from featmix.files import CONF_DIR
from featmix.registry import BACKBONES, DATASETS
from featmix.runs.stored import upgrade
from featmix.settings import validated

MANY_JOBS = 100

T = TypeVar("T")

defaults.register_resolvers()


@contextmanager
def composing(
    config_dirs: Sequence[str | Path] = (), primary_dir: Path | None = None
) -> Iterator[None]:
    """Set Hydra up to compose from featmix's config files, the plugins' and the user's."""
    folders = [(PRIMARY, primary_dir)] if primary_dir else []
    folders += [("plugin", folder) for folder in plugins.config_dirs()]
    for typed in config_dirs:
        if not Path(typed).expanduser().is_dir():
            raise FeatmixError(f"--config-dir {typed} is not a folder.")
        folders.append(("--config-dir", Path(typed).expanduser().resolve()))
    register_options()
    Plugins.instance().register(UserFolder)
    with initialize_config_dir(str(CONF_DIR), job_name="featmix", version_base="1.3"):
        loader = GlobalHydra.instance().config_loader()
        search_path = loader.get_search_path()
        for provider, folder in folders:
            address = f"{UserFolder.scheme()}://{folder}"
            search_path.prepend(provider, address, SearchPathQuery(provider="main"))
        loader.repository.initialize_sources(search_path)  # type: ignore[attr-defined]
        yield


def config_from(overrides: Sequence[str], config_dirs: Sequence[str | Path] = ()) -> Config:
    """The config of a command with one job."""
    with composing(config_dirs):
        config = compose_job(overrides)
    refuse_unused(overrides, [config])
    return config


def compose_job(overrides: Sequence[str], config_name: str = "config") -> Config:
    """Return a job's checked config. Hydra must be `composing`."""
    composed = compose_whole(overrides, config_name)
    with open_dict(composed):
        choices = composed.pop("hydra").runtime.choices
    config = to_config(composed)
    refuse_overlong(config.train, config.optim)
    name = config.dataset.name
    if choices.get("dataset") in DATASETS and choices.dataset != name:
        raise FeatmixError(
            f"dataset.name={name} would train with the recipe of dataset={choices.dataset}. "
            f"Choose it as dataset={name}; in a config file, as `- override /dataset: {name}`."
        )
    _refuse_hidden_network(choices.get("backbone"), config.backbone.name)
    return config


def compose_whole(overrides: Sequence[str], config_name: str) -> DictConfig:
    """Return a job's config, unchecked, with Hydra's own section."""
    composed = _compose(overrides, config_name)
    if for_images := _recipe_for_images(composed):
        return _compose([*overrides, *for_images], config_name)
    return composed


def compose_shared(overrides: Sequence[str], config_name: str) -> DictConfig:
    """Return what all jobs of a command share, such as the launcher. It is unchecked."""
    fixed = [str(item.input_line) for item in parse(overrides) if not item.is_sweep_override()]
    return _compose(fixed, config_name)


def _compose(overrides: Sequence[str], config_name: str) -> DictConfig:
    """Hydra merges the files that the overrides choose, and the typed keys are set on a copy."""
    refuse_added_option(overrides)
    choices, keys = [], []
    for override in parse(keeping_text(overrides)):
        if override.is_sweep_override():
            raise FeatmixError(
                f"{override.input_line} has several values. Add -m to sweep them, or write a list "
                "as [a,b]."
            )
        if _sets_a_key(override):
            keys.append(override)
        else:
            choices.append(str(override.input_line))
    with plain_config_errors():
        composed = deepcopy(_merged_files(config_name, tuple(choices), _available_files(choices)))
    for override in keys:
        _set_key(composed, override)
    return composed


def _sets_a_key(override: Override) -> bool:
    if override.is_hydra_override() or override.is_delete() or override.package:
        return False
    key = override.key_or_group
    return key == "seed" or "." in key or isinstance(override.value(), dict)


def _set_key(composed: DictConfig, override: Override) -> None:
    key, value = override.key_or_group, override.value()
    # Hydra refuses this, and a launcher, which composes the job again, would meet that too late.
    adds_scalar = override.is_add() and not isinstance(value, dict | list)
    try:
        is_taken = adds_scalar and OmegaConf.select(composed, key) is not None
        may_add = override.is_add() or override.is_force_add()
        OmegaConf.update(composed, key, value, force_add=may_add)
    except (ConfigAttributeError, ConfigKeyError) as error:
        raise FeatmixError(unknown_key(key)) from error
    except (OmegaConfBaseException, TypeError, ValueError) as error:
        raise FeatmixError(f"{override.input_line}: {str(error).splitlines()[0]}.") from error
    if is_taken:
        raise FeatmixError(f"{key} has a value already. Set it without the +.")


def _available_files(choices: Sequence[str]) -> object:
    """A cache key. The user's files may be edited between two commands of one process."""
    loader = GlobalHydra.instance().config_loader()
    has_folders = any(isinstance(source, UserFolder) for source in loader.get_sources())
    has_others = any("hydra." in line for line in choices)  # such as hydra.searchpath
    return loader if has_folders or has_others else registered()


@lru_cache(maxsize=256)
def _merged_files(config_name: str, choices: tuple[str, ...], files: object) -> DictConfig:
    """Composing takes Hydra 0.2 s, so the jobs that choose the same options share it.

    A typed option's own settings win over the experiment's, and those over the dataset's.
    """
    try:
        composed = compose(config_name, list(choices), return_hydra_config=True)
    except (FeatmixError, OmegaConfBaseException):
        raise
    except ValueError as error:  # Hydra's, for a malformed choice or `defaults:` list
        if "Config group override" in str(error):
            raise FeatmixError(
                "A group takes an option's name, not null or a number. The baseline is aug=none."
            ) from error
        raise FeatmixError(f"{' '.join(choices) or config_name}: {error}") from error
    if config_name == OPTIONS_ALONE:
        return composed
    _refuse_hydras_output(composed.hydra)
    if options := [line for line in choices if line.partition("=")[0] in OPTION_GROUPS]:
        options.append(f"hydra.searchpath={plain(composed.hydra.searchpath)}")
        own = plain(_merged_files(OPTIONS_ALONE, tuple(options), files))
        with open_dict(composed):
            composed.merge_with({key: value for key, value in own.items() if key != "hydra"})
    return composed


def _refuse_hydras_output(hydra: DictConfig) -> None:
    """A file may set these keys, which `refuse_ignored` refuses on the command line."""
    settings = plain(hydra)
    for kind, hydras_default in (("run", "outputs/${now"), ("sweep", "multirun/${now")):
        if not settings[kind]["dir"].startswith(hydras_default):
            raise FeatmixError(
                f"hydra.{kind}.dir has no effect. Choose the runs' folder with run.root."
            )
    if hydra.job.chdir:
        raise FeatmixError("hydra.job.chdir=true would give each job another run.root. Drop it.")
    if hydra.callbacks:
        raise FeatmixError("hydra.callbacks would not be called. Drop it.")


def _recipe_for_images(composed: DictConfig) -> list[str]:
    """The overrides that give a plugin's dataset the defaults that suit its images."""
    name = composed.hydra.runtime.choices.get("dataset")
    if not defaults.follows_its_images(name):
        return []
    settings = _typed(type(default_config().dataset), composed.dataset, "dataset")
    size = defaults.input_size_for(settings)
    lines = [f"dataset=[folder,{name}]"] if size > defaults.LARGEST_SMALL_INPUT else []
    if settings.image_size == defaults.FROM_IMAGES:
        lines.append(f"dataset.image_size={size}")
    return lines


def to_config(values: DictConfig | dict[str, Any]) -> Config:
    """Return the checked config. Paths become absolute, so config.yaml works from any folder."""
    with plain_config_errors():
        node = values if isinstance(values, DictConfig) else OmegaConf.create(values)
    config: Config = _typed(config_class(), node, "")
    config.task.name = config.task.name or config.dataset.task
    config.pretraining = _resolved(config)
    config.check()
    config.make_paths_absolute()
    return config


def _typed(kind: Any, node: Any, section: str) -> Any:
    """Build the settings class `kind` from a section of the config, resolving each `${...}`."""
    if not isinstance(node, DictConfig):
        raise FeatmixError(
            f"In a config file, {section} holds keys. Choose an option under `defaults:`, with the "
            f"line `- override /{section}: {node}`."
        )
    hints, values = kind.type_hints(), {}
    prefix = f"{section}." if section else ""
    if unknown := set(node) - {field.name for field in fields(kind)}:
        raise FeatmixError(unknown_key(prefix + min(map(str, unknown))))
    with plain_config_errors():
        # In the fields' order, so that a wrong value is named before a default that follows it.
        for name in filter(set(node).__contains__, kind.__dataclass_fields__):
            value = node[name]
            if is_dataclass(hints[name]):
                values[name] = _typed(hints[name], value, prefix + name)
                continue
            if OmegaConf.is_config(value):
                value = OmegaConf.to_container(value, resolve=True)
            values[name] = validated(prefix + name, value, hints[name], convert=True)
    return kind(**values)


def _resolved(config: Config) -> PretrainingSettings:
    """Hydra must be `composing`, unless the config is a stored one."""
    overrides, stored = config.pretraining.command_line(), config.pretraining.resolved
    if not overrides:
        return PretrainingSettings(resolved=None if stored is None else to_config(stored))
    if stored is not None:
        raise FeatmixError(
            "This config holds its whole pre-training. Change it as pretraining.resolved.KEY=VALUE."
        )
    try:
        # It runs on this run's devices, on which its default accumulation depends.
        earlier = compose_job([*overrides, f"runtime.devices={config.runtime.devices}"])
        config.pretraining.resolved = earlier
        refuse_unused(overrides, [config.pretraining_config() or earlier])
    except FeatmixError as error:
        raise FeatmixError(f"In the pre-training ({' '.join(overrides)}): {error}") from error
    default_root = Path(os.environ.get("FEATMIX_DATA", "data")).expanduser().absolute()
    typed_root = any(line.startswith("dataset.root=") for line in overrides)
    root = Path(config.dataset.root).expanduser().absolute()
    is_default = earlier.dataset.root == str(default_root) and not typed_root
    # A root below the default one is a single dataset's folder.
    if is_default and not root.is_relative_to(default_root):
        earlier.dataset.root = str(root)
    return PretrainingSettings(resolved=earlier)


def _refuse_hidden_network(chosen: str | None, name: str) -> None:
    """A plugin's network would stand in for the timm model of the same name."""
    if name not in BACKBONES or BACKBONES[name].is_builtin:
        return
    file = CONF_DIR / "backbone" / f"{chosen}.yaml"
    if chosen == "timm" or (file.exists() and OmegaConf.load(file).name == name):
        raise FeatmixError(
            f"backbone={chosen} asks for timm's {name}, and {BACKBONES[name].origin} registers a "
            f"network of that name. For the plugin's, use backbone={name}; for timm's, rename it."
        )


def stored_config(path: Path, overrides: Sequence[str] = ()) -> Config:
    """A run's config.yaml for use on this machine: devices and paths may be another's."""
    stored = OmegaConf.create(upgrade(plain(load_file(path))))
    if not all(isinstance(stored._get_node(k), DictConfig) for k in ("dataset", "aug", "runtime")):
        raise FeatmixError(f"{path} is not the whole config of a run.")
    with plain_config_errors():
        stored.runtime = {"precision": stored.runtime.precision}
        if not Path(stored.dataset.root).exists() and "FEATMIX_DATA" in os.environ:
            stored.dataset.root = os.environ["FEATMIX_DATA"]
        _drop_unregistered(stored)
        for override in parse(keeping_text(overrides)):
            OmegaConf.update(stored, override.key_or_group, override.value())
        config = to_config(stored)
    refuse_unused(overrides, [config])
    return config


def _drop_unregistered(stored: DictConfig) -> None:
    """The sections of methods and tasks that are not here. Those in use are then missed by name."""
    known = default_config()
    branches = [(stored, known), (stored.aug, known.aug), (stored.get("task", {}), known.task)]
    for branch, section in branches:
        for name in set(branch) - section.__dataclass_fields__.keys():
            if isinstance(branch[name], DictConfig):
                del branch[name]
    if stored.get("pretraining", {}).get("resolved"):
        _drop_unregistered(stored.pretraining.resolved)


def checking(jobs: Sequence[T], noun: str) -> Iterator[T]:
    """The jobs, with progress if there are enough to keep the user waiting."""
    description = f"Checking {len(jobs):,} {noun}" if len(jobs) >= MANY_JOBS else None
    if description:
        say(f"{description}.")
    with progress(description, len(jobs)) as advance:
        for job in jobs:
            yield job
            advance(1)
