"""The lines of `featmix runs`: each folder, with the settings that tell it from the others."""

import json
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any

from featmix.errors import FeatmixError
from featmix.registry import METHODS
from featmix.runs.status import MISSHAPEN, STATES, RunStatus
from featmix.runs.stored_sections import read_sections
from featmix.settings import Settings
from featmix.tables.dataset_names import folder_names, is_own
from featmix.tables.labels import in_words
from featmix.tables.results import Flat, differing, flatten, frozen, settings_of
from featmix.tables.selection import SECTIONS, Subject, rank, stored_settings

DATASET = "dataset.name"
SECTION_NAMES = ("task.name", "pretraining.methods")  # these stand for their whole sections


@dataclass
class Entry:
    status: RunStatus
    settings: Flat  # its recipe with the seed, and backbone.weights
    dataset: str
    users: int  # the folders that build on it

    @property
    def conditions(self) -> Flat:
        identity = self.status.identity
        return flatten({key: identity[key] for key in identity if key != "recipe"})

    def subject(self) -> Subject:
        """For `--where`. A stage has its kind in place of methods, as in its folder's name."""
        status = self.status
        methods = {"aug": "unknown" if status.kind == "train" else status.kind}
        config = cache(lambda: stored_settings(status.folder))
        return Subject(methods | self.conditions | self.settings, config)


def entries_of(statuses: Sequence[RunStatus]) -> list[Entry]:
    users = Counter(str(h) for each in statuses for h in each.identity.get("stages", {}).values())
    entries = []
    for status in statuses:
        settings = _settings(status)
        entries.append(Entry(status, settings, str(settings.get(DATASET, "")), users[status.hash]))
    own = [(e, root) for e in entries if is_own(e.dataset) and (root := e.status.dataset_root)]
    names = folder_names(
        (root, frozen(flatten(entry.status.identity.get("data", {}))) or None)
        for entry, root in own
    )
    for entry, root in own:
        entry.dataset, entry.settings["dataset.root"] = names[root], root
    return entries


def _settings(status: RunStatus) -> Flat:
    recipe = status.identity.get("recipe", {})
    weights = {"backbone.weights": status.weights} if status.weights else {}
    with suppress(OSError, *MISSHAPEN):
        if not status.identity and status.kind == "train":
            recipe = _recipe_from_config(status)
        if "aug" in recipe:
            return settings_of(recipe) | {"seed": int(recipe["seed"])} | weights
    return flatten(recipe) | weights


def _recipe_from_config(status: RunStatus) -> dict[str, Any]:
    """Of a folder without provenance.json. Hydra would need plugins, and 0.1 s for each."""
    config = read_sections(status.folder.config, "seed", "aug", *(kind.key for kind in SECTIONS))
    methods = {}
    for name in (name for name, is_active in config["aug"]["active"].items() if is_active):
        values, entry = config["aug"].get(name, {}), METHODS.get(name)
        methods[name] = _in_effect(entry.target, values) if entry else values
    recipe = {kind.key: _in_effect(kind, config[kind.key]) for kind in SECTIONS}
    return {"seed": config["seed"], "aug": methods} | recipe


def _in_effect(kind: Any, values: dict[str, Any]) -> dict[str, Any]:
    return _in_effect_once(kind, json.dumps(values))


@lru_cache(1024)  # most sections are the same in many runs
def _in_effect_once(kind: type[Settings], text: str) -> dict[str, Any]:
    values = json.loads(text)
    own = kind(**{key: values[key] for key in values if key in kind.__dataclass_fields__})
    try:
        recipe, left_out = own.recipe(), {*kind.__dataclass_fields__, *own.inactive()}
    except FeatmixError:  # a plugin's dataset
        recipe, left_out = {}, {"root"}
    # Tasks add keys of their own to a section.
    return recipe | {key: values[key] for key in values if key not in left_out}


def lines_of(entries: Sequence[Entry]) -> list[str]:
    """The runs, then the stages, then a count."""
    runs = [entry for entry in entries if entry.status.kind == "train"]
    stages = [entry for entry in entries if entry.status.kind != "train"]
    lines, counts = [], []
    for noun, block in (("run", runs), ("stage", stages)):
        if block:
            lines += [*_block(noun, block), ""]
            states = Counter(entry.status.state for entry in block)
            each = ", ".join(f"{states[state]:,} {state}" for state in STATES if states[state])
            counts.append(f"{len(block):,} {noun}{'s' * (len(block) > 1)}: {each}.")
    return [*lines, " ".join(counts)]


