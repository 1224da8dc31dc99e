"""Laid-out tables for the terminal, and as Markdown, HTML and LaTeX. Users' text stays text."""

import base64
import html
import re
import shutil
import sys
import textwrap
import unicodedata
from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise

import rich.table
from rich import box
from rich.console import Console
from rich.text import Text

from featmix.console import say
from featmix.report.layout import Grid, PaperSheet, Sheet, Styled
from featmix.report.plots import Plot

NOTE_WIDTH = 100
# An underscore within a word, and brackets that make no link, are already plain text.
MARKUP = re.compile(r"[\\`*<>|&~$]|(?<![^\W_])_|_(?![^\W_])|\](?=[(\[:])|^[#+-]|#$")
CSS = """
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
LINES_PER_PAGE = 36
LATEX_SIGNS = {
    **{sign: f"\\{sign}" for sign in "&%$#_{}"},
    # After a line's \\ these two would be read as its options.
    **{sign: f"{{{sign}}}" for sign in "[*"},
    **{"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"},
    **{"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "–": r"\textendash{}"},
    **{"±": r"$\pm$", "−": "$-$", "×": r"$\times$", "≤": r"$\le$", "≥": r"$\ge$", "∞": r"$\infty$"},
    **{"≈": r"$\approx$", "≠": r"$\ne$", "√": r"$\surd$"},
    **{"↓": r"$\downarrow$", "↑": r"$\uparrow$", "†": r"$^\dagger$"},
    **{
        letter: f"$\\{name if letter.islower() else name.capitalize()}$"
        for letter in "αβγδεζηθικλμνξπρστυφχψωΓΔΘΛΞΠΣΦΨΩ"
        for name in [unicodedata.name(letter).split()[-1].lower().replace("lamda", "lambda")]
    },
}


def print_sheet(sheet: Sheet) -> None:
    say(f"\n{sheet.title}\n")
    for grid in sheet.grids:
        print_grid(grid)
    width = min(NOTE_WIDTH, shutil.get_terminal_size((NOTE_WIDTH, 0)).columns)
    for note in sheet.notes:
        say(textwrap.fill(note, width, subsequent_indent="    "))
    for best in sheet.best_rows:
        # The line to paste is not wrapped.
        say(f"\n{textwrap.fill(best.text, width)}\n\n    {best.to_paste}")


def print_grid(grid: Grid) -> None:
    """A narrow terminal folds the text; a log gets whole lines. Nothing is ever cut off."""
    table = rich.table.Table(
        box=box.HORIZONTALS, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0)
    )
    for name, numeric in zip(grid.header, grid.numeric, strict=True):
        table.add_column(Text(name), justify="right" if numeric else "left", overflow="fold")
    for heading, lines in grid.groups:
        if heading:
            table.add_row(Text(heading, "bold"))
        for line in lines:
            table.add_row(*map(Text, line))
        table.add_section()
    console = Console(width=None if sys.stdout.isatty() else 10_000)
    with console.capture() as drawn:
        console.print(table)
    say("\n".join(line.rstrip() for line in drawn.get().split("\n")))


def markdown(sheets: Sequence[Sheet]) -> str:
    parts = []
    for sheet in sheets:
        parts += [
            f"### {_markdown_text(sheet.title)}",
            *("\n".join(_markdown_grid(g)) for g in sheet.grids),
        ]
        parts += ["\n".join(f"- {_markdown_text(note)}" for note in sheet.notes)]
        for best in sheet.best_rows:
            parts += [_markdown_text(best.text), f"    {best.to_paste}"]
    return "\n\n".join(parts).rstrip() + "\n"


def _markdown_grid(grid: Grid) -> Iterator[str]:
    yield _markdown_line(list(map(_markdown_text, grid.header)))
    yield _markdown_line(["--:" if numeric else ":--" for numeric in grid.numeric])
    for heading, lines in grid.groups:
        if heading:
            yield _markdown_line([f"**{_markdown_text(heading)}**", *[""] * (len(grid.header) - 1)])
        yield from (_markdown_line(list(map(_markdown_text, line))) for line in lines)


def _markdown_line(texts: list[str]) -> str:
    return f"| {' | '.join(texts)} |"


def _markdown_text(text: str) -> str:
    return MARKUP.sub(r"\\\g<0>", text)


def html_page(title: str, sheets: Sequence[Sheet], plots: Sequence[Sequence[Plot]]) -> str:
    """Return one file with no script and nothing to fetch. `plots` has a list for each sheet."""
    lines = [
        '<!doctype html>\n<html lang="en">\n<meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f"<title>{html.escape(title)}</title>",
        f"<style>{CSS}</style>",
    ]
    for sheet, own_plots in zip(sheets, plots, strict=True):
        lines.append(f"<h1>{html.escape(sheet.title)}</h1>")
        lines += [line for grid in sheet.grids for line in _html_grid(grid)]
        notes = (f"<li>{html.escape(note)}</li>" for note in sheet.notes)
        lines += ['<ul class="notes">', *notes, "</ul>"]
        for text, to_paste in sheet.best_rows:
            lines += [f"<p>{html.escape(text)}</p>", f"<pre>{html.escape(to_paste)}</pre>"]
        for plot in own_plots:
            caption, svg = html.escape(plot.caption), base64.b64encode(plot.svg).decode()
            lines.append(f'<figure><img alt="{caption}" src="data:image/svg+xml;base64,{svg}">')
            lines.append(f"<figcaption>{caption} <code>{plot.file}</code></figcaption></figure>")
    return "\n".join(lines) + "\n</html>\n"


def _html_grid(grid: Grid) -> Iterator[str]:
    def line(tag: str, texts: list[str]) -> str:
        fields = []
        for text, is_number in zip(texts, grid.numeric, strict=True):
            classes = ["number"] if is_number else []
            if isinstance(text, Styled) and text.is_bold:
                classes.append("best")
            attribute = f' class="{" ".join(classes)}"' if classes else ""
            fields.append(f"<{tag}{attribute}>{html.escape(text)}</{tag}>")
        return f"<tr>{''.join(fields)}</tr>"

    yield f'<div class="grid"><table><thead>{line("th", grid.header)}</thead>'
    for heading, lines in grid.groups:
        yield "<tbody>"
        if heading:
            yield f'<tr><th colspan="{len(grid.header)}">{html.escape(heading)}</th></tr>'
        yield from (line("td", texts) for texts in lines)
        yield "</tbody>"
    yield "</table></div>"


def latex(sheets: Sequence[Sheet]) -> str:
    lines = [r"% Needs \usepackage{booktabs,graphicx}"]
    for sheet in sheets:
        pages = [page for grid in sheet.grids for page in _tabulars(grid)]
        for number, tabular in enumerate(pages):
            caption = _latex_text(sheet.title) + (" (continued)" if number else "")
            lines += ["", r"\begin{table}[htbp]", r"\centering\small", rf"\caption{{{caption}}}"]
            lines += [rf"\label{{{sheet.label}}}"] if sheet.label and not number else []
            lines += [r"\smallskip\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%"]
            lines += tabular
            if number == len(pages) - 1:
                lines += [r"\par\smallskip\raggedright\scriptsize"]
                lines += [rf"{_latex_text(note)}\par" for note in sheet.notes]
            lines += [r"\end{table}"]
            lines += [r"\clearpage"] if len(tabular) > LINES_PER_PAGE else []
    return "\n".join(lines) + "\n"


def bare_tabular(sheet: PaperSheet) -> str:
    grid, spans, comments = sheet
    lines = [r"% Needs \usepackage{booktabs}", *(f"% {comment}" for comment in comments)]
    lines += [rf"\begin{{tabular}}{{l{'r' * (len(grid.header) - 1)}}}", r"\toprule"]
    if spans:
        above = (rf"\multicolumn{{{count}}}{{c}}{{{_latex_text(text)}}}" for text, count in spans)
        ends = list(accumulate((count for _, count in spans), initial=1))
        lines += [rf" & {' & '.join(above)} \\"]
        lines += [" ".join(rf"\cmidrule(lr){{{start + 1}-{end}}}" for start, end in pairwise(ends))]
    lines += [_latex_line(grid.header)]
    for group in grid.groups:
        lines += [r"\midrule", *map(_latex_line, group.lines)]
    # The % keeps \input from adding a space, which \resizebox would count.
    return "\n".join([*lines, r"\bottomrule", r"\end{tabular}%"]) + "\n"


def _tabulars(grid: Grid) -> Iterator[list[str]]:
    """A float cannot break across pages, so a long grid becomes several."""
    pages: list[list[str]] = [[]]
    heading = ""
    for group in grid.groups:
        heading = group.heading or heading
        for number, line in enumerate(group.lines):
            if len(pages[-1]) >= LINES_PER_PAGE:
                pages.append([])
            if not pages[-1]:
                pages[-1] += _latex_opening(heading, len(line))
            elif number == 0:
                pages[-1] += _latex_opening(group.heading, len(line))
            pages[-1].append(_latex_line(line))
    alignment = "".join("r" if numeric else "l" for numeric in grid.numeric)
    head = [rf"\begin{{tabular}}{{{alignment}}}", r"\toprule", _latex_line(grid.header)]
    for page in pages:
        yield [*head, *page, r"\bottomrule", r"\end{tabular}}"]


def _latex_opening(heading: str, columns: int) -> list[str]:
    title = rf"\multicolumn{{{columns}}}{{l}}{{\textbf{{{_latex_text(heading)}}}}} \\"
    return [r"\midrule", title] if heading else [r"\midrule"]


def _latex_line(texts: list[str]) -> str:
    return " & ".join(map(_latex_text, texts)) + r" \\"


def _latex_text(text: str) -> str:
    if isinstance(text, Styled) and text.latex:
        return "{}" + text.latex if text.latex.startswith(("[", "*")) else text.latex
    escaped = "".join(LATEX_SIGNS.get(sign, sign) for sign in text)
    escaped = re.sub(r"-(?=-)", "-{}", escaped)  # Two hyphens would join into a dash.
    return rf"\textbf{{{escaped}}}" if isinstance(text, Styled) and text.is_bold else escaped
