"""`--out` of preview, eval and export: the user's files stay, and a command can be repeated."""

import signal

import pytest

from featmix.cli.main import main
from tests.running import TINY, signalled, train
from tests.scoring import skip_plots

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return train(tmp_path_factory.mktemp("runs"), "train.epochs=1")


def test_preview_replaces_only_its_own_picture(tmp_path, capsys):
    arguments = ["preview", *TINY, "--out", str(out := tmp_path / "figure.png")]
    assert main([*arguments, "aug=cutmix"]) == main([*arguments, "aug=mixup"]) == 0
    out.write_bytes(edited := out.read_bytes() + b"my arrows")
    assert main(arguments) == 1
    assert out.read_bytes() == edited and str(out) in capsys.readouterr().err


def test_eval_keeps_predictions_that_were_edited(run, tmp_path, capsys, monkeypatch):
    skip_plots(monkeypatch)
    for arguments in (["--out", str(tmp_path)], []):
        place = (tmp_path if arguments else run / "scores") / "test"
        assert main(["eval", str(run), *arguments]) == main(["eval", str(run), *arguments]) == 0
        (place / "predictions.csv").write_text("my remarks")
        main(["eval", str(run), *arguments])
        assert "my remarks" in {path.read_text() for path in place.rglob("*predictions.csv")}
        assert str(place / "predictions.csv") in capsys.readouterr().err


@pytest.mark.parametrize("rename", [1, 7])  # the first file is written; the third is moved
def test_a_killed_export_is_finished_by_its_repeat(run, tmp_path, rename):
    arguments = ["export", str(run), "--out", str(tmp_path)]
    assert signalled(arguments, "os.replace", rename, signal.SIGKILL) == -signal.SIGKILL
    assert not (tmp_path / "config.json").exists()
    assert main(arguments) == 0
    assert not list(tmp_path.glob(".*")) and (tmp_path / "config.json").exists()
