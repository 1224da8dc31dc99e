"""From Hydra's config files and overrides to a checked `Config`."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

from hydra import compose, initialize_config_dir
from hydra._internal import defaults_list
from hydra.core.config_search_path import SearchPathQuery
from hydra.core.global_hydra import GlobalHydra
from hydra.plugins.config_source import ConfigSource
from omegaconf import DictConfig, OmegaConf

from featmix.config.assembly import config_class, default_config, register_options
from featmix.config.locations import CONF_DIR
from featmix.config.messages import plain_config_errors
from featmix.config.overrides import parse, refuse_unused
from featmix.config.pretraining import PretrainingSettings
from featmix.config.schema import Config
from featmix.errors import FeatmixError
from featmix.registry import DATASETS

OmegaConf.register_new_resolver(
    "featmix.scaled_rate",
    lambda lr, batch, base_batch: round(lr * batch / base_batch, 12),
    replace=True,
)
OmegaConf.register_new_resolver(
    "featmix.expanded", lambda path: str(Path(str(path)).expanduser()), replace=True
)
OmegaConf.register_new_resolver(
    "featmix.device_count", lambda devices: 1 if devices == "auto" else devices, replace=True
)
OmegaConf.register_new_resolver(
    "featmix.slurm_gpus",
    lambda devices, tasks, nodes: devices if tasks * nodes == 1 else tasks,
    replace=True,
)
OmegaConf.register_new_resolver(
    "featmix.slurm_cpus",
    lambda each, devices, tasks, nodes: each * (devices if tasks * nodes == 1 else 1),
    replace=True,
)


def _slurm_memory(gb_per_cpu: int, *, _parent_: Any) -> int | None:
    """For a node. Slurm refuses two ways of asking for memory at once."""
    further = _parent_.additional_parameters
    if _parent_.mem_per_cpu or _parent_.mem_per_gpu or any(k.startswith("mem") for k in further):
        return None
    return gb_per_cpu * (_parent_.cpus_per_task or 1) * _parent_.tasks_per_node


OmegaConf.register_new_resolver("featmix.slurm_memory", _slurm_memory, replace=True)

# Behind the byte-order mark that some editors save, Hydra would miss a file's `# @package` line.
_read_header = ConfigSource._get_header_dict
ConfigSource._get_header_dict = staticmethod(  # type: ignore[method-assign]
    lambda config_text: _read_header(config_text.removeprefix("\ufeff"))
)

# Two dataset files may bring the same optional default. Only different choices conflict.
_refuse_repeats = defaults_list.ensure_no_duplicates_in_list
defaults_list.ensure_no_duplicates_in_list = lambda result: _refuse_repeats(
    list({(each.config_path, each.override_key, each.is_self): each for each in result}.values())
)


def to_config(*layers: DictConfig | dict[str, Any]) -> Config:
    """Later layers win. Paths become absolute, so that config.yaml works from any folder."""
    with plain_config_errors():
        # Through plain containers, so that a key forced in with `+` is refused as well.
        plain = [OmegaConf.to_container(OmegaConf.create(layer)) for layer in layers]
        config = OmegaConf.to_object(OmegaConf.merge(_schema(config_class()), *plain))
    assert isinstance(config, Config)
    config.task.name = config.task.name or config.dataset.task
    config.pretraining = _resolved(config)
    config.check()
    config.make_paths_absolute()
    return config


@cache
def _schema(kind: Any) -> Any:
    """Building it is half the cost of a merge, which copies it and leaves it as it is."""
    return OmegaConf.structured(kind())


def _resolved(config: Config) -> PretrainingSettings:
    """Hydra must be running, unless the config is a stored one."""
    overrides, stored = config.pretraining.command_line(), config.pretraining.resolved
    if not overrides:
        return PretrainingSettings(resolved=None if stored is None else to_config(stored))
    if stored is not None:
        raise FeatmixError(
            "This config holds its whole pre-training. Change it as pretraining.resolved.KEY=VALUE."
        )
    try:
        earlier = compose_job(overrides)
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


def job_config(composed: DictConfig) -> Config:
    """From a job's whole composition, with Hydra's own section."""
    config = to_config(OmegaConf.masked_copy(composed, [str(k) for k in composed if k != "hydra"]))
    refuse_chdir(composed)
    chosen, name = composed.hydra.runtime.choices.get("dataset"), config.dataset.name
    if chosen in DATASETS and chosen != name:
        raise FeatmixError(
            f"dataset.name={name} would train with the recipe of dataset={chosen}. "
            f"Choose it as dataset={name}; in a config file, as `- override /dataset: {name}`."
        )
    return config


def refuse_chdir(composed: DictConfig) -> None:
    if composed.hydra.job.chdir:
        raise FeatmixError("hydra.job.chdir=true would give each job another run.root. Drop it.")


def stored_config(path: Path, overrides: Sequence[str] = ()) -> Config:
    """A run's config.yaml for use on this machine: devices and paths may be another's."""
    with plain_config_errors():
        stored = OmegaConf.load(path)
        assert isinstance(stored, DictConfig)
        stored.runtime = {"precision": stored.runtime.precision}
        if not Path(stored.dataset.root).exists() and "FEATMIX_DATA" in os.environ:
            stored.dataset.root = os.environ["FEATMIX_DATA"]
        _drop_unregistered(stored)
        for override in parse(overrides):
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


@contextmanager
def composing(config_dirs: Sequence[str | Path] = ()) -> Iterator[None]:
    """Within this, `compose_job` reads featmix's config files and those in `config_dirs`."""
    register_options()
    with initialize_config_dir(str(CONF_DIR), version_base="1.3"):
        loader = GlobalHydra.instance().config_loader()
        search_path = loader.get_search_path()
        for folder in config_dirs:
            if not Path(folder).expanduser().is_dir():
                raise FeatmixError(f"--config-dir {folder} is not a folder.")
            address = f"file://{Path(folder).expanduser().resolve()}"
            search_path.prepend("command-line", address, SearchPathQuery(provider="schema"))
        loader.repository.initialize_sources(search_path)  # type: ignore[attr-defined]
        yield


def compose_job(overrides: Sequence[str], config_name: str = "config") -> Config:
    """Hydra must be running, or `composing`."""
    with plain_config_errors():
        return job_config(compose(config_name, list(overrides), return_hydra_config=True))


def config_from(overrides: Sequence[str], config_dirs: Sequence[str | Path] = ()) -> Config:
    """The config of a command with one job."""
    with composing(config_dirs):
        config = compose_job(overrides)
    refuse_unused(overrides, [config])
    return config
