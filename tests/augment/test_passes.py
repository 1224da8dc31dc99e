"""Several passes, or several backbones, under one draw."""

import pytest
import torch
from torch import nn

from featmix import Augmented, DropBlock, FeatmixError, LabelSmoothing, ManifoldMixup, Mixup, MoEx
from tests.augment.nets import CLASSES, batch, residual_net

PERM = torch.arange(6).roll(1)


def forced(net, images):
    return net.draw((0,), images.shape, coin=True, perm=PERM)


def test_each_pass_is_augmented_alike_and_a_paused_one_is_plain():
    net, (images, labels) = (
        Augmented(residual_net(), [MoEx()], num_classes=CLASSES, passes=2),
        batch(),
    )
    expected, plain = net.run(images, labels, forced(net, images)), net.model(images)
    with net.augment(images, labels, forced(net, images)) as mixed:
        first = net.model(mixed.images)
        with net.paused():
            paused = net.model(mixed.images)
        second = net.model(mixed.images)
    assert first.equal(expected.logits) and second.equal(first) and not first.equal(plain)
    assert paused.equal(plain) and net.model(images).equal(plain)
    assert mixed.targets.equal(expected.targets)


@pytest.mark.parametrize(("calls", "words"), [(0, "never runs"), (1, "1 of the"), (3, "over 2")])
def test_another_number_of_passes_is_refused(calls, words):
    net, (images, labels) = (
        Augmented(residual_net(), [MoEx()], num_classes=CLASSES, passes=2),
        batch(),
    )
    with pytest.raises(FeatmixError, match=words), net.augment(images, labels, forced(net, images)):
        for _ in range(calls):
            net.model(images)
    assert not any(module._forward_hooks for module in net.modules())


def test_without_labels_the_targets_weigh_the_samples():
    net, (images, _) = Augmented(residual_net(), [Mixup()], num_classes=CLASSES), batch()
    with net.augment(images, None, forced(net, images)) as mixed:
        torch.testing.assert_close(mixed.images.flatten(1), mixed.targets @ images.flatten(1))
    assert (mixed.targets.diagonal() < 1).all()


def test_without_labels_there_are_no_classes_to_smooth_over():
    net, (images, _) = Augmented(residual_net(), [LabelSmoothing()], num_classes=CLASSES), batch()
    with pytest.raises(FeatmixError, match="LabelSmoothing acts on classes"):
        net.augment(images, None, forced(net, images)).__enter__()


class Twins(nn.Module):
    def __init__(self):
        super().__init__()
        self.left, self.right = residual_net(), residual_net()

    def forward(self, x):
        return self.left(x), self.right(x)


@pytest.mark.parametrize("method", [MoEx(), ManifoldMixup(sites=["stage1", "stage2"])])
def test_a_layers_name_means_that_of_each_backbone(method):
    images, labels = batch()
    one, two = (
        Augmented(model, [method], num_classes=CLASSES) for model in (residual_net(), Twins())
    )
    alone, both = (net.run(images, labels, forced(net, images)) for net in (one, two))
    assert all(logits.equal(alone.logits) for logits in both.logits)
    assert not alone.logits.equal(one.model(images))


def test_default_sites_are_found_in_several_backbones():
    paths = Augmented(Twins(), [DropBlock()], num_classes=CLASSES).edited_paths()
    assert paths == {"left.first", "left.second", "right.first", "right.second"}
