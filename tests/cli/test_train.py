import json
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from unittest.mock import patch

import pytest
import torch

from featmix.cli.main import main
from featmix.runs.folder import RunFolder
from tests.running import at_call, command, folders, result, same_weights, train

STEP = "featmix.training.trainer.Trainer.step"


def never_trains():
    return patch(STEP, side_effect=AssertionError("trained again"))


@pytest.mark.slow
def test_a_sweep_trains_each_distinct_run_once(tmp_path, capsys):
    sweep = command(tmp_path, "aug=none,moex", "-m", "aug.moex.p=0.25,0.5")
    assert main(sweep) == 0
    assert (len(folders(tmp_path, "none")), len(folders(tmp_path, "moex"))) == (1, 2)
    assert "4 jobs: 3 trained, 1 reused." in capsys.readouterr().out
    with never_trains():
        assert main(sweep) == 0
    assert "4 jobs: 4 reused." in capsys.readouterr().out


@pytest.mark.slow
def test_a_job_is_the_same_alone_and_late_in_a_sweep(tmp_path):
    main(command(tmp_path / "sweep", "-m", "aug=cutmix,moex"))
    assert same_weights(*folders(tmp_path / "sweep", "moex"), train(tmp_path / "alone", "aug=moex"))


@pytest.mark.slow
def test_a_sweep_survives_failed_jobs(tmp_path, capsys):
    def crash():
        raise RuntimeError("out of memory")

    with at_call(STEP, 12, crash):
        code = main(
            command(tmp_path, "-m", "aug=moex", "aug.moex.layer=stem,stage1,nowhere,stage2")
        )
    summary = capsys.readouterr().out.partition("Sweep summary")[2].splitlines()[1:]
    assert code == 1
    assert [line.split()[2] for line in summary[:4]] == ["trained", "failed", "failed", "trained"]
    for line, cause in ((summary[1], "out of memory"), (summary[2], "nowhere is not a layer")):
        trace = (tmp_path / line.split()[-1] / "error.txt").read_text()
        assert cause in line and cause in trace and "Traceback" in trace
    assert main(command(tmp_path, "-m", "aug=moex", "aug.moex.layer=stem,stage1,stage2")) == 0
    assert not list(tmp_path.glob("digits*/error.txt"))


@pytest.mark.slow
def test_a_signal_ends_the_whole_sweep(tmp_path, capsys):
    with at_call(STEP, 12, lambda: signal.raise_signal(signal.SIGINT)), pytest.raises(SystemExit):
        main(command(tmp_path, "-m", "seed=0,1,2"))
    assert "3 jobs: 1 trained, 1 stopped, 1 not started." in capsys.readouterr().out


@pytest.mark.slow
def test_the_same_command_twice_at_once_is_refused(tmp_path, capsys):
    folder = train(tmp_path)
    (folder / "result.json").unlink()
    before = {path: path.read_bytes() for path in folder.iterdir()}
    with RunFolder(folder).claim("the first command", wait=False):
        assert main(command(tmp_path)) == 1
    assert "already running" in capsys.readouterr().err
    assert {path: path.read_bytes() for path in folder.iterdir()} == before


