from contextlib import contextmanager
from unittest.mock import patch

import pytest
import torch

from featmix.cli.main import main
from tests.running import at_call, command, folders, same_weights, train

pytestmark = pytest.mark.slow

STEP = "featmix.training.trainer.Trainer.step"
ILLEGAL = "CUDA error: an illegal memory access was encountered"


def sweep(root, *overrides):
    try:
        return main(command(root, "-m", "seed=0,1,2", *overrides))
    except SystemExit as stop:
        return stop.code


def failing_in_the_second_job(message):
    def fail():
        raise torch.AcceleratorError(message)

    return at_call(STEP, 17, fail)


@contextmanager
def lost_gpu():
    with (
        patch("torch.cuda.is_initialized", return_value=True),
        patch.multiple("torch.cuda", device_count=lambda: 1, memory_reserved=lambda _: 2**20),
        patch("torch.cuda.synchronize", side_effect=torch.AcceleratorError(ILLEGAL)),
    ):
        yield


@pytest.mark.parametrize(
    "launcher", [(), ("hydra/launcher=joblib", "hydra.launcher.n_jobs=1")], ids=["here", "worker"]
)
def test_a_sticky_error_ends_the_sweep_and_a_repeat_finishes_it(tmp_path, capsys, launcher):
    with failing_in_the_second_job(ILLEGAL), lost_gpu():
        assert sweep(tmp_path, *launcher) == 1
    out, err = capsys.readouterr()
    assert "3 jobs: 1 trained, 1 failed, 1 not started." in out
    assert f"({ILLEGAL}). Repeat the command" in err and "Traceback" not in err
    assert ILLEGAL in (folders(tmp_path)[1] / "error.txt").read_text()

    assert sweep(tmp_path, *launcher) == 0
    assert "Resuming after step 5" in capsys.readouterr().out
    assert same_weights(folders(tmp_path)[1], train(tmp_path / "unbroken", "seed=1"))


def test_a_sticky_error_is_known_under_a_librarys_name(tmp_path, capsys):
    with failing_in_the_second_job("cuDNN error: CUDNN_STATUS_EXECUTION_FAILED"), lost_gpu():
        assert sweep(tmp_path) == 1
    assert "1 trained, 1 failed, 1 not started." in capsys.readouterr().out


def test_an_error_that_cuda_survives_fails_one_job(tmp_path, capsys):
    with failing_in_the_second_job("CUDA error: invalid configuration argument"):
        assert sweep(tmp_path) == 1
    assert "3 jobs: 2 trained, 1 failed." in capsys.readouterr().out


@pytest.mark.parametrize(
    ("batch_size", "remedy"), [(16, "runtime.device=cpu"), (512, "train.batch_size=256")]
)
def test_running_out_of_memory_in_scoring_is_explained(tmp_path, capsys, batch_size, remedy):
    run = train(tmp_path, "train.epochs=1")
    with patch("featmix.inference.eval_sets.EvalSet.outputs", side_effect=torch.OutOfMemoryError):
        assert main(["eval", str(run), f"train.batch_size={batch_size}"]) == 1
    message = capsys.readouterr().err
    assert "ran out of memory while scoring" in message and remedy in message


def test_a_card_too_full_for_the_weights_is_explained(tmp_path, capsys):
    with patch("featmix.augment.augmented.Augmented.to", side_effect=torch.OutOfMemoryError):
        assert main(command(tmp_path)) == 1
    assert "nvidia-smi shows other processes" in capsys.readouterr().err
