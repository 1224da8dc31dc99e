"""train.average_last."""

import signal
from unittest.mock import patch

import pytest
import torch

from featmix.cli.main import main
from featmix.training.task import Task
from tests import running
from tests.running import command, result, same_weights, weights

pytestmark = pytest.mark.slow

BASE = (*running.TINY[:1], "dataset.train_size=20", "dataset.test_size=10", "runtime.device=cpu")
BASE += ("train.epochs=4", "optim.schedule=constant")


@pytest.mark.parametrize("last", [3, 4])
def test_a_run_ends_with_the_mean_of_its_last_epochs(tmp_path, last):
    epochs = []

    def keep(self, net, epoch):
        epochs.append({name: x.clone() for name, x in net.model.state_dict().items()})

    with patch.object(Task, "end_epoch", keep):
        plain = running.train(tmp_path, base=BASE)
    averaged = running.train(tmp_path, f"train.average_last={last}", base=BASE)
    for name, found in weights(averaged).items():
        seen = torch.stack([each[name] for each in epochs[-last:]])
        torch.testing.assert_close(found, seen.mean(0) if seen.is_floating_point() else seen[-1])
    assert "average_last" not in result(plain)["provenance"]["identity"]["recipe"]["train"]


@pytest.mark.parametrize("epoch", [3, 4])
def test_a_stop_while_scoring_counts_no_epoch_twice(tmp_path, epoch):
    base = (*BASE, "train.average_last=3")
    unbroken = running.train(tmp_path / "unbroken", base=base)
    with (
        running.at_call(
            "featmix.training.loop.evaluate", epoch, lambda: signal.raise_signal(signal.SIGTERM)
        ),
        pytest.raises(SystemExit),
    ):
        raise SystemExit(main(command(tmp_path, base=base)))
    (folder,) = running.folders(tmp_path)
    assert torch.load(folder / "checkpoint.pt")["epoch_average"]["count"] == epoch - 1
    assert same_weights(running.train(tmp_path, base=base), unbroken)
