import io
import re
import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from featmix.data.decode import MAX_PIXELS, decode, stored_size
from featmix.errors import FeatmixError

COLOUR = (204, 102, 51)


def encoded(image, kind, **options):
    buffer = io.BytesIO()
    image.save(buffer, kind, **options)
    return buffer.getvalue()


def noise():
    return Image.fromarray(np.random.default_rng(0).integers(256, size=(48, 64, 3), dtype=np.uint8))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("mode", "kind", "options", "expected"),
    [
        *(("RGB", kind, {}, COLOUR) for kind in ("JPEG", "PNG", "BMP", "TIFF", "WEBP", "PPM")),
        ("RGB", "JPEG", {"progressive": True}, COLOUR),
        ("CMYK", "JPEG", {}, COLOUR),
        ("RGBA", "PNG", {}, COLOUR),
        ("P", "GIF", {}, COLOUR),
        ("P", "PNG", {"transparency": bytes([0, 128, 255])}, COLOUR),
        *(("RGB", kind, {}, COLOUR) for kind in ("TGA", "PCX", "SGI", "JPEG2000")),
        ("L", "JPEG", {}, (127,) * 3),
        ("LA", "PNG", {}, (127,) * 3),
    ],
)
def test_decodes_by_content_to_rgb(tmp_path, mode, kind, options, expected):
    path = tmp_path / "a.JPEG"
    path.write_bytes(encoded(Image.new("RGB", (9, 7), COLOUR).convert(mode), kind, **options))
    image = decode(path)
    assert (image.mode, image.size) == ("RGB", (9, 7))
    assert np.abs(np.asarray(image, dtype=int) - expected).max() <= 3


@pytest.mark.parametrize("kind", ["PNG", "TIFF"])
def test_sixteen_bits_are_scaled_not_clipped(tmp_path, kind):
    samples = np.array([[0, 100 * 257, 65535]], dtype=np.uint16)
    (tmp_path / "a.png").write_bytes(encoded(Image.fromarray(samples), kind))
    assert np.asarray(decode(tmp_path / "a.png"))[0].tolist() == [[0] * 3, [100] * 3, [255] * 3]


@pytest.mark.parametrize(("mode", "value"), [("F", 2.0), ("F", -0.5), ("I", -7), ("I", 70_000)])
def test_samples_without_a_known_range_are_refused(tmp_path, mode, value):
    Image.new(mode, (2, 2), value).save(tmp_path / "a.tif")
    with pytest.raises(FeatmixError, match=r"dataset\.pixel_range"):
        decode(tmp_path / "a.tif")


def test_values_that_are_not_finite_are_refused(tmp_path):
    Image.new("F", (2, 2), np.nan).save(tmp_path / "a.tif")
    with pytest.raises(FeatmixError, match="not finite"):
        decode(tmp_path / "a.tif", pixel_range=[0, 9])


def test_floats_run_from_black_at_0_to_white_at_1(tmp_path):
    Image.fromarray(np.array([[0, 0.2, 1]], dtype=np.float32)).save(tmp_path / "a.tif")
    assert np.asarray(decode(tmp_path / "a.tif"))[0, :, 0].tolist() == [0, 51, 255]


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "BMP", "GIF", "WEBP"])
@pytest.mark.parametrize("kept", [0, 0.001, 0.05, 0.5, 0.95])
def test_a_truncated_file_is_named(tmp_path, kind, kept):
    content, path = encoded(noise(), kind), tmp_path / "a.jpg"
    path.write_bytes(content[: int(kept * len(content))])
    with pytest.raises(FeatmixError, match=re.escape(str(path))):
        decode(path)


@pytest.mark.parametrize("content", [b"<html>404</html>", b"version https://git-lfs", bytes(999)])
def test_what_is_no_image_is_named(tmp_path, content):
    (tmp_path / "a.jpg").write_bytes(content)
    with pytest.raises(FeatmixError, match=r"a\.jpg: it is damaged"):
        decode(tmp_path / "a.jpg")


def png_that_claims(path, width, height):
    content = bytearray(encoded(Image.new("L", (1, 1)), "PNG"))
    content[16:24] = struct.pack(">II", width, height)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    path.write_bytes(content)
    return path


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("height", [MAX_PIXELS // 10_000 + 1, 1_000_000])
@pytest.mark.parametrize("pillows_limit", [MAX_PIXELS, None])
def test_the_pixel_limit_is_read_from_the_header(tmp_path, monkeypatch, height, pillows_limit):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", pillows_limit)
    with pytest.raises(FeatmixError, match=r"big\.png: it is above the limit of 250,000,000"):
        decode(png_that_claims(tmp_path / "big.png", 10_000, height))


@pytest.mark.filterwarnings("error")
def test_an_image_at_the_limit_is_admitted(tmp_path):
    size = (10_000, MAX_PIXELS // 10_000)
    with png_that_claims(tmp_path / "a.png", *size).open("rb") as file:
        assert stored_size(file) == size


def test_imagenets_png_named_jpeg(real_data):
    assert decode(real_data / "awkward" / "n02105855_2933.JPEG").mode == "RGB"
