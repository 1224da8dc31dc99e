import json
import shlex
import shutil
import signal
from unittest.mock import patch

import pytest

from featmix.cli.main import main
from featmix.config.compose import config_from
from featmix.errors import FeatmixError
from featmix.training.prepare import prepare_run
from tests import running
from tests.report.made_up import read_csv, reproduce
from tests.running import command, folders, result, same_weights
from tests.tasks.tiny_tasks import DETECTION, NETWORK

pytestmark = pytest.mark.slow

STEP = "featmix.training.trainer.Trainer.step"
DIGITS = (
    *("dataset.image_size=32", "dataset.train_size=20", "dataset.test_size=10"),
    *("train.batch_size=10", "train.epochs=2"),
)
PRETRAINING = ("pretraining.dataset=digits", *(f"+pretraining.overrides.{o}" for o in DIGITS))


@pytest.fixture(scope="module")
def detection(task_data):
    return (*(o for o in DETECTION if "pretrained" not in o), f"dataset.root='{task_data}'")


@pytest.fixture(scope="module")
def chain(detection):
    return (*detection, *PRETRAINING, "pretraining.aug=moex")


@pytest.fixture(scope="module")
def unbroken(chain, tmp_path_factory):
    return running.train(tmp_path_factory.mktemp("unbroken"), base=chain)


def test_one_command_does_what_two_would(unbroken, detection, tmp_path):
    first = running.train(tmp_path, base=(*NETWORK, *DIGITS, "aug=moex", "runtime.device=cpu"))
    second = running.train(tmp_path, f"backbone.weights='{first}'", base=detection)
    assert same_weights(first, unbroken.parent / first.name) and same_weights(second, unbroken)
    assert "-after_moex-" in unbroken.name


@pytest.mark.parametrize("call", [3, 8])
def test_a_chain_that_is_killed_in_either_run_ends_the_same(unbroken, chain, tmp_path, call):
    assert running.signalled(command(tmp_path, base=chain), STEP, call, signal.SIGKILL) == -9
    assert len(folders(tmp_path)) == 1 + (call > 4)
    resumed = running.train(tmp_path, base=chain)
    assert resumed.name == unbroken.name and same_weights(resumed, unbroken)


