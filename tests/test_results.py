"""The runs that come with featmix, in results/."""

from unittest.mock import patch

import pytest

from featmix.cli.main import main
from featmix.config.locations import RESULTS_DIR
from featmix.tables.results import read_runs
from featmix.tables.table import REDUCED
from scripts import write_results
from tests.tables.made_up import make_runs, read_csv

RECIPE = "experiment=resnet/cifar10"


def test_the_docs_show_the_stored_runs():
    stored = write_results.PAGE.read_text(encoding="utf-8")
    assert stored == write_results.page(), "run scripts/write_results.py"


def test_each_stored_run_is_full_size_and_in_a_table_of_the_docs():
    blocks = write_results.BLOCK.finditer(write_results.PAGE.read_text(encoding="utf-8"))
    cells = [cell for block in blocks for cell in write_results.table(block["name"]).cells]
    runs, left_out = read_runs(RESULTS_DIR)
    assert cells and not left_out
    assert {run.hash for cell in cells for run in cell.runs} == {run.hash for run in runs}
    assert not [each for cell in cells for each in cell.all_remarks() if each.tag == REDUCED]


@pytest.fixture
def shown(tmp_path, capsys):
    """Runs `reproduce --no-train` beside a made-up results/; gives its table and its text."""
    (folder,) = make_runs(tmp_path / "results", RECIPE, [9.5])
    result = folder.read_result()
    result["provenance"] |= {"device": "an abacus", "earlier": [{"device": "a slate"}]}
    folder.write_result(result)
    folder.config.unlink()

    def show(*overrides):
        places = [f"run.root={tmp_path / 'runs'}", "--out", str(tmp_path / "out")]
        with (
            patch("featmix.cli.reproduce.RESULTS_DIR", tmp_path / "results"),
            patch("featmix.tables.page.plots", return_value=[]),
        ):
            assert main(["reproduce", "resnet/cifar10", "--no-train", *places, *overrides]) == 0
        return read_csv(tmp_path / "out"), " ".join(capsys.readouterr().out.split())

    return show


def test_without_runs_of_the_users_ours_stand_beside_the_published_result(shown):
    lines, text = shown()
    assert float(lines[0]["best_mean"]) == 8.5 and "8.27 replication" in text
    assert "comes with featmix, and was trained on an abacus" in text
    assert "The parts of its resumed run were not all made alike" in text and "seed 0," in text
    assert "Stored result" in " ".join(lines[0].values())


def test_ours_never_join_the_users_runs_or_stand_for_other_settings(shown, tmp_path):
    assert {line["n"] for line in shown("train.epochs=2")[0]} == {"0"}
    make_runs(tmp_path / "runs", f"{RECIPE} backbone.depth=32", [8.0])
    lines, text = shown()
    assert {line["row"] for line in lines if line["n"] != "0"} == {"ResNet-32"}
    assert "abacus" not in text
