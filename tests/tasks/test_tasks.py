"""The built-in tasks beside classification, through the commands."""

import json
import shutil
import signal

import numpy as np
import pytest
import torch
from PIL import Image

import featmix
from featmix.cli.main import main
from featmix.config.compose import config_from
from featmix.errors import FeatmixError
from featmix.training.prepare import build_trainer, prepare_run
from tests import running
from tests.report.made_up import read_csv
from tests.running import command, folders, result, rows, same_weights, untimed, weights
from tests.tasks.tiny_tasks import DETECTION, MGE_CNN, S3N, SHAPES, SPEECH, TRANSLATION
from tests.tiles import drawn_tiles, is_blank
from tests.training.trainers import replayed_step

STEP = "featmix.training.trainer.Trainer.step"
TASKS = {
    "shapes": (*SHAPES, "aug=moex"),
    "speech": (*SPEECH, "aug=[cutmix,moex]"),
    "detection": (*DETECTION, "aug=stochastic_depth"),
    "s3n": (*S3N, "aug=moex"),
    "mge_cnn": (*MGE_CNN, "aug=[cutmix,moex]"),
    "translation": (*TRANSLATION, "aug=moex"),
}
WITH_VIEWS = ["s3n", "mge_cnn"]


@pytest.fixture(scope="module", params=TASKS)
def task(request, task_data):
    root = () if request.param in WITH_VIEWS else (f"dataset.root='{task_data}'",)
    return (*TASKS[request.param], *root)


def has_views(task):
    return any(f"task={name}" in task for name in WITH_VIEWS)


@pytest.fixture(scope="module")
def unbroken(task, tmp_path_factory):
    return running.train(tmp_path_factory.mktemp("unbroken"), base=task)


@pytest.mark.slow
def test_a_killed_run_ends_as_an_unbroken_one(task, unbroken, tmp_path):
    killed = command(tmp_path, "run.checkpoint_minutes=0", base=task)
    assert running.signalled(killed, STEP, 5, signal.SIGKILL) == -9
    resumed = running.train(tmp_path, "runtime.workers=2", base=task)
    assert resumed.name == unbroken.name and same_weights(resumed, unbroken)
    assert len(rows(resumed)) == 6 and untimed(rows(resumed)) == untimed(rows(unbroken))
    assert result(resumed)["last"] == result(unbroken)["last"]


def test_a_run_scores_its_last_epoch(unbroken, capsys):
    capsys.readouterr()
    assert main(["eval", str(unbroken), "runtime.device=cpu"]) == 0
    scores, last = json.loads(capsys.readouterr().out), result(unbroken)["last"]
    assert scores == {key: last[key] for key in last if key != "epoch"} | {
        "test_examples": result(unbroken)["test_examples"]
    }


@pytest.mark.parametrize("task", ["shapes", "detection", "translation"], indirect=True)
def test_a_run_is_scored_without_its_training_samples(unbroken, task_data, tmp_path, capsys):
    copy = shutil.copytree(task_data, tmp_path / "data", ignore=shutil.ignore_patterns("train*"))
    capsys.readouterr()
    assert main(["eval", str(unbroken), f"dataset.root={copy}", "runtime.device=cpu"]) == 0
    name = result(unbroken)["metric"]["name"]
    assert json.loads(capsys.readouterr().out)[name] == result(unbroken)["last"][name]


def test_predicting_and_exporting_work_or_get_a_clear_line(task, unbroken, tmp_path, capsys):
    if has_views(task):
        Image.linear_gradient("L").save(photo := tmp_path / "photo.png")
        assert main(["predict", str(unbroken), str(photo), "--out", str(tmp_path / "p.csv")]) == 0
        assert "photo.png" in (tmp_path / "p.csv").read_text()
        model, images = featmix.load_run(unbroken), torch.randn(3, 3, 8, 8)
        torch.testing.assert_close(model(images), torch.cat([model(x[None]) for x in images]))
        assert main(["export", str(unbroken), "--out", str(tmp_path / "out")]) == 1
        assert "more than its backbone" in capsys.readouterr().err
        return
    for name, inputs in (("predict", [str(tmp_path)]), ("export", [])):
        if name == "predict" and {"dataset=text_folder", "dataset=speech_commands"} & set(task):
            continue  # tested with the task
        assert main([name, str(unbroken), *inputs, "--out", str(tmp_path / "out")]) == 1
        assert f"does not support featmix {name}" in capsys.readouterr().err
    with pytest.raises(FeatmixError, match=r"does not support featmix\.load_run"):
        featmix.load_run(unbroken)


