from pathlib import Path

import numpy as np
import pytest
import torch

from featmix import FeatmixError, exchange_moments
from featmix.augment.moments import Moments

GOLDEN = Path(__file__).parents[1] / "golden"
CASES = {
    "pono": {},
    "instance": {"norm": "instance"},
    "layer": {"norm": "layer"},
    "group_2": {"norm": "group", "groups": 2},
    "pono_2": {"groups": 2},
    "pono_positive": {"positive_only": True},
}
every_case = pytest.mark.parametrize("options", CASES.values(), ids=CASES)
PERM = torch.tensor([1, 2, 3, 0])


def features(*shape):
    return torch.randn(4, *shape, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("case", CASES)
def test_output_and_gradient_match_the_authors_code(case, memory_format):
    golden = {key: torch.from_numpy(v) for key, v in np.load(GOLDEN / "moex_op.npz").items()}
    x = golden["x"].to(memory_format=memory_format).requires_grad_()
    out = exchange_moments(x, golden["perm"], **CASES[case])
    out.backward(golden["grad_out"])
    for ours, theirs in ((out, golden[f"{case}/out"]), (x.grad, golden[f"{case}/grad_x"])):
        assert (ours - theirs).norm() / theirs.norm() < 1e-5
    assert out.is_contiguous(memory_format=memory_format)


@every_case
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_moments_are_taken_in_at_least_float32(options, dtype):
    x = (features(8, 3, 3) + 50).to(dtype)
    with torch.autocast("cpu"):
        out = exchange_moments(x, PERM, **options)
    torch.testing.assert_close(out, exchange_moments(x.double(), PERM, **options).to(dtype))


@every_case
def test_points_and_maps_agree(options):
    x = features(8, 3, 5)
    points = exchange_moments(x.flatten(2), PERM, **options)
    torch.testing.assert_close(points, exchange_moments(x, PERM, **options).flatten(2))


@every_case
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
@pytest.mark.parametrize("kind", ["signs", "spread", "zero", "one zero", "constant"])
def test_extreme_maps_give_finite_values_and_gradients(options, dtype, kind):
    noise = features(4, 5, 5)
    maps = {
        "signs": noise.sign(),
        "spread": noise,
        "zero": noise * 0,
        "one zero": noise.sign() * torch.tensor([0, 1, 1, 1]).view(4, 1, 1, 1),
        "constant": torch.ones_like(noise) * 1.001,
    }
    x = (300 * maps[kind]).to(dtype).requires_grad_()
    out = exchange_moments(x, PERM, **options)
    out.backward(noise.to(dtype))
    assert out.isfinite().all() and x.grad.isfinite().all()


def test_an_overflow_from_above_still_reaches_the_loss_scaler():
    x = features(4, 2, 2).half().requires_grad_()
    exchange_moments(x, PERM).backward(torch.full_like(x, float("inf")))
    assert not x.grad.isfinite().any()


@pytest.mark.parametrize("which", ["both", "mean", "std"])
def test_an_ablation_moves_only_its_moment(which):
    x = features(8, 3, 3).double()
    out = Moments(eps=1e-20).exchange(x, PERM, which)
    torch.testing.assert_close(out.mean(1), (x if which == "std" else x[PERM]).mean(1))
    torch.testing.assert_close(out.std(1), (x if which == "mean" else x[PERM]).std(1))


@every_case
@pytest.mark.parametrize("which", ["both", "mean", "std"])
def test_an_exchange_that_is_off_is_exact_both_ways(options, which):
    x = features(8, 3, 3).requires_grad_()
    out = Moments(**options).exchange(x, PERM, which, on=torch.tensor(False))
    out.backward(x.detach().flip(0))
    assert torch.equal(out, x) and torch.equal(x.grad, x.flip(0))


@pytest.mark.parametrize(
    ("x", "options", "message"),
    [
        (features(8, 1, 1), {"norm": "instance"}, "single value"),
        (features(8), {"norm": "instance"}, "single value"),
        (features(1, 3, 3), {}, "single value"),
        (features(8, 3, 3), {"groups": 8}, "single value"),
        (features(8, 3, 3), {"groups": 3}, "does not divide the 8"),
        (features(8, 3, 3), {"groups": 0}, "does not divide"),
        (features(8, 3, 3), {"norm": "layer", "groups": 2}, "no effect"),
        (features(8, 3, 3), {"norm": "bn"}, "one of pono"),
        (features(8, 3, 3), {"eps": 0}, "above 0"),
        (features(8, 3, 3).long(), {}, "float"),
        (features(8, 3, 3)[:3], {}, "perm"),
    ],
)
def test_moments_without_a_meaning_are_refused(x, options, message):
    with pytest.raises(FeatmixError, match=message):
        exchange_moments(x, PERM, **options)
