"""The test sets that come from a run's own data: val, occlusion and fgsm."""

import shutil

import pytest
import torch
import torch.nn.functional as F
from sklearn.metrics import f1_score, roc_auc_score

import featmix
from featmix.cli.main import main
from featmix.tasks.classification.task import Classification
from tests.running import result
from tests.scoring import evaluate, kept, kept_names, refusal, skip_plots, table


@pytest.fixture
def copied(run, tmp_path, monkeypatch):
    skip_plots(monkeypatch)
    return lambda name: shutil.copytree(run(name), tmp_path / "runs" / run(name).name)


def asking(photos, *names):
    return f"dataset.root={photos}", *(f"--test-set={name}" for name in names)


def images_and_labels(model, photos):
    files = sorted(photos.glob("test/*/*.png"))
    labels = torch.tensor([model.classes.index(file.parent.name) for file in files])
    return torch.stack([model.preprocess(file) for file in files]), labels


@pytest.mark.parametrize("name", ["own", "attributes"])
def test_a_run_records_scikit_learns_f1_and_auc(name, run, photos):
    model, last = featmix.load_run(run(name)), result(run(name))["last"]
    images, labels = images_and_labels(model, photos)
    p = model(images).detach().double().softmax(1)
    assert last["macro_f1"] == pytest.approx(100 * f1_score(labels, p.argmax(1), average="macro"))
    assert last["roc_auc"] == pytest.approx(100 * roc_auc_score(labels, p, multi_class="ovr"))


def test_val_is_the_runs_validation_split(copied, photos, capsys):
    folder = copied("own")
    scores = evaluate(capsys, folder, *asking(photos, "val"), "--weights", "best")[0]["val@best"]
    assert scores.pop("test_examples") == result(folder)["val_examples"]
    assert scores.items() <= result(folder)["best"]["val"].items()
    assert kept(folder, "val@best")["directions"]["roc_auc"] == "max"
    rows = table(folder / "scores/val@best/predictions.csv")
    assert len(rows) == result(folder)["val_examples"]
    assert "dataset.val_fraction" in refusal(capsys, copied("selfnorm"), *asking(photos, "val"))


@pytest.mark.parametrize("name", ["own", "selfnorm", "attributes"])
def test_fgsm_is_one_clipped_step_in_pixels(name, copied, photos, capsys):
    folder = copied(name)
    scores = evaluate(capsys, folder, *asking(photos, "fgsm", "fgsm_64.0", "fgsm_0"))[0]
    assert kept_names(folder) == ["fgsm", "fgsm_0", "fgsm_64"]
    model, card = featmix.load_run(folder), torch.load(folder / "checkpoint.pt")
    mean, std = torch.tensor([card["mean"], card["std"]])[:, :, None, None]
    images, labels = images_and_labels(model, photos)
    pixels = (images * std + mean).requires_grad_()
    F.cross_entropy(model((pixels - mean) / std), labels).backward()
    for key, levels in (("fgsm", 8), ("fgsm_64", 64), ("fgsm_0", 0)):
        attacked = (pixels + levels / 255 * pixels.grad.sign()).clamp(0, 1)
        loss = F.cross_entropy(model((attacked - mean) / std), labels).item()
        assert scores[key]["loss"] == pytest.approx(loss, rel=1e-4)
    assert scores["fgsm"]["loss"] > scores["fgsm_0"]["loss"]


@pytest.mark.slow
def test_occlusion_blanks_the_same_nested_patches_in_every_run(copied, photos, capsys, monkeypatch):
    step, seen = Classification.eval_step, []

    def watched(task, net, batch):
        seen.append((batch.images == 0).all(1))
        return step(task, net, batch)

    monkeypatch.setattr(Classification, "eval_step", watched)
    evaluate(capsys, copied("selfnorm"), *asking(photos, "occlusion"))
    monkeypatch.setattr(Classification, "eval_batch_size", lambda _: 5)
    folder = copied("own")
    scores = evaluate(capsys, folder, *asking(photos, "occlusion"))[0]["occlusion"]
    one, other = torch.cat(seen).view(2, 10, 12, 16, 16)
    assert torch.equal(one, other) and (one[1:] >= one[:-1]).all()
    assert len(one[5].unique(dim=0)) == 12
    assert (one.float().mean((2, 3)) - torch.arange(10)[:, None] / 10).abs().max() < 1 / 128

    curve = [float(row["top1_error"]) for row in table(folder / "scores/occlusion/occlusion.csv")]
    assert curve == [scores[f"blanked{percent}_error"] for percent in range(0, 100, 10)]
    assert curve[0] == result(folder)["last"]["top1_error"]
    assert scores["top1_error"] == pytest.approx(sum(curve[1:]) / 9)
    assert (folder / "scores/occlusion/occlusion.png").is_file()
    assert main(["report", str(folder.parent), "--metric", "occlusion/blanked50_error"]) == 0
    assert f"{curve[5]:.2f}" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("asked", "named"),
    [
        ("fgsm_256", "255"),
        ("fgsm=4/255", "fgsm_2"),
        ("fgsm=.", "NAME=PATH"),
        ("oclusion", "mean oc"),
    ],
)
def test_what_is_no_test_set_is_refused(asked, named, run, photos, capsys):
    assert named in refusal(capsys, run("own"), *asking(photos, asked))
