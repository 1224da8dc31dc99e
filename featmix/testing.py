"""`check_method`: the properties that every method must hold, for your own tests."""

import copy
import pickle
import random
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from featmix.augment.augmented import Augmented, Mixed
from featmix.augment.method import Augmentation

__all__ = ["check_method"]

CLASSES, WIDTH, STEPS = 7, 4, 8


@dataclass(frozen=True)
class _Case:
    """A method, and the model and size of image that it is checked on."""

    method: Augmentation
    model: nn.Module
    size: int

    def net(self) -> Augmented:
        torch.manual_seed(0)
        return Augmented(copy.deepcopy(self.model), [self.method], num_classes=CLASSES)

    def batch(self, count: int = 6) -> tuple[Tensor, Tensor]:
        return example_batch(count, self.size, self.size)


def check_method(
    method: type[Augmentation] | Augmentation, image_size: int = 16, model: nn.Module | None = None
) -> None:
    """Test the properties that every method must have.

    It runs on the CPU, and raises an `AssertionError` that names the first broken property. It
    cannot tell whether your formula is right. The properties are:

    - The draw depends on `rng` alone, and keeps its keys, shapes and types.
    - Shapes and types stay at any batch size, inputs are not written to, and targets are valid.
    - When on, the method changes something or adds a loss. When off, it changes nothing.
    - All state is in the method's weights, so that it resumes exactly, and stays on the device.
    - Hooks leave no gradient behind. Under autocast, trainable weights get finite gradients.
    - In evaluation, a sample's logits do not depend on its batch.

    Args:
        method: A class, to check its defaults, or an instance.
        image_size: The side of the images.
        model: A small classifier of 7 classes. The default is a residual network with the layers
            "stem", "stage1" and "stage2".
    """
    method.check_contract()
    instance = method() if isinstance(method, type) else method
    for check in PROPERTIES:
        try:
            with torch.random.fork_rng(devices=[]):
                check(_Case(instance, residual_net() if model is None else model, image_size))
        except Exception as error:
            raise AssertionError(
                f"{type(instance).__name__} breaks this: {check.__doc__}\n"
                f"{type(error).__name__}: {error}"
            ) from error


def _draws_are_computed(case: _Case) -> None:
    """A draw depends on `rng` alone, and has the same keys, shapes and types in every step."""
    net, shape, states = case.net(), (6, 3, case.size, case.size), _global_states()
    draws = [net.draw((step,), shape, 0.0).draws for step in range(STEPS)]
    for step, draw in enumerate(draws):
        _assert_equal(net.draw((step,), shape, 0.0).draws, draw)
    _require(_global_states() == states, "it used a global generator")
    forms = [
        [(key, value.shape, value.dtype) for d in draw.values() for key, value in d.items()]
        for draw in draws
    ]
    _require(all(form == forms[0] for form in forms), "its keys, shapes or types vary")


def _keeps_shapes_and_inputs(case: _Case) -> None:
    """At any batch size, shapes and types stay, and the inputs are not written to."""
    # A model that the caller gave may take only one size.
    width = case.size + 6 if hasattr(case.model, "takes_any_size") else case.size
    for count, dtype in ((1, torch.float32), (2, torch.float64), (5, torch.bfloat16)):
        images, labels = example_batch(count, case.size, width)
        images = images.to(dtype)
        before = copy.deepcopy((images, labels))
        out = run_forced(case.net().to(dtype), images, labels)
        _assert_equal((images, labels), before)
        _require(
            (out.images.shape, out.images.dtype) == (images.shape, dtype), "the images changed form"
        )
        _require(out.logits.isfinite().all(), "the logits are not finite")


def _keeps_targets(case: _Case) -> None:
    """Targets are not negative, and sum to 1 unless `keeps_target_sums` is False."""
    for step in range(STEPS):
        targets = run_forced(case.net(), *case.batch(), step).targets
        _require((targets >= 0).all(), "a target is negative")
        if case.method.keeps_target_sums:
            torch.testing.assert_close(targets.sum(1), torch.ones_like(targets.sum(1)))


def _acts_when_on(case: _Case) -> None:
    """When it is on, it changes the logits or the targets, or adds a loss, within a few steps."""
    net, batch = case.net(), case.batch()
    logits, targets = _plain(net, *batch)
    for step in range(STEPS):
        out = run_forced(net, *batch, step)
        if not (out.logits.equal(logits) and out.targets.equal(targets)) or any(
            out.losses.values()
        ):
            return
    raise AssertionError("it did not")


