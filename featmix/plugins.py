"""Loads outside code, from `--plugin PATH`, `$FEATMIX_PLUGINS` and entry points.

A plugin's source is read once, and imported from memory. So its digest is of the code that runs.
A snapshot is a folder with that same source as plain files. It hands the code to other processes,
whatever is edited meanwhile, and a run's folder keeps one for whoever is given the run.

A plugin's digest covers its whole file or package, and the user's own modules that it imports.
Installed libraries and data files are neither hashed nor kept. The digest counts in the runs that
name one of the plugin's parts. A plugin that patches other code, or that calls something for its
effect on import, counts in every run that loads it. For such a plugin, or for one that registers a
timm model, `__revision__ = 1` at its top replaces the digest.

Under torchrun there is no snapshot, and each rank reads the files itself.
"""

import ast
import hashlib
import json
import os
import re
import sys
import sysconfig
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from importlib import import_module, metadata
from importlib.machinery import ModuleSpec, SourceFileLoader
from importlib.util import decode_source, find_spec, spec_from_loader
from itertools import islice
from pathlib import Path
from types import CodeType
from typing import Any, NamedTuple
from urllib.parse import quote

from featmix.errors import FeatmixError
from featmix.files import replacing

VARIABLE, ENTRY_POINTS = "FEATMIX_PLUGINS", "featmix.plugins"
SNAPSHOT, INDEX = "plugins", "plugins-snapshot.json"  # the folder, and its list of files
PREFIX = "featmix_plugin_"  # of the module of a plugin that is given by its path
HELP = "a Python file or package folder to load; or a run's folder, to run the plugins it keeps"
REGISTERS = r"register_(method|backbone|dataset|task|model)\b"  # the last is timm's
# The statements that an ordinary plugin may have at its top level, and that move no result.
HARMLESS = rf"(sys|os|warnings|logging|matplotlib|print)\b|(\w+\.)*({REGISTERS}|revision$)"
PATCHES = r"\bsetattr\((?!self\b)|\bmock\.patch\b|@patch|register_module_\w+_hook"


class SourceFile(NamedTuple):
    path: str
    data: bytes

    @property
    def text(self) -> str:
        return decode_source(self.data)


_sources: dict[str, SourceFile] = {}  # by module name
_plugins: dict[str, str] = {}  # each plugin's module, and what the user calls it
_is_acting: dict[str, bool] = {}  # by a plugin's top-level module, whether its import has effects
# By file name, digests of the user's code that no `import` statement of a plugin leads to.
executed_files: dict[str, str] = {}


class _FromMemory(SourceFileLoader):
    """Python's own loader, but for the code, which is that of the source as it was read."""

    @classmethod
    def find_spec(cls, name: str, *_: Any, **__: Any) -> ModuleSpec | None:
        return spec_from_loader(name, cls(name, _sources[name].path)) if name in _sources else None

    def get_code(self, name: str) -> CodeType:
        return self.source_to_code(_sources[name].text, self.path)


def load_plugins() -> None:
    """Does nothing for those that are loaded already."""
    listed = os.environ.get(VARIABLE, "").split(os.pathsep)
    paths = [Path(path.replace(quote(os.pathsep), os.pathsep)) for path in listed if path]
    is_child = bool(paths) and paths[0].name == INDEX
    if is_child:
        _read_snapshot(paths.pop(0).parent, as_originals=True)
    # A run's own copy of a package is read first, so that it wins over an installed one.
    runs = [path for path in paths if (path / SNAPSHOT / INDEX).is_file()]
    for run in runs:
        with _naming(str(run)):
            _read_snapshot(run.resolve() / SNAPSHOT)
    for point in () if is_child else metadata.entry_points(group=ENTRY_POINTS):
        with _naming(point.value):
            reached_from(point.module)
        _plugins.setdefault(point.module, point.value)
    for path in paths:
        is_plain_run = (path / "config.yaml").is_file() and not (path / "__init__.py").exists()
        if not (path in runs or is_plain_run):
            with _naming(str(path)):
                _plugins[_read_path(path.resolve())] = str(path)
    if _plugins and _FromMemory not in sys.meta_path:
        sys.meta_path.insert(0, _FromMemory)
        sys.addaudithook(_note_executed_file)
    for module, label in _plugins.items():
        with _naming(label):
            import_module(module)
            reached_from(*_plugins)  # reads again, since a plugin may have extended sys.path
        if (root := module.partition(".")[0]) not in _is_acting:
            _is_acting[root] = _acts_on_import(root)


