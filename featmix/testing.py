"""`check_method`: the properties that every method must hold, for your own tests."""

import copy
import pickle
import random
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from featmix.augment.augmented import Augmented, Mixed
from featmix.augment.method import Augmentation

__all__ = ["check_method"]

CLASSES, WIDTH, STEPS = 7, 4, 8


def check_method(method: type[Augmentation] | Augmentation, image_size: int = 16) -> None:
    """Raises an `AssertionError` that names the first property that `method` breaks.

    Give the class to check its defaults, or an instance. It runs on a small residual network with
    the layers "stem", "stage1" and "stage2", on the CPU, in about a second.
    """
    method.check_contract()
    instance = method() if isinstance(method, type) else method
    for check in PROPERTIES:
        try:
            with torch.random.fork_rng(devices=[]):
                check(instance, image_size)
        except Exception as error:
            raise AssertionError(
                f"{type(instance).__name__} breaks this: {check.__doc__}\n"
                f"{type(error).__name__}: {error}"
            ) from error


def _draws_are_computed(method: Augmentation, size: int) -> None:
    """A draw depends on `rng` alone, and has the same keys, shapes and types in every step."""
    net, shape, states = _net(method), (6, 3, size, size), _global_states()
    draws = [net.draw((step,), shape, 0.0).draws for step in range(STEPS)]
    for step, draw in enumerate(draws):
        _assert_equal(net.draw((step,), shape, 0.0).draws, draw)
    _require(_global_states() == states, "it used a global generator")
    forms = [
        [(key, value.shape, value.dtype) for d in draw.values() for key, value in d.items()]
        for draw in draws
    ]
    _require(all(form == forms[0] for form in forms), "its keys, shapes or types vary")


def _keeps_shapes_and_inputs(method: Augmentation, size: int) -> None:
    """At any batch size, shapes and types stay, and the inputs are not written to."""
    for count, dtype in ((1, torch.float32), (2, torch.float64), (5, torch.bfloat16)):
        images, labels = example_batch(count, size, size + 3)
        images = images.to(dtype)
        before = copy.deepcopy((images, labels))
        out = run_forced(_net(method).to(dtype), images, labels)
        _assert_equal((images, labels), before)
        _require(
            (out.images.shape, out.images.dtype) == (images.shape, dtype), "the images changed form"
        )
        _require(out.logits.isfinite().all(), "the logits are not finite")


def _keeps_targets(method: Augmentation, size: int) -> None:
    """Targets are not negative, and sum to 1 unless `keeps_target_sums` is False."""
    for step in range(STEPS):
        targets = run_forced(_net(method), *example_batch(6, size, size), step).targets
        _require((targets >= 0).all(), "a target is negative")
        if method.keeps_target_sums:
            torch.testing.assert_close(targets.sum(1), torch.ones_like(targets.sum(1)))


def _acts_when_on(method: Augmentation, size: int) -> None:
    """When it is on, it changes the logits or the targets, in one of a few steps."""
    net, batch = _net(method), example_batch(6, size, size)
    logits, targets = _plain(net, *batch)
    outs = (run_forced(net, *batch, step) for step in range(STEPS))
    _require(
        not all(out.logits.equal(logits) and out.targets.equal(targets) for out in outs),
        "it did not",
    )


def _is_exact_when_off(method: Augmentation, size: int) -> None:
    """Where `draw["on"]` is false it changes nothing, bit for bit: a CUDA graph always runs it."""
    net, (images, labels) = _net(method), example_batch(6, size, size)
    plan = net.draw((0,), images.shape, coin=False, perm=torch.arange(6).roll(1))
    out = net.run(images, labels, replace(plan, skips=False), example_masks(images))
    _assert_equal((out.logits, out.targets), _plain(net, images, labels))
    _require(not out.mixed.any(), "it counts samples as mixed")


def _is_pure(method: Augmentation, size: int) -> None:
    """With the same plan and torch seed, it gives the same result; it keeps no state."""
    batch = example_batch(6, size, size)
    _assert_equal(*(run_forced(_net(method), *batch) for _ in range(2)))  # `_net` seeds torch