def _is_exact_when_off(case: _Case) -> None:
    """Where `draw["on"]` is false it changes nothing, bit for bit, and its losses are 0: a CUDA
    graph always runs it."""
    if not case.method.capturable:
        return
    net, plain, (images, labels) = case.net(), case.net(), case.batch()
    plan = net.draw((0,), images.shape, coin=False, perm=torch.arange(6).roll(1))
    out = net.run(images, labels, replace(plan, skips=False), example_masks(images))
    _assert_equal((out.logits, out.targets), _plain(plain, images, labels))
    _assert_equal(net.model.state_dict(), plain.model.state_dict())
    _require(not out.mixed.any(), "it counts samples as mixed")
    _require(not any(out.losses.values()), "it adds a loss")


def _keeps_state_in_its_weights(case: _Case) -> None:
    """With the same plan and torch seed, it gives the same result. All of its state is in the
    `state_dict` of what `create_weights` returned, so that a run resumes exactly."""
    net, batch = case.net(), case.batch()
    for step in range(2):
        _train(net, batch, step)
    state = copy.deepcopy(net.state_dict())
    unbroken = _train(net, batch, 2), net.state_dict()
    resumed = replace(case, method=replace(case.method)).net()
    resumed.load_state_dict(state)
    _assert_equal((_train(resumed, batch, 2), resumed.state_dict()), unbroken)


def _leaves_the_model_to_the_optimiser(case: _Case) -> None:
    """Its hooks give no weight a gradient by themselves, and `after_forward` keeps the images."""
    net, inputs = case.net(), []
    with net.model.register_forward_pre_hook(lambda _, given: inputs.append(given[0])):
        out = run_forced(net, *case.batch())
    _require(all(weight.grad is None for weight in net.parameters()), "a weight has a gradient")
    _require(any(map(out.images.equal, inputs)), "the model did not see the batch's images")


def _gives_gradients(case: _Case) -> None:
    """Under autocast, its losses are finite, and each trainable weight gets a finite gradient."""
    net = case.net()
    with torch.autocast("cpu"):
        out = run_forced(net, *case.batch())
    sum(out.losses.values(), out.logits.square().sum()).backward()
    for name, weight in net.named_parameters():
        if weight.requires_grad:
            _require(weight.grad is not None and weight.grad.isfinite().all(), f"{name} has none")


def _evaluates_each_sample_alone(case: _Case) -> None:
    """In evaluation, a sample's logits repeat, and do not depend on its batch."""
    net, (images, _) = case.net().eval(), case.batch()
    _assert_equal(net(images), net(images))
    torch.testing.assert_close(net(images[2:3]), net(images)[2:3])


def _stays_on_the_device(case: _Case) -> None:
    """It reads no value back from the device, unless `capturable` is False, and makes its tensors
    there."""
    if not case.method.capturable:
        return
    net, (images, labels) = case.net(), case.batch()
    net.check(images)
    # A meta tensor has no values, so any read-back raises.
    run_forced(net.to("meta"), images.to("meta"), labels.to("meta"))


PROPERTIES: tuple[Callable[[_Case], None], ...] = (
    _draws_are_computed,
    _keeps_shapes_and_inputs,
    _keeps_targets,
    _acts_when_on,
    _is_exact_when_off,
    _keeps_state_in_its_weights,
    _leaves_the_model_to_the_optimiser,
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
    net.takes_any_size = True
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


def _train(net: Augmented, batch: tuple[Tensor, Tensor], step: int) -> Mixed:
    torch.manual_seed(step)
    out = run_forced(net, *batch, step)
    sum(out.losses.values(), out.logits.square().mean()).backward()
    torch.optim.SGD(net.parameters(), lr=0.01).step()
    net.zero_grad()
    net.after_step(step / STEPS)
    return out


def _plain(net: Augmented, images: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    return net.model(images), net._targets(labels, images)


def _global_states() -> tuple[Any, ...]:
    return torch.get_rng_state().tolist(), pickle.dumps(np.random.get_state()), random.getstate()


def _assert_equal(found: Any, expected: Any) -> None:
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def _require(holds: Any, otherwise: str) -> None:
    if not holds:
        raise AssertionError(otherwise)
