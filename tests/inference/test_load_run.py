import json
import pickle
import shutil

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image

import featmix
from featmix.cli.main import main
from tests.data import copies
from tests.inference.conftest import BASE, CLASSES, OWN
from tests.running import result, train


def test_the_model_gives_the_runs_loss(run, photos):
    folder = run("selfnorm")
    generator = torch.get_rng_state()
    model = featmix.load_run(str(folder))
    assert torch.equal(torch.get_rng_state(), generator)
    assert model.classes == sorted(CLASSES) and not any(each.training for each in model.modules())
    assert model.description == f"the last weights (epoch 1) of {folder.name}"

    files = sorted(photos.glob("test/*/*.png"))
    preprocess = pickle.loads(pickle.dumps(model.preprocess))  # as a DataLoader's workers get it
    images = torch.stack([preprocess(file) for file in files])
    labels = torch.tensor([model.classes.index(file.parent.name) for file in files])
    loss = F.cross_entropy(model(images), labels).item()
    assert loss == pytest.approx(result(folder)["last"]["loss"], rel=1e-5)
    with pytest.raises(featmix.FeatmixError, match="call eval"):
        model.train()(images)
    with pytest.raises(featmix.FeatmixError, match="one of last, best, ema"):
        featmix.load_run(folder, weights="final")


@pytest.fixture
def sideways(tmp_path):
    """An image that is stored on its side, as a file; its stored pixels; and its upright ones."""
    stored = Image.fromarray(np.random.default_rng(0).integers(256, size=(50, 30, 3), dtype="u1"))
    exif = Image.Exif()
    exif[0x0112] = 6
    stored.save(tmp_path / "sideways.png", exif=exif)
    return tmp_path / "sideways.png", stored, stored.rotate(-90, expand=True)


def without_decoding(folder, copy):
    """As a run from before checkpoints stated it."""
    checkpoint = torch.load(shutil.copytree(folder, copy) / "checkpoint.pt")
    del checkpoint["decoding"]
    torch.save(checkpoint, copy / "checkpoint.pt")
    stored = result(copy)
    stored["provenance"]["modules"]["data.pixels"] = ""  # The code of that time had this module.
    (copy / "result.json").write_text(json.dumps(stored))
    return copy


def test_a_run_on_own_photos_turns_an_image_upright(run, sideways, tmp_path):
    file, stored, upright = sideways
    for folder in (run("own"), without_decoding(run("own"), tmp_path / "earlier")):
        preprocess = featmix.load_run(folder).preprocess
        assert torch.equal(preprocess(file), preprocess(upright))
        assert not torch.equal(preprocess(file), preprocess(stored))
    with Image.open(file) as opened:
        assert torch.equal(preprocess(opened), preprocess(upright)) and opened.size == stored.size


@pytest.mark.slow
def test_a_run_on_aircraft_reads_new_photos_upright_and_whole(sideways, tmp_path, capsys):
    file, stored, upright = sideways
    data = ("dataset=aircraft", f"dataset.root={copies.aircraft(tmp_path / 'aircraft')}")
    folder = train(tmp_path / "runs", *data, *OWN, base=BASE)
    assert main(["export", str(folder), "--out", str(tmp_path / "export")]) == 0
    painted = upright.copy()
    painted.paste("white", (0, 10, 50, 30))
    stored.crop((0, 0, 30, 20)).save(low := tmp_path / "low.png")
    for source in (folder, without_decoding(folder, tmp_path / "earlier"), tmp_path / "export"):
        preprocess = featmix.load_run(source).preprocess
        assert torch.equal(preprocess(file), preprocess(upright))
        assert not torch.equal(preprocess(file), preprocess(painted))
        command = ["predict", str(source), str(low), "--out", str(tmp_path / "out.csv")]
        assert main(command) == 0
        assert main([*command, "dataset.cut_banner=true"]) == 1
        assert "nothing is left without its bottom 20 rows" in capsys.readouterr().err


def test_weights_that_do_not_fit_the_config(run, tmp_path):
    config = shutil.copytree(run("own"), tmp_path / "run") / "config.yaml"
    config.write_text(config.read_text().replace("depth: 8", "depth: 14"))
    with pytest.raises(featmix.FeatmixError, match=r"do not fit.*layer1\.1"):
        featmix.load_run(tmp_path / "run")
