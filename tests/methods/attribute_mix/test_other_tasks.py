"""Attribute Mix with a task that keeps its own heads."""

from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import torch
from torch import nn

import featmix
from featmix.cli.main import main
from featmix.config.compose import config_from
from featmix.methods.attribute_mix.method import AveragedAttributeMix
from featmix.training.prepare import build_trainer, prepare_run
from tests.running import command, folders, result, rows
from tests.tasks.tiny_tasks import DIGITS
from tests.training.trainers import replayed_step

MIXING = (*DIGITS, "aug=attribute_mix", "aug.attribute_mix.k=2", "mining.epochs=1")
TWO_SCALE = Path(__file__).parents[3] / "examples" / "two_scale.py"


@pytest.mark.parametrize(("labels", "share"), [("all", 0.75), ("slot", 0.25)])
def test_targets_are_the_mean_over_the_attributes(labels, share):
    net = featmix.Augmented(nn.Flatten(), [AveragedAttributeMix(labels=labels)], num_classes=2)
    images, masks = torch.arange(2.0).view(2, 1, 1, 1).repeat(1, 1, 1, 3), torch.tensor([1, 2, 3])
    plan = net.draw((0,), images.shape, 0.0, perm=torch.tensor([1, 0]))
    plan.draws["attribute_mix"] |= {"lam": torch.tensor([0.25, 1]), "slot": torch.tensor([1, 1])}
    out = net.run(images, torch.arange(2), plan, masks.byte().expand(2, 1, 3))
    assert out.images.flatten().tolist() == [0, 0.75, 0, 1, 1, 1]
    assert out.targets.flatten().tolist() == pytest.approx([1 - share, share, 0, 1])
    assert not net.draw((0,), (100, 1, 1, 3), 0.0).draws["attribute_mix"]["depth"].any()


@pytest.mark.slow
@patch("featmix.methods.attribute_mix.plots.save_sheet")
@patch("featmix.tasks.classification.plots.save_sheet")
@patch("featmix.tasks.classification.views.WithViews.plot_results")
def test_all_tasks_mix_with_the_masks_of_one_stage(_views, _samples, _masks, tmp_path):
    tasks = ("s3n", "mge_cnn", "two_scale")
    for task in tasks:
        arguments = command(tmp_path, f"task={task}", "train.epochs=1", base=MIXING)
        assert main([*arguments, "--plugin", str(TWO_SCALE)]) == 0
        (folder,) = folders(tmp_path, f"{task}-attribute_mix")
        assert rows(folder)[-1]["train/mixed_share"] > 0 and "mining_epochs" not in result(folder)
    (mining,) = folders(tmp_path, "mining")
    plain = prepare_run(config_from(command(tmp_path, base=MIXING)[1:]))
    assert plain.needs["mining"].folder.path == mining
    assert featmix.load_run(folder)(torch.zeros(2, 3, 8, 8)).shape == (2, 10)


@pytest.mark.slow
@pytest.mark.gpu
def test_a_replayed_step_reads_its_own_batchs_masks():
    on_gpu = ("task=s3n", "runtime.device=cuda", "runtime.deterministic=true")
    trainer = build_trainer(prepare_run(config_from([*MIXING, *on_gpu])).context)
    task = trainer.task
    task.train_masks[2:] = 1
    loader = task.build_loader(task.train_samples(), "train")
    first, second = loader.batches([np.arange(2), np.arange(2, 4)], 0)
    plan = task.draw(trainer.net, second, (0,), 0.0)
    plan.perm.copy_(torch.tensor([1, 0]))
    plan.draws["attribute_mix"]["slot"].zero_()
    with trainer.runtime.configured():
        loss, mixed, *_ = replayed_step(trainer, first)(second, plan, 1.0)
        assert mixed == 2 and loss == trainer.forward_backward(second, plan, 1.0)[0]


@pytest.mark.parametrize(
    ("typed", "words"),
    [
        ("aug=attribute_mix_plus aug.attribute_mix_plus.pool=.", "needs a teacher with the"),
        ("aug.attribute_mix.mix=false", "Its control is aug=none"),
        ("aug.attribute_mix.erased=0.5", "would have no effect: task=s3n has no attribute maps"),
    ],
)
def test_what_needs_the_attribute_head_is_refused(typed, words, tmp_path, capsys):
    assert main(command(tmp_path, "task=s3n", *typed.split(), base=MIXING)) == 1
    assert words in capsys.readouterr().err
