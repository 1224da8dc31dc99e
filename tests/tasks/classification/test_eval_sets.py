"""The robustness benchmarks, on fixtures in their published formats."""

import json
import os
import pickle
import shutil
from collections import Counter
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image

import featmix
from featmix.cli.main import main
from featmix.datasets.cifar import CLASSES
from featmix.tasks.classification import score_files
from featmix.tasks.classification.benchmarks import EXTRA, SEVERITIES, STANDARD, summary
from featmix.tasks.classification.eval_sets import imagenet_wnids, labels_by_name
from featmix.tasks.classification.metrics import Predictions
from tests.data import copies
from tests.running import result, train
from tests.scoring import evaluate, kept, kept_names, refusal, skip_plots, table

TINY = ("backbone=resnet20", "backbone.depth=8", "backbone.pretrained=false", "train.epochs=1")
TINY += ("train.batch_size=8", "runtime.device=cpu", "runtime.workers=0")
INFO = Path(find_spec("timm").origin).with_name("data") / "_info"
WNIDS = (INFO / "imagenet_synsets.txt").read_text().split()


@pytest.fixture(autouse=True)
def _no_plots(monkeypatch):
    skip_plots(monkeypatch)


def plain_logits(run, pixels):
    """Of uint8 images (N, H, W, 3), without featmix's loaders and task."""
    saved = torch.load(run / "checkpoint.pt")
    model = featmix.create_backbone("cifar_resnet", num_classes=len(saved["classes"]), depth=8)
    model.load_state_dict(saved["model"])
    images = torch.from_numpy((pixels / 255 - saved["mean"]) / saved["std"]).float()
    with torch.no_grad():
        return model.eval()(images.movedim(3, 1))


def noise(*shape):
    return np.random.default_rng(0).integers(256, size=(*shape, 3), dtype=np.uint8)


def write_images(folder, names, pixels):
    for number, (name, image) in enumerate(zip(names, pixels, strict=True)):
        (folder / name).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(folder / name / f"{number}.JPEG", "PNG")
    return folder


# CIFAR-C

LABELS = np.array([3, 9], np.uint8)
CORRUPTED = dict(zip(STANDARD + EXTRA, noise(19, 10, 32, 32), strict=True))


@pytest.fixture(scope="module")
def cifar_run(tmp_path_factory):
    """Its data is gone."""
    root = tmp_path_factory.mktemp("cifar")
    copies.cifar(root / "data" / "cifar-10-batches-py")
    run = train(root, "dataset=cifar10", f"dataset.root={root / 'data'}", base=TINY)
    shutil.rmtree(root / "data" / "cifar-10-batches-py")
    return run


@pytest.fixture
def cifar_c(tmp_path):
    (folder := tmp_path / "CIFAR-10-C").mkdir()
    np.save(folder / "labels.npy", np.tile(LABELS, 5))
    for name, pixels in CORRUPTED.items():
        np.save(folder / f"{name}.npy", pixels)
    return folder


def test_cifar_c_gives_what_a_plain_loop_does(cifar_run, cifar_c, capsys):
    root = f"dataset.root={cifar_c.parent}"
    printed, said = evaluate(capsys, cifar_run, "--test-set", "cifar10_c", root)
    scores, labels = printed["cifar10_c"], torch.from_numpy(np.tile(LABELS, 5)).long()
    logits = {name: plain_logits(cifar_run, pixels) for name, pixels in CORRUPTED.items()}
    losses = {name: F.cross_entropy(logits[name], labels, reduction="none") for name in logits}
    errors = [100 * (logits[name].argmax(1) != labels).double().mean() for name in STANDARD]
    assert scores["mce"] == pytest.approx(np.mean(errors)) == scores["top1_error"]
    assert scores["loss"] == pytest.approx(np.mean([losses[n].mean() for n in STANDARD]), rel=1e-5)
    assert "not the official cifar10_c" in said and scores["test_examples"] == 2
    assert kept(cifar_run, "cifar10_c")["directions"]["mce"] == "min"

    folder = cifar_run / "scores" / "cifar10_c"
    rows = table(folder / "corruptions.csv")
    assert len(rows) == 95
    for row in rows:
        own = losses[row["corruption"]].view(5, 2)[int(row["severity"]) - 1]
        assert float(row["loss"]) == pytest.approx(own.mean().item(), rel=1e-5)
    assert len(table(folder / "predictions.csv.gz")) == 190
    assert [(r["label"], r["images"]) for r in table(folder / "classes.csv")] == [
        ("cat", "75"),
        ("truck", "75"),
    ]


