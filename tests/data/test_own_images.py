"""The user's images are read as a viewer shows them, and the official sets' as they are stored."""

import struct

import numpy as np
import pytest
from PIL import Image, ImageCms, features

from featmix.data.decode import decode
from featmix.data.images import FileImages, list_images
from featmix.errors import FeatmixError
from featmix.methods.attribute_mix.duplicates import find_duplicates
from tests.data import copies
from tests.data.copies import opened
from tests.tasks import scenes

UPRIGHT = np.random.default_rng(0).integers(256, size=(6, 8, 3), dtype=np.uint8)
STROKES = np.eye(8, dtype=np.uint8) * 255
# How a camera stores the scene, by EXIF orientation.
STORED = {
    1: UPRIGHT,
    2: UPRIGHT[:, ::-1],
    3: UPRIGHT[::-1, ::-1],
    4: UPRIGHT[::-1],
    5: UPRIGHT.swapaxes(0, 1),
    6: np.rot90(UPRIGHT),
    7: UPRIGHT[::-1, ::-1].swapaxes(0, 1),
    8: np.rot90(UPRIGHT, -1),
}
SRGB = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
RED_FOR_BLUE = SRGB.replace(b"rXYZ", b"?XYZ").replace(b"bXYZ", b"rXYZ").replace(b"?XYZ", b"bXYZ")


def tagged(path, orientation, pixels=None, kind=None):
    exif = Image.Exif()
    exif[0x0112] = orientation
    pixels = STORED[orientation] if pixels is None else pixels
    Image.fromarray(pixels).save(path, kind, exif=exif, lossless=True)
    return path


def drawing(ink, paper, alpha=STROKES):
    grey = np.where(STROKES, ink, paper).astype(np.uint8)
    return Image.fromarray(np.dstack([grey, grey, grey, alpha]))


@pytest.fixture
def root(tmp_path):
    for split in ("train", "test"):
        copies.class_folders(tmp_path / split, "ab")
    return tmp_path


@pytest.mark.parametrize("suffix", ["png", "webp", "tif"])
@pytest.mark.parametrize("orientation", STORED)
def test_every_orientation_is_turned_upright(tmp_path, orientation, suffix):
    tagged(tmp_path / f"a.{suffix}", orientation)
    pool = list_images(tmp_path)
    assert np.array_equal(pool.load(0), UPRIGHT) and pool.size(0) == (8, 6)


def test_a_phones_jpeg_is_turned_and_damaged_exif_is_passed_over(root):
    tagged(root / "test/a/0.jpg", 6)
    Image.fromarray(STORED[6]).save(root / "test/a/1.jpg", exif=b"Exif\0\0nonsense")
    test = opened("folder", root).test
    assert (test.load(0).size, test.load(1).size) == ((8, 6), (6, 8))


