import pytest
import torch

from featmix import FeatmixError
from featmix.backbones.create import start_backbone
from featmix.backbones.settings import BackboneSettings

TINY = {"name": "cifar_resnet", "depth": 8}


def start(seed=0, classes=5, size=32, **values):
    torch.manual_seed(seed)
    return start_backbone(BackboneSettings(**values), classes, size)


def test_from_scratch_all_is_new():
    started = start(**TINY)
    assert started.new_parameters == dict(started.model.named_parameters()).keys()
    assert started.mean is started.std is started.fingerprint is None


def test_a_file_gives_all_but_the_classifier(tmp_path):
    source = start(seed=1, **TINY).model
    torch.save(source.state_dict(), tmp_path / "a.pt")
    started = start(weights=str(tmp_path / "a.pt"), pretrained=True, **TINY)
    assert started.new_parameters == {"fc.weight", "fc.bias"}
    assert torch.equal(started.model.conv1.weight, source.conv1.weight)
    assert torch.equal(started.model.fc.weight, start(**TINY).model.fc.weight)


def test_the_fingerprint_follows_the_loaded_tensors_alone(tmp_path):
    source = start(**TINY).model

    def fingerprint(name, **values):
        torch.save(source.state_dict(), tmp_path / name)
        return start(weights=str(tmp_path / name), **TINY, **values).fingerprint

    first = fingerprint("a.pt")
    source.to(memory_format=torch.channels_last).reset_classifier(3)
    assert fingerprint("b.pt", seed=1, classes=9) == first
    source.bn1.running_mean += 1
    assert fingerprint("a.pt") != first


def test_pretrained_and_its_file_start_alike(pretrained_resnet18):
    from huggingface_hub import hf_hub_download

    file = hf_hub_download(f"timm/{pretrained_resnet18}", "model.safetensors")
    by_name = start(name=pretrained_resnet18, pretrained=True)
    by_file = start(name="resnet18", weights=file)
    assert by_name.new_parameters == {"fc.weight", "fc.bias"}
    assert (by_name.mean, by_name.std) == ([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
    assert by_name.fingerprint == by_file.fingerprint
    assert torch.equal(by_name.model.fc.weight, by_file.model.fc.weight)
    assert all(module.training for module in by_name.model.modules())


@pytest.mark.parametrize("outcome", [ConnectionError("offline"), {"conv1.0.weight": None}])
def test_unavailable_or_partial_weights_are_an_error(monkeypatch, outcome):
    def download(*args, **kwargs):
        if isinstance(outcome, Exception):
            raise outcome
        state = start(name="test_resnet").model.state_dict()
        return {name: tensor for name, tensor in state.items() if name not in outcome}

    monkeypatch.setattr("timm.models._builder.load_state_dict_from_hf", download)
    with pytest.raises(FeatmixError, match=r"backbone\.weights, or set backbone\.pretrained=false"):
        start(name="test_resnet", pretrained=True)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("test_vit", {"depth": 1}),
        ("deit_tiny_distilled_patch16_224", {"depth": 1}),
        ("swin_tiny_patch4_window7_224", {"depths": [1, 1], "embed_dim": 6, "num_heads": [1, 1]}),
        ("test_convnext", {}),
    ],
)
def test_timm_models_take_the_image_size_and_their_own_weights(tmp_path, name, options):
    model = start(name=name, options=options, size=48).model
    assert model.eval()(torch.zeros(2, 3, 48, 48)).shape == (2, 5)
    torch.save(model.state_dict(), tmp_path / "w.pt")
    again = start(name=name, options=options, size=48, classes=3, weights=str(tmp_path / "w.pt"))
    parameters = dict(again.model.named_parameters())
    assert again.new_parameters
    assert all("head" in new and len(parameters[new]) == 3 for new in again.new_parameters)


def test_an_image_too_small_for_the_network_is_refused():
    with pytest.raises(FeatmixError, match=r"dataset\.image_size"):
        start(name="test_convnext", size=8)
