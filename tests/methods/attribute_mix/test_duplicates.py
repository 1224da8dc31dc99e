import numpy as np
import pytest
from PIL import Image, ImageOps

from featmix.data.file_images import FileImages, list_images
from featmix.methods.attribute_mix.duplicates import find_duplicates
from tests.data.copies import opened

COPIES = {
    "same.png": lambda image: image,
    "jpeg.jpg": lambda image: image,
    "third.jpg": lambda image: image.resize((image.width // 3, image.height // 3)),
    "larger.jpg": lambda image: image.resize((image.width * 2, image.height * 2)),
    "squashed.jpg": lambda image: image.resize((96, 96)),
    "mirrored.jpg": ImageOps.mirror,
    "grey.jpg": ImageOps.grayscale,
    "darker.jpg": lambda image: image.point(lambda level: level // 2),
}


def scene(seed):
    """Blobs on one blue sky."""
    blobs = np.random.default_rng(seed).integers(-40, 40, (9, 12, 1)) + np.array([90, 140, 210])
    return Image.fromarray(blobs.astype(np.uint8)).resize((240, 180), Image.Resampling.BICUBIC)


def saved(folder, images):
    folder.mkdir()
    for name, image in images.items():
        image.save(folder / name, quality=50)
    return list_images(folder)


def flagged(pool, *held_out):
    return {pool.name(row) for row in np.flatnonzero(find_duplicates(pool, held_out))}


def test_copies_are_found_and_lookalikes_are_not(tmp_path):
    plain = {"navy.png": Image.new("RGB", (9, 9), "navy")}
    test = saved(tmp_path / "test", {"a.png": scene(0)} | plain)
    val = saved(tmp_path / "val", {"b.png": scene(1)})
    copies = {name: copy(scene(0)) for name, copy in COPIES.items()} | {"val.jpg": scene(1)}
    others = {f"{seed}.jpg": scene(seed) for seed in range(2, 30)}
    pool = saved(tmp_path / "pool", copies | others | plain)
    assert flagged(pool, test, val) == {*copies, "navy.png"}


def test_a_copy_is_found_with_and_without_aircrafts_banner(tmp_path):
    with_banner = ImageOps.expand(scene(0), (0, 0, 0, 20))
    saved(tmp_path / "test", {"a.png": with_banner})
    test = FileImages.from_names(tmp_path / "test", ["a.png"], [0], cut_bottom=20)
    pool = saved(tmp_path / "pool", {"with.jpg": with_banner, "without.jpg": scene(0)})
    assert flagged(pool, test) == {"with.jpg", "without.jpg"}


@pytest.mark.parametrize("name", ["third.jpg", "squashed.jpg", "grey.jpg"])
def test_on_photographs_of_birds(tmp_path, real_data, name):
    birds = opened("cub", real_data, test_size=40).test
    copies = {f"{row}-{name}": COPIES[name](birds.load(row)) for row in range(20)}
    others = {f"other-{row}.jpg": birds.load(row) for row in range(20, 40)}
    pool = saved(tmp_path / "pool", copies | others)
    assert flagged(pool, birds.subset(np.arange(20))) == set(copies)
