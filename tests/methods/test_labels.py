"""Each target says exactly what went into its sample."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from featmix import Augmented, CutMix, Cutout, FeatmixError, LabelSmoothing, Mixup, MoEx
from tests.augment.nets import CLASSES, batch, run_forced, small_net


def painted(height, width, size=5):
    """Image i fills channel i, so a mixed image's channel means are its sources' weights."""
    images = torch.eye(size, dtype=torch.float64)[..., None, None].repeat(1, 1, height, width)
    return images, torch.arange(size)


def pixels_only(*methods):
    return Augmented(nn.Identity(), methods, num_classes=5)


@pytest.mark.parametrize("sides", [(8, 64), (64, 8), (7, 7), (1, 1)])
@pytest.mark.parametrize("methods", [[CutMix()], [Mixup(alpha=0.4)], [CutMix(), Mixup()]], ids=str)
def test_label_weights_equal_pixel_fractions(methods, sides):
    net = pixels_only(*methods)
    images, labels = painted(*sides)
    for step in range(30):
        result = net.run(images, labels, net.draw((step,), images.shape, coin=True))
        torch.testing.assert_close(result.targets, result.images.mean((2, 3)), atol=1e-12, rtol=0)
        assert torch.equal(result.mixed, (result.images != images).flatten(1).any(1))


def test_a_box_clipped_at_a_corner_weighs_what_is_left_of_it():
    net = pixels_only(CutMix())
    images, labels = painted(8, 64)
    plan = net.draw((0,), images.shape, coin=True, perm=labels.roll(-1))
    plan.draws["cutmix"]["box"] = torch.tensor([-3, 3, 54, 74])
    result = net.run(images, labels, plan)
    assert result.targets[0, 1] == 3 * 10 / (8 * 64)
    assert result.images[0, 1, :3, 54:].all() and result.images[0, 1].sum() == 30


def test_cutmix_scales_each_side_by_its_own_length():
    net = pixels_only(CutMix())
    plans = [net.draw((step,), (2, 3, 100, 800)) for step in range(500)]
    top, bottom, left, right = torch.stack([p.draws["cutmix"]["box"] for p in plans]).T.double()
    torch.testing.assert_close((bottom - top) / 100, (right - left) / 800, atol=0.02, rtol=0)
    assert ((bottom - top) * (right - left)).mean() / 80_000 == pytest.approx(0.5, abs=0.05)
    assert (left + right).mean() / 2 == pytest.approx(400, abs=30)


def test_cutout_comes_before_the_paste():
    images, labels = painted(8, 8)
    for step in range(10):
        both = run_forced(pixels_only(CutMix(), Cutout()), images, labels, step)
        holed = run_forced(pixels_only(Cutout()), images, labels, step).images
        pasted = run_forced(pixels_only(CutMix()), holed, labels, step)
        assert torch.equal(both.images, pasted.images) and torch.equal(both.targets, pasted.targets)


@pytest.mark.parametrize(("size", "side"), [(None, 6), (3, 3), (4, 4)])
def test_cutout_zeroes_one_square_a_sample(size, side):
    images, labels = torch.ones(200, 2, 12, 20), torch.zeros(200, dtype=torch.long)
    result = run_forced(pixels_only(Cutout(size=size)), images, labels)
    holes = result.images == 0
    rows, columns = holes[:, 0].any(2).sum(1), holes[:, 1].any(1).sum(1)
    assert torch.equal(holes[:, 0].sum((1, 2)), rows * columns)
    assert rows.max() == columns.max() == side and 0 < rows.min() < side
    assert holes.any(0).all()
    assert (result.targets[:, 0] == 1).all() and not result.mixed.any()


def test_cutmix_then_moex_gives_three_weights():
    images, labels = batch(5)[0].double(), torch.arange(5)
    net = Augmented(small_net().double(), [MoEx(lam=0.9), CutMix()], num_classes=CLASSES)
    plan = net.draw((0,), images.shape, coin=True, perm=labels.roll(-1))
    plan.draws["cutmix"]["box"] = torch.tensor([0, 4, 0, 4])
    c, lam = 0.75, 0.9
    weights = [c * lam, (1 - c) * lam + c * (1 - lam), (1 - c) * (1 - lam), 0, 0, 0, 0]
    assert net.run(images, labels, plan).targets[0].tolist() == pytest.approx(weights, abs=1e-15)


def test_smoothing_is_torchs():
    images, labels = batch()
    logits, targets = Augmented(small_net(), [LabelSmoothing()], num_classes=CLASSES)(
        images, labels
    )
    expected = F.cross_entropy(logits, labels, label_smoothing=0.1)
    torch.testing.assert_close(F.cross_entropy(logits, targets), expected)


@pytest.mark.parametrize(
    ("options", "moves_logits", "moves_targets"),
    [({"lam": 1}, True, False), ({"exchange": "none"}, False, True)],
)
def test_moex_ablations(options, moves_logits, moves_targets):
    images, labels = batch(3)[0], torch.arange(3)
    net = Augmented(small_net(), [MoEx(**options)], num_classes=CLASSES)
    result = run_forced(net, images, labels, perm=torch.tensor([1, 0, 2]))
    assert torch.equal(result.logits, net.model(images)) != moves_logits
    assert torch.equal(result.targets, torch.eye(CLASSES)[:3]) != moves_targets
    assert result.mixed.tolist() == [True, True, False]


@pytest.mark.parametrize(
    ("method", "images", "message"),
    [
        (Cutout(size=16), torch.ones(2, 3, 8, 8), "aug.cutout.size=16"),
        (CutMix(), torch.ones(2, 3, 8), "needs images"),
        (Mixup(), torch.ones(2, 3, 8, 8, dtype=torch.uint8), "float"),
    ],
)
def test_unfit_images_are_refused(method, images, message):
    with pytest.raises(FeatmixError, match=message):
        pixels_only(method)(images, torch.arange(2))
