"""Which code and which files made a run: what is recorded, and what a later command does."""

import errno
import json
import resource
import shutil
import signal
from unittest.mock import patch

import pytest

from featmix import load_run
from featmix.cli.main import main
from featmix.config.compose import config_from
from featmix.runs import provenance as source
from featmix.runs.provenance import _versions, code_provenance, other_code
from featmix.training.prepare import prepare_run
from tests.data.copies import write_image
from tests.data.test_contents import bitmaps, swap
from tests.report.made_up import read_csv
from tests.running import TINY, at_call, command, folders, result, same_weights, train

STEP = "featmix.training.trainer.Trainer.step"


@pytest.fixture
def edit(tmp_path, monkeypatch):
    """Changes one module of a copy of the source, which the digests are then taken from."""
    package, read = tmp_path / "featmix", source.read_module

    def edit(name, addition="\nSCALE = 2\n"):
        path = package.joinpath(*name.split(".")).with_suffix(".py")
        path.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(source.PACKAGE / path.relative_to(package), path)
        path.write_text(path.read_text() + addition)
        with monkeypatch.context() as moved:
            moved.setattr(source, "PACKAGE", package)
            edited = read.__wrapped__(name)
        monkeypatch.setattr(source, "read_module", lambda n: edited if n == name else read(n))

    return edit


def stop(root, *overrides, at=7):
    with at_call(STEP, at, lambda: signal.raise_signal(signal.SIGINT)), pytest.raises(SystemExit):
        main(command(root, *overrides))


@pytest.fixture(scope="module")
def with_moex():
    return code_provenance(prepare_run(config_from([*TINY, "aug=moex"])).modules)


@pytest.mark.parametrize(
    ("module", "counts"),
    [
        *[(name, True) for name in ("methods.moex", "augment.moments", "training.loop")],
        *[(name, True) for name in ("backbones.cifar", "data.transforms", "data.splits")],
        *[(name, True) for name in ("tasks.classification.task", "datasets.digits")],
        *[(name, False) for name in ("tasks.classification.plots", "datasets.cub")],
        *[(name, False) for name in ("methods.cutmix", "methods.attribute_mix.mining")],
        *[(name, False) for name in ("report.statistics", "cli.report", "tasks.shapes.pointnet")],
    ],
)
def test_only_an_edit_to_what_a_run_uses_is_other_code(with_moex, edit, module, counts):
    edit(module)
    assert (module in (other_code(with_moex) or "")) == bool(other_code(with_moex)) == counts


def test_a_comment_is_not_other_code(with_moex, edit):
    edit("training.loop", "\n\n# A thought.\n")
    assert other_code(with_moex) is None


def refused(root, capsys, *overrides):
    """Whether the command names the edited module and both keys, and leaves the folder alone."""
    before = {path: path.read_bytes() for path in folders(root)[0].iterdir()}
    assert main(command(root, *overrides)) == 1
    assert before == {path: path.read_bytes() for path in folders(root)[0].iterdir()}
    error = capsys.readouterr().err
    return all(w in error for w in ("training.loop", "run.keep_other_code=true", "run.fresh=true"))


def test_a_finished_run_of_edited_code_is_refused_until_the_user_chooses(tmp_path, edit, capsys):
    stored = result(folder := train(root := tmp_path / "runs", "train.epochs=1"))
    edit("training.loop")
    assert refused(root, capsys, "train.epochs=1")
    assert result(train(root, "train.epochs=1", "run.keep_other_code=true")) == stored
    assert train(root, "train.epochs=1", "run.fresh=true") == folder
    assert result(train(root, "train.epochs=1"))["provenance"] != stored["provenance"]


