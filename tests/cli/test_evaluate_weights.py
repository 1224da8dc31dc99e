"""A weights file is read whole: each tensor and stated setting is applied, or the file refused."""

import json
from argparse import Namespace

import numpy as np
import pytest
import safetensors.torch
import torch
from PIL import Image

from featmix import FeatmixError, create_backbone
from featmix.cli.main import main
from featmix.config.compose import config_from
from featmix.training.prepare import prepare_run

CLASSES, ORDER = ["ant", "bee", "cat"], ["cat", "ant", "bee"]
NETWORK = ["backbone=resnet20", "backbone.depth=8"]
FOLDER = ["dataset=folder", "runtime.device=cpu", "runtime.workers=0"]
SIZE, DARK = "dataset.image_size=8", ["dataset.mean=[0.1,0.1,0.1]", "dataset.std=[0.04,0.04,0.04]"]
with torch.random.fork_rng(devices=[]):
    torch.manual_seed(0)
    STATE = create_backbone("cifar_resnet", 3, depth=8).state_dict()
HEAD = {name: STATE[f"fc.{name}"] for name in ("weight", "bias")}
BODY = {name: tensor for name, tensor in STATE.items() if not name.startswith("fc.")}
REORDERED = BODY | {f"fc.{name}": tensor[[2, 0, 1]] for name, tensor in HEAD.items()}
LAYER = {"mean": torch.full((1, 3, 1, 1), 0.1), "std": torch.full((1, 3, 1, 1), 0.04)}


def under(prefix, state):
    return {f"{prefix}.{name}": tensor for name, tensor in state.items()}


def write_images(root, classes):
    rng = np.random.default_rng(0)
    for split in ("train", "test"):
        for count, name in enumerate(classes, start=1):
            (root / split / name).mkdir(parents=True)
            for n in range(count):
                pixels = rng.integers(256, size=(12, 14, 3), dtype=np.uint8)
                Image.fromarray(pixels).save(root / split / name / f"{n}.png")
    return root


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_images(tmp_path_factory.mktemp("data"), CLASSES)


@pytest.fixture
def score(data, tmp_path, capsys):
    """The loss, or else the refusal."""

    def score(content, *more, root=data, network=NETWORK):
        if isinstance(file := content, dict):
            torch.save(content, file := tmp_path / "w.pt")
        capsys.readouterr()
        arguments = [file, *FOLDER, *network, f"dataset.root={root}", *more]
        status = main(["eval", *map(str, arguments)])
        out, err = capsys.readouterr()
        return err if status else pytest.approx(json.loads(out)["loss"], rel=1e-5)

    return score


@pytest.fixture
def start(data, tmp_path):
    def start(content, *more):
        torch.save(content, file := tmp_path / "w.pt")
        own = [f"dataset.root={data}", f"backbone.weights={file}", SIZE, *more]
        return prepare_run(config_from([*FOLDER, *NETWORK, *own])).context

    return start


@pytest.mark.parametrize(
    "entries",
    [
        {"class_to_idx": {"ant": 1, "bee": 2, "cat": 0}},
        {"hyper_parameters": {"id2label": dict(enumerate(ORDER))}},
        {"args": Namespace(species=tuple(ORDER))},
    ],
)
def test_listed_classes_give_the_order(score, entries):
    assert score({"state_dict": REORDERED, **entries}, SIZE) == score(STATE, SIZE).expected


def test_safetensors_state_settings_in_their_metadata_or_config(score, tmp_path):
    expected = score(STATE, SIZE, *DARK).expected
    stated = {"label_names": ORDER, "cfg": {"mean": [0.1] * 3, "std": [0.04] * 3, "img_size": 8}}
    metadata = {key: json.dumps(value) for key, value in stated.items()}
    safetensors.torch.save_file(REORDERED, file := tmp_path / "model.safetensors", metadata)
    assert score(file) == expected
    safetensors.torch.save_file(REORDERED, file)
    (tmp_path / "config.json").write_text(json.dumps(stated))
    assert score(file) == expected


