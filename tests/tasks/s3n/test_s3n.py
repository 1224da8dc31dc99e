"""S3N against values worked out by hand."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from featmix import FeatmixError
from featmix.config.compose import config_from
from featmix.tasks.s3n import (
    S3NOutput,
    Warps,
    density,
    find_peaks,
    gaussian_kernel,
    response_map,
    s3n_losses,
    sample,
    smoothed,
    source_grid,
    split_at_random,
    split_extremes,
)
from featmix.training.prepare import build_trainer, prepare_run
from tests.tasks.tiny_tasks import S3N


def with_peaks(*peaks):
    s = torch.zeros(1, 31, 31)
    for row, column, height in peaks:
        s[0, row, column] = height
    return s


def cells(mask):
    return mask.nonzero()[:, 1:].tolist()


def test_a_sure_image_takes_the_top_map_and_an_unsure_one_the_mean_of_five():
    maps = torch.zeros(2, 6, 2, 2)
    maps[:, 0, 0, 0], maps[:, 1, 1, 1], maps[:, 5, 0, 1] = 4, 2, -8
    maps[0, 0] += 10
    # The second's means are 1, 0.5, 0, 0, 0 and −2: its entropy is near 1.5, and class 5 is out.
    corners = response_map(maps)[:, ::30, ::30]
    assert_close(corners, torch.tensor([[[1, 0], [0, 0]], [[1, 0], [0, 0.5]]]))


def test_peaks_are_local_maxima_that_reach_the_mean():
    # The mean is 2.701 / 961 = 0.0028.
    s = with_peaks((5, 5, 1), (5, 6, 0.9), (0, 30, 0.5), (20, 9, 0.3), (9, 20, 0.001))
    peaks = find_peaks(s)
    assert cells(peaks) == [[0, 30], [5, 5], [20, 9]]
    assert list(map(cells, split_extremes(peaks, s))) == [[[5, 5]], [[20, 9]]]
    at_random = split_at_random(peaks, s, torch.full_like(s, 0.4))
    assert list(map(cells, at_random)) == [[[0, 30], [5, 5]], [[20, 9]]]


def test_a_bumps_height_and_deviation():
    s = with_peaks((10, 20, 0.25))
    found = density(2 * s, torch.tensor(4 / 31), s.where(s > 0, 1))[0]  # σ = 4 · √0.25 = 2
    expected = 0.09 + 0.5 * torch.tensor([0, -0.5, -2, -25 / 8]).exp()
    assert_close(found[[10, 12, 10, 13], [20, 20, 16, 24]], expected)


def test_the_kernel_is_half_as_high_six_and_a_half_cells_out():
    kernel = gaussian_kernel(61, 13)
    assert_close(kernel[[30, 30, 43], [30, 17, 43]], torch.tensor([1, 1 / 16, 1 / 256]))


def test_each_cell_samples_from_the_weighted_mean_of_its_neighbours():
    columns = torch.tensor([2.0, 1, 1, 4, 1]).expand(1, 5, 5)
    kernel = torch.tensor([1.0, 2, 1]).expand(3, 3)
    # Cell 0 finds its own density at −1 too: (−2 + 0 + 1) / 7, which is clamped.
    # Then (0 + 2 + 2) / 5, (1 + 4 + 12) / 7, (2 + 24 + 4) / 10 and (12 + 8 + 5) / 7.
    expected = (torch.tensor([0, 4 / 5, 17 / 7, 3, 25 / 7]) / 4).expand(5, 5)
    unmoved = torch.linspace(0, 1, 5).expand(5, 5)
    assert_close(source_grid(columns, kernel)[0], torch.stack([expected, unmoved.T]))
    assert_close(source_grid(columns.mT, kernel.T)[0], torch.stack([unmoved, expected.T]))


def test_sampling_and_its_gradient_are_torchs():
    torch.manual_seed(0)
    images, grid = torch.randn(2, 3, 7, 9), torch.rand(2, 2, 4, 4, requires_grad=True)
    large = F.interpolate(grid, (7, 9), mode="bilinear", align_corners=True).movedim(1, -1)
    both = sample(images, grid), F.grid_sample(images, 2 * large - 1, align_corners=True)
    gradients = [torch.autograd.grad(each.square().sum(), grid) for each in both]
    assert_close(*both)
    assert_close(*gradients, rtol=1e-4, atol=1e-4)


def test_the_warps_weigh_a_peak_by_s_and_by_its_inverse():
    s, warps = with_peaks((15, 15, 0.25)), Warps()
    ramp = torch.arange(31.0).expand(1, 1, 31, 31)
    found = warps(ramp, s, (s > 0).expand(2, -1, -1, -1))
    y, x = np.mgrid[-15:46, -10:51]  # what cell (15, 20) reaches
    kernel = 0.5 ** (((y - 15) ** 2 + (x - 20) ** 2) / 6.5**2)
    distances = (y.clip(0, 30) - 15) ** 2 + (x.clip(0, 30) - 15) ** 2
    for warp, height, sigma in zip(found, (0.25, 4), (31 * 0.09 / 2, 31 * 0.3 / 2), strict=True):
        weights = kernel * (0.09 + height * np.exp(-distances / (2 * sigma**2)))
        assert warp[0, 0, 15, 20].item() == pytest.approx(np.average(x, weights=weights), abs=1e-4)


def test_a_flat_map_leaves_the_image_as_it_is():
    s, images = response_map(torch.full((1, 3, 4, 4), 0.7)), torch.rand(1, 3, 12, 10)
    for warp in Warps()(images, s, split_extremes(find_peaks(s), s)):
        assert_close(warp, images, rtol=0, atol=1e-4)


def test_the_raw_and_the_complementary_loss_are_smoothed():
    assert_close(smoothed(torch.tensor([[0.6, 0.4, 0]])), torch.tensor([[0.54, 0.385, 0.075]]))
    logits = torch.tensor([[0.5, 0.25, 0.25]]).log()
    losses = s3n_losses(S3NOutput(*[logits] * 4, None, []), torch.tensor([[1.0, 0, 0]]))
    in_bits = [loss.item() / math.log(2) for loss in losses.values()]
    assert in_bits == pytest.approx([1, 1.15, 1, 1.15])


def test_the_rule_follows_the_run_and_the_warps_learn_slowly():
    trainer = build_trainer(prepare_run(config_from([*S3N, "backbone.freeze=stage2"])).context)
    model, task = trainer.net.model, trainer.task
    (batch,) = task.build_loader(task.train_samples(), "train").batches([np.arange(4)], 0)
    s = with_peaks((3, 3, 1), (9, 9, 0.8), (20, 20, 0.6), (27, 27, 0.3))
    model.test_uniform.fill_(0.7)
    # The numbers of discriminative and complementary peaks, in training and in testing.
    for progress, expected in ((0.49, [[4, 4], [2, 2]]), (0.5, [[3, 1], [1, 1]])):
        trainer.step([batch], [1.0], 0, progress)
        rules = [model._peaks(s, uniform) for uniform in (torch.full_like(s, 0.5), None)]
        assert [each.flatten(1).sum(1).tolist() for each in rules] == expected
    draws = [task.draw(trainer.net, batch, (step,), 0).draws["task.s3n"] for step in (0, 0, 1)]
    assert [each["uniform"].equal(draws[0]["uniform"]) for each in draws] == [True, True, False]
    _, warps = trainer.optimizer.param_groups
    assert warps["peak_lr"] == pytest.approx(1e-6) and len(warps["params"]) == 2
    assert all(trainer.optimizer.state[p]["momentum_buffer"].any() for p in warps["params"])
    assert not model.backbone.conv1.weight.requires_grad


def test_an_option_of_the_replaced_head_is_refused_before_training():
    timm = ["backbone=timm", "backbone.name=test_resnet", "+backbone.options.drop_rate=0.5"]
    config = config_from(["task=s3n", *timm, "dataset.image_size=64", "runtime.device=cpu"])
    with pytest.raises(FeatmixError, match=r"backbone\.options\.drop_rate"):
        prepare_run(config)
