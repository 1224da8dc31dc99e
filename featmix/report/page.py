"""The HTML report: one file, with no script and nothing to fetch."""

import base64
from collections.abc import Iterator, Sequence
from functools import lru_cache
from html import escape

from featmix.report.entries import Styled
from featmix.report.layout import Grid, Sheet
from featmix.report.plots import Plot, plots
from featmix.report.table import Table

STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; color: #1b1f24; background: white;
       max-width: 78rem; margin: 2rem auto; padding: 0 1rem }
h1 { font-size: 1.3rem; margin: 2rem 0 1rem }
.grid { overflow: auto; max-height: 85vh; margin: 1.2rem 0; width: fit-content; max-width: 100% }
table { border-spacing: 0; font-variant-numeric: tabular-nums; border-bottom: 2px solid }
th, td { padding: .22rem .7rem; text-align: left; vertical-align: top }
thead th { position: sticky; top: 0; background: white; border-top: 2px solid;
           border-bottom: 1px solid; vertical-align: bottom }
tbody + tbody tr:first-child > * { border-top: 1px solid #c4c9cf }
tbody tr:hover { background: #eef3f8 }
td:first-child { min-width: 9rem }
.number { text-align: right }
td.number { white-space: nowrap }
.best { font-weight: 700 }
pre { background: #eef3f8; padding: .6rem; white-space: pre-wrap; user-select: all }
.notes, figcaption { color: #4b535c; font-size: .86rem; max-width: 60rem }
.notes { list-style: none; padding: 0; overflow-wrap: anywhere }
.notes li { margin: .25rem 0 }
figure { margin: 2rem 0 }
img { max-width: 100% }
@media print { .grid { max-height: none } }
"""


@lru_cache(maxsize=16)
def drawn(table: Table) -> list[Plot]:
    """A table's plots, drawn once for the page and for the PDF files."""
    return plots(table)


def page(tables: Sequence[Table], sheets: Sequence[Sheet]) -> str:
    lines = [
        '<!doctype html>\n<html lang="en">\n<meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f"<title>{escape('; '.join(table.title for table in tables))}</title>",
        f"<style>{STYLE}</style>",
    ]
    for table, sheet in zip(tables, sheets, strict=True):
        lines += [f"<h1>{escape(sheet.title)}</h1>", *(x for g in sheet.grids for x in _grid(g))]
        lines += ['<ul class="notes">', *(f"<li>{escape(n)}</li>" for n in sheet.notes), "</ul>"]
        for best in sheet.best_rows:
            lines += [f"<p>{escape(best.text)}</p>", f"<pre>{escape(best.overrides)}</pre>"]
        for file, caption, svg, _ in drawn(table):
            source = f"data:image/svg+xml;base64,{base64.b64encode(svg).decode()}"
            lines += [f'<figure><img alt="{escape(caption)}" src="{source}">']
            lines += [f"<figcaption>{escape(caption)} <code>{file}</code></figcaption></figure>"]
    return "\n".join(lines) + "\n</html>\n"


def _grid(grid: Grid) -> Iterator[str]:
    def line(tag: str, texts: list[str]) -> str:
        fields = []
        for text, is_number in zip(texts, grid.numeric, strict=True):
            classes = ["number"] * is_number + ["best"] * (
                isinstance(text, Styled) and text.is_bold
            )
            attribute = f' class="{" ".join(classes)}"' if classes else ""
            fields.append(f"<{tag}{attribute}>{escape(text)}</{tag}>")
        return f"<tr>{''.join(fields)}</tr>"

    yield f'<div class="grid"><table><thead>{line("th", grid.header)}</thead>'
    for heading, lines in grid.blocks:
        yield "<tbody>"
        if heading:
            yield f'<tr><th colspan="{len(grid.header)}">{escape(heading)}</th></tr>'
        yield from (line("td", texts) for texts in lines)
        yield "</tbody>"
    yield "</table></div>"
