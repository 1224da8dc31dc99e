import csv
import math
import os
import shutil
from pathlib import Path

import numpy as np
import pytest

from featmix import load_run
from featmix.cli.main import main
from featmix.data.catalog import open_dataset
from featmix.data.settings import DatasetSettings
from featmix.tasks.classification.task import Classification
from tests.running import folders, result, train

EXAMPLES = Path(__file__).parents[2] / "examples"


def predict(*arguments, out, status=0):
    assert main(["predict", *map(str, arguments), "--out", str(out)]) == status
    if out.is_file():
        with out.open(encoding="utf-8", errors="surrogateescape", newline="") as file:
            return list(csv.DictReader(file))


def scores(rows):
    """Top-1 and calibration error in per cent, for files in folders that name their class."""
    right = np.array([row["class"].lstrip("'") == Path(row["file"]).parent.name for row in rows])
    confidence = np.array([float(row["probability"]) for row in rows])
    gaps = np.bincount(np.ceil(15 * confidence).astype(int), right - confidence)
    return 100 * (1 - right.mean()), 100 * np.abs(gaps).sum() / len(rows)


def recorded(scored, prefix=""):
    return pytest.approx(
        (scored[f"{prefix}top1_error"], scored[f"{prefix}calibration_error"]), abs=1e-3
    )


@pytest.mark.parametrize("name", ["own", "selfnorm", "resnet", "vit", "attributes"])
def test_the_test_images_give_the_runs_test_error(name, run, photos, tmp_path):
    rows = predict(run(name), photos / "test", out=tmp_path / "new" / "out.csv")
    assert list(rows[0]) == ["file", "class", "probability"] and len(rows) == 12
    assert scores(rows) == recorded(result(run(name))["last"])


def test_top_gives_the_likeliest_classes_in_order(run, photos, tmp_path, capsys):
    folder, out = run("own"), tmp_path / "out.csv"
    model, plain = load_run(folder), predict(folder, photos / "test", out=out)
    assert list(predict(folder, photos / "test", "--top", 2, out=out)[0])[-1] == "probability_2"
    for row, first in zip(
        predict(folder, photos / "test", "--top", 5, out=out), plain, strict=True
    ):
        assert len(row) == 7 and first.items() <= row.items()
        p, order = model(model.preprocess(row["file"])[None])[0].softmax(0).topk(3)
        _, *cells = row.values()
        assert [name.lstrip("'") for name in cells[::2]] == [model.classes[n] for n in order]
        assert list(map(float, cells[1::2])) == pytest.approx(p.tolist(), abs=1e-5)
    predict(folder, photos, "--top", 0, out=out, status=1)
    assert "--top 0" in capsys.readouterr().err


def test_the_best_and_the_averaged_weights(run, photos, tmp_path, capsys):
    folder, out = run("own"), tmp_path / "out.csv"
    last, best = result(folder)["last"], result(folder)["best"]
    assert best["epoch"] < last["epoch"]
    assert scores(predict(folder, photos / "test", "--weights", "best", out=out)) == recorded(best)
    assert f"the best weights (epoch {best['epoch']})" in capsys.readouterr().out
    averaged = predict(folder, photos / "test", "--weights", "ema", out=out)
    assert (
        scores(averaged)
        == recorded(last, "ema_")
        != scores(predict(folder, photos / "test", out=out))
    )
    assert "the EMA weights (epoch 3)" in capsys.readouterr().out

    for which, cause in (("best", "dataset.val_fraction"), ("ema", "train.ema_decay")):
        predict(run("selfnorm"), photos, "--weights", which, out=out, status=1)
        assert cause in capsys.readouterr().err


def test_folders_of_format_1(tmp_path, capsys):
    archive = Path(__file__).parents[1] / "runs" / "format-1.tar.gz"
    shutil.unpack_archive(archive, tmp_path, filter="data")
    shutil.rmtree(tmp_path / "pool")
    digits, out = tmp_path / "digits", tmp_path / "out.csv"
    test = open_dataset(DatasetSettings(name="digits", test_size=20)).test
    for index, label in enumerate(test.labels):
        (digits / str(label)).mkdir(parents=True, exist_ok=True)
        test.load(index).save(digits / str(label) / f"{index}.png")
    teacher, student, pool = (
        folders(tmp_path / "runs", label)[0]
        for label in ("attribute_mix+moex", "attribute_mix_plus+moex", "pool")
    )
    assert scores(predict(teacher, digits, out=out)) == recorded(result(teacher)["last"])
    assert "as a viewer shows them" in capsys.readouterr().out
    assert len(predict(student, digits, out=out)) == 20
    assert "not finished: these are its weights after step 3" in capsys.readouterr().err
    predict(pool, digits, out=out, status=1)
    assert "trains no network" in capsys.readouterr().err

    assert main(["export", str(teacher), "--out", str(tmp_path / "export")]) == 0
    assert scores(predict(tmp_path / "export", digits, out=out)) == recorded(
        result(teacher)["last"]
    )


