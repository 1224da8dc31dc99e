"""Scoring on other data than a run saw, and with another tool's class order."""

import json
import shutil
from argparse import Namespace

import numpy as np
import pytest
import torch
from PIL import Image

from featmix import FeatmixError
from featmix.backbones.foreign import Weights
from featmix.cli.main import main
from featmix.data.dataset import Dataset
from featmix.inference.weights_file import class_order
from featmix.runs.folder import RunFolder

NAMES, SORTED = ["1", "2", "10"], ["1", "10", "2"]
FOLDER = ["dataset=folder", "backbone=resnet20", "backbone.depth=8", "dataset.image_size=8"]
FOLDER += ["runtime.workers=0", "runtime.device=cpu"]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    root, rng = tmp_path_factory.mktemp("trained"), np.random.default_rng(0)
    for split, count in (("train", 8), ("test", 2)):
        for channel, name in enumerate(NAMES):
            (folder := root / "data" / split / name).mkdir(parents=True)
            for n in range(count):
                pixels = rng.integers(100, size=(8, 8, 3), dtype=np.uint8)
                pixels[..., channel] += 150
                Image.fromarray(pixels).save(folder / f"{n}.png")
    settings = ["dataset.val_fraction=0.25", "train.epochs=2", "wandb.mode=disabled"]
    places = [f"dataset.root={root / 'data'}", f"run.root={root / 'runs'}"]
    assert main(["train", *FOLDER, *settings, *places]) == 0
    return next(root.glob("runs/folder-*")), root / "data"


def scored(capsys, *arguments):
    capsys.readouterr()
    assert main(["eval", *map(str, arguments)]) == 0
    out, err = capsys.readouterr()
    return json.loads(out), err


@pytest.mark.slow
def test_val_is_scored_on_other_data_too(trained, capsys, tmp_path):
    run, data = trained[0], shutil.copytree(trained[1], tmp_path / "copy")
    scores, said = scored(capsys, run, f"dataset.root={data}", "dataset.test_size=3")
    assert "val" in scores and "warning" not in said
    (data / "test/1/0.png").unlink()
    scores, said = scored(capsys, run, f"dataset.root={data}")
    assert "val" in scores and f"The test data in {data} is not what this run saw" in said
    shutil.copy(data / "train/1/1.png", data / "train/1/00.png")
    scores, said = scored(capsys, run, f"dataset.root={data}")
    assert "val" in scores and "is not what this run saw" in said


def test_an_edit_that_escapes_the_fingerprint_is_noticed(trained, capsys, tmp_path, monkeypatch):
    run, data = trained[0], shutil.copytree(trained[1], tmp_path / "copy")
    seen = RunFolder(run).read_provenance()["identity"]["data"]
    monkeypatch.setattr(Dataset, "fingerprint", lambda self: seen)
    shutil.copy(data / "test/2/0.png", data / "test/1/0.png")
    scores, said = scored(capsys, run, f"dataset.root={data}")
    assert "val" in scores and f"The test data in {data} is not what this run saw" in said


def test_a_stopped_run_without_a_record_is_not_scored_on_a_changed_val(trained, capsys, tmp_path):
    run = shutil.copytree(trained[0], tmp_path / "run")
    data = shutil.copytree(trained[1], tmp_path / "copy")
    (run / "result.json").unlink()
    checkpoint = torch.load(run / "checkpoint.pt")
    del checkpoint["seen"]
    torch.save(checkpoint, run / "checkpoint.pt")
    assert "val" in scored(capsys, run)[0]
    shutil.copy(data / "train/1/1.png", data / "train/1/00.png")
    assert "val" not in scored(capsys, run, f"dataset.root={data}")[0]
    (run / "provenance.json").unlink()
    assert "val" not in scored(capsys, run)[0]


def test_timms_class_order_scores_as_the_run_did(trained, capsys, tmp_path):
    run, data = trained
    state = torch.load(run / "checkpoint.pt")["model"]
    state |= {name: state[name][[0, 2, 1]] for name in ("fc.weight", "fc.bias")}
    content = {"state_dict": state, "version": 2, "args": Namespace(class_map="")}
    torch.save(content, file := tmp_path / "model_best.pth.tar")
    scores, said = scored(capsys, file, *FOLDER, f"dataset.root={data}", "dataset.val_fraction=0.5")
    loss = json.loads((run / "result.json").read_text())["last"]["loss"]
    assert scores["loss"] == pytest.approx(loss, rel=1e-5) and "timm's order (1, 2, 10)" in said
    assert "val" not in scores


