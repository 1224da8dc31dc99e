import math

import pytest
import torch

import featmix
from featmix.errors import FeatmixError
from featmix.tasks.shapes.pointnet import farthest_points, group


@pytest.fixture
def model():
    torch.manual_seed(0)
    return featmix.create_backbone("pointnet2", num_classes=10).double()


def clouds(count, points, spread=1.0):
    draws = torch.Generator().manual_seed(1)
    return spread * (torch.rand(count, points, 3, generator=draws, dtype=torch.float64) - 0.5)


def on_a_line(*places):
    return torch.tensor([[(place, 0.0, 0.0) for place in places]])


def by_definition(model, points):
    """One centre at a time. A level's MLP sees all pairs of the batch at once, for BatchNorm."""
    features = [cloud[:, :0] for cloud in points]
    for mlp, ratio, radius in ((model.level1.mlp, 0.5, 0.2), (model.level2.mlp, 0.25, 0.4)):
        centres, inputs = [], []
        for cloud, own in zip(points, features, strict=True):
            distances, chosen = torch.cdist(cloud, cloud), [0]
            while len(chosen) < math.ceil(ratio * len(cloud)):
                chosen.append(int(distances[chosen].amin(0).argmax()))
            centres.append(cloud[chosen])
            for centre in chosen:
                near = (distances[centre] < radius).nonzero()[:64, 0]
                inputs.append(torch.cat([own[near], cloud[near] - cloud[centre]], 1))
        outputs = mlp(torch.cat(inputs)).split([len(each) for each in inputs])
        points = torch.stack(centres)
        features = torch.stack([each.amax(0) for each in outputs]).view(*points.shape[:2], -1)
    whole = model.whole(torch.cat([features, points], 2).flatten(0, 1))
    return torch.stack([each.amax(0) for each in whole.chunk(len(points))])


def test_each_centre_is_the_farthest_from_those_before():
    assert farthest_points(on_a_line(0, 1, 10, 4, 8), 4).tolist() == [[0, 2, 3, 4]]


def test_a_group_holds_the_first_points_within_the_radius():
    groups = group(on_a_line(0, 1, 9, 2, 0.5, 0.25, 8), on_a_line(0, 9), radius=2, most=3)
    assert groups.centre.tolist() == [0, 0, 0, 1, 1]
    assert groups.neighbour.tolist() == [0, 1, 4, 2, 6]
    assert groups.offsets[:, 0].tolist() == [0, 1, 0.5, 0, -1]


@pytest.mark.parametrize("spread", [1.0, 0.25])  # the dense clouds overfill their groups
def test_the_network_and_its_gradients_follow_the_definition(model, spread):
    model.head.eval()
    points = clouds(3, 90, spread)
    ours, theirs = model(points), model.fc(model.head(by_definition(model, points)))
    torch.testing.assert_close(ours, theirs)
    first = model.level1.mlp[0].weight
    torch.testing.assert_close(
        *(torch.autograd.grad(y.square().sum(), first) for y in (ours, theirs))
    )


def test_the_layers_have_the_published_widths(model):
    linear = [m for m in model.modules() if isinstance(m, torch.nn.Linear)]
    assert [m.in_features for m in linear] == [
        3,
        64,
        64,
        131,
        128,
        128,
        259,
        256,
        512,
        1024,
        512,
        256,
    ]
    assert [type(m).__name__ for m in model.whole[:3]] == ["Linear", "ReLU", "BatchNorm1d"]


def test_a_cloud_of_one_repeated_point_gives_finite_logits(model):
    assert model.eval()(clouds(1, 1).expand(2, 16, 3)).isfinite().all()


def test_moex_exchanges_each_channels_moments_over_the_first_levels_points(model):
    points, labels, perm = clouds(2, 64), torch.tensor([3, 7]), torch.tensor([1, 0])
    net = featmix.Augmented(model, [featmix.MoEx(norm="instance")], num_classes=10).train()
    seen = []
    model.level2.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    model(points)
    out = net.run(points, labels, net.draw((0, 0), points.shape, coin=True, perm=perm))
    plain, mixed = seen[0], seen[-1]
    mean, std = plain.mean(1, keepdim=True), (plain.var(1, keepdim=True) + 1e-5).sqrt()
    torch.testing.assert_close(mixed, (plain - mean) / std * std[perm] + mean[perm])
    assert out.targets[0, [3, 7]].tolist() == pytest.approx([0.9, 0.1])


def test_channels_first_is_refused(model):
    with pytest.raises(FeatmixError, match=r"\(B, N, 3\), not \(2, 3, 64\)"):
        model(clouds(2, 64).transpose(1, 2))
