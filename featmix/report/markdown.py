"""Tables as GitHub's Markdown."""

import re
from collections.abc import Iterator, Sequence

from featmix.report.layout import Grid, Sheet

# An underscore within a word, and brackets that make no link, are already plain text.
MARKUP = re.compile(r"[\\`*<>|&~$]|(?<![^\W_])_|_(?![^\W_])|\](?=[(\[:])|^[#+-]|#$")


def markdown(sheets: Sequence[Sheet]) -> str:
    parts = []
    for sheet in sheets:
        parts += [f"### {_escape(sheet.title)}", *("\n".join(_grid(g)) for g in sheet.grids)]
        parts += ["\n".join(f"- {_escape(note)}" for note in sheet.notes)]
        for best in sheet.best_rows:
            parts += [_escape(best.text), f"    {best.overrides}"]
    return "\n\n".join(parts).rstrip() + "\n"


def _grid(grid: Grid) -> Iterator[str]:
    yield _line(list(map(_escape, grid.header)))
    yield _line(["--:" if numeric else ":--" for numeric in grid.numeric])
    for heading, lines in grid.blocks:
        if heading:
            yield _line([f"**{_escape(heading)}**", *[""] * (len(grid.header) - 1)])
        yield from (_line(list(map(_escape, line))) for line in lines)


def _line(texts: list[str]) -> str:
    return f"| {' | '.join(texts)} |"


def _escape(text: str) -> str:
    return MARKUP.sub(r"\\\g<0>", text)