def as_variable(paths: Iterable[Path | str]) -> str:
    """Return the value of `VARIABLE` for these paths, which may hold its separator."""
    return os.pathsep.join(str(path).replace(os.pathsep, quote(os.pathsep)) for path in paths)


def snapshot(folder: Path) -> dict[str, str]:
    """Write all loaded source there. Return the variables with which a process loads that."""
    if not _plugins:
        return {}
    write_snapshot(folder, snapshot_files([*_plugins, *_sources], with_paths=True))
    return {VARIABLE: as_variable([folder / SNAPSHOT / INDEX])}


def snapshot_files(used: Iterable[str], with_paths: bool = False) -> dict[str, bytes]:
    """Return, by name, the files of the plugins behind the modules `used`, with their imports.

    With `with_paths`, each module keeps its `__file__`, by which a plugin finds its data.
    """
    roots, chosen = sorted(_roots(used)), list[str]()
    for root in roots:
        # A module that is no plugin registers its names when a plugin imports it.
        own = [plugin for plugin in _plugins if plugin.partition(".")[0] == root]
        importers = (p for p in _plugins if set(_modules_of(root)) & set(reached_from(p)))
        chosen += own or islice(importers, 1)
    if not chosen:
        return {}
    modules = reached_from(*chosen, *roots)
    sources = {_file_name(module): _sources[module] for module in modules}
    kept = [plugin for plugin in _plugins if plugin in chosen or plugin in modules]
    index = {
        "plugins": {plugin: source_digest(plugin) for plugin in kept},
        "files": {name: source.path if with_paths else None for name, source in sources.items()},
    }
    files = {name: source.data for name, source in sources.items()}
    for root, conf in _config_dirs(kept).items():
        recipes = filter(Path.is_file, conf.rglob("*.yaml"))
        files |= {f"{root}/conf/{path.relative_to(conf)}": path.read_bytes() for path in recipes}
    return files | {INDEX: json.dumps(index, indent=1).encode()}  # The index is written last.


def write_snapshot(folder: Path, files: dict[str, bytes]) -> None:
    for name, data in files.items():
        path = folder / SNAPSHOT / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if not (path.is_file() and path.read_bytes() == data):
            with replacing(path) as file:
                file.write(data)


def missing_plugins(run: Path) -> list[str]:
    """Name the plugins that a run's folder keeps, unless one of that name or source is loaded."""
    try:
        kept = json.loads((run / SNAPSHOT / INDEX).read_bytes())["plugins"]
        digests = {plugin.removeprefix(PREFIX): digest for plugin, digest in kept.items()}
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        return []
    loaded = {plugin.removeprefix(PREFIX) for plugin in _plugins}
    loaded_digests = set(map(source_digest, _plugins))
    return [name for name in digests if name not in loaded and digests[name] not in loaded_digests]


def config_dirs() -> list[Path]:
    """The `conf/` folders of the plugins that are packages."""
    return list(dict.fromkeys(_config_dirs(_plugins).values()))


def _config_dirs(plugins: Iterable[str]) -> dict[str, Path]:
    paths = {root: Path(_sources[root].path) for root in _roots(plugins) if root in _sources}
    folders = {root: p.with_name("conf") for root, p in paths.items() if p.name == "__init__.py"}
    return {root: folder for root, folder in folders.items() if folder.is_dir()}


def source_digest(*modules: str) -> str | None:
    """No path, file name or line ending counts. None if there is no source to read."""
    texts = [(name.partition(".")[2], _sources[name].text) for name in reached_from(*modules)]
    return hashlib.sha256(json.dumps(texts).encode()).hexdigest()[:12] if texts else None


def acting_plugins() -> set[str]:
    """The top-level modules of the plugins whose mere import may change any run, as by a patch."""
    return {root for root, is_acting in _is_acting.items() if is_acting}


