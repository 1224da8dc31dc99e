"""The lines of `featmix runs`: each folder, with the settings that tell it from the others."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from featmix.report.dataset_names import folder_names
from featmix.report.labels import in_words
from featmix.report.results import Flat, differing, frozen
from featmix.report.selection import Subject, rank, stored_recipe
from featmix.runs.result import is_folder_dataset
from featmix.runs.stored import PARSE_ERRORS, STATES, StoredRun
from featmix.settings import flatten

DATASET = "dataset.name"
SECTION_NAMES = ("task.name", "pretraining.methods")  # these stand for their whole sections


@dataclass
class Entry:
    run: StoredRun
    settings: Flat  # its recipe with the seed, and backbone.weights
    dataset: str
    users: int  # the folders that build on it

    @property
    def conditions(self) -> Flat:
        identity = self.run.identity
        return flatten({key: identity[key] for key in identity if key != "recipe"})

    def subject(self) -> Subject:
        """For `--where`. A stage has its kind in place of methods, as in its folder's name."""
        methods = {"aug": "unknown" if self.run.kind == "train" else self.run.kind}
        return Subject(methods | self.conditions | self.settings, lambda: flatten(self.run.config))


def entries_of(runs: Sequence[StoredRun]) -> list[Entry]:
    users = Counter(str(h) for run in runs for h in run.identity.get("stages", {}).values())
    entries = []
    for run in runs:
        settings = _settings(run)
        entries.append(Entry(run, settings, str(settings.get(DATASET, "")), users[run.hash]))
    own = [
        (e, str(root))
        for e in entries
        if is_folder_dataset(e.dataset) and (root := e.run.dataset_root)
    ]
    names = folder_names(
        (root, frozen(flatten(entry.run.identity.get("data", {}))) or None) for entry, root in own
    )
    for entry, root in own:
        entry.dataset, entry.settings["dataset.root"] = names[root], root
    return entries


def _settings(run: StoredRun) -> Flat:
    weights = flatten({"backbone.weights": run.config.get("backbone", {}).get("weights")})
    if recipe := stored_recipe(run):
        return recipe[0] | {"seed": recipe[1]} | weights
    return flatten(run.identity.get("recipe", {})) | weights


def lines_of(entries: Sequence[Entry]) -> list[str]:
    """The runs, then the stages, then a count."""
    runs = [entry for entry in entries if entry.run.kind == "train"]
    stages = [entry for entry in entries if entry.run.kind != "train"]
    lines, counts = [], []
    for noun, block in (("run", runs), ("stage", stages)):
        if block:
            lines += [*_block(noun, block), ""]
            states = Counter(entry.run.state for entry in block)
            each = ", ".join(f"{states[state]:,} {state}" for state in STATES if states[state])
            counts.append(f"{len(block):,} {noun}{'s' * (len(block) > 1)}: {each}.")
    return [*lines, " ".join(counts)]


def _block(noun: str, entries: list[Entry]) -> list[str]:
    keys = _telling_keys(entries)
    entries = sorted(entries, key=lambda e: (e.dataset, [rank(e.settings.get(k)) for k in keys]))
    runs, progress = [entry.run for entry in entries], list(map(_progress, entries))
    has_own = any(is_folder_dataset(entry.settings.get(DATASET)) for entry in entries)
    # The first two are in the dataset's column, and the last in `aug`.
    shown = [key for key in keys if key not in (DATASET, "dataset.root", "aug.one_of")]
    columns = {
        noun: [run.path.name for run in runs],
        "name": [run.labels.name or "" for run in runs],
        "tags": [",".join(run.labels.tags) for run in runs],
        "dataset": [entry.dataset for entry in entries if has_own or DATASET in keys],
        "state": [run.state for run in runs],
        "epochs": [epochs for epochs, _ in progress],
        "result": [scores for _, scores in progress],
        "stage of": [_users(entry.users) for entry in entries],
        "settings that differ": _differences(entries, shown),
    }
    header, *rows = aligned([[name, *cells] for name, cells in columns.items() if any(cells)])
    lines = [header]
    for row, run in zip(rows, runs, strict=True):
        lines += [row, *(f"    {escaped(note)}" for note in run.notes)]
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
        if entry.run.identity:
            alike.setdefault((entry.dataset, texts[index]), []).append(index)
    for indices in (indices for indices in alike.values() if len(indices) > 1):
        conditions = {index: entries[index].conditions for index in indices}
        apart = differing(conditions.values())
        for index, own in conditions.items():
            texts[index] = f"{texts[index]} {in_words(own, apart)}".strip()
    return texts


def _progress(entry: Entry) -> tuple[str, str]:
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
