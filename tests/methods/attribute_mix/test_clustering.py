"""mining.method=cluster, with a ViT whose tokens are its patches' colours."""

import json
import shutil
import signal
from unittest.mock import patch

import numpy as np
import pytest
import safetensors.torch
import timm
import torch
from PIL import Image

from featmix.cli.main import main
from featmix.config.compose import config_from
from featmix.errors import FeatmixError
from featmix.methods.attribute_mix.clustering import Clusters, PatchTokens
from featmix.methods.attribute_mix.masks import MiningSettings, file_names
from featmix.training.prepare import build_trainer, prepare_run
from featmix.training.run import run_stage
from featmix.training.runtime import Runtime
from tests.data import copies
from tests.methods.attribute_mix import drawn
from tests.report.made_up import inferred_table
from tests.running import at_call, command, folders, on_ranks, result, train
from tests.tiles import without_sheets

TOKENS = "featmix.methods.attribute_mix.clustering.PatchTokens.__call__"


def write_vit(folder, seed=0):
    """Its one block adds nothing, so a token is a random projection of its patch's mean colour."""
    arguments = {"patch_size": 4, "embed_dim": 12, "depth": 1, "num_heads": 1, "img_size": 32}
    torch.manual_seed(seed)
    vit = timm.create_model("vit_tiny_patch16_224", num_classes=0, **arguments)
    state = {name: torch.zeros_like(tensor) for name, tensor in vit.state_dict().items()}
    state["patch_embed.proj.weight"] += torch.randn(12, 3, 1, 1) / 16
    state["patch_embed.proj.bias"] += torch.randn(12)
    state["norm.weight"] += 1
    folder.mkdir(exist_ok=True)
    safetensors.torch.save_file(state, folder / "model.safetensors")
    stored = {"num_classes": 0, "mean": [0.5] * 3, "std": [0.5] * 3}
    config = {"architecture": "vit_tiny_patch16_224", "num_classes": 0, "pretrained_cfg": stored}
    (folder / "config.json").write_text(json.dumps(config | {"model_args": arguments}))
    return f"mining.model=local-dir:{folder}"


def write_figures(folder, count, generator):
    """A red head on a blue body, away from the border. Returns each file's true mask."""
    folder.mkdir(parents=True)
    truth = {}
    for number in range(count):
        top, left = 4 * generator.integers(1, 4, 2)
        mask = np.zeros((32, 32), np.uint8)
        mask[top : top + 8, left : left + 12], mask[top + 8 : top + 16, left : left + 12] = 1, 2
        colours = np.array([[128, 128, 128], [220, 30, 30], [30, 30, 220]], np.uint8)
        pixels = colours[mask]
        pixels[0, 0] += generator.integers(9, size=3, dtype=np.uint8)  # It is no copy of another.
        Image.fromarray(pixels).save(folder / f"{number}.png")
        truth[f"{number}.png"] = mask
    return truth


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """The settings, and the true masks of the 36 training images: three batches."""
    root, generator, truth = tmp_path_factory.mktemp("figures"), np.random.default_rng(0), {}
    for name in "ab":
        # Any figure would be a crop of those in a pool.
        copies.write_image(root / "test" / name / "0.png", size=(32, 32))
        masks = write_figures(root / "train" / name, 18, generator)
        truth |= {f"{name}/{file}": mask for file, mask in masks.items()}
    kept = [each for each in drawn.settings(root) if not each.startswith("mining.")]
    vit = write_vit(tmp_path_factory.mktemp("vit"))
    return (*kept, "mining.method=cluster", vit, "mining.image_size=32"), truth


@pytest.fixture(scope="module", autouse=True)
def no_plots():
    with without_sheets():
        yield


@pytest.fixture(scope="module")
def finished(data, tmp_path_factory):
    return train(tmp_path_factory.mktemp("finished"), base=data[0])


def stored(root, label="mining", name="masks.npz"):
    (folder,) = folders(root, label)
    with np.load(folder / name) as arrays:
        return dict(zip(arrays["files"], arrays["masks"], strict=True))


def agreement(masks, truth):
    """The least, over the images; bilinear resizing rounds a part's corners."""
    return min((masks[name] == truth[name]).mean() for name in truth)


