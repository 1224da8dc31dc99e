"""A task's own test hooks must give what `predict` and `load_run` give."""

import subprocess
import sys

import pytest

from featmix import Classification, FeatmixError
from featmix.config.compose import config_from
from featmix.training.prepare import build_trainer, prepare_run


class OtherTraining(Classification):
    def build_loader(self, samples, split):
        return super().build_loader(samples.subset([0]) if split == "train" else samples, split)


class OtherMetrics(Classification):
    def eval_step(self, net, batch):
        return {"logits": net(batch.images), "labels": batch.labels}


class TrainingCrop(Classification):
    def build_loader(self, samples, split):
        return super().build_loader(samples, "train")


class Mirrored(Classification):
    def eval_step(self, net, batch):
        return {"logits": net(batch.images) + net(batch.images.flip(3))}


class Adjusted(Classification):
    def eval_step(self, net, batch):
        return super().eval_step(lambda images: 2 * net(images), batch)


@pytest.fixture(scope="module")
def trainer():
    network = ["backbone=resnet20", "backbone.depth=8", "runtime.device=cpu", "runtime.workers=0"]
    return build_trainer(prepare_run(config_from(network)).context)


def inference_model(kind, trainer):
    task = kind()
    task.setup(trainer.task.context)
    return task.inference_model(trainer.net.eval(), "")


@pytest.mark.parametrize("kind", [OtherTraining, OtherMetrics])
def test_hooks_that_change_no_prediction_pass(trainer, capsys, kind):
    assert inference_model(kind, trainer).classes and "warning" not in capsys.readouterr().err


@pytest.mark.parametrize("kind", [TrainingCrop, Mirrored, Adjusted])
def test_hooks_that_change_the_predictions_are_refused(trainer, kind):
    with pytest.raises(FeatmixError, match="class_logits"):
        inference_model(kind, trainer)


@pytest.mark.slow
def test_check_method_needs_no_import_of_its_own():
    subprocess.run(
        [sys.executable, "-c", "import featmix; featmix.testing.check_method"], check=True
    )
