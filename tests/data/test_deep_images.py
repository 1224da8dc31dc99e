"""Images with more than 8 bits, or with a fourth band, show what their 8-bit copies show."""

import json
import struct
import zlib

import numpy as np
import pytest
import torch
from PIL import Image

import featmix
from featmix.cli.main import main
from featmix.data.decode import decode
from featmix.errors import FeatmixError
from tests import running
from tests.data.copies import opened
from tests.pins.measure import FOLDER

LEVELS = np.random.default_rng(0).integers(256, size=(12, 40, 40))


def scans(root, values):
    for index, own in enumerate(values):
        path = root / ("train" if index < 8 else "test") / "ab"[index % 2] / f"{index:02}.tif"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(own).save(path)
    return root


def with_hot_pixel(values):
    values[:, 0, 0] = 65535
    return values


@pytest.mark.parametrize(
    "values",
    [
        pytest.param((LEVELS * 257).astype(np.uint16), id="16 bits"),
        pytest.param((LEVELS * 4).astype(np.uint16), id="10 bits"),
        pytest.param((LEVELS * 8 + 29_000).astype(np.uint16), id="thermal"),
        pytest.param(with_hot_pixel((LEVELS * 16).astype(np.uint16)), id="hot pixel"),
        pytest.param((LEVELS * 10 - 1024).astype(np.int32), id="Hounsfield units"),
        pytest.param((LEVELS * 3.7 - 20).astype(np.float32), id="floats"),
        pytest.param((LEVELS / 25_500).astype(np.float32), id="small floats"),
    ],
)
def test_deep_images_are_scaled_by_their_datasets_range(tmp_path, values):
    dataset = opened("folder", scans(tmp_path, values))
    for images in dataset.splits().values():
        for index in range(len(images)):
            expected = LEVELS[int(images.name(index)[2:4])]
            found = np.asarray(images.load(index), dtype=int)[..., 0]
            assert np.abs(found - expected).ravel()[1:].max() <= 1


@pytest.mark.parametrize("index", [0, 8], ids=["train", "test"])
def test_one_float_above_one_does_not_stop_an_epoch(tmp_path, index):
    values = (LEVELS / 255).astype(np.float32)
    values[index, 0, 0] = 1.05
    dataset = opened("folder", scans(tmp_path, values))
    images = dataset.test if index else dataset.train
    assert np.array_equal(np.asarray(images.load(0))[1:, :, 0], LEVELS[index, 1:])


def test_only_a_range_that_changes_pixels_changes_the_fingerprint(tmp_path):
    assert (
        opened("folder", scans(tmp_path / "a", (LEVELS * 257).astype("u2"))).test.decode.pixel_range
        is None
    )
    root = scans(tmp_path / "b", (LEVELS * 4).astype(np.uint16))
    ranges = [None, [0, 1020], [0, 4095]]
    measured, same, other = (opened("folder", root, pixel_range=r).fingerprint() for r in ranges)
    assert measured == same != other


@pytest.mark.slow
def test_a_run_scores_and_predicts_with_the_range_of_its_training(tmp_path, capsys):
    root = scans(tmp_path / "scans", (LEVELS * 4).astype(np.uint16))
    run = running.train(tmp_path / "runs", f"dataset.root='{root}'", base=FOLDER)
    assert main(["export", str(run), "--out", str(tmp_path / "export")]) == 0
    for model in map(featmix.load_run, (run, tmp_path / "export")):
        copy = Image.fromarray(LEVELS[8].astype(np.uint8))
        assert torch.equal(model.preprocess(root / "test/a/08.tif"), model.preprocess(copy))
    for more in ([], ["--test-set", f"again={root / 'test'}"]):
        capsys.readouterr()
        assert main(["eval", str(run), *more]) == 0
        scores = json.loads(capsys.readouterr().out)
        loss = scores.get("again", scores)["loss"]
        assert loss == pytest.approx(running.result(run)["last"]["loss"], rel=1e-5)

    def probability(image, *overrides):
        out = tmp_path / "classes.csv"
        assert main(["predict", str(run), str(image), *overrides, "--out", str(out)]) == 0
        return out.read_text(encoding="utf-8").rpartition(",")[2]

    Image.fromarray(LEVELS[8].astype(np.float32)).save(tmp_path / "floats.tif")
    typed = probability(tmp_path / "floats.tif", "dataset.pixel_range=[0,255]")
    assert typed == probability(root / "test/a/08.tif")


def test_a_checkpoint_without_a_range_is_scored_on_the_whole_range(tmp_path, capsys):
    root = scans(tmp_path / "scans", (LEVELS * 8).astype(np.uint16))
    run = running.train(tmp_path, f"dataset.root='{root}'", "dataset.pixel_range=[]", base=FOLDER)
    config = (run / "config.yaml").read_text(encoding="utf-8")
    (run / "config.yaml").write_text(config.replace("  pixel_range: []\n", ""), encoding="utf-8")
    checkpoint = torch.load(run / "checkpoint.pt")
    del checkpoint["decoding"]["pixel_range"]
    torch.save(checkpoint, run / "checkpoint.pt")
    capsys.readouterr()
    assert main(["eval", str(run)]) == 0
    loss = json.loads(capsys.readouterr().out)["loss"]
    assert loss == pytest.approx(running.result(run)["last"]["loss"], rel=1e-5)


def test_one_image_that_would_blank_the_others_is_named(tmp_path):
    values = (LEVELS * 4).astype(np.uint16)
    values[3] = LEVELS[3] * 257
    with pytest.raises(FeatmixError, match=r"b/03\.tif.*dataset\.pixel_range"):
        opened("folder", scans(tmp_path, values))
    assert np.ptp(opened("folder", tmp_path, pixel_range=[0, 1023]).train.load(0)) > 250


def test_narrow_colour_is_refused_since_pillow_drops_its_low_byte(tmp_path):
    def chunk(kind, data):
        return (
            struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))
        )

    for index, name in enumerate(["train/a", "train/b", "test/a"]):
        rows = b"".join(
            b"\0" + (4 * row).repeat(3).astype(">u2").tobytes() for row in LEVELS[index]
        )
        header = chunk(b"IHDR", struct.pack(">IIBBBBB", 40, 40, 16, 2, 0, 0, 0))
        (tmp_path / name).mkdir(parents=True)
        content = header + chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b"")
        (tmp_path / name / "0.png").write_bytes(b"\x89PNG\r\n\x1a\n" + content)
    for pixel_range in (None, [0, 1023]):
        with pytest.raises(FeatmixError, match=r"0\.png.*16-bit colour"):
            opened("folder", tmp_path, pixel_range=pixel_range)


@pytest.mark.parametrize(
    ("name", "band", "options"),
    [
        ("geo.tif", np.where(LEVELS[3] > 128, 255, 0), {"tiffinfo": {33550: (0.6, 0.6, 0.0)}}),
        ("infrared.png", LEVELS[3] // 2, {}),
        ("water.tif", 0 * LEVELS[3], {}),
    ],
)
def test_a_fourth_band_does_not_erase_the_colours(tmp_path, name, band, options):
    bands = np.dstack([*LEVELS[:3], band]).astype(np.uint8)
    Image.fromarray(bands).save(tmp_path / name, **options)
    assert np.array_equal(decode(tmp_path / name), bands[..., :3])
