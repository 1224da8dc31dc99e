from pathlib import Path

import numpy as np
import pytest
import timm
import torch

from featmix import FeatmixError, create_backbone, exchange_moments
from featmix.backbones.pyramidnet import block_widths

GOLDEN = Path(__file__).parents[1] / "golden"
TINY = {
    "pyramidnet": {"depth": 20, "alpha": 3},
    "cifar_resnet": {"depth": 14},
    "wide_resnet": {"depth": 16, "width": 1},
    "cifar_densenet": {"depth": 16, "growth": 3},
}


@pytest.mark.parametrize(
    ("name", "classes", "options", "count"),
    [
        ("pyramidnet", 100, {"depth": 200, "alpha": 240}, 26_844_952),
        ("cifar_resnet", 100, {"depth": 20}, 278_324),
        ("cifar_resnet", 100, {"depth": 110}, 1_736_564),
        # The papers give 36.5 and 0.8 million.
        ("wide_resnet", 100, {"depth": 28, "width": 10}, 36_536_884),
        ("cifar_densenet", 100, {"depth": 100, "growth": 12}, 800_032),
        # ResNet-18's 11,689,512, less 900 classes of 513 and 64 · 3 kernels of 49 − 9.
        ("resnet18_cifar", 100, {}, 11_220_132),
    ],
)
def test_parameter_counts(name, classes, options, count):
    with torch.device("meta"):
        model = create_backbone(name, classes, **options)
    assert sum(parameter.numel() for parameter in model.parameters()) == count


def test_resnet18_cifar_is_timms_with_another_stem():
    ours = create_backbone("resnet18_cifar", 100).eval()
    assert not ours.layer1[0].bn2.weight.any()
    for block in (*ours.layer1, *ours.layer2, *ours.layer3, *ours.layer4):
        torch.nn.init.ones_(block.bn2.weight)
    plain = timm.create_model("resnet18", num_classes=100).eval()
    plain.conv1 = torch.nn.Conv2d(3, 64, 3, padding=1, bias=False)
    plain.maxpool = torch.nn.Identity()
    plain.load_state_dict(ours.state_dict())
    images = torch.randn(1, 3, 32, 32)
    assert torch.equal(ours(images), plain(images))
    assert ours.forward_features(images).shape == (1, 512, 4, 4)
    assert ours.feature_info[-1]["reduction"] == 8


def test_densenet265_has_a_plain_stem_and_its_blocks():
    with torch.device("meta"):
        model = create_backbone("densenet265", 1000)
    assert model.features.conv0.weight.shape == (64, 3, 7, 7)
    assert [len(getattr(model.features, f"denseblock{n}")) for n in (1, 2, 3, 4)] == [6, 12, 64, 48]
    assert model.num_features == 2688


def test_pyramidnet_gives_the_authors_logits():
    golden = np.load(GOLDEN / "pyramidnet_steps.npz")
    state = {k[5:]: torch.from_numpy(golden[k]) for k in golden.files if k.startswith("init/")}
    model = create_backbone("pyramidnet", 10, depth=20, alpha=20)
    assert list(model.state_dict()) == list(state)
    model.load_state_dict(state)
    mean, std = torch.tensor([[125.3, 123.0, 113.9], [63.0, 62.1, 66.7]])[:, :, None, None]
    if golden["exchanged"][0]:
        perm = torch.from_numpy(golden["perm"][0])
        model.bn1.register_forward_hook(lambda _, __, h: exchange_moments(h, perm))
    logits = model((torch.from_numpy(golden["images"][0]) - mean) / std)
    np.testing.assert_allclose(logits.detach(), golden["logits"][0], atol=1e-4)


def test_pyramidnet_rounds_halves_as_a_running_sum_does():
    # Exactly 18.5 and 23.5, which would round to 18 and 24.
    assert block_widths(6, 5)[8] == 19
    assert block_widths(4, 10)[8] == 23