@pytest.mark.slow
def test_a_stopped_run_of_edited_code_goes_on_only_if_kept(tmp_path, edit, monkeypatch, capsys):
    edit("training.loop")
    stop(root := tmp_path / "runs")
    with at_call(STEP, 1, lambda: 1 / 0), pytest.raises(ZeroDivisionError):
        main(command(root))  # a start that saves nothing must not hide who saved before
    monkeypatch.undo()
    assert refused(root, capsys)
    folder = train(root, "run.keep_other_code=true")
    assert "Resuming" in capsys.readouterr().out
    provenance = result(folder)["provenance"]
    assert [code["source"] != provenance["source"] for code in provenance["earlier"]] == [True]
    assert (
        train(root) == folder and "keep_other_code: false" in (folder / "config.yaml").read_text()
    )
    assert main(["report", str(root), "--out", str(tmp_path / "out")]) == 0
    assert "other source code in training.loop" in read_csv(tmp_path / "out")[0]["notes"]


@pytest.mark.slow
@pytest.mark.parametrize("library", ["featmix", "torch"])
def test_an_upgrade_costs_no_run(tmp_path, edit, monkeypatch, capsys, library):
    monkeypatch.setitem(_versions(), library, "0.0.1")
    if library == "featmix":
        edit("training.loop")
    stop(root := tmp_path / "runs", "run.fresh=true")
    monkeypatch.undo()
    capsys.readouterr()
    (earlier,) = result(train(root, "run.fresh=true"))["provenance"]["earlier"]
    train(root)
    said = capsys.readouterr()
    assert "Resuming" in said.out and "Already finished" in said.out and not said.err
    assert earlier["versions"][library] == "0.0.1"


def test_code_that_saved_nothing_is_not_recorded(tmp_path, edit, monkeypatch):
    stop(tmp_path / "runs")
    edit("training.loop")
    with at_call(STEP, 1, lambda: 1 / 0), pytest.raises(ZeroDivisionError):
        main(command(tmp_path / "runs", "run.keep_other_code=true"))
    monkeypatch.undo()
    assert "earlier" not in result(train(tmp_path / "runs"))["provenance"]


def test_initial_weights_of_other_code_are_drawn_again(tmp_path, edit, monkeypatch, capsys):
    edit("backbones.cifar")
    with at_call(STEP, 1, lambda: 1 / 0), pytest.raises(ZeroDivisionError):
        main(command(tmp_path / "runs"))
    monkeypatch.undo()
    assert "earlier" not in result(train(tmp_path / "runs"))["provenance"]
    assert "Resuming" not in capsys.readouterr().out


@pytest.mark.parametrize("cause", ["other code", "damage"])
def test_a_stopped_fresh_start_begins_again_after(tmp_path, edit, capsys, cause):
    stop(root := tmp_path / "runs", "run.fresh=true")
    if cause == "damage":
        (folders(root)[0] / "checkpoint.pt").write_bytes(b"PK\3\4 cut short")
    else:
        edit("training.trainer")
    assert "earlier" not in result(train(root, "run.fresh=true"))["provenance"]
    assert "Resuming" not in capsys.readouterr().out and len(list(root.glob(".replaced/*"))) == 1


def test_a_folder_in_which_nothing_was_saved_is_not_set_aside(tmp_path):
    prepare_run(config_from([*TINY, f"run.root={tmp_path}"])).folder.path.mkdir()
    train(tmp_path, "run.fresh=true")
    assert not (tmp_path / ".replaced").exists()


@pytest.mark.slow
def test_repeating_a_stopped_fresh_sweep_finishes_it(tmp_path, capsys):
    sweep = ("-m", "seed=0,1", "train.epochs=1", "run.fresh=true")
    stop(tmp_path, *sweep)
    train(tmp_path, *sweep)
    out = capsys.readouterr().out
    assert "1 reused, 1 trained" in out and "Resuming" in out
    assert not (tmp_path / ".replaced").exists()
    train(tmp_path, *sweep)
    assert len(list(tmp_path.glob(".replaced/*"))) == 2


