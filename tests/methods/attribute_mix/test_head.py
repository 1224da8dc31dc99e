import math

import pytest
import torch

import featmix
from featmix.methods.attribute_mix.head import (
    AttributeNet,
    attribute_loss,
    by_class,
    class_scores,
    logits_and_maps,
    map_correlation,
)
from featmix.methods.attribute_mix.masks import attribute_targets


def test_channel_c_times_k_plus_j_is_attribute_j_of_class_c():
    logits = torch.tensor([[0.0, 1, 2, 10, 11, 15]])
    assert by_class(logits, 3).tolist() == [[[0, 1, 2], [10, 11, 15]]]
    assert class_scores(logits, 3).tolist() == [[1, 12]]
    assert attribute_targets(torch.tensor([[0.0, 1]]), 3).flatten().tolist() == [0, 0, 0, 1, 1, 1]


def test_the_loss_is_summed_over_channels_and_divided_by_k():
    # The sigmoids are 3/4, 1/2 for the true class, and 1/4, 1/2 for the other.
    logits = torch.tensor([[math.log(3), 0, -math.log(3), 0]]).repeat(5, 1)
    targets = torch.tensor([[[1.0, 1], [0, 0]]]).repeat(5, 1, 1)
    assert attribute_loss(logits, targets) == pytest.approx(-math.log(3 / 4) - math.log(1 / 2))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("cifar_resnet", {"depth": 8}),
        ("pyramidnet", {"depth": 11, "alpha": 6}),
        ("test_resnet", {}),
        ("test_convnext", {}),
        ("test_efficientnet", {}),
    ],
)
def test_logits_are_the_mean_of_the_maps_and_start_at_the_prior(name, options):
    model = AttributeNet(featmix.create_backbone(name, 5, **options), 5, 2, 64)
    net = featmix.Augmented(model, [], num_classes=5).eval()
    logits, maps = logits_and_maps(net, torch.randn(2, 3, 64, 64), torch.tensor([4, 1]))
    assert torch.allclose(maps.mean((2, 3)), torch.stack([logits[0, 8:10], logits[1, 2:4]]))
    assert model.attributes.bias.sigmoid().tolist() == pytest.approx([1 / 5] * 10)
    logits.sum().backward()
    assert next(model.backbone.parameters()).grad.any()


@pytest.mark.parametrize(
    ("name", "size", "words"),
    [("pit_ti_224", 224, "one token for each patch"), ("test_resnet", 32, "1 × 1")],
)
def test_a_backbone_without_maps_is_refused(name, size, words):
    with pytest.raises(featmix.FeatmixError, match=words):
        AttributeNet(featmix.create_backbone(name, 5), 5, 2, size)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("test_vit", {"depth": 1, "patch_size": 8, "reg_tokens": 2}),
        ("swin_tiny_patch4_window7_224", {"depths": (1, 1), "embed_dim": 6, "window_size": 2}),
    ],
)
def test_a_transformers_patches_lie_in_the_map_as_in_the_image(name, options):
    backbone = featmix.create_backbone(name, 5, img_size=(32, 48), **options)
    for each, parameter in backbone.named_parameters():
        if "attn.proj" in each:  # so that a patch sees only itself
            torch.nn.init.zeros_(parameter)
    net = featmix.Augmented(AttributeNet(backbone, 5, 2, (32, 48)), [], num_classes=5).eval()
    images = torch.randn(1, 3, 32, 48).repeat(2, 1, 1, 1)
    images[1, :, 8:16, 32:40] *= -1
    logits, maps = logits_and_maps(net, images, torch.tensor([0, 0]))
    assert maps.shape == (2, 2, 4, 6) and torch.allclose(maps.mean((2, 3)), logits[:, :2])
    assert ((maps[0] - maps[1]).abs().sum(0) > 1e-5).nonzero().tolist() == [[1, 4]]


def test_a_vit_that_drops_patches_is_refused():
    with pytest.raises(featmix.FeatmixError, match="needs every patch"):
        AttributeNet(featmix.create_backbone("test_vit", 5, patch_drop_rate=0.5), 5, 2, 160)


def test_map_correlation_is_one_for_collapsed_maps():
    one, other = torch.tensor([[1.0, 1], [0, 0]]), torch.tensor([[1.0, 0], [1, 0]])
    maps = [[one, 2 * one + 1, one], [one, other, -one]]
    stacked = torch.stack([torch.stack(triple) for triple in maps])
    assert map_correlation(stacked).tolist() == pytest.approx([1, -1 / 3])
