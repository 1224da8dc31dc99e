import math

import numpy as np
import pytest
import torch

from featmix.config.compose import config_from
from featmix.tasks.detection.task import detect
from featmix.training.prepare import build_trainer, create_task, prepare_run
from tests.tasks.tiny_tasks import DETECTION


def trainer_and_batch(root, *overrides):
    run = prepare_run(config_from([*DETECTION, f"dataset.root='{root}'", *overrides]))
    (batch,) = (
        create_task(run.context)
        .build_loader(run.context.dataset.train, "test")
        .batches([np.arange(2)], 0)
    )
    return build_trainer(run.context, run.needs), batch


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_boxes_keep_their_places_under_bfloat16(task_data, device):
    """Without offsets a detection is an anchor, and bfloat16 has no odd number above 256."""
    found, large = [], ("dataset.image_size=320", "detector.smallest_anchor=598")
    for precision in ("float32", "bfloat16"):
        chosen = (f"runtime.precision={precision}", f"runtime.device={device}")
        trainer, batch = trainer_and_batch(task_data, *large, *chosen)
        model = trainer.net.eval().model
        for parameter in (*model.rpn.head.parameters(), *model.get_classifier().parameters()):
            parameter.detach().zero_()
        with torch.no_grad(), trainer.runtime.autocast():
            found.append(detect(trainer.net, batch)[0].boxes)
    assert not torch.equal(found[0], found[0].bfloat16().float())
    torch.testing.assert_close(*found)


@pytest.mark.parametrize("layer", ["backbone.conv1", "rpn.head", "roi_heads.box_head"])
def test_an_overflow_anywhere_gives_no_score(task_data, layer):
    trainer, batch = trainer_and_batch(task_data)
    next(trainer.net.model.get_submodule(layer).parameters()).detach().fill_(math.inf)
    with torch.no_grad():
        outputs = trainer.task.eval_step(trainer.net.eval(), batch)
    assert math.isnan(trainer.task.compute_metrics([outputs])["map07"])
