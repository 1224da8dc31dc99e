"""mining.method=own: masks as people save them."""

from contextlib import nullcontext

import numpy as np
import pytest
import torch
from PIL import Image

from featmix.cli.main import main
from featmix.config.compose import config_from
from featmix.data.images import FileImages
from featmix.errors import FeatmixError
from featmix.methods.attribute_mix.masks import file_names
from featmix.methods.attribute_mix.own_masks import open_masks
from featmix.training.prepare import build_trainer, prepare_run
from tests.methods.attribute_mix import drawn
from tests.report.made_up import inferred_table
from tests.running import command, folders, result, train
from tests.tiles import without_sheets

NAMES = ["a/one.jpg", "b/two.v2.JPG"]
# The second image lacks the first part.
MASKS = np.zeros((2, 4, 4), np.uint8)
MASKS[0, 0], MASKS[0, 1, :2], MASKS[0, 3, 3], MASKS[1, 2], MASKS[1, 0, 0] = 1, 2, 3, 2, 3
VOC = np.array([[0, 0, 0], [128, 0, 0], [0, 128, 0], [128, 128, 0]], np.uint8)
RGB = np.array([[0, 0, 0], [255, 0, 0], [0, 255, 0], [0, 0, 255]], np.uint8)


@pytest.fixture
def images(tmp_path):
    for name in NAMES:
        (tmp_path / "train" / name).parent.mkdir(parents=True)
        Image.new("RGB", (12, 8)).save(tmp_path / "train" / name)
    return FileImages.from_names(tmp_path / "train", NAMES, [0, 1])


def with_palette(mask, colours):
    image = Image.fromarray(mask)
    image.putpalette(np.asarray(colours, np.uint8).tobytes())
    return image


def optimised(mask):
    """As optipng leaves it: only the colours in use, in an order of the file's own."""
    used, indices = np.unique(3 - mask, return_inverse=True)
    return with_palette(indices.reshape(mask.shape).astype(np.uint8), RGB[3 - used])


def with_void(mask):
    marked = mask.copy()
    marked[3, 0] = 255
    return with_palette(marked, [*VOC, *[[224, 224, 192]] * 252])


def on_transparent_white(mask):
    return Image.fromarray(
        np.array([[255, 255, 255, 0], *[[*c, 255] for c in RGB[1:]]], "u1")[mask]
    )


def save(folder, masks=MASKS, form=Image.fromarray, names=("a/one.png", "b/two.v2.png")):
    for name, mask in zip(names, masks, strict=True):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        form(mask).save(folder / name, format="png")
    return folder


