"""The list of `featmix runs`: each folder, with the settings that tell it from the others."""

import os
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from featmix.console import warn
from featmix.errors import FeatmixError
from featmix.report.labels import as_overrides, folder_names
from featmix.report.recipes import (
    ROOT,
    WEIGHTS,
    Flat,
    differing,
    frozen,
    stored_recipes,
    value_order,
    values_of,
)
from featmix.report.selection import Candidate, Filter, select
from featmix.runs.result import is_folder_dataset
from featmix.runs.stored import PARSE_ERRORS, STATES, StoredRun, inner_roots
from featmix.settings import flatten

DATASET = "dataset.name"
SECTION_NAMES = ("task.name", "pretraining.methods")  # These stand for their whole sections.


@dataclass(eq=False)
class ListedRun:
    run: StoredRun
    settings: Flat  # its recipe with the seed, and backbone.weights
    dataset: str
    users: int  # the number of folders that build on it

    @property
    def conditions(self) -> Flat:
        identity = self.run.identity
        return flatten({key: identity[key] for key in identity if key != "recipe"})

    def as_candidate(self) -> Candidate:
        """A stage has its kind in place of methods, as in its folder's name."""
        methods = {"aug": "unknown" if self.run.kind == "train" else self.run.kind}
        return Candidate(methods | self.conditions | self.settings, lambda: self.run.config)

    def has_name(self, typed: str) -> bool:
        """`typed` lists patterns between commas. But a name may itself hold commas and brackets."""
        names = filter(None, (self.run.labels.name, self.run.path.name))
        patterns = [pattern.replace("[", "[[]") for pattern in (typed, *split_at_commas(typed))]
        return any(fnmatchcase(name, pattern) for name in names for pattern in patterns)


def split_at_commas(typed: str) -> list[str]:
    return [part.strip() for part in typed.split(",")]


def list_runs(root: Path) -> list[ListedRun]:
    try:
        os.scandir(root).close()
    except OSError as error:
        raise FeatmixError(
            f"Cannot list {root}: {error.strerror}. Give the run.root of your runs."
        ) from error
    for inner in inner_roots(root):
        warn(f"{inner} is a folder of runs. List it on its own.")
    if not (runs := StoredRun.scan(root)):
        raise FeatmixError(f"{root} holds no run. Give the run.root of your runs.")

    users = Counter(str(h) for run in runs for h in run.identity.get("stages", {}).values())
    recipes, entries = stored_recipes(runs), []
    for run in runs:
        if run in recipes:
            settings = recipes[run][0] | {"seed": recipes[run][1]}
        else:
            settings = flatten(run.identity.get("recipe", {}))
        settings |= flatten({WEIGHTS: run.config.get("backbone", {}).get("weights")})
        entries.append(ListedRun(run, settings, str(settings.get(DATASET, "")), users[run.hash]))
    _name_folder_datasets([entry for entry in entries if is_folder_dataset(entry.dataset)])
    return entries


def _name_folder_datasets(entries: Sequence[ListedRun]) -> None:
    roots = {entry: str(root) for entry in entries if (root := entry.run.dataset_root)}
    data = {entry: frozen(flatten(entry.run.identity.get("data", {}))) or None for entry in roots}
    names = folder_names((root, data[entry]) for entry, root in roots.items())
    for entry, root in roots.items():
        entry.dataset, entry.settings[ROOT] = names[root], root


def filter_runs(
    entries: list[ListedRun], *, where: list[str], state: list[str], tag: list[str], name: list[str]
) -> list[ListedRun]:
    """Each filter takes any of the values between its commas, and all filters must hold."""
    if filters := list(map(Filter.parse, where)):
        entries = select({entry: entry.as_candidate() for entry in entries}, filters, "--where")
    for states in map(split_at_commas, state):
        entries = [entry for entry in entries if entry.run.state in states]
    for tags in map(split_at_commas, tag):
        entries = [e for e in entries if any(own.strip() in tags for own in e.run.labels.tags)]
    return [entry for entry in entries if all(map(entry.has_name, name))]


def count_of(number: int, noun: str) -> str:
    return f"1 {noun}" if number == 1 else f"{number:,} {noun}s"


def lines_of(entries: Sequence[ListedRun]) -> list[str]:
    """Return the lines of the runs, then those of the stages, and then a count."""
    runs = [entry for entry in entries if entry.run.kind == "train"]
    stages = [entry for entry in entries if entry.run.kind != "train"]
    lines, counts = [], []
    for noun, block in (("run", runs), ("stage", stages)):
        if block:
            lines += [*_block(noun, block), ""]
            states = Counter(entry.run.state for entry in block)
            by_state = ", ".join(f"{states[state]:,} {state}" for state in STATES if states[state])
            counts.append(f"{count_of(len(block), noun)}: {by_state}.")
    return [*lines, " ".join(counts)]


