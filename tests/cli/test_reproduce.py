import json
import logging
import re
import signal
import subprocess
import sys
from unittest.mock import patch

import pytest
import torch
import wandb

from featmix import create_backbone
from featmix.cli.main import main
from featmix.config.compose import config_from
from featmix.errors import FeatmixError
from featmix.report.plan import Cost, measure
from featmix.runs.folder import RunFolder, read_labels
from featmix.training.prepare import prepare_run
from tests.data.copies import cifar
from tests.report.made_up import make_runs, read_csv, reproduce
from tests.running import TINY, at_call, folders, result

pytestmark = pytest.mark.slow

STEP = "featmix.training.trainer.Trainer.step"
# Two steps a run.
BASE = "backbone.depth=8 dataset.train_size=20 dataset.test_size=10 train.batch_size=10"
ONE_ROW = (
    f"base: {BASE} train.epochs=1 runtime.device=cpu\nseeds: [0]\nrows:\n  Baseline: aug=none\n"
)
TABLE = ONE_ROW + "  MoEx: aug=moex\n"


@pytest.fixture(autouse=True)
def _no_plots():
    with patch("featmix.report.render.draw_plots", return_value=[]):
        yield


def counts(tmp_path):
    return [int(line["n"]) for line in read_csv(tmp_path / "out")]


def words(capsys):
    return " ".join(capsys.readouterr().out.split())


def test_only_what_is_missing_is_trained(tmp_path, capsys):
    assert reproduce(tmp_path, TABLE) == 0
    assert "2 jobs: 2 trained." in words(capsys)
    (moex,) = folders(tmp_path / "runs", "moex")
    assert float(read_csv(tmp_path / "out")[1]["last_mean"]) == result(moex)["last"]["top1_error"]

    with patch("featmix.launch.sweep.Sweep.launch", side_effect=AssertionError("launched")):
        assert reproduce(tmp_path, TABLE) == 0
    assert counts(tmp_path) == [1, 1]

    assert reproduce(tmp_path, TABLE, "seed=0,1") == 0
    assert "2 jobs: 2 trained." in words(capsys)
    assert counts(tmp_path) == [2, 2] and len(folders(tmp_path / "runs")) == 4

    assert reproduce(tmp_path, ONE_ROW + "  Mixup: aug=mixup") == 0
    assert "1 jobs: 1 trained." in words(capsys)
    assert counts(tmp_path) == [1, 1] and len(folders(tmp_path / "runs", "none")) == 2


def test_reused_runs_take_the_commands_name_and_tags(tmp_path):
    assert reproduce(tmp_path, ONE_ROW, "seed=1", "run.tags=[first]") == 0
    assert reproduce(tmp_path, ONE_ROW, "seed=0,1", "run.tags=[paper]", "run.name=s${seed}") == 0
    labels = [read_labels(RunFolder(path)) for path in sorted(folders(tmp_path / "runs"))]
    assert labels == [("s0", ("paper",)), ("s1", ("first", "paper"))]


def test_libraries_stay_quiet_after_the_jobs(tmp_path, caplog):
    caplog.set_level(logging.WARNING)
    assert reproduce(tmp_path, ONE_ROW) == 0
    assert not logging.getLogger("fontTools.subset").isEnabledFor(logging.INFO)


def test_other_data_in_the_same_place_is_trained_anew_and_shown(tmp_path):
    cifar(tmp_path / "cifar-10-batches-bin", layout="binary")
    table = f"base: dataset=cifar10 dataset.root={tmp_path} backbone.depth=8 train.epochs=1\n"
    table += "seeds: [0]\nrows: {Baseline: aug=none}"
    assert reproduce(tmp_path, table, "seed=0,1") == 0
    earlier = set(folders(tmp_path / "runs"))
    batch = tmp_path / "cifar-10-batches-bin" / "data_batch_1.bin"
    batch.write_bytes(batch.read_bytes()[:-2] + b"\1\2")
    assert reproduce(tmp_path, table) == 0
    (new,) = set(folders(tmp_path / "runs")) - earlier
    (line,) = read_csv(tmp_path / "out")
    assert line["runs"] == new.name and "Left out: 1 with other data" in line["notes"]


def test_earlier_runs_do_not_hide_that_the_new_ones_failed(tmp_path):
    make_runs(tmp_path / "runs", f"{BASE} train.epochs=1", [10])  # on other data
    with patch(STEP, side_effect=FeatmixError("broken")):
        assert reproduce(tmp_path, ONE_ROW) == 1
    (line,) = read_csv(tmp_path / "out")
    assert line["notes"].startswith("Reduced: This command did not reuse these earlier runs")
    assert line["notes"].endswith("Failed: Seed 0.")


