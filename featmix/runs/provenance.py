"""Which code made a run, and how two versions of it differ."""

import ast
import hashlib
import json
import platform
import shutil
import subprocess
from collections.abc import Iterable, Sequence
from functools import cache
from importlib import metadata
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

from featmix.errors import FeatmixError
from featmix.plugins import executed_files
from featmix.runs.folder import RunFolder, command_to_repeat
from featmix.runs.identity import digest
from featmix.runs.settings import RunSettings

Provenance = dict[str, Any]

# These libraries can change a result. The further ones are only recorded.
COMPUTING = ("python", "torch", "torchvision", "timm", "numpy", "pillow")
LIBRARIES = ("featmix", *COMPUTING[1:], "hydra-core")
CODE_KEYS = ("versions", "commit", "source", "modules", "device", "setup")
MAX_NAMED_MODULES = 3
PACKAGE = Path(__file__).resolve().parents[1]
# These modules decide no result, or do so only through the recipe, which is hashed.
IGNORED = (
    *("cli", "config", "console", "errors", "files", "launch", "plugins", "registry", "report"),
    *("runs", "settings", "testing", "augment.tiles", "data.check", "data.download"),
)


def code_provenance(modules: dict[str, str]) -> Provenance:
    """Describe this code. The digests in `modules` also show edits that no commit has."""
    source = {"source": digest(modules), "modules": modules}
    return {"versions": _versions(), "commit": _commit(), **source}


def record_provenance(
    folder: RunFolder, modules: dict[str, str], machine: Provenance, inputs: dict[str, Any]
) -> Provenance:
    """Note that this code now works in the folder. Return the provenance for its result.

    `machine` has the keys `device` and `setup`.
    """
    save_times, code = folder.save_times(), code_provenance(modules) | machine
    saved = _saved_versions(folder.read_provenance(), save_times)
    # This code's own earlier work is listed too, in case this start saves nothing.
    folder.write_provenance(code | inputs | {"earlier": saved, "save_times": save_times})
    earlier = [version for version in saved if version != code]
    return code | inputs | ({"earlier": earlier} if earlier else {})


def refuse_other_code(folder: RunFolder, run: RunSettings, has_own_command: bool = False) -> None:
    """Refuse a folder whose source code has been edited, as only the user knows if that matters.

    Other libraries or devices are merely recorded, since a cluster may change them under a run.
    """
    if run.keep_other_code or not (edits := edits_since(folder)):
        return
    advice = "To train it again with this code, add run.fresh=true."
    if has_own_command:
        advice = f"To train it afresh: {command_to_repeat(folder.path.absolute())}"
    raise FeatmixError(
        f"{folder.path} was made with {edits}. If the edit changes no result, keep it with "
        f"run.keep_other_code=true. {advice}"
    )


def edits_since(folder: RunFolder) -> str:
    """Describe the edits since the folder's last save. The user has accepted any before that."""
    saved = _saved_versions(folder.read_provenance(), folder.save_times())
    return edited_source(saved[-1]) if saved else ""


def other_code(provenance: Provenance) -> str | None:
    """Describe how the libraries and source that made a run differ from the present ones."""
    changes = []
    for theirs in every_version(provenance):
        changes += [
            f"{name} {version}"
            for name, version in theirs.get("versions", {}).items()
            if name in COMPUTING and _versions()[name] != version
        ]
        if source := edited_source(theirs):
            changes.append(f"featmix from commit {_short_commit(theirs)}, with {source}")
    return "; ".join(dict.fromkeys(changes)) or None


def edited_source(theirs: Provenance) -> str:
    """Name the modules that a run went through and that have been edited since."""
    modules = {name: current_digest(name) or was for name, was in theirs.get("modules", {}).items()}
    return source_changes([theirs, code_provenance(modules)])


def every_version(provenance: Provenance) -> list[Provenance]:
    """Return each version of the code that trained a run, which may have been resumed."""
    return [*provenance.get("earlier", []), provenance]


def _saved_versions(provenance: Provenance | None, save_times: list[int]) -> list[Provenance]:
    """Return the versions of the code whose work a folder holds. `{}` is one without a record."""
    if not provenance:
        return [{}] if save_times else []
    versions = every_version(provenance)
    if provenance.get("save_times") == save_times:
        versions.pop()  # The last version saved nothing.
    codes = [{key: version[key] for key in CODE_KEYS if key in version} for version in versions]
    return [code for code, _ in groupby(codes)]


def changed_contents(one: dict[str, str], other: dict[str, str]) -> list[str]:
    """Return the splits whose files differ, among those that have a digest on both sides."""
    return [split for split in one if other.get(split, one[split]) != one[split]]


