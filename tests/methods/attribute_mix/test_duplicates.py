import csv

import numpy as np
import pytest
from PIL import Image, ImageOps

from featmix.data.images import FileImages, list_images
from featmix.methods.attribute_mix.duplicates import find_duplicates
from tests.data.copies import opened
from tests.pins.measure import FOLDER
from tests.running import result, train
from tests.tiles import without_sheets

COPIES = {
    "same.png": lambda image: image,
    "jpeg.jpg": lambda image: image,
    "third.jpg": lambda image: image.resize((image.width // 3, image.height // 3)),
    "larger.jpg": lambda image: image.resize((image.width * 2, image.height * 2)),
    "squashed.jpg": lambda image: image.resize((96, 96)),
    "mirrored.jpg": ImageOps.mirror,
    "grey.jpg": ImageOps.grayscale,
    "darker.jpg": lambda image: image.point(lambda level: level // 2),
    "trimmed.jpg": lambda image: part(image, 0.05, 0.05, 0.95, 0.95),
    "corner.jpg": lambda image: ImageOps.mirror(part(image, 0.2, 0, 1, 0.8)).reduce(2),
    "square.jpg": lambda image: ImageOps.fit(image, (128, 128)),
}


def part(image, *box):
    return image.crop(tuple(np.multiply(box, image.size * 2)))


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
    rows = np.flatnonzero(np.any(find_duplicates(pool, held_out), axis=0))
    return {pool.name(row) for row in rows}


def test_copies_are_found_and_lookalikes_are_not(tmp_path):
    plain = {"navy.png": Image.new("RGB", (9, 9), "navy")}
    test = saved(tmp_path / "test", {"a.png": scene(0)} | plain)
    val = saved(tmp_path / "val", {"b.png": scene(1)})
    copies = {name: copy(scene(0)) for name, copy in COPIES.items()} | {"val.jpg": scene(1)}
    others = {f"{seed}.jpg": scene(seed) for seed in range(2, 30)}
    pool = saved(tmp_path / "pool", copies | others | plain)
    assert flagged(pool, test, val) == {*copies, "navy.png"}


def test_the_original_of_a_cropped_test_image_is_found_and_a_shared_logo_is_not(tmp_path):
    def with_logo(image):
        image.paste(scene(99).point(lambda level: 3 * level - 300).resize((80, 60)), (20, 20))
        return image

    test = {"a.png": part(scene(0), 0.1, 0.2, 0.9, 0.9), "b.png": with_logo(scene(1))}
    pool = saved(tmp_path / "pool", {"original.jpg": scene(0), "logo.jpg": with_logo(scene(2))})
    assert flagged(pool, saved(tmp_path / "test", test)) == {"original.jpg"}


def test_plain_and_tiny_images_are_searched_too(tmp_path):
    sizes = {"dot.png": (1, 1), "line.png": (500, 1), "plain.png": (40, 40)}
    plain = saved(
        tmp_path / "plain", {name: Image.new("RGB", size) for name, size in sizes.items()}
    )
    scenes = saved(tmp_path / "scenes", {"a.png": scene(0)})
    assert flagged(plain, scenes) == flagged(scenes, plain) == set()


@pytest.mark.slow
@without_sheets()
def test_a_run_drops_a_crop_and_only_then_its_hash_holds_more(tmp_path):
    for number, folder in enumerate(("train/a", "train/b", "test/a", "test/b")):
        (tmp_path / "data" / folder).parent.mkdir(parents=True, exist_ok=True)
        saved(tmp_path / "data" / folder, {f"{n}.png": scene(10 * number + n) for n in range(2)})
    for name in ("mirrored.jpg", "trimmed.jpg"):
        saved(pool := tmp_path / name[:-4], {name: COPIES[name](scene(20)), "new.jpg": scene(9)})
        plus = (f"aug.attribute_mix_plus.pool={pool}", "aug.attribute_mix_plus.keep=1")
        base = (*FOLDER, f"dataset.root={tmp_path / 'data'}", "train.epochs=1", "mining.epochs=1")
        student = train(tmp_path / "runs", "aug=attribute_mix_plus", *plus, base=base)
        with (student / "pool.csv").open() as file:
            assert [row["file"] for row in csv.DictReader(file) if row["kept"] == "1"] == [
                "new.jpg"
            ]
        has_crops = any("cropped_copies" in stage for stage in result(student)["stages"].values())
        assert has_crops == (name == "trimmed.jpg")


def test_a_copy_is_found_with_and_without_aircrafts_banner(tmp_path):
    with_banner = ImageOps.expand(scene(0), (0, 0, 0, 20))
    saved(tmp_path / "test", {"a.png": with_banner})
    test = FileImages.from_names(tmp_path / "test", ["a.png"], [0], cut_bottom=20)
    pool = saved(tmp_path / "pool", {"with.jpg": with_banner, "without.jpg": scene(0)})
    assert flagged(pool, test) == {"with.jpg", "without.jpg"}


@pytest.mark.slow
@pytest.mark.parametrize("name", ["third.jpg", "squashed.jpg", "grey.jpg", "corner.jpg"])
def test_on_photographs_of_birds(tmp_path, real_data, name):
    birds = opened("cub", real_data, test_size=40).test
    copies = {f"{row}-{name}": COPIES[name](birds.load(row)) for row in range(20)}
    others = {f"other-{row}.jpg": birds.load(row) for row in range(20, 40)}
    pool = saved(tmp_path / "pool", copies | others)
    assert flagged(pool, birds.subset(np.arange(20))) == set(copies)
