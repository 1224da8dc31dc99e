"""What goes into a paper: LaTeX, and plots as PDF files."""

import base64
import re
import shutil
import subprocess
from unittest.mock import patch

import numpy as np
import pytest

from featmix.cli.main import main
from tests.report.made_up import make_runs, record, reproduce

TABLE = r"""
label: tab:main
metric: [top1_accuracy, calibration_error]
decimals: [1, 2]
seeds: [0, 1]
columns:
  R_20: {overrides: backbone=resnet20, latex: 'ResNet$_{20}$'}
  R_110: backbone=resnet110
rows:
  Plain $_$: aug=none
  Mixup: aug=mixup
  MoEx: {overrides: aug=moex, latex: '\textsc{MoEx} ($\lambda$, 5\%)'}
  Theirs: {quoted: true}
published:
  - {source: A, standing: authors, statistic: not stated, figures: {Theirs: {R_20: 1}}}
"""


@pytest.fixture(scope="module")
def out(tmp_path_factory):
    folder = tmp_path_factory.mktemp("paper")
    for depth, errors in ((20, [30, 20.01, 20]), (110, [10, 11, 12])):
        for aug, error in zip(("none", "mixup", "moex"), errors, strict=True):
            recipe = f"aug={aug} backbone=resnet{depth}"
            for run in make_runs(folder / "runs", recipe, [0] * (1 + (error != 12))):
                record(run, test__top1_error=[error], test__calibration_error=[50 - error])
    with patch("featmix.report.render.draw_plots", return_value=[]):
        assert reproduce(folder, TABLE, "--no-train") == 0
    return folder / "out"


@pytest.mark.slow
def test_the_bare_tabular(out):
    lines = (out / "tabular.tex").read_text("utf-8").replace(r" $\pm$ ", "±").splitlines()
    metrics = r"Test top-1 accuracy (\%) $\uparrow$ & Test calibration error (\%) $\downarrow$"
    assert [line for line in lines if not line.startswith("%")] == [
        r"\begin{tabular}{lrrrr}",
        r"\toprule",
        r" & \multicolumn{2}{c}{ResNet$_{20}$} & \multicolumn{2}{c}{R\_110} \\",
        r"\cmidrule(lr){2-3} \cmidrule(lr){4-5}",
        rf" & {metrics} & {metrics} \\",
        r"\midrule",
        r"Plain \$\_\$ & 70.0±0.0 & \textbf{20.00±0.00} & \textbf{90.0±0.0} & 40.00±0.00 \\",
        r"Mixup & \textbf{80.0±0.0} & 29.99±0.00 & 89.0±0.0 & 39.00±0.00 \\",
        r"\textsc{MoEx} ($\lambda$, 5\%) & \textbf{80.0±0.0} & 30.00±0.00 & 88.0, n = 1 & "
        r"\textbf{38.00, n = 1} \\",
        r"\midrule",
        r"Theirs & 1$^\dagger$ & \textendash{} &  &  \\",
        r"\bottomrule",
        r"\end{tabular}%",
    ]
    assert "% † Quoted from A: from the authors. Statistic: not stated." in lines


def test_a_table_without_runs_is_headed_by_its_statistic(tmp_path, capsys):
    assert reproduce(tmp_path, "statistic: median_of_last_10\nrows: {A: ''}", "--no-train") == 0
    printed = capsys.readouterr().out
    assert "Median of last 10" in printed and "Last epoch" not in printed


def test_the_float_has_one_label_and_only_latex_has_the_raw_text(out):
    source = (out / "table.tex").read_text("utf-8")
    assert re.findall(r"\\caption.*\n\\label\{(.*)\}", source) == ["tab:main"]
    assert r"\textsc{MoEx}" in source and r"\textbf{90.0 $\pm$ 0.0}" in source
    for name in ("table.md", "table.csv", "report.html"):
        assert "textsc" not in (out / name).read_text("utf-8")


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_both_compile(out):
    body = r"\usepackage{booktabs,graphicx}\begin{document}\input{table}\input{tabular}"
    (out / "paper.tex").write_text(rf"\documentclass{{article}}{body}\end{{document}}")
    command = ["pdflatex", "-halt-on-error", "-interaction=nonstopmode", "paper"]
    done = subprocess.run(command, cwd=out, capture_output=True, text=True, errors="replace")
    assert done.returncode == 0, done.stdout
    assert r"\newlabel{tab:main}{{1}" in (out / "paper.aux").read_text()


@pytest.mark.parametrize(
    ("latex", "words"),
    [(r'"\textbf{A}"', "single quotes"), ("5%", r"write \%"), (r"'\emph{A'", "close each")],
)
def test_raw_latex_that_would_garble_the_table_is_refused(tmp_path, capsys, latex, words):
    assert reproduce(tmp_path, f"rows:\n  A:\n    latex: {latex}", "--no-train") == 1
    assert words in capsys.readouterr().err


def test_each_baselines_rows_have_their_own_best(tmp_path):
    for depth in (20, 110):
        for aug in ("none", "moex"):
            make_runs(tmp_path, f"aug={aug} backbone.depth={depth}", [depth + (aug == "none")])
    make_runs(tmp_path, "dataset=cifar10", [7])
    with patch("featmix.report.render.draw_plots", return_value=[]):
        assert main(["report", str(tmp_path), "--decimals", "0", "--label", "t"]) == 0
    bold = re.compile(r"\\textbf\{(\d+)\}")
    assert bold.findall((tmp_path / "report/digits-tabular.tex").read_text()) == ["20", "110"]
    assert not bold.findall((tmp_path / "report/cifar10-tabular.tex").read_text())
    labels = re.findall(r"\\label\{(.*)\}", (tmp_path / "report/table.tex").read_text("utf-8"))
    assert labels == ["t-cifar10", "t-digits"]


@pytest.mark.slow
def test_a_searchs_plots_are_truetype_pdfs_and_outlast_the_next_report(tmp_path):
    for p in np.random.default_rng(0).random(4).tolist():
        (run,) = make_runs(tmp_path, f"aug=moex aug.moex.p={p}", [0])
        record(run, test__top1_error=[9, p], val__top1_error=[None, p], train__loss=[2, p])
    out = tmp_path / "report"
    assert main(["report", str(tmp_path), "--split", "val"]) == 0
    names = ["curves-top1_error", "differences-val-top1_error", "search-val-top1_error"]
    assert sorted(path.stem for path in out.glob("*.pdf")) == names
    for path in out.glob("*.pdf"):
        assert b"/FontFile2" in path.read_bytes() and b"/Type3" not in path.read_bytes()
    svgs = re.findall(r'base64,([^"]*)', (out / "report.html").read_text("utf-8"))
    texts = set(re.findall(r">([^<]*)</text>", base64.b64decode(svgs[-1]).decode()))
    axes = {"training loss", "validation top-1 error (%)", "test top-1 error (%)"}
    assert {*axes, "aug.moex.p=0.637"} <= texts

    with patch("featmix.report.render.draw_plots", return_value=[]):
        assert main(["report", str(tmp_path)]) == 0
    assert sorted(path.stem for path in out.glob("*.pdf")) == names
