"""The default recipe suits the parts that were chosen, and what the user typed wins."""

import numpy as np
import pytest
import yaml
from PIL import Image

from featmix import plugins
from featmix.cli.main import main
from featmix.config.compose import config_from, stored_config
from featmix.training.prepare import prepare_run
from tests import running
from tests.tasks import corpora
from tests.tasks.tiny_tasks import TRANSLATION

PLUGIN = """
from featmix import Dataset, FileImages, register_dataset

@register_dataset("mine")
def mine(settings):
    def split(rows):
        names, labels = [f"{i}.png" for i in rows], [i % 2 for i in rows]
        return FileImages.from_names(settings.root, names, labels)
    return Dataset(name="mine", classes=["a", "b"], train=split(range(4)), test=split(range(4, 6)))
"""


def values(typed, keys, folders=()):
    config, found = config_from(typed.split(), folders).stored(), []
    for key in keys.split():
        value = config
        for part in key.split("."):
            value = value[part]
        found.append(value)
    return found


def write_experiment(folder, text):
    (folder / "experiment").mkdir()
    (folder / "experiment" / "mine.yaml").write_text(f"# @package _global_\n{text}\n")
    return [folder]


@pytest.mark.parametrize(
    ("typed", "rate"),
    [
        ("dataset=folder", 0.001),
        ("dataset=folder backbone=resnet20", 0.01),
        ("dataset=cars backbone.pretrained=false", 0.01),
        ("dataset=cub backbone=resnet20 backbone.weights=file.pt", 0.001),
        ("dataset=aircraft backbone=resnet20 pretraining.dataset=digits", 0.001),
        (
            "dataset=folder backbone=resnet20 optim.lr=0.001 aug=attribute_mix mining.lr=0.001",
            0.001,
        ),
    ],
)
def test_only_starting_weights_learn_at_the_fine_tuning_rate(typed, rate):
    assert values(typed, "optim.lr mining.lr") == [rate, rate]


MIXING = "aug.mixup.alpha aug.mixup.p aug.cutmix.alpha aug.cutmix.p"


@pytest.mark.parametrize(
    ("typed", "keys", "expected"),
    [
        ("dataset=cub aug=mixup_or_cutmix", MIXING, [0.8, 1, 1, 1]),
        ("experiment=openmixup/cifar100 aug=[moex,mixup_or_cutmix]", MIXING, [0.8, 1, 1, 1]),
        ("experiment=moex/cifar100_pyramidnet200 optim=adamw", "optim.lr", [0.001]),
        ("optim.lr=0.003 experiment=moex/cifar100_pyramidnet200 optim=adamw", "optim.lr", [0.003]),
        ("dataset=speech_commands optim=adamw", "optim.lr optim.weight_decay", [0.001, 0.05]),
        ("experiment=moex/speech_small optim=sgd_step", "optim.weight_decay", [1e-4]),
        ("experiment=s3n/cub_small optim=adam", "optim.new_lr optim.schedule", [None, "constant"]),
        (
            "experiment=long_tail/cifar10 backbone=resnet110",
            "backbone.depth backbone.shortcut",
            [110, "pad"],
        ),
        ("experiment=openmixup/cub dataset=cars", "dataset.image_size", [224]),
        ("dataset=imagenet aug=[cutmix,moex]", "aug.moex.p", [0.25]),
        ("dataset=imagenet aug=moex", "aug.moex.p train.accumulation", [1, 7]),
        ("dataset=imagenet runtime.devices=8", "train.accumulation", [1]),
        ("dataset=imagenet train.accumulation=1", "train.accumulation", [1]),
        (
            "dataset=voc pretraining.aug=moex runtime.devices=4",
            "pretraining.resolved.train.accumulation",
            [2],
        ),
        ("optim=adamw train.epochs=3", "optim.warmup_epochs", [0.6]),
        ("optim=adamw train.epochs=6", "optim.warmup_epochs", [5]),
        ("dataset=multi30k train.epochs=2", "train.average_last", [1]),
    ],
)
def test_what_a_command_comes_to(typed, keys, expected):
    assert values(typed, keys) == expected


def test_an_experiments_option_wins_over_the_dataset(tmp_path):
    folders = write_experiment(tmp_path, "defaults:\n  - override /aug: mixup_or_cutmix")
    assert values("experiment=mine dataset=cub", MIXING, folders) == [0.8, 1, 1, 1]


