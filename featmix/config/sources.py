"""The user's own config files, which are checked as Hydra reads them."""

import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import yaml
from hydra._internal.core_plugins.file_config_source import FileConfigSource
from hydra.core.global_hydra import GlobalHydra
from hydra.plugins.config_source import ConfigResult
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from featmix.config.options import text_keys
from featmix.errors import FeatmixError
from featmix.runs.stored import upgrade
from featmix.yaml_files import leaves, read_settings

MAX_INCLUDES, MAX_LOOKUPS = 100, 1000
# The provider of the folder that --config-path names. Its files may stand in for featmix's.
PRIMARY = "--config-path"
# In `${..a.b}` or `${oc.select:..a.b}`: the dots that make the key relative, and the key.
REFERENCE = re.compile(r"\$\{\s*(?:[\w.]+:\s*)?(\.*)([\w.]+)")

Item = TypeVar("Item")


class UserFolder(FileConfigSource):
    """A config source, as Hydra's plugins define them. These come before featmix's own folder."""

    @staticmethod
    def scheme() -> str:
        return "featmix"

    def is_config(self, config_path: str) -> bool:
        if self.provider != PRIMARY:
            _refuse_namesakes(config_path)
        return super().is_config(config_path)

    def load_config(self, config_path: str) -> ConfigResult:
        path = Path(self.path, self._normalize_file_name(config_path))
        config = load_file(path)
        _refuse_changed_text(path, config)
        if _multiplies([path], self._included_by, MAX_INCLUDES):
            raise FeatmixError(
                f"{path}: the `defaults:` lists multiply or include each other. The limit is "
                f"{MAX_INCLUDES} files."
            )
        is_whole = {"dataset", "aug", "runtime"} <= set(config) and "defaults" not in config
        if self.provider == PRIMARY and is_whole and "/" not in config_path:
            # Training must not measure a range anew. Scoring takes it from the checkpoint.
            config = OmegaConf.create(upgrade(plain(config), pixel_range=[]))
            # A run's config.yaml lacks the keys of later releases, and these may be overridden too.
            config.defaults = ["featmix_schema", "_self_"]
        # Behind the byte-order mark that some editors save, Hydra would miss `# @package`.
        header = self._get_header_dict(path.read_text(encoding="utf-8-sig"))
        return ConfigResult(self.provider, self.full_path(), config, header)

    def _included_by(self, path: Path) -> Iterator[Path]:
        for name in _default_names(path):
            folder = Path(self.path) if name.startswith("/") else path.parent
            if (included := folder / self._normalize_file_name(name.lstrip("/"))).is_file():
                yield included


def load_file(path: Path) -> DictConfig:
    """As `OmegaConf.load`, which has no limits and seldom names the file."""
    read_settings(path)
    try:
        config = OmegaConf.load(path)
    except UnicodeDecodeError as error:
        raise FeatmixError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    except RecursionError as error:
        raise FeatmixError(f"{path} has a ${{...}} that is nested too deeply.") from error
    except (yaml.YAMLError, OmegaConfBaseException, ValueError) as error:
        raise FeatmixError(f"{path}: {' '.join(str(error).split())[:300]}") from error
    assert isinstance(config, DictConfig)
    _refuse_multiplying_values(path, config)
    return config


def plain(config: Any) -> Any:
    """Return the config as dicts and lists, with each `${...}` left as it is."""
    return OmegaConf.to_container(config)


def _multiplies(
    start: Iterable[Item], leads_to: Callable[[Item], Iterable[Item]], limit: int
) -> bool:
    """Return True if following every link from `start` takes more than `limit` visits."""
    visits = list(start)
    for item in visits:
        if len(visits) > limit:
            return True
        visits.extend(leads_to(item))
    return False


def _refuse_multiplying_values(path: Path, config: DictConfig) -> None:
    """OmegaConf resolves a `${...}` anew at every use, so a few lines could take hours."""
    references = dict(_references(plain(config), ()))

    def referred_to(key: tuple[str, ...]) -> list[tuple[str, ...]]:
        targets = references[key]
        return [other for to in targets for other in references if other[: len(to)] == to]

    if _multiplies(references, referred_to, MAX_LOOKUPS):
        raise FeatmixError(
            f"{path}: the ${{...}} values multiply or contain each other. The limit is "
            f"{MAX_LOOKUPS:,} look-ups."
        )


def _references(value: Any, key: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], list[Any]]]:
    """Yield the key of each text that holds a `${...}`, with the keys that it refers to."""
    if isinstance(value, dict | list):
        for name, child in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _references(child, (*key, str(name)))
    elif found := REFERENCE.findall(str(value)):
        # A key without leading dots starts at the root, and key[:-0] is empty.
        yield key, [(*key[: -len(dots)], *name.split(".")) for dots, name in found]


def _default_names(path: Path) -> Iterator[str]:
    """Yield the configs that a file's `defaults:` list includes."""
    defaults = plain(load_file(path)).get("defaults")
    overridden: dict[str, Any] = {}
    for entry in defaults if isinstance(defaults, list) else ():
        if not isinstance(entry, dict):
            yield str(entry).partition("@")[0]
            continue
        for key, choice in entry.items():
            *keywords, group = str(key).split(" ")
            if "override" not in keywords:
                options = choice if isinstance(choice, list) else [choice]
                yield from (f"{group.partition('@')[0]}/{option}" for option in options)
            elif overridden.setdefault(group, choice) != choice:  # Hydra would take one in silence
                raise FeatmixError(
                    f"{path} chooses {group} twice: {overridden[group]} and {choice}. Keep one. "
                    "Methods stack as a list: [cutmix, moex]."
                )


def _refuse_namesakes(config_path: str) -> None:
    """Hydra takes the first file of a name, and does not see a .yml file."""
    stem = config_path.removesuffix(".yaml").removesuffix(".yml")
    suffixes = (".yaml",) if config_path.endswith(".yaml") else (".yaml", ".yml")
    sources = GlobalHydra.instance().config_loader().get_sources()
    folders = [source.path for source in sources if source.scheme() in ("file", "featmix")]
    candidates = (Path(folder, stem + suffix) for folder in folders for suffix in suffixes)
    files = [path for path in candidates if path.is_file()]
    for other in files[1:]:
        if other.read_bytes() != files[0].read_bytes():
            raise FeatmixError(f"{files[0]} and {other} are both {stem}. Rename yours.")
    if files and (config_path.endswith(".yml") or all(p.suffix == ".yml" for p in files)):
        raise FeatmixError(f"Hydra reads only .yaml files. Rename {files[-1]} to {stem}.yaml.")


def _refuse_changed_text(path: Path, config: DictConfig) -> None:
    """YAML reads `name: 1.10` as a number, which a text setting would store as 1.1."""
    written = dict(leaves(yaml.load(path.read_bytes(), yaml.BaseLoader) or {}))
    for key, value in leaves(plain(config)):
        # An option's file may leave its group out of its keys.
        if key in written and {key, f"{path.parent.name}.{key}"} & text_keys():
            pairs = (
                zip(value, written[key], strict=True)
                if type(value) is list
                else [(value, written[key])]
            )
            for read, text in pairs:
                if isinstance(read, int | float) and str(read) != text:
                    raise FeatmixError(f"{path}: {key} would become {read}. Put {text} in quotes.")
