"""Prints tables, writes them in every format, and logs them to W&B."""

import csv
import io
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from featmix.console import say
from featmix.errors import FeatmixError
from featmix.files import writing_outputs
from featmix.report.formats import bare_tabular, html_page, latex, markdown, print_sheet
from featmix.report.layout import Sheet, lay_out, lay_out_for_paper
from featmix.report.measures import BEST, LAST, MEDIAN, Measure
from featmix.report.plots import draw_plots
from featmix.report.table import Cell, Table
from featmix.runs.settings import WandbSettings
from featmix.runs.tracker import Tracker, WandbRun

# The columns of table.csv and of the W&B table.
FIELDS = (
    *("table", "row", "column", "metric", "direction", "n", "seeds", "epochs"),
    *("last_mean", "last_deviation", "best_mean", "best_deviation"),
    *("baseline", "difference", "difference_low", "difference_high", "pairs"),
    *("published", "standing", "statistic", "source", "verdict", "ours", "margin"),
    *("notes", "runs"),
    *("split", f"{MEDIAN}_mean", f"{MEDIAN}_deviation", "difference_of"),
    *("cost", "cost_low", "cost_high", "cost_note"),
)
FORMULA_STARTS = ("=", "+", "-", "@")


def render(
    tables: Sequence[Table], out: Path | None, default_out: Path, wandb: WandbSettings | None
) -> None:
    folder = out.expanduser() if out else default_out
    sheets, records = [lay_out(table) for table in tables], list(_records(tables))
    try:
        files = _files(tables, sheets, records)
        with writing_outputs(folder, is_own=out is None) as scratch:
            for name, content in files.items():
                (scratch / name).write_bytes(content)
    except OSError as error:
        raise FeatmixError(
            f"Cannot write to {folder} ({error.strerror}). Choose another folder with --out."
        ) from error
    finally:
        # Printing comes last, so that a pager that waits cannot leave the old files in place.
        for sheet in sheets:
            print_sheet(sheet)
    say(f"\nWrote {folder / 'report.html'}, and beside it table.md, table.csv and table.tex.")
    tabulars = ", ".join(name for name in files if name.endswith("tabular.tex"))
    pdfs = ", and each plot as a PDF file" if any(name.endswith(".pdf") for name in files) else ""
    say(f"For a paper, there is {tabulars}{pdfs}.")
    if wandb is not None and any(table.runs for table in tables):
        tracker = Tracker()
        config = {"tables": [table.spec.title for table in tables]}
        tracker.start(WandbRun(wandb, folder, "table", config, is_final=False))
        tracker.log_table(FIELDS, records)
        tracker.finish(0)


def _files(
    tables: Sequence[Table], sheets: Sequence[Sheet], records: list[list[Any]]
) -> dict[str, bytes]:
    plots = [draw_plots(table) for table in tables]
    texts = {
        "table.md": markdown(sheets),
        "table.csv": _csv(records),
        "table.tex": latex(sheets),
        "report.html": html_page("; ".join(table.spec.title for table in tables), sheets, plots),
    }
    for table in tables:
        texts[f"{table.prefix}tabular.tex"] = bare_tabular(lay_out_for_paper(table))
    pdfs = {plot.file: plot.pdf for own in plots for plot in own}
    return {name: text.encode() for name, text in texts.items()} | pdfs


def _csv(records: Sequence[list[Any]]) -> str:
    text = io.StringIO()
    csv.writer(text).writerows([FIELDS, *(map(_no_formula, record) for record in records)])
    return text.getvalue()


def _records(tables: Sequence[Table]) -> Iterator[list[Any]]:
    """Yield the unrounded numbers of each cell and metric, once for each published result."""
    for table in tables:
        for cell in table.cells:
            own = {
                "table": table.spec.title,
                "row": cell.spec.row,
                "column": cell.spec.column,
                "n": 0,
                "seeds": "",
                "epochs": cell.runs[0].total_epochs if cell.runs else None,
                "baseline": cell.baseline and cell.baseline.spec.row,
                "notes": " ".join(map(str, cell.remarks)),
                "runs": " ".join(run.path.name for run in cell.runs),
            }
            if cost := table.costs.get(cell):
                own["cost_note"] = cost.why_blank
                if cost.ratios:
                    own["cost"], own["cost_low"], own["cost_high"] = cost.figures
            for measure in table.measures_or_none:
                fields = own | (_measured(cell, measure) if measure and cell.runs else {})
                for published in list(_published_fields(cell, measure)) or [{}]:
                    yield list(map((fields | published).get, FIELDS))


def _measured(cell: Cell, measure: Measure) -> dict[str, Any]:
    seeds = cell.by_seed(measure)
    fields: dict[str, Any] = {
        "metric": cell.shown(measure).name,
        "direction": measure.direction,
        "split": cell.shown(measure).split,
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
