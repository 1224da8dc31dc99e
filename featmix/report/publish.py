"""Prints tables, and writes them in every format."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from featmix.console import say
from featmix.errors import FeatmixError
from featmix.files import writing_outputs
from featmix.report.latex import latex
from featmix.report.layout import Sheet, lay_out
from featmix.report.markdown import markdown
from featmix.report.paper import tabular
from featmix.report.records import FIELDS, csv_text, records
from featmix.report.table import Table
from featmix.report.terminal import print_sheet
from featmix.runs.settings import WandbSettings
from featmix.runs.tracker import Tracker, WandbRun


def publish(
    tables: Sequence[Table], out: Path | None, default_out: Path, wandb: WandbSettings | None
) -> None:
    folder = out.expanduser() if out else default_out
    sheets, lines = [lay_out(table) for table in tables], records(tables)
    try:
        has_plots = _write(tables, sheets, lines, folder, is_own=out is None)
    finally:
        # Afterwards, so that a pager that waits cannot leave the old files in place.
        for sheet in sheets:
            print_sheet(sheet)
    say(f"\nWrote {folder / 'report.html'}, and beside it table.md, table.csv and table.tex.")
    tabulars = ", ".join(table.file_name("tabular.tex") for table in tables)
    say(f"For a paper, there is {tabulars}{', and each plot as a PDF file' if has_plots else ''}.")
    if wandb is not None and any(table.runs for table in tables):
        tracker = Tracker()
        config = {"tables": [table.title for table in tables]}
        tracker.start(WandbRun(wandb, folder, "table", config, is_final=False))
        tracker.log_table(FIELDS, lines)
        tracker.finish(0)


def _write(
    tables: Sequence[Table],
    sheets: Sequence[Sheet],
    lines: list[list[Any]],
    folder: Path,
    is_own: bool,
) -> bool:
    """Returns whether there are plots."""
    from featmix.report.page import drawn, page  # matplotlib is slow to import

    files = {
        "table.md": markdown(sheets),
        "table.csv": csv_text(lines),
        "table.tex": latex(sheets),
        "report.html": page(tables, sheets),
    }
    files |= {table.file_name("tabular.tex"): tabular(table) for table in tables}
    plots = {plot.file: plot.pdf for table in tables for plot in drawn(table)}
    try:
        with writing_outputs(folder, is_own=is_own) as scratch:
            for name, text in files.items():
                (scratch / name).write_bytes(text.encode())
            for name, pdf in plots.items():
                (scratch / name).write_bytes(pdf)
    except OSError as error:
        raise FeatmixError(
            f"Cannot write to {folder} ({error.strerror}). Choose another folder with --out."
        ) from error
    return bool(plots)
