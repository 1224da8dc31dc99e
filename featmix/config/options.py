"""The schema and Hydra's options, assembled from the registries."""

from dataclasses import asdict, field
from functools import cache
from typing import Any

from hydra.core.config_store import ConfigStore
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from featmix.backbones.settings import FAMILIES
from featmix.config.defaults import FROM_IMAGES, follows_its_images
from featmix.config.schema import AugChoice, Config, TaskChoice
from featmix.errors import FeatmixError
from featmix.files import CONF_DIR
from featmix.registry import BACKBONES, DATASETS, METHODS, REGISTRIES, TASKS, Entry
from featmix.settings import Settings

# These would hide a name of featmix's own: the label's, or the random stream of the partners.
RESERVED = ("name", "partner")
# A primary config that holds nothing but what is chosen from these groups.
OPTIONS_ALONE, OPTION_GROUPS = "featmix_options", ("backbone", "optim", "aug")


def config_class() -> Any:
    """A subclass of `Config`, with the sections of all that is registered now."""
    return _config_class((*METHODS.values(), *TASKS.values()))


def default_config() -> Config:
    return config_class()()


def text_keys() -> frozenset[str]:
    """The settings that hold a text, or a list of texts."""
    return _text_keys(config_class())


@cache
def _text_keys(section: Any) -> frozenset[str]:
    keys: set[str] = set()
    values, hints = section(), section.type_hints()
    for name, value, _ in values.entries():
        if isinstance(value, Settings):
            keys |= _text_keys(type(value))  # type: ignore[arg-type]
        elif hints[name] in (str, str | None, list[str], list[str] | None):
            keys.add(values.path(name))
    return frozenset(keys)


def registered() -> tuple[Entry, ...]:
    return tuple(entry for registry in REGISTRIES for entry in registry.values())


def register_options() -> None:
    """Tells Hydra the schema, and an option for each registered name that has no file in conf/."""
    for entry in registered():
        has_file = (CONF_DIR / entry.group / f"{entry.name}.yaml").exists()
        if has_file and not entry.is_builtin:
            raise FeatmixError(f"{entry.group}={entry.name} is featmix's own. Rename the plugin's.")
        if not has_file and not (entry.group == BACKBONES.group and entry.name in FAMILIES):
            _store(entry.name, _option(entry), entry.group)
    # As plain data, so that launchers can unpickle it before the plugins are loaded. `to_config`
    # checks the types.
    _store("featmix_schema", asdict(default_config()))
    _store(OPTIONS_ALONE, {"defaults": [{group: None} for group in OPTION_GROUPS]})


def describe_plugins() -> str:
    """For --help: what the config's listing cannot show."""
    lines = []
    for entry in (entry for entry in registered() if not entry.is_builtin):
        lines.append(f"  {entry.group}={entry.name}")
        if entry.group in (BACKBONES.group, DATASETS.group):
            lines += [f"    +{entry.group}.options.{option}" for option in entry.options().values()]
            continue
        section = getattr(getattr(default_config(), entry.group), entry.name)
        for name, value, rule in section.entries():
            allowed = f" ({rule.allowed()})" if rule and rule.allowed() else ""
            lines.append(f"    {section.path(name)}={value}  {rule and rule.meaning}{allowed}")
    return "\n".join(["From plugins:", *lines]) if lines else ""


def _store(name: str, values: dict[str, Any], group: str | None = None) -> None:
    """Storing the schema is slow, so what is there already stays."""
    store = ConfigStore.instance()
    known = (store.repo.get(group, {}) if group else store.repo).get(f"{name}.yaml")
    if known is None or repr(known.node) != repr(values):
        store.store(name, values, group, package=group)


def _option(entry: Entry) -> dict[str, Any]:
    if entry.group == DATASETS.group and follows_its_images(entry.name):
        return {"name": entry.name, "image_size": FROM_IMAGES}
    if entry.group != METHODS.group:
        return {"name": entry.name}
    return {"active": dict.fromkeys(filter(None, [entry.target.extends, entry.name]), True)}


@cache
def _config_class(entries: tuple[Entry, ...]) -> type[Config]:
    sections: dict[str, type[Settings]] = {}
    for base in (AugChoice, TaskChoice):
        own = {entry.name: _section(entry, base) for entry in entries if entry.group == base.key}
        sections[base.key] = _extended(base, own)
    for entry in entries:
        for name, added in entry.target.sections.items():
            known = sections.get(name) or Config.type_hints().get(name)
            if known is None:
                added.key = name
            elif not issubclass(added, Config.type_hints().get(name, known)):
                raise FeatmixError(
                    f"The section {name} of {entry.group}={entry.name} exists already."
                )
            elif issubclass(known, added):
                continue
            elif not issubclass(added, known):
                added = _extended(known, {}, added)
            sections[name] = added
    return _extended(Config, sections)


def _section(entry: Entry, parent: type[Settings]) -> type[Settings]:
    if hasattr(parent, entry.name) or entry.name in (*parent.__dataclass_fields__, *RESERVED):
        raise FeatmixError(
            f"{entry.group}={entry.name} is a name that featmix needs. Choose another."
        )
    # A method checks itself when it is made. As a section it is checked only if it is in use.
    section = _extended(entry.target, {}, __post_init__=lambda self: None)
    if not entry.is_builtin:
        try:
            OmegaConf.structured(section())
        except (OmegaConfBaseException, NameError, TypeError) as error:
            raise FeatmixError(
                f"The settings of {entry.group}={entry.name} do not fit a config: "
                f"{str(error).splitlines()[0]}. Use numbers, text, lists and None, with choices=."
            ) from error
    return section


def _extended(base: Any, sections: dict[str, type[Settings]], *mixins: type, **members: Any) -> Any:
    members |= {name: field(default_factory=kind) for name, kind in sections.items()}
    members |= {"__annotations__": dict(sections), "__module__": __name__}
    return type(base.__name__, (*mixins, base), members)
