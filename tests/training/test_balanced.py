"""`train.balanced=true`."""

import signal

import numpy as np
import pytest

from featmix.cli.main import main
from featmix.config.compose import config_from
from featmix.training.context import open_context
from featmix.training.prepare import create_task
from tests import running

UNEVEN = ("dataset.train_size=200", "dataset.imbalance=20", "train.balanced=true")


def task_with(*overrides):
    return create_task(open_context(config_from([*UNEVEN, "runtime.device=cpu", *overrides], [])))


def test_all_classes_are_equally_likely():
    task = task_with("train.batch_size=16")
    samples = task.train_samples()
    epochs = [np.concatenate(task.batch_indices(samples, epoch)) for epoch in range(200)]
    assert {len(epoch) for epoch in epochs} == {len(samples)}
    assert epochs[0].tolist() != epochs[1].tolist()
    assert set(drawn := np.concatenate(epochs)) == set(range(len(samples)))
    assert np.bincount(samples.labels[drawn]) / len(drawn) == pytest.approx([0.1] * 10, abs=0.01)


@pytest.mark.parametrize("crop", ["pad", "resized"])
def test_the_repeats_of_an_image_get_their_own_crops(crop):
    task = task_with(f"dataset.crop={crop}", "runtime.workers=0")
    (batch,) = task.build_loader(task.train_samples(), "train").batches([np.full(16, 3)], 0)
    assert batch.indices.tolist() == [3] * 16
    assert len(batch.images.unique(dim=0)) > 4


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 2])
def test_a_run_stopped_in_mid_epoch_resumes_exactly(tmp_path, ranks):
    whole, stopped = (running.command(tmp_path / name, *UNEVEN) for name in ("whole", "stopped"))
    stop = 0, "featmix.training.trainer.Trainer.step", 3, signal.SIGTERM
    assert running.on_ranks(ranks, whole) == [0] * ranks
    running.on_ranks(ranks, stopped, stop)
    (one,), (other,) = (running.folders(tmp_path / name) for name in ("whole", "stopped"))
    assert not (other / "result.json").exists()
    assert running.on_ranks(ranks, stopped) == [0] * ranks
    assert running.same_weights(one, other)


def test_a_task_without_classes_refuses_it(tmp_path, capsys):
    assert main(["train", "dataset=voc", "train.balanced=true", f"run.root={tmp_path}"]) == 1
    assert "train.balanced" in capsys.readouterr().err
