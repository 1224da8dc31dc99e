"""Tables as unrounded numbers, for CSV and W&B."""

import csv
import io
from collections.abc import Iterator, Sequence
from typing import Any

from featmix.report.measures import BEST, LAST, MEDIAN, Measure
from featmix.report.table import Cell, Table

FIELDS = (
    *("table", "row", "column", "metric", "direction", "n", "seeds", "epochs"),
    *("last_mean", "last_deviation", "best_mean", "best_deviation"),
    *("baseline", "difference", "difference_low", "difference_high", "pairs"),
    *("published", "standing", "statistic", "source", "verdict", "ours", "margin"),
    *("notes", "runs"),
    *("split", f"{MEDIAN}_mean", f"{MEDIAN}_deviation", "difference_of"),
)
FORMULA_STARTS = ("=", "+", "-", "@")


def records(tables: Sequence[Table]) -> list[list[Any]]:
    """A line for each cell and metric, and a further one for each further published result."""
    lines = []
    for table in tables:
        for cell in table.cells:
            own = _own_fields(table, cell)
            for measure in table.measures_or_none:
                fields = own | (_measured(cell, measure) if measure and cell.runs else {})
                published = list(_published_fields(cell, measure))
                lines += [list(map((fields | each).get, FIELDS)) for each in published or [{}]]
    return lines


def csv_text(lines: Sequence[list[Any]]) -> str:
    text = io.StringIO()
    csv.writer(text).writerows([FIELDS, *(map(_no_formula, line) for line in lines)])
    return text.getvalue()


def _own_fields(table: Table, cell: Cell) -> dict[str, Any]:
    return {
        "table": table.title,
        "row": cell.row,
        "column": cell.column,
        "n": 0,
        "seeds": "",
        "epochs": cell.runs[0].total_epochs if cell.runs else None,
        "baseline": cell.baseline and cell.baseline.row,
        "notes": " ".join(f"{tag.capitalize()}: {text}" for tag, text in cell.all_remarks()),
        "runs": " ".join(run.folder.path.name for run in cell.runs),
    }


def _measured(cell: Cell, measure: Measure) -> dict[str, Any]:
    seeds = cell.by_seed(measure)
    fields: dict[str, Any] = {
        "metric": measure.name,
        "direction": measure.direction,
        "split": measure.split,
        "n": len(seeds),
        "seeds": " ".join(map(str, seeds)),
    }
    for statistic in {LAST, BEST, measure.statistic}:
        if summary := cell.summary(measure, statistic):
            fields[f"{statistic}_mean"], fields[f"{statistic}_deviation"], _ = summary
    if difference := cell.difference(measure):
        fields["difference_of"] = measure.statistic
        fields["difference"], interval, fields["pairs"] = difference
        fields["difference_low"], fields["difference_high"] = interval or (None, None)
    return fields


def _published_fields(cell: Cell, measure: Measure | None) -> Iterator[dict[str, Any]]:
    for result in (result for result in cell.published if result.measure == measure):
        origin = {name: getattr(result, name) for name in ("standing", "statistic", "source")}
        verdict = dict(zip(("verdict", "ours", "margin"), cell.verdict(result), strict=True))
        yield {"published": float(result.printed), **origin, **verdict}


def _no_formula(value: Any) -> Any:
    """A spreadsheet takes what follows an apostrophe as text."""
    return f"'{value}" if isinstance(value, str) and value.startswith(FORMULA_STARTS) else value