FORMS = {
    "numbers": Image.fromarray,
    "grey levels": lambda mask: Image.fromarray(mask * 85),
    "16 bits": lambda mask: Image.fromarray(mask.astype(np.uint16) * 20000),
    "numbers in RGB": lambda mask: Image.fromarray(mask).convert("RGB"),
    "grey and alpha": lambda mask: Image.fromarray(mask).convert("LA"),
    "RGB": lambda mask: Image.fromarray(RGB[mask]),
    "VOC in RGB": lambda mask: Image.fromarray(VOC[mask]),
    "palette": lambda mask: with_palette(mask, RGB[[0, 3, 1, 2]]),
    "palette on white": lambda mask: with_palette(mask, 255 - VOC),
    "palette with void": with_void,
    "optimised palette": optimised,
    "palette beside RGB": lambda m: with_palette(m, VOC).convert("P" if m[2, 0] else "RGB"),
    "transparent": on_transparent_white,
    "larger": lambda mask: Image.fromarray(mask.repeat(25, 0).repeat(7, 1)),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_png_gives_the_same_masks(tmp_path, images, form):
    folder = save(tmp_path / "masks", form=FORMS[form])
    np.testing.assert_array_equal(open_masks(folder, images).read(3, 4), MASKS)


@pytest.mark.parametrize(
    "names",
    [
        ("one.png", "two.v2.PNG"),
        ("a/one.jpg.png", "b/two.v2.JPG.png"),
        ("train/a/one.png", "train/b/two.v2.png"),
    ],
)
def test_pngs_are_matched_by_name(tmp_path, images, names):
    folder = save(tmp_path / "masks", names=names)
    save(folder / "test", MASKS[::-1])
    np.testing.assert_array_equal(open_masks(folder, images).read(3, 4), MASKS)


def test_black_and_white_is_one_part(tmp_path, images):
    folder = save(tmp_path / "masks", MASKS > 0)
    np.testing.assert_array_equal(open_masks(folder, images).read(1, 4), MASKS > 0)


def test_an_archive_is_matched_by_name_and_hashed_by_what_is_used(tmp_path, images):
    np.savez(tmp_path / "plain.npz", files=NAMES, masks=MASKS)
    files = ["c/other.jpg", "b\\two.v2.JPG", "./a/one.jpg"]
    np.savez(tmp_path / "masks.npz", files=files, masks=MASKS[[0, 1, 0]].astype(float))
    plain, shuffled = open_masks(tmp_path / "plain.npz", images), open_masks(tmp_path, images)
    np.testing.assert_array_equal(shuffled.read(3, 8), MASKS.repeat(2, 1).repeat(2, 2))
    assert plain.fingerprint() == shuffled.fingerprint()
    np.savez(tmp_path / "plain.npz", files=NAMES, masks=MASKS[::-1])
    assert open_masks(tmp_path / "plain.npz", images).fingerprint() != plain.fingerprint()


@pytest.mark.parametrize("scale", [1, 3])
@pytest.mark.parametrize("banner", [0, 4])
def test_a_mask_loses_the_banner_with_its_image(tmp_path, images, capsys, banner, scale):
    images.set_decoding(cut_bottom=4)
    drawn_on = np.pad(MASKS.repeat(3, 2), [(0, 0), (0, banner), (0, 0)])
    folder = save(tmp_path / "masks", drawn_on.repeat(scale, 1).repeat(scale, 2))
    np.testing.assert_array_equal(open_masks(folder, images).read(3, 4), MASKS)
    assert not capsys.readouterr().err


@pytest.mark.parametrize(
    ("shapes", "misfit"),
    [
        ([(12, 8), (12, 8)], "a/one.jpg"),
        ([(24, 16), (24, 16)], "a/one.jpg"),
        ([(8, 12), (20, 20)], "b/two.v2.JPG"),
        ([(20, 20), (20, 20)], ""),
        ([(8, 12), (20, 32)], ""),
    ],
)
def test_masks_of_other_proportions_are_refused(tmp_path, images, shapes, misfit):
    masks = open_masks(save(tmp_path / "masks", map(np.resize, MASKS, shapes)), images)
    with pytest.raises(FeatmixError, match=misfit) if misfit else nullcontext():
        masks.read(3, 4)


def test_masks_by_position_are_refused_for_cifar_in_class_folders(tmp_path):
    for split in ("train", "test"):
        for label in range(10):
            (folder := tmp_path / "cifar10" / split / str(label)).mkdir(parents=True)
            Image.new("RGB", (32, 32), (label, len(split), 0)).save(folder / "a.png")
    np.savez(
        tmp_path / "masks.npz", files=[f"{i:05d}" for i in range(10)], masks=np.ones((10, 4, 4))
    )
    own = ("aug=attribute_mix", "mining.method=own", f"mining.masks={tmp_path / 'masks.npz'}")
    config = config_from(["dataset=cifar10", f"dataset.root={tmp_path}", "backbone=resnet20", *own])
    with pytest.raises(FeatmixError, match=r"mining\.masks.*dataset\.root"):
        prepare_run(config)


PHOTO = np.random.default_rng(0).integers(256, size=(2, 20, 20, 3), dtype=np.uint8)


@pytest.mark.parametrize(
    ("saved", "k", "message"),
    [
        ({}, 2, r"3 values beside 0 \(1, 2, 3\), but aug.attribute_mix.k=2"),
        ({}, 4, "3 values beside 0"),
        ({"form": with_void}, 4, "3 values beside 0"),
        ({"form": lambda mask: Image.fromarray(255 - VOC[mask])}, 3, "background must be"),
        ({"masks": 0 * MASKS}, 3, "all empty"),
        ({"masks": PHOTO}, 3, "one.png has 400 colours"),
        ({"names": ("a/one.png", "a/two.v2.png")}, 3, "no mask for 1 of the 2 .* b/two.v2.JPG"),
        ({"names": ("a/one.jpg", "b/two.v2.jpg")}, 3, "neither PNGs nor"),
    ],
)
def test_unfit_pngs_are_refused(tmp_path, images, saved, k, message):
    with pytest.raises(FeatmixError, match=message):
        open_masks(save(tmp_path / "masks", **saved), images).read(k, 4)


def test_one_mask_for_two_images_and_a_damaged_one_are_refused(tmp_path, images):
    folder = save(tmp_path / "masks", names=("one.png", "two.v2.png"))
    twins = FileImages.from_names(images.root, ["a/one.jpg", "b/one.jpg"], [0, 1])
    with pytest.raises(FeatmixError, match="fits both"):
        open_masks(folder, twins)
    (folder / "one.png").write_bytes(b"not a PNG")
    with pytest.raises(FeatmixError, match=r"one\.png"):
        open_masks(folder, images).read(3, 4)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"masks": MASKS}, "with the arrays `files`"),
        ({"files": np.array(NAMES, object), "masks": MASKS}, "of strings, not objects"),
        ({"files": NAMES, "masks": MASKS[:, None]}, r"not \(2,\) and \(2, 1, 4, 4\)"),
        ({"files": NAMES, "masks": MASKS / 3}, "whole numbers"),
        ({"files": NAMES, "masks": MASKS.astype(int) - 1}, "3 values beside 0"),
        ({"files": [*NAMES, NAMES[0]], "masks": MASKS[[0, 1, 1]]}, "two masks named"),
    ],
)
def test_unfit_archives_are_refused(tmp_path, images, arrays, message):
    np.savez(tmp_path / "own.npz", **arrays)
    with pytest.raises(FeatmixError, match=message):
        open_masks(tmp_path / "own.npz", images).read(2, 4)


