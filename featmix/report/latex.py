"""Tables as LaTeX floats with booktabs rules."""

import re
import unicodedata
from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise

from featmix.report.entries import Styled
from featmix.report.layout import Grid, Sheet

LINES_A_PAGE = 36
SIGNS = {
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


def latex(sheets: Sequence[Sheet]) -> str:
    lines = [r"% Needs \usepackage{booktabs,graphicx}"]
    for sheet in sheets:
        pages = [page for grid in sheet.grids for page in _tabulars(grid)]
        for number, tabular in enumerate(pages):
            caption = _escape(sheet.title) + (" (continued)" if number else "")
            lines += ["", r"\begin{table}[htbp]", r"\centering\small", rf"\caption{{{caption}}}"]
            lines += [rf"\label{{{sheet.label}}}"] if sheet.label and not number else []
            lines += [r"\smallskip\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%"]
            lines += tabular
            if number == len(pages) - 1:
                lines += [r"\par\smallskip\raggedright\scriptsize"]
                lines += [rf"{_escape(note)}\par" for note in sheet.notes]
            lines += [r"\end{table}", *[r"\clearpage"] * (len(tabular) > LINES_A_PAGE)]
    return "\n".join(lines) + "\n"


def bare_tabular(grid: Grid, spans: Sequence[tuple[str, int]], comments: Sequence[str]) -> str:
    """A `tabular` alone. `spans` are headings above the header's, each with its columns' count."""
    lines = [r"% Needs \usepackage{booktabs}", *(f"% {comment}" for comment in comments)]
    lines += [rf"\begin{{tabular}}{{l{'r' * (len(grid.header) - 1)}}}", r"\toprule"]
    if spans:
        above = (rf"\multicolumn{{{count}}}{{c}}{{{_escape(text)}}}" for text, count in spans)
        ends = list(accumulate((count for _, count in spans), initial=1))
        lines += [rf" & {' & '.join(above)} \\"]
        lines += [" ".join(rf"\cmidrule(lr){{{start + 1}-{end}}}" for start, end in pairwise(ends))]
    lines += [_line(grid.header)]
    for block in grid.blocks:
        lines += [r"\midrule", *map(_line, block.lines)]
    # The % keeps \input from adding a space, which \resizebox would count.
    return "\n".join([*lines, r"\bottomrule", r"\end{tabular}%"]) + "\n"


def _tabulars(grid: Grid) -> Iterator[list[str]]:
    """A float cannot break across pages, so a long grid becomes several."""
    pages: list[list[str]] = [[]]
    heading = ""
    for block in grid.blocks:
        heading = block.heading or heading
        for number, line in enumerate(block.lines):
            if len(pages[-1]) >= LINES_A_PAGE:
                pages.append([])
            if not pages[-1]:
                pages[-1] += _opening(heading, len(line))
            elif number == 0:
                pages[-1] += _opening(block.heading, len(line))
            pages[-1].append(_line(line))
    alignment = "".join("r" if numeric else "l" for numeric in grid.numeric)
    head = [rf"\begin{{tabular}}{{{alignment}}}", r"\toprule", _line(grid.header)]
    for page in pages:
        yield [*head, *page, r"\bottomrule", r"\end{tabular}}"]


def _opening(heading: str, columns: int) -> list[str]:
    title = rf"\multicolumn{{{columns}}}{{l}}{{\textbf{{{_escape(heading)}}}}} \\"
    return [r"\midrule", title] if heading else [r"\midrule"]


def _line(texts: list[str]) -> str:
    return " & ".join(map(_escape, texts)) + r" \\"


def _escape(text: str) -> str:
    if isinstance(text, Styled) and text.latex:
        return "{}" * text.latex.startswith(("[", "*")) + text.latex
    escaped = "".join(SIGNS.get(sign, sign) for sign in text)
    escaped = re.sub(r"-(?=-)", "-{}", escaped)  # two hyphens would join into a dash
    return rf"\textbf{{{escaped}}}" if isinstance(text, Styled) and text.is_bold else escaped