def prepared(root, data, *overrides):
    return prepare_run(config_from(command(root, *overrides, base=data[0])[1:]))


@pytest.mark.slow
def test_parts_are_found_and_numbered_from_the_top(finished, data):
    assert agreement(stored(finished.parent), data[1]) > 0.98
    assert "mining_epochs" not in result(finished)
    (mining,) = folders(finished.parent, "mining")
    assert {path.name for path in mining.glob("*.npz")} == {"masks.npz", "clusters.npz"}
    assert result(mining)["masks"]["area"] == pytest.approx([9.4, 9.4], abs=0.5)


def test_the_student_starts_from_the_backbones_weights(finished, data):
    run = prepared(finished.parent, data)
    start, backbone = (
        run.context.start.model.state_dict(),
        build_trainer(run.context, run.needs).net.model.backbone,
    )
    assert all(torch.equal(start[name], each) for name, each in backbone.state_dict().items())


def test_clusters_follow_parts_and_not_species():
    """Each image's own direction is thrice as long as that of a part."""
    axes = torch.eye(8)
    tokens = 3 * axes[2:, None, None].repeat(1, 4, 4, 1)
    tokens[:, :1] += axes[0]
    tokens[:, 1:] += axes[1]
    masks = Clusters.fit(tokens, 2, has_background=False).masks(tokens, 4)
    assert (masks == torch.tensor([1, 2, 2, 2])[:, None]).all()
    with pytest.raises(FeatmixError, match="fewer than 200 different patches"):
        Clusters.fit(tokens, 200, has_background=False)


def test_a_foreground_that_many_images_lack_is_none():
    tokens = torch.zeros(10, 5, 5, 2)
    tokens[1:, 1, 2, 0] = tokens[1:, 2, 2, 1] = 1
    assert Clusters.fit(tokens, 2, has_background=True).masks(tokens, 5).count_nonzero() == 18
    tokens[1] = 0
    with pytest.raises(FeatmixError, match="no foreground in 2 of 10"):
        Clusters.fit(tokens, 2, has_background=True)


@pytest.mark.slow
def test_the_stage_has_in_its_hash_what_it_reads_and_no_more(tmp_path, data):
    vit = write_vit(tmp_path / "vit")

    def stage(*overrides):
        job = prepared(tmp_path, data, vit, *overrides).needs["mining"]
        return job.folder.path, job.contents

    first = stage()
    unread = ("seed=1", "backbone.depth=14", "dataset.test_size=2", "dataset.flip=false")
    assert stage(*unread, "train.epochs=3", "aug=[attribute_mix,moex]") == first
    read = ("aug.attribute_mix.k=3", "mining.image_size=64", "mining.foreground=all")
    others = [stage(each)[0] for each in (*read, "dataset.train_size=8", "dataset.image_size=16")]
    write_vit(tmp_path / "vit", seed=1)
    assert len({first[0], *others, stage()[0]}) == 7


@pytest.mark.slow
def test_a_stopped_stage_goes_on_where_it_was(tmp_path, data, finished):
    arguments = command(tmp_path, base=data[0])
    # Three batches fit the clusters, and three more get their masks.
    with at_call(TOKENS, 5, lambda: signal.raise_signal(signal.SIGTERM)), pytest.raises(SystemExit):
        main(arguments)
    with patch(TOKENS, autospec=True, side_effect=PatchTokens.__call__) as tokens:
        assert main(arguments) == 0
    assert [len(call.args[1]) for call in tokens.call_args_list] == [4]
    np.testing.assert_equal(stored(tmp_path), stored(finished.parent))


def test_only_a_sample_is_held_for_fitting(tmp_path, data):
    with (
        patch("featmix.methods.attribute_mix.clustering.FITTED_IMAGES", 5),
        patch.object(Clusters, "fit", wraps=Clusters.fit) as fit,
    ):
        run_stage(prepared(tmp_path, data).needs["mining"], "test")
    assert len(fit.call_args.args[0]) == 5
    assert agreement(stored(tmp_path), data[1]) > 0.98


