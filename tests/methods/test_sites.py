"""Manifold Mixup, DropBlock and the moments experiment, which act at named layers."""

from collections import OrderedDict

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torchvision import ops

from featmix import Augmented, DropBlock, FeatmixError, ManifoldMixup
from featmix.methods.moments import KeptMoments
from tests.augment.nets import CLASSES, batch, residual_net, run_forced
from tests.augment.test_layers import network

PERM = torch.arange(6).roll(-1)


def bare(method):
    """Its `stem` passes the input on, so the logits are the method's own output."""
    stem = nn.Conv2d(3, 3, 1, bias=False)
    nn.init.dirac_(stem.weight)
    return Augmented(nn.Sequential(OrderedDict(stem=stem)), [method], num_classes=CLASSES)


@pytest.mark.parametrize(
    ("sites", "cuts"), [(None, [2, 3, 0]), (["stem", "stage2"], [1, 3]), (["input"], [0])]
)
def test_manifold_mixup_blends_at_exactly_one_site(sites, cuts):
    """A site's cut is the number of `residual_net`'s modules before it."""
    images, labels = batch()
    net = Augmented(residual_net(), [ManifoldMixup(sites=sites)], num_classes=CLASSES)
    modules, one_hot, seen = list(net.model), F.one_hot(labels, CLASSES), set()
    for step in range(12):
        plan = net.draw((step,), images.shape, perm=PERM)
        draw = plan.draws["manifold_mixup"]
        lam, cut = draw["lam"], cuts[[*draw["acts"], True].index(True)]
        h = nn.Sequential(*modules[:cut])(images)
        expected = nn.Sequential(*modules[cut:])(lam * h + (1 - lam) * h[PERM])
        result = net.run(images, labels, plan)
        torch.testing.assert_close(result.logits, expected)
        torch.testing.assert_close(result.targets, lam * one_hot + (1 - lam) * one_hot[PERM])
        stem = net.model.stem.weight
        torch.testing.assert_close(
            *(torch.autograd.grad(each[0, 0], stem) for each in (result.logits, expected))
        )
        seen.add(cut)
    assert seen == set(cuts)


def test_manifold_mixup_draws_sites_evenly_and_lambda_from_beta():
    net = Augmented(network("pyramidnet"), [ManifoldMixup(alpha=2)], num_classes=CLASSES)
    draws = [net.draw((step,), (2, 3, 8, 8)).draws["manifold_mixup"] for step in range(800)]
    acts, lam = (torch.stack([draw[key] for draw in draws]).float() for key in ("acts", "lam"))
    assert acts.mean(0).tolist() == pytest.approx([0.25] * 3, abs=0.05)
    assert lam.var() == pytest.approx(1 / 20, abs=0.006)


@pytest.mark.parametrize("size", [1, 3, 5, 20])
def test_dropblock_is_torchvisions_at_an_odd_size(size):
    images, labels = batch(6, 9, 12)
    net = bare(DropBlock(sites=["stem"], rate=0.3, size=size))
    torch.manual_seed(0)
    ours = net(images, labels)[0]
    torch.manual_seed(0)
    torch.testing.assert_close(ours, ops.drop_block2d(images, 0.3, size))
    assert (ours == 0).any()


def test_dropblock_at_an_even_size_drops_whole_squares_at_its_rate():
    net = bare(DropBlock(sites=["stem"]))
    torch.manual_seed(0)
    out = net(torch.ones(1000, 3, 8, 8), torch.zeros(1000, dtype=torch.long))[0]
    holes = (out == 0).float()
    corners = (F.avg_pool2d(holes, 4, stride=1) == 1).float()
    assert torch.equal(F.conv_transpose2d(corners, torch.ones(3, 1, 4, 4), groups=3) > 0, holes > 0)
    assert holes.sum((2, 3)).unique()[:2].tolist() == [0, 16]
    assert 0.085 < holes.mean() < 0.105 and out.mean().item() == pytest.approx(1, abs=1e-4)


def test_dropblock_acts_at_the_last_two_stages():
    assert [layer.path for layer in DropBlock().layers(network("pyramidnet"))] == [
        "layer2",
        "layer3",
    ]


@pytest.mark.parametrize("keep", ["moments", "normalised", "both"])
def test_the_kept_part_is_all_that_the_network_sees(keep):
    h, labels = batch()
    mean, std = h.mean(1, keepdim=True), (h.var(1, keepdim=True) + 1e-5).sqrt()
    kept = {"moments": torch.cat([mean, std, mean], 1), "normalised": (h - mean) / std, "both": h}
    net = bare(KeptMoments(keep=keep))
    for training in (True, False):
        out = net.train(training)(h, labels)[0]
        torch.testing.assert_close(out, kept[keep])
        assert out.requires_grad


def test_a_shortcut_past_the_split_is_refused():
    def check(layer):
        Augmented(residual_net(), [KeptMoments(layer=layer)], num_classes=CLASSES).check(batch()[0])

    check("stem")
    check("stage1")
    with pytest.raises(FeatmixError, match=r"aug\.moments\.layer=first\.norm.*shortcut"):
        check("first.norm")


def test_random_features_tell_nothing_of_the_image():
    net, (images, labels) = bare(KeptMoments(keep="random")), batch(64)
    outputs = []
    for x in (images, images + 1):
        torch.manual_seed(0)
        outputs.append(net(x, labels)[0].detach())
    assert torch.equal(*outputs) and outputs[0].std(0).mean() == pytest.approx(1, abs=0.03)
    tested = net.eval()(images)
    assert (tested == tested[0]).all() and tested.std() == pytest.approx(1, abs=0.2)


@pytest.mark.parametrize(
    ("build", "name", "message"),
    [
        (lambda: DropBlock(), "timm vit", r"aug.dropblock.sites=stage1 .*needs maps"),
        (lambda: DropBlock(sites=["stage4"]), "pyramidnet", "sites=stage4 is not a layer"),
        (lambda: ManifoldMixup(sites=[]), "pyramidnet", "at least one layer"),
        (lambda: ManifoldMixup(sites=["stem", "stem"]), "pyramidnet", "each once"),
        (lambda: ManifoldMixup(sites="stem"), "pyramidnet", "must be of type"),
    ],
)
def test_unfit_sites_are_refused(build, name, message):
    with pytest.raises(FeatmixError, match=message):
        run_forced(Augmented(network(name), [build()], num_classes=CLASSES), *batch(2, 32, 32))


def test_a_model_without_known_stages_must_be_given_its_sites():
    with pytest.raises(FeatmixError, match=r"Name the layers in aug\.manifold_mixup\.sites"):
        bare(ManifoldMixup())
