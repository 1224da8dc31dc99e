"""Each dataset through the commands: training, fine-tuning, `data` and `preview`."""

import json
import signal

import pytest
import torch
from PIL import Image

from featmix.cli.main import main
from tests.data import copies
from tests.running import at_call, command, folders, result, rows, same_weights, train, weights
from tests.tiles import drawn_tiles, is_blank

pytestmark = pytest.mark.slow

SMALL = (
    "backbone=resnet20",
    "backbone.depth=8",
    "backbone.pretrained=false",
    "dataset.image_size=16",
    "aug=moex",
    "aug.moex.p=1",
    "train.epochs=1",
    "train.batch_size=4",
    "runtime.device=cpu",
)


def dates(root):
    return {path: path.stat().st_mtime_ns for path in [root, *root.rglob("*")]}


@pytest.fixture(scope="module")
def birds(tmp_path_factory):
    root = copies.cub(tmp_path_factory.mktemp("data") / "CUB_200_2011")
    return (*SMALL, "dataset=cub", f"dataset.root={root}")


@pytest.mark.parametrize(
    ("name", "folder"),
    [
        ("cifar10", "cifar-10-batches-bin"),
        ("cifar100", "cifar-100-python"),
        ("cub", "CUB_200_2011"),
        ("aircraft", "fgvc-aircraft-2013b"),
        ("cars", "stanford_cars"),
        ("cars", "other_layouts/cars_merged"),
        ("imagenet", "imagenet"),
    ],
)
def test_a_real_sample_trains_and_is_left_untouched(tmp_path, real_data, capsys, name, folder):
    before = dates(real_data / folder)
    sizes = ("dataset.train_size=4", "dataset.test_size=2")
    run = train(
        tmp_path, f"dataset={name}", f"dataset.root={real_data / folder}", *sizes, base=SMALL
    )
    stored = result(run)
    assert stored["data_shortfalls"] and stored["mixed_share"] > 0
    assert "mean_class_accuracy" in stored["last"]
    capsys.readouterr()
    assert main(["eval", str(run)]) == 0
    assert json.loads(capsys.readouterr().out)["loss"] == stored["last"]["loss"]
    assert dates(real_data / folder) == before


def test_a_users_own_folders_are_learnt(tmp_path):
    for split in ("train", "val"):
        copies.class_folders(tmp_path / split, ["black", *[""] * 9, "white"], each=8)
    own = ("dataset=folder", f"dataset.root={tmp_path}", "optim.lr=0.05", "train.epochs=8")
    run = train(tmp_path / "runs", *own, "aug.moex.p=0.25", base=SMALL)
    assert result(run)["last"]["top1_error"] == 0
    assert torch.load(run / "checkpoint.pt")["classes"] == ["black", "white"]


def test_workers_and_a_resume_change_nothing(tmp_path, real_data):
    base = (*SMALL, "dataset=cub", f"dataset.root={real_data}", "dataset.test_size=2")
    same = ("dataset.train_size=10", "train.epochs=2")
    stop = at_call(
        "featmix.training.trainer.Trainer.step", 4, lambda: signal.raise_signal(signal.SIGTERM)
    )
    with stop, pytest.raises(SystemExit):
        main(command(tmp_path / "broken", *same, "runtime.workers=2", base=base))
    resumed = train(tmp_path / "broken", *same, "runtime.workers=1", base=base)
    assert same_weights(resumed, train(tmp_path / "whole", *same, base=base))


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("image", ["bird 2.jpg", "bird 4.jpg"], ids=["train", "test"])
def test_a_damaged_image_stops_the_run_by_name(tmp_path, capsys, image, workers):
    path = copies.cub(tmp_path / "cub") / "images" / copies.BIRDS[0] / image
    path.write_bytes(path.read_bytes()[:45])
    base = (*SMALL, "dataset=cub", f"dataset.root={tmp_path}", f"runtime.workers={workers}")
    assert main(command(tmp_path / "runs", base=base)) == 1
    message = capsys.readouterr().err
    assert image in message and "Traceback" not in message
    assert not list(tmp_path.glob("runs/*/result.json"))
    assert main(["data", "check", "dataset=cub", f"dataset.root={tmp_path}"]) == 1
    assert image in capsys.readouterr().out


def test_fine_tuning_another_run_with_a_frozen_part_and_two_lrs(tmp_path, birds):
    first = train(tmp_path / "first", base=birds)
    tuning = (f"backbone.weights={first}", "backbone.freeze=stage2", "optim.new_lr=0.02")
    tuned = train(tmp_path / "tuned", *tuning, base=[o for o in birds if "pretrained" not in o])
    before, after = weights(first), weights(tuned)
    moved = {
        name.partition(".")[0] for name in before if not torch.equal(before[name], after[name])
    }
    assert moved == {"layer3", "fc"}
    groups = torch.load(tuned / "checkpoint.pt")["optimizer"]["param_groups"]
    assert [(group["peak_lr"], len(group["params"])) for group in groups] == [(0.001, 9), (0.02, 2)]
    assert rows(tuned)[0]["lr"] == 0.001


def test_pretrained_weights_are_loaded_and_stay_plain_timm(tmp_path, birds, pretrained_resnet18):
    import timm

    base = [each for each in birds if not each.startswith("backbone")]
    run = train(tmp_path, "backbone=resnet18", "backbone.freeze=stage3", base=base)
    model = timm.create_model(pretrained_resnet18, pretrained=True, num_classes=3)
    assert torch.equal(model.layer3[0].conv1.weight, weights(run)["layer3.0.conv1.weight"])
    model.load_state_dict(weights(run))


def test_check_and_download_say_what_they_found(tmp_path, birds, capsys):
    assert main(["data", "check", *birds[-2:]]) == 0
    assert "5,994" in capsys.readouterr().out
    assert main(["data", "download", "dataset=cars", f"dataset.root={tmp_path}"]) == 1
    assert "cars_test_annos_withlabels.mat" in capsys.readouterr().err
    assert main(["data", "download", "dataset=cub", f"dataset.root={tmp_path}"]) == 1
    assert "CUB_200_2011.tgz" in capsys.readouterr().err


def test_preview_writes_one_plot_and_no_run(tmp_path, birds, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    with drawn_tiles() as tiles:
        assert main(["preview", "aug=[cutmix,moex]"]) == 0
    assert len(tiles) >= 4 and not any(map(is_blank, tiles))
    assert {path.name for path in tmp_path.iterdir()} == {"preview.png", ".featmix-outputs"}
    with Image.open("preview.png") as plot:
        assert plot.format == "PNG"
    assert main(["preview", *birds, "-o", "nowhere/p.png"]) == 1
    assert "folder that exists" in capsys.readouterr().err
    assert not folders(tmp_path)


@pytest.mark.gpu
def test_a_timm_model_trains_from_files_on_a_gpu(tmp_path):
    for split in ("train", "val"):
        copies.class_folders(tmp_path / split, ["black", *[""] * 9, "white"], each=16)
    base = ("dataset=folder", f"dataset.root={tmp_path}", "dataset.image_size=64")
    base += ("backbone=timm", "backbone.name=test_resnet", "backbone.pretrained=false")
    base += ("optim.lr=0.005", "train.epochs=20", "train.eval_every=20")
    run = train(tmp_path / "runs", "aug=[cutmix,moex]", "runtime.workers=2", base=base)
    assert result(run)["last"]["top1_error"] < 50
    assert result(run)["provenance"]["device"] == torch.cuda.get_device_name()
