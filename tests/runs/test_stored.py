"""Folders that a released featmix wrote. The archives are never written again.

format-1 holds the four stages of `COMMAND`, without plots and with relative paths. The student
was stopped between its third step and that epoch's evaluation; unbroken, it had `LOSSES`.
"""

import json
import shutil
from pathlib import Path

import pytest

from featmix.cli.main import main
from featmix.report.results import read_runs
from tests.running import folders, result, rows

pytestmark = pytest.mark.slow

COMMAND = (
    *("train", "dataset=digits", "dataset.train_size=32", "dataset.test_size=20"),
    *("backbone=pyramidnet200", "backbone.depth=11", "backbone.alpha=0"),
    *("aug=[attribute_mix_plus,moex]", "aug.attribute_mix.k=2"),
    *("aug.attribute_mix_plus.pool=pool", "aug.attribute_mix_plus.keep=0.5"),
    *("mining.epochs=1", "train.epochs=2", "train.batch_size=16", "optim.lr=0.01"),
    "runtime.device=cpu",
)
LOSSES = [3.10584, 3.11709, 2.68553, 2.90208, 3.10805, 2.65392]


@pytest.fixture
def root(tmp_path, monkeypatch):
    shutil.unpack_archive(Path(__file__).with_name("format-1.tar.gz"), tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    return tmp_path / "runs"


def test_finished_stages_are_reused_and_a_stopped_run_goes_on(root):
    stored = folders(root)
    finished = {path: path.read_bytes() for path in root.glob("*/result.json")}
    (student,) = (folder for folder in stored if folder / "result.json" not in finished)
    before = rows(student)
    assert (len(finished), len(before)) == (3, 2)

    assert main(list(COMMAND)) == 0
    assert folders(root) == stored
    assert all(path.read_bytes() == content for path, content in finished.items())
    assert rows(student)[:2] == before
    assert [row["loss"] for row in rows(student)] == pytest.approx(LOSSES, rel=1e-3)


def test_a_result_alone_gives_the_conditions_that_its_stages_do(root):
    assert main(list(COMMAND)) == 0
    (student,) = folders(root, "attribute_mix_plus+moex")
    (root / "copied" / "run").mkdir(parents=True)
    shutil.copy(student / "result.json", root / "copied" / "run")
    (alone,), _ = read_runs(root / "copied")
    (among_stages,) = (run for run in read_runs(root)[0] if run.hash == alone.hash)
    assert alone.conditions == among_stages.conditions
    assert {"pool", "revisions.mining", "revisions.pool"} < alone.conditions.keys()


def test_a_run_is_scored_repeated_and_reported(root, capsys):
    (teacher,) = folders(root, "attribute_mix+moex")
    last = result(teacher)["last"]
    assert main(["eval", str(teacher)]) == 0
    assert json.loads(capsys.readouterr().out)["loss"] == pytest.approx(last["loss"], rel=1e-4)

    stored = folders(root)
    assert main(["train", "--config-path", str(teacher)]) == 0
    assert folders(root) == stored

    assert main(["report", str(root)]) == 0
    assert f"{last['top1_error']:.2f}" in (root / "report" / "table.md").read_text(encoding="utf-8")
