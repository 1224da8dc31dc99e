"""Mining, Attribute Mix and Mix+ as a chain of runs, through `featmix train`."""

import csv
import json
import shutil
import signal
import subprocess
import sys
from unittest.mock import patch

import numpy as np
import pytest
import torch
from PIL import Image

from featmix.cli.main import main
from featmix.errors import FeatmixError
from featmix.methods.attribute_mix.head import Attributes
from featmix.methods.attribute_mix.plus import attribute_probabilities
from tests.methods.attribute_mix import drawn
from tests.running import at_call, command, folders, result, rows, same_weights, signalled, train
from tests.tiles import without_sheets

pytestmark = pytest.mark.slow

STEP = "featmix.training.trainer.Trainer.step"
PLUS = "aug.attribute_mix_plus"
STAGES = ("mining", "attribute_mix", "pool", "attribute_mix_plus")


@pytest.fixture
def no_plots():
    with without_sheets():
        yield


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    """Six training images: two steps an epoch, and eight steps of mining."""
    root = tmp_path_factory.mktemp("drawn")
    drawn.write_dataset(root, each=2)
    sizes = ("mining.epochs=2", "mining.batch_size=4", "train.batch_size=4")
    return (*drawn.settings(root), *sizes)


@pytest.fixture(scope="module")
def plus(base, tmp_path_factory):
    """A pool of four new drawings and an enlarged test image."""
    pool, generator = tmp_path_factory.mktemp("pool"), np.random.default_rng(1)
    (pool / "deeper").mkdir()
    for number, name in enumerate("abca"):
        drawn.drawing(name, generator)[0].save(pool / "deeper" / f"{number}.png")
    with Image.open(f"{base[1].partition('=')[2]}/test/b/0.png") as test_image:
        test_image.resize((50, 50)).save(pool / "copy.jpg")
    return ("aug=attribute_mix_plus", f"{PLUS}.pool={pool}", f"{PLUS}.keep=0.5")


@pytest.fixture(scope="module")
def unbroken(base, plus, tmp_path_factory):
    return train(tmp_path_factory.mktemp("unbroken"), *plus, base=base).parent


@pytest.fixture
def after_stages(unbroken, tmp_path):
    """A root in which all but the student have finished."""
    for label in STAGES[:3]:
        (folder,) = folders(unbroken, label)
        shutil.copytree(folder, tmp_path / folder.name)
    return tmp_path


def counts(root):
    return [len(folders(root, label)) for label in STAGES]


def arrays(root, label, name):
    (folder,) = folders(root, label)
    with np.load(folder / name) as stored:
        return dict(stored)


def pool_rows(student):
    with (student / "pool.csv").open(newline="") as file:
        return list(csv.DictReader(file))


@pytest.mark.usefixtures("no_plots")
def test_mining_finds_both_drawn_parts(tmp_path):
    parts = drawn.write_dataset(tmp_path / "data", each=24)
    train(
        tmp_path, "mining.epochs=8", "mining.batch_size=8", base=drawn.settings(tmp_path / "data")
    )
    stored = arrays(tmp_path, "mining", "masks.npz")
    assert (stored["masks"].shape, stored["masks"].dtype) == ((72, 32, 32), np.uint8)
    found = []
    for name, mask in zip(stored["files"], stored["masks"], strict=True):
        # A part is found if one mask covers a third of it; two masks by chance would be rare.
        covered = [[(mask[parts[name] == part] == j).mean() for part in (1, 2)] for j in (1, 2)]
        hit = np.array(covered) >= 1 / 3
        found.append(hit.diagonal().all() or hit[::-1].diagonal().all())
    assert np.mean(found) >= 0.8


def test_each_stage_has_its_folder_and_plots(unbroken):
    assert counts(unbroken) == [1, 1, 1, 1]
    mining, teacher, pool, student = (folders(unbroken, label)[0] for label in STAGES)
    plots = [{path.stem for path in each.glob("*.png")} for each in (mining, teacher, student)]
    of_masks = {"masks", "parts"}
    assert plots == [of_masks, of_masks | {"samples"}, of_masks | {"samples", "entropy", "pool"}]
    assert result(student)["provenance"]["identity"]["stages"] == {
        "mining": result(mining)["hash"],
        "teacher": result(teacher)["hash"],
        "pool": result(pool)["hash"],
    }
    assert result(student)["mining_epochs"] == 4
    assert result(student)["pool"].items() >= {"images": 5, "duplicates": 1, "kept": 2}.items()


