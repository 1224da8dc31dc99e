import csv
import json
import re
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import featmix
from featmix.cli.main import main
from featmix.tasks.classification.task import Classification
from tests.running import result
from tests.scoring import evaluate, skip_plots

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]


@pytest.fixture(autouse=True)
def _offline(tmp_path, monkeypatch):
    monkeypatch.setenv("ORT_DISABLE_TELEMETRY", "1")
    monkeypatch.chdir(tmp_path)


def documented_example():
    text, names = (ROOT / "docs/guides/inference.md").read_text().partition("### ONNX")[2], {}
    exec(re.search(r"```python\n(.*?)```", text, re.DOTALL)[1], names)
    return names


@pytest.mark.parametrize("name", ["own", "selfnorm", "resnet", "vit_attributes"])
def test_onnxruntime_and_the_documented_example_give_the_runs_outputs(name, run, photos):
    assert main(["export", str(run(name)), "--onnx", "--out", "my-model"]) == 0
    example, model = documented_example(), featmix.load_run(run(name))
    files = sorted(photos.glob("test/*/*.png"))
    images = torch.stack([model.preprocess(file) for file in files])
    expected = model(images).detach().numpy()
    for size in (1, 2, 12):
        (logits,) = example["session"].run(None, {"images": images[:size].numpy()})
        np.testing.assert_allclose(logits, expected[:size], rtol=0, atol=1e-4)

    by_pillow, std = np.stack([*map(example["preprocess"], files)]), example["card"]["std"]
    assert (np.abs(by_pillow - images.numpy()).max((0, 2, 3)) * std * 255).max() < 2.01
    assert example["classify"](files) == [model.classes[n] for n in expected.argmax(1)]
    for path in (ROOT, sys.prefix, run(name).parent):
        assert str(path).encode() not in Path("my-model/model.onnx").read_bytes()


def test_automix_ships_without_its_teacher(run, photos, capsys, monkeypatch):
    folder, out = run("automix"), Path(f"{run('automix').name}-export")
    assert main(["export", str(folder), "--onnx"]) == 0
    assert not (out / "augmentations.safetensors").exists()
    import onnx

    stored = sum(np.prod(part.dims) for part in onnx.load(out / "model.onnx").graph.initializer)
    assert stored < 1.05 * sum(p.numel() for p in featmix.load_run(out).parameters())
    skip_plots(monkeypatch)
    assert evaluate(capsys, folder, f"dataset.root={photos}")[0]["loss"] == pytest.approx(
        result(folder)["last"]["loss"]
    )
    rows = []
    for source in (folder, out):
        assert main(["predict", str(source), str(photos / "test"), "--out", "out.csv"]) == 0
        rows.append(list(csv.reader(Path("out.csv").read_text().splitlines())))
    assert rows[0] == rows[1]
    card = json.loads((out / "preprocessing.json").read_text())
    assert card["classes"] == featmix.load_run(folder).classes


def test_a_graph_with_a_fixed_batch_size_is_not_kept(run, capsys, monkeypatch):
    folder = run("own")
    fixed = lambda _, net, images: net(images).reshape(len(images), 3)  # noqa: E731
    monkeypatch.setattr(Classification, "class_logits", fixed)
    assert main(["export", str(folder), "--onnx", "--out", "out"]) == 1
    assert "batch size" in capsys.readouterr().err and not Path("out").exists()


def test_a_missing_extra_is_named_before_the_run_is_read(capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    assert main(["export", "no-such-run", "--onnx"]) == 1
    assert "extra `onnx`: pip install onnxscript" in capsys.readouterr().err
