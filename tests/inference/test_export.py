import json
import shutil

import pytest
import timm
import torch
import torch.nn.functional as F
from PIL import Image
from safetensors.torch import load_file

import featmix
from featmix.backbones.create import start_backbone
from featmix.backbones.foreign import weights_from
from featmix.backbones.settings import BackboneSettings
from featmix.cli.main import main
from featmix.data.settings import DatasetSettings
from featmix.inference import export as exporting
from featmix.methods.attribute_mix.head import (
    AttributeNet,
    averaging_options,
    class_scores,
    fold_head,
)
from tests.inference.conftest import BASE, CLASSES, OWN, RECIPES
from tests.running import folders, result, train, weights
from tests.scoring import evaluate, refusal, skip_plots


def export(folder, out, *arguments, status=0):
    assert main(["export", str(folder), "--out", str(out), *arguments]) == status
    return out


def same_logits(one, other, images):
    with torch.no_grad():
        torch.testing.assert_close(one(images), other(images), atol=1e-5, rtol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["resnet", "vit", "attributes", "vit_attributes"])
def test_plain_timm_gives_the_runs_logits(name, run, photos, tmp_path):
    out = export(run(name), tmp_path / "export")
    model = timm.create_model(f"local-dir:{out}", pretrained=True).eval()
    classes = model.pretrained_cfg["label_names"]
    assert classes == sorted(CLASSES) and model.get_classifier().out_features == 3

    own, files = featmix.load_run(run(name)), sorted(photos.glob("test/*/*.png"))
    images = torch.stack([own.preprocess(file) for file in files])
    same_logits(model, own, images)
    labels = torch.tensor([classes.index(file.parent.name) for file in files])
    loss = F.cross_entropy(model(images), labels).item()
    assert loss == pytest.approx(result(run(name))["last"]["loss"], rel=1e-5)

    # Pillow and torchvision round a resampled pixel differently.
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    by_timm = torch.stack([transform(Image.open(file)) for file in files])
    std = torch.tensor(model.pretrained_cfg["std"])[:, None, None]
    assert ((by_timm - images) * std * 255).abs().max() < 2.01
    assert not any(str(run(name).parent).encode() in file.read_bytes() for file in out.iterdir())


@pytest.mark.parametrize("fraction", [0.875, 0.9, 0.95, 1.0])
def test_timm_resizes_to_the_same_side(fraction):
    for side in range(8, 600):
        settings = DatasetSettings(image_size=side, crop="resized", crop_fraction=fraction)
        assert int(side / exporting.timm_test_crop(settings)["crop_pct"]) == round(side / fraction)


@pytest.mark.parametrize(("name", "lacking"), [("own", "cifar_resnet"), ("selfnorm", "selfnorm")])
def test_what_timm_lacks_loads_through_featmix_alone(name, lacking, run, photos, tmp_path, capsys):
    out = export(run(name), tmp_path / "export")
    assert f"{lacking}. Load it with featmix.load_run" in capsys.readouterr().out
    with pytest.raises(RuntimeError, match=r"Unknown model \(featmix\+"):
        timm.create_model(f"local-dir:{out}", pretrained=True)
    exported, own = featmix.load_run(out), featmix.load_run(run(name))
    file = next(photos.rglob("*.png"))
    assert torch.equal(exported.preprocess(file), own.preprocess(file))
    assert (exported.classes, exported.description) == (own.classes, own.description)
    same_logits(exported, own, own.preprocess(file)[None])
    assert ("selfnorm" in weights_from(out).part_of_network) == (name == "selfnorm")


def test_the_chosen_weights_are_exported(run, tmp_path, capsys):
    out = export(run("own"), tmp_path, "--weights", "ema")
    assert "Wrote the EMA weights (epoch 3)" in capsys.readouterr().out
    averaged = torch.load(run("own") / "checkpoint.pt")["ema"]["model"]["fc.weight"]
    assert torch.equal(weights_from(out).state_dict["fc.weight"], averaged)
    assert not torch.equal(weights(run("own"))["fc.weight"], averaged)
    with pytest.raises(featmix.FeatmixError, match="holds only the EMA weights"):
        featmix.load_run(out, weights="best")


def test_an_export_starts_the_same_run_as_its_folder(run, photos, tmp_path):
    out, data = export(run("own"), tmp_path / "export"), f"dataset.root={photos}"
    base = [each for each in BASE if "pretrained" not in each]
    for start in (out, run("own")):
        folder = train(tmp_path / "runs", *OWN, data, f"backbone.weights={start}", base=base)
    assert folders(tmp_path / "runs") == [folder]
    shutil.rmtree(out)
    assert featmix.load_run(folder).classes == sorted(CLASSES)


