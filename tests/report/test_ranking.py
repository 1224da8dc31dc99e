"""Rankings on validation data, and the comparison that is built on them."""

import json
import shlex
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
from PIL import Image
from scipy.stats import ttest_rel

from featmix.cli.main import main
from featmix.report.plan import Cost
from tests.data import copies
from tests.report.made_up import make_runs, read_csv, record, reproduce

NONE = [20, 22, 21, 23, 19]


@pytest.fixture(autouse=True)
def no_plots():
    with patch("featmix.report.render.draw_plots", return_value=[]):
        yield


def make_rows(root, samples=1000, **rows):
    """Test errors and F1 order the rows and the seeds the other way round."""
    for aug, errors in rows.items():
        overrides = f"aug={aug} dataset.val_fraction=0.1"
        folders = make_runs(root, overrides, errors, val_examples=samples)
        for folder, error in zip(folders, errors, strict=True):
            scores = {"val__macro_f1": [error], "test__macro_f1": [50 - error]}
            record(folder, val__top1_error=[error], test__top1_error=[50 - error], **scores)
            folder.checkpoint.touch()


def choice(capsys):
    text, command = capsys.readouterr().out.split("\nBest of ")[1].split("\n\n")[:2]
    return " ".join(text.split()), shlex.split(command)


@pytest.mark.parametrize(
    ("options", "order", "seed"),
    [
        ([], ["aug=mixup", "aug=none"], 3),
        (["--split", "test"], ["aug=mixup", "aug=none"], 3),
        (["--metric", "macro_f1"], ["aug=none", "aug=mixup"], 3),
    ],
)
def test_validation_chooses_the_row_and_the_run(tmp_path, capsys, options, order, seed):
    make_rows(root := tmp_path / "my runs", none=NONE, mixup=[12, 13, 12, 11, 12])
    assert main(["report", str(root), "--rank", *options]) == 0
    text, (*program, run, flag) = choice(capsys)
    lines = [(line["row"], line["split"]) for line in read_csv(root / "report")]
    assert lines == [(row, split) for row in order for split in ("val", "test")]
    assert f": {order[0]}, with" in text and "clearly better than every other" in text
    assert (program, flag) == (["featmix", "export"], "--onnx")
    recipe = json.loads(Path(run, "result.json").read_bytes())["provenance"]["identity"]["recipe"]
    assert (recipe["seed"], "mixup" in recipe["aug"]) == (seed, order[0] == "aug=mixup")


def test_a_lead_must_allow_for_the_number_of_rows(tmp_path, capsys):
    mixup = np.subtract(NONE, [1, 2, 3, 4, 5]).tolist()
    assert 0.05 / 6 < ttest_rel(mixup, NONE).pvalue < 0.05
    make_rows(tmp_path, none=NONE, mixup=mixup)
    assert main(["report", str(tmp_path), "--rank"]) == 0
    assert "clearly better than every other" in choice(capsys)[0]
    make_rows(tmp_path, cutmix=[40, 41, 42, 40, 41], moex=NONE)
    assert main(["report", str(tmp_path), "--rank"]) == 0
    text = choice(capsys)[0]
    assert "than aug=cutmix. Its lead over aug=none and aug=moex is within the noise." in text


@pytest.mark.parametrize(
    ("samples", "mixup", "words"),
    [
        (100, [error - 1 for error in NONE], "within the noise"),  # one image, in every seed
        (1000, [error - 1 for error in NONE], "clearly better than every"),
        (1000, NONE, "aug=none, with 21.00. The differences are within the noise"),
        (1000, [1, 3], "fewer than 3 seeds"),
    ],
)
def test_few_samples_or_seeds_prove_nothing(tmp_path, capsys, samples, mixup, words):
    make_rows(tmp_path, samples, none=NONE, mixup=mixup)
    assert main(["report", str(tmp_path), "--rank"]) == 0
    assert words in choice(capsys)[0]


def test_no_ranking_goes_by_the_test_split(tmp_path, capsys):
    for aug in ("none", "mixup"):
        make_runs(tmp_path, f"aug={aug}", NONE)
    assert main(["report", str(tmp_path), "--rank"]) != 0
    assert "dataset.val_fraction" in capsys.readouterr().err
    assert main(["report", str(tmp_path), "--rank", "--metric", "test/top1_error"]) != 0
    assert "validation" in capsys.readouterr().err


def test_missing_runs_and_weights_are_told(tmp_path, capsys):
    make_rows(tmp_path / "runs", none=NONE, mixup=[1, 2, 3])
    for checkpoint in tmp_path.glob("runs/*/checkpoint.pt"):
        checkpoint.unlink()
    table = "rank: true\nseeds: [0, 1, 2, 3]\nrows: {A: aug=none, B: aug=mixup}"
    assert reproduce(tmp_path, table, "--no-train") == 0
    text, overrides = choice(capsys)
    assert "Some runs are missing" in text and "weights are not here" in text
    assert {"aug=mixup", "dataset.val_fraction=0.1"} <= set(overrides)


def test_the_comparison_needs_a_dataset(tmp_path, capsys):
    assert main(["reproduce", "compare/methods", f"run.root='{tmp_path}'"]) != 0
    assert "dataset=folder dataset.root=" in capsys.readouterr().err
    assert not any(tmp_path.iterdir())


@pytest.mark.slow
@pytest.mark.parametrize("has_val", [False, True])
def test_the_comparison_validates_on_own_or_held_out_images(tmp_path, capsys, has_val):
    rng = np.random.default_rng(0)
    for split, count in {"train": 20, "test": 3, "val": 4 * has_val}.items():
        for label in "ab":
            for number in range(count):
                (folder := tmp_path / "pets" / split / label).mkdir(parents=True, exist_ok=True)
                Image.fromarray(rng.integers(256, size=(8, 8, 3), dtype=np.uint8)).save(
                    folder / f"{number}.png"
                )
    command = ["reproduce", "compare/methods", "--where", "aug=none,mixup", "seed=0"]
    command += ["dataset=folder", f"dataset.root='{tmp_path / 'pets'}'", "dataset.image_size=8"]
    command += ["backbone=resnet20", "backbone.depth=8", "train.epochs=1"]
    assert main([*command, f"run.root='{tmp_path / 'runs'}'"]) == 0
    result = json.loads(Path(choice(capsys)[1][2], "result.json").read_bytes())
    train, val, test = (result[f"{split}_examples"] for split in ("train", "val", "test"))
    assert (train + val, test) == (48 if has_val else 40, 6) and val > 0
    assert result["seconds"] == pytest.approx(train / result["train_images_per_second"])
    lines = read_csv(tmp_path / "runs/tables/compare/methods")
    assert len(lines) >= 4 and not any("Reduced" in line["notes"] for line in lines)


def test_a_plan_describes_the_folder_once(tmp_path, capsys):
    copies.class_folders(tmp_path / "pets", ["cat", "dog"], each=12)
    command = ["reproduce", "compare/methods", "--plan", f"run.root='{tmp_path / 'runs'}'"]
    command += ["dataset=folder", f"dataset.root='{tmp_path / 'pets'}'", "dataset.image_size=8"]
    with patch("featmix.report.plan.measure", return_value=Cost(1, 1, 2**20, 2**30)):
        assert main([*command, "backbone=resnet20", "backbone.depth=8"]) == 0
    assert capsys.readouterr().out.count("CLASS/, split into") == 1