def test_config_yaml_repeats_both_runs(unbroken, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert main(["train", "--config-path", str(unbroken), "run.root=again"]) == 0
    assert same_weights(tmp_path / "again" / unbroken.name, unbroken)


def test_a_run_is_scored_and_reported_without_its_pretraining(unbroken, tmp_path, capsys):
    alone = shutil.copytree(unbroken, tmp_path / "runs" / unbroken.name)
    capsys.readouterr()
    assert main(["eval", str(alone), "runtime.device=cpu"]) == 0
    assert json.loads(capsys.readouterr().out)["map07"] == result(alone)["last"]["map07"]
    assert main(["report", str(alone.parent), "--out", str(tmp_path / "out")]) == 0
    assert float(read_csv(tmp_path / "out")[0]["last_mean"]) == result(alone)["last"]["map07"]


def test_a_table_compares_pretrainings_and_trains_each_once(detection, tmp_path, capsys):
    table = {
        "base": [*detection, *PRETRAINING],
        "metric": "map07",
        "seeds": [0],
        "rows": {"Baseline": "pretraining.aug=none", "MoEx": "pretraining.aug=moex"},
        "columns": {"Frozen": "detector.freeze=true", "Free": "detector.freeze=false"},
    }
    with patch("featmix.report.render.draw_plots", return_value=[]):
        assert reproduce(tmp_path, json.dumps(table), "--plan") == 0
        assert "Runs left: 4." in capsys.readouterr().out and not folders(tmp_path / "runs")
        assert reproduce(tmp_path, json.dumps(table)) == 0
        with patch("featmix.launch.sweep.Sweep.launch", side_effect=AssertionError("launched")):
            assert reproduce(tmp_path, json.dumps(table)) == 0
    assert [line["n"] for line in read_csv(tmp_path / "out")] == ["1"] * 4
    tasks = sorted(folder.name.partition("-")[0] for folder in folders(tmp_path / "runs"))
    assert tasks == ["digits"] * 2 + ["voc"] * 4


def test_only_its_own_command_repeats_a_pretraining(unbroken, chain, tmp_path, capsys):
    shutil.copytree(unbroken.parent, root := tmp_path / "runs")
    with patch("featmix.runs.provenance.edited_source", return_value="other source code"):
        assert main(running.command(root, "run.fresh=true", base=chain)) == 1
        advice = capsys.readouterr().err.partition("To train it afresh: featmix ")[2]
        running.train(root, "run.fresh=true", "run.keep_other_code=true", base=chain)
    assert [path.name.partition("-")[0] for path in (root / ".replaced").iterdir()] == ["voc"]

    assert main(shlex.split(advice)) == 0
    assert len(list((root / ".replaced").glob("digits-*"))) == 1


def test_weights_that_will_not_fit_are_refused_before_they_are_trained():
    vit = ("backbone=timm", "backbone.name=test_vit", "dataset.image_size=64")
    with pytest.raises(FeatmixError, match="pre-training do not fit this network: pos_embed"):
        prepare_run(config_from([*vit, *PRETRAINING]))


def test_a_table_tells_a_pretraining_with_a_split_batch(unbroken, chain, tmp_path, capsys):
    shutil.copytree(unbroken.parent, tmp_path / "runs")
    rows = {"Whole": "train.epochs=2", "Split": "+pretraining.overrides.train.accumulation=2"}
    with patch("featmix.report.render.draw_plots", return_value=[]):
        assert reproduce(tmp_path, json.dumps({"base": chain, "seeds": [0], "rows": rows})) == 0
    assert "saw 1/2 of a batch in pre-training" in " ".join(capsys.readouterr().out.split())
    assert ["Split batch" in line["notes"] for line in read_csv(tmp_path / "out")] == [False, True]


def test_one_datasets_folder_is_not_the_pretrainings_root(monkeypatch):
    monkeypatch.setenv("FEATMIX_DATA", "/sets")
    config = config_from(["dataset=voc", "dataset.root=/sets/VOCdevkit", "pretraining.aug=none"])
    assert config.pretraining_config().dataset.root == "/sets"


def test_the_pretraining_follows_the_seed_network_and_root():
    typed = ["dataset=voc", "backbone=resnet101", "seed=4", "dataset.root=/sets"]
    earlier = config_from([*typed, "pretraining.aug=[cutmix,moex]"]).pretraining_config()
    alone = config_from(["dataset=imagenet", *typed[1:], "aug=[cutmix,moex]"])
    assert earlier.recipe() == alone.recipe() and earlier.dataset.root == "/sets"
    assert not earlier.backbone.pretrained


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("pretraining.aug=meox", r"In the pre-training \(dataset=imagenet aug=meox\).*moex"),
        ("+pretraining.overrides.seed=1", "has the seed of the run that builds on it"),
        ("+pretraining.overrides.aug.cutmix.p=1", "does not include cutmix"),
        ("+pretraining.overrides.train.epoch=1", "train.epochs"),
        ("backbone.weights=some.pt", "both give the start"),
        ("backbone.pretrained=true", "the pre-training gives the starting weights"),
        ("pretraining.aug=attribute_mix", "give its folder to the second"),
        ("pretraining.aug=selfnorm", "acts at test time too"),
        ("pretraining.dataset=modelnet10", "gives point clouds"),
    ],
)
def test_an_invalid_pretraining_is_refused(override, message):
    method = [] if override.startswith("pretraining.aug") else ["pretraining.aug=moex"]
    with pytest.raises(FeatmixError, match=f"(?s){message}"):
        config_from(["dataset=voc", *method, override])