def changes_between(versions: Sequence[Provenance]) -> list[str]:
    """Describe each way in which the versions differ in source, libraries or device."""
    changes = []
    if source := source_changes(versions):
        commits = sorted(set(map(_short_commit, versions)))
        changes.append(f"{source} (commits {' and '.join(commits)})" if commits[1:] else source)
    if {"source" in version for version in versions} == {True, False}:
        changes.append("source code that was not recorded")
    for name in COMPUTING:
        if len(found := {code.get("versions", {}).get(name) for code in versions} - {None}) > 1:
            changes.append(f"{name} {' and '.join(sorted(found))}")
    # The number of threads follows the comma.
    if len(found := {code["device"].split(",")[0] for code in versions if "device" in code}) > 1:
        changes.append(f"the devices {' and '.join(sorted(found))}")
    return changes


def source_changes(versions: Sequence[Provenance]) -> str:
    """Describe the edits within a release. Between releases, the hashed revisions decide."""
    releases: dict[str | None, list[Provenance]] = {}
    for version in versions:
        releases.setdefault(version.get("versions", {}).get("featmix"), []).append(version)
    return "; ".join(filter(None, map(_edits_between, releases.values())))


def _edits_between(versions: Sequence[Provenance]) -> str:
    """A module that only some of the runs go through, such as a method's, is no change."""
    if len({code.get("source") for code in versions}) <= 1:
        return ""
    modules = [code.get("modules", {}) for code in versions]
    edited = [
        name
        for name in sorted(set().union(*modules))
        if len({digests[name] for digests in modules if name in digests}) > 1
    ]
    if edited:
        named, more = ", ".join(edited[:MAX_NAMED_MODULES]), len(edited) - MAX_NAMED_MODULES
        return f"other source code in {named}" + (f" and {more} more" if more > 0 else "")
    # Early runs have only one digest, of the whole package.
    is_comparable = all(modules) and len(set(map(frozenset, modules))) > 1
    return "" if is_comparable else "other source code"


def _short_commit(provenance: Provenance) -> str:
    return (provenance.get("commit") or "unknown")[:10]


@cache
def _versions() -> dict[str, str]:
    return {"python": platform.python_version()} | {n: metadata.version(n) for n in LIBRARIES}


@cache
def _commit() -> str | None:
    if (PACKAGE.parent / ".git").exists() and shutil.which("git"):
        head = ["git", "-C", str(PACKAGE.parent), "rev-parse", "HEAD"]
        return subprocess.run(head, capture_output=True, text=True).stdout.strip() or None
    # pip records the commit of an install from a git URL.
    origin = json.loads(metadata.distribution("featmix").read_text("direct_url.json") or "{}")
    return origin.get("vcs_info", {}).get("commit_id")


class ModuleDigest(NamedTuple):
    digest: str
    imports: frozenset[str]


def module_digests(roots: Iterable[str]) -> dict[str, str]:
    """Digest the modules `roots` and all of featmix's that they import, by their short names."""
    digests: dict[str, str] = {}
    waiting = set(roots)
    while waiting:
        package, _, name = waiting.pop().partition(".")
        if package != "featmix" or name in digests or _is_ignored(name):
            continue
        if module := read_module(name):
            digests[name] = module.digest
            waiting |= module.imports
    return dict(sorted(digests.items()))


def current_digest(name: str) -> str | None:
    """Return the digest of a module of featmix, or of a file that a plugin has executed."""
    module = read_module(name)
    return module.digest if module else executed_files.get(name)


def _is_ignored(name: str) -> bool:
    return name.endswith("plots") or any(f"{name}.".startswith(f"{skip}.") for skip in IGNORED)


@cache  # A process goes on running what it has imported, whatever is edited meanwhile.
def read_module(name: str) -> ModuleDigest | None:
    """Return None if there is no such module. Comments, docstrings and formatting do not count."""
    place = PACKAGE.joinpath(*name.split("."))
    path = place / "__init__.py" if place.is_dir() else place.with_suffix(".py")
    if not name or not path.is_file():
        return None
    tree, imports = ast.parse(path.read_bytes(), path), set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            imports |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom) and node.module:
            imports |= {node.module, *(f"{node.module}.{alias.name}" for alias in node.names)}
        elif isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef):
            has_docstring = ast.get_docstring(node, clean=False) is not None
            node.body = node.body[1:] if has_docstring else node.body
    source = repr(_plain(tree)).encode()
    return ModuleDigest(hashlib.sha256(source).hexdigest()[:8], frozenset(imports))


def _plain(node: Any) -> Any:
    """Return a syntax tree as plain data. Unlike `ast.dump`, it is the same in every Python."""
    if isinstance(node, ast.JoinedStr):  # Early releases of Python 3.12 add empty parts.
        return [_plain(part) for part in node.values if getattr(part, "value", None) != ""]
    if isinstance(node, ast.AST):
        fields = {name: value for name, value in ast.iter_fields(node) if value not in (None, [])}
        return type(node).__name__, {name: _plain(value) for name, value in fields.items()}
    return [_plain(child) for child in node] if isinstance(node, list) else node