@pytest.mark.parametrize(
    ("known", "order"),
    [
        ({"is_torchvisions": True}, SORTED),
        ({"timm_arguments": {"dataset": ""}}, NAMES),
        ({"timm_arguments": {"dataset": "torch/image_folder"}}, SORTED),
    ],
)
def test_the_class_order_follows_the_tool(known, order):
    assert class_order(Weights({}, None, None, **known), SORTED, "w.pt")[0] == order


def test_a_class_map_gives_the_order(tmp_path):
    file = tmp_path / "classes.txt"
    weights = Weights({}, None, None, timm_arguments={"class_map": str(file)})
    with pytest.raises(FeatmixError, match="give --class-map"):
        class_order(weights, SORTED, "w.pt")
    file.write_bytes(b"\xef\xbb\xbf10\r\n2 \r\n1\r\n\r\n")
    assert class_order(weights, SORTED, "w.pt")[0] == ["10", "2", "1"]
    file.write_text("10\n2\n3\n")
    with pytest.raises(FeatmixError, match="lacks the dataset's class 1"):
        class_order(Weights({}, None, None), SORTED, "w.pt", file)


@pytest.mark.slow
def test_the_test_images_are_enough(trained, capsys, tmp_path):
    run, data = trained
    shutil.copytree(data / "test", tmp_path / "test")
    root, whole = f"dataset.root={tmp_path}", scored(capsys, run)[0]
    scores, said = scored(capsys, run, root)
    assert scores == {name: whole[name] for name in whole if name != "val"}
    assert "is not what this run saw" not in said

    # Without the first class, the others keep their logits.
    shutil.rmtree(tmp_path / "test/1")
    part, said = scored(capsys, run, root)
    assert part["test_examples"] == 4 and "is not what this run saw" in said
    shutil.copytree(data / "train", tmp_path / "train")
    assert scored(capsys, run, root)[0]["loss"] == part["loss"]
    shutil.rmtree(tmp_path / "train")
    torch.save(torch.load(run / "checkpoint.pt")["model"], weights := tmp_path / "w.pt")
    assert main(["eval", str(weights), *FOLDER, root]) != 0
    assert "list all in --class-map" in capsys.readouterr().err
    (names := tmp_path / "classes.txt").write_text("\n".join(SORTED))
    scores = scored(capsys, weights, *FOLDER, root, "--class-map", names)[0]
    assert scores["loss"] == pytest.approx(part["loss"], rel=1e-5)

    (tmp_path / "test").rename(photos := tmp_path / "photos")
    scores = scored(capsys, run, f"dataset.root={photos}", "dataset.test_fraction=1")[0]
    assert scores["loss"] == part["loss"]


def test_weights_without_a_record_are_not_scored_on_a_drawn_split(trained, capsys, tmp_path):
    run, data = trained
    content = {"model": torch.load(run / "checkpoint.pt")["model"], "classes": SORTED}
    torch.save(content, weights := tmp_path / "w.pt")
    photos = shutil.copytree(data / "train", tmp_path / "photos")
    command = [str(weights), *FOLDER, f"dataset.root={photos}"]
    assert main(["eval", *command]) == 1
    assert "dataset.test_fraction=1" in capsys.readouterr().err
    assert scored(capsys, *command, "dataset.test_fraction=1")[0]["test_examples"] == 24
    (new,) = scored(capsys, *command, "--test-set", f"new={data / 'test'}")[0].values()
    assert new["test_examples"] == 6


def test_a_lone_checkpoint_is_scored_on_what_it_has_not_seen(trained, capsys, tmp_path):
    run, data = trained
    file = shutil.copy(run / "checkpoint.pt", tmp_path / "copy.pt")
    photos = shutil.copytree(data / "train", tmp_path / "photos")
    scores = scored(capsys, file, *FOLDER, f"dataset.root={photos}", "dataset.test_fraction=1")[0]
    assert scores["test_examples"] == json.loads((run / "result.json").read_text())["val_examples"]
