"""Tables as unrounded numbers, for CSV and W&B."""

import csv
import io
from collections.abc import Iterator, Sequence
from typing import Any

from featmix.tables.table import Cell, Table

FIELDS = (
    *("table", "row", "column", "metric", "direction", "n", "seeds", "epochs"),
    *("last_mean", "last_deviation", "best_mean", "best_deviation"),
    *("baseline", "difference", "difference_low", "difference_high", "pairs"),
    *("published", "standing", "statistic", "source", "verdict", "ours", "margin"),
    *("notes", "runs"),
)
FORMULA_STARTS = ("=", "+", "-", "@")


def records(tables: Sequence[Table]) -> list[list[Any]]:
    """A line for each cell, and a further one for each further published result."""
    return [
        list(map((_own_fields(table, cell) | published).get, FIELDS))
        for table in tables
        for cell in table.cells
        for published in list(_published_fields(cell)) or [{}]
    ]


def csv_text(lines: Sequence[list[Any]]) -> str:
    text = io.StringIO()
    csv.writer(text).writerows([FIELDS, *(map(_no_formula, line) for line in lines)])
    return text.getvalue()


def _own_fields(table: Table, cell: Cell) -> dict[str, Any]:
    fields: dict[str, Any] = {
        "table": table.title,
        "row": cell.row,
        "column": cell.column,
        "n": len(cell.runs),
        "seeds": " ".join(str(run.seed) for run in cell.runs),
        "baseline": cell.baseline and cell.baseline.row,
        "notes": " ".join(f"{tag.capitalize()}: {text}" for tag, text in cell.all_remarks()),
        "runs": " ".join(run.folder.path.name for run in cell.runs),
    }
    for epoch in ("last", "best"):
        if summary := cell.summary(epoch):
            fields[f"{epoch}_mean"], fields[f"{epoch}_deviation"], _ = summary
    for run in cell.runs[:1]:
        fields["metric"], fields["direction"] = run.metric
        fields["epochs"] = run.total_epochs
    if difference := cell.difference():
        fields["difference"], interval, fields["pairs"] = difference
        fields["difference_low"], fields["difference_high"] = interval or (None, None)
    return fields


def _published_fields(cell: Cell) -> Iterator[dict[str, Any]]:
    for result in cell.published:
        origin = {name: getattr(result, name) for name in ("standing", "statistic", "source")}
        verdict = dict(zip(("verdict", "ours", "margin"), cell.verdict(result), strict=True))
        yield {"published": float(result.printed), **origin, **verdict}


def _no_formula(value: Any) -> Any:
    """A spreadsheet takes what follows an apostrophe as text."""
    return f"'{value}" if isinstance(value, str) and value.startswith(FORMULA_STARTS) else value
