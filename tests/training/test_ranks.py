"""Runs that several processes share, over gloo."""

import json
import shutil
import signal

import numpy as np
import pytest
import torch

from featmix.cli.main import main
from featmix.config.compose import config_from
from featmix.training.prepare import prepare_run
from featmix.training.run import run_stage
from tests.methods.attribute_mix import drawn
from tests.running import (
    command,
    folders,
    on_ranks,
    result,
    rows,
    same_weights,
    train,
    untimed,
    weights,
)

pytestmark = pytest.mark.slow

STEP = "featmix.training.trainer.Trainer.step"
# The last batch has one image, so two of three ranks have none. SnapMix reads BatchNorm's buffers.
MIXING = ("aug=[snapmix,moex]", "dataset.train_size=49", "run.checkpoint_minutes=0")
NO_BATCHNORM = (
    *("backbone=timm", "backbone.name=test_convnext", "dataset.image_size=32", "optim.lr=0.01"),
    *("dataset.train_size=18", "dataset.test_size=10", "train.batch_size=16", "train.epochs=1"),
    "runtime.device=cpu",
)


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    root = tmp_path_factory.mktemp("unbroken")
    assert on_ranks(3, command(root, *MIXING)) == [0, 0, 0]
    return folders(root)[0]


@pytest.mark.parametrize("accumulation", [1, 2])
def test_steps_on_three_ranks_are_those_on_one(tmp_path, accumulation):
    alone = train(tmp_path / "one", base=NO_BATCHNORM)
    shared = command(tmp_path / "three", f"train.accumulation={accumulation}", base=NO_BATCHNORM)
    assert on_ranks(3, shared) == [0, 0, 0]
    (together,) = folders(tmp_path / "three")
    torch.testing.assert_close(weights(together), weights(alone), atol=1e-6, rtol=1e-5)
    assert [row["loss"] for row in rows(together)] == pytest.approx(
        [r["loss"] for r in rows(alone)]
    )
    split = result(together)["provenance"]["identity"]["batch_split"]
    assert split == {"devices": 3, "accumulation": accumulation} and together.name != alone.name


@pytest.mark.parametrize(
    ("fate", "codes"),
    [
        ((0, STEP, 3, signal.SIGKILL), [-9, 1, 1]),
        ((2, STEP, 6, signal.SIGKILL), [1, 1, -9]),
        ((1, STEP, 2, signal.SIGTERM), [143] * 3),
        (
            (0, "featmix.tasks.classification.task.Classification.eval_step", 1, signal.SIGUSR2),
            [140] * 3,
        ),
    ],
)
def test_a_broken_run_ends_as_an_unbroken_one(unbroken, tmp_path, fate, codes):
    assert on_ranks(3, command(tmp_path, *MIXING), fate) == codes
    assert on_ranks(3, command(tmp_path, *MIXING)) == [0, 0, 0]
    (resumed,) = folders(tmp_path)
    assert same_weights(resumed, unbroken)
    assert untimed(rows(resumed)) == untimed(rows(unbroken))


def test_a_checkpoint_scores_the_same_on_any_number_of_ranks(unbroken, capfd, tmp_path):
    # Large images go in small batches: 449 = 74 × 6 + 5 leaves the ranks unequal work.
    scoring = ["eval", str(unbroken), "dataset.test_size=449", "dataset.image_size=65"]
    assert main([*scoring, "train.batch_size=6"]) == 0
    alone = json.loads(capfd.readouterr().out)
    assert alone["test_examples"] == 449
    for count in (2, 3):
        assert main([*scoring, f"train.batch_size={6 * count}", f"runtime.devices={count}"]) == 0
        assert json.loads(capfd.readouterr().out) == alone


def test_the_result_is_that_of_the_stored_weights(unbroken, capfd):
    assert main(["eval", str(unbroken)]) == 0
    scores = json.loads(capfd.readouterr().out)
    assert scores["loss"] == result(unbroken)["last"]["loss"]


def test_mining_and_the_pool_are_shared_out(tmp_path):
    drawn.write_dataset(tmp_path / "data", each=3)
    shutil.copytree(tmp_path / "data" / "train", tmp_path / "pool")
    base = (
        *drawn.settings(tmp_path / "data"),
        *("mining.epochs=1", "mining.batch_size=4", "train.batch_size=4"),
        f"aug.attribute_mix_plus.pool={tmp_path / 'pool'}",
        "aug.attribute_mix_plus.keep=0.5",
    )
    # Above 64 px, the passes go in batches of two.
    arguments = command(
        tmp_path / "runs", "aug=attribute_mix_plus", "dataset.image_size=66", base=base
    )
    assert on_ranks(2, arguments) == [0, 0]
    (mining,), (pool,) = (folders(tmp_path / "runs", label) for label in ("mining", "pool"))
    assert result(mining)["provenance"]["identity"]["batch_split"]["devices"] == 2
    assert all({1, 2} <= set(mask.flat) for mask in np.load(mining / "masks.npz")["masks"])

    # One process, which takes this teacher for its own, labels the pool alike.
    shared = dict(np.load(pool / "pool.npz"))
    shutil.rmtree(pool)
    config = config_from([*arguments[1:], "runtime.devices=2"])
    run_stage(prepare_run(config).needs["pool"], "alone")
    alone = np.load(pool / "pool.npz")
    np.testing.assert_allclose(shared["logits"], alone["logits"], atol=1e-5)
    assert (shared["masks"] == alone["masks"]).mean() > 0.99
    assert shared["masks"].any(axis=(1, 2)).all()


def test_parameters_without_a_gradient_do_not_stall_the_ranks(tmp_path):
    """The attribute head leaves a ConvNeXt's last norm unused."""
    mining = ("aug=attribute_mix", "aug.attribute_mix.k=1", "mining.epochs=1", "mining.lr=0.001")
    arguments = command(tmp_path, *mining, "dataset.image_size=64", base=NO_BATCHNORM)
    assert on_ranks(2, arguments) == [0, 0]


def test_a_batch_too_small_to_shard_is_refused(tmp_path, capfd):
    assert main(command(tmp_path, "runtime.devices=2", "train.batch_size=3")) == 1
    assert (
        capfd.readouterr().err.count("runtime.devices=2 leaves micro-batches of fewer than two")
        == 1
    )
