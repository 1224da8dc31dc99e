"""Tables for the terminal."""

import shutil
import sys
import textwrap

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from featmix.console import say
from featmix.report.layout import Grid, Sheet

NOTE_WIDTH = 100


def print_sheet(sheet: Sheet) -> None:
    say(f"\n{sheet.title}\n")
    for grid in sheet.grids:
        print_grid(grid)
    width = min(NOTE_WIDTH, shutil.get_terminal_size((NOTE_WIDTH, 0)).columns)
    for note in sheet.notes:
        say(textwrap.fill(note, width, subsequent_indent="    "))
    for best in sheet.best_rows:
        # Unwrapped, so that it can be pasted.
        say(f"\n{textwrap.fill(best.text, width)}\n\n    {best.overrides}")


def print_grid(grid: Grid) -> None:
    """A narrow terminal folds the text; a log gets whole lines. Nothing is ever cut off."""
    table = Table(box=box.HORIZONTALS, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0))
    for name, numeric in zip(grid.header, grid.numeric, strict=True):
        table.add_column(Text(name), justify="right" if numeric else "left", overflow="fold")
    for heading, lines in grid.blocks:
        if heading:
            table.add_row(Text(heading, "bold"))
        for line in lines:
            table.add_row(*map(Text, line))
        table.add_section()
    console = Console(width=None if sys.stdout.isatty() else 10_000)
    with console.capture() as drawn:
        console.print(table)
    say("\n".join(line.rstrip() for line in drawn.get().split("\n")))