def plugin_revisions() -> dict[str, str]:
    """By top-level module, what stands for all loaded outside code in a hash."""
    roots = _roots(_sources)
    pinned = {root: getattr(sys.modules.get(root), "__revision__", None) for root in roots}
    return {root: str(revision or source_digest(root)) for root, revision in pinned.items()}


def quoted_names(*modules: str) -> set[str]:
    """The words in quotes in their source. Each may ask for a network by its name."""
    text = "\n".join(_sources[name].text for name in reached_from(*modules))
    return set(re.findall(r"""["']([\w.]+)["']""", text))


def reached_from(*modules: str) -> list[str]:
    """Read and list their files or packages, and the user's own modules that those import."""
    roots, names = _roots(modules), []
    for root in roots:
        _read_module(root, only_own=root != roots[0])
        for name in _modules_of(root):
            names.append(name)
            roots += [other for other in _imports(_sources[name]) if other not in roots]
    return names


def _acts_on_import(root: str) -> bool:
    text = "\n".join(_sources[name].text for name in reached_from(root) if name in sys.modules)
    nodes = list(ast.walk(ast.parse(text)))
    if not re.search(REGISTERS, text) and any(isinstance(node, ast.Call) for node in nodes):
        return True  # it offers nothing by name, so it can only be loaded for its effects
    aliases = [node for node in nodes if isinstance(node, ast.alias)]
    imported = {alias.asname or alias.name.partition(".")[0] for alias in aliases}
    # A patch counts wherever it stands, since an import can reach any function.
    targets = [ast.unparse(node) for node in nodes if _is_assigned_member(node)]
    effects = [target for target in targets if re.split(r"\W", target)[0] in imported]
    effects += _top_level_effects(nodes[0])
    return bool(re.search(PATCHES, text)) or not all(re.match(HARMLESS, e) for e in effects)


def _top_level_effects(node: ast.AST) -> Iterator[str]:
    """The calls whose value is dropped, and the attributes and items that are assigned to."""
    is_script = isinstance(node, ast.If) and "__main__" in ast.unparse(node.test)
    is_call = isinstance(node, ast.Expr) and isinstance(node.value, ast.Call)
    if is_call or _is_assigned_member(node):
        yield ast.unparse(node)
    elif not (is_script or isinstance(node, ast.FunctionDef)):
        for child in ast.iter_child_nodes(node):
            yield from _top_level_effects(child)


def _is_assigned_member(node: ast.AST) -> bool:
    return isinstance(node, ast.Attribute | ast.Subscript) and not isinstance(node.ctx, ast.Load)


def _note_executed_file(event: str, arguments: tuple[Any, ...]) -> None:
    """Python raises `exec` for each file that it runs, by whatever name or path it was found."""
    if event != "exec":
        return
    path = Path(getattr(arguments[0], "co_filename", ""))
    if path.suffix != ".py" or not path.is_file():
        return
    is_read = any(source.path == str(path) for source in _sources.values())
    if not (is_read or _is_installed(path) or path.is_relative_to(Path(__file__).parent)):
        name = f"{path.parent.name}/{path.name}" if path.stem == "__init__" else path.name
        executed_files[name] = hashlib.sha256(path.read_bytes()).hexdigest()[:8]


def _roots(modules: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(name.partition(".")[0] for name in modules))


def _modules_of(root: str) -> list[str]:
    return sorted(name for name in _sources if name.partition(".")[0] == root)


def _read_path(path: Path) -> str:
    """Returns the module's name, which is the same in every process."""
    file = path / "__init__.py" if path.is_dir() else path
    if not file.is_file() or file.suffix != ".py":
        raise FeatmixError("It must be a .py file, or a folder with an __init__.py.")
    stem = file.parent.name if file.stem == "__init__" else file.stem
    name = PREFIX + re.sub(r"\W", "_", stem)
    if name not in _sources or _sources[name].path != str(file):
        _add(
            {name: _parsed(file)} | _read(name, [file.parent if file.stem == "__init__" else file])
        )
    reached_from(name)
    return name