@pytest.mark.slow
def test_a_run_on_a_subset_trains_on_its_own_masks(tmp_path, capsys):
    parts = drawn.write_dataset(tmp_path / "data", each=4)
    parts |= {name: 0 * mask for name, mask in parts.items() if name.startswith("c/")}
    folder = save(tmp_path / "masks", parts.values(), names=parts)
    base = [each for each in drawn.settings(tmp_path / "data") if not each.startswith("mining.")]
    base += ["mining.method=own", f"mining.masks={folder}", "dataset.train_size=9"]
    base += ["dataset.val_fraction=0.34"]
    runs = tmp_path / "runs"
    with without_sheets():
        finished = train(runs, base=base)
    assert " images, such as c/" in capsys.readouterr().err
    run = prepare_run(config_from(command(runs, base=base)[1:]))
    trainer, images = build_trainer(run.context, run.needs), run.context.dataset.train
    np.testing.assert_equal(
        list(trainer.task.train_masks), [parts[name] for name in file_names(images)]
    )
    start, backbone = run.context.start.model.state_dict(), trainer.net.model.backbone
    assert all(torch.equal(start[name], each) for name, each in backbone.state_dict().items())
    table = inferred_table(runs)
    assert [tag for tag, _ in table.cells[0].remarks] == ["own masks"]

    assert run.hash == result(finished)["hash"]
    save(folder, [parts[images.name(0)].T], names=[images.name(0)])
    assert prepare_run(run.context.config).hash != result(finished)["hash"]

    plus = ("aug=attribute_mix_plus", f"aug.attribute_mix_plus.pool={folder}")
    for overrides, message in [
        (plus, "needs masks for its pool"),
        (["mining.masks=null"], "needs mining.masks"),
        ([f"mining.masks={tmp_path / 'absent'}"], "does not exist"),
        (["mining.method=erase"], "it needs mining.method=own"),
    ]:
        assert main(command(runs, *overrides, base=base)) == 1
        assert message in capsys.readouterr().err
    assert len(folders(runs)) == 2