@pytest.mark.parametrize("kind", ["RGBA", "LA", "palette", "gif", "colour", "16-bit"])
def test_transparency_is_laid_on_white(tmp_path, kind):
    path, black = tmp_path / "a.png", drawing(0, 0)
    if kind in ("RGBA", "LA"):
        black.convert(kind).save(path)
    elif kind == "colour":
        drawing(0, 9).convert("RGB").save(path, transparency=(9, 9, 9))
    elif kind == "16-bit":
        Image.fromarray((STROKES == 0).astype(np.uint16)).save(path, transparency=1)
    else:
        indexed = Image.fromarray(STROKES // 255)
        indexed.putpalette([1, 1, 1, 0, 0, 0])
        indexed.save(path, "GIF" if kind == "gif" else "PNG", transparency=0)
    assert np.array_equal(decode(path), np.dstack([255 - STROKES] * 3))
    assert np.asarray(decode(path, as_stored=True)).max() <= 9


def test_a_colour_profile_is_applied(tmp_path):
    path = tmp_path / "a.png"
    for profile, shown in [(RED_FOR_BLUE, UPRIGHT[..., ::-1]), (SRGB, UPRIGHT), (b"?", UPRIGHT)]:
        Image.fromarray(UPRIGHT).save(path, icc_profile=profile)
        assert np.abs(np.asarray(decode(path), dtype=int) - shown).max() <= 2
        assert np.array_equal(decode(path, as_stored=True), UPRIGHT)


def test_transparency_erases_no_picture(tmp_path):
    for name, image in {"white": drawing(255, 255), "clear": drawing(255, 0, 0 * STROKES)}.items():
        image.save(tmp_path / f"{name}.png")
        assert np.array_equal(decode(tmp_path / f"{name}.png"), np.dstack([STROKES] * 3))


@pytest.mark.parametrize(
    ("save", "changes"),
    [
        (lambda path: tagged(path, 6, kind="JPEG"), True),
        (lambda path: tagged(path, 3), True),
        (lambda path: tagged(path, 3, kind="JPEG"), True),
        (lambda path: tagged(path, 2, UPRIGHT.repeat(8, 0).repeat(8, 1), "JPEG"), True),
        (lambda path: tagged(path, 0, UPRIGHT, "JPEG"), False),  # as some phones write it
        (lambda path: Image.fromarray(UPRIGHT).save(path, "JPEG", icc_profile=RED_FOR_BLUE), True),
        (lambda path: drawing(0, 0).save(path), True),
        (lambda path: Image.fromarray(UPRIGHT).save(path, icc_profile=RED_FOR_BLUE), True),
        (lambda path: tagged(path, 1, kind="JPEG"), False),
        (lambda path: tagged(path, 6, kind="TIFF"), False),  # Pillow turns these by itself
        (lambda path: drawing(0, 255).save(path), False),
        (lambda path: drawing(255, 0).save(path), False),
        (lambda path: Image.fromarray(UPRIGHT).convert("RGBA").save(path), False),
        (lambda path: Image.fromarray(UPRIGHT).save(path, icc_profile=SRGB), False),
        (lambda path: Image.fromarray(UPRIGHT).convert("CMYK").save(path, "JPEG"), False),
    ],
)
def test_the_fingerprint_changes_exactly_when_pixels_do(root, monkeypatch, save, changes):
    monkeypatch.setattr("featmix.data.images.FINGERPRINTED_FILES", 1)
    save(root / "test/b/last.png")
    shown = opened("folder", root).test
    stored = FileImages.from_names(shown.root, shown.names, shown.labels)
    stored.set_decoding(as_stored=True)
    assert (shown.fingerprint() != stored.fingerprint()) == changes
    assert np.array_equal(shown.load(4), stored.load(4)) != changes
    assert shown.subset(np.arange(4)).fingerprint() == stored.subset(np.arange(4)).fingerprint()


def test_an_official_set_is_read_as_stored(tmp_path):
    for path in copies.cub(tmp_path).rglob("*.jpg"):
        tagged(path, 6, kind="PNG")
    dataset = opened("cub", tmp_path, train_size=3, val_fraction=0.0)
    assert dataset.fingerprint().keys() == {"train", "test"}
    assert np.array_equal(dataset.train.load(0), STORED[6]) and dataset.train.size(0) == (6, 8)


def test_a_pool_copy_is_found_however_it_is_turned(tmp_path):
    for folder in ("test", "pool"):
        (tmp_path / folder).mkdir()
        tagged(tmp_path / folder / "a.png", 6)
    Image.fromarray(STORED[6]).save(tmp_path / "pool/untagged.png")
    for as_stored in (True, False):
        test = list_images(tmp_path / "test")
        test.set_decoding(as_stored=as_stored)
        assert find_duplicates(list_images(tmp_path / "pool"), [test]).whole.all()


@pytest.mark.parametrize("drawn_upright", [True, False])
def test_boxes_stay_on_their_objects_in_a_turned_photograph(tmp_path, drawn_upright):
    path = scenes.voc(tmp_path) / "VOC2007/JPEGImages/000001.jpg"
    annotated = np.asarray(decode(path))
    tagged(path, 6, np.rot90(annotated) if drawn_upright else annotated, "PNG")
    assert np.array_equal(opened("voc", tmp_path).test.load(0), annotated)


@pytest.mark.parametrize("suffix", ["avif", "tga", "pcx", "sgi", "j2k"])
def test_what_pillow_reads_is_read(root, capsys, suffix):
    if suffix == "avif" and "avif" not in features.get_supported_modules():
        pytest.skip("this Pillow has no AVIF")
    Image.new("RGB", (8, 6), (30, 30, 30)).save(root / f"test/b/web.{suffix}")
    assert copies.shades(opened("folder", root).test) == [0, 0, 1, 1, 1]
    assert capsys.readouterr().err == ""


HEIC = struct.pack(">I", 24) + b"ftypheic\0\0\0\0mif1heic"


@pytest.mark.parametrize(
    ("name", "content", "reason"),
    [
        ("x.HEIC", HEIC, "pillow-heif|damaged"),
        ("x.jpg", HEIC, "pillow-heif|damaged"),
        ("x.dcm", bytes(128) + b"DICM", "DICOM"),
        ("x.png", bytes(128) + b"DICM", "DICOM"),
        ("x.svg", b"<svg/>", "vector"),
        ("x.png", b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 8 8\n", "no format"),
        ("x.NEF", "TIFF", "camera RAW"),  # whose thumbnail Pillow would open
        ("x.jpg", "JPEG", "truncated"),
    ],
)
def test_what_cannot_be_read_is_refused_before_training(root, name, content, reason):
    path = root / "test/b" / name
    if isinstance(content, str):
        Image.fromarray(UPRIGHT).save(path, content)
        content = path.read_bytes()[:-20]
    path.write_bytes(content)
    with pytest.raises(FeatmixError, match=f"{name}: .*({reason})"):
        opened("folder", root)


def test_a_raw_file_beside_its_jpeg_is_left_out_and_named(root, capsys):
    (root / "test/b/0.CR2").write_bytes(b"raw")
    assert len(opened("folder", root).test) == 4
    assert "0.CR2" in capsys.readouterr().err
