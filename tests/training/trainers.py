"""Small trainers, and a few steps of them through the fast paths."""

from copy import deepcopy

import torch

import featmix
from featmix.config.training import OptimSettings
from featmix.data.loader import LabelledBatch
from featmix.tasks.classification.task import Classification
from featmix.training.cuda_graph import StepGraph
from featmix.training.fast_paths import sparing_buffers
from featmix.training.optim import make_optimizer
from featmix.training.runtime import Runtime
from featmix.training.trainer import Trainer


def trainer(model, methods=(), device="cpu", **switches):
    torch.manual_seed(0)
    net = featmix.Augmented(deepcopy(model), methods, num_classes=4)
    net.to(device, memory_format=torch.channels_last)
    net.check(batch(0, device=device).images)
    runtime = Runtime(torch.device(device), "float32", 0, True, **switches)
    return Trainer(net, Classification(), make_optimizer(net, OptimSettings(lr=0.01)), runtime, 0)


def batch(step, size=6, device="cpu"):
    images = torch.randn(size, 3, 32, 32, generator=torch.Generator().manual_seed(step))
    labels = (torch.arange(size, device=device) + step) % 4
    return LabelledBatch(images.to(device, memory_format=torch.channels_last), labels, labels)


def replayed_step(trainer, sample):
    """The trainer's forward and backward pass as a CUDA graph. Its capture refuses any wait."""
    trainer.enter_training_mode()
    plan = trainer.task.draw(trainer.net, sample, (), 0.0)
    with sparing_buffers(trainer.net, in_place=True):
        graph = StepGraph(trainer.net, trainer.forward_backward, sample, plan)
    return lambda batch, plan, _weight: graph.replay(batch, plan)


def trained(trainer, compile=False, sizes=(6, 6, 1, 6)):
    device = trainer.runtime.device
    with trainer.runtime.configured():
        assert trainer.prepare([batch(9, device=device)], compile).compiled == compile
        trainer.enter_training_mode()
        with torch._dynamo.config.patch(error_on_recompile=True):
            for step, size in enumerate(sizes):
                trainer.set_lr(1 / (1 + step))
                trainer.step([batch(step, size, device)], [1.0], step, 0.0)
    assert not any("forward" in vars(module) for module in trainer.net.modules())
    return trainer.net.state_dict()
