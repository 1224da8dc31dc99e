"""The remarks under a table: everything that makes a cell's number less than it seems."""

import math
from collections.abc import Iterator, Sequence
from itertools import combinations

from featmix.report.labels import sections_in_words
from featmix.report.measures import EPOCH_SPLITS, MEDIAN, MEDIAN_EPOCHS, Measure
from featmix.report.recipes import ACCUMULATION, ROOT, Flat, differing, methods_in
from featmix.report.results import FinishedRun
from featmix.report.table import REDUCED, Cell, CellSpec, Remark
from featmix.runs.provenance import changed_contents, changes_between, every_version
from featmix.runs.result import is_folder_dataset
from featmix.runs.scores import DIGESTS
from featmix.settings import as_typed

MIXED_CODE, UNLIKE_BASELINE = "other code or device", "unlike its baseline"


def on_choice(
    cell: CellSpec, runs: Sequence[FinishedRun], candidates: Sequence[FinishedRun]
) -> Iterator[Remark]:
    """Yield how the runs that were chosen from `candidates` fall short of what the cell asks."""
    if cell.changes:
        yield Remark(REDUCED, f"Changed settings: {', '.join(cell.changes)}.")
    yield from _on_methods(cell.settings)
    finished = {run.seed for run in runs}
    if runs and cell.hashes is not None and not any(map(cell.owns, runs)):
        text = "This command did not reuse these earlier runs: their data or conditions may differ."
        yield Remark(REDUCED, text)
        finished = set()
    # The mean of the other seeds flatters a row in which a seed has failed.
    for seed in sorted(cell.states.keys() - finished):
        yield Remark(cell.states[seed], f"Seed {seed}.")
    for key, value in cell.mismatches(runs[0]).items() if runs else ():
        if key.startswith("revisions."):
            yield Remark(REDUCED, f"Made with another revision of {key.partition('.')[2]}.")
        # A named dataset may have moved, and a split batch has a remark of its own.
        elif not key.endswith(ACCUMULATION) and (key != ROOT or is_folder_dataset(runs[0].dataset)):
            asked = as_typed(cell.setup.get(key))
            yield Remark(REDUCED, f"Made with {key}={as_typed(value)}, not {asked}.")
    if others := len(candidates) - len(runs):
        words = sections_in_words(differing(run.conditions for run in candidates)) or "stages"
        yield Remark("other runs", f"Left out: {others} with other {words}.")
    yield from cell.remarks


def _on_methods(settings: Flat) -> Iterator[Remark]:
    if "attribute_mix_plus" in methods_in(settings["aug"]):
        text = "It also learns from a pool of unlabelled images."
        yield Remark("extra data", f"{text} Its teacher's epochs are not counted.")
    if settings.get("mining.method") == "cluster":
        model = settings["mining.model"]
        yield Remark("extra model", f"Its masks come from {model}, which has seen other data.")
    if settings.get("mining.method") == "own":
        yield Remark("own masks", "Its masks were given as files, not mined in this run.")


def on_scores(column: Sequence[Cell], measures: Sequence[Measure]) -> dict[Cell, list[Remark]]:
    """Return for each cell of a column what limits the scores that the table shows."""
    remarks = {cell: list(_on_scoring(cell.runs, measures)) for cell in column}
    for name in dict.fromkeys(measure.split for measure in measures if not measure.has_epochs):
        for cell, remark in _on_test_set(column, name):
            remarks[cell].append(remark)
    return remarks


def _on_scoring(runs: Sequence[FinishedRun], measures: Sequence[Measure]) -> Iterator[Remark]:
    medians = [measure for measure in measures if measure.statistic == MEDIAN]
    epochs = [len(measure.late_values(run)) for measure in medians for run in runs]
    if (fewest := min(filter(None, epochs), default=MEDIAN_EPOCHS)) < MEDIAN_EPOCHS:
        yield Remark(
            "short median", f"Only {fewest} of the last {MEDIAN_EPOCHS} epochs were scored."
        )
    for split, measure in {measure.split: measure for measure in measures}.items():
        if any(counts := {measure.unscored_samples(run) for run in runs}):
            amount = " or ".join(f"{count:,}" for count in sorted(counts))
            text = f"Not scored: {amount} of the {EPOCH_SPLITS.get(split, split)} samples."
            yield Remark("seen in training", text)


