import subprocess
import sys
from copy import deepcopy

import pytest
import torch
from torch import nn

import featmix
from featmix.config.training import OptimSettings
from featmix.data.loader import LabelledBatch
from featmix.tasks.classification.task import Classification
from featmix.training.optim import make_optimizer
from featmix.training.runtime import Runtime
from featmix.training.trainer import Trainer


def trainer(model, methods=(), device="cpu", precision="float32", **optim):
    net = featmix.Augmented(deepcopy(model), methods, num_classes=4)
    net.to(device, memory_format=torch.channels_last)
    optimizer = make_optimizer(net, OptimSettings(**optim))
    runtime = Runtime(torch.device(device), precision, 0, False)
    return Trainer(net, Classification(), optimizer, runtime, seed=0)


def batch(size, device="cpu"):
    images = torch.randn(size, 3, 4, 4, generator=torch.Generator().manual_seed(size))
    labels = torch.arange(size, device=device) % 4
    return LabelledBatch(images.to(device), labels, labels)


def convolution(*between):
    return nn.Sequential(nn.Conv2d(3, 8, 3), *between, nn.Flatten(), nn.Linear(32, 4))


def test_uneven_micro_batches_give_the_step_of_the_whole_batch():
    model, whole = convolution(), batch(7)
    one, split = trainer(model), trainer(model)
    micro_batches = [
        LabelledBatch(*(field[rows] for field in whole[:3])) for rows in (slice(5), slice(5, 7))
    ]
    torch.testing.assert_close(
        split.step(micro_batches, [5 / 7, 2 / 7], 0, 0), one.step([whole], [1.0], 0, 0)
    )
    torch.testing.assert_close(split.net.state_dict(), one.net.state_dict())


@pytest.mark.parametrize(
    ("settings", "plain"),
    [
        ({}, lambda p: torch.optim.SGD(p, 0.1, 0.9, weight_decay=1e-4, nesterov=True)),
        ({"nesterov": False}, lambda p: torch.optim.SGD(p, 0.1, 0.9, weight_decay=1e-4)),
        ({"momentum": 0}, lambda p: torch.optim.SGD(p, 0.1, weight_decay=1e-4)),
        ({"name": "adam"}, lambda p: torch.optim.Adam(p, 0.1, weight_decay=1e-4)),
        ({"name": "adamw"}, lambda p: torch.optim.AdamW(p, 0.1, weight_decay=1e-4)),
    ],
)
def test_the_tuned_step_equals_a_plain_one(settings, plain):
    model, data = convolution().double(), batch(8)
    data = data._replace(images=data.images.double())
    ours, optimizer = trainer(model, **settings), plain(model.parameters())
    for step in range(3):
        ours.step([data], [1.0], step, 0)
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(data.images), data.labels).backward()
        optimizer.step()
    torch.testing.assert_close(ours.net.model.state_dict(), model.state_dict())


def test_one_image_trains_unmixed_and_only_a_one_pixel_map_uses_running_statistics():
    wide, narrow = nn.BatchNorm2d(8), nn.BatchNorm2d(8)
    model = nn.Sequential(
        nn.Conv2d(3, 8, 3), wide, nn.Conv2d(8, 8, 2), narrow, nn.Flatten(), nn.Linear(8, 4)
    )
    ours = trainer(model, [featmix.Mixup(), featmix.MoEx(layer="1", p=1)])
    loss, mixed = ours.step([batch(1)], [1.0], 0, 0)
    trained = ours.net.model
    assert loss.isfinite() and mixed == 0
    assert (trained[1].num_batches_tracked, trained[3].num_batches_tracked) == (1, 0)
    assert trained[3].training and not torch.equal(trained[0].weight, model[0].weight)


def test_the_dry_run_changes_no_weight_no_statistic_and_no_state_of_the_task():
    class Counting(Classification):
        steps = 0

        def train_step(self, *arguments):
            self.steps += 1
            return super().train_step(*arguments)

        def state_dict(self):
            return {"steps": self.steps}

        def load_state_dict(self, state):
            self.steps = state["steps"]

    plain = trainer(convolution(nn.BatchNorm2d(8)))
    ours = Trainer(plain.net, Counting(), plain.optimizer, plain.runtime, seed=0)
    before = deepcopy(ours.net.state_dict())
    ours.prepare([batch(8)], compile=False)
    torch.testing.assert_close(ours.net.state_dict(), before, rtol=0, atol=0)
    assert ours.task.steps == 0 and all(p.grad is None for p in ours.net.parameters())


def test_loss_scaling_that_skips_the_first_step_leaves_no_trace():
    ours = trainer(convolution(), precision="float16")
    before, data = deepcopy(ours.net.model.state_dict()), batch(8)
    ours.step([data._replace(images=data.images * 1e3)], [1.0], 0, 0)
    assert ours.scaler.get_scale() < 2**16
    torch.testing.assert_close(ours.net.model.state_dict(), before, rtol=0, atol=0)
    assert not any(state["momentum_buffer"].any() for state in ours.optimizer.state.values())


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["float32", "bfloat16", "float16"])
def test_a_step_never_waits_for_the_device(precision):
    methods = [featmix.CutMix(p=1), featmix.MoEx(layer="1", p=1)]
    ours = trainer(convolution(nn.BatchNorm2d(8)), methods, "cuda", precision)
    data = batch(8, "cuda")
    ours.step([data], [1.0], 0, 0)
    torch.cuda.set_sync_debug_mode("error")
    try:
        values = ours.step([data], [1.0], 1, 0)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert values.isfinite().all()


@pytest.mark.parametrize(
    ("call", "own", "expected"),
    [
        ("main()", None, "PASSIVE"),
        ("main()", "ACTIVE", "ACTIVE"),
        ("main(['--version'])", None, "None"),
    ],
)
def test_only_the_command_lets_idle_threads_sleep(monkeypatch, call, own, expected):
    monkeypatch.delenv("OMP_WAIT_POLICY", raising=False)
    if own:
        monkeypatch.setenv("OMP_WAIT_POLICY", own)
    script = (
        "import os, sys; from featmix.cli.main import main; assert 'torch' not in sys.modules;"
        f"{call}; print(os.environ.get('OMP_WAIT_POLICY'))"
    )
    out = subprocess.check_output([sys.executable, "-c", script, "--version"], text=True)
    assert out.split()[-1] == expected
