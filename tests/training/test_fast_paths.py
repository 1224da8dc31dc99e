"""Each fast path against the plain one."""

import signal
from dataclasses import replace
from unittest.mock import patch

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import featmix
from featmix.cli.main import main
from featmix.config.compose import config_from
from featmix.training.cuda_graph import GraphInputs, _tensors
from featmix.training.fast_paths import (
    block_forwards,
    free_blocks,
    replacing_forwards,
    sparing_buffers,
)
from featmix.training.prepare import build_trainer, prepare_run
from featmix.training.trainer import Trainer
from tests.augment.nets import METHODS, ON_RESNETS
from tests.running import at_call, command, folders, needs_compiler, result, same_weights, train
from tests.training.trainers import batch, trained, trainer

STEP = "featmix.training.trainer.Trainer.step"
SHAPES = {
    "cifar_resnet": {"depth": 8},
    "pyramidnet": {"depth": 11, "alpha": 6},
    "wide_resnet": {"depth": 10, "width": 1},
    "cifar_densenet": {"depth": 10, "growth": 4},
    "test_resnet": {"drop_path_rate": 0.5},
    "test_convnext": {"drop_path_rate": 0.5},
    "test_vit": {"img_size": 32, "drop_rate": 0.2, "proj_drop_rate": 0.2},
    "densenet121": {"block_config": (2, 2)},
}
# Attribute Mix has its own head; it goes through the commands below.
PLAIN_METHODS = sorted(ON_RESNETS.keys() - {"attribute_mix"})
CAPTURABLE = [name for name in PLAIN_METHODS if METHODS[name].capturable]


def network(name):
    torch.manual_seed(0)
    return featmix.create_backbone(name, 4, **SHAPES[name])


def method(name):
    # At its own p, pAdaIN would not act in so few steps.
    return METHODS[name](p=0.3) if name == "padain" else METHODS[name]()


@pytest.mark.parametrize("name", SHAPES)
def test_recomputing_changes_no_weight_and_no_statistic(name):
    model, methods = network(name), [featmix.MoEx(norm="instance"), featmix.CutMix()]
    saving = trainer(model, methods, recompute=True)
    assert len(free_blocks(saving.net)) > 1
    torch.testing.assert_close(trained(saving), trained(trainer(model, methods)), atol=0, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("name", PLAIN_METHODS)
def test_recomputing_works_beside_every_method(name):
    model = network("cifar_resnet")
    saved = trained(trainer(model, [method(name)], recompute=True))
    torch.testing.assert_close(saved, trained(trainer(model, [method(name)])), atol=0, rtol=0)


def test_recomputing_keeps_under_a_third_of_a_pyramidnets_activations():
    model = featmix.create_backbone("pyramidnet", 4, depth=56, alpha=48)

    def kept(recompute):
        ours, sizes = trainer(model, recompute=recompute), {}

        def note(tensor):
            sizes[tensor.data_ptr()] = tensor.nbytes * (len(tensor) == 6)
            return tensor.detach()

        with (
            replacing_forwards(block_forwards(ours.net, ours.runtime) if recompute else {}),
            torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor),
        ):
            ours.task.train_step(
                ours.net.train(), batch(0), ours.task.draw(ours.net, batch(0), (), 0)
            )
        return sum(sizes.values())

    assert 0 < kept(True) < kept(False) / 3


def test_a_switch_that_finds_no_block_says_so(capsys):
    trained(trainer(network("pyramidnet"), [featmix.ShakeDrop()], recompute=True), sizes=())
    assert "a method acts inside each" in capsys.readouterr().err


@pytest.mark.slow
@needs_compiler
@pytest.mark.parametrize(
    "device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu(emulated=False))]
)
def test_compiled_steps_are_the_plain_ones_and_nothing_recompiles(device):
    model, methods = network("cifar_resnet"), [featmix.MoEx(), featmix.Mixup(p=0.5)]
    sizes = (6, 6, 6, 1, 6, 6)
    plain = trained(trainer(model, methods, device), sizes=sizes)
    for recompute in (False, True):
        fast = trained(trainer(model, methods, device, recompute=recompute), True, sizes)
        torch.testing.assert_close(fast, plain, atol=2e-4, rtol=2e-3)


@pytest.mark.slow
@needs_compiler
def test_a_compiled_run_resumes_compiled_and_exactly(tmp_path, capsys):
    settings = ("aug=moex", "runtime.compile=true")
    unbroken = train(tmp_path / "unbroken", *settings)
    with at_call(STEP, 3, lambda: signal.raise_signal(signal.SIGTERM)), pytest.raises(SystemExit):
        main(command(tmp_path / "broken", *settings))
    resumed = train(tmp_path / "broken", "aug=moex", "runtime.compile=false")
    assert "keeps runtime.compile=true" in capsys.readouterr().out
    assert result(resumed)["compiled"] and same_weights(resumed, unbroken)


