"""`featmix preview` of several configs, and of trained runs."""

from unittest.mock import patch

import numpy as np
import pytest
import timm
import torch
import torch.nn.functional as F
from matplotlib import colormaps

from featmix import load_run
from featmix.augment.activation_maps import token_maps
from featmix.cli.main import main
from tests.running import TINY, train


@pytest.fixture
def preview(tmp_path):
    """Return each sheet's title and rows of tiles, in place of drawing them."""

    def sheets(*arguments):
        with patch("featmix.augment.tiles.save_sheet") as save:
            assert main(["preview", *map(str, arguments), "-o", str(tmp_path / "p.png")]) == 0
        return [call.args[1:] for call in save.call_args_list]

    return sheets


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    root = tmp_path_factory.mktemp("runs")
    return train(root, "aug=automix"), train(root, "dataset.test_size=20")


def weights_in(tile):
    lines = tile.caption.rpartition("\n\n")[2].splitlines()
    return {name: float(weight) for weight, name in map(str.split, lines)}


@pytest.mark.slow
def test_methods_stand_side_by_side_on_the_same_pairs(preview):
    ((title, rows),) = preview("-m", *TINY, "aug=none,mixup,cutmix,[cutmix,moex],puzzlemix")
    headings = [tile.caption.splitlines()[0] for tile in rows[0][2:]]
    assert headings == [
        f"aug={x}" for x in ["none", "mixup", "cutmix", "[cutmix,moex]", "puzzlemix"]
    ]
    assert "puzzlemix reads an untrained network" in title and "moex changes features" in title
    shares = set()
    for own, partner, plain, mixup, cutmix, stack, _ in rows:
        assert np.array_equal(plain.pixels, own.pixels) and weights_in(plain) == {own.caption: 1}
        assert np.array_equal(stack.pixels, cutmix.pixels)
        assert ((cutmix.pixels == own.pixels) | (cutmix.pixels == partner.pixels)).all()
        if not partner.caption.endswith(own.caption):
            shares.add(lam := weights_in(mixup).get(own.caption, 0))
            expected = lam * own.pixels + (1 - lam) * partner.pixels
            np.testing.assert_allclose(mixup.pixels, expected, atol=0.006)
    assert len(shares) > 1


BACKWARDS = """
import torch, featmix

@featmix.register_method("backwards")
class Backwards(featmix.Augmentation):
    def draw(self, rng, shape, progress):
        return {"on": torch.tensor(True)}

    def apply(self, batch, context):
        mask = torch.ones_like(batch.images[:, :1]) * context.draw["on"]
        return batch.with_pasted(context.perm.argsort(), mask)
"""


def test_a_method_that_chooses_its_partners_is_shown_with_them(preview, tmp_path):
    (plugin := tmp_path / "backwards.py").write_text(BACKWARDS)
    with patch("featmix.tasks.classification.plots.save_sheet") as save:
        preview(*TINY, "--plugin", plugin, "aug=backwards")
    tiles = [tile for row in save.call_args.args[2] for tile in row]
    for partner, mix in zip(tiles[1::3], tiles[2::3], strict=True):
        np.testing.assert_allclose(mix.pixels, partner.pixels, atol=1e-6)
    ((title, _),) = preview("-m", *TINY, "--plugin", plugin, "aug=mixup,backwards")
    assert "backwards chooses other partners" in title and "mixup chooses" not in title


@pytest.mark.slow
def test_a_key_that_changes_the_inputs_repeats_them(preview):
    ((_, rows),) = preview(*TINY, "aug=mixup", "dataset.image_size=8,16")
    assert [len(tile.pixels) for tile in rows[0]] == [8] * 3 + [16] * 3
    assert all(row[0].caption == row[3].caption for row in rows)


@pytest.mark.slow
def test_runs_show_the_classic_map_on_shared_images_and_stay_untouched(preview, runs):
    def state():
        return {path: path.stat().st_mtime_ns for path in runs[0].parent.rglob("*")}

    before = state()
    (_, rows), (title, mixes) = preview(*runs)
    assert state() == before and "not trained" not in title and len(mixes[0]) == 2 * 3
    assert len(rows) == 8 and {len(row) for row in rows} == {3}
    for column, run in enumerate(runs, start=1):
        model, stored, maps = load_run(run), torch.load(run / "checkpoint.pt"), []
        pixels = np.stack([row[0].pixels for row in rows])
        images = torch.from_numpy((pixels - stored["mean"]) / stored["std"]).float().movedim(3, 1)
        network = next(part for part in model.modules() if hasattr(part, "forward_features"))
        head = [part for part in network.modules() if isinstance(part, torch.nn.Linear)][-1]
        with torch.no_grad():
            predicted = model(images).argmax(1)
            maps = F.conv2d(network.forward_features(images), head.weight[:, :, None, None])
        maps = F.interpolate(maps, images.shape[2:], mode="bilinear").numpy()
        for row, by_class, guess in zip(rows, maps, predicted, strict=True):
            heat = by_class[model.classes.index(row[0].caption)]
            heat = colormaps["turbo"]((heat - heat.min()) / np.ptp(heat))[..., :3]
            np.testing.assert_allclose(row[column].pixels, (row[0].pixels + heat) / 2, atol=0.03)
            assert row[column].caption.endswith(f" {model.classes[guess]}")
            assert ("right" in row[column].caption) == (model.classes[guess] == row[0].caption)


def test_a_vits_map_is_its_attention_times_the_gradient():
    torch.manual_seed(0)
    vit = timm.create_model("test_vit", img_size=(32, 48), num_classes=3).eval()
    images, seen, attention = torch.randn(2, 3, 32, 48), [], vit.blocks[-1].attn
    maps = token_maps(vit, images, torch.eye(3)[[1, 1]], vit)
    attention.fused_attn = False
    with attention.attn_drop.register_forward_hook(lambda *call: seen.append(call[2])):
        (gradient,) = torch.autograd.grad(vit(images)[:, 1].sum(), seen)
    expected = (seen[0] * gradient).relu().mean(1)[:, 0, 1:].view(2, 2, 3)
    assert expected.any() and (maps - expected).norm() < 1e-4 * expected.norm()


@pytest.mark.parametrize(
    ("typed", "named"),
    [
        ("seed=range(13)", "12"),
        ("aug=mixup,cutmx", "cutmix"),
        ("aug=mixup,cutmix aug.moex.p=1", "aug.moex.p"),
        ("--weights best", "--weights"),
        ("nowhere", "nowhere"),
        ("RUN aug=mixup", "aug=mixup"),
        ("RUN --weights ema", "train.ema_decay"),
        ("RUN dataset.image_size=4", "1 × 1 map"),
    ],
)
def test_bad_input_is_named_and_writes_nothing(tmp_path, runs, capsys, typed, named):
    arguments = typed.replace("RUN", str(runs[1])).split()
    assert main(["preview", *arguments, "-o", str(tmp_path / "p.png")]) == 1
    assert named in capsys.readouterr().err and not list(tmp_path.iterdir())
