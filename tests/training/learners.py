"""Small learners, and a few steps of them through the fast paths."""

from copy import deepcopy

import torch

import featmix
from featmix.data.batch import Batch
from featmix.training.classification import Classification
from featmix.training.fast_paths import fast_paths
from featmix.training.optimizer import make_optimizer
from featmix.training.runtime import Runtime
from featmix.training.settings import OptimSettings
from featmix.training.step import Learner


def learner(model, methods=(), device="cpu", **switches):
    torch.manual_seed(0)
    net = featmix.Augmented(deepcopy(model), methods, num_classes=4)
    net.to(device, memory_format=torch.channels_last)
    net.check(batch(0, device=device).images)
    runtime = Runtime(torch.device(device), "float32", 0, True, **switches)
    return Learner(net, Classification(), make_optimizer(net, OptimSettings(lr=0.01)), runtime, 0)


def batch(step, size=6, device="cpu"):
    images = torch.randn(size, 3, 32, 32, generator=torch.Generator().manual_seed(step))
    labels = (torch.arange(size, device=device) + step) % 4
    return Batch(images.to(device, memory_format=torch.channels_last), labels, labels)


def trained(learner, compile=False, sizes=(6, 6, 1, 6)):
    device = learner.runtime.device
    with (
        learner.runtime.configured(),
        fast_paths(learner, lambda: [batch(9, device=device)], compile) as in_use,
        torch._dynamo.config.patch(error_on_recompile=True),
    ):
        assert in_use.compiled == compile
        learner.enter_training_mode()
        for step, size in enumerate(sizes):
            learner.set_rate(1 / (1 + step))
            learner.step([batch(step, size, device)], size, step, 0.0)
    assert not any("forward" in vars(module) for module in learner.net.modules())
    return learner.net.state_dict()
