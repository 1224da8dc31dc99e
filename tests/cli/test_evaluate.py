import json
import shutil

import numpy as np
import pytest
import torch

import featmix
from featmix.cli.main import main
from tests.data.copies import cifar, opened
from tests.running import result, train, weights

pytestmark = pytest.mark.slow


def scores(capsys, *arguments):
    capsys.readouterr()
    assert main(["eval", *map(str, arguments)]) == 0
    return json.loads(capsys.readouterr().out)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return train(tmp_path_factory.mktemp("runs"), "aug=moex", "dataset.val_fraction=0.2")


@pytest.mark.parametrize("name", ["", "checkpoint.pt"])
def test_a_run_scores_its_last_epoch(run, capsys, name):
    expected = result(run)["last"] | {"test_examples": 30}
    del expected["epoch"]
    assert scores(capsys, run / name, "runtime.device=cpu") == expected


def test_overrides_choose_the_test_images(run, capsys):
    assert scores(capsys, run, "dataset.test_size=null")["test_examples"] == 449
    assert main(["eval", str(run), "optim.lr=1"]) == 1
    assert "optim.lr=1 is no file, and no setting" in capsys.readouterr().err


def test_a_bare_state_dict_needs_its_dataset_and_backbone(run, capsys, tmp_path):
    torch.save(weights(run), path := tmp_path / "bare.pt")
    assert main(["eval", str(path)]) == 1
    assert "Add dataset= and backbone=" in capsys.readouterr().err
    named = ("dataset=digits", "backbone=resnet20", "backbone.depth=8", "dataset.test_size=30")
    assert scores(capsys, path, *named, "runtime.device=cpu")["loss"] == result(run)["last"]["loss"]


def authors_checkpoint(path, classes):
    model = featmix.create_backbone("pyramidnet", num_classes=classes, depth=11, alpha=10)
    state = {f"module.{name}": tensor for name, tensor in model.state_dict().items()}
    saved = {"epoch": 299, "arch": "pyramidnet", "state_dict": state, "best_err1": np.float64(15)}
    saved["optimizer"] = torch.optim.SGD(model.parameters(), 0.25).state_dict()
    torch.save(saved, path, _use_new_zipfile_serialization=False)
    return model.eval()


def test_a_checkpoint_of_the_authors_needs_no_overrides(tmp_path, capsys, monkeypatch):
    cifar(tmp_path / "cifar-10-batches-py")
    monkeypatch.setenv("FEATMIX_DATA", str(tmp_path))
    model = authors_checkpoint(path := tmp_path / "model_best.pth.tar", classes=10)
    test = opened("cifar10", tmp_path).test
    images = torch.from_numpy((test.pixels - [125.3, 123.0, 113.9]) / [63.0, 62.1, 66.7]).float()
    loss = torch.nn.functional.cross_entropy(
        model(images.movedim(3, 1)), torch.from_numpy(test.labels)
    )
    assert scores(capsys, path, "runtime.device=cpu")["loss"] == pytest.approx(
        loss.item(), rel=1e-5
    )


def test_weights_for_other_classes_are_never_scored_with_a_random_classifier(tmp_path, capsys):
    authors_checkpoint(path := tmp_path / "model_best.pth.tar", classes=100)
    assert main(["eval", str(path), "dataset=digits"]) == 1
    assert "no classifier for the 10 classes" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["absent", "."])
def test_what_is_no_run_is_refused(tmp_path, capsys, name):
    assert main(["eval", str(tmp_path / name)]) == 1
    assert "run folder" in capsys.readouterr().err


@pytest.mark.parametrize("method", ["selfnorm", "moments"])
def test_a_lone_checkpoint_is_not_scored_without_its_test_time_method(tmp_path, capsys, method):
    path = shutil.copy(train(tmp_path, f"aug={method}") / "checkpoint.pt", tmp_path / "copy.pt")
    assert main(["eval", str(path), "dataset=digits", "backbone=resnet20", f"aug={method}"]) == 1
    assert f"trained with {method}, which acts at test time" in capsys.readouterr().err


def test_foreign_weights_are_scored_with_the_test_time_method_that_is_named(tmp_path, capsys):
    shape = ("backbone=pyramidnet110", "backbone.depth=11", "backbone.alpha=6")
    run = train(tmp_path, *shape, "aug=[cutmix,shakedrop]")
    torch.save(weights(run), path := tmp_path / "bare.pt")
    named = (path, "dataset=digits", "dataset.test_size=30", "runtime.device=cpu")
    loss = result(run)["last"]["loss"]
    assert scores(capsys, *named, "aug=[cutmix,shakedrop]")["loss"] == loss
    assert scores(capsys, *named)["loss"] != loss
    assert main(["eval", *map(str, named), "aug=selfnorm"]) == 1
    assert "no weights for selfnorm" in capsys.readouterr().err


def test_the_public_resnet20_loads_as_it_is(real_data, capsys):
    """It scores 8.27 on all 10,000 test images, of which these are a tenth."""
    file, root = real_data / "checkpoints" / "resnet20-12fca82f.th", f"dataset.root={real_data}"
    found = scores(capsys, file, "experiment=resnet/cifar10", root)
    assert (found["top1_error"], found["test_examples"]) == (9.4, 1000)
    assert main(["eval", str(file), "dataset=cifar10", "backbone=resnet20", root]) == 1
    assert "Set backbone.shortcut=pad." in capsys.readouterr().err


@pytest.mark.gpu
@pytest.mark.parametrize(("typed", "used"), [("auto", "float32"), ("float16", "float16")])
def test_outside_weights_are_scored_in_float32_unless_told(run, tmp_path, capsys, typed, used):
    torch.save(weights(run), path := tmp_path / "bare.pt")
    named = ("dataset=digits", "backbone=resnet20", "backbone.depth=8", "dataset.test_size=30")
    assert main(["eval", str(path), *named, f"runtime.precision={typed}"]) == 0
    assert f"Scoring on {torch.cuda.get_device_name()}, in {used}." in capsys.readouterr().err