@pytest.mark.slow
def test_an_order_that_is_open_is_refused_until_it_is_given(score, tmp_path):
    numbers = write_images(tmp_path / "numbers", ["1", "2", "10"])
    assert "--class-map" in score(STATE, SIZE, root=numbers)
    renamed = {"model": REORDERED, "classes": ["Felis", "Formica", "Apis"]}
    assert "Felis" in score(renamed, SIZE)
    (names := tmp_path / "names.txt").write_text("\n".join(ORDER))
    assert score(renamed, SIZE, "--class-map", names) == score(STATE, SIZE).expected


@pytest.mark.parametrize(
    "content",
    [
        under("normalize", LAYER) | under("model", STATE),
        {"mu": LAYER["mean"], "sigma": LAYER["std"]} | STATE,
        {"model": STATE, "config": {"pixel_mean": [25.5] * 3, "pixel_std": [10.2] * 3}},
    ],
)
def test_a_stated_normalisation_is_applied(score, start, content):
    assert score(content, SIZE) == score(STATE, SIZE, *DARK).expected
    assert start(content).std == pytest.approx([0.04] * 3)


def test_a_layer_that_normalises_is_not_overruled(score):
    content = under("0", LAYER) | under("1", STATE)
    assert "0.mean" in score(content, SIZE, "dataset.mean=[0,0,0]")
    assert score(content, SIZE, "backbone.ignore=[0]") == score(STATE, SIZE).expected


def test_a_stated_test_crop_is_applied_unless_another_is_typed(score):
    arguments = Namespace(val_resize_size=12, val_crop_size=8, interpolation="bicubic")
    content, view = {"model": STATE, "args": arguments}, (SIZE, f"dataset.crop_fraction={8 / 12}")
    assert score(content) == score(STATE, *view, "dataset.interpolation=bicubic").expected
    assert score(content, "dataset.interpolation=bilinear") == score(STATE, *view).expected


@pytest.mark.slow
@pytest.mark.parametrize(
    "content",
    [
        under("backbone", BODY) | under("head.fc", HEAD),
        BODY | under("fc.1", HEAD),
        {"encoder": BODY, "classifier": HEAD},
        under("net", BODY)
        | under("head", {"weight": -HEAD["weight"], "bias": HEAD["bias"]})
        | under("ema.net", BODY)
        | under("ema.head", HEAD),
    ],
)
def test_a_classifier_is_found_under_another_name(score, start, content):
    assert score(content, SIZE) == score(STATE, SIZE).expected
    assert start(content).start.fingerprint == start(STATE).start.fingerprint


@pytest.mark.parametrize(
    ("content", "name"),
    [
        (under("net", STATE) | {"adapter.weight": torch.ones(3, 3, 1, 1)}, "adapter"),
        (under("net", STATE) | {"temperature": torch.tensor(2.0)}, "temperature"),
        ({"model": STATE, "settings": {"input_space": "BGR"}}, "settings.input_space"),
        ({"format": 1, "model": STATE, "part_of_network": ["selfnorm"]}, "selfnorm"),
    ],
)
def test_what_is_left_over_is_refused_until_it_is_ignored(score, start, content, name):
    assert name in score(content, SIZE)
    with pytest.raises(FeatmixError) as refusal:
        start(content)
    assert (key := f"backbone.ignore=[{name}]") in str(refusal.value)
    assert start(content, key).start.fingerprint == start(STATE).start.fingerprint


def test_a_deeper_head_is_replaced_in_training_and_named_in_scoring(score, start):
    head = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.Linear(64, 3)).state_dict()
    content = under("net", BODY) | under("mlp", head)
    assert "mlp.0.weight" in score(content, SIZE)
    assert start(content).start.fingerprint == start(STATE).start.fingerprint


def test_another_architecture_with_the_same_tensors_is_refused(score):
    content = {"arch": "resnet10t", "model": create_backbone("test_resnet", 3).state_dict()}
    other = ["backbone=timm", "backbone.name=test_resnet", "dataset.image_size=32"]
    assert "backbone.name=resnet10t" in score(content, network=other)