def test_unreadable_inputs_are_named_and_the_rest_is_kept(run, photos, tmp_path, capsys):
    good = shutil.copy(next(photos.rglob("*.png")), tmp_path / "z.png")
    (tmp_path / "cut.png").write_bytes(good.read_bytes()[:200])
    (tmp_path / "empty.jpg").touch()
    (tmp_path / "bare").mkdir()
    inputs = (tmp_path / "absent.jpg", tmp_path / "bare", tmp_path, good, "train.batch_size=1")
    rows = predict(run("own"), *inputs, out=tmp_path / "out.csv", status=1)
    assert [row["file"] for row in rows] == [str(good)]
    complaints = capsys.readouterr().err
    for fault in ("absent.jpg: it is missing", "bare: it holds no", "cut.png:", "empty.jpg: it is"):
        assert fault in complaints
    assert "lacks 4 of the inputs" in complaints
    assert predict(run("own"), tmp_path / "cut.png", out=tmp_path / "out.csv", status=1) == rows


def test_names_stay_text(run, photos, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = ["=1+1.png", '@a,"b"\n.png', os.fsdecode(b"caf\xe9.png"), "a.b=c.png", "ü.png"]
    for name in names:
        shutil.copy(next(photos.rglob("*.png")), name)
    shown = iter([0, 1, 2, 2, 2])

    def each_class(self, net, images):
        return net(images).new_tensor([np.eye(3)[next(shown)].tolist() for _ in images])

    monkeypatch.setattr(Classification, "class_logits", each_class)
    rows = predict(run("own"), *names, out=Path("out.csv"))
    assert [row["file"] for row in rows] == [f"./{names[0]}", f"./{names[1]}", *names[2:]]
    assert [row["class"] for row in rows[:3]] == ["-1", "'=cmd", 'grün, "hell"']
    assert float(rows[0]["probability"]) == pytest.approx(math.e / (math.e + 2), abs=1e-6)


def test_only_earlier_predictions_are_overwritten(run, photos, tmp_path, capsys):
    image = shutil.copy(next(photos.rglob("*.png")), tmp_path / "a.png")
    (tmp_path / "labels.csv").write_text("file,class\na.png,cat\n")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    for source, out, message in (
        (image, image, "--out"),
        (tmp_path, image, "--out"),
        (tmp_path, tmp_path / "labels.csv", "--out"),
        (image, tmp_path, "--out"),
        (image, image / "out.csv", "Cannot write"),
    ):
        assert main(["predict", str(run("own")), str(source), "--out", str(out)]) == 1
        assert message in capsys.readouterr().err
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_what_is_no_run_and_no_setting(run, photos, tmp_path, capsys):
    predict(tmp_path, photos, out=tmp_path / "out.csv", status=1)
    assert "config.yaml" in capsys.readouterr().err
    predict(run("own"), photos, "dataset.image_size=8", out=tmp_path / "out.csv", status=1)
    assert "dataset.image_size=8 is no file, and no setting" in capsys.readouterr().err


@pytest.mark.gpu
def test_on_a_gpu(run, photos, tmp_path):
    settings = ("runtime.device=cuda", "runtime.precision=float32")
    rows = predict(run("selfnorm"), photos / "test", *settings, out=tmp_path / "out.csv")
    assert scores(rows) == recorded(result(run("selfnorm"))["last"])


TEXT_TASK = """
from featmix import FeatmixError, register_task
from featmix_plugin_sequences import NextToken
import torch

@register_task("continued")
class Continued(NextToken):
    def model_card(self):
        return super().model_card() | {"separator": " "}

    def load_model_card(self, card):
        self.separator = card["separator"]

    def predict(self, net, paths):
        for path in paths:
            for number, line in enumerate(path.read_text().splitlines(), start=1):
                if not line:
                    yield FeatmixError(f"{path}, line {number}: it is empty")
                    continue
                tokens = torch.tensor([[int(each) for each in line.split(self.separator)]])
                yield {"file": path, "line": number, "next": net(tokens)[0, -1].argmax().item()}
"""


@pytest.mark.slow
def test_another_task_has_its_own_rows_or_a_clear_line(tmp_path, capsys):
    (tmp_path / "continued.py").write_text(TEXT_TASK)
    (text := tmp_path / "in.txt").write_text("1 2\n\n3 4 5\n")
    plugins = (
        "--plugin",
        str(EXAMPLES / "sequences.py"),
        "--plugin",
        str(tmp_path / "continued.py"),
    )
    base = (*plugins, "dataset=counting", "backbone=tagger", "train.epochs=2", "runtime.device=cpu")
    folder = train(tmp_path / "a", "task=continued", base=base)
    rows = predict(folder, text, *plugins, out=tmp_path / "out.csv", status=1)
    assert [list(row.values()) for row in rows] == [[str(text), "1", "3"], [str(text), "3", "6"]]
    assert "in.txt, line 2: it is empty" in capsys.readouterr().err
    predict(folder, text, *plugins, "--top", 2, out=tmp_path / "top.csv", status=1)
    assert "task=continued does not support --top" in capsys.readouterr().err

    folder = train(tmp_path / "b", base=base)
    for command, inputs in (("predict", [str(text)]), ("export", [])):
        assert main([command, str(folder), *inputs, *plugins, "--out", str(tmp_path / "x")]) == 1
        assert f"task=next_token does not support featmix {command}" in capsys.readouterr().err
        assert not (tmp_path / "x").exists()