def _file_name(module: str) -> str:
    is_package = Path(_sources[module].path).name == "__init__.py"
    return module.replace(".", "/") + ("/__init__.py" if is_package else ".py")


def _read_snapshot(folder: Path, as_originals: bool = False) -> None:
    """The code comes only from the folder's .py files, so a reader sees all that will run."""
    index, sources = json.loads((folder / INDEX).read_bytes()), {}
    for name, original in index["files"].items():
        parts = name.removesuffix(".py").split("/")
        if not (name.endswith(".py") and all(map(str.isidentifier, parts))):
            raise FeatmixError(f"{INDEX} lists {name}, which is no module of {folder}.")
        source = _parsed(folder / name)
        module = ".".join(parts).removesuffix(".__init__")
        sources[module] = source._replace(path=original) if as_originals and original else source
    _add(sources)
    for plugin in index["plugins"]:
        _plugins.setdefault(plugin, f"{plugin.removeprefix(PREFIX)} of {folder}")
    if str(folder) not in sys.path:
        sys.path.append(str(folder))  # Python finds a package without an __init__.py only so.


def _add(sources: dict[str, SourceFile]) -> None:
    """A module that is loaded already may come again, but only with the same source."""
    for root in _roots(sources):
        new = {name: source for name, source in sources.items() if name.partition(".")[0] == root}
        known = {name: _sources[name].text for name in _modules_of(root)}
        if not known:
            _sources.update(new)
        elif known != {name: source.text for name, source in new.items()}:
            other = _sources[min(known)].path
            raise FeatmixError(f"{other} has the same name. Rename one of them, or leave one out.")


def _read_module(name: str, only_own: bool = False) -> None:
    """With `only_own`, not if it is part of Python or installed from a wheel."""
    if name == "featmix" or _modules_of(name):
        return
    if module := sys.modules.get(name):
        folders, file = vars(module).get("__path__"), vars(module).get("__file__")
    else:
        spec = find_spec(name)
        folders, file = spec and spec.submodule_search_locations, spec and spec.origin
    places = [Path(place) for place in folders or filter(None, [file])]
    _add(_read(name, [place for place in places if not (only_own and _is_installed(place))]))


def _is_installed(path: Path) -> bool:
    is_standard = path.is_relative_to(sysconfig.get_path("stdlib"))
    return is_standard or bool({"site-packages", "dist-packages"} & set(path.parts))


def _read(root: str, places: Iterable[Path]) -> dict[str, SourceFile]:
    """`places` are a module's file, or a package's folders."""
    files, sources = {}, {}
    for place in places:
        if place.suffix == ".py":
            files[root] = place
        for path in place.rglob("*.py"):
            parts = path.relative_to(place).with_suffix("").parts
            if all(map(str.isidentifier, parts)) and path.is_file():
                files[".".join([root, *parts]).removesuffix(".__init__")] = path
    for name, path in files.items():
        # A package may hold a file that is not valid Python. An import of it fails by itself.
        with suppress(SyntaxError, ValueError):
            sources[name] = _parsed(path)
    return sources


def _parsed(path: Path) -> SourceFile:
    source = SourceFile(str(path), path.read_bytes())
    _imports(source)  # raises a syntax error
    return source


@cache
def _imports(source: SourceFile) -> list[str]:
    """The top-level names, from anywhere in it."""
    names = []
    for node in ast.walk(ast.parse(source.text, source.path)):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            names.append(node.module)
    return sorted(_roots(names))


@contextmanager
def _naming(plugin: str) -> Iterator[None]:
    try:
        yield
    except (Exception, SystemExit) as error:
        paths = {source.path for source in _sources.values()}
        own = [f for f in traceback.extract_tb(error.__traceback__) if f.filename in paths]
        place = f" ({Path(own[-1].filename).name}, line {own[-1].lineno})" if own else ""
        kind = "" if isinstance(error, FeatmixError) else f"{type(error).__name__}: "
        hint = ""
        if isinstance(error, ModuleNotFoundError):
            hint = ". If that is a file of your own, put both into a package folder."
        raise FeatmixError(
            f"The plugin {plugin} cannot be loaded{place}: {kind}{error}{hint}"
        ) from error