def test_a_plan_refuses_a_metric_that_the_runs_will_not_have(tmp_path, capsys):
    assert reproduce(tmp_path, f"metric: accuracy\n{ONE_ROW}", "--plan") == 1
    assert "digits is scored by top1_error" in words(capsys)


def test_jobs_that_ran_elsewhere_in_another_precision_are_not_sent_again(tmp_path, capsys):
    assert reproduce(tmp_path, ONE_ROW, "runtime.precision=bfloat16") == 0
    with patch("featmix.launch.sweep.Sweep.is_local", False):
        assert reproduce(tmp_path, ONE_ROW) == 0
    assert "1 of 1 runs are finished" in words(capsys)
    assert reproduce(tmp_path, ONE_ROW) == 0
    assert "1 jobs: 1 trained." in words(capsys)


def test_a_table_survives_a_failed_cell(tmp_path, capsys):
    table = ONE_ROW + "  Wrong: aug=moex aug.moex.layer=nowhere\n  Mixup: aug=mixup"
    assert reproduce(tmp_path, table) == 1
    assert "3 jobs: 2 trained, 1 failed." in words(capsys)
    assert counts(tmp_path) == [1, 0, 1]
    assert read_csv(tmp_path / "out")[1]["notes"] == "Failed: Seed 0."


def test_a_table_is_stopped_shown_and_repeated(tmp_path, capsys):
    with at_call(STEP, 3, lambda: signal.raise_signal(signal.SIGINT)), pytest.raises(SystemExit):
        reproduce(tmp_path, TABLE)
    assert "2 jobs: 1 trained, 1 stopped." in words(capsys)
    assert read_csv(tmp_path / "out")[1]["notes"] == "Unfinished: Seed 0."
    # With a second an image: 10 of its 20 images are left, so half of a run with 10 tests.
    with patch("featmix.report.plan.measure", return_value=Cost(1, 1, 2**20, 2**30)):
        assert reproduce(tmp_path, TABLE, "--plan") == 0
    assert "Baseline 1 0 MoEx 0 1 15 s 1 MiB" in words(capsys)
    assert reproduce(tmp_path, TABLE) == 0
    assert "Resuming after step 1" in words(capsys) and counts(tmp_path) == [1, 1]


