import random
import runpy
from dataclasses import dataclass, replace
from pathlib import Path

import pytest
import torch

import featmix
from featmix import Augmentation, setting
from featmix.registry import METHODS
from featmix.testing import check_method, example_batch, residual_net
from tests.augment.nets import CLASSES


@pytest.mark.parametrize("name", ["gridmask", "feature_noise"])
def test_the_examples_hold_every_property(name):
    runpy.run_path(str(Path(__file__).parents[1] / "examples" / f"{name}.py"))
    assert check_method(METHODS[name].target) is None


class Negate(Augmentation):
    def draw(self, rng, shape, progress):
        return {"on": torch.tensor(rng.random() < 0.5)}

    def apply(self, batch, context):
        return batch.with_images(batch.images.where(~context.draw["on"], -batch.images))


def scaled(batch, on):
    return replace(batch, targets=batch.targets * (1 + on))


@pytest.mark.parametrize(
    ("hook", "function", "words"),
    [
        ("draw", lambda *_: {"on": torch.rand(()) < 2}, "a global generator"),
        ("draw", lambda _, rng, *__: {"on": torch.ones(rng.integers(1, 9)) > 0}, "types vary"),
        ("apply", lambda _, b, c: b.with_images(b.images.neg_()), "not written to"),
        ("apply", lambda _, b, c: scaled(b, c.draw["on"]), "sum to 1"),
        ("apply", lambda _, b, c: b, "it changes the logits or the targets"),
        ("apply", lambda _, b, c: b.with_images(-b.images), "changes nothing"),
        (
            "apply",
            lambda _, b, c: b.with_images(b.images + random.random() * c.draw["on"]),
            "same result",
        ),
        ("apply", lambda _, b, c: b.with_images(-b.images) if c.draw["on"] else b, "no value back"),
    ],
)
def test_a_broken_property_is_named(hook, function, words):
    check_method(Negate)
    with pytest.raises(AssertionError, match=f"(?s)Broken breaks this.*{words}"):
        check_method(type("Broken", (Negate,), {hook: function}))


def test_augmented_takes_a_subclass_that_was_never_registered():
    net = featmix.Augmented(residual_net(), [featmix.MoEx(), Negate()], num_classes=CLASSES)
    images, labels = example_batch()
    assert list(net.methods) == ["negate", "moex"]
    assert net.run(images, labels, net.draw((), images.shape, coin=True)).images.equal(-images)


@pytest.mark.parametrize("decorator", [lambda cls: cls, dataclass, dataclass(kw_only=True)])
def test_settings_are_typed_and_hashed_however_they_are_written(decorator):
    @decorator
    class Mine(featmix.CutMix):
        order: int = 5
        p = 0.25
        plain: "float" = 2.0
        sizes: list[int] = setting([1, 2], minimum=1)
        span: tuple[int, int] | None = (3, 4)

    assert Mine().recipe() == {"alpha": 1, "p": 0.25, "plain": 2, "sizes": [1, 2], "span": (3, 4)}
    assert Mine().order == 5
    for bad in ({"p": 2}, {"plain": "x"}, {"sizes": [1, "2"]}, {"sizes": [0]}, {"span": (1, 2, 3)}):
        with pytest.raises(featmix.FeatmixError, match=next(iter(bad))):
            Mine(**bad)