def test_a_kill_in_every_stage_changes_nothing(tmp_path, base, plus, unbroken):
    arguments = command(tmp_path, *plus, "run.checkpoint_minutes=0", base=base)
    # Each start goes on from the kill before, and counts its calls afresh.
    for target, call, finished in [
        (STEP, 2, 0),
        ("featmix.methods.attribute_mix.mining.with_next_mask", 1, 0),
        (STEP, 2, 0),
        ("featmix.methods.attribute_mix.mining.write_arrays", 1, 0),
        (STEP, 2, 1),
        ("featmix.methods.attribute_mix.plus.with_next_mask", 2, 2),
        ("featmix.methods.attribute_mix.plus.write_arrays", 1, 2),
        (STEP, 2, 3),
    ]:
        assert signalled(arguments, target, call, signal.SIGKILL) == -9
        assert len(list(tmp_path.glob("*/result.json"))) == finished
    assert main(arguments) == 0
    for label in ("mining", "attribute_mix", "attribute_mix_plus"):
        (ours,), (whole,) = folders(tmp_path, label), folders(unbroken, label)
        assert same_weights(ours, whole)
        assert [row["loss"] for row in rows(ours)] == [row["loss"] for row in rows(whole)]
    for label, name in (("mining", "masks.npz"), ("pool", "pool.npz")):
        np.testing.assert_equal(arrays(tmp_path, label, name), arrays(unbroken, label, name))


@pytest.mark.usefixtures("no_plots")
def test_labelling_goes_on_in_the_middle_of_the_pool(after_stages, base, plus, unbroken, capsys):
    shutil.rmtree(*folders(after_stages, "pool"))
    arguments = command(after_stages, *plus, base=base)
    target = "featmix.methods.attribute_mix.plus.with_next_mask"
    with patch("featmix.tasks.classification.task.SMALL_IMAGE_BATCH", 1):
        with (
            at_call(target, 1, lambda: signal.raise_signal(signal.SIGTERM)),
            pytest.raises(SystemExit),
        ):
            main(arguments)
        assert "Saved after 4 images" in capsys.readouterr().out
        assert main(arguments) == 0
    ours, whole = (arrays(root, "pool", "pool.npz") for root in (after_stages, unbroken))
    assert np.allclose(ours["logits"], whole["logits"], atol=1e-5)
    assert (ours["masks"] == whole["masks"]).mean() > 0.99


@pytest.mark.usefixtures("no_plots")
def test_kept_pool_images_are_trained_on_and_dropped_ones_are_not(tmp_path, base, plus):
    passes, loss = [], Attributes.train_step

    def watched(self, net, batch, *rest):
        if self.pool_targets is not None:
            passes.append(zip(batch.images, self.targets(batch, 3), batch.masks, strict=True))
        return loss(self, net, batch, *rest)

    # Without shifts and flips an image is recognised by its pixels.
    still = (
        "dataset.padding=0",
        "dataset.flip=false",
        "dataset.mean=[0,0,0]",
        "dataset.std=[1,1,1]",
    )
    with patch.object(Attributes, "train_step", watched):
        student = train(tmp_path, *plus, *still, f"{PLUS}.temperature=2", base=base)
    stored, listed = arrays(tmp_path, "pool", "pool.npz"), pool_rows(student)
    seen = [sample for batch in passes[1:] for sample in batch]  # the first is the dry run
    assert len(seen) == result(student)["train_examples"] == 6 + 2
    assert [row["duplicate"] for row in listed] == ["1", "0", "0", "0", "0"]
    p = attribute_probabilities(stored["logits"], 2, 2)
    for number, row in enumerate(listed[1:], start=1):
        with Image.open(f"{plus[1].partition('=')[2]}/{row['file']}") as image:
            pixels = torch.tensor(np.asarray(image)).permute(2, 0, 1) / 255
        shown = [sample for sample in seen if torch.allclose(sample[0], pixels, atol=1e-5)]
        assert len(shown) == int(row["kept"])
        for _, target, mask in shown:
            assert np.allclose(target, p[number])
            assert mask.any() and np.array_equal(mask, stored["masks"][number])


