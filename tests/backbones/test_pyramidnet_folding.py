from copy import deepcopy
from dataclasses import replace
from unittest.mock import patch

import pytest
import torch

import featmix
from featmix.backbones import pyramidnet as folding
from featmix.tasks.classification.task import Classification
from featmix.training.fast_paths import block_forwards, replacing_forwards
from featmix.training.runtime import Runtime
from featmix.training.trainer import Trainer

CPU = Runtime(torch.device("cpu"), "float32", 0, False)


@pytest.fixture
def model():
    """With scales and shifts of every sign, and blocks that add channels, halve, or do neither."""
    torch.manual_seed(0)
    model = featmix.create_backbone("pyramidnet", 4, depth=20, alpha=4)
    for parameter in model.parameters():
        parameter.detach().add_(torch.randn_like(parameter) * (parameter.ndim == 1) / 2)
    return model


def one_pass(model, images, *, folded, methods=(), frozen=(), runtime=CPU):
    """Its logits, gradients and buffers, and how many blocks were folded."""
    net = featmix.Augmented(deepcopy(model).to(images.dtype), methods, num_classes=4)
    net.to(memory_format=torch.channels_last)
    modules = [net.model.get_submodule(name) for name in frozen]
    trainer = Trainer(net, Classification(), None, runtime, 0, modules)
    trainer.enter_training_mode()
    with (
        patch(
            "featmix.backbones.pyramidnet._norm_then_conv", wraps=folding._norm_then_conv
        ) as calls,
        replacing_forwards(block_forwards(net, runtime) if folded else {}),
    ):
        logits = net.model(images.contiguous(memory_format=torch.channels_last))
        logits.square().sum().backward()
    gradients = {name: parameter.grad for name, parameter in net.named_parameters()}
    return (logits, gradients, dict(net.named_buffers())), calls.call_count


@pytest.mark.parametrize("side", [32, 9, 2])  # small maps keep their last BatchNorm
def test_outputs_gradients_and_running_statistics_are_the_plain_blocks(model, side):
    images = torch.randn(6, 3, side, side, dtype=torch.float64) + 2
    ours, blocks = one_pass(model, images, folded=True)
    torch.testing.assert_close(ours, one_pass(model, images, folded=False)[0], rtol=1e-8, atol=1e-8)
    assert blocks == 6


def test_gradients_have_their_parameters_strides(model):
    """DistributedDataParallel warns of others."""
    (_, gradients, _), _ = one_pass(model, torch.randn(2, 3, 32, 32), folded=True)
    for name, parameter in model.to(memory_format=torch.channels_last).named_parameters():
        assert gradients[f"model.{name}"].stride() == parameter.stride(), name


def test_float32_rounds_about_as_the_plain_blocks_do(model):
    images = torch.randn(8, 3, 32, 32)
    exact = one_pass(model, images.double(), folded=False)[0][0]
    ours, plain = (one_pass(model, images, folded=each)[0][0] - exact for each in (True, False))
    assert ours.norm() < 3 * plain.norm()


@pytest.mark.parametrize(
    ("images", "options", "blocks"),
    [
        (1, {}, 0),
        (2, {"frozen": ["layer1.0.bn1"]}, 5),
        (2, {"methods": [featmix.MoEx(layer="layer2.0.bn4")]}, 5),
        (2, {"methods": [featmix.ShakeDrop()]}, 0),
        (2, {"runtime": replace(CPU, precision="bfloat16")}, 0),
    ],
)
def test_a_block_that_folding_would_change_stays_plain(model, images, options, blocks):
    assert one_pass(model, torch.randn(images, 3, 8, 8), folded=True, **options)[1] == blocks