@pytest.mark.slow
def test_parallel_jobs_with_one_recipe_wait_for_each_other(tmp_path):
    sweep = command(tmp_path, "-m", "hydra/launcher=joblib", "hydra.launcher.n_jobs=2")
    sweep += ["aug=none,moex", "aug.moex.p=0.25,0.5"]
    done = subprocess.run([sys.executable, "-m", "featmix", *sweep], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "3 trained" in done.stdout and "1 reused" in done.stdout


def test_a_run_of_another_torch_is_reused_and_fresh_keeps_it(tmp_path):
    folder = train(tmp_path)
    stored = result(folder)
    stored["provenance"]["versions"]["torch"] = "1.0"
    (folder / "result.json").write_text(json.dumps(stored))
    with never_trains():
        train(tmp_path)
    assert train(tmp_path, "run.fresh=true") == folder
    (kept,) = (tmp_path / ".replaced").iterdir()
    assert result(kept) == stored != result(folder)


@pytest.mark.slow
def test_fresh_trains_a_shared_run_once_in_a_sweep(tmp_path, capsys):
    train(tmp_path, "-m", "aug=none,moex", "aug.moex.p=0.25,0.5", "run.fresh=true")
    assert "3 trained, 1 reused" in capsys.readouterr().out


def test_config_yaml_is_enough_to_repeat_a_run(tmp_path, monkeypatch):
    folder = train(tmp_path / "first", "aug=[cutmix,moex]", "aug.moex.lam=0.7", "seed=3")
    monkeypatch.chdir(tmp_path)
    assert main(["train", "--config-path", str(folder), "run.root=again"]) == 0
    assert not Path("outputs").exists() and not list(Path().glob("*.log"))
    assert same_weights(tmp_path / "again" / folder.name, folder)


@pytest.mark.slow
def test_a_copied_run_leaves_its_authors_places_alone(tmp_path, capsys):
    folder = train(tmp_path / "author", "train.epochs=1", "wandb.entity=their_team")
    copy = shutil.copytree(folder, tmp_path / "my runs" / folder.name)
    shutil.rmtree(folder.parent)
    assert main(["train", "--config-path", str(copy)]) == 0
    assert f"Already finished: {copy}" in capsys.readouterr().out
    assert main(["train", "--config-path", str(copy), "seed=1"]) == 0
    assert not folder.parent.exists()
    assert "their_team" not in (folders(copy.parent)[1] / "config.yaml").read_text()


@pytest.mark.slow
def test_what_else_moves_a_result_moves_the_hash(tmp_path):
    changes = ["seed=0", "runtime.precision=bfloat16", "train.accumulation=2"]
    assert len({train(tmp_path, "train.epochs=1", change).name for change in changes}) == 3
    train(tmp_path, "train.epochs=1", "runtime.precision=float32", "runtime.compile=false")
    assert len(folders(tmp_path)) == 3


def test_the_hash_follows_the_data_and_not_its_place(tmp_path):
    from tests.data.copies import cifar

    base = ("dataset=cifar10", "backbone.depth=8", "train.epochs=1")
    cifar(tmp_path / "here" / "cifar-10-batches-bin", layout="binary")
    shutil.copytree(tmp_path / "here", tmp_path / "thère too")
    first = train(tmp_path / "runs", f"dataset.root={tmp_path}/here", base=base)
    assert train(tmp_path / "runs", f"dataset.root='{tmp_path}/thère too'", base=base) == first
    assert result(first)["data_shortfalls"]
    batch = tmp_path / "here" / "cifar-10-batches-bin" / "data_batch_1.bin"
    batch.write_bytes(batch.read_bytes()[:-2] + b"\1\2")
    assert train(tmp_path / "runs", f"dataset.root={tmp_path}/here", base=base) != first


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        (("aug=moex", "aug.moex.layer=stage9"), "The layers are stem, stage1"),
        (
            ("aug=moex", "aug.moex.layer=stage3", "aug.moex.norm=instance", "dataset.image_size=4"),
            "stage3",
        ),
        (("backbone.freeze=stage9",), "backbone.freeze=stage9 is not a layer"),
        (("backbone.weights=nowhere.pt",), "nowhere.pt"),
        (("runtime.device=cuda:99",), "runtime.device=auto"),
        (("dataset.train_size=99999",), "dataset.train_size"),
    ],
)
def test_what_cannot_work_is_refused_before_a_folder_is_made(tmp_path, capsys, overrides, words):
    assert main(command(tmp_path, *overrides)) == 1
    assert words in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("checkpoint.pt", b"PK\3\4 cut short", "run.fresh=true"),
        ("result.json", b'{"format": 1', "damaged"),
        ("result.json", b'{"format": 2}', "Upgrade featmix"),
    ],
)
def test_a_damaged_folder_is_named_and_left_alone(tmp_path, capsys, name, content, words):
    folder = train(tmp_path, "train.epochs=1")
    (folder / "result.json").unlink()
    (folder / name).write_bytes(content)
    assert main(command(tmp_path, "train.epochs=1")) == 1
    assert words in capsys.readouterr().err
    assert (folder / name).read_bytes() == content


def test_a_root_that_cannot_be_written(tmp_path, capsys):
    (tmp_path / "file").touch()
    assert main(command(tmp_path / "file")) == 1
    assert "Cannot write to run.root" in capsys.readouterr().err


@pytest.mark.slow
def test_a_stopped_fresh_start_goes_on(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folder = train(tmp_path)
    with at_call(STEP, 7, lambda: signal.raise_signal(signal.SIGINT)), pytest.raises(SystemExit):
        main(command(tmp_path, "run.fresh=true"))
    train(tmp_path, "run.fresh=true")
    assert "Resuming after step 7" in capsys.readouterr().out
    with never_trains():
        assert main(["train", "--config-path", str(folder)]) == 0
    assert len(list((tmp_path / ".replaced").iterdir())) == 1
    train(tmp_path, "run.fresh=true")
    assert len(list((tmp_path / ".replaced").iterdir())) == 2


def test_the_hash_holds_the_number_of_classes(tmp_path):
    from tests.data.copies import cub

    base = ("dataset=cub", f"dataset.root={cub(tmp_path / 'cub')}", "dataset.image_size=8")
    base += ("backbone=resnet20", "backbone.depth=8", "backbone.pretrained=false", "train.epochs=1")
    first = train(tmp_path, base=base)
    with (tmp_path / "cub" / "classes.txt").open("a") as file:
        file.write("4 004.Cuckoo\n")
    assert train(tmp_path, base=base) != first


def test_running_out_of_memory_names_the_remedy(tmp_path, capsys):
    with patch(STEP, side_effect=torch.OutOfMemoryError):
        assert main(command(tmp_path)) == 1
    message = capsys.readouterr().err
    assert "runtime.recompute=true" in message and "raise train.accumulation" in message
    assert "runtime.devices" in message


def test_a_sweep_below_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    assert main(command("~/runs", "-m", "train.epochs=1")) == 0
    assert len(list(tmp_path.glob("home/runs/.sweeps/*/*/"))) == 1
    assert not (tmp_path / "~").exists()
