"""No network is scored on what it was trained on."""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from featmix.cli.main import main
from featmix.data.dataset import Dataset
from featmix.data.images import ArrayImages, TorchImages
from featmix.data.splits import group_ids, hold_out, without_seen
from featmix.errors import FeatmixError
from tests import running
from tests.data import copies
from tests.pins.measure import FOLDER, draw_images
from tests.running import result


def made_up(generator, count):
    """With copies, and for some seeds with groups, which the copies may tie together."""
    originals = generator.integers(256, size=(3 * count, 2, 2, 3), dtype=np.uint8)
    chosen = generator.integers(len(originals), size=count)
    samples = ArrayImages(originals[chosen], chosen % 3)
    is_grouped = generator.random(count) < generator.choice([0, 0.5, 1])
    names = np.where(is_grouped, generator.integers(count // 2, size=count).astype(str), "")
    samples.groups = group_ids(names)
    return samples


def assert_apart(one, other):
    assert not set(one.digests()) & set(other.digests())
    assert not set(one.groups) & set(other.groups) - {0}


@pytest.mark.parametrize("seed", range(25))
def test_no_content_or_group_is_on_both_sides_of_a_drawn_split(seed):
    generator = np.random.default_rng(seed)
    samples = made_up(generator, generator.integers(12, 300))
    train, test = hold_out(samples, generator.uniform(0.05, 0.6), "test_fraction", True)
    assert sorted([*train.numbers, *test.numbers]) == list(range(len(samples)))
    assert set(train.labels) == set(samples.labels)
    assert_apart(train, test)


@pytest.mark.parametrize("seed", range(25))
def test_added_or_reordered_files_move_nothing_into_the_test_set(seed):
    generator = np.random.default_rng(seed)
    samples = made_up(generator, 300)
    earlier = samples.subset(generator.permutation(300)[: generator.integers(90, 301)])
    trained, _ = hold_out(earlier, 0.2, "test_fraction", True)
    _, test = hold_out(samples, 0.2, "test_fraction", True)
    assert not set(trained.numbers) & set(test.numbers)


def test_the_two_fractions_are_drawn_independently():
    pixels = np.random.default_rng(0).integers(256, size=(20_000, 2, 2, 3), dtype=np.uint8)
    rest, test = hold_out(ArrayImages(pixels, np.arange(20_000) % 4), 0.2, "test_fraction", True)
    _, val = hold_out(rest, 0.1, "val_fraction", True)
    assert np.bincount(test.labels) == pytest.approx([1000] * 4, rel=0.1)
    assert np.bincount(val.labels) == pytest.approx([400] * 4, rel=0.15)


@pytest.mark.parametrize("seed", range(25))
def test_given_splits_lose_what_an_earlier_one_or_the_record_holds(seed):
    samples = made_up(np.random.default_rng(seed), 400)
    before, train, val, test = map(samples.subset, np.split(np.arange(400), [10, 50, 100]))
    dataset = Dataset(name="", classes=[], train=train, val=val, test=test)
    scored = without_seen(dataset, before.digests())
    assert scored.train is train
    for one, other in [(train, scored.val), (train, scored.test), (scored.val, scored.test)]:
        assert_apart(one, other)
    assert not set(before.digests()) & {*scored.val.digests(), *scored.test.digests()}
    assert scored.left_out["test"] == len(test) - len(scored.test)
    unrelated = (test.groups == 0) & ~np.isin(
        test.digests(), np.delete(samples.digests(), test.numbers)
    )
    alone = unrelated & ~np.isin(test.digests(), test.digests()[test.groups != 0])
    assert set(test.numbers[alone]) <= set(scored.test.numbers)


def train(root, images, *overrides):
    return running.train(root, f"dataset.root='{images}'", *overrides, base=FOLDER)


def scored_files(run, out, *arguments):
    assert main(["eval", str(run), "--out", str(out), *arguments]) == 0
    (path,) = out.rglob("predictions.csv")
    with path.open(encoding="utf-8") as file:
        return {"/".join(Path(row["file"]).parts[-2:]) for row in csv.DictReader(file)}


@pytest.mark.slow
def test_copies_of_training_images_are_not_scored_in_any_format(tmp_path, capsys):
    images = draw_images(tmp_path / "images", {"train": 8, "test": 3})
    shutil.copy(images / "train/dark/0.bmp", images / "test/light/copy.bmp")
    with Image.open(images / "train/dark/1.bmp") as image:
        image.convert("RGBA").save(images / "test/dark/resaved.png")
    assert main(["data", "check", "dataset=folder", f"dataset.root='{images}'"]) == 0
    assert "2 of the 8 test images" in capsys.readouterr().out
    run = train(tmp_path / "runs", images)
    assert "2 of the 8 test images" in capsys.readouterr().err
    counts = [result(run)[key] for key in ("train_examples", "test_examples", "left_out")]
    assert counts == [16, 6, {"test": 2}]
    assert len(scored_files(run, tmp_path / "own")) == 6
    assert len(scored_files(run, tmp_path / "more", "--test-set", f"more={images / 'test'}")) == 6
    assert json.loads((tmp_path / "more/more/scores.json").read_bytes())["left_out"] == 2


def test_a_test_split_that_is_the_training_split_is_refused(tmp_path, capsys):
    images = draw_images(tmp_path / "images", {"train": 8})
    (images / "test").symlink_to("train")
    assert main(running.command(tmp_path, f"dataset.root='{images}'", base=FOLDER)) == 1
    assert "dark/0.bmp" in capsys.readouterr().err


@pytest.fixture(scope="module")
def first_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("first_run")
    images = draw_images(folder / "first", {"train": 4, "test": 2})
    return images, train(folder / "runs", images)


@pytest.mark.slow
@pytest.mark.parametrize("start", ["run", "checkpoint", "export"])
def test_the_record_follows_the_weights_through_later_runs(tmp_path, first_run, start):
    first, run = first_run
    weights = run
    if start == "checkpoint":
        weights = shutil.copy(run / "checkpoint.pt", tmp_path / "weights.pt")
    elif start == "export":
        weights = tmp_path / "export"
        assert main(["export", str(run), "--out", str(weights)]) == 0
    other = copies.class_folders(tmp_path / "other/train", ["dark", "light"], each=4).parent
    shutil.copytree(first / "test", other / "test")
    shutil.copy(first / "train/dark/0.bmp", other / "test/dark/seen.bmp")
    start = [f"dataset.root='{other}'", f"backbone.weights='{weights}'"]
    base = [line for line in FOLDER if "pretrained" not in line]
    second = running.train(tmp_path / "b", *start, base=base)
    assert result(second)["left_out"] == {"test": 1}
    assert len(torch.load(second / "checkpoint.pt")["seen"]) == 16
    assert "dark/seen.bmp" not in scored_files(second, tmp_path / "scores")
    assert len(scored_files(second, tmp_path / "first-scores", f"dataset.root='{first}'")) == 4


@pytest.mark.slow
def test_another_fraction_scores_nothing_that_the_run_has_seen(tmp_path):
    images = draw_images(tmp_path / "images", {"": 20})
    run = train(tmp_path / "runs", images)
    tested = scored_files(run, tmp_path / "before")
    Image.new("RGB", (8, 8), "grey").save(images / "dark/00.bmp")
    assert scored_files(run, tmp_path / "after") - {"dark/00.bmp"} == tested
    assert scored_files(run, tmp_path / "all", "dataset.test_fraction=1") == {
        *tested,
        "dark/00.bmp",
    }


def test_a_published_set_keeps_its_few_duplicates_and_no_more():
    pixels = np.random.default_rng(0).integers(256, size=(200, 2, 2, 3), dtype=np.uint8)
    samples = ArrayImages(pixels, np.zeros(200))
    for shared, scored in [(5, 100), (6, 94)]:
        train, test = samples.subset(np.arange(100 + shared)), samples.subset(np.arange(100, 200))
        published = copies.opened("digits", "unused").tolerated_overlap
        dataset = Dataset(name="", classes=[], train=train, test=test, tolerated_overlap=published)
        assert len(without_seen(dataset).test) == scored


def test_a_set_whose_classes_are_all_one_group_is_refused():
    samples = ArrayImages(np.arange(48, dtype=np.uint8).reshape(4, 2, 2, 3), np.arange(4) % 2)
    samples.groups = group_ids("aaaa")
    with pytest.raises(FeatmixError, match=r"dataset\.val_fraction"):
        hold_out(samples, 0.5, "val_fraction", True)


@pytest.mark.parametrize(
    "start", ["export", "runs/folder-pyramidnet11-attribute_mix-s0-245ace4bc2"]
)
def test_weights_without_a_record_are_not_scored_on_a_redrawn_split(tmp_path, capsys, start):
    archive = Path(__file__).parents[1] / "pins/release-0.1.0.tar.gz"
    shutil.unpack_archive(archive, tmp_path, filter="data")
    network = ["backbone=pyramidnet110", "backbone.depth=11", "backbone.alpha=0", "train.epochs=1"]
    network += [f"backbone.weights='{tmp_path / start}'", "dataset.val_fraction=0.25"]
    base = [line for line in FOLDER if "pretrained" not in line]

    def status(images, *overrides):
        overrides = (f"dataset.root='{images}'", *network, *overrides)
        return main(running.command(tmp_path / "next", *overrides, base=base))

    moved = shutil.copytree(tmp_path / "images", tmp_path / "moved")
    assert status(moved) == 1
    assert "dataset.split_by=position" in capsys.readouterr().err
    assert status(moved, "dataset.split_by=position") == 0
    assert status(copies.class_folders(tmp_path / "other/images", ["fox", "hen"], each=12)) == 0


def test_every_image_of_a_torch_dataset_is_known_at_each_start():
    pixels = np.random.default_rng(0).integers(256, size=(600, 2, 2, 3), dtype=np.uint8)

    def opened():
        train, test = (TorchImages([(one, 0) for one in part], "") for part in np.split(pixels, 2))
        return Dataset(name="", classes=[], train=train, test=test)

    before = opened()
    contents = before.contents()
    pixels[301] = pixels[7]  # The fingerprint samples other images.
    assert opened().contents()["test"] != contents["test"]
    assert without_seen(opened()).left_out == {"test": 1}