def test_the_means_by_hand():
    """The error is 10 times the severity; 20 more in fog, and 100 in the extra corruptions."""
    errors = {
        (name, s): {"top1_error": 100 if name in EXTRA else 10 * s + 20 * (name == "fog")}
        for name in STANDARD + EXTRA
        for s in SEVERITIES
    }
    means = summary(errors, dict.fromkeys(STANDARD, 60) | {"fog": 25})
    assert means["mce"] == pytest.approx((14 * 50 + 200) / 15)
    assert means["top1_error"] == pytest.approx(30 + 20 / 15)
    assert means["severity5_error"] == pytest.approx(50 + 20 / 15)
    assert (means["fog_error"], means["spatter_error"], means["extra_error"]) == (50, 100, 100)
    fewer = {part: errors[part] for part in errors if part[0] != "spatter"}
    assert means.keys() - summary(fewer, None).keys() == {*("mce", "extra_error", "spatter_error")}


class Runs:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


FAULTS = {
    "lacks fog.npy": lambda at: (at / "fog.npy").unlink(),
    "labels.npy: No such file": lambda at: (at / "labels.npy").unlink(),
    "shape (8, 32, 32, 3)": lambda at: np.save(at / "fog.npy", CORRUPTED["fog"][:8]),
    "holds float64": lambda at: np.save(at / "fog.npy", CORRUPTED["fog"] / 255),
    "five times": lambda at: np.save(at / "labels.npy", np.arange(10)),
    "run from 3 to 50": lambda at: np.save(at / "labels.npy", np.tile([3, 50], 5)),
    "fog.npy is no whole": lambda at: os.truncate(at / "fog.npy", 1000),
    "frost.npy is no whole": lambda at: os.truncate(at / "frost.npy", 0),
    "snow.npy is no whole": lambda at: np.save(at / "snow.npy", np.array([Runs(at / "ran")])),
    "labels.npy is no": lambda at: (at / "labels.npy").write_bytes(pickle.dumps(Runs(at / "ran"))),
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_faulty_cifar_c_is_refused(cifar_run, cifar_c, capsys, message):
    FAULTS[message](cifar_c)
    assert message in refusal(capsys, cifar_run, "--test-set", cifar_c)
    assert not (cifar_c / "ran").exists()


def test_one_cifar_c_is_not_taken_for_the_other(cifar_run, cifar_c, capsys):
    asked = ("--test-set", f"cifar100_c={cifar_c}")
    assert "from 0 to 99" in refusal(capsys, cifar_run, *asked)
    np.save(cifar_c / "labels.npy", np.tile([3, 50], 5))
    assert CLASSES["cifar100"].split()[3] in refusal(capsys, cifar_run, *asked)
    assert "no CIFAR-100-C/" in refusal(capsys, cifar_run, "--test-set", "cifar100_c")


# ImageNet-C, -A and -R


@pytest.fixture(scope="module")
def imagenet_run(tmp_path_factory):
    """With all 1,000 classes, and a test crop of 8 from 16."""
    root = tmp_path_factory.mktemp("imagenet")
    first = copies.write_image(root / "image.JPEG")
    for name in WNIDS:
        (root / "train" / name).mkdir(parents=True)
        os.link(first, root / "train" / name / f"{name}.JPEG")
    write_images(root / "val", WNIDS[:1], 255 - noise(1, 16, 16))
    sizes = ("dataset.image_size=8", "dataset.crop_fraction=0.5", "dataset.train_size=8")
    return train(root / "runs", "dataset=imagenet", f"dataset.root={root}", *sizes, base=TINY)


@pytest.mark.slow
def test_imagenet_c_is_not_cropped_again_and_is_normalised(imagenet_run, capsys, tmp_path):
    pixels, folder = noise(1, 8, 8), tmp_path / "ImageNet-C"
    for name in STANDARD:
        for severity in SEVERITIES:
            archive = "noise" if name.endswith("_noise") else ""
            write_images(folder / archive / name / str(severity), [WNIDS[7]], pixels)
    scores = evaluate(capsys, imagenet_run, "--test-set", folder)[0]["imagenet_c"]
    loss = F.cross_entropy(plain_logits(imagenet_run, pixels), torch.tensor([7]))
    assert scores["loss"] == pytest.approx(loss.item(), rel=1e-6)
    # A network that is always wrong: the mean of 1 / AlexNet's error.
    assert scores["top1_error"] == 100 and scores["mce"] == pytest.approx(129.3, abs=0.05)
    assert "extra_error" not in scores

    write_images(folder / "fog/2", [WNIDS[8]], pixels)
    assert "as many of each class" in refusal(capsys, imagenet_run, "--test-set", folder)
    shutil.rmtree(folder / "fog/2")
    assert "all five severities" in refusal(capsys, imagenet_run, "--test-set", folder)
    shutil.rmtree(folder / "fog")
    assert "lacks fog/" in refusal(capsys, imagenet_run, "--test-set", folder)


@pytest.mark.parametrize("name", ["imagenet_a", "imagenet_r"])
def test_a_subset_is_scored_on_its_200_logits(imagenet_run, capsys, tmp_path, name):
    columns = list(map(int, (INFO / f"{name}_indices.txt").read_text().split()))
    pixels, labels = noise(2, 16, 16), [0, 150]
    folder = tmp_path / name.replace("_", "-")
    write_images(folder, [WNIDS[columns[label]] for label in labels], pixels)
    logits = plain_logits(imagenet_run, pixels[:, 4:12, 4:12])
    both = ("--test-set", folder, "--test-set", f"all_{name}={folder}")
    printed, said = evaluate(capsys, imagenet_run, *both)
    among_200 = F.cross_entropy(logits[:, columns], torch.tensor(labels))
    among_all = F.cross_entropy(logits, torch.tensor(columns)[labels])
    assert printed[name]["loss"] == pytest.approx(among_200.item(), rel=1e-5)
    assert printed[f"all_{name}"]["loss"] == pytest.approx(among_all.item(), rel=1e-5)
    assert "2 classes; the official set has 200" in said
    rows = table(imagenet_run / "scores" / name / "predictions.csv")
    assert [row["class"] for row in rows] == [
        WNIDS[columns[at]] for at in logits[:, columns].argmax(1)
    ]

    write_images(folder, [WNIDS[0]], pixels[:1])
    assert "none of the 200 classes" in refusal(capsys, imagenet_run, "--test-set", folder)


def test_imagenet_v2s_folders_are_named_by_their_logits(imagenet_run, capsys, tmp_path):
    pixels, labels = noise(3, 16, 16), [0, 2, 10]
    folder = write_images(tmp_path / "v2", map(str, labels), pixels)
    loss = F.cross_entropy(plain_logits(imagenet_run, pixels[:, 4:12, 4:12]), torch.tensor(labels))
    scores = evaluate(capsys, imagenet_run, "--test-set", folder)[0]["v2"]
    assert scores["loss"] == pytest.approx(loss.item(), rel=1e-5)
    (folder / "0").rename(folder / "1")  # the devkit counts from 1, in another order
    assert "'1'" in refusal(capsys, imagenet_run, "--test-set", folder)


def test_a_folder_of_test_images_is_explained_whole(imagenet_run, capsys, tmp_path):
    folder = write_images(tmp_path / "new", WNIDS[:2] * 2, noise(4, 16, 16))
    Image.new("L", (16, 16), 1).save(folder / WNIDS[0] / "0_mask.png")
    assert evaluate(capsys, imagenet_run, "--test-set", folder)[0]["new"]["test_examples"] == 4
    rows = [f"{WNIDS[n % 2]}/{n}.JPEG,{WNIDS[n // 2]}" for n in range(4)]
    (folder / "labels.csv").write_text("\n".join(["file,label", *rows]))
    assert "labels.csv" in refusal(capsys, imagenet_run, "--test-set", folder)


@pytest.mark.gpu
def test_a_subset_on_the_gpu(imagenet_run, capsys, tmp_path):
    members = sorted(imagenet_wnids("imagenet_a"))[:2]
    folder, out = write_images(tmp_path / "imagenet-a", members, noise(2, 16, 16)), tmp_path / "out"
    asked = [str(imagenet_run), f"--test-set={folder}", f"--out={out}"]
    on_cpu = evaluate(capsys, *asked)[0]["imagenet_a"]
    assert main(["eval", *asked, "runtime.device=cuda", "runtime.workers=0"]) == 0
    assert json.loads(capsys.readouterr().out)["imagenet_a"] == pytest.approx(on_cpu, rel=0.02)
    assert len(table(out / "imagenet_a/predictions.csv")) == 2


# Folders


@pytest.mark.slow
def test_an_attribute_mix_run_is_scored_without_its_data_and_stages(capsys, tmp_path):
    outsider, members = WNIDS[0], sorted(imagenet_wnids("imagenet_r"))[:2]
    names, data = [outsider, *members], tmp_path / "data"
    write_images(data / "train", names * 3, noise(9, 16, 16))
    write_images(data / "test", members * 2, 255 - noise(4, 16, 16))
    mix = ("aug=attribute_mix", "mining.epochs=1", "dataset.image_size=16", "aug.attribute_mix.k=2")
    run = train(tmp_path / "runs", "dataset=folder", f"dataset.root={data}", *mix, base=TINY)
    last = result(run)["last"]
    assert list(evaluate(capsys, run.parent)[0]) == [str(run)]

    shutil.rmtree(data / "train")
    run = run.rename(tmp_path / "alone")
    shutil.rmtree(tmp_path / "runs")
    assert evaluate(capsys, run)[0]["loss"] == last["loss"]
    photos = (data / "test").rename(tmp_path / "photos")
    data.rmdir()
    printed = evaluate(capsys, run, "--test-set", photos, "--test-set", f"imagenet_r={photos}")[0]
    assert printed["photos"]["loss"] == last["loss"] > printed["imagenet_r"]["loss"]
    assert kept_names(run) == ["imagenet_r", "photos", "test"]

    # Other images in the dataset's layout do not pass for the run's test split.
    write_images(data / "test", members, noise(2, 16, 16) // 2)
    evaluate(capsys, run)
    assert kept(run, "test")["examples"] == 4 and kept_names(run)[-1].startswith("test+data=")


def test_classes_are_matched_by_name(tmp_path):
    classes = ["zebra", "F/A-18", "cafe\u0301", "crane", "crane"]
    names = {"caf\u00e9": 2, "F-A-18": 1, "zebra": 0}
    assert labels_by_name(names, classes, tmp_path) == names
    with pytest.raises(featmix.FeatmixError, match="Did you mean zebra"):
        labels_by_name(["Zebra"], classes, tmp_path)
    with pytest.raises(featmix.FeatmixError, match="names 2 of"):
        labels_by_name(["crane"], classes, tmp_path)


def test_the_files_by_hand_with_awkward_names(tmp_path, monkeypatch):
    monkeypatch.undo()
    classes = ["=1+1", '$\\bad{$, "b"', "猫", "unseen"]
    images = featmix.FileImages.from_names(tmp_path, ["=a", "b", "c", "d"], [0, 0, 0, 1])
    found = Predictions(images, np.array([0, 2, 2, 1]), np.array([0.5, 0.25, 1, np.nan]))
    score_files.write_outputs(tmp_path, "$\\bad{$", classes, {(): found})

    def values(name):
        return [list(row.values()) for row in table(tmp_path / name)]

    assert values("predictions.csv")[:2] == [
        ["./=a", "'=1+1", "'=1+1", "0.5", "1"],
        ["b", "'=1+1", "猫", "0.25", "0"],
    ]
    assert values("classes.csv") == [
        ["0", "'=1+1", "3", "2", str(200 / 3), "猫"],
        ["1", classes[1], "1", "0", "0.0", ""],
    ]
    assert [row[1:] for row in values("confusion.csv")] == [
        *(["'=1+1", "1"], ["猫", "2"], [classes[1], "1"])
    ]
    assert len(list(tmp_path.glob("*.png"))) == 2


def test_a_confusion_of_1000_classes_loses_no_mistake(monkeypatch, tmp_path):
    monkeypatch.undo()
    figures = []
    monkeypatch.setattr(score_files, "save_figure", lambda path, figure: figures.append(figure))
    pairs = Counter({(label, label): 3 for label in range(1000)} | {(7, 999): 1})
    score_files.draw_confusion(tmp_path / "plot.png", "title", pairs, WNIDS)
    matrix, mistakes = figures[0].axes
    assert matrix.images[0].get_array()[1, 199] == 25
    assert [text.get_text() for text in mistakes.get_yticklabels()] == [
        f"{WNIDS[7]} → {WNIDS[999]}"
    ]