@pytest.mark.slow
def test_without_a_compiler_the_run_goes_on(tmp_path, capsys):
    with torch._inductor.config.patch({"cpp.cxx": (str(tmp_path / "no-such-compiler"),)}):
        # Another batch size than in other tests, whose compiled code is in the cache.
        tried = train(tmp_path / "tried", "runtime.compile=true", "train.batch_size=15")
    assert "the run goes on uncompiled" in capsys.readouterr().err
    assert not result(tried)["compiled"]
    assert same_weights(tried, train(tmp_path / "plain", "train.batch_size=15"))


def test_auto_does_not_compile(tmp_path):
    with patch("torch.compile", side_effect=AssertionError) as compile:
        run = train(tmp_path, "runtime.compile=auto", "train.epochs=1")
    assert not result(run)["compiled"] and not compile.called


def compiling_to(wrap):
    return patch("torch.compile", lambda forward, **_: wrap(forward))


@pytest.mark.slow
@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["bfloat16", "float16", "float32"])
@pytest.mark.parametrize("is_wrong", [False, True])
def test_a_compiled_block_may_round_differently_but_not_be_wrong(capsys, precision, is_wrong):
    def other_kernels(forward):
        def compiled(x):
            with torch.autocast("cuda", enabled=False):
                y = forward(x.float()).to(x.dtype)
            return y + (y - y.detach()) * (is_wrong and y.shape[1] == 32)

        return compiled

    ours = trainer(featmix.create_backbone("cifar_resnet", 4, depth=14), device="cuda")
    runtime = replace(ours.runtime, precision=precision)
    ours = Trainer(ours.net, ours.task, ours.optimizer, runtime, 0)
    with compiling_to(other_kernels), ours.runtime.configured():
        assert ours.prepare([batch(0, device="cuda")], True).compiled != is_wrong
    assert ("in its gradients" in capsys.readouterr().err) == is_wrong


@pytest.mark.slow
@pytest.mark.parametrize("name", [*CAPTURABLE, "attribute_mix"])
def test_a_recorded_pass_serves_every_plan(name):
    """What a CUDA graph needs, on the CPU: a trace keeps no Python value that a draw decides, and
    fails where the host reads a tensor."""
    overrides = [f"aug={name}", "backbone.depth=8", "dataset.image_size=32", "runtime.device=cpu"]
    ours = build_trainer(prepare_run(config_from(overrides)).context)
    ours.enter_training_mode()

    def inputs(step):
        masks = torch.randint(4, (6, 4, 4), generator=torch.Generator().manual_seed(step))
        masks = masks.repeat_interleave(8, 1).repeat_interleave(8, 2).byte()
        data = batch(step)._replace(masks=masks)
        return data, ours.task.draw(ours.net, data, (step,), 0.1)

    fixed = GraphInputs(*inputs(0))

    def loss(*_traced):
        return ours.task.train_step(ours.net, fixed.batch, fixed.plan)

    # On a CPU alone, the labels' range is checked.
    with (
        patch("featmix.augment.augmented.soft_targets", lambda y, _, classes: _one_hot(y, classes)),
        patch("torch.nn.functional.one_hot", _one_hot),
    ):
        replay = make_fx(loss)(*_tensors(fixed.batch, fixed.plan))
    for step in range(1, 7):
        fixed.load(*inputs(step))
        torch.manual_seed(step)
        with sparing_buffers(ours.net):
            plain = ours.task.train_step(ours.net, *inputs(step))
        torch.manual_seed(step)
        torch.testing.assert_close(tuple(replay(*_tensors(fixed.batch, fixed.plan))), tuple(plain))


def _one_hot(labels, classes):
    return labels if labels.ndim > 1 else (labels[:, None] == torch.arange(classes)).float()


@pytest.mark.slow
@pytest.mark.gpu
@pytest.mark.parametrize("names", [*CAPTURABLE, "snapmix+selfnorm"])
def test_replayed_steps_are_the_plain_ones(names):
    model, methods = network("cifar_resnet"), list(map(method, names.split("+")))
    plain = trained(trainer(model, methods, "cuda"))
    replayed = trained(trainer(model, methods, "cuda", cuda_graph=True))
    torch.testing.assert_close(replayed, plain, atol=2e-4, rtol=2e-3)


@pytest.mark.gpu(emulated=False)
def test_a_whole_chain_trains_compiled_and_replayed(tmp_path):
    switches = ("runtime.device=cuda", "runtime.cuda_graph=true", "runtime.compile=true")
    train(tmp_path, "aug=[attribute_mix,moex]", "mining.epochs=2", *switches)
    (mining,) = folders(tmp_path, "mining")
    losses = [row["train/loss"] for row in result(mining)["history"]]
    assert result(mining)["compiled"] and losses[1] < losses[0]


def test_a_graph_without_a_gpu_is_refused(tmp_path, capsys):
    assert main(command(tmp_path, "runtime.cuda_graph=true")) == 1
    assert "needs a GPU" in capsys.readouterr().err
