"""Applies a view to tables: their metrics, their baselines and the order of their rows."""

from collections.abc import Collection, Sequence
from itertools import product

from featmix.errors import FeatmixError
from featmix.report.measures import EPOCH_SPLITS, MEDIAN, MEDIAN_EPOCHS, find_measure, not_recorded
from featmix.report.results import differing, frozen
from featmix.report.selection import is_method_setting
from featmix.report.table import REDUCED, Cell, Remark, Table
from featmix.report.view import View
from featmix.runs.result import MEAN_CLASS_ACCURACY
from featmix.runs.scores import DIGESTS


def arrange(tables: Sequence[Table], view: View) -> None:
    """Each table gets those of the view's metrics that it has. One that none has is an error."""
    runs = [run for table in tables for run in table.runs]
    for asked, decimals in view.columns().items() if runs else ():
        found = [find_measure(asked, table.runs, view.statistic, decimals) for table in tables]
        if not any(found):
            raise not_recorded(asked, runs)
        for table, measure in zip(tables, found, strict=True):
            if measure and measure not in table.measures:
                table.measures.append(measure)
    for table in tables:
        table.statistic = view.statistic
        if not view.is_metric_typed:
            _add_mean_class_accuracy(table)
        _note_short_medians(table)
        _note_seen_samples(table)
        for test_set in dict.fromkeys(m.split for m in table.measures if not m.has_epochs):
            for cells in table.by_column().values():
                _note_test_set(cells, test_set)
        if view.sort and table.measures:
            _sort(table)


def set_baselines(cells: Sequence[Cell], baselines: Collection[Cell]) -> None:
    """Each cell gets the baseline that it agrees with in the settings that tell those apart."""
    apart = differing(each.settings for each in baselines)
    by_levels: dict[tuple[object, ...], list[Cell]] = {}
    for each in baselines:
        by_levels.setdefault(each.levels(apart), []).append(each)
    for cell in cells:
        # A row without the baselines' method says nothing about that method's settings.
        told = [key for key in apart if key in cell.settings or not is_method_setting(key)]
        fitting = by_levels.get(cell.levels(apart)) or [
            each for each in baselines if each.levels(told) == cell.levels(told)
        ]
        if unclear := differing(each.settings for each in fitting):
            raise FeatmixError(
                f"{len(fitting)} rows could be the baseline of {cell.label}. They differ in "
                f"{' and '.join(unclear)}: give the baseline's value of that too."
            )
        cell.baseline = cell if cell in fitting else most_alike(cell, fitting)


def most_alike(cell: Cell, others: Sequence[Cell]) -> Cell | None:
    """The one whose runs were made under the most of the cell's conditions."""
    ours = frozen(cell.conditions)
    return max(others, key=lambda other: len(ours & frozen(other.conditions)), default=None)


def _sort(table: Table) -> None:
    measure = table.measures[0]
    if not measure.direction:
        raise FeatmixError(
            f"To sort by {measure.name}, say which way is better: name the metric as "
            f"{measure.name}:min or {measure.name}:max."
        )
    table.is_sorted = True
    table.cells = [
        cell
        for cells in table.by_column().values()
        for cell in sorted(cells, key=lambda cell: measure.rank(cell.mean(measure)))
    ]


def _add_mean_class_accuracy(table: Table) -> None:
    """On each split with uneven classes, where a network that predicts one class can look good."""
    for measure in list(table.measures):
        if any(map(measure.is_uneven, table.runs)):
            asked = f"{measure.split}/{MEAN_CLASS_ACCURACY}"
            added = find_measure(asked, table.runs, table.statistic)
            if added and not table.find(added):
                table.measures.append(added)


def _note_seen_samples(table: Table) -> None:
    by_split = {measure.split: measure for measure in table.measures}
    for cell, (split, measure) in product(table.cells, by_split.items()):
        counts = {measure.left_out(run) for run in cell.runs}
        if any(counts):
            amount = " or ".join(f"{count:,}" for count in sorted(counts))
            text = f"Not scored: {amount} of the {EPOCH_SPLITS.get(split, split)} samples."
            cell.remarks.append(Remark("seen in training", text))


def _note_short_medians(table: Table) -> None:
    medians = [measure for measure in table.measures if measure.statistic == MEDIAN]
    for cell in table.cells:
        counts = [len(measure.late_values(run)) for measure in medians for run in cell.runs]
        if (fewest := min(filter(None, counts), default=MEDIAN_EPOCHS)) < MEDIAN_EPOCHS:
            text = f"Only {fewest} of the last {MEDIAN_EPOCHS} epochs were scored."
            cell.remarks.append(Remark("short median", text))


def _note_test_set(cells: Sequence[Cell], name: str) -> None:
    """Marks scores on an incomplete test set, and unlike test sets of one name."""
    kept = {c: [s for run in c.runs if (s := run.scores(name)).metrics] for c in cells}
    every = [scores for listed in kept.values() for scores in listed]
    unlike = [key for key in DIGESTS if len({getattr(s, key) for s in every} - {None}) > 1][:1]
    for cell, own in kept.items():
        if shortfalls := dict.fromkeys(text for scores in own for text in scores.shortfalls):
            cell.remarks.append(Remark(REDUCED, f"{name} is incomplete. {' '.join(shortfalls)}"))
        if own and len({scores.examples for scores in every} - {None}) > 1:
            sizes = " or ".join(sorted({f"{scores.examples}" for scores in own}))
            cell.remarks.append(Remark("test sets differ", f"{name} had {sizes} examples."))
        elif own and unlike:
            digests = " or ".join(sorted({(getattr(s, unlike[0]) or "?")[:8] for s in own}))
            cell.remarks.append(Remark("test sets differ", f"{name} had the images {digests}."))