@pytest.mark.slow
def test_two_ranks_give_the_same_masks(tmp_path, data, finished):
    assert on_ranks(2, command(tmp_path, base=data[0])) == [0, 0]
    assert folders(tmp_path, "mining")[0].name == folders(finished.parent, "mining")[0].name
    np.testing.assert_equal(stored(tmp_path), stored(finished.parent))


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_pool_gets_the_same_parts(tmp_path, data, device):
    truth = write_figures(tmp_path / "pool", 5, np.random.default_rng(1))
    plus = (f"aug.attribute_mix_plus.pool={tmp_path / 'pool'}", "aug.attribute_mix_plus.keep=1")
    train(tmp_path, "aug=attribute_mix_plus", *plus, f"runtime.device={device}", base=data[0])
    assert agreement(stored(tmp_path), data[1]) > 0.98
    assert agreement(stored(tmp_path, "pool", "pool.npz"), truth) > 0.98


@pytest.mark.slow
def test_no_foreground_is_an_error_with_a_way_out(tmp_path, data, capsys):
    shutil.copytree(data[0][1].partition("=")[2], tmp_path / "data")
    for path in (tmp_path / "data" / "train").rglob("*.png"):
        halves = Image.new("RGB", (32, 32), "red")
        halves.paste("blue", (0, 16, 32, 32))
        halves.save(path)
    root = f"dataset.root={tmp_path / 'data'}"
    assert main(command(tmp_path / "inner", root, base=data[0])) == 1
    assert "no foreground in 36 of 36 images" in capsys.readouterr().err
    assert not list(tmp_path.glob("inner/*/*.npz"))
    run_stage(
        prepared(tmp_path / "all", data, root, "mining.foreground=all").needs["mining"], "test"
    )
    assert (stored(tmp_path / "all")["a/0.png"] == np.repeat([1, 2], 16)[:, None]).all()


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("mining.image_size=30", "4-pixel patches"),
        ("mining.image_size=8", "at least 12"),
        ("mining.model=resnet18", "cannot be loaded as a pretrained ViT"),
        ("mining.model=no_such_vit", "cannot be loaded as a pretrained ViT"),
        ("mining.epochs=2", "it needs mining.method=erase"),
    ],
)
def test_bad_settings_are_refused_before_any_work(tmp_path, data, capsys, override, message):
    assert main(command(tmp_path, override, base=data[0])) == 1
    assert message in capsys.readouterr().err
    assert not folders(tmp_path)


def test_a_run_is_scored_without_its_stage_and_the_extra_model(tmp_path, finished):
    alone = shutil.copytree(finished, tmp_path / finished.name)
    with patch("featmix.methods.attribute_mix.mining.load_vit", side_effect=AssertionError):
        assert main(["eval", str(alone), "runtime.device=cpu"]) == 0
    scores = json.loads((alone / "scores" / "test" / "scores.json").read_text())["metrics"]
    assert scores["loss"] == result(finished)["last"]["loss"]


def test_validation_images_take_no_part(tmp_path, data):
    run = prepared(tmp_path, data, "dataset.val_fraction=0.25", "dataset.split_by=position")
    with patch(TOKENS, autospec=True, side_effect=PatchTokens.__call__) as tokens:
        run_stage(run.needs["mining"], "test")
    # Each of the other 27 is seen once to fit the clusters, and once for its mask.
    assert sum(len(call.args[1]) for call in tokens.call_args_list) == 2 * 27
    assert stored(tmp_path).keys() == data[1].keys() - {*file_names(run.context.dataset.val)}


def test_tables_mark_the_extra_model(finished):
    table = inferred_table(finished.parent)
    assert [tag for tag, _ in table.cells[0].remarks] == ["extra model"]


def test_the_default_model_gives_a_grid_of_tokens_without_its_registers():
    runtime = Runtime(torch.device("cpu"), "float32", workers=0, deterministic=False)
    try:
        tokens = PatchTokens(MiningSettings(image_size=42), runtime)
    except FeatmixError as error:
        pytest.skip(f"needs to download DINOv2: {error}")
    images = torch.randn(2, 3, 42, 42)
    patches = tokens.vit.forward_features(images)[:, 5:]
    torch.testing.assert_close(tokens(images), patches.unflatten(1, (3, 3)), atol=1e-4, rtol=0)
