"""All that featmix changes in how Hydra composes. Importing this module applies it."""

from functools import cache
from pathlib import Path
from typing import Any

from hydra import version
from hydra._internal import defaults_list
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.config_repository import ConfigRepository
from hydra.core.config_store import ConfigStore
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.plugins.config_source import ConfigSource
from omegaconf import DictConfig

from featmix.config import caching, interpolation
from featmix.config.locations import CONF_DIR
from featmix.config.nodes import copied
from featmix.config.sources import refuse_namesakes
from featmix.errors import FeatmixError

MOST_INCLUDES = 100

_read_header = ConfigSource._get_header_dict
_refuse_repeats = defaults_list.ensure_no_duplicates_in_list
_include = defaults_list._create_defaults_tree_impl
_choices_by_group = defaults_list._create_interpolation_map
_compose = ConfigLoaderImpl._load_configuration_impl


def _header(config_text: str) -> Any:
    """Behind the byte-order mark that some editors save, Hydra would miss `# @package`."""
    return _read_header(config_text.removeprefix("\ufeff"))


def _refuse_conflicts(result: list[Any]) -> None:
    """Two dataset files may bring the same optional default. Only different choices conflict."""
    distinct = {(each.config_path, each.override_key, each.is_self): each for each in result}
    _refuse_repeats(list(distinct.values()))


def _choices_if_needed(overrides: Any, defaults: list[Any], self_added: bool) -> Any:
    """Only a `${...}` in a `defaults:` list reads them, and they are slow to build."""
    if any(each.is_interpolation() for each in defaults):
        return _choices_by_group(overrides, defaults, self_added)
    return None


def _checked_include(repo: Any, root: Any, **keywords: Any) -> Any:
    """Hydra calls this for each file that a `defaults:` list names."""
    if not (root.node.is_virtual() or root.node.is_deleted()):
        name = root.node.get_config_path()
        refuse_namesakes(repo.get_sources(), name)
        repo.includes = getattr(repo, "includes", 0) + 1
        if repo.includes > MOST_INCLUDES:
            raise FeatmixError(
                f"{name}.yaml: the `defaults:` lists multiply or include each other. The limit is "
                f"{MOST_INCLUDES} files."
            )
    return _include(repo=repo, root=root, **keywords)


def _checked_compose(loader: ConfigLoaderImpl, **keywords: Any) -> DictConfig:
    with interpolation.limited("The command's overrides"):
        config = _compose(loader, **keywords)
        if any("${" in line for line in keywords["overrides"]):
            interpolation.try_resolving(config)
    return config


def _checked_merge(loader: ConfigLoaderImpl, defaults: list[Any], repo: Any) -> DictConfig:
    loaded = {each.config_path: repo.load_config(each.config_path) for each in defaults}
    # featmix's and Hydra's own files are known to be harmless, and resolving takes time.
    files = [
        str(Path(each.path.removeprefix("file://"), ConfigSource._normalize_file_name(name)))
        for name, each in loaded.items()
        if each.path.startswith("file://")
        and each.path != f"file://{CONF_DIR}"
        and "${" in str(each.config)
    ]
    if not files:
        return caching.merge_configs(loader, defaults, repo)
    with interpolation.limited(" and ".join(files)):
        config = caching.merge_configs(loader, defaults, repo)
        interpolation.try_resolving(copied(config))
    return config


for _owner, _name, _replacement in [
    # Hydra copies the whole store for each job, and then again what it loads.
    (ConfigStore, "__deepcopy__", lambda store, _: store),
    (version, "_get_version", cache(version._get_version)),
    (ConfigSource, "_get_header_dict", staticmethod(_header)),
    (defaults_list, "ensure_no_duplicates_in_list", _refuse_conflicts),
    (defaults_list, "_create_defaults_tree_impl", _checked_include),
    (defaults_list, "_create_interpolation_map", _choices_if_needed),
    (OverridesParser, "parse_rule", caching.parse_rule),
    (ConfigRepository, "load_config", caching.load_config),
    (ConfigLoaderImpl, "_compose_config_from_defaults_list", _checked_merge),
    (ConfigLoaderImpl, "_load_configuration_impl", _checked_compose),
]:
    setattr(_owner, _name, _replacement)
