"""ShakeDrop and stochastic depth against residual blocks that are written out."""

import copy

import pytest
import timm
import torch
import torch.nn.functional as F
from torch import nn
from torchvision import ops

from featmix import (
    Augmented,
    CrossNorm,
    FeatmixError,
    SelfNorm,
    ShakeDrop,
    StochasticDepth,
    create_backbone,
)
from featmix.augment.feature_methods import residual_layers
from tests.augment.nets import CLASSES, batch, residual_net
from tests.augment.test_layers import network


def by_hand(model, images, change):
    """`residual_net`, with `change(n, branch)` on the branch of block n = 0, 1."""
    x = model.stem(images)
    for n, block in enumerate((model.first, model.second)):
        x = (x + change(n, block.norm(block.conv(x)))).relu()
    return model.head(x.mean((2, 3)))


def drawn(method, key, steps):
    """(steps, blocks, ...) on a network of three blocks, for batches of 8."""
    net = Augmented(network("pyramidnet"), [method], num_classes=CLASSES)
    plans = (net.draw((step,), (8, 3, 8, 8)) for step in range(steps))
    return torch.stack([plan.draws[method.method_name()][key] for plan in plans]).double()


@pytest.mark.parametrize("acts", [[True, True], [False, True], [False, False]])
def test_shakedrop_scales_by_alpha_forward_and_by_beta_backward(acts):
    images, labels = batch()
    net, plain = Augmented(residual_net(), [ShakeDrop()], num_classes=CLASSES), residual_net()
    plan = net.draw((0,), images.shape)
    draw = plan.draws["shakedrop"]
    draw["acts"] = torch.tensor(acts)

    def shake(n, branch):
        alpha, beta = (draw[name][n].float().view(6, 1, 1, 1) for name in ("alpha", "beta"))
        return beta * branch + ((alpha - beta) * branch).detach() if acts[n] else branch

    logits, expected = net.run(images, labels, plan).logits, by_hand(plain, images, shake)
    torch.testing.assert_close(logits, expected)
    for each in (logits, expected):
        F.cross_entropy(each, labels).backward()
    for ours, theirs in zip(net.parameters(), plain.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, theirs.grad)


def test_shakedrop_evaluates_with_each_branchs_mean():
    net, images = Augmented(residual_net(), [ShakeDrop()], num_classes=CLASSES).eval(), batch()[0]
    expected = by_hand(net.model, images, lambda n, branch: (0.75, 0.5)[n] * branch)
    torch.testing.assert_close(net(images), expected)


def test_shakedrops_draws():
    acts = drawn(ShakeDrop(), "acts", 1000)
    assert acts.mean(0).tolist() == pytest.approx([1 / 6, 2 / 6, 3 / 6], abs=0.04)
    alpha, beta = (drawn(ShakeDrop(), name, 200) for name in ("alpha", "beta"))
    quartiles = torch.linspace(0, 1, 5).double()
    torch.testing.assert_close(alpha.quantile(quartiles), 2 * quartiles - 1, atol=0.05, rtol=0)
    torch.testing.assert_close(beta.quantile(quartiles), quartiles, atol=0.03, rtol=0)
    assert alpha.std(2).min() > 0 and beta.std(2).min() > 0
    assert torch.stack([alpha, beta]).flatten(1).corrcoef()[0, 1].abs() < 0.05


@pytest.mark.parametrize(("per", "mode"), [("batch", "batch"), ("sample", "row")])
def test_stochastic_depth_has_torchvisions_factors(per, mode):
    scales = drawn(StochasticDepth(rate=0.6, per=per), "scale", 1000)
    torch.manual_seed(0)
    for ours, p in zip(scales.unbind(1), (0.2, 0.4, 0.6), strict=True):
        theirs = torch.stack([ops.stochastic_depth(torch.ones(8), p, mode) for _ in range(50)])
        torch.testing.assert_close(ours.unique().float(), theirs.unique())
        assert (ours == ours[:, :1]).all() == (theirs == theirs[:, :1]).all()
        assert (ours == 0).double().mean() == pytest.approx(p, abs=0.05)


@pytest.mark.parametrize("per", ["batch", "sample"])
def test_stochastic_depth_scales_the_branch_alone(per):
    images, labels = batch()
    net = Augmented(residual_net(), [StochasticDepth(rate=0.6, per=per)], num_classes=CLASSES)
    for step in range(4):
        plan = net.draw((step,), images.shape)
        scale = plan.draws["stochastic_depth"]["scale"].float()[..., None, None, None]
        expected = by_hand(residual_net(), images, lambda n, branch, s=scale: s[n] * branch)
        torch.testing.assert_close(net.run(images, labels, plan).logits, expected)


@pytest.mark.parametrize(
    ("build", "blocks"),
    [
        (lambda: network("pyramidnet"), 3),
        (lambda: network("cifar resnet"), 3),
        (lambda: create_backbone("wide_resnet", CLASSES, depth=10, width=1).eval(), 3),
        (lambda: network("timm resnet"), 4),
        (lambda: network("tv resnet"), 4),
        (lambda: timm.create_model("test_resnet", zero_init_last=False).eval(), 4),
    ],
)
def test_a_dropped_branch_leaves_just_the_shortcut(build, blocks):
    """Then the branches' weights, and only those, get no gradient."""
    model, (images, labels) = copy.deepcopy(build()), batch(2, 32, 32)
    net = Augmented(model, [StochasticDepth()], num_classes=CLASSES)
    plan = net.draw((0,), images.shape)
    plan.draws["stochastic_depth"]["scale"] = torch.zeros(blocks, 1)
    net.run(images, labels, plan).logits.square().sum().backward()
    for name, module in model.named_modules():
        if isinstance(module, nn.Conv2d):
            in_branch = name.startswith("layer") and "downsample" not in name
            assert module.weight.grad.any() != in_branch, name
    depths = [layer.depth for layer in residual_layers(model, "key", "branch")]
    assert depths == [n / blocks for n in range(1, blocks + 1)]


@pytest.mark.parametrize("method", [ShakeDrop, StochasticDepth, CrossNorm, SelfNorm])
@pytest.mark.parametrize("name", ["timm densenet", "timm vit"])
def test_a_network_without_known_blocks_is_refused(method, name):
    with pytest.raises(FeatmixError, match=f"{method.key} acts on residual blocks"):
        Augmented(network(name), [method()], num_classes=CLASSES)
