import signal
from itertools import count

import pytest
import torch

from featmix.cli.main import main
from tests.running import (
    at_call,
    command,
    folders,
    result,
    rows,
    same_weights,
    signalled,
    train,
    untimed,
    weights,
)

STEP = "featmix.training.trainer.Trainer.step"
STACK = ("aug=[cutmix,moex]", "train.epochs=3")


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return train(tmp_path_factory.mktemp("unbroken"), *STACK)


def assert_same_run(folder, unbroken):
    assert folder.name == unbroken.name
    assert same_weights(folder, unbroken)
    assert [row["step"] for row in rows(folder)] == [*range(1, 16)]
    assert untimed(rows(folder)) == untimed(rows(unbroken))
    assert result(folder)["last"] == result(unbroken)["last"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "call", "saving"),
    [
        (STEP, 3, "run.log_every=1"),
        (STEP, 9, "run.log_every=1"),
        (STEP, 9, "run.checkpoint_minutes=0"),
        ("featmix.training.loop.evaluate", 2, "run.checkpoint_minutes=0"),
        ("featmix.training.checkpoint.write_checkpoint", 3, "run.log_every=50"),
        ("featmix.runs.folder.RunFolder.write_result", 1, "run.log_every=50"),
    ],
)
def test_a_killed_run_ends_as_an_unbroken_one(tmp_path, unbroken, target, call, saving):
    assert signalled(command(tmp_path, *STACK, saving), target, call, signal.SIGKILL) == -9
    (folder,) = folders(tmp_path)
    assert not (folder / "result.json").exists()
    with (folder / "metrics.jsonl").open("a") as file:
        file.write('{"step": 9')
    assert_same_run(train(tmp_path, *STACK), unbroken)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("number", "target", "call", "saved"),
    [
        (signal.SIGINT, STEP, 7, 7),
        (signal.SIGTERM, STEP, 10, 10),
        (signal.SIGUSR2, STEP, 15, 15),
        (signal.SIGTERM, "featmix.training.loop.evaluate", 1, 5),
    ],
)
def test_a_signal_saves_and_stops(tmp_path, unbroken, number, target, call, saved):
    handler = signal.getsignal(number)
    with (
        at_call(target, call, lambda: signal.raise_signal(number)),
        pytest.raises(SystemExit) as stop,
    ):
        main(command(tmp_path, *STACK))
    (folder,) = folders(tmp_path)
    assert stop.value.code == 128 + number
    assert signal.getsignal(number) is handler
    assert torch.load(folder / "checkpoint.pt")["record"]["step"] == saved
    assert_same_run(train(tmp_path, *STACK), unbroken)


@pytest.mark.slow
@pytest.mark.parametrize(
    "overrides",
    [
        ("optim=adamw", "train.accumulation=2"),
        ("runtime.precision=float16",),
        ("backbone=timm", "backbone.name=test_resnet", "+backbone.options.drop_rate=0.5"),
        pytest.param(("runtime.device=cuda", "runtime.deterministic=true"), marks=pytest.mark.gpu),
    ],
    ids=["adamw in micro-batches", "loss scaling", "dropout", "cuda"],
)
def test_resume_is_exact_with_other_state(tmp_path, overrides):
    base = ("dataset.train_size=33", "dataset.test_size=10", "train.batch_size=16", "aug=moex")
    base += ("train.epochs=2", "runtime.device=cpu")
    base += () if "backbone=timm" in overrides else ("backbone.depth=8",)
    whole = train(tmp_path / "whole", *overrides, base=base)
    with at_call(STEP, 4, lambda: signal.raise_signal(signal.SIGTERM)), pytest.raises(SystemExit):
        main(command(tmp_path / "broken", *overrides, base=base))
    assert same_weights(train(tmp_path / "broken", *overrides, base=base), whole)


@pytest.mark.slow
def test_moex_that_never_acts_is_the_baseline_bit_for_bit(tmp_path):
    baseline = train(tmp_path / "a")
    assert same_weights(train(tmp_path / "b", "aug=moex", "aug.moex.p=0"), baseline)
    assert not same_weights(train(tmp_path / "c", "aug=moex"), baseline)
    assert not same_weights(train(tmp_path / "d", "seed=1"), baseline)
    assert result(baseline)["mixed_share"] == 0


