"""Hydra's and OmegaConf's errors, as a line or two that name the key and the remedy."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

import yaml
from hydra.core.global_hydra import GlobalHydra
from hydra.core.object_type import ObjectType
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from omegaconf.errors import (
    ConfigAttributeError,
    ConfigKeyError,
    OmegaConfBaseException,
)

from featmix.config.options import default_config
from featmix.config.schema import rules_of
from featmix.errors import FeatmixError, did_you_mean

GROUPS = ("dataset", "backbone", "aug", "task", "optim", "experiment")
NO_PACKAGE_LINE = "An experiment's file must begin with the line `# @package _global_`."


@contextmanager
def plain_config_errors() -> Iterator[None]:
    try:
        yield
    except (HydraException, OmegaConfBaseException, yaml.YAMLError) as error:
        raise FeatmixError(_explain(error)) from error


def options_of(group: str) -> list[str]:
    """Those in subfolders too, such as moex/voc_overfit. Hydra must be `composing`."""
    options: set[str] = set()
    for source in GlobalHydra.instance().config_loader().get_sources():
        if source.is_group(group):
            options.update(source.list(group, ObjectType.CONFIG))
            for folder in source.list(group, ObjectType.GROUP):
                options.update(f"{folder}/{name}" for name in options_of(f"{group}/{folder}"))
    return sorted(options)


def _explain(error: BaseException) -> str:
    text = str(error).strip()
    if isinstance(error, OverrideParseException):
        return (
            f"Cannot read the override {error.override:.200}. Write KEY=VALUE; a value with =, ~, "
            "a comma, a bracket or a letter such as é goes in two pairs of quotes: "
            "\"KEY='VALUE'\"."
        )
    missing = error.missing_cfg_file if isinstance(error, MissingConfigException) else None
    if missing and missing.partition("/")[0] in GROUPS:
        return _unknown_option(missing)
    if missing == "hydra/sweeper/optuna":
        return "A search needs an extra: pip install hydra-optuna-sweeper 'sqlalchemy<2'."
    if missing and (extra := re.search(r"hydra/launcher/(joblib|submitit)", missing)):
        return f"This launcher needs an extra: pip install hydra-{extra[1]}-launcher."
    if "@experiment." in text:
        return NO_PACKAGE_LINE
    if typed := re.match(r"Could not override '(.*?)'\.", text):
        return unknown_key(typed[1])
    # An error in a config file reaches us as text alone.
    if typed := re.search(r"ConfigKeyError raised while.*full_key: (\S+)", text, re.DOTALL):
        return unknown_key(typed[1])
    cause = error if isinstance(error, OmegaConfBaseException) else error.__cause__
    if isinstance(cause, OmegaConfBaseException) and cause.full_key:
        if isinstance(cause, ConfigKeyError | ConfigAttributeError):
            return unknown_key(cause.full_key)
        return f"{cause.full_key}: {str(cause).splitlines()[0]}."
    lines = text.partition("Config search path")[0].splitlines()
    if cause is not None and cause is not error:
        lines += str(cause).splitlines()[:1]
    return " ".join(line.strip() for line in lines if line.strip())


def _unknown_option(missing: str) -> str:
    group, _, option = missing.partition("/")
    options = options_of(group)
    message = f"{group}={option} does not exist.{did_you_mean(option, options)}"
    message += f" The options are: {', '.join(options)}."
    if group not in ("optim", "experiment"):
        message += " A plugin's needs --plugin FILE."
    if group == "backbone":
        message += f" For any timm model, use backbone=timm backbone.name={option}."
    return message


def unknown_key(key: str) -> str:
    if key == "experiment":
        return NO_PACKAGE_LINE
    if key in GROUPS:
        return f"This config has no {key} in a `defaults:` list. Set its keys, as {key}.KEY=VALUE."
    if key.startswith("experiment/"):
        return f"Choose an experiment as experiment={key.partition('/')[2]}/NAME."
    if key.startswith(("backbone.options.", "hydra.")):
        return f"{key} is not set yet. Add it with a plus: +{key}=VALUE."
    known = [*GROUPS, *dict(rules_of(default_config()))]
    if key in known and "." in key:
        return f"In a config file, write {key} nested: each part on an indented line of its own."
    namesakes = [name for name in known if name.endswith(f".{key}")]
    hint = did_you_mean(key, known)
    if not hint and not namesakes:
        namesakes = [name for name in known if name.endswith(f".{key.rpartition('.')[2]}")]
    if namesakes:
        hint = f" Did you mean {' or '.join(namesakes[:3])}?"
    return f"{key} is not a setting.{hint} `featmix train --help` lists them."
