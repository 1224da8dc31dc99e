"""Prints tables, and writes them in every format."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from featmix.console import say
from featmix.errors import FeatmixError
from featmix.files import write_text
from featmix.runs.settings import WandbSettings
from featmix.runs.tracker import Tracker
from featmix.runs.wandb_run import WandbRun
from featmix.tables.latex import latex
from featmix.tables.layout import Sheet, lay_out
from featmix.tables.markdown import markdown
from featmix.tables.records import FIELDS, csv_text, records
from featmix.tables.table import Table
from featmix.tables.terminal import print_sheet


def publish(tables: Sequence[Table], folder: Path, wandb: WandbSettings | None) -> None:
    sheets, lines = [lay_out(table) for table in tables], records(tables)
    try:
        _write(tables, sheets, lines, folder)
    finally:
        # Afterwards, so that a pager that waits cannot leave the old files in place.
        for sheet in sheets:
            print_sheet(sheet)
    say(f"\nWrote {folder / 'report.html'}, and beside it table.md, table.csv and table.tex.")
    if wandb is not None and any(table.runs for table in tables):
        tracker = Tracker()
        config = {"tables": [table.title for table in tables]}
        tracker.start(WandbRun(wandb, folder, "table", config, is_final=False))
        tracker.log_table(FIELDS, lines)
        tracker.finish(0)


def _write(
    tables: Sequence[Table], sheets: Sequence[Sheet], lines: list[list[Any]], folder: Path
) -> None:
    from featmix.tables.page import page  # matplotlib is slow to import

    files = {
        "table.md": markdown(sheets),
        "table.csv": csv_text(lines),
        "table.tex": latex(sheets),
        "report.html": page(tables, sheets),
    }
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for name, text in files.items():
            write_text(folder / name, text)
    except OSError as error:
        raise FeatmixError(
            f"Cannot write to {folder} ({error.strerror}). Choose another folder with --out."
        ) from error