def test_the_joblib_launcher_runs_a_table_with_a_users_experiment(tmp_path):
    for group, text in (("table", TABLE), ("experiment", "# @package _global_\noptim: {lr: 0.02}")):
        (tmp_path / "conf" / group).mkdir(parents=True)
        (tmp_path / "conf" / group / "mine.yaml").write_text(text)
    command = [sys.executable, "-m", "featmix", "reproduce", "mine", "--config-dir", "conf"]
    command += ["experiment=mine", "hydra/launcher=joblib", "hydra.launcher.n_jobs=2"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "Joblib" in done.stdout and "2 jobs: 2 trained." in done.stdout
    assert [line["n"] for line in read_csv(tmp_path / "runs" / "tables" / "mine")] == ["1", "1"]


def test_a_plan_checks_each_cell_times_each_workload_once_and_writes_nothing(tmp_path, capsys):
    table = TABLE + (
        "  Always: aug=moex aug.moex.p=1\n"
        "  Again: {overrides: aug=none, shared: true}\n"
        "  Layer: aug=moex aug.moex.layer=stage9\n"
        "  Weights: backbone.weights=nowhere.pt\n"
        f"  Data: dataset=cub backbone=resnet20 backbone.pretrained=false dataset.root={tmp_path}\n"
    )
    with patch("featmix.report.plan.measure", wraps=measure) as timed:
        assert reproduce(tmp_path, table, "--plan", "seed=0,1") == 1
    printed = words(capsys)
    assert timed.call_count == 2 and not (tmp_path / "runs").exists()
    assert re.search(r"Always 0 2 \d+ s \d+ MiB Again 0 0 shared Layer cannot run", printed)
    assert "stage9 is not a layer" in printed and "nowhere.pt" in printed
    assert "Runs left: 6." in printed and "Cells that cannot run: 3 of 7." in printed


def test_a_plan_counts_each_stage_once(tmp_path, capsys):
    rows = "  A: aug=attribute_mix\n  B: aug=attribute_mix aug.attribute_mix.alpha=2"
    table = ONE_ROW.replace("  Baseline: aug=none\n", rows)
    with patch("featmix.report.plan.measure", return_value=Cost(1, 0, 2**20, 2**30)):
        assert reproduce(tmp_path, table, "--plan", "mining.epochs=1") == 0
    assert "A 0 1 80 s 1 MiB B 0 1 20 s" in words(capsys)


@pytest.mark.parametrize(
    ("settings", "status", "expected"),
    [
        ("train.drop_last=true train.batch_size=8", 0, "Baseline 0 1 26 s"),
        ("train.ema_decay=0.9", 0, "Baseline 0 1 40 s"),
        ("train.drop_last=true train.batch_size=21", 1, "leaves no batch of 21 from 20"),
    ],
)
def test_a_plan_counts_a_dropped_batch_and_an_ema(tmp_path, capsys, settings, status, expected):
    with patch("featmix.report.plan.measure", return_value=Cost(1, 1, 2**20, 2**30)):
        assert reproduce(tmp_path, ONE_ROW, "--plan", *settings.split()) == status
    assert expected in words(capsys)


def test_a_plan_says_how_to_split_a_batch_that_does_not_fit(tmp_path, capsys):
    with patch("featmix.report.plan.measure", return_value=Cost(1, 1, 3 * 2**30, 2**30)):
        assert reproduce(tmp_path, ONE_ROW, "--plan") == 1
    assert "train.accumulation=4" in words(capsys)


def test_memory_is_counted_for_the_whole_batch_without_taking_it():
    def memory(batch):
        with patch("featmix.report.plan.CPU_TRIAL_BYTES", 0):
            return measure(
                prepare_run(config_from([TINY[0], f"train.batch_size={batch}"])).context
            ).memory

    # ResNet-8 keeps at least its three 16 × 8 × 8 maps before and after BatchNorm, in float32.
    assert 6 * 4096 < (memory(1010) - memory(10)) / 1000 < 20 * 4096


def test_the_list_has_a_users_tables_and_survives_a_broken_one(tmp_path, capsys):
    (tmp_path / "table").mkdir()
    (tmp_path / "table" / "mine.yaml").write_text("title: '[bold]<b>'\n" + TABLE)
    (tmp_path / "table" / "broken.yaml").write_text("rose:")
    assert main(["reproduce", "--config-dir", str(tmp_path)]) == 0
    out, err = capsys.readouterr()
    assert "mine 2 1 [bold]<b>" in " ".join(out.split()) and "moex/moments" in out
    assert "broken.yaml: rose" in err


@pytest.mark.usefixtures("wandb_server")
def test_the_table_goes_to_wandb_and_a_failure_there_does_no_harm(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("WANDB_MODE", "offline")
    make_runs(tmp_path / "runs", "aug=moex", [1, 2, 3])
    table = "rows: {Baseline: aug=none, MoEx: aug=moex}"
    wandb.teardown()
    try:
        assert reproduce(tmp_path, table, "--no-train") == 0
        (path,) = (tmp_path / "out" / "wandb").glob("offline-*/files/media/table/*.json")
        logged = json.loads(path.read_text())
        assert [line[logged["columns"].index("last_mean")] for line in logged["data"]] == [None, 2]
        with patch("wandb.Table", side_effect=OSError("gone")):
            assert main(["report", str(tmp_path / "runs"), "--wandb", "mine"]) == 0
        assert "W&B failed" in capsys.readouterr().err
    finally:
        wandb.teardown()


def test_no_train_shows_the_runs_of_the_weights_file_as_it_is_now(tmp_path):
    def shown(*arguments):
        assert reproduce(tmp_path, table, *arguments) == 0
        (line,) = read_csv(tmp_path / "out")
        return line["n"], "Reduced" in line["notes"]

    table = ONE_ROW.replace("aug=none", f"backbone.weights={tmp_path}/w.pt").replace("[0]", "[0,1]")
    torch.save(create_backbone("cifar_resnet", 10, depth=8).state_dict(), tmp_path / "w.pt")
    assert shown() == shown("--no-train") == ("2", False)
    torch.save(create_backbone("cifar_resnet", 10, depth=8).state_dict(), tmp_path / "w.pt")
    assert shown("--no-train") == ("2", True)
    assert shown("seed=0") == shown("--no-train") == ("1", False)


def test_runs_of_edited_code_are_refused_until_the_user_chooses(tmp_path, capsys):
    assert reproduce(tmp_path, ONE_ROW) == 0
    capsys.readouterr()
    with patch("featmix.runs.provenance.edited_source", return_value="other source code"):
        assert reproduce(tmp_path, ONE_ROW) == 1
        printed = capsys.readouterr()
        assert "run.keep_other_code" in printed.err and "Baseline" not in printed.out
        assert reproduce(tmp_path, ONE_ROW, "--plan") == 1
        assert reproduce(tmp_path, ONE_ROW, "run.keep_other_code=true") == 0
