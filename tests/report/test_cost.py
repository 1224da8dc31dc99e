"""The column of cost, from made-up times."""

import shutil
from unittest.mock import patch

import pytest

from featmix.cli.main import main
from featmix.report.fill import fill
from featmix.report.infer import infer_specs
from featmix.report.options import TableOptions
from featmix.report.results import read_runs
from featmix.runs.folder import RunFolder
from tests.report.made_up import make_runs, read_csv

MACHINE = {"device": "x86_64 CPU, 2 threads", "versions": {"torch": "2.9"}, "setup": {"workers": 0}}


@pytest.fixture(autouse=True)
def no_plots():
    with patch("featmix.report.render.draw_plots", return_value=[]):
        yield


def timed(root, aug, seconds, machine=(), **facts):
    folders = make_runs(root, f"aug={aug}", [10] * len(seconds), **facts)
    for folder, own in zip(folders, seconds, strict=True):
        result = folder.read_result()
        provenance = result["provenance"] | MACHINE | dict(machine)
        folder.write_result(result | {"seconds": own, "provenance": provenance})


def report(root, *options):
    """The last row of table.csv, and table.md."""
    assert main(["report", str(root), *options]) == 0
    return read_csv(root / "report")[-1], (root / "report/table.md").read_text("utf-8")


def test_every_format_has_the_ratio_and_its_range(tmp_path, capsys):
    timed(tmp_path, "none", [100, 200, 100])
    timed(tmp_path, "mixup", [111, 246, 138, 9999])
    line, _ = report(tmp_path)
    figures = [float(line[key]) for key in ("cost", "cost_low", "cost_high")]
    assert figures == pytest.approx([1.23, 1.11, 1.38])
    assert "1.2× (1.1–1.4)" in capsys.readouterr().out
    for name in ("table.md", "report.html", "table.tex", "tabular.tex"):
        text = (tmp_path / "report" / name).read_text("utf-8")
        assert "1.2× (1.1–1.4)" in text.replace(r"$\times$", "×").replace(r"\textendash{}", "–")
    assert "Cost" not in report(tmp_path, "--no-cost")[1]
    runs, _ = read_runs(tmp_path)
    (shipped,) = fill(infer_specs(runs, [], TableOptions()), runs, are_shipped=True)
    assert not shipped.costs


def test_a_stage_counts(tmp_path):
    timed(tmp_path, "none", [100])
    timed(tmp_path, "attribute_mix", [120], identity={"stages": {"mining": "0123456789"}})
    (mining := RunFolder(tmp_path / "digits-mining-s0-0123456789")).path.mkdir()
    facts = {"kind": "mining", "hash": "0123456789", "seconds": 80}
    mining.write_result(facts | {"provenance": MACHINE | {"identity": {}}})
    line, text = report(tmp_path)
    assert float(line["cost"]) == 2 and "≈2.0×" in text
    shutil.rmtree(mining.path)
    line, _ = report(tmp_path)
    assert not line["cost"] and "mining" in line["cost_note"]


@pytest.mark.parametrize(
    ("seconds", "facts", "reason"),
    [
        ([9, 9], {"machine": {"device": "x86_64 CPU, 1 threads"}}, "device"),
        ([9, 9], {"machine": {"setup": {"workers": 4}}}, "workers"),
        ([9, 9], {"machine": {"setup": {"jobs_per_gpu": 2}}}, "shared a device"),
        ([9, 9], {"machine": {"versions": {"torch": "2.10"}}}, "torch"),
        ([9, 9], {"machine": {"earlier": [MACHINE | {"device": "A100"}]}}, "device"),
        ([9, 9], {"machine": {"earlier": [{}]}}, "not recorded"),
        ([9, 9], {"cuda_graph": True}, "cuda_graph"),
        ([9, 9], {"seeds": [5, 6]}, "no seed"),
        ([9, None], {}, "not recorded"),
        ([9, 15], {}, "vary too much"),
        ([0.5, 0.5], {}, "too short"),
    ],
)
def test_times_that_do_not_compare_give_a_reason(tmp_path, seconds, facts, reason):
    timed(tmp_path, "none", [8, 8])
    timed(tmp_path, "mixup", seconds, **facts)
    line, text = report(tmp_path)
    assert not line["cost"] and reason in line["cost_note"] and line["cost_note"] in text