def _gives_gradients(method: Augmentation, size: int) -> None:
    """Under autocast, every weight gets a finite gradient."""
    net = _net(method)
    with torch.autocast("cpu"):
        run_forced(net, *example_batch(6, size, size)).logits.square().sum().backward()
    for name, weight in net.named_parameters():
        _require(weight.grad is not None and weight.grad.isfinite().all(), f"{name} has none")


def _evaluates_each_sample_alone(method: Augmentation, size: int) -> None:
    """In evaluation, a sample's logits repeat, and do not depend on its batch."""
    net, (images, _) = _net(method).eval(), example_batch(6, size, size)
    _assert_equal(net(images), net(images))
    torch.testing.assert_close(net(images[2:3]), net(images)[2:3])


def _stays_on_the_device(method: Augmentation, size: int) -> None:
    """It reads no value back from the device, and makes its tensors there."""
    net, (images, labels) = _net(method), example_batch(6, size, size)
    net.check(images)
    # A meta tensor has no values, so any read-back raises.
    run_forced(net.to("meta"), images.to("meta"), labels.to("meta"))


PROPERTIES: tuple[Callable[[Augmentation, int], None], ...] = (
    _draws_are_computed,
    _keeps_shapes_and_inputs,
    _keeps_targets,
    _acts_when_on,
    _is_exact_when_off,
    _is_pure,
    _gives_gradients,
    _evaluates_each_sample_alone,
    _stays_on_the_device,
)


class Block(nn.Module):
    branch_end = "norm"

    def __init__(self) -> None:
        super().__init__()
        self.conv = nn.Conv2d(WIDTH, WIDTH, 3, padding=1)
        self.norm = nn.BatchNorm2d(WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        return self.norm(self.conv(x)).add_(x).relu_()


def residual_net() -> nn.Module:
    """Suits every method: two stages of one block each, and no stride."""
    torch.manual_seed(0)
    layers = OrderedDict[str, nn.Module](
        stem=nn.Conv2d(3, WIDTH, 3, padding=1), first=Block(), second=Block()
    )
    layers.update(pool=nn.AdaptiveAvgPool2d(1), flat=nn.Flatten(), head=nn.Linear(WIDTH, CLASSES))
    net: Any = nn.Sequential(layers)
    net.feature_info = [{"module": name} for name in ("stem", "first", "second")]
    return net


def example_batch(
    size: int = 6, height: int = 8, width: int = 8, seed: int = 0
) -> tuple[Tensor, Tensor]:
    generator = torch.Generator().manual_seed(seed)
    images = torch.randn(size, 3, height, width, generator=generator)
    return images, torch.randint(CLASSES, (size,), generator=generator)


def example_masks(images: Tensor) -> Tensor:
    """Three regions and background, in stripes that start elsewhere in each sample."""
    size, _, height, width = images.shape
    columns = torch.arange(width, device=images.device)
    stripes = (columns + torch.arange(size, device=images.device)[:, None]) % 4
    return stripes[:, None].expand(size, height, width).to(torch.uint8)


def run_forced(
    net: Augmented, images: Tensor, labels: Tensor, step: int = 0, perm: Tensor | None = None
) -> Mixed:
    """Every method is on, and by default no sample is its own partner."""
    perm = torch.arange(len(images)).roll(-1) if perm is None else perm
    plan = net.draw((step,), images.shape, coin=True, perm=perm)
    return net.run(images, labels, plan, example_masks(images))


def _net(method: Augmentation) -> Augmented:
    return Augmented(residual_net(), [method], num_classes=CLASSES)


def _plain(net: Augmented, images: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    return net.model(images), net._targets(labels, images)


def _global_states() -> tuple[Any, ...]:
    return torch.get_rng_state().tolist(), pickle.dumps(np.random.get_state()), random.getstate()


def _assert_equal(found: Any, expected: Any) -> None:
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def _require(holds: Any, otherwise: str) -> None:
    if not holds:
        raise AssertionError(otherwise)