def _block(noun: str, entries: list[ListedRun]) -> list[str]:
    keys = _differing_keys(entries)
    entries = sorted(
        entries, key=lambda e: (e.dataset, *map(value_order, values_of(e.settings, keys)))
    )
    runs, progress = [entry.run for entry in entries], list(map(_progress, entries))
    has_folder = any(is_folder_dataset(entry.settings.get(DATASET)) for entry in entries)
    # The first two are in the dataset's column, and the last in `aug`.
    shown = [key for key in keys if key not in (DATASET, ROOT, "aug.one_of")]
    columns = {
        noun: [run.path.name for run in runs],
        "name": [run.labels.name or "" for run in runs],
        "tags": [",".join(run.labels.tags) for run in runs],
        "dataset": [entry.dataset for entry in entries if has_folder or DATASET in keys],
        "state": [run.state for run in runs],
        "epochs": [epochs for epochs, _ in progress],
        "result": [scores for _, scores in progress],
        "stage of": [count_of(entry.users, "other") if entry.users else "" for entry in entries],
        "settings that differ": _differences(entries, shown),
    }
    header, *rows = aligned([[name, *cells] for name, cells in columns.items() if any(cells)])
    lines = [header]
    for row, run in zip(rows, runs, strict=True):
        lines += [row, *(f"    {escaped(note)}" for note in run.notes)]
    return lines


def _differing_keys(entries: Sequence[ListedRun]) -> list[str]:
    """Return the keys that differ among the runs that have their section, with the seed last.

    So a method's settings are not listed only because other runs lack the method.
    """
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


def _differences(entries: Sequence[ListedRun], keys: Sequence[str]) -> list[str]:
    """Runs with the same settings differ in something else that the hash holds."""
    texts = [as_overrides(entry.settings, keys) for entry in entries]
    alike: dict[tuple[str, str], list[int]] = {}
    for index, entry in enumerate(entries):
        if entry.run.identity:
            alike.setdefault((entry.dataset, texts[index]), []).append(index)
    for indices in (indices for indices in alike.values() if len(indices) > 1):
        conditions = {index: entries[index].conditions for index in indices}
        apart = differing(conditions.values())
        for index, own in conditions.items():
            texts[index] = f"{texts[index]} {as_overrides(own, apart)}".strip()
    return texts


def _progress(entry: ListedRun) -> tuple[str, str]:
    """Return the cells `epochs` and `result`: the last finished epoch, and the latest scores."""
    run, total = entry.run, entry.settings.get("train.epochs")
    of_total = f"/{total}" if total else ""
    if run.result:
        if not (run.result.metric and run.result.last):
            return "", ""
        name, last = run.result.metric.name, run.result.last
        row = {f"{split}/{name}": s[name] for split, s in last.by_split.items() if name in s}
        return f"{last.epoch}{of_total}", _main_scores(row)
    with suppress(OSError, *PARSE_ERRORS):
        row, scored = run.latest_rows()
        # Only an epoch's last step has the epoch's mean loss.
        epoch = int(row["epoch"]) - ("train/loss" not in row) if row else 0
        return f"{epoch}{of_total}, step {int(row.get('step', 0)):,}", _main_scores(scored)
    return "", ""


def _main_scores(row: dict[str, float]) -> str:
    """A task gives its main metric first."""
    name = next((key.removeprefix("test/") for key in row if key.startswith("test/")), "")
    splits = [split for split in ("val", "test") if f"{split}/{name}" in row]
    return name and f"{name}: " + ", ".join(f"{s} {row[f'{s}/{name}']:.2f}" for s in splits)


def aligned(columns: Sequence[Sequence[str]]) -> list[str]:
    """Return unwrapped lines, for `grep` and `less -S`. rich takes seconds for 3,000 rows."""
    padded = []
    for column in columns:
        cells = list(map(escaped, column))
        width = max(map(len, cells))
        padded.append([cell.ljust(width) for cell in cells])
    return ["  ".join(row).rstrip() for row in zip(*padded, strict=True)]


def escaped(text: str) -> str:
    """Escape line breaks, terminal codes and a file name's undecodable bytes."""
    if text.isprintable():
        return text
    return "".join(sign if sign.isprintable() else ascii(sign)[1:-1] for sign in text)
