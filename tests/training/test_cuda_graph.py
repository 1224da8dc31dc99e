"""CUDA graphs and their trial, on the GPU or the emulated one."""

import signal
from contextlib import contextmanager
from unittest.mock import patch

import pytest
import torch

from featmix.cli.main import main
from featmix.config.compose import config_from
from featmix.tasks.classification.task import Classification
from featmix.training import cuda_graph
from featmix.training.loop import make_training
from featmix.training.prepare import build_trainer, prepare_run
from featmix.upload import send
from tests.running import TINY, at_call, command, result, rows, same_weights, train
from tests.tasks.tiny_tasks import SHAPES

pytestmark = pytest.mark.gpu

# DropBlock draws from the device's generator, which a failed capture may leave unusable.
ON_GPU = (*TINY[:-1], "runtime.device=cuda", "runtime.deterministic=true", "aug=[moex,dropblock]")


@pytest.fixture
def eager(tmp_path_factory):
    """Trained once, and then reused. A fixture of wider scope would have no emulated GPU."""
    root = tmp_path_factory.getbasetemp() / "eager-on-gpu"
    return train(root, "runtime.cuda_graph=false", base=ON_GPU)


@contextmanager
def while_capturing(action):
    """`action` gets the loss of a step that is being captured, and returns it."""
    plain = Classification.train_step

    def loss(*arguments):
        found = plain(*arguments)
        if not torch.cuda.is_current_stream_capturing():
            return found
        return found._replace(loss=action(found.loss, arguments[1], arguments[3]))

    with patch.object(Classification, "train_step", loss):
        yield


def reading_back(loss, *_):
    return loss * (loss.item() > 0)


def invalidating(loss, *_):
    torch.cuda.set_sync_debug_mode("default")
    return reading_back(loss)


def out_of_memory(*_):
    raise torch.OutOfMemoryError


def steeper(loss, *_):
    return loss + 0.1 * (loss - loss.detach())


def steeper_where_moex_is(on):
    return lambda loss, _, plan: loss + (plan.draws["moex"]["on"] == on) * (loss - loss.detach())


def counting_twice(loss, net, _):
    net.model.bn1.num_batches_tracked.add_(1)
    return loss


@pytest.mark.slow
def test_a_default_run_is_replayed_and_is_the_eager_one(tmp_path, eager, capsys):
    run = train(tmp_path, base=ON_GPU)
    assert "Fast paths: CUDA graph." in capsys.readouterr().out
    assert result(run)["cuda_graph"] and not result(eager)["cuda_graph"]
    assert run.name == eager.name and same_weights(run, eager)
    assert [row["loss"] for row in rows(run)] == [row["loss"] for row in rows(eager)]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("defect", "reason"),
    [
        (reading_back, "it failed (called a synchronizing"),
        (invalidating, "it failed (CUDA error"),
        (lambda loss, *_: loss * send(torch.ones(()), loss.device), "it failed (the step uploads"),
        (out_of_memory, "memory is short"),
        (lambda loss, *_: loss + 1, "it differs from the plain step in its loss"),
        (steeper, "it differs from the plain step in its gradients"),
        (steeper_where_moex_is(True), "it differs from the plain step in its gradients"),
        (steeper_where_moex_is(False), "it differs from the plain step in its gradients"),
        (counting_twice, "it differs from the plain step in its running statistics"),
    ],
)
def test_after_a_bad_graph_the_run_is_the_eager_one(tmp_path, eager, capsys, defect, reason):
    with while_capturing(defect):
        run = train(tmp_path, base=ON_GPU)
    (line,) = (each for each in capsys.readouterr().out.splitlines() if "No CUDA graph" in each)
    assert reason in line and line.endswith("so the run trains eagerly.")
    assert not result(run)["cuda_graph"] and same_weights(run, eager)


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["bfloat16", "float16", "float32"])
def test_a_wrong_gradient_is_found_without_deterministic_kernels(tmp_path, capsys, precision):
    settings = (f"runtime.precision={precision}", "runtime.deterministic=false", "train.epochs=1")
    with while_capturing(steeper):
        assert not result(train(tmp_path, *settings, base=ON_GPU))["cuda_graph"]
    assert "in its gradients" in capsys.readouterr().out


