"""MGE-CNN against values worked out by hand."""

import math

import pytest
import torch
from torch.testing import assert_close

from featmix.config.compose import config_from
from featmix.tasks.mge_cnn import (
    ExpertLogits,
    MgeOutput,
    activation_map,
    bounding_boxes,
    diversity,
    mge_losses,
    resized_crops,
)
from featmix.training.prepare import build_trainer, prepare_run
from tests.tasks.tiny_tasks import MGE_CNN

P, Q = torch.tensor([[0.5, 0.25, 0.25]]), torch.tensor([[0.25, 0.5, 0.25]])


def test_the_map_ignores_negative_weights_and_its_box_holds_all_above_the_threshold():
    features = torch.tensor([[[[1.0, 3], [1, 1]], [[0, 0], [0, 1]], [[0, 0], [9, 0]]]])
    found = activation_map(features, torch.tensor([[2.0, 1, -1]]), (3, 5))
    # [[2, 6], [2, 3]] scales to [[0, 1], [0, 0.25]].
    assert_close(found[0], torch.tensor([1, 0.625, 0.25]).outer(torch.linspace(0, 1, 5)))
    assert bounding_boxes(found >= 0.2).tolist() == [[0, 2, 1, 4]]
    assert bounding_boxes(found >= 0.6).tolist() == [[0, 1, 3, 4]]


def test_a_box_of_no_width_or_height_is_the_whole_image():
    inside = torch.zeros(4, 4, 6, dtype=torch.bool)
    inside[0, 1, 2:5] = inside[1, 1:3, 4] = inside[2, 1, 4] = inside[2, 3, 2] = True
    inside[3] = activation_map(torch.full((1, 2, 2, 2), 0.7), torch.ones(1, 2), (4, 6)) >= 0.2
    whole = [0, 3, 0, 5]
    assert bounding_boxes(inside).tolist() == [whole, whole, [1, 3, 2, 4], whole]


def test_a_crop_is_stretched_corner_onto_corner():
    images = (10 * torch.arange(3.0)[:, None] + torch.arange(5)).expand(2, 1, 3, 5)
    crops = resized_crops(images, torch.tensor([[1, 2, 2, 4], [0, 2, 0, 4]]))
    rows, columns = torch.tensor([10, 15, 20]), torch.tensor([2, 2.5, 3, 3.5, 4])
    assert_close(crops[0, 0], rows[:, None] + columns)
    assert_close(crops[1], images[1])


def test_diversity_spares_the_true_class_and_trains_only_the_later_expert():
    earlier, later = Q.log().requires_grad_(), P.log().requires_grad_()
    found = diversity(earlier, later, torch.tensor([0]))
    # Each class gives (p / q)^q; the true one would give 2^0.25.
    assert found.item() == pytest.approx((1 + 0.5**0.5 + 1) / 3)
    found.backward()
    assert earlier.grad is None and later.grad.any()


def test_the_losses_with_mixed_targets():
    experts = [ExpertLogits(P.log(), P.log(), joint.log()) for joint in (Q, P, P)]
    losses = mge_losses(MgeOutput(Q.log(), experts, [], []), torch.tensor([[0.25, 0.75, 0]]))
    # P costs 1.75 bits and Q 1.25. Class 1 is the heavier, and equal experts give 1.
    expected = {
        "gate_loss": 1.25 * math.log(2),
        "experts_loss": (8 * 1.75 + 1.25) * math.log(2),
        "diversity_loss": (2**0.25 + 1 + 1) / 3 + 1,
    }
    assert {name: loss.item() for name, loss in losses.items()} == pytest.approx(expected)


@pytest.fixture(scope="module")
def trainer():
    return build_trainer(prepare_run(config_from([*MGE_CNN, "backbone.freeze=stage1"])).context)


def test_every_backbone_is_frozen_alike(trainer):
    model = trainer.net.model
    frozen = {name for name, each in model.named_parameters() if not each.requires_grad}
    copies = ("experts.0.backbone", "experts.1.backbone", "experts.2.backbone", "gate_backbone")
    early = tuple(f"{copy}.{layer}." for copy in copies for layer in ("conv1", "bn1", "layer1"))
    assert frozen == {name for name, _ in model.named_parameters() if name.startswith(early)}
    assert len(trainer.frozen) == 4 * 3


def test_each_output_trains_only_its_own_layers(trainer):
    model = trainer.net.model
    out = model(torch.randn(2, 3, 8, 8))

    def trained(logits):
        learning = {name: p for name, p in model.named_parameters() if p.requires_grad}
        grads = torch.autograd.grad(logits.sum(), [*learning.values()], allow_unused=True)
        names = (name for name, grad in zip(learning, grads, strict=True) if grad is not None)
        return {name.removeprefix("experts.1.").partition(".")[0] for name in names}

    expected = [{"backbone", "whole"}, {"detectors", "part"}, {"joint"}]
    assert list(map(trained, out.experts[1])) == expected
    assert trained(out.logits) == {"gate_backbone", "gate"}


@torch.no_grad()
def test_a_crop_is_cut_from_the_one_before_by_that_experts_own_classifier(trainer):
    torch.manual_seed(0)
    model, images = trainer.net.model.eval(), torch.randn(4, 3, 32, 32)
    model.threshold, second = 0.7, model.experts[1]
    for classes in (None, torch.arange(4)):
        out = model(images, classes)
        logits, features = second(out.crops[0])
        chosen = logits.whole.argmax(1) if classes is None else classes
        inside = activation_map(features, second.whole.weight[chosen], (32, 32)) >= 0.7
        assert_close(out.crops[1], resized_crops(out.crops[0], bounding_boxes(inside)))
        assert not out.crops[0].allclose(images, atol=0.1)


def test_a_method_that_probes_its_layer_finds_it_in_every_backbone():
    net = build_trainer(prepare_run(config_from([*MGE_CNN, "aug=moments"])).context).net
    assert len(net.edited_paths()) == 4
