"""Runs that are trained once, and then moved away from all that they were made from."""

import shutil
from functools import cache

import numpy as np
import pytest
from PIL import Image

from tests.running import train

CLASSES = ("=cmd", "-1", 'grün, "hell"')
BASE = (
    *("dataset=folder", "backbone.pretrained=false", "dataset.image_size=16"),
    *("train.batch_size=6", "train.epochs=1", "optim.lr=0.01", "runtime.device=cpu"),
)
OWN = ("backbone=resnet20", "backbone.depth=8")
RESNET = ("backbone=timm", "backbone.name=test_resnet", "dataset.image_size=40")
ATTRIBUTES = ("aug=attribute_mix", "aug.attribute_mix.k=2", "mining.epochs=1")
RECIPES = {
    "own": (*OWN, "train.epochs=3", "train.ema_decay=0.5", "dataset.val_fraction=0.34"),
    "selfnorm": (*OWN, "aug=[selfnorm,shakedrop,moex]", "aug.shakedrop.rate=0.3"),
    "automix": (*OWN, "aug=automix"),
    "resnet": (*RESNET, "dataset.crop_fraction=0.9", "+backbone.options.act_layer=silu"),
    "vit": (
        *("backbone=timm", "backbone.name=test_vit", "+backbone.options.depth=1"),
        *("+backbone.options.patch_size=8", "dataset.image_size=[24,40]", "dataset.squash=true"),
        *("dataset.crop_fraction=0.87", "dataset.interpolation=bicubic", "dataset.std=[.3,.4,.5]"),
    ),
    "attributes": (*RESNET, *ATTRIBUTES, "dataset.crop=pad"),
}
RECIPES["vit_attributes"] = (*RECIPES["vit"], *ATTRIBUTES, "+backbone.options.reg_tokens=1")


@pytest.fixture(scope="package")
def photos(tmp_path_factory):
    root, draws = tmp_path_factory.mktemp("photos"), np.random.default_rng(0)
    for split in ("train", "test"):
        for label, name in enumerate(CLASSES):
            (root / split / name).mkdir(parents=True)
            for number in range(4):
                coarse = draws.integers(200, size=(4, 4, 3)) + 55 * np.eye(3, dtype=int)[label]
                size = tuple(draws.integers(40, 60, 2).tolist())
                image = Image.fromarray(coarse.astype(np.uint8)).resize(size)
                image.save(root / split / name / f"{number}.png")
    return root


@pytest.fixture(scope="package")
def run(photos, tmp_path_factory):
    """A function from a name of `RECIPES` to its folder, which has no data and no stages."""

    @cache
    def run(name):
        home = tmp_path_factory.mktemp(name)
        (home / "data").symlink_to(photos)
        settings = {each.partition("=")[0]: each for each in RECIPES[name]}.values()
        folder = train(home / "runs", f"dataset.root={home / 'data'}", *settings, base=BASE)
        moved = folder.rename(home / folder.name)
        shutil.rmtree(home / "runs")
        (home / "data").unlink()
        return moved

    return run
