import random
import shutil
from copy import deepcopy
from dataclasses import dataclass
from functools import reduce

import pytest

from featmix.config.compose import config_from
from featmix.config.schema import rules_of
from featmix.config.training import TrainSettings
from featmix.runs.identity import digest
from featmix.settings import setting
from featmix.training.prepare import prepare_run
from tests.data.copies import write_image
from tests.running import TINY, train

# The keys that may stay out of a recipe. A new key is expected to move the hash.
PLUMBING = ("run.", "wandb.", "runtime.")
# The hash holds what these lead to: the samples, the loaded tensors, the stages, the batch's split.
FINGERPRINTED = (
    *(f"dataset.{key}" for key in ("root", "split_by", "ignore", "group_column", "pixel_range")),
    "dataset.parallel_files",
    *(f"backbone.{key}" for key in ("weights", "pretrained", "ignore")),
    *("mining.masks", "aug.attribute_mix_plus.pool", "pretraining.", "train.accumulation"),
)
METHODS = ("none", "moex", "[cutmix,moex]", "[mixup,label_smoothing]", "attribute_mix", "cnsn")


def hash_of(*overrides):
    return prepare_run(config_from(overrides)).hash


def another_value(value, rule, draws):
    if rule.choices:
        meant = rule.neutral if value is None else value
        return draws.choice([choice for choice in rule.choices if choice != meant])
    if isinstance(value, bool):
        return not value
    if isinstance(value, int | float):
        return value + draws.choice([1, 1e-9])
    return {"other": 1} if isinstance(value, dict) else [value, draws.random()]


@pytest.mark.parametrize(
    "dataset", ["digits", "cub", "folder", "audio_folder", "modelnet10", "voc", "text_folder"]
)
def test_every_key_in_effect_moves_the_hash(dataset):
    draws = random.Random(dataset)
    methods = draws.choice(METHODS) if dataset in ("digits", "cub", "folder") else "none"
    config = config_from([f"dataset={dataset}", f"aug={methods}"])
    before, inactive, unmoved = digest(config.recipe()), config.inactive_keys(), []
    # These choose among parts, and the other tests give them real values.
    choosing = ("dataset.name", "task.name", "aug.active", "aug.one_of")
    for key, rule in rules_of(config):
        is_inactive = any(f"{key}.".startswith(f"{name}.") for name in inactive)
        if is_inactive or key.startswith((*PLUMBING, *FINGERPRINTED, *choosing)):
            continue
        *sections, name = key.split(".")
        section = reduce(getattr, sections, changed := deepcopy(config))
        value = getattr(section, name)
        setattr(section, name, f"{value}2" if name == "name" else another_value(value, rule, draws))
        if digest(changed.recipe()) == before:
            unmoved.append(key)
    assert not unmoved


def test_only_what_moves_a_result_moves_a_runs_hash(tmp_path):
    typed = [*TINY, "aug=[cutmix,moex]", "optim.lr=0.1"]
    before = hash_of(*typed)
    for override in ("runtime.precision=bfloat16", "runtime.devices=2", "train.accumulation=2"):
        assert hash_of(*typed, override) != before
    same = [f"run.root={tmp_path}", "run.name=a", "run.tags=[b]", "run.fresh=true"]
    same += ["run.keep_other_code=true", "run.log_every=3", "run.checkpoint_minutes=1"]
    same += ["wandb.mode=offline", "wandb.project=c", "wandb.group=d", "runtime.workers=1"]
    same += ["runtime.recompute=true", "runtime.compile=false"]
    same += ["aug=[moex,cutmix]", "optim.lr=1e-1", "seed=0"]
    random.Random(0).shuffle(same)
    assert hash_of(*typed, *same) == before


def test_the_files_count_and_their_folders_name_does_not(tmp_path):
    for number in range(12):
        split = "train" if number < 8 else "test"
        write_image(tmp_path / f"a/{split}/{number % 2}/{number}.png", size=(8 + number, 8))
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    typed = ("dataset=folder", "backbone=resnet20", "backbone.depth=8", "dataset.image_size=8")
    before = hash_of(*typed, f"dataset.root={tmp_path / 'a'}")
    assert hash_of(*typed, f"dataset.root={tmp_path / 'b'}") == before
    write_image(tmp_path / "b/train/0/0.png", label=1, size=(8, 8))
    assert hash_of(*typed, f"dataset.root={tmp_path / 'b'}") != before


def test_spelling_does_not_matter_and_values_do():
    assert digest({"a": 1.0, "b": (2,), "c": None, "d": {}}) == digest({"b": [2.0], "a": 1})
    assert len({digest({"a": value}) for value in (0, 1, 0.1, "1", [1], [], None)}) == 7


def test_a_later_key_at_its_neutral_value_keeps_earlier_hashes():
    @dataclass(kw_only=True)
    class Later(TrainSettings):
        clip: float = setting(0.0, "", neutral=0.0)

    assert digest(Later().recipe()) == digest(TrainSettings().recipe())
    assert digest(Later(clip=1.0).recipe()) != digest(TrainSettings().recipe())


def test_a_method_without_settings_moves_the_hash(tmp_path):
    runs = [train(tmp_path, "train.epochs=1", f"aug={name}") for name in ("none", "selfnorm")]
    assert len({folder.name.rpartition("-")[2] for folder in runs}) == 2


def test_a_released_run_keeps_its_name(tmp_path):
    assert train(tmp_path, "aug=moex").name == "digits-resnet8-moex-s0-69bf7ed117"