def test_the_result_follows_from_the_record(unbroken):
    stored, epochs = result(unbroken), [row for row in rows(unbroken) if "train/loss" in row]
    errors = [row["test/top1_error"] for row in epochs]
    assert [row["step"] for row in epochs] == [5, 10, 15]
    assert (stored["format"], stored["test_examples"]) == (1, 30)
    assert stored["metric"] == {"name": "top1_error", "direction": "min"}
    assert (stored["last"]["epoch"], stored["last"]["top1_error"]) == (3, errors[-1])
    assert stored["best"]["epoch"] == errors.index(min(errors)) + 1
    speeds = sorted(row["train/images_per_second"] for row in epochs)
    assert stored["train_images_per_second"] == speeds[1]
    first = [row["loss"] for row in rows(unbroken)[:5]]
    assert epochs[0]["train/loss"] == pytest.approx((16 * sum(first[:4]) + 6 * first[4]) / 70)
    assert 0 < stored["mixed_share"] < 1
    assert stored["provenance"]["versions"]["torch"] == torch.__version__.partition("+")[0]


def test_the_held_out_split_picks_the_best_epoch(tmp_path):
    folder = train(tmp_path, "dataset.val_fraction=0.3", "train.epochs=5", "train.eval_every=2")
    stored = result(folder)
    scored = [row for row in stored["history"] if "val/top1_error" in row]
    best = min(scored, key=lambda row: row["val/top1_error"])
    assert [row["epoch"] for row in scored] == [2, 4, 5]
    assert stored["train_examples"] + stored["val_examples"] == 70
    assert stored["best"]["epoch"] == best["epoch"]
    assert stored["best"]["top1_error"] == best["test/top1_error"]
    assert stored["best"]["val"]["top1_error"] == best["val/top1_error"]


@pytest.mark.parametrize("images", [1, 5, 17, 23])
def test_any_number_of_images_trains(tmp_path, images):
    # On 8 x 8 images this network ends in 1 x 1 maps.
    base = ("backbone=timm", "backbone.name=test_resnet", "train.batch_size=16", "train.epochs=1")
    folder = train(tmp_path, f"dataset.train_size={images}", "aug=[mixup,cutmix,moex]", base=base)
    assert len(rows(folder)) == -(-images // 16)


def test_a_loss_that_is_not_finite_stops_the_run(tmp_path, capsys, monkeypatch):
    from featmix.tasks.classification.task import Classification

    train_step, steps = Classification.train_step, count(0)  # the dry run comes first

    def poisoned(*arguments):
        result = train_step(*arguments)
        return result._replace(loss=result.loss * (torch.nan if next(steps) == 8 else 1))

    monkeypatch.setattr(Classification, "train_step", poisoned)
    assert main(command(tmp_path)) == 1
    (folder,) = folders(tmp_path)
    assert "nan at step 8" in capsys.readouterr().err
    assert [row["step"] for row in rows(folder)] == [*range(1, 8)]
    assert torch.load(folder / "checkpoint.pt")["record"]["step"] == 5
    assert not (folder / "result.json").exists()


@pytest.mark.parametrize("saving", ["run.checkpoint_minutes=0", "dataset.train_size=16"])
def test_diverged_weights_never_replace_good_ones(tmp_path, capsys, saving):
    assert main(command(tmp_path, "optim.lr=1e30", saving)) == 1
    assert "step" in capsys.readouterr().err
    (folder,) = folders(tmp_path)
    assert all(tensor.isfinite().all() for tensor in weights(folder).values())


@pytest.mark.slow
@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["auto", "float16", "float32"])
def test_digits_are_learnt_on_a_gpu(tmp_path, precision):
    recipe = ("aug=[cutmix,moex]", "backbone.depth=8", "train.eval_every=10")
    folder = train(tmp_path, *recipe, f"runtime.precision={precision}", base=())
    assert result(folder)["last"]["top1_error"] < 10
    assert all(tensor.is_cpu for tensor in weights(folder).values())
