import csv
import shutil

import numpy as np
import pytest
import torch

from featmix.backbones.create import create_backbone
from featmix.cli.main import main
from featmix.config.compose import config_from
from featmix.training.prepare import build_trainer, prepare_run
from tests import running
from tests.augment.nets import ON_RESNETS
from tests.tasks.sounds import WORDS, tone, write
from tests.tasks.tiny_tasks import SPEECH
from tests.training.trainers import replayed_step


def trainer_for(root, *overrides):
    typed = {override.partition("=")[0] for override in overrides}
    typed |= {"backbone.depth"} if "backbone" in typed else set()
    kept = [each for each in SPEECH if each.partition("=")[0] not in typed]
    return build_trainer(
        prepare_run(config_from([*kept, f"dataset.root='{root}'", *overrides])).context
    )


def batches(task, split, index_batches, epoch=0):
    loader = task.build_loader(task.train_samples(), split)
    return list(loader.batches([np.array(each) for each in index_batches], epoch))


def test_a_batch_depends_on_its_epoch_and_indices_alone(task_data):
    task = trainer_for(task_data).task
    first, second = (batch.images for batch in batches(task, "train", [[0, 1], [4, 4, 4, 12]]))
    assert second.shape == (4, 1, 16, 16) and second.isfinite().all()
    assert second.equal(batches(task, "train", [[4, 4, 4, 12]])[0].images)
    assert not first.equal(batches(task, "train", [[0, 1]], epoch=1)[0].images)
    assert len(second.unique(dim=0)) == 4
    together, alone = (batch.images for batch in batches(task, "test", [[0, 5], [5]], epoch=1))
    torch.testing.assert_close(together[1:], alone)
    plain = trainer_for(task_data, "task.speech.p=0").task
    assert batches(plain, "train", [[5]])[0].images.equal(alone)


def test_an_epoch_draws_the_classes_equally_often(task_data):
    task = trainer_for(task_data).task
    clips = task.train_samples()
    drawn = np.concatenate([b for epoch in range(300) for b in task.batch_indices(clips, epoch)])
    shares = np.bincount(clips.labels[drawn]) / (300 * len(clips))
    np.testing.assert_allclose(shares, 0.25, atol=0.02)
    task.balanced = False
    assert sorted(np.concatenate(task.batch_indices(clips, 0))) == list(range(13))


@pytest.mark.parametrize("method", sorted(ON_RESNETS.keys() - {"attribute_mix"}))
def test_a_method_trains_on_spectrograms_that_are_not_square(task_data, method):
    trainer = trainer_for(task_data, f"aug={method}", "task.speech.mels=12")
    (batch,) = batches(trainer.task, "train", [[0, 4, 8, 12]])
    trainer.enter_training_mode()
    plan = trainer.task.draw(trainer.net, batch, (0,), 1.0).forced(True)
    loss = trainer.task.train_step(trainer.net, batch, plan).loss
    loss.backward()
    assert loss.isfinite() and trainer.net.model.conv1.weight.grad.isfinite().all()


@pytest.mark.parametrize(
    "backbone",
    [
        "backbone=densenet100 backbone.depth=10",
        "backbone=wrn28_10 backbone.depth=10 backbone.width=1",
        "backbone=pyramidnet200 backbone.depth=11 backbone.alpha=6",
        "backbone=timm backbone.name=test_vit task.speech.mels=32",
    ],
)
def test_a_network_reads_one_channel(task_data, backbone):
    trainer = trainer_for(task_data, *backbone.split())
    inputs = trainer.task.example_batch()
    assert inputs.shape[1] == 1 and trainer.net.model(inputs).shape == (2, 12)