@pytest.mark.usefixtures("no_plots")
def test_sweeps_repeat_only_the_stages_that_read_the_setting(after_stages, base, plus):
    sweep = (*plus[:2], "-m", f"{PLUS}.tau=50,60", f"{PLUS}.temperature=1,2")
    assert main(command(after_stages, *sweep, base=base)) == 0
    assert counts(after_stages) == [1, 1, 1, 4]
    sweep = ("-m", "aug.attribute_mix.alpha=2", "aug.attribute_mix.decay=none,cosine")
    assert main(command(after_stages, *sweep, "optim.lr=0.02", "train.epochs=2", base=base)) == 0
    assert counts(after_stages) == [1, 3, 1, 4]
    assert main(command(after_stages, "-m", "aug.attribute_mix.k=1,3", base=base)) == 0
    assert counts(after_stages) == [3, 5, 1, 4]


@pytest.mark.usefixtures("no_plots")
def test_an_empty_filter_stops_with_the_quantiles(after_stages, base, plus, capsys):
    assert main(command(after_stages, *plus[:2], f"{PLUS}.tau=0", base=base)) == 1
    assert "keeps none of the 5 pool images. Their entropy quantiles" in capsys.readouterr().err
    (student,) = folders(after_stages, "attribute_mix_plus")
    assert (student / "entropy.png").exists() and not (student / "checkpoint.pt").exists()


@pytest.mark.usefixtures("no_plots")
def test_the_head_trains_with_other_methods_and_without_mixing(after_stages, base, capsys):
    control = train(after_stages, "aug.attribute_mix.mix=false", base=base)
    stack = train(after_stages, "aug=[attribute_mix,mixup,cutmix,moex,label_smoothing]", base=base)
    assert result(control)["mixed_share"] == 0 < result(stack)["mixed_share"]
    assert len(folders(after_stages, "mining")) == 1
    capsys.readouterr()
    assert main(["eval", str(stack)]) == 0
    assert f'"loss": {result(stack)["last"]["loss"]}' in capsys.readouterr().out


@pytest.mark.usefixtures("no_plots")
def test_the_final_training_and_the_student_start_from_the_mined_weights(after_stages, base, plus):
    with at_call(STEP, 1, lambda: 1 / 0), pytest.raises(ZeroDivisionError):
        main(command(after_stages, *plus, base=base))
    with at_call(STEP, 1, lambda: 1 / 0), pytest.raises(ZeroDivisionError):
        main(command(after_stages, "aug.attribute_mix.alpha=3", base=base))
    started = [path.parent for path in after_stages.glob("*/error.txt")]
    assert len(started) == 2
    assert all(same_weights(each, *folders(after_stages, "mining")) for each in started)


