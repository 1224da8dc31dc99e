"""Chooses a column's best row. Validation decides, and the test split never does."""

import math
import shlex
from collections.abc import Sequence
from dataclasses import replace

from featmix.report.labels import name_list, sections_in_words
from featmix.report.measures import LAST, MEDIAN, Measure, find_measure
from featmix.report.recipes import SET_BY_OVERRIDE, differing
from featmix.report.statistics import MIN_SEEDS_FOR_VERDICT, paired_difference
from featmix.report.table import BestRow, Cell, TableSpec

# The conditions that follow from a run's settings.
DERIVED_CONDITIONS = ("revisions.", "data.", "normalisation", "pretraining.", "weights", "suited_")
# All seeds share the validation samples, so they can agree on a lead that a few samples make.
# In a sign test, no fewer than six samples can be significant.
MIN_LEAD_SAMPLES = 6
COUNTING_METRICS = ("top1_error", "top5_error", "_accuracy", "_f1")
RANKING_RULE = (
    "Rows are ranked on validation data alone. Being chosen flatters a row's validation score, "
    "but not its test score. Since the best of several is picked, a lead is clear only if its "
    "paired 95 % interval, widened for all pairs of rows (Bonferroni), excludes 0. In an error, "
    f"accuracy or F1 it must also be worth {MIN_LEAD_SAMPLES} validation samples."
)


def best_row(spec: TableSpec, cells: Sequence[Cell], first: Measure) -> BestRow | None:
    """`first` is the table's first measure. Return None unless two rows can be compared."""
    if first.split in ("test", "val") and first.direction:
        measure = replace(first, split="val")
    elif own := find_measure("val/", [run for c in cells for run in c.runs], first.statistic):
        measure = own
    else:
        return None
    is_ranked = spec.options.ranks_by(first)
    means = {cell: mean for cell in cells if (mean := cell.mean(measure)) is not None}
    # A search judges a row by its EMA. A ranking goes by the figures that it shows.
    ema_means = {c: m for c in cells if not is_ranked and (m := c.mean(measure.of_ema)) is not None}
    means |= ema_means
    if len(means) < 2:
        return None
    best = min(means, key=lambda cell: measure.rank(means[cell]))
    text = f"{best.spec.column}: best" if best.spec.column else "Best"
    text += f" of {len(means)} rows by {measure.title}"
    if ema_means:
        text += ", of the EMA where there is one"
    if measure.statistic == MEDIAN:
        text += ", median of the last 10 epochs"
    text += f": {best.spec.short}, with {means[best]:.{measure.decimals}f}."
    conditions = set(differing(cell.conditions for cell in means)) - SET_BY_OVERRIDE.keys()
    if unset := [key for key in conditions if not key.startswith(DERIVED_CONDITIONS)]:
        words = sections_in_words(unset)
        text += f" The rows also differ in {words}, which their overrides do not set."
    overrides = shlex.join(spec.overrides_of(best, list(means)))
    if not is_ranked:
        return BestRow(text, overrides)

    text += " " + _on_noise(best, [cell for cell in means if cell is not best], measure)
    if any(len(c.runs) < len(spec.seeds or best.runs) for c in cells if not c.spec.is_quoted):
        text += " Some runs are missing, so the ranking may change."
    scores = best.by_seed(measure, LAST)
    kept = [r for r in best.runs if r.seed in scores and r.stored.folder.checkpoint.exists()]
    if not kept:
        return BestRow(f"{text} Its weights are not here. These overrides train it:", overrides)
    run = min(kept, key=lambda run: measure.rank(scores[run.seed]))
    weights = ["--weights", "ema"] if best.shown(measure).name.startswith("ema_") else []
    command = shlex.join(["featmix", "export", str(run.path), *weights, "--onnx"])
    return BestRow(f"{text} To export the run of {best.spec.short} that validates best:", command)


def _on_noise(best: Cell, rivals: Sequence[Cell], measure: Measure) -> str:
    """Say which of the best row's leads are more than noise."""
    if len({cell.conditions.get("data.val") for cell in (best, *rivals)}) > 1:
        return "The rows have different validation samples, which may explain their differences."
    ours, comparisons = best.by_seed(measure), math.comb(len(rivals) + 1, 2)
    if len(ours) < MIN_SEEDS_FOR_VERDICT:
        return f"With fewer than {MIN_SEEDS_FOR_VERDICT} seeds, any difference may be noise."
    samples = best.runs[0].result.val_examples
    is_counted = samples and measure.name.endswith(COUNTING_METRICS)
    least_lead = 100 * MIN_LEAD_SAMPLES / samples if is_counted else 0

    def is_beaten(rival: Cell) -> bool:
        lead = paired_difference(ours, rival.by_seed(measure), comparisons)
        if lead is None or lead.interval is None or lead.pairs < MIN_SEEDS_FOR_VERDICT:
            return False
        # A difference in the better direction has a negative rank.
        return max(map(measure.rank, lead.interval)) < 0 and abs(lead.mean) >= least_lead

    beaten = [rival.spec.short for rival in rivals if is_beaten(rival)]
    close = [rival.spec.short for rival in rivals if not is_beaten(rival)]
    if not beaten:
        return (
            f"The differences are within the noise: with {len(ours)} seeds, it is not clearly "
            "better than any other row."
        )
    if not close:
        return "It is clearly better than every other row."
    return (
        f"It is clearly better than {_listed(beaten)}. "
        f"Its lead over {_listed(close)} is within the noise."
    )


def _listed(names: Sequence[str]) -> str:
    return " and ".join(filter(None, [name_list(names[:-1]), names[-1]]))
