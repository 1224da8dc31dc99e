"""SnapMix against class activation maps that are written out."""

import copy

import pytest
import timm
import torch
import torch.nn.functional as F

from featmix import Augmented, FeatmixError, SnapMix
from featmix.augment.activation_maps import activation_maps
from tests.augment.nets import CLASSES, batch, small_net
from tests.augment.test_layers import network

PERM = torch.tensor([1, 2, 3, 0])


def snapped(model, images, labels, box_a, box_b):
    net = Augmented(model, [SnapMix()], num_classes=CLASSES)
    plan = net.draw((0,), images.shape, coin=True, perm=PERM)
    plan.draws["snapmix"] |= {"box_a": torch.tensor(box_a), "box_b": torch.tensor(box_b)}
    return net.run(images, labels, plan)


def inside(maps, box):
    return maps[..., box[0] : box[1], box[2] : box[3]]


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize(
    ("box_a", "box_b"),
    [([2, 9, 0, 5], [5, 8, 3, 16]), ([0, 12, 0, 16], [11, 12, 4, 6]), ([3, 4, 1, 9], [0, 7, 2, 5])],
)
def test_pixels_and_weights_follow_the_definition(box_a, box_b, frozen):
    model = copy.deepcopy(network("cifar resnet")).double()
    images, labels = batch(4, 12, 16)[0].double(), torch.tensor([0, 3, 3, 5])
    s = torch.einsum("bkhw,bk->bhw", model.forward_features(images), model.fc.weight[labels])
    s = F.interpolate(s[:, None], (12, 16), mode="bilinear")[:, 0].detach()
    s = s - s.amin((1, 2), keepdim=True)
    s = s / s.sum((1, 2), keepdim=True)
    targets, pixels = torch.zeros(4, CLASSES, dtype=torch.float64), images.clone()
    for a, b in enumerate(PERM):
        targets[a, labels[a]] += 1 - inside(s[a], box_a).sum()
        targets[a, labels[b]] += inside(s[b], box_b).sum()
    hole = inside(pixels, box_a)
    patch = inside(images[PERM], box_b)
    hole[:] = F.interpolate(patch, hole.shape[2:], mode="bilinear", align_corners=True)

    result = snapped(model.train().requires_grad_(not frozen), images, labels, box_a, box_b)
    torch.testing.assert_close(result.images, pixels)
    torch.testing.assert_close(result.targets, targets)
    assert result.mixed.all() and not result.targets.requires_grad
    assert model.bn1.num_batches_tracked == 1 and model.fc.weight.grad is None


def test_a_flat_map_weighs_by_area():
    model = small_net()
    torch.nn.init.zeros_(model.head.weight)
    result = snapped(model, batch(4)[0], torch.arange(4), [0, 4, 0, 4], [0, 8, 0, 4])
    assert result.targets[0].tolist() == [0.75, 0.5, 0, 0, 0, 0, 0]


@pytest.mark.parametrize("boxes", [([3, 3, 0, 4], [0, 4, 0, 4]), ([0, 4, 0, 4], [0, 4, 8, 8])])
def test_an_empty_box_mixes_nothing(boxes):
    images = batch(4)[0]
    result = snapped(small_net(), images, torch.arange(4), *boxes)
    assert torch.equal(result.images, images) and not result.mixed.any()
    assert torch.equal(result.targets, torch.eye(CLASSES)[:4])


def test_the_two_boxes_are_independent_and_inside_the_image():
    net = Augmented(small_net(), [SnapMix()], num_classes=CLASSES)
    draws = [net.draw((step,), (2, 3, 40, 90)).draws["snapmix"] for step in range(300)]
    a, b = (torch.stack([draw[box] for draw in draws]) for box in ("box_a", "box_b"))
    assert a.min() == b.min() == 0
    assert a[:, 1::2].amax(0).tolist() == b[:, 1::2].amax(0).tolist() == [40, 90]
    assert torch.stack([box[:, 1] - box[:, 0] for box in (a, b)]).corrcoef()[0, 1].abs() < 0.2


@pytest.mark.parametrize(
    "name",
    ["timm resnet", "tv resnet", "tv densenet", "timm efficientnet", "timm swin", "pyramidnet"],
)
def test_a_linear_heads_map_averages_to_its_logit(name):
    model, (images, labels) = network(name), batch(3, *[32 if "swin" in name else 64] * 2)
    logits = model(images)
    *_, head = (module for module in model.modules() if isinstance(module, torch.nn.Linear))
    maps = activation_maps(model, images, F.one_hot(labels, logits.shape[1]).float())
    assert min(maps.shape[1:]) > 1
    expected = (logits - head.bias)[torch.arange(3), labels]
    torch.testing.assert_close(maps.mean((1, 2)), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    "build",
    [lambda: network("timm convnext"), lambda: timm.create_model("mobilenetv3_small_050").eval()],
)
def test_a_deeper_head_is_linearised(build):
    model, (images, labels) = build(), batch(3, 64, 64)
    features = model.forward_features(images)
    (gradient,) = torch.autograd.grad(
        model.forward_head(features)[range(3), labels].sum(), features
    )
    expected = (features * gradient.sum((2, 3), keepdim=True)).sum(1)
    maps = activation_maps(model, images, F.one_hot(labels, 1000).float())
    assert (maps - expected).norm() < 1e-4 * expected.norm()


@pytest.mark.parametrize(
    ("name", "message"), [("timm vit", "convolutional"), ("timm resnet", "ends in a 1 × 1 map")]
)
def test_a_network_without_a_map_is_refused(name, message):
    with pytest.raises(FeatmixError, match=message):
        Augmented(network(name), [SnapMix()], num_classes=1000).check(batch(2, 32, 32)[0])
