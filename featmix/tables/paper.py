"""The files for a paper: each table as a bare `tabular`, and each plot as a PDF."""

from collections.abc import Sequence
from pathlib import Path

from featmix.console import say
from featmix.errors import FeatmixError
from featmix.files import replacing, write_text
from featmix.runs.settings import WandbSettings
from featmix.tables import entries
from featmix.tables.entries import Styled
from featmix.tables.latex import bare_tabular
from featmix.tables.layout import Block, Grid, method_notes
from featmix.tables.publish import publish
from featmix.tables.table import Table

# Lists these files, whose names vary, so that the next command can remove those that it outdates.
LIST_OF_FILES = ".paper-files"


def publish_with_paper_files(
    tables: Sequence[Table], folder: Path, wandb: WandbSettings | None
) -> None:
    from featmix.tables.page import drawn  # matplotlib is slow to import

    files = {table.file_name("tabular.tex"): tabular(table).encode() for table in tables}
    named = ", ".join(files)
    files |= {plot.file: plot.pdf for table in tables for plot in drawn(table)}
    try:
        _replace(folder, files)
    finally:
        publish(tables, folder, wandb)
    pdfs = ", and each plot as a PDF file" * (len(files) > len(tables))
    say(f"For a paper, there is {named}{pdfs}.")


def tabular(table: Table) -> str:
    """The rows' values alone. What its caption should say stands above it as comments."""
    columns, measures = table.by_column(), table.measures_or_none
    places = [(column, measure) for column in columns for measure in measures]
    cells = {(cell.row, cell.column): cell for cell in table.cells}
    best = {measure: entries.best_cells(table, measure) for measure in measures}
    most = entries.most_seeds(table)
    labels = {cell.row: entries.row_label(table, cell) for cell in table.cells}
    groups = entries.competing(table, max(columns.values(), key=len))
    group_of = {cell.row: number for number, group in enumerate(groups) for cell in group}
    blocks: dict[int, Block] = {}
    number = 0
    quoted = {cell.row for cell in table.cells if cell.is_quoted}
    for row in (row for row in entries.row_order(table) if row not in quoted):
        number = group_of.get(row, number)
        line: list[str] = [labels[row]]
        for column, measure in places:
            cell = cells.get((row, column))
            text = entries.spread(cell, measure, of=most) if cell else ""
            line.append(Styled(text, cell in best[measure]))
        blocks.setdefault(number, Block("", [])).lines.append(line)

    metrics = [Styled(entries.heading(measure) if measure else "") for measure in measures]
    names = [entries.column_label(table, column) for column in columns]
    spans: list[tuple[str, int]] = []
    if list(columns) == [""]:
        header = metrics
    elif len(measures) == 1:
        header, spans = names, [(metrics[0], len(names))]
    else:
        header, spans = metrics * len(names), [(name, len(metrics)) for name in names]
    remarks = [
        f"{cell.label}: {tag}. {text}" for cell in table.cells for tag, text in cell.all_remarks()
    ]
    comments = [table.title, *table.notes, *method_notes(table)[:1], *remarks]
    grid = Grid(["", *header], list(blocks.values()))
    return bare_tabular(grid, spans, list(map(entries.printable, comments)))


def _replace(folder: Path, files: dict[str, bytes]) -> None:
    listed = folder / LIST_OF_FILES
    try:
        folder.mkdir(parents=True, exist_ok=True)
        earlier = listed.read_text("utf-8").splitlines() if listed.exists() else []
        for path in folder.iterdir():
            if path.name in earlier and path.name not in files:
                path.unlink()
        write_text(listed, "\n".join(files))
        for name, content in files.items():
            with replacing(folder / name) as file:
                file.write(content)
    except OSError as error:
        raise FeatmixError(
            f"Cannot write to {folder} ({error.strerror}). Choose another folder with --out."
        ) from error