def test_parallel_jobs_mine_once(tmp_path, base):
    sweep = (
        "-m",
        "hydra/launcher=joblib",
        "hydra.launcher.n_jobs=2",
        "aug.attribute_mix.alpha=1,2",
    )
    done = subprocess.run(
        [sys.executable, "-m", "featmix", *command(tmp_path, *sweep, base=base)],
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert counts(tmp_path) == [1, 2, 0, 0]
    assert done.stdout.count("epoch 4/4") == 1


def test_preview_draws_the_masks_and_the_pool(after_stages, base, plus):
    arguments = command(after_stages, *plus, base=base)[1:]
    assert main(["preview", *arguments, "-o", str(after_stages / "p.png")]) == 0
    names = {path.name for path in after_stages.glob("*.png")}
    assert names == {"p.png", "p-masks.png", "p-parts.png", "p-entropy.png", "p-pool.png"}
    assert counts(after_stages) == [1, 1, 1, 0]


@pytest.mark.parametrize(
    ("pool", "words"), [("nowhere", "is not a folder"), ("", "There are no images")]
)
def test_a_bad_pool_is_refused_before_mining(tmp_path, base, plus, capsys, pool, words):
    assert main(command(tmp_path / "runs", plus[0], f"{PLUS}.pool={tmp_path / pool}", base=base))
    assert words in capsys.readouterr().err
    assert not (tmp_path / "runs").exists()


def test_a_damaged_pool_image_is_found_before_mining(tmp_path, base, plus, capsys):
    pool = shutil.copytree(plus[1].partition("=")[2], tmp_path / "pool")
    for name in ("1.png", "3.png"):
        (pool / "deeper" / name).write_bytes((pool / "deeper" / name).read_bytes()[:99])
    arguments = command(tmp_path / "runs", plus[0], f"{PLUS}.pool={pool}", base=base)
    assert main(arguments) == 1
    assert "1.png" in capsys.readouterr().err and not (tmp_path / "runs").exists()
    (pool / "empty.jpg").touch()
    assert main(["data", "check", *arguments[1:]]) == 1
    listed = capsys.readouterr().out
    assert all(text in listed for text in ("Pool images: 6", "1.png", "3.png", "empty.jpg"))


@pytest.mark.usefixtures("no_plots")
def test_fresh_redoes_a_stage_only_from_where_other_code_made_one(after_stages, base, plus):
    def replaced():
        return sorted(path.name.split("-")[2] for path in after_stages.glob(".replaced/*"))

    train(after_stages, *plus, "run.fresh=true", base=base)
    assert replaced() == []
    (teacher,) = folders(after_stages, "attribute_mix")
    stored = result(teacher)
    stored["provenance"]["source"] = "other"
    (teacher / "result.json").write_text(json.dumps(stored))
    train(after_stages, *plus, "run.fresh=true", base=base)
    assert replaced() == ["attribute_mix", "attribute_mix_plus", "pool"]


@pytest.mark.usefixtures("no_plots")
def test_mining_is_its_own_run(tmp_path, base, capsys):
    """Neither the job that came first, nor annotations, nor the final training's draws reach it."""
    crops, loader = [], Attributes.build_loader

    def watched(self, images, view, masks=None):
        crops.extend([self.data_seed] * (view == "train"))
        return loader(self, images, view, masks)

    unreadable = patch(
        "featmix.methods.attribute_mix.mask_report.annotations", side_effect=FeatmixError("x")
    )
    with unreadable, patch.object(Attributes, "build_loader", watched):
        train(tmp_path, "aug=[attribute_mix,selfnorm]", base=base)
    assert crops[0] != crops[-1] == 0
    (mining,) = folders(tmp_path, "mining")
    assert "without annotations" in capsys.readouterr().err
    assert main(["eval", str(mining)]) == 0
    assert json.loads(capsys.readouterr().out)["loss"] == result(mining)["last"]["loss"]
    assert main(command(tmp_path, "mining.lr=1e30", "mining.accumulation=2", base=base)) == 1
    assert "Lower mining.lr" in capsys.readouterr().err


@pytest.mark.gpu
def test_the_chain_runs_on_a_gpu(tmp_path, base, plus):
    student = train(tmp_path, *plus, "runtime.device=cuda", "runtime.workers=2", base=base)
    assert result(student)["pool"]["kept"] == 2
    assert arrays(tmp_path, "mining", "masks.npz")["masks"].max() == 2


def test_running_out_of_memory_in_pool_labelling_is_explained(after_stages, base, plus, capsys):
    shutil.rmtree(*folders(after_stages, "pool"))
    with patch(
        "featmix.methods.attribute_mix.plus.with_next_mask",
        side_effect=torch.OutOfMemoryError,
    ):
        assert main(command(after_stages, *plus, base=base)) == 1
    assert "ran out of memory while labelling the pool" in capsys.readouterr().err
    assert (folders(after_stages, "pool")[0] / "pool-unfinished.npz").exists()


@pytest.mark.usefixtures("no_plots")
def test_edited_masks_make_another_run(after_stages, base):
    (first,), (mining,) = folders(after_stages, "attribute_mix"), folders(after_stages, "mining")
    arrays = dict(np.load(mining / "masks.npz"))
    np.savez(mining / "masks.npz", **arrays)  # saved again, and the same
    assert train(after_stages, "aug=attribute_mix", base=base) and counts(after_stages)[1] == 1
    np.savez(mining / "masks.npz", **arrays | {"masks": arrays["masks"][:, ::-1]})
    second = train(after_stages, "aug=attribute_mix", base=base)
    assert second != first and not same_weights(first, second)
    assert main(["report", str(after_stages), "--out", str(after_stages / ".out")]) == 0
    assert "Made with an edited masks.npz." in (after_stages / ".out/table.csv").read_text("utf-8")
