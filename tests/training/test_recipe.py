"""Clipping, parameter groups, the schedule, the EMA and the best epoch's weights."""

import signal
from copy import deepcopy

import pytest
import torch
import torch.nn.functional as F

from featmix.cli.main import main
from featmix.config.compose import config_from
from featmix.errors import FeatmixError
from featmix.runs.folder import RunFolder
from featmix.training.checkpoint import read_weights, restore_net
from featmix.training.evaluation import evaluate
from featmix.training.loop import make_training
from featmix.training.prepare import build_trainer, prepare_run
from tests.methods.attribute_mix import drawn
from tests.running import (
    TINY,
    at_call,
    command,
    folders,
    on_ranks,
    result,
    rows,
    signalled,
    train,
    untimed,
)

pytestmark = pytest.mark.slow

STEP = "featmix.training.trainer.Trainer.step"
WRITE = "featmix.training.checkpoint.write_checkpoint"
VIT = (
    *("backbone=timm", "backbone.name=test_vit", "dataset.image_size=32", "runtime.device=cpu"),
    *("dataset.train_size=43", "dataset.test_size=10", "train.batch_size=8", "train.epochs=4"),
)
ADAMW = (
    *("optim=adamw", "optim.lr=0.002", "optim.betas=[0.8,0.95]", "optim.clip_norm=1"),
    *("optim.warmup_epochs=1", "optim.warmup_lr=1e-5", "optim.min_lr=1e-4"),
    *("optim.decay_norms_and_biases=false", "train.drop_last=true", "train.ema_decay=0.9"),
)
# The validation error of these is lowest before the last epoch.
PEAKING = ("dataset.val_fraction=0.3", "train.epochs=4", "train.ema_decay=0.5", "optim.lr=0.3")


@pytest.mark.parametrize("layer_decay", [None, 0.5])
def test_twenty_steps_are_timms(layer_decay):
    from timm.optim import create_optimizer_v2
    from timm.scheduler import CosineLRScheduler
    from timm.utils import ModelEmaV3, dispatch_clip_grad

    config = config_from([*VIT, *ADAMW, f"optim.layer_decay={layer_decay or 1}"])
    training = make_training(build_trainer(prepare_run(config).context))
    trainer, schedule = training.trainer, training.schedule
    trainer.net.double()
    trainer.ema = type(trainer.ema)(trainer.net, 0.9)
    ours, theirs = trainer.net.model, deepcopy(trainer.net.model)
    optimizer = create_optimizer_v2(
        theirs, "adamw", lr=0.002, weight_decay=0.05, betas=(0.8, 0.95), layer_decay=layer_decay
    )
    warmup = {"warmup_t": 5, "warmup_lr_init": 1e-5, "warmup_prefix": True}
    scheduler = CosineLRScheduler(optimizer, 15, lr_min=1e-4, t_in_epochs=False, **warmup)
    ema, norms = ModelEmaV3(theirs, 0.9), []

    def groups(model, optimizer, key):
        found = {p: group[key] for group in optimizer.param_groups for p in group["params"]}
        return {name: found[parameter] for name, parameter in model.named_parameters()}

    indices = [shard.micro_batches[0] for epoch in range(4) for shard in schedule.shards(epoch)]
    assert [len(each) for each in indices] == [8] * 20
    for step, batch in enumerate(training.loader.batches(indices, 0)):
        batch = batch._replace(images=batch.images.double())
        trainer.set_lr(schedule.lr_factor(step))
        scheduler.step_update(step)
        for key in ("lr", "weight_decay"):
            expected = groups(theirs, optimizer, key)
            assert groups(ours, trainer.optimizer, key) == pytest.approx(expected, rel=1e-12)
        trainer.step([batch], [1.0], step, 0.0)
        F.cross_entropy(theirs(batch.images), batch.labels).backward()
        norms.append(torch.nn.utils.get_total_norm([p.grad for p in theirs.parameters()]))
        dispatch_clip_grad(theirs.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        ema.update(theirs)
    assert max(norms) > 1 and groups(theirs, optimizer, "weight_decay")["pos_embed"] == 0
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=1e-8)
    with trainer.ema.swapped_in():
        torch.testing.assert_close(ours.state_dict(), ema.module.state_dict(), rtol=0, atol=1e-8)


@pytest.fixture(scope="module")
def peaked(tmp_path_factory):
    return train(tmp_path_factory.mktemp("peaked"), *PEAKING)


def test_an_ema_and_a_kept_epoch_leave_the_training_as_it_is(peaked, tmp_path):
    plain = train(tmp_path, *(each for each in PEAKING if "ema" not in each))
    assert [row["loss"] for row in rows(plain)] == [row["loss"] for row in rows(peaked)]
    with pytest.raises(FeatmixError, match="has no EMA"):
        read_weights(RunFolder(plain), "ema")