@pytest.mark.parametrize("name", TINY)
@pytest.mark.parametrize("shape", [(8, 8), (9, 13), (1, 1)])
def test_own_networks_have_timms_interface_at_any_size(name, shape):
    model = create_backbone(name, 5, **TINY[name]).to(memory_format=torch.channels_last)
    seen = []
    for site in model.feature_info:
        model.get_submodule(site["module"]).register_forward_hook(
            lambda _, __, h, site=site: seen.append((site, h))
        )
    x = torch.randn(2, 3, *shape).contiguous(memory_format=torch.channels_last)
    logits = model(x)
    assert [site for site, _ in seen] == model.feature_info
    assert len(seen) == 4
    for site, h in seen:
        assert h.shape == (2, site["num_chs"], *(-(-side // site["reduction"]) for side in shape))
        assert h.is_contiguous(memory_format=torch.channels_last)
    features = model.forward_features(x)
    assert features.shape[1] == model.num_features == model.get_classifier().in_features
    assert torch.equal(model.forward_head(features), logits)
    logits.square().sum().backward()
    assert all(parameter.grad is not None for parameter in model.parameters())


@pytest.mark.parametrize("name", ["pyramidnet", "cifar_resnet", "wide_resnet"])
def test_a_hook_can_drop_a_residual_branch(name):
    model = create_backbone(name, 5, **TINY[name])
    block = model.layer1[1]
    block.get_submodule(block.branch_end).register_forward_hook(lambda _, __, h: 0 * h)
    x = torch.rand(2, block.conv1.in_channels, 4, 4)
    y = block(x)
    assert torch.equal(y[:, : x.shape[1]], x)
    assert not y[:, x.shape[1] :].any()


def test_timm_resnets_keep_their_last_scale_unless_asked():
    model = create_backbone("test_resnet", 5)
    assert type(model) is timm.models.ResNet
    assert model.layer1[0].bn2.weight.all()
    assert not create_backbone("test_resnet", 5, zero_init_last=True).layer1[0].bn2.weight.any()


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("resnet_18", {}, "Did you mean resnet18"),
        ("piramidnet", {}, "Did you mean pyramidnet"),
        ("resnet18.a1_in1", {}, "Did you mean resnet18.a1_in1k"),
        ("pyramidnet", {"depth": 20, "alfa": 3}, "no option alfa"),
        ("pyramidnet", {"depth": 21, "alpha": 3}, "such as 20 or 29"),
        ("cifar_resnet", {"depth": 20, "pretrained": True}, "no pretrained weights"),
        ("test_resnet", {"dropout": 0.1}, "dropout"),
        ("densenet265", {"dropout": 0.1}, "dropout"),
        ("swin_tiny_patch4_window7_224", {"depths": (1, 1, 1, 1), "drop_path": 0.1}, "drop_path"),
    ],
)
def test_refusals(name, options, message):
    with torch.device("meta"), pytest.raises(FeatmixError, match=message):
        create_backbone(name, 5, **options)


def test_pretrained_keeps_a_classifier_that_fits(pretrained_resnet18):
    golden = np.load(GOLDEN / "resnet18_sites.npz")
    model = create_backbone(pretrained_resnet18, 1000, pretrained=True).eval()
    with torch.no_grad():
        np.testing.assert_allclose(model(torch.from_numpy(golden["x"])), golden["none"], atol=1e-3)


def test_he_et_als_shortcut_takes_every_second_pixel_between_zero_channels():
    model = create_backbone("cifar_resnet", 10, depth=20, shortcut="pad")
    assert sum(parameter.numel() for parameter in model.parameters()) == 269_722
    x = torch.randn(2, 16, 7, 7)
    before, kept, after = model.layer2[0].downsample(x).split([8, 16, 8], 1)
    assert torch.equal(kept, x[..., ::2, ::2]) and not before.any() and not after.any()