def test_an_image_networks_weights_see_a_spectrogram_as_grey(task_data, tmp_path):
    rgb = create_backbone("cifar_resnet", 12, depth=8).eval()
    torch.save(rgb.state_dict(), path := tmp_path / "rgb.pt")
    model = trainer_for(task_data, f"backbone.weights='{path}'").net.model.eval()
    grey = torch.randn(2, 1, 16, 16)
    expected = rgb.forward_features(grey.expand(-1, 3, -1, -1))
    torch.testing.assert_close(model.forward_features(grey), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.slow
@pytest.mark.gpu
def test_loading_and_a_step_never_wait_for_the_gpu(task_data):
    on_gpu = ("runtime.device=cuda", "runtime.deterministic=true", "runtime.cuda_graph=false")
    trainer = trainer_for(task_data, "aug=[cutmix,moex]", *on_gpu)
    with trainer.runtime.configured():
        torch.cuda.set_sync_debug_mode("error")
        try:
            first, second = batches(trainer.task, "train", [[0, 4], [8, 12]])
            (tested,) = batches(trainer.task, "test", [[0, 4]])
        finally:
            torch.cuda.set_sync_debug_mode("default")
        replayed = replayed_step(trainer, first)
        plan = trainer.task.draw(trainer.net, second, (1,), 1.0).forced(True)
        found, expected = (f(second, plan, 1.0) for f in (replayed, trainer.forward_backward))
    assert found.is_cuda and found.isfinite().all() and found.equal(expected)
    (on_cpu,) = batches(trainer_for(task_data).task, "test", [[0, 4]])
    torch.testing.assert_close(tested.images.cpu(), on_cpu.images, atol=0.02, rtol=0)


@pytest.fixture(scope="module")
def own_run(tmp_path_factory):
    """Trained on a folder of tones, which is then removed."""
    root = tmp_path_factory.mktemp("own")
    for word, hz in WORDS.items():
        for number in range(5):
            write(root / "tones" / word / f"{number}.flac", tone(hz + 10 * number, 0.25))
    own = ("dataset=audio_folder", f"dataset.root='{root / 'tones'}'", "dataset.seconds=0.25")
    recipe = ("train.epochs=20", "train.eval_every=20", "optim.warmup_epochs=0", "task.speech.p=0")
    folder = running.train(root / "runs", *own, *recipe, base=SPEECH)
    shutil.rmtree(root / "tones")
    return folder


@pytest.mark.slow
def test_predict_names_new_clips_classes_and_the_bad_files(own_run, tmp_path, capsys):
    for word, hz in WORDS.items():
        stereo = np.outer(tone(hz + 15, 1, 44100), [1, 0.5])
        write(tmp_path / "new" / f"{word}.wav", stereo, 44100)
    (tmp_path / "new" / "empty.wav").touch()
    out = tmp_path / "out.csv"
    assert main(["predict", str(own_run), str(tmp_path / "new"), "--out", str(out)]) == 1
    found = {row["file"]: row["class"] for row in csv.DictReader(out.read_text().splitlines())}
    assert found == {str(tmp_path / "new" / f"{word}.wav"): word for word in WORDS}
    messages = capsys.readouterr().err
    assert "empty.wav: it is empty" in messages and "Only the first 0.25 s" in messages
    main(["predict", str(own_run), str(tmp_path / "new"), "dataset.seconds=1", "--out", str(out)])
    assert "dataset.seconds" not in capsys.readouterr().err


@pytest.mark.slow
def test_sounds_that_start_late_are_learned_and_predicted(tmp_path, capsys):
    def late(hz):
        return np.concatenate([np.zeros(20000), tone(hz, 0.7)])

    for word, hz in WORDS.items():
        write(tmp_path / "new" / f"{word}.wav", late(hz + 15))
        for number in range(5):
            write(tmp_path / "tones" / word / f"{number}.wav", late(hz + 10 * number))
    own = ("dataset=audio_folder", f"dataset.root='{tmp_path / 'tones'}'", "dataset.seconds=null")
    recipe = ("train.epochs=20", "train.eval_every=20", "optim.warmup_epochs=0", "task.speech.p=0")
    folder = running.train(tmp_path / "runs", *own, *recipe, base=SPEECH)
    shutil.rmtree(tmp_path / "tones")
    out = tmp_path / "out.csv"
    assert main(["predict", str(folder), str(tmp_path / "new"), "--out", str(out)]) == 0
    assert [row["class"] for row in csv.DictReader(out.read_text().splitlines())] == list(WORDS)
    assert "dataset.seconds" not in capsys.readouterr().err


def test_a_run_on_own_clips_goes_by_its_folders_name(own_run, capsys):
    capsys.readouterr()
    assert main(["runs", str(own_run.parent)]) == 0
    assert "tones" in capsys.readouterr().out


def test_a_run_starts_from_another_runs_weights(own_run, task_data):
    model = trainer_for(task_data, f"backbone.weights='{own_run}'").net.model
    assert model.conv1.weight.equal(running.weights(own_run)["conv1.weight"])
