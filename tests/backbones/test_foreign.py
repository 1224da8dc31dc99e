import json
from argparse import Namespace

import pytest
import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel

from featmix import FeatmixError, create_backbone
from featmix.backbones.foreign import find_network, weights_from
from featmix.backbones.weights import load_backbone
from featmix.config.compose import config_from
from featmix.training.prepare import prepare_run

HALF, IMAGENET_STD = [0.5] * 3, [0.229, 0.224, 0.225]


def network():
    return create_backbone("cifar_resnet", 3, depth=8)


PLAIN, EMA = network(), network()


def module(**parts):
    return nn.ModuleDict(parts).state_dict()


def loaded(tmp_path, content, ema=True):
    torch.save(content, file := tmp_path / "w.pt")
    model = network()
    weights = find_network(model, weights_from(file, ema), "w.pt", ema)
    load_backbone(model, weights.state_dict, "w.pt", keep_fitting_classifier=True)
    return model.state_dict(), weights.which


@pytest.mark.parametrize(
    "content",
    [
        {"state_dict": PLAIN.state_dict(), "state_dict_ema": EMA.state_dict()},
        {"model": PLAIN.state_dict(), "model_ema": AveragedModel(EMA).state_dict()},
        {"state_dict": module(model=PLAIN, model_ema=AveragedModel(EMA))},
        {"state_dict": module(net=EMA), "current_model_state": module(net=PLAIN)},
        PLAIN.state_dict() | module(ema=EMA),
    ],
    ids=["timm", "torchvision", "lightning", "weight_averaging", "inside"],
)
def test_the_ema_copy_is_taken_and_named_unless_declined(tmp_path, content):
    state, which = loaded(tmp_path, content)
    torch.testing.assert_close(state, EMA.state_dict())
    assert "EMA" in which or "averaged" in which
    torch.testing.assert_close(loaded(tmp_path, content, ema=False)[0], PLAIN.state_dict())


def test_an_ema_of_the_parameters_alone_is_passed_over_aloud(tmp_path):
    state, which = loaded(
        tmp_path, {"net": PLAIN.state_dict(), "ema": dict(EMA.named_parameters())}
    )
    torch.testing.assert_close(state, PLAIN.state_dict())
    assert 'not the EMA under "ema"' in which


@pytest.mark.parametrize("prefix", ["model.", "net._orig_mod.", "model.module.", "backbone."])
def test_a_network_is_found_in_a_larger_module(tmp_path, prefix):
    state = {prefix + name: tensor for name, tensor in PLAIN.state_dict().items()}
    found, which = loaded(tmp_path, {"state_dict": state | {"loss.weight": torch.ones(3)}})
    torch.testing.assert_close(found, PLAIN.state_dict())
    assert prefix.partition(".")[0] in which


@pytest.mark.parametrize(
    "content",
    [
        module(student=PLAIN, teacher=EMA),
        {"student": PLAIN.state_dict(), "teacher": EMA.state_dict()},
    ],
)
def test_two_candidates_are_both_named(tmp_path, content):
    with pytest.raises(FeatmixError, match=r"student.*teacher"):
        loaded(tmp_path, content)


def prepared(capsys, file, name, *more):
    overrides = ["backbone=timm", f"backbone.name={name}", f"backbone.weights={file}", *more]
    run = prepare_run(config_from([*overrides, "dataset.image_size=32", "runtime.device=cpu"]))
    return run.identity["normalisation"], capsys.readouterr().err


@pytest.fixture(scope="module")
def state():
    return create_backbone("test_resnet", 3).state_dict()


@pytest.mark.parametrize(
    ("arguments", "more", "std"),
    [
        (None, (), HALF),
        (None, ("dataset.std=[0.1,0.2,0.3]",), [0.1, 0.2, 0.3]),
        (Namespace(class_map="", model="test_resnet", mean=None, std=[0.25]), (), [0.25] * 3),
        (Namespace(class_map="", model="resnet18", mean=None, std=None), (), IMAGENET_STD),
        (Namespace(val_resize_size=256), (), IMAGENET_STD),
    ],
)
def test_a_files_normalisation_is_taken_and_said(tmp_path, capsys, state, arguments, more, std):
    torch.save({"state_dict": state, "args": arguments}, file := tmp_path / "w.pt")
    used, said = prepared(capsys, file, "test_resnet.r160_in1k", *more)
    assert used["std"] == std
    assert f"dataset.std={json.dumps(std).replace(' ', '')}" in said and "warning" not in said


@pytest.mark.slow
def test_a_name_whose_tags_disagree_needs_a_tag_or_the_normalisation(tmp_path, capsys):
    name = "mobilenetv3_large_100"
    torch.save(create_backbone(name, 3).state_dict(), file := tmp_path / "w.pt")
    with pytest.raises(FeatmixError, match=r"dataset.mean=\[0,0,0\] dataset.std=\[1,1,1\]"):
        prepared(capsys, file, name)
    assert prepared(capsys, file, f"{name}.miil_in21k")[0]["std"] == [1, 1, 1]


def test_imagenets_normalisation_is_open_only_for_weights_of_these_classes(tmp_path, capsys):
    torch.save(create_backbone("resnet10t", 1000).state_dict(), file := tmp_path / "w.pt")
    assert prepared(capsys, file, "resnet10t")[0]["std"] == IMAGENET_STD
    torch.save(create_backbone("resnet10t", 10).state_dict(), file)
    with pytest.raises(FeatmixError, match=r"dataset\.mean="):
        prepared(capsys, file, "resnet10t")


def test_a_null_option_is_refused():
    timm = ["backbone=timm", "backbone.name=test_convnext", "+backbone.options.ls_init_value=null"]
    with pytest.raises(FeatmixError, match="ls_init_value=null would have no effect"):
        prepare_run(config_from([*timm, "runtime.device=cpu"]))


@pytest.mark.parametrize("dataset", ["folder", "cub"])
def test_a_fine_tuning_recipe_trains_a_network_without_weights_from_scratch(dataset):
    own = [f"dataset={dataset}", "backbone=resnet20"]
    assert config_from(own).recipe() == config_from([*own, "backbone.pretrained=false"]).recipe()
    assert config_from(own[:1]).backbone.pretrained is True