@pytest.mark.slow
def test_two_ranks_train_together_and_score_as_one(task, tmp_path, capsys):
    assert running.on_ranks(2, command(tmp_path, "train.batch_size=4", base=task)) == [0, 0]
    (folder,) = folders(tmp_path)
    capsys.readouterr()
    assert main(["eval", str(folder), "runtime.device=cpu"]) == 0
    name = result(folder)["metric"]["name"]
    assert json.loads(capsys.readouterr().out)[name] == result(folder)["last"][name]


@pytest.mark.slow
@pytest.mark.gpu
@pytest.mark.parametrize("name", WITH_VIEWS)
def test_a_step_never_waits_for_the_gpu_and_replays_exactly(name):
    on_gpu = ("runtime.device=cuda", "runtime.deterministic=true", "runtime.cuda_graph=false")
    trainer = build_trainer(prepare_run(config_from([*TASKS[name], *on_gpu])).context)
    loader = trainer.task.build_loader(trainer.task.train_samples(), "train")
    first, second = loader.batches([np.arange(2), np.arange(2, 4)], 0)
    with trainer.runtime.configured():
        replayed = replayed_step(trainer, first)
        plan = trainer.task.draw(trainer.net, second, (1,), 1.0).forced(True)
        found, expected = (f(second, plan, 1.0) for f in (replayed, trainer.forward_backward))
    assert found.is_cuda and found.isfinite().all() and found.equal(expected)


@pytest.mark.slow
@pytest.mark.gpu
@pytest.mark.parametrize("name", WITH_VIEWS)
def test_a_whole_run_with_cutmix_on_the_gpu(name, tmp_path):
    on_gpu = ("runtime.device=cuda", "runtime.precision=float16", "runtime.cuda_graph=false")
    mixing = ("aug=cutmix", "aug.cutmix.p=1", "train.epochs=1", "dataset.train_size=8")
    folder = running.train(tmp_path, *on_gpu, *mixing, base=TASKS[name])
    assert rows(folder)[-1]["train/mixed_share"] > 0 and np.isfinite(result(folder)["last"]["loss"])


def test_a_report_gives_the_tasks_metric_and_its_direction(task, unbroken, tmp_path, capsys):
    assert main(["report", str(unbroken.parent), "--out", str(tmp_path)]) == 0
    is_detection = "dataset=voc" in task
    name, heading = ("map07", "higher is better") if is_detection else ("top1_error", "lower is")
    if "dataset=text_folder" in task:
        name, heading = "bleu", "tokenised BLEU, higher is better"
    assert heading in " ".join(capsys.readouterr().out.split())
    assert float(read_csv(tmp_path)[0]["last_mean"]) == result(unbroken)["last"][name]
    assert (unbroken / "detections.png").exists() == is_detection
    assert (unbroken / "views.png").exists() == has_views(task)


