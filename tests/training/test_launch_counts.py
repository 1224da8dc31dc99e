"""What the host does in a steady step with the default switches, loading included."""

from contextlib import closing, contextmanager

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from featmix.config.compose import config_from
from featmix.training.loop import make_training
from featmix.training.prepare import build_trainer, prepare_run
from tests.data.copies import cifar
from tests.emulated_gpu.rules import launches_a_kernel
from tests.tasks.tiny_tasks import DETECTION, SHAPES

pytestmark = pytest.mark.gpu


class Counting(TorchDispatchMode):
    launches = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        out = operator(*args, **kwargs or {})
        on_gpu = any(getattr(leaf, "is_cuda", False) for leaf in tree_leaves((args, out)))
        self.launches += on_gpu and launches_a_kernel(operator)
        return out


@contextmanager
def never_waiting():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@contextmanager
def after_one_step(*overrides):
    """Yields the trainer, and further batches of two."""
    training = make_training(
        build_trainer(prepare_run(config_from([*overrides, "runtime.device=cuda"])).context)
    )
    trainer = training.trainer
    with closing(training.loader) as loader, trainer.runtime.configured():
        batches = loader.batches([np.arange(2)] * 5, 0)
        first = next(batches)
        trainer.prepare([first], False)
        trainer.step([first], [1.0], 0, 0.0)
        yield trainer, batches


@pytest.mark.slow
@pytest.mark.parametrize(
    "recipe",
    ["experiment=moex/cifar100_pyramidnet200", "dataset=cifar100 backbone=resnet110 aug=moex"],
)
def test_a_deep_networks_step_takes_at_most_40_launches_and_never_waits(tmp_path, recipe):
    cifar(tmp_path / "cifar-100-python", "cifar100")
    small = (f"dataset.root={tmp_path}", "dataset.image_size=8")
    with after_one_step(*recipe.split(), *small) as (trainer, batches):
        for step in (1, 2):
            with never_waiting(), Counting() as counted:
                trainer.step([next(batches)], [1.0], step, 0.0)
            assert 0 < counted.launches <= 40


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
def test_clipping_and_an_ema_never_wait(precision):
    recipe = ("optim=adamw", "optim.clip_norm=1", "train.ema_decay=0.9", "backbone.depth=8")
    with after_one_step(*recipe, f"runtime.precision={precision}") as (trainer, batches):
        before = {name: tensor.clone() for name, tensor in trainer.ema.state.items()}
        with never_waiting():
            trainer.step([next(batches)], [1.0], 1, 0.0)
    assert not all(torch.equal(before[name], trainer.ema.state[name]) for name in before)


@pytest.mark.slow
def test_a_pointnet_step_takes_at_most_600_launches(task_data):
    recipe = ("dataset=modelnet10", f"dataset.root={task_data}", "aug=moex", "aug.moex.p=1")
    with after_one_step(*recipe) as (trainer, batches), Counting() as counted:
        trainer.step([batch := next(batches)], [1.0], 1, 0.0)
    assert batch.images.shape[1] == 1024 and 0 < counted.launches <= 600


@pytest.mark.parametrize("task", [SHAPES, DETECTION], ids=["shapes", "detection"])
def test_uploads_never_wait(task_data, task):
    with after_one_step(*task[:-1], f"dataset.root={task_data}") as (_, batches), never_waiting():
        assert [batch.images.is_cuda for batch in batches] == [True] * 4