def _block(noun: str, entries: list[Entry]) -> list[str]:
    keys = _telling_keys(entries)
    entries = sorted(entries, key=lambda e: (e.dataset, [rank(e.settings.get(k)) for k in keys]))
    statuses = [entry.status for entry in entries]
    has_own = any(is_own(entry.settings.get(DATASET)) for entry in entries)
    # The first two are in the dataset's column, and the last in `aug`.
    shown = [key for key in keys if key not in (DATASET, "dataset.root", "aug.one_of")]
    columns = {
        noun: [status.folder.path.name for status in statuses],
        "name": [status.labels.name or "" for status in statuses],
        "tags": [",".join(status.labels.tags) for status in statuses],
        "dataset": [entry.dataset for entry in entries if has_own or DATASET in keys],
        "state": [status.state for status in statuses],
        "epochs": list(map(_progress, entries)),
        "result": list(map(_result, statuses)),
        "stage of": [_users(entry.users) for entry in entries],
        "settings that differ": _differences(entries, shown),
    }
    header, *rows = aligned([[name, *cells] for name, cells in columns.items() if any(cells)])
    lines = [header]
    for row, status in zip(rows, statuses, strict=True):
        lines += [row, *(f"    {escaped(note)}" for note in status.notes)]
    return lines


def _telling_keys(entries: Sequence[Entry]) -> list[str]:
    """Those that differ among the runs that have their section: a method's settings come with
    the method. The seed is last."""
    values: dict[str, set[Any]] = {}
    layouts: dict[tuple[str, ...], None] = {}
    for entry in entries:
        layouts[tuple(entry.settings)] = None
        for key, value in entry.settings.items():
            values.setdefault(key, set()).add(value)
    for layout in layouts:
        sections = {key.rpartition(".")[0] for key in layout} - {""}
        for key in values.keys() - set(layout):
            # Free options have a section only where there are any.
            section = key.rpartition(".")[0].removesuffix(".options")
            if section in sections or (key in SECTION_NAMES and sections):
                values[key].add(None)
    keys = [key for key in values if len(values[key]) > 1]
    return sorted(keys, key=lambda key: (key == "seed", not key.startswith("aug"), key))


def _differences(entries: Sequence[Entry], keys: Sequence[str]) -> list[str]:
    """Runs with the same settings differ in something else that the hash holds."""
    texts = [in_words(entry.settings, keys) for entry in entries]
    alike: dict[tuple[str, str], list[int]] = {}
    for index, entry in enumerate(entries):
        if entry.status.identity:
            alike.setdefault((entry.dataset, texts[index]), []).append(index)
    for indices in (indices for indices in alike.values() if len(indices) > 1):
        conditions = {index: entries[index].conditions for index in indices}
        apart = differing(conditions.values())
        for index, own in conditions.items():
            texts[index] = f"{texts[index]} {in_words(own, apart)}".strip()
    return texts


def _progress(entry: Entry) -> str:
    status, total = entry.status, entry.settings.get("train.epochs")
    if status.epoch is None:
        return ""
    step = "" if status.step is None else f", step {status.step:,}"
    return f"{status.epoch}{f'/{total}' if total else ''}{step}"


def _result(status: RunStatus) -> str:
    scores = ", ".join(f"{split} {score:.2f}" for split, score in status.scores.items())
    return scores and f"{status.metric}: {scores}"


def _users(count: int) -> str:
    return f"{count:,} other{'s' * (count > 1)}" if count else ""


def aligned(columns: Sequence[Sequence[str]]) -> list[str]:
    """Whole lines, for `grep` and `less -S`. rich takes seconds for thousands of rows."""
    padded = []
    for column in columns:
        cells = list(map(escaped, column))
        width = max(map(len, cells))
        padded.append([cell.ljust(width) for cell in cells])
    return ["  ".join(row).rstrip() for row in zip(*padded, strict=True)]


def escaped(text: str) -> str:
    """With escapes for line breaks, terminal codes and a file name's undecodable bytes."""
    if text.isprintable():
        return text
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)