@pytest.mark.parametrize(
    ("which", "epoch", "prefix"),
    [("last", "last", ""), ("best", "best", ""), ("ema", "last", "ema_")],
)
def test_kept_weights_give_the_recorded_figures(peaked, which, epoch, prefix):
    recorded = result(peaked)
    assert (
        recorded["best"]["epoch"] < 4 and recorded["last"]["ema_loss"] != recorded["last"]["loss"]
    )
    base = [each for each in TINY if "epochs" not in each]
    training = make_training(build_trainer(prepare_run(config_from([*base, *PEAKING])).context))
    net, task, runtime = training.trainer.net, training.trainer.task, training.trainer.runtime
    restore_net(net, read_weights(RunFolder(peaked), which))
    scores = evaluate(net, task, training.splits["val"], runtime)
    assert scores == {name: recorded[epoch]["val"][prefix + name] for name in scores}


def same(one, other, which):
    a, b = (read_weights(RunFolder(each), which)["model"] for each in (one, other))
    return all(torch.equal(a[name], b[name]) for name in a)


def test_a_failure_between_the_checkpoint_and_the_best_weights_loses_neither(peaked, tmp_path):
    losses = [row["val/top1_error"] for row in result(peaked)["history"]]
    best = result(peaked)["best"]["epoch"]
    improvements = len({min(losses[: n + 1]) for n in range(best)})
    with at_call(WRITE, 1 + best + improvements, lambda: 1 / 0), pytest.raises(ZeroDivisionError):
        main(command(tmp_path, *PEAKING))
    stopped = RunFolder(folders(tmp_path)[0])
    assert len(read_weights(stopped)["record"]["history"]) == best
    assert not stopped.best.exists() or read_weights(stopped, "best")["epoch"] < best
    assert all(same(train(tmp_path, *PEAKING), peaked, which) for which in ("last", "best", "ema"))


def test_a_killed_run_with_everything_on_ends_as_an_unbroken_one(tmp_path):
    drawn.write_dataset(tmp_path / "data", 9)
    rivals = "resizemix,fmix,mixstyle,dsu,padain,efdmix"
    everything = (
        *("experiment=deit/imagenet_small", "dataset=folder", f"dataset.root={tmp_path / 'data'}"),
        *("backbone.name=test_resnet", "backbone.pretrained=false", "runtime.device=cpu"),
        *(
            "dataset.image_size=[48,32]",
            "dataset.crop=resized",
            "dataset.crop_scale=[0.5,1]",
            "dataset.val_fraction=0.2",
        ),
        *(f"aug=[mixup_or_cutmix,label_smoothing,{rivals}]", "aug.padain.p=0.5"),
        *("optim.layer_decay=0.8", "optim.clip_norm=1", "optim.betas=[0.9,0.95]"),
        *("optim.warmup_epochs=1", "train.ema_decay=0.8", "train.batch_size=6", "train.epochs=3"),
        *("run.checkpoint_minutes=0", "runtime.workers=0"),
    )
    killed = command(tmp_path / "killed", base=everything)
    assert signalled(killed, STEP, 5, signal.SIGKILL) == -9
    assert read_weights(RunFolder(folders(tmp_path / "killed")[0]))["record"]["step"] == 4
    one, other = (train(tmp_path / name, base=everything) for name in ("killed", "unbroken"))
    assert all(same(one, other, which) for which in ("last", "best", "ema"))
    assert untimed(rows(one)) == untimed(rows(other))


def test_two_ranks_score_and_resume_rank_0s_ema(tmp_path):
    """Each rank's BatchNorm sees other images, so their averages differ."""
    settings = ("train.ema_decay=0.5", "dataset.test_size=300", "optim.clip_norm=1")
    unbroken, broken = (command(tmp_path / name, *settings) for name in ("unbroken", "broken"))
    assert on_ranks(2, unbroken) == [0, 0]
    assert on_ranks(2, broken, (1, STEP, 7, signal.SIGTERM)) == [143, 143]
    assert on_ranks(2, broken) == [0, 0]
    (one,), (other,) = folders(tmp_path / "unbroken"), folders(tmp_path / "broken")
    assert same(one, other, "ema") and result(one)["last"] == result(other)["last"]
    training = make_training(
        build_trainer(prepare_run(config_from([*TINY[:2], *TINY[3:], *settings])).context)
    )
    trainer = training.trainer
    restore_net(trainer.net, read_weights(RunFolder(one), "ema"))
    scores = evaluate(trainer.net, trainer.task, training.splits["test"], trainer.runtime)
    assert scores["loss"] == pytest.approx(result(one)["last"]["ema_loss"], rel=1e-6)


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        (["optim.layer_decay=0.7"], "lists its layers in `group_matcher`"),
        (["optim=adamw", "optim.betas=[0.9]"], "needs two values"),
        (["optim=sgd_cosine", "optim.min_lr=5"], "is above optim.lr"),
        (["optim.min_lr=0.001"], "it needs optim.schedule=cosine"),
        (["optim.betas=[0.9,0.95]"], "it needs optim.name=adam"),
        (["train.drop_last=true", "train.batch_size=71"], "leaves no batch of 71"),
    ],
)
def test_what_cannot_work_is_refused(tmp_path, capsys, overrides, words):
    assert main(command(tmp_path, *overrides)) == 1
    assert words in capsys.readouterr().err
