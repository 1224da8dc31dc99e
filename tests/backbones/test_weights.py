import numpy as np
import pytest
import safetensors.torch
import torch

from featmix import FeatmixError, create_backbone
from featmix.backbones.foreign import weights_from
from featmix.backbones.pyramidnet import block_widths
from featmix.backbones.weights import load_backbone
from featmix.inference.weights_file import pyramidnet_shape

STATE = {"conv.weight": torch.arange(4.0), "fc.bias": torch.ones(2)}
RUN = {"format": 1, "model": STATE, "mean": [0.1, 0.2, 0.3], "std": [0.4, 0.5, 0.6], "classes": []}


def prefixed(prefix, state=STATE):
    return {prefix + name: tensor for name, tensor in state.items()}


def assert_state(weights):
    torch.testing.assert_close(weights.state_dict, STATE, rtol=0, atol=0)


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize(
    "content",
    [
        STATE,
        {"model": STATE},
        prefixed("_orig_mod.module."),
        {"model": "resnet", "state_dict": prefixed("module._orig_mod.")},
        {
            "epoch": 3,
            "arch": "pyramidnet",
            "state_dict": prefixed("module."),
            "best_err1": np.float64(15.5),
            "best_err5": np.float32(3.1),
            "optimizer": {"state": {1: {"momentum_buffer": torch.ones(1)}}, "param_groups": []},
        },
    ],
)
def test_torch_files(tmp_path, content, zipped):
    torch.save(content, tmp_path / "w.pth.tar", _use_new_zipfile_serialization=zipped)
    weights = weights_from(tmp_path / "w.pth.tar")
    assert_state(weights)
    assert weights.mean is weights.std is None


def test_a_file_from_numpy_1_and_a_gpu(tmp_path):
    file = tmp_path / "w.pth.tar"
    content = {"state_dict": STATE, "best_err1": np.float64(1)}
    torch.save(content, file, _use_new_zipfile_serialization=False)
    old = file.read_bytes().replace(b"numpy._core", b"numpy.core")
    assert b"X\x03\0\0\0cpu" in old
    file.write_bytes(old.replace(b"X\x03\0\0\0cpu", b"X\x06\0\0\0cuda:1"))
    assert_state(weights_from(file))


def test_safetensors(tmp_path):
    safetensors.torch.save_file(STATE, tmp_path / "w.safetensors")
    assert_state(weights_from(tmp_path / "w.safetensors"))


def test_run_folder(tmp_path):
    torch.save(RUN | {"model": STATE}, tmp_path / "checkpoint.pt")
    with pytest.raises(FeatmixError, match="has not finished"):
        weights_from(tmp_path)
    (tmp_path / "result.json").write_text("{}")
    weights = weights_from(tmp_path)
    assert_state(weights)
    assert (weights.mean, weights.std) == (RUN["mean"], RUN["std"])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (torch.nn.Linear(1, 1), "linear.Linear, which featmix never unpickles"),
        ([1, 2], "no state dict"),
        ({"epoch": 1}, "no state dict"),
        (RUN | {"format": 2}, "Upgrade featmix"),
    ],
)
def test_other_contents_are_refused(tmp_path, content, message):
    torch.save(content, tmp_path / "w.pt")
    with pytest.raises(FeatmixError, match=message):
        weights_from(tmp_path / "w.pt")


@pytest.mark.parametrize("name", ["w.pt", "w.safetensors"])
def test_absent_and_damaged_files_are_named(tmp_path, name):
    file = tmp_path / name
    with pytest.raises(FeatmixError, match=f"no weights file .*{name}"):
        weights_from(file)
    (torch.save if name == "w.pt" else safetensors.torch.save_file)(STATE, file)
    for damaged in (file.read_bytes()[:-9], b"", b"<html>Not found</html>"):
        file.write_bytes(damaged)
        with pytest.raises(FeatmixError, match=f"{name} cannot be read"):
            weights_from(file)


@pytest.mark.parametrize(
    ("depth", "width", "message"),
    [(10, 1, "is missing"), (22, 1, "the network has no"), (16, 2, r"is \(32, 16, 3, 3\), not")],
)
def test_another_networks_weights_are_refused(depth, width, message):
    other = create_backbone("wide_resnet", 2, depth=depth, width=width).state_dict()
    with pytest.raises(FeatmixError, match=message):
        load_backbone(create_backbone("wide_resnet", 2, depth=16, width=1), other, "w.pt")


def test_old_files_without_step_counters_or_classifier_load():
    source, model = (create_backbone("cifar_resnet", 2, depth=8) for _ in range(2))
    state = {n: t for n, t in source.state_dict().items() if "tracked" not in n and "fc" not in n}
    assert load_backbone(model, state, "w.pt") == list(state)
    assert torch.equal(model.conv1.weight, source.conv1.weight)


@pytest.mark.parametrize(("depth", "alpha"), [(11, 0), (20, 20), (38, 7.4), (56, 12.5), (110, 270)])
def test_pyramidnet_shape(depth, alpha):
    with torch.device("meta"):
        state = create_backbone("pyramidnet", 7, depth=depth, alpha=alpha).state_dict()
    found_depth, found_alpha, classes = pyramidnet_shape(state)
    assert (found_depth, classes) == (depth, 7)
    assert block_widths(depth // 9, found_alpha) == block_widths(depth // 9, alpha)
    assert found_alpha == alpha or isinstance(alpha, float)


def test_other_networks_have_no_pyramidnet_shape():
    assert pyramidnet_shape(create_backbone("cifar_resnet", 2, depth=8).state_dict()) is None