def test_a_stopped_run_without_a_record_of_its_code(tmp_path):
    stop(tmp_path)
    (stopped,) = folders(tmp_path)
    (stopped / "provenance.json").unlink()
    assert result(train(tmp_path))["provenance"]["earlier"] == [{}]


def test_edited_files_with_the_same_fingerprint_are_trained_again(tmp_path, capsys):
    folder = train(tmp_path, "train.epochs=1")
    stored = result(folder)
    with pytest.MonkeyPatch.context() as files:
        files.setattr("featmix.training.stage.Stage.contents", {"test": "edited"})
        stored["provenance"]["contents"] = {"test": "first"}
        (folder / "result.json").write_text(json.dumps(stored))
        assert train(tmp_path, "train.epochs=1") == folder
        assert "The test files have changed" in capsys.readouterr().err
        train(tmp_path, "train.epochs=1")
        assert "Already finished" in capsys.readouterr().out
    (kept,) = tmp_path.glob(".replaced/*")
    assert result(kept) == stored


def test_another_copy_with_other_contents_does_not_push_a_run_aside(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("featmix.data.images.FINGERPRINTED_FILES", 1)
    first, second, root = bitmaps(tmp_path / "a"), bitmaps(tmp_path / "b"), tmp_path / "runs"
    swap(second)
    base = ("dataset=folder", "backbone=resnet20", "backbone.depth=8", "dataset.image_size=8")
    base += ("train.epochs=1", "runtime.workers=0", "runtime.device=cpu")
    stored = result(folder := train(root, f"dataset.root={first}", base=base))
    assert main(command(root, f"dataset.root={second}", base=base)) == 1
    assert f"read the copy in {first}. The test files in {second}" in capsys.readouterr().err
    assert result(folder) == stored and not (root / ".replaced").exists()
    assert train(root, f"dataset.root={second}", "run.fresh=true", base=base) == folder
    assert result(folder)["provenance"]["contents"] != stored["provenance"]["contents"]


def test_renamed_classes_are_trained_again(tmp_path):
    for number in range(12):
        write_image(tmp_path / "data" / "images" / f"{number}.png", size=(8 + number, 8))
    base = ("dataset=folder", "backbone=resnet20", "backbone.depth=8", "dataset.image_size=8")
    base += (f"dataset.root={tmp_path / 'data'}", "train.epochs=1", "runtime.workers=0")
    for names in (["ant", "bee"], ["bee", "cow"]):
        lines = "".join(f"{number}.png,{names[number % 2]}\n" for number in range(12))
        (tmp_path / "data" / "labels.csv").write_text(f"file,label\n{lines}")
        assert load_run(train(tmp_path / "runs", base=base)).classes == names


def test_fresh_replaces_a_run_whose_result_is_damaged(tmp_path):
    folder = train(tmp_path, "train.epochs=1")
    (folder / "result.json").write_text("{")
    assert result(train(tmp_path, "train.epochs=1", "run.fresh=true"))["last"]["epoch"] == 1


def test_a_run_of_a_stopped_fresh_sweep_is_reused_from_a_read_only_root(tmp_path, capsys):
    (train(tmp_path, "train.epochs=1") / ".begun-afresh").touch()
    with patch("os.unlink", side_effect=OSError(errno.EROFS, "Read-only file system")):
        train(tmp_path, "train.epochs=1")
    assert "Already finished" in capsys.readouterr().out


def test_a_full_disk_is_one_line_and_loses_nothing(tmp_path, capsys):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    try:
        with at_call(
            STEP, 7, lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (10**5, limits[1]))
        ):
            assert main(command(tmp_path / "full")) == 1
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    (line,) = capsys.readouterr().err.splitlines()
    assert f"Cannot write to {folders(tmp_path / 'full')[0]}: File too large" in line
    assert same_weights(train(tmp_path / "full"), train(tmp_path / "roomy"))
    assert "Resuming after step 5" in capsys.readouterr().out
