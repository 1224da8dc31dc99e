"""`featmix runs --drop`: what goes, what stays, and what works afterwards."""

import shlex
import shutil
import sys

import pytest
import torch
from PIL import Image

from featmix.cli.main import main
from featmix.errors import FeatmixError
from featmix.runs.folder import RunFolder, read_labels
from featmix.training.checkpoint import read_weights
from tests import running
from tests.cli.test_runs import FORMAT_1, snapshot, unfinished
from tests.report.made_up import make_runs
from tests.running import command, folders, result, same_weights
from tests.runs.test_stored import COMMAND

SETTINGS = ("dataset.val_fraction=0.2", "train.epochs=1", "train.ema_decay=0.5")


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return running.train(tmp_path_factory.mktemp("original"), *SETTINGS)


@pytest.fixture
def run(original, tmp_path):
    return RunFolder(shutil.copytree(original, tmp_path / original.name))


def drop(root, what, *options):
    return main(["runs", str(root), "--drop", what, *options])


def with_weights(folders):
    for folder in folders:
        torch.save({}, folder.checkpoint)
    return folders


def answering(monkeypatch, answer):
    for stream in ("stdin", "stdout"):
        monkeypatch.setattr(getattr(sys, stream), "isatty", lambda: True)
    monkeypatch.setattr("builtins.input", lambda question: answer())


@pytest.mark.parametrize("what", ["optimizer", "weights"])
def test_nothing_goes_without_a_yes(run, tmp_path, what, capsys, monkeypatch):
    before = snapshot(tmp_path)
    assert drop(tmp_path, what) == 0
    shown = capsys.readouterr().out
    assert str(run.checkpoint) in shown and "Add --yes" in shown
    assert (str(run.best) in shown) == (what == "weights")
    answering(monkeypatch, lambda: "")
    assert drop(tmp_path, what) == 0
    assert snapshot(tmp_path) == before


def test_without_optimizer_state_everything_works(run, original, tmp_path, capsys):
    starting = ("train.epochs=1", f"backbone.weights='{run.path}'")
    later = running.train(tmp_path, *starting)
    size, states = run.checkpoint.stat().st_size, torch.load(run.checkpoint)["optimizer"]["state"]
    momentum = sum(state["momentum_buffer"].nbytes for state in states.values())
    assert drop(run.path, "optimizer", "--yes") == 0
    assert f"Dropped the optimiser state of 1 folder: {momentum:,} bytes" in capsys.readouterr().out
    assert run.checkpoint.stat().st_size <= size - momentum
    assert (
        same_weights(run.path, original) and read_weights(run, "ema") and read_weights(run, "best")
    )
    assert main(command(tmp_path, *starting)) == 0
    assert f"Already finished: {later}" in capsys.readouterr().out

    run.result.unlink()
    assert main(command(tmp_path, *SETTINGS)) == 0
    assert result(run.path)["history"] == result(original)["history"]
    assert same_weights(run.path, original)


@pytest.mark.slow
def test_without_weights_a_run_is_reused_and_what_needs_them_says_so(run, tmp_path, capsys):
    size = run.checkpoint.stat().st_size + run.best.stat().st_size
    assert drop(tmp_path, "weights", "--yes") == 0
    assert f"Dropped the weights of 1 folder: {size:,} bytes" in capsys.readouterr().out
    assert not list(run.path.glob("*.pt"))
    assert main(command(tmp_path, *SETTINGS)) == main(["runs", str(tmp_path)]) == 0
    shown = capsys.readouterr().out
    assert "Already finished" in shown and "Its weights were dropped" in shown
    assert main(["report", str(tmp_path)]) == 0

    Image.new("RGB", (8, 8)).save(tmp_path / "digit.png")
    for which in ("last", "best", "ema"):
        with pytest.raises(FeatmixError, match="has dropped them"):
            read_weights(run, which)
    needing = [["eval", str(path)] for path in (run.path, run.checkpoint, run.best)]
    needing += [command(tmp_path, f"backbone.weights='{p}'") for p in (run.path, run.best)]
    needing += [["export", str(run.path), "--out", str(tmp_path / "model"), "--weights", "best"]]
    needing += [["predict", str(run.path), str(tmp_path), "--out", str(tmp_path / "out.csv")]]
    for arguments in needing:
        assert main(arguments) == 1
        assert "has dropped them" in capsys.readouterr().err