def _on_test_set(column: Sequence[Cell], name: str) -> Iterator[tuple[Cell, Remark]]:
    """Mark scores on an incomplete test set, and on different test sets of one name."""
    kept = {c: [scores for run in c.runs if (scores := run.scores(name)).metrics] for c in column}
    every = [scores for listed in kept.values() for scores in listed]
    unlike = [key for key in DIGESTS if len({getattr(s, key) for s in every} - {None}) > 1]
    sizes_differ = len({scores.examples for scores in every} - {None}) > 1
    for cell, own in kept.items():
        if shortfalls := dict.fromkeys(text for scores in own for text in scores.shortfalls):
            yield cell, Remark(REDUCED, f"{name} is incomplete. {' '.join(shortfalls)}")
        if own and sizes_differ:
            sizes = " or ".join(sorted({f"{scores.examples}" for scores in own}))
            yield cell, Remark("test sets differ", f"{name} had {sizes} examples.")
        elif own and unlike:
            digests = " or ".join(sorted({(getattr(s, unlike[0]) or "?")[:8] for s in own}))
            yield cell, Remark("test sets differ", f"{name} had the images {digests}.")


def on_runs(runs: Sequence[FinishedRun], are_shipped: bool) -> Iterator[Remark]:
    """Yield what was unusual about the training of a cell's runs."""
    if not runs:
        return
    if are_shipped:
        devices = " and ".join(sorted({run.result.provenance["device"] for run in runs}))
        yield Remark("stored result", f"It comes with featmix, and was trained on {devices}.")
    conditions = runs[0].conditions
    if shortfalls := runs[0].result.data_shortfalls:
        yield Remark(REDUCED, f"The data is incomplete. {' '.join(shortfalls)}")
    for prefix, where in (("", ""), ("pretraining.", " in pre-training")):
        splits = (f"{prefix}batch_split.{way}" for way in ("accumulation", "devices"))
        if (parts := math.prod(conditions.get(key, 1) for key in splits)) > 1:
            yield Remark("split batch", f"BatchNorm and mixing saw 1/{parts} of a batch{where}.")
    if edited := [key.partition(".")[2] for key in conditions if key.startswith("edited_files.")]:
        yield Remark(REDUCED, f"Made with an edited {' and '.join(edited)}.")
    for stage, changes in sorted({pair for run in runs for pair in run.result.other_code.items()}):
        yield Remark(MIXED_CODE, f"Other code made its {stage} stage ({changes}).")
    if differences := _unhashed_differences(runs):
        subject = "Its runs" if len(runs) > 1 else "The parts of its resumed run"
        yield Remark(MIXED_CODE, f"{subject} were not all made alike: {differences}.")


def on_baseline(runs: Sequence[FinishedRun], baseline: Sequence[FinishedRun]) -> Iterator[Remark]:
    """Yield why the difference between a cell and its baseline may have another cause."""
    if not runs or not baseline:
        return
    # Differences within either group have a remark of their own.
    together = _unhashed_differences([*runs, *baseline])
    if together not in (_unhashed_differences(runs), _unhashed_differences(baseline)):
        text = f"These runs and their baseline's were not made alike: {together}."
        yield Remark(UNLIKE_BASELINE, text)
    ours, theirs = runs[0].conditions, baseline[0].conditions
    # A method's revision, or its extra data, exists only where the method is used.
    keys = [k for k in differing([ours, theirs]) if (k in ours and k in theirs) or k == "weights"]
    if keys:
        text = f"These runs and their baseline's differ in {sections_in_words(keys)}."
        yield Remark(UNLIKE_BASELINE, text)


def _unhashed_differences(runs: Sequence[FinishedRun]) -> str:
    """Say how runs differ in what their hashes do not hold: code, libraries, device and files."""
    changes = changes_between([v for run in runs for v in every_version(run.result.provenance)])
    contents = {run: run.result.provenance.get("contents", {}) for run in runs}
    edited = {
        split
        for one, other in combinations(runs, 2)
        for split in changed_contents(contents[one], contents[other])
        # Other fingerprints have a remark of their own, or a setting that explains them.
        if one.conditions.get(f"data.{split}") == other.conditions.get(f"data.{split}")
        if one.conditions.get(split) == other.conditions.get(split)
    }
    return "; ".join([*changes, *(f"the {split} files were edited" for split in sorted(edited))])