@pytest.mark.slow
def test_a_sweep_trains_what_cfg_shows(tmp_path, capsys):
    write_experiment(tmp_path, "optim: {lr: 0.25}")
    typed = ("--config-dir", str(tmp_path), "experiment=mine")
    assert main(["train", *typed, "optim=adamw", "--cfg", "job", "--resolve"]) == 0
    assert yaml.safe_load(capsys.readouterr().out)["optim"]["lr"] == 0.001
    swept = ("-m", "optim=adamw", "run.name=1.10", "run.tags=[2024_05_01,1e3]")
    stored = stored_config(running.train(tmp_path / "runs", *typed, *swept) / "config.yaml")
    assert (stored.optim.lr, stored.optim.warmup_epochs) == (0.001, 0.4)
    assert (stored.run.name, stored.run.tags) == ("1.10", ["2024_05_01", "1e3"])


@pytest.mark.parametrize(
    ("side", "typed", "expected"),
    [
        (28, "", [32, "pad", "cifar_resnet", False, 0.1]),
        (28, "dataset.image_size=128", [128, "pad", "cifar_resnet", False, 0.1]),
        (64, "", [64, "pad", "cifar_resnet", False, 0.1]),
        (96, "backbone=resnet20", [96, "window", "cifar_resnet", False, 0.01]),
        (300, "", [224, "window", "resnet50.tv_in1k", True, 0.001]),
        (300, "dataset.image_size=32", [32, "window", "resnet50.tv_in1k", True, 0.001]),
    ],
)
def test_a_plugins_dataset_has_the_recipe_of_its_images(
    tmp_path, monkeypatch, side, typed, expected
):
    for index in range(6):
        Image.fromarray(np.full((side, side + 9), index, np.uint8)).save(tmp_path / f"{index}.png")
    (tmp_path / "mine.py").write_text(PLUGIN)
    monkeypatch.setenv(plugins.VARIABLE, str(tmp_path / "mine.py"))
    plugins.load_plugins()
    keys = "dataset.image_size dataset.crop backbone.name backbone.pretrained optim.lr"
    assert values(f"dataset=mine dataset.root='{tmp_path}' {typed}", keys) == expected


def test_the_usual_warm_up_steps_give_way_to_a_short_run(tmp_path):
    data = corpora.parallel(tmp_path / "data", train=40)
    base = [line for line in TRANSLATION if "warmup" not in line]
    base += [f"dataset.root='{data}'"]
    run = running.train(tmp_path / "runs", base=base)
    assert max(row["lr"] for row in running.rows(run) if "lr" in row) == pytest.approx(0.01)
    assert running.result(run)["provenance"]["identity"]["warmup_steps"] == 2
    assert "warmup_steps" not in prepare_run(config_from([*base, "train.epochs=900"])).identity


@pytest.mark.parametrize("text", ["1.10", "2024_05_01", "1e3", "007", "true", "+5", "7", "v1.10 b"])
def test_a_text_stays_as_typed(text):
    config = config_from([f"run.name={text}", f"run.tags=[a, {text}]", f"backbone.freeze={text}"])
    assert (config.run.name, config.run.tags, config.backbone.freeze) == (text, ["a", text], text)


@pytest.mark.parametrize(
    ("text", "key"),
    [
        ("run: {name: 1.10}", "run.name"),
        ("run: {tags: [7, 2024_05_01]}", "run.tags"),
        ("hydra: {run: {dir: mine}}", "run.root"),
    ],
)
def test_a_file_whose_value_would_be_changed_or_ignored(tmp_path, capsys, text, key):
    write_experiment(tmp_path, text)
    assert main(running.command(tmp_path, "--config-dir", str(tmp_path), "experiment=mine")) == 1
    assert key in capsys.readouterr().err


@pytest.mark.parametrize(
    ("typed", "key"),
    [
        ("hydra.run.dir=mine", "run.root"),
        ("-m hydra.sweep.dir=mine seed=0,1", "run.root"),
        ("hydra.job.name=mine", "run.name"),
        ("aug=cutmix aug=moex", "aug=[cutmix,moex]"),
        ("-m seed=0,1 seed=2", "seed=0,1"),
        ("optim.warmup_epochs=10", "optim.warmup_epochs"),
        ("train.average_last=11", "train.average_last"),
        ("optim.warmup_steps=4000 run.root=../runs", "optim.warmup_steps"),
    ],
)
def test_what_cannot_be_obeyed_is_refused(typed, key, capsys, tmp_path, monkeypatch):
    (here := tmp_path / "here").mkdir()
    monkeypatch.chdir(here)
    assert main(["train", *typed.split()]) == 1
    assert key in capsys.readouterr().err
    assert not list(here.iterdir())