@pytest.mark.slow
@pytest.mark.parametrize("task", [name for name in TASKS if name != "translation"], indirect=True)
def test_preview_draws_the_samples(task, tmp_path):
    with drawn_tiles() as tiles:
        assert main(["preview", *task, "--out", str(tmp_path / "samples.png")]) == 0
    assert len(tiles) >= 4 and not any(map(is_blank, tiles))
    assert (tmp_path / "samples.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("dataset=voc aug=cutmix", "brings no boxes along.*pretraining.aug=cutmix"),
        ("dataset=voc aug=moex", "a detector learns from boxes.*pretraining.aug=moex"),
        ("dataset=voc aug=cutout", "can hide an object"),
        ("dataset=voc aug=attribute_mix", "backbone.weights=RUN"),
        ("dataset=voc dataset.crop=window", "it is for images"),
        ("dataset=voc dataset.test_split=test", "as in 2012/val"),
        ("dataset=voc backbone=pointnet2", "gives images, and pointnet2 reads point clouds"),
        ("dataset=modelnet10 aug=cutmix", "a point cloud has no grid"),
        ("dataset=modelnet10 backbone=resnet20", "Use backbone=pointnet2"),
        ("dataset=modelnet10 dataset.image_size=64", "holds shapes"),
        ("dataset=modelnet10 runtime.compile=true", "change size from step to step"),
        ("dataset=iwslt14 aug=mixup", "a sentence has no grid.*These do: moex\\."),
        ("dataset=iwslt14 aug=label_smoothing", "set translator.label_smoothing"),
        ("dataset=iwslt14 backbone=resnet20", "Use backbone=dynamic_conv"),
        ("dataset=iwslt14 dataset.merges=5", "in the file `code`"),
        ("dataset=multi30k dataset.source_language=en", "two different suffixes"),
        ("dataset=multi30k train.drop_last=true", "batches by tokens"),
        ("dataset=multi30k backbone.weights=run", "starts from scratch"),
        ("dataset=multi30k optim.warmup_steps=0", "needs optim.warmup_steps"),
        ("dataset=multi30k optim.warmup_epochs=1", "are both set"),
        ("dataset=speech_commands aug=attribute_mix", "its stages read photographs"),
        ("dataset=speech_commands dataset.flip=false", "holds audio clips"),
        ("dataset=audio_folder dataset.version=2", "it needs dataset=speech_commands"),
        ("detector.channels=8", "it belongs to task=detection"),
    ],
)
def test_what_does_not_suit_a_task_is_refused_with_the_reason(overrides, message):
    with pytest.raises(FeatmixError, match=message):
        config_from(overrides.split())


def test_a_detector_needs_four_strides(task_data):
    with pytest.raises(FeatmixError, match="strides 4, 8, 16 and 32"):
        chosen = ["backbone=resnet20", "backbone.pretrained=false"]
        prepare_run(config_from(["dataset=voc", *chosen, f"dataset.root='{task_data}'"]))


@pytest.mark.parametrize("method", ["dropblock", "crossnorm", "stochastic_depth"])
def test_a_method_that_suits_boxes_changes_the_detectors_loss(task_data, method):
    losses = []
    for aug in ("none", method):
        run = prepare_run(config_from([*DETECTION, f"dataset.root='{task_data}'", f"aug={aug}"]))
        trainer, context = build_trainer(run.context, run.needs), run.context
        (batch,) = trainer.task.build_loader(context.dataset.train, "train").batches(
            [torch.arange(4).numpy()], 0
        )
        trainer.enter_training_mode()
        trainer.set_lr(0.0)
        losses.append([trainer.step([batch], [1.0], step, 1.0)[0].item() for step in range(4)])
    assert losses[0] != losses[1] and torch.tensor(losses).isfinite().all()


def test_a_detector_starts_from_a_classification_runs_folder(task_data, tmp_path):
    network = [line for line in DETECTION if line.startswith("backbone")]
    digits = ("dataset.image_size=32", "dataset.train_size=20", "dataset.test_size=10")
    first = running.train(tmp_path, *network, *digits, "aug=moex", base=running.TINY[3:])
    start = (f"dataset.root='{task_data}'", f"backbone.weights='{first}'")
    second = running.train(tmp_path, *start, base=[o for o in DETECTION if "pretrained" not in o])
    before, after = weights(first), weights(second)
    kept = {
        n for n in before if f"backbone.{n}" in after and before[n].equal(after[f"backbone.{n}"])
    }
    trained = {
        n for n in before if n.startswith(("layer2", "layer3", "layer4")) and before[n].ndim == 4
    }
    assert trained and kept == set(before) - trained - {"fc.weight", "fc.bias"}
    normalisation = [
        result(run)["provenance"]["identity"]["normalisation"] for run in (first, second)
    ]
    assert normalisation[0] == normalisation[1]


@pytest.mark.slow
def test_a_small_detector_learns_drawn_boxes(task_data, tmp_path):
    longer = ("train.epochs=40", "train.eval_every=40", "dataset.test_split=2007/trainval")
    same = ("dataset.train_split=2007/trainval", "dataset.flip=false", "dataset.smallest_scale=1")
    # At a constant learning rate, the last epoch's score swings with the CPU's rounding.
    settled = ("optim.schedule=cosine", f"dataset.root='{task_data}'")
    folder = running.train(tmp_path, *longer, *same, *settled, base=DETECTION)
    assert result(folder)["last"]["map07"] > 50