def test_a_vit_is_refused_at_its_transposed_size(run, photos, tmp_path, capsys):
    folder, words = run("vit"), "are for 3 × 5 patches, and this network takes 5 × 3"
    for source in (folder, export(folder, tmp_path)):
        options = {"depth": 1, "patch_size": 8}
        settings = BackboneSettings(name="test_vit", options=options, weights=str(source))
        assert start_backbone(settings, 3, [24, 40]).fingerprint
        with pytest.raises(featmix.FeatmixError, match=words):
            start_backbone(settings, 3, [40, 24])
    turned = (f"dataset.root={photos}", "dataset.image_size=[40,24]")
    assert words in refusal(capsys, folder, *turned)
    assert "do not fit" in refusal(capsys, folder, turned[0], "dataset.image_size=32")
    vit = [each for each in RECIPES["vit"] if "backbone" in each]
    file = shutil.copy(folder / "checkpoint.pt", tmp_path / "w.pt")
    assert words in refusal(capsys, file, "dataset=folder", *vit, *turned)


def test_a_run_with_an_ema_gives_a_new_run_its_plain_weights(run):
    settings = BackboneSettings(name="cifar_resnet", depth=8, weights=str(run("own")))
    started = start_backbone(settings, 3, 16)
    loaded, plain = started.model.state_dict(), weights(run("own"))
    assert all(torch.equal(loaded[n], plain[n]) for n in plain.keys() - started.new_parameters)


def test_a_run_needs_no_source_of_its_backbone(run, photos, tmp_path, capsys, monkeypatch):
    source = export(run("vit"), tmp_path / "source")
    backbone = ("backbone=timm", f"backbone.name=local-dir:{source}", "backbone.pretrained=true")
    data = (f"dataset.root={photos}", "dataset.image_size=[24,40]")
    folder = train(tmp_path / "runs", *backbone, *data, base=BASE)
    shutil.rmtree(source)
    skip_plots(monkeypatch)
    assert evaluate(capsys, folder)[0]["top1_error"] == result(folder)["last"]["top1_error"]
    model = timm.create_model(f"local-dir:{export(folder, tmp_path / 'out')}", pretrained=True)
    assert len(model.blocks) == 1 and torch.equal(model.head.weight, weights(folder)["head.weight"])


@pytest.mark.parametrize(
    ("name", "folds"),
    [("test_efficientnet", True), ("test_convnext", False), ("mobilenetv3_small_050", False)],
)
def test_the_attribute_head_folds_exactly_or_not_at_all(name, folds):
    model = AttributeNet(featmix.create_backbone(name, 4), 4, 3, 64).eval()
    torch.nn.init.normal_(model.attributes.bias)
    plain, images = featmix.create_backbone(name, 4), torch.randn(2, 3, 64, 64)
    if folds:
        fold_head(model, 3, plain, images)
        same_logits(plain, lambda x: class_scores(model(x), 3), images)
    else:
        with pytest.raises(featmix.FeatmixError, match="not just an average and a linear layer"):
            fold_head(model, 3, plain, images)


def test_it_folds_into_a_swin_and_not_into_a_vit_with_another_norm():
    def create(name, **options):
        return featmix.create_backbone(name, 4, img_size=(32, 48), **options)

    small, images = {"depths": (1, 1), "embed_dim": 6, "window_size": 2}, torch.randn(2, 3, 32, 48)
    swin, plain = (create("swin_tiny_patch4_window7_224", **small) for _ in range(2))
    model = AttributeNet(swin, 4, 3, (32, 48)).eval()
    fold_head(model, 3, plain, images)
    same_logits(plain, lambda x: class_scores(model(x), 3), images)

    model = AttributeNet(create("test_vit", depth=1, global_pool="avg"), 4, 3, (32, 48)).eval()
    plain = create("test_vit", depth=1, **averaging_options(model.backbone))
    with pytest.raises(featmix.FeatmixError, match="does not fold"):
        fold_head(model, 3, plain, images)


def test_files_that_give_other_logits_are_not_kept(run, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(exporting, "network_options", lambda *_: {})  # ReLU in place of SiLU
    assert not export(run("resnet"), tmp_path / "export", status=1).exists()
    assert "with timm, the model would miss the run's logits" in capsys.readouterr().err


def test_nothing_is_overwritten_and_damage_is_named(run, tmp_path, capsys):
    out = export(run("own"), tmp_path / "export")
    assert sorted(p.name for p in out.iterdir()) == [
        "config.json",
        "featmix.yaml",
        "model.safetensors",
        "seen.safetensors",
    ]
    seen = torch.load(run("own") / "checkpoint.pt")["seen"]
    assert load_file(out / "seen.safetensors")["seen"].equal(seen)
    for taken in (out, run("own"), out / "config.json"):
        export(run("own"), taken, status=1)
        assert "is no empty folder" in capsys.readouterr().err
    config = json.loads((out / "config.json").read_text())
    config["featmix"]["format"] = 2
    for text, message in ((json.dumps(config), "Upgrade featmix"), ("{", "missing or damaged")):
        (out / "config.json").write_text(text)
        with pytest.raises(featmix.FeatmixError, match=message):
            featmix.load_run(out)


def test_an_export_is_scored_on_a_test_set_as_its_run_is(run, photos, tmp_path, capsys):
    out, asked = export(run("own"), tmp_path / "export"), f"new={photos / 'test'}"
    scores = evaluate(capsys, out, "--test-set", asked)[0]["new"]
    assert scores["loss"] == result(run("own"))["last"]["loss"]
    assert "--test-set" in refusal(capsys, out)