def test_a_run_without_weights_or_result_trains_only_afresh(
    run, original, tmp_path, capsys, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    assert drop(tmp_path, "weights", "--yes") == 0
    run.result.unlink()
    log = run.metrics.read_bytes()
    assert main(command(tmp_path, *SETTINGS)) == 1
    assert run.metrics.read_bytes() == log
    advice = shlex.split(capsys.readouterr().err.partition("again: featmix ")[2])
    assert main(advice) == 0
    assert same_weights(run.path, original)


def test_weights_that_others_need_and_unfinished_runs_stay(tmp_path, capsys):
    root = tmp_path / "runs"
    free, stage, named, aliased, linked, stopped = with_weights(make_runs(root, "", [1] * 6))
    (tmp_path / "alias").symlink_to(aliased.path)
    linked.path.symlink_to(linked.path.rename(tmp_path / "elsewhere"))
    unfinished(stopped)
    stages = {"stages": {"pretraining": stage.read_result()["hash"]}}
    unfinished(*make_runs(root, "aug=moex", [1], identity=stages))
    make_runs(root, f"aug=mixup backbone.weights=/moved/{named.path.name}/checkpoint.pt", [1])
    make_runs(root, f"aug=cutmix backbone.weights={tmp_path}/alias", [1])
    assert drop(root, "weights", "--where", "aug=none", "--yes") == 0
    assert not free.checkpoint.exists()
    shown = capsys.readouterr().out
    for kept in (stage, named, aliased, linked, stopped):
        assert kept.checkpoint.exists() and f"Keeping {kept.path.name}" in shown


@pytest.mark.parametrize("what", ["optimizer", "weights"])
@pytest.mark.parametrize("target", ["", "checkpoint.pt"])
def test_a_run_that_a_link_in_its_root_leads_to_stays(run, tmp_path, capsys, what, target):
    (tmp_path / "best").symlink_to(run.path / target)
    before = run.checkpoint.read_bytes()
    assert drop(tmp_path, what, "--yes") == drop(run.path, what, "--yes") == 0
    assert run.checkpoint.read_bytes() == before
    assert str(tmp_path / "best") in capsys.readouterr().out


def test_nothing_is_dropped_through_a_link_into_another_root(run, tmp_path, capsys):
    (link := tmp_path / "paper" / "teacher").parent.mkdir()
    link.symlink_to(run.path)
    assert drop(link, "weights", "--yes") == 0
    assert run.checkpoint.exists() and "Keeping teacher" in capsys.readouterr().out


def test_weights_stay_while_a_config_that_may_name_them_is_unreadable(tmp_path, capsys):
    (teacher,) = with_weights(make_runs(tmp_path / "runs", "", [1]))
    (student,) = make_runs(tmp_path / "runs", "aug=moex", [1], identity={"weights": "digest"})
    student.config.write_text("{")
    assert drop(tmp_path / "runs", "weights", "--yes") == 0
    assert teacher.checkpoint.exists() and str(student.config) in capsys.readouterr().out
    student.path.rename(tmp_path / "away")
    assert drop(tmp_path / "runs", "weights", "--yes") == 0
    assert not teacher.checkpoint.exists()


@pytest.mark.parametrize("what", ["optimizer", "weights"])
def test_the_copy_that_a_killed_drop_left_is_shown_and_freed(run, tmp_path, capsys, what):
    for _ in range(2):  # the second time, it is all that is left to drop
        leftover = shutil.copy(run.result, run.path / ".checkpoint.pt.0123abcd.partial")
        assert drop(tmp_path, what, "--yes") == 0
        assert not leftover.exists() and leftover.name in capsys.readouterr().out
        assert run.checkpoint.exists() == (what == "optimizer")


@pytest.mark.slow
def test_what_changes_after_it_was_shown_stays(tmp_path, monkeypatch, capsys):
    free, replaced, named, held = with_weights(make_runs(tmp_path, "", [1] * 4))

    def meanwhile():
        torch.save({"new": 1}, replaced.checkpoint)
        make_runs(tmp_path, f"aug=moex backbone.weights={named.path}", [1])
        shown.append(capsys.readouterr().out)
        unseen.extend(with_weights(make_runs(tmp_path, "aug=mixup", [1])))
        return "y"

    shown, unseen = [], []
    answering(monkeypatch, meanwhile)
    with held.claim("another command", wait=False):
        assert drop(tmp_path, "weights") == 1
    assert "Would drop the weights of 4 folders" in shown[0]
    assert not free.checkpoint.exists()
    assert all(each.checkpoint.exists() for each in (replaced, named, held, *unseen))


def test_weights_stay_while_they_could_repair_a_result(tmp_path):
    history = [{"epoch": epoch, "test/loss": 1} for epoch in range(300)]
    (folder,) = with_weights(make_runs(tmp_path, "", [1], history=history))
    folder.result.write_text(folder.result.read_text().replace('"epoch": 150', "epoch"))
    assert drop(tmp_path, "weights", "--yes") == 0
    assert folder.checkpoint.exists()


def test_a_damaged_checkpoint_is_not_written_again(run, tmp_path):
    content = bytearray(run.checkpoint.read_bytes())
    largest = max(torch.load(run.checkpoint)["model"].values(), key=torch.numel)
    content[content.index(largest.numpy().tobytes())] ^= 1
    run.checkpoint.write_bytes(content)
    assert drop(tmp_path, "optimizer", "--yes") == 1
    assert run.checkpoint.read_bytes() == content


@pytest.mark.slow
def test_a_stored_chain_of_stages_goes_on_after_both_drops(tmp_path, monkeypatch, capsys):
    shutil.unpack_archive(FORMAT_1, tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    stored = folders("runs")
    assert drop("runs", "weights", "--yes") == drop("runs", "optimizer", "--yes") == 0
    shown = capsys.readouterr().out
    assert "nothing to drop" in shown and "Dropped the optimiser state of 2 folders" in shown
    assert main([*COMMAND, "run.name=student"]) == 0
    assert folders("runs") == stored
    names = [read_labels(RunFolder(path)).name for path in stored]
    assert names == [None, "student", None, None]  # stages do not take the command's name


def test_a_dropped_teacher_is_not_trained_again_in_silence(tmp_path, monkeypatch, capsys):
    shutil.unpack_archive(FORMAT_1, tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    for later in (*folders("runs", "pool"), *folders("runs", "attribute_mix_plus+moex")):
        shutil.rmtree(later)
    assert drop("runs", "weights", "--yes") == 0
    assert [path.parent for path in tmp_path.glob("runs/*/*.pt")] == folders(
        tmp_path / "runs", "mining"
    )
    assert main([*COMMAND, "run.name=student"]) == 1
    assert "has dropped them" in capsys.readouterr().err
    assert read_labels(RunFolder(*folders("runs", "pool"))).name is None
