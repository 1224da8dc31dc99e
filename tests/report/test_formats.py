"""Users' text stays text in every format."""

import base64
import html
import json
import re
import shutil
import subprocess
from xml.etree import ElementTree

import pytest
from markdown_it import MarkdownIt

from featmix.report.formats import latex
from featmix.report.layout import Grid, RowGroup, Sheet
from tests.report.made_up import make_runs, read_csv, reproduce

LABELS = ["=1+1", "a_b & c", "<b>", "[bold]x[/] | `y` [a](b)", "_$\\λ^2$ ~ {5%} #1 -- ≈", "*@é*"]


@pytest.fixture(scope="module")
def out(tmp_path_factory):
    folder = tmp_path_factory.mktemp("formats")
    rows = {label: f"optim.lr={number}" for number, label in enumerate(LABELS, 1)}
    for number, overrides in enumerate(rows.values()):
        make_runs(folder / "runs", overrides, [20 - number, 21 - 2 * number])
    table = {"title": "<i>&", "factors": "$x_", "rows": rows, "notes": LABELS}
    assert reproduce(folder, json.dumps(table), "--no-train") == 0
    return folder / "out"


def first_column(page):
    return [html.unescape(text) for text in re.findall(r"<tr>\s*<td[^>]*>([^<]*)</td>", page)]


@pytest.mark.slow
def test_csv(out):
    lines = read_csv(out)
    assert [line["row"] for line in lines] == ["'=1+1", *LABELS[1:]]
    assert lines[1]["difference"] == "-1.5"


def test_markdown(out):
    page = MarkdownIt("gfm-like", {"linkify": False}).render((out / "table.md").read_text("utf-8"))
    assert first_column(page) == LABELS
    assert list(map(html.unescape, re.findall(r"<li>([^<]*)</li>", page)))[:-1] == LABELS


def test_html_needs_no_other_file_and_its_plots_carry_the_labels(out):
    page = (out / "report.html").read_text("utf-8")
    assert first_column(page) == LABELS
    assert not re.search(r'<(b|i|script|link)\b|(src|href)="(?!data:)', page)
    line, differences, curves = (
        {text.text for text in ElementTree.fromstring(base64.b64decode(svg)).iterfind(".//{*}text")}
        for svg in re.findall(r'base64,([^"]*)', page)
    )
    assert {"$x_", *LABELS} <= line and set(LABELS[1:]) <= differences and set(LABELS) <= curves


def test_latex(out):
    source = (out / "table.tex").read_text("utf-8")
    assert "\na\\_b \\& c & 2 of 3 & 19.00 $\\pm$ 0.00 &" in source
    assert r"\_\$\textbackslash{}$\lambda$\textasciicircum{}2\$" in source
    assert "\n{[}bold]x" in source and "\n\\textless{}b\\textgreater{} &" in source


def test_a_continued_float_repeats_its_columns_heading():
    lines = [[f"row{number}", "1"] for number in range(50)]
    grid = Grid(["", "n"], [RowGroup("CUB", lines[:20]), RowGroup("", lines[20:])])
    _, *floats = latex([Sheet("Long", [grid], [])]).split(r"\begin{table}")
    assert [each.count("CUB") for each in floats] == [1, 1]
    assert re.findall(r"row\d+", "".join(floats)) == [label for label, _ in lines]


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_latex_compiles(out):
    body = r"\usepackage{booktabs,graphicx}\begin{document}\input{table}\end{document}"
    (out / "paper.tex").write_text(r"\documentclass{article}" + body)
    command = ["pdflatex", "-halt-on-error", "-interaction=nonstopmode", "paper"]
    done = subprocess.run(command, cwd=out, capture_output=True, text=True, errors="replace")
    assert done.returncode == 0, done.stdout


@pytest.mark.slow
def test_control_characters_are_shown_as_escapes(tmp_path):
    for lr in (1, 2):
        make_runs(tmp_path / "runs", f"optim.lr={lr}", [20, 21 + lr])
    table = {"factors": "f\x01", "rows": {"a\x07b": "optim.lr=1", "\x1b[2Jc\ufffe": "optim.lr=2"}}
    assert reproduce(tmp_path, json.dumps(table), "--no-train") == 0
    page, shown = (tmp_path / "out/report.html").read_text("utf-8"), [r"a\x07b", r"\x1b[2Jc\ufffe"]
    assert first_column(page) == shown
    for svg in re.findall(r'base64,([^"]*)', page):
        assert shown[1] in ElementTree.fromstring(base64.b64decode(svg)).itertext()
