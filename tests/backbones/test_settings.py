from pathlib import Path

import pytest
from omegaconf import OmegaConf

from featmix.backbones.settings import BackboneSettings
from featmix.errors import FeatmixError

GROUP = Path(__file__).parents[2] / "conf" / "backbone"


@pytest.mark.parametrize("file", sorted(GROUP.glob("*.yaml")), ids=lambda file: file.stem)
def test_group_files_set_only_name_and_shape(file):
    written = OmegaConf.load(file)
    settings = OmegaConf.to_object(OmegaConf.merge(OmegaConf.structured(BackboneSettings), written))
    assert set(written) <= {"name", "depth", "alpha", "width", "growth"} - set(settings.inactive())
    if file.stem != "timm":
        settings.check()
        labels = {"resnext50": "resnext50_32x4d", "resnet18_tv": "resnet18"}
        assert settings.label == labels.get(file.stem, file.stem)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({}, "set backbone.name"),
        ({"name": "pyramidnet", "depth": 200}, "needs backbone.alpha"),
        ({"name": "pyramidnet", "depth": 199, "alpha": 1}, "such as 191 or 200"),
        ({"name": "pyramidnet", "depth": 20, "alpha": float("nan")}, "backbone.alpha"),
        ({"name": "cifar_resnet", "depth": 2}, "such as 8 or 14"),
        ({"name": "cifar_resnet", "depth": 20.0}, "whole number"),
        ({"name": "cifar_resnet", "depth": 6_000_002}, "at most"),
        ({"name": "wide_resnet", "depth": 26, "width": 1}, r"6n \+ 4"),
        ({"name": "cifar_resnet", "depth": 20, "pretrained": True}, "backbone.pretrained=false"),
        ({"name": "densenet265", "pretrained": True}, "backbone.pretrained=false"),
        ({"name": "resnet18", "options": {"checkpoint_path": "a"}}, "use backbone.weights"),
        ({"name": "resnet18", "weights": ""}, "backbone.weights is empty"),
    ],
)
def test_refusals(values, message):
    with pytest.raises(FeatmixError, match=message):
        BackboneSettings(**values).check()


def test_recipe_leaves_out_paths_and_inactive_keys():
    own = BackboneSettings(name="cifar_resnet", depth=8, alpha=3, pretrained=True, weights="a.pt")
    own.check()
    assert own.recipe() == {"name": "cifar_resnet", "depth": 8}
    assert BackboneSettings(name="vgg11", depth=8).recipe() == {
        "name": "vgg11",
        "pretrained": False,
    }


def test_label_is_safe_in_a_folder_name():
    assert BackboneSettings(name="hf-hub:some-one/my-net v2.tag").label == "my_net_v2"
