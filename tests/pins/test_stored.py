"""What featmix 0.1.0 wrote, without plots and with relative paths. It is never written again.

`images/` has no split, so that release drew the validation and test images. Two runs are finished,
and have exports. Two were stopped after their fifth step; `STOPPED` has their unbroken losses.
"""

import csv
import json
import shutil
from pathlib import Path

import pytest

from featmix.cli.main import main
from tests.running import folders, result, rows

pytestmark = pytest.mark.slow

PARTS = Path("runs/folder-pyramidnet11-attribute_mix-s0-245ace4bc2")
SELFNORM = Path("runs/folder-pyramidnet11-selfnorm-s0-6698077615")
STOPPED = {
    "digits-pyramidnet11-cutmix+moex-s0-4f078e6008": [
        *(2.45184, 2.31343, 2.40612, 2.38501, 2.26315, 2.25199, 2.31961, 2.25351)
    ],
    "folder-pyramidnet11-moex-s0-3fce301e59": [0.70201, 0.6345, 0.55051, 0.35518, 0.40047, 0.27382],
}


@pytest.fixture(autouse=True)
def _unpacked(tmp_path, monkeypatch):
    shutil.unpack_archive(Path(__file__).with_name("release-0.1.0.tar.gz"), tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)


def predictions(path):
    with Path(path).open(encoding="utf-8") as file:
        return {row["file"]: float(row["probability"]) for row in csv.DictReader(file)}


@pytest.mark.parametrize("name", STOPPED)
def test_a_stopped_run_goes_on_as_if_unbroken(name):
    stored = folders("runs")
    assert main(["train", "--config-path", f"runs/{name}"]) == 0
    assert folders("runs") == stored
    losses = [row["loss"] for row in rows(Path("runs", name))]
    assert losses == pytest.approx(STOPPED[name], rel=1e-3)


@pytest.mark.parametrize("run", [PARTS, SELFNORM], ids=["parts", "selfnorm"])
def test_a_finished_run_is_reused_and_scored_on_its_own_splits(run, capsys):
    stored, before = folders("runs"), result(run)
    assert main(["train", "--config-path", str(run)]) == 0
    assert folders("runs") == stored and result(run) == before
    capsys.readouterr()
    assert main(["eval", str(run)]) == 0
    scores, last = json.loads(capsys.readouterr().out), before["last"]
    assert scores["test_examples"] == before["test_examples"]
    assert scores["loss"] == pytest.approx(last["loss"], rel=1e-4)
    assert scores["val"]["loss"] == pytest.approx(last["val"]["loss"], rel=1e-4)


@pytest.mark.parametrize("source", [PARTS, "export"])
def test_a_run_and_its_export_predict_as_they_did(source):
    assert main(["predict", str(source), "images/dark", "--out", "again.csv"]) == 0
    assert predictions("again.csv") == pytest.approx(predictions("predictions.csv"), abs=1e-4)


def test_an_export_keeps_the_weights_of_its_method():
    for source, out in ((SELFNORM, "run.csv"), ("export-selfnorm", "export.csv")):
        assert main(["predict", str(source), "images/dark", "--out", out]) == 0
    assert predictions("export.csv") == pytest.approx(predictions("run.csv"), abs=1e-4)


def test_mined_masks_serve_another_run():
    (mining,) = folders("runs", "mining")
    masks = ["mining.method=own", f"mining.masks={mining / 'masks.npz'}", "run.root=next"]
    assert main(["train", "--config-path", str(PARTS), *masks]) == 0
    (run,) = folders("next", "attribute_mix")
    assert rows(run) and result(run)["train_examples"] == result(PARTS)["train_examples"]


def test_runs_are_listed_and_reported_with_their_labels_and_scores(capsys):
    assert main(["runs", "runs", "--tag", "kept"]) == 0
    assert "parts" in capsys.readouterr().out
    assert main(["report", "runs", "--metric", "loss", "--decimals", "3"]) == 0
    table = Path("runs/report/table.md").read_text(encoding="utf-8")
    assert all(f"{result(run)['last']['loss']:.3f}" in table for run in (PARTS, SELFNORM))
