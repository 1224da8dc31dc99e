"""MoEx warns where a LayerNorm undoes it, and its advice works."""

import re

import pytest

from featmix import Augmented, MoEx
from featmix.augment.method import warn_once
from tests.augment.nets import CLASSES, batch
from tests.augment.test_layers import exchanged, network

IMAGES = batch(3, 32, 32)[0]


@pytest.fixture
def warning(capsys):
    def check(name, **options):
        warn_once.cache_clear()
        for _ in range(2):
            Augmented(network(name), [MoEx(**options)], num_classes=CLASSES).check(IMAGES)
        return capsys.readouterr().err

    return check


def effect(name, **options):
    plain = network(name)(IMAGES)
    return (exchanged(network(name), IMAGES, **options) - plain).norm() / plain.norm()


@pytest.mark.parametrize(
    ("name", "options", "reason"),
    [
        ("timm convnext", {}, "stem comes out of"),
        ("timm convnext", {"norm": "layer"}, "stem comes out of"),
        ("timm convnext", {"layer": "stem.0"}, "stem.0 goes only into"),
        ("timm swin", {}, "stem comes out of"),
        ("timm swin", {"layer": "patch_embed.proj"}, "proj goes only into"),
        ("tv convnext", {}, "stem comes out of"),
        ("tv swin", {}, "stem comes out of"),
        ("timm vit", {"layer": "stage2"}, "stage2 goes only into"),
    ],
)
def test_an_undone_exchange_is_warned_of_once(warning, name, options, reason):
    (line,) = warning(name, **options).splitlines()
    assert f"{reason} a LayerNorm" in line and "aug.moex.norm=instance" in line
    undone = effect(name, **options)
    assert undone < 0.01 * effect(name, **options | {"norm": "instance"})
    for block in re.findall(r"block's output: aug.moex.layer=(\S+)\.$", line):
        assert warning(name, layer=block) == ""
        assert undone < 0.1 * effect(name, layer=block)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("timm convnext", {"norm": "instance"}),
        ("timm convnext", {"groups": 2}),
        ("timm convnext", {"exchange": "none"}),
        ("timm vit", {}),
        ("tv vit", {}),
        ("timm resnet", {}),
    ],
)
def test_an_exchange_that_lasts_is_not(warning, name, options):
    assert warning(name, **options) == ""
