"""The settings of a recipe's images, from the command line to a trained run."""

import signal

import pytest

from featmix.config.compose import config_from, stored_config
from featmix.errors import FeatmixError
from featmix.runs.identity import digest
from tests.running import command, folders, same_weights, signalled, train

EVERYTHING = (
    "dataset.image_size=[12,16]",
    "dataset.auto_augment=rand-m9-mstd0.5-inc1",
    "dataset.random_erasing=0.25",
    "dataset.interpolation=bicubic",
    "dataset.padding_mode=reflect",
)


def recipe(*overrides):
    return config_from(["dataset=imagenet", *overrides]).dataset.recipe()


def test_defaults_and_other_spellings_keep_the_hash(monkeypatch):
    released = {"name", "val_fraction", "image_size", "crop", "crop_fraction", "squash", "flip"}
    assert set(recipe()) == released | {"color_jitter", "lighting"}
    monkeypatch.setenv("SIDE", "224")
    for size in ("[224,224]", "${oc.env:SIDE}"):
        assert recipe(f"dataset.image_size={size}", "dataset.crop_scale=[0.08,1]") == recipe()


def test_each_setting_moves_the_hash():
    changes = [[], ["dataset.crop_scale=[0.5,1]"], ["dataset.image_size=[16,12]"]]
    changes += [[each] for each in EVERYTHING[:-1]]
    changes += [["dataset.random_erasing=0.25", "dataset.erasing_mode=const"]]
    changes += [["dataset.crop=pad"], ["dataset.crop=pad", EVERYTHING[-1]]]
    assert len({digest(recipe(*each)) for each in changes}) == len(changes)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        *(
            (f"dataset.image_size={size}", "a whole number, or a height and a width")
            for size in ("[8]", "[3,8,8]", "8.5", "[8,a]", "8x16", "true", "null", "[[8,8],8]")
        ),
        ("dataset.image_size=[8,0]", "at least 1"),
        ("dataset=voc dataset.image_size=[600,800]", "the short side alone"),
        ("dataset.auto_augment=rand-m9-mstd.5", "cannot read '-mstd.5'"),
        ("dataset.crop=resized dataset.crop_scale=[1,0.5]", "the least and then the greatest"),
        ("dataset.crop=resized dataset.crop_scale=[0.5]", "the least and then the greatest"),
        ("dataset.crop_scale=[0.5,1]", "no effect: it needs dataset.crop=resized"),
        ("dataset=cub dataset.padding_mode=reflect", "no effect: it needs dataset.crop=pad"),
        ("dataset.padding=0 dataset.padding_mode=reflect", "no effect: dataset.padding is 0"),
        ("dataset.erasing_mode=const", "no effect: dataset.random_erasing is 0"),
        ("dataset=cifar10 dataset.interpolation=bicubic", "no effect: .* not resized"),
        ("dataset=voc dataset.auto_augment=trivial", "no effect: it is for images"),
        ("dataset=voc dataset.interpolation=bicubic", "no effect: it is for images"),
        ("dataset=modelnet10 dataset.random_erasing=0.5", "no effect: it is for images"),
    ],
)
def test_bad_and_idle_values_are_refused(overrides, message):
    with pytest.raises(FeatmixError, match=message):
        config_from(overrides.split())


@pytest.mark.slow
def test_a_killed_run_with_everything_ends_as_an_unbroken_one(tmp_path):
    unbroken = train(tmp_path / "unbroken", *EVERYTHING, "aug=[cutmix,moex]")
    arguments = (*EVERYTHING, "aug=[cutmix,moex]", "run.checkpoint_minutes=0")
    step = "featmix.training.trainer.Trainer.step"
    signalled(command(tmp_path / "killed", *arguments), step, 6, signal.SIGKILL)
    (killed,) = folders(tmp_path / "killed")
    assert (killed / "checkpoint.pt").exists() and not (killed / "result.json").exists()
    assert same_weights(train(tmp_path / "killed", *arguments), unbroken)
    assert stored_config(killed / "config.yaml").dataset.image_shape == (12, 16)
    assert stored_config(killed / "config.yaml", ["dataset.image_size=8"]).dataset.image_size == 8