@pytest.mark.slow
def test_a_graph_that_reads_stale_inputs_is_found(tmp_path, capsys):
    with patch.object(cuda_graph.GraphInputs, "load"):
        assert not result(train(tmp_path, "aug=none", base=ON_GPU))["cuda_graph"]
    assert "differs from the plain step" in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.parametrize(("jobs", "replayed"), [(1, True), (4, False)])
def test_a_graph_must_fit_into_the_jobs_fraction_of_the_card(jobs, replayed):
    run = prepare_run(config_from([*ON_GPU, f"runtime.jobs_per_gpu={jobs}"]))
    training, quarter = (
        make_training(build_trainer(run.context)),
        torch.cuda.get_device_properties(0).total_memory // 4,
    )
    samples = list(training.loader.batches(training.schedule.shards(0)[0].micro_batches, 0))
    with patch("torch.cuda.max_memory_allocated", return_value=quarter):
        assert training.trainer.prepare(samples, False).cuda_graph == replayed


@pytest.mark.slow
def test_a_graph_that_was_demanded_is_not_dropped_in_silence(tmp_path, capsys):
    with while_capturing(steeper):
        assert main(command(tmp_path, "runtime.cuda_graph=true", base=ON_GPU)) == 1
    assert "in its gradients. Set runtime.cuda_graph=auto" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize("setting", ["train.accumulation=2", "runtime.recompute=true"])
def test_auto_gives_way_to_what_a_graph_cannot_hold(tmp_path, capsys, setting):
    assert not result(train(tmp_path, setting, "train.epochs=1", base=ON_GPU))["cuda_graph"]
    assert main(command(tmp_path, setting, "runtime.cuda_graph=true", base=ON_GPU)) == 1
    assert "Set runtime.cuda_graph=auto" in capsys.readouterr().err


@pytest.mark.slow
def test_a_trial_leaves_no_trace_in_a_resumed_run_with_loss_scaling(tmp_path):
    base = (*ON_GPU, "runtime.precision=float16")
    unbroken = train(tmp_path / "unbroken", "runtime.cuda_graph=false", base=base)
    stop = at_call("featmix.training.trainer.Trainer.step", 7, lambda: signal.raise_signal(15))
    with stop, pytest.raises(SystemExit):
        main(command(tmp_path / "broken", base=base))
    resumed = train(tmp_path / "broken", base=base)
    assert result(resumed)["cuda_graph"] and same_weights(resumed, unbroken)
    scalers = (torch.load(run / "checkpoint.pt")["scaler"] for run in (resumed, unbroken))
    assert next(scalers) == next(scalers)


@pytest.mark.slow
def test_replayed_point_sampling_gives_the_eager_run(tmp_path, task_data):
    base = (*SHAPES[:-1], f"dataset.root={task_data}", *ON_GPU[-3:-1], "aug=moex")
    replayed = train(tmp_path / "replayed", base=base)
    eager = train(tmp_path / "eager", "runtime.cuda_graph=false", base=base)
    assert result(replayed)["cuda_graph"] and not result(eager)["cuda_graph"]
    assert same_weights(replayed, eager)


@pytest.mark.slow
def test_a_plan_times_replayed_steps(tmp_path, capsys):
    (table := tmp_path / "mine.yaml").write_text(f"rows:\n  Ours: {' '.join(ON_GPU)}\n")
    load = cuda_graph.GraphInputs.load
    with patch.object(cuda_graph.GraphInputs, "load", autospec=True, side_effect=load) as replays:
        assert main(["reproduce", str(table), "--plan", f"run.root={tmp_path}"]) == 0
    # Two of the replays are the trial's.
    assert replays.call_count > 2 and "CUDA graph" in capsys.readouterr().out
