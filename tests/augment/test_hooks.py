"""The hooks for methods that use gradients, attention, further losses or a state of their own."""

import copy
import runpy
import signal
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from featmix import Augmentation, Augmented, AutoMix, CutMix, FeatmixError, Phase
from featmix.testing import check_method
from tests.augment.nets import CLASSES, batch, residual_net, run_forced
from tests.running import command, folders, on_ranks, result, rows, same_weights, signalled, train

MEAN_TEACHER = str(Path(__file__).parents[2] / "examples" / "mean_teacher.py")
STEP = "featmix.training.trainer.Trainer.step"


class Probe(Augmentation):
    """Takes the network's own predictions as targets, and has a loss on the features."""

    phase = Phase.LABEL

    def draw(self, rng, shape, progress):
        return {"on": torch.tensor(True)}

    def taps(self, model):
        return [self.find_layer(model, name) for name in ("stage2", "first.norm")]

    def after_forward(self, batch, context):
        predicted = context.logits.detach().softmax(1).to(batch.targets.dtype)
        return batch.with_targets(predicted.where(context.draw["on"], batch.targets))

    def losses(self, batch, context):
        last, first = (tap.mean() * context.draw["on"] for tap in context.taps)
        return {"last": last, "first": first}


def augmented(*methods):
    return Augmented(residual_net(), methods, num_classes=CLASSES)


def test_taps_are_the_training_passs_outputs_in_the_order_given():
    net = augmented(CutMix(), Probe())
    out = run_forced(net, *batch())
    model, first = net.model, net.model.first
    expected = {
        "last": model[:3](out.images).mean(),
        "first": first.norm(first.conv(model.stem(out.images))).mean(),  # before the in-place sum
    }
    torch.testing.assert_close(out.losses, expected)
    torch.testing.assert_close(out.targets, out.logits.softmax(1))
    assert out.losses["first"].requires_grad and check_method(Probe) is None


def test_a_task_that_calls_the_model_itself_gets_the_same():
    net, (images, labels) = augmented(CutMix(), Probe()), batch()
    plan = net.draw((0,), images.shape, coin=True)
    expected = net.run(images, labels, plan)
    with net.collect_losses() as losses, net.augment(images, labels, plan) as mixed:
        net.model(mixed.images)
    torch.testing.assert_close((mixed.targets, losses), (expected.targets, expected.losses))
    with pytest.raises(FeatmixError, match="aug=probe"), net.augment(images, labels, plan):
        net.model[:3](images)


def test_a_call_gives_two_values_and_does_not_drop_losses_in_silence():
    net = augmented(Probe())
    with pytest.warns(UserWarning, match="last, first"):
        assert len(net(*batch())) == 2
    with net.collect_losses() as losses:
        net(*batch())
    assert list(losses) == ["last", "first"]


def test_a_loop_that_forgets_after_step_is_told(monkeypatch):
    monkeypatch.setattr("featmix.augment.augmented.MAX_PASSES_IN_STEP", 1)
    net = augmented(AutoMix())
    run_forced(net, *batch())
    net.after_step(0.0)
    run_forced(net, *batch())
    with pytest.raises(FeatmixError, match="after_step"):
        run_forced(net, *batch())


@pytest.mark.parametrize("dtype", [None, torch.bfloat16, torch.float16])
def test_the_input_gradient_is_the_plain_networks_and_leaves_no_trace(dtype):
    seen = []

    class Gradient(Probe):
        def apply(self, batch, context):
            seen.append(context.input_gradient(batch))
            return batch

    net, twin, (images, labels) = augmented(Gradient()), augmented(Probe()), batch()
    plain, leaf = copy.deepcopy(net.model).eval(), images.clone().requires_grad_()
    F.cross_entropy(plain(leaf), labels).backward()
    for tried in (net, twin):
        with torch.autocast("cpu", dtype, enabled=dtype is not None):
            loss = run_forced(tried, images, labels).logits.float().square().sum()
        loss.backward()
    assert torch.dist(seen[0], leaf.grad) < (0.1 if dtype else 1e-6) * leaf.grad.norm()
    states = [(n.state_dict(), [weight.grad for weight in n.parameters()]) for n in (net, twin)]
    torch.testing.assert_close(*states, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("hook", "function", "words"),
    [
        ("losses", lambda _, b, c: {"loss": c.logits.mean()}, "adds a loss"),
        ("losses", lambda _, b, c: {"loss": c.logits}, "scalar tensors"),
        ("after_forward", lambda _, b, c: b.with_images(b.images + c.draw["on"]), "did not see"),
    ],
)
def test_check_method_names_a_broken_hook(hook, function, words):
    with pytest.raises(AssertionError, match=words):
        check_method(type("Broken", (Probe,), {hook: function}))


def test_check_method_finds_state_that_a_checkpoint_would_lose():
    class Counting(Probe):
        def after_step(self, weights, model, progress):
            self.steps = getattr(self, "steps", 0) + 1

        def losses(self, batch, context):
            return {"late": context.logits.mean() * getattr(self, "steps", 0) * context.draw["on"]}

    with pytest.raises(AssertionError, match="resumes exactly"):
        check_method(Counting)
    assert check_method(runpy.run_path(MEAN_TEACHER)["MeanTeacher"]) is None


def whole_state(folder):
    checkpoint = torch.load(folder / "checkpoint.pt")
    return checkpoint["model"], checkpoint["augmentations"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("overrides", "log"),
    [
        (("--plugin", MEAN_TEACHER, "aug=[cutmix,mean_teacher]"), "consistency"),
        (("aug=automix", "aug.automix.p=0.6", "train.accumulation=2"), "mixer_loss"),
        (("aug=[samix,moex]", "runtime.precision=bfloat16", "aug.samix.lr=0.01"), "mask_loss"),
    ],
)
def test_a_methods_state_resumes_exactly_after_a_kill(tmp_path, overrides, log):
    unbroken = train(tmp_path / "unbroken", *overrides)
    arguments = command(tmp_path / "killed", *overrides)
    assert signalled(arguments, STEP, 8, signal.SIGKILL) == -signal.SIGKILL
    resumed = train(tmp_path / "killed", *overrides)
    torch.testing.assert_close(whole_state(resumed), whole_state(unbroken), rtol=0, atol=0)
    assert any(row[log] for row in rows(resumed)) and all(log in row for row in rows(resumed))


@pytest.mark.slow
def test_automix_resumes_exactly_on_two_ranks_that_toss_their_own_coins(tmp_path):
    whole, broken = (
        command(tmp_path / name, "aug=automix", "aug.automix.p=0.5") for name in ("whole", "broken")
    )
    assert on_ranks(2, whole) == [0, 0]
    assert on_ranks(2, broken, (0, STEP, 7, signal.SIGTERM)) != [0, 0]
    assert on_ranks(2, broken) == [0, 0]
    assert same_weights(*folders(tmp_path / "whole"), *folders(tmp_path / "broken"))


@pytest.mark.slow
@pytest.mark.gpu
@pytest.mark.parametrize(
    ("overrides", "has_graph"),
    [
        (("--plugin", MEAN_TEACHER, "aug=[saliencymix,mean_teacher]"), True),
        (("aug=puzzlemix", "runtime.precision=float16"), False),
        (("aug=automix", "runtime.precision=float16"), False),
    ],
)
def test_only_a_capturable_method_runs_in_a_cuda_graph(tmp_path, overrides, has_graph):
    folder = train(tmp_path, *overrides, "runtime.device=cuda")
    assert result(folder)["cuda_graph"] == has_graph
