"""Six steps of the MoEx authors' PyramidNet, through featmix's own step and optimiser."""

from pathlib import Path

import numpy as np
import pytest
import torch

import featmix
from featmix.config.training import OptimSettings
from featmix.data.loader import LabelledBatch
from featmix.tasks.classification.task import Classification
from featmix.training.optim import make_optimizer
from featmix.training.runtime import Runtime
from featmix.training.trainer import Trainer
from tests.running import needs_compiler

GOLDEN = np.load(Path(__file__).parents[1] / "golden" / "pyramidnet_steps.npz")
MEAN, STD = np.array([125.3, 123.0, 113.9]), np.array([63.0, 62.1, 66.7])


# At this lr a change of 1e-7 grows to 1e-3 or more by step six, so float32 is held to three.
@pytest.mark.slow
@pytest.mark.parametrize(
    ("device", "dtype", "steps", "tolerance", "fast_path"),
    [
        *(
            pytest.param(device, *case, marks=[pytest.mark.gpu] * (device == "cuda"))
            for device in ("cpu", "cuda")
            for case in (
                (torch.float64, 6, 1e-7, None),
                (torch.float32, 3, 1e-4, None),
                (torch.float64, 6, 1e-7, "recompute"),
            )
        ),
        pytest.param("cpu", torch.float64, 6, 1e-7, "compile", marks=needs_compiler),
        pytest.param(
            "cuda", torch.float64, 6, 1e-7, "compile", marks=pytest.mark.gpu(emulated=False)
        ),
    ],
)
def test_steps_match_the_authors(device, dtype, steps, tolerance, fast_path):
    model = featmix.create_backbone("pyramidnet", num_classes=10, depth=20, alpha=20)
    model.load_state_dict(
        {name[5:]: torch.from_numpy(GOLDEN[name]) for name in GOLDEN if name.startswith("init/")}
    )
    net = featmix.Augmented(model, [featmix.MoEx(lam=0.9)], num_classes=10)
    net.to(device, dtype, memory_format=torch.channels_last)
    runtime = Runtime(torch.device(device), "float32", 0, False, recompute=fast_path == "recompute")
    trainer = Trainer(
        net, Classification(), make_optimizer(net, OptimSettings(lr=0.25)), runtime, 0
    )
    logits = []
    model.register_forward_hook(lambda _module, _inputs, output: logits.append(output))
    draw = net.draw

    def agrees(ours, name, step=...):
        theirs = GOLDEN[name][step]
        difference = ours.detach().cpu().numpy() - theirs
        return np.linalg.norm(difference) <= tolerance * np.linalg.norm(theirs)

    def batch(step):
        images = (GOLDEN["images"][step] - MEAN[:, None, None]) / STD[:, None, None]
        images = torch.from_numpy(images).to(device, dtype, memory_format=torch.channels_last)
        labels = torch.from_numpy(GOLDEN["labels"][step]).to(device)
        return LabelledBatch(images, labels, labels)

    net.check(batch(0).images)
    compile = fast_path == "compile"
    with runtime.configured():
        assert trainer.prepare([batch(0)], compile).compiled == compile
        for step in range(steps):
            on, perm = bool(GOLDEN["exchanged"][step]), torch.from_numpy(GOLDEN["perm"][step])
            plan = draw((), batch(step).images.shape, coin=on, perm=perm)
            net.draw = lambda *_, plan=plan: plan
            loss, _ = trainer.step([batch(step)], [1.0], step, 0.0)
            assert agrees(loss, "loss", step)
            assert agrees(logits[-1], "logits", step)
    for name in ("conv1.weight", "fc.bias") if steps == 6 else ():
        assert agrees(model.state_dict()[name], f"final/{name}")
