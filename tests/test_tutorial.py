"""Runs the commands of docs/tutorial.md, with one epoch for each run."""

import re
import shlex
import shutil
import statistics
import subprocess
from pathlib import Path

import pytest
import yaml

from featmix.cli.main import main
from tests.running import folders, result

PROJECT = Path(__file__).parents[1]
PAGE = (PROJECT / "docs" / "tutorial.md").read_text(encoding="utf-8")
SHORTER = ["train.epochs=1", "dataset.train_size=300"]


def blocks(language):
    return re.findall(f"```{language}\n(.*?)```", PAGE, re.DOTALL)


@pytest.mark.slow
def test_the_tutorial_leads_from_a_plugin_to_a_latex_table(tmp_path, monkeypatch, capsys):
    pytest.importorskip("optuna")
    monkeypatch.chdir(tmp_path)
    shutil.copytree(PROJECT / "examples", "examples")
    printed = ""
    for line in "".join(blocks("sh")).replace("\\\n", "").splitlines():
        if "BEST" in line:
            (best,) = re.findall(r"^Best of 6 rows by validation.*\s+(.+)", printed, re.MULTILINE)
            line = line.replace("BEST", best)
        _, *arguments = shlex.split(line)
        assert main(arguments + SHORTER * (arguments[0] == "train")) == 0, line
        printed = capsys.readouterr().out

    def settings(folder):
        return yaml.safe_load((folder / "config.yaml").read_text())["aug"]["gridmask"]

    errors = {each: result(each)["last"]["val"]["top1_error"] for each in folders("runs/search")}
    winners = [settings(each) for each in errors if errors[each] == min(errors.values())]
    assert all(settings(each) in winners for each in folders("runs/final", "gridmask"))
    tabular = Path("paper/tabular.tex").read_text(encoding="utf-8").splitlines()
    for method in ("none", "gridmask"):
        lasts = [result(each)["last"] for each in folders("runs/final", method)]
        (row,) = [line for line in tabular if method in line and "&" in line]
        assert len(lasts) == 3
        for metric in ("top1_error", "calibration_error"):
            assert f"{statistics.fmean(last[metric] for last in lasts):.1f}" in row
    if shutil.which("pdflatex"):
        Path("main.tex").write_text(*blocks("latex"), encoding="utf-8")
        subprocess.run(["pdflatex", "-halt-on-error", "main.tex"], check=True, input=b"")
