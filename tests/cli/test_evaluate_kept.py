"""Scoring many runs, and the scores that they keep."""

import errno
import json
import shutil

import pytest
import torch
from PIL import Image

from featmix.cli.main import main
from featmix.runs.scores import scores_name
from tests.data.copies import class_folders, write_image
from tests.running import at_call, result, train, weights
from tests.scoring import evaluate, kept, kept_names, refusal, skip_plots, table

pytestmark = pytest.mark.slow

SETTINGS = ("dataset.val_fraction=0.2", "train.ema_decay=0.5")


@pytest.fixture(autouse=True)
def _no_plots(monkeypatch):
    skip_plots(monkeypatch)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    root = tmp_path_factory.mktemp("trained")
    return [train(root, *SETTINGS, f"seed={seed}") for seed in (0, 1)]


@pytest.fixture
def runs(trained, tmp_path):
    return [shutil.copytree(run, tmp_path / "runs" / run.name) for run in trained]


def test_each_choice_of_weights_scores_as_in_training_and_has_its_name(runs, capsys):
    run, recorded = runs[0], result(runs[0])
    expected = {
        "last": recorded["last"]["loss"],
        "best": recorded["best"]["loss"],
        "ema": recorded["last"]["ema_loss"],
    }
    for which, loss in expected.items():
        assert evaluate(capsys, run, "--weights", which)[0]["loss"] == loss
    assert kept_names(run) == ["test", "test@best", "test@ema"]
    scores = kept(run, "test@ema")
    assert (scores["format"], scores["examples"]) == (1, 30)
    assert scores["metrics"]["loss"] == expected["ema"] != expected["last"]
    assert scores["directions"]["calibration_error"] == "min"
    assert evaluate(capsys, run / "best.pt")[0]["loss"] == expected["best"]
    assert "--weights best" in refusal(capsys, run / "best.pt", "--weights", "ema")


def test_the_predictions_give_the_error(runs, capsys):
    error = evaluate(capsys, runs[0])[0]["top1_error"]
    rows = table(runs[0] / "scores/test/predictions.csv")
    assert 100 * sum(row["class"] != row["label"] for row in rows) / 30 == error


def test_a_root_is_scored_whole_and_its_scores_reach_a_table(runs, capsys, tmp_path):
    root, photos = runs[0].parent, class_folders(tmp_path / "my photos", "012")
    printed, said = evaluate(capsys, root, "--test-set", photos, "--weights", "ema")
    assert list(printed) == list(map(str, runs)) and "warning" not in said
    losses = [printed[str(run)]["my_photos@ema"]["loss"] for run in runs]
    assert main(["report", str(root), "--metric", "top1_error,my_photos@ema/loss"]) == 0
    assert f"{sum(losses) / 2:.3f}" in (root / "report/table.md").read_text(encoding="utf-8")


@pytest.mark.parametrize("damaged", ["checkpoint.pt", "result.json", "config.yaml"])
def test_a_failing_run_does_not_cost_the_others(runs, capsys, damaged):
    (runs[0] / damaged).write_text("{}")
    for sources in ([runs[0].parent], [runs[0], "dataset.test_size=30", runs[1]]):
        printed, said = evaluate(capsys, *sources, code=1)
        assert list(printed) == [str(runs[1])]
        assert f"1 of 2 could not be scored: {runs[0]}" in said


def test_an_unfinished_run_keeps_nothing(runs, capsys, tmp_path):
    (runs[0] / "result.json").unlink()
    printed, said = evaluate(capsys, runs[0].parent)
    assert list(printed) == [str(runs[1])] and f"{runs[0]} is left out" in said
    assert "not kept" in evaluate(capsys, runs[0], "--weights", "best")[1]
    evaluate(capsys, runs[0], "--out", tmp_path / "out")
    assert (tmp_path / "out/test/predictions.csv").exists() and not kept_names(runs[0])
    assert "holds the scores of" in refusal(capsys, runs[1], "--out", tmp_path / "out")
    assert "--out is for one" in refusal(capsys, *runs, "--out", tmp_path / "out")


def test_overrides_that_move_a_score_give_it_another_name(runs, capsys, monkeypatch):
    run = runs[0]
    monkeypatch.setenv("SIZE", "10")
    evaluate(capsys, run, "train.batch_size=4")
    evaluate(capsys, run, "dataset.test_size=10", "dataset.image_size=${oc.env:SIZE}")
    assert kept_names(run) == ["test", "test+image_size=10+test_size=10"]
    assert kept(run, "test")["metrics"]["loss"] == result(run)["last"]["loss"]


def test_names_are_plain_and_tell_settings_apart():
    values = [None, 1, 0.5, (8, 16), (0.1, 0.2), (0.1, 0.3), ("../a",), "a,b", "a/b", "x" * 300]
    names = [scores_name("test", {"dataset.key": value}, "ema") for value in values]
    assert names[:4] == [f"test+key={text}@ema" for text in ("null", "1", "0.5", "8x16")]
    assert len(set(names)) == len(values) and not set(",/: ") & set("".join(names))
    assert scores_name("test", {"dataset.key": 1.0}, "ema") == names[1]


def test_two_folders_with_one_name_do_not_collide(runs, capsys, tmp_path):
    one, other = (class_folders(tmp_path / n / "photos", "01", each=len(n)) for n in ("a", "bb"))
    evaluate(capsys, runs[0], "--test-set", one)
    assert "--test-set NAME=PATH" in refusal(capsys, runs[0], "--test-set", other)
    assert "Two test sets" in refusal(capsys, runs[1], "--test-set", one, "--test-set", other)
    assert kept(runs[0], "photos")["examples"] == 2
    evaluate(capsys, runs[0], "--test-set", f"more={other}")
    assert kept_names(runs[0]) == ["more", "photos"]
    assert "scored on other images" in evaluate(capsys, runs[1], "--test-set", other)[1]

    moved = shutil.copytree(one, tmp_path / "c" / "photos")
    assert "has changed" not in evaluate(capsys, runs[0], "--test-set", moved)[1]


def test_an_edited_test_set_is_named_with_the_runs_that_it_outdates(runs, capsys, tmp_path):
    photos = class_folders(tmp_path / "photos", "01")
    evaluate(capsys, *runs, "--test-set", photos)
    write_image(photos / "0/0.jpg", 5)
    said = evaluate(capsys, runs[0], "--test-set", photos)[1]
    assert f"{photos} has changed" in said and f"such as {runs[1].name}" in said
    assert "other images" not in evaluate(capsys, runs[1], "--test-set", photos)[1]


def test_a_folder_cannot_take_the_name_of_a_split(runs, capsys, tmp_path):
    photos = class_folders(tmp_path / "val", "01")
    for asked in (photos, f"Test={photos}", f"../up={photos}", f"a,b={photos}"):
        assert "cannot name the scores" in refusal(capsys, runs[0], "--test-set", asked)
    assert "Did you mean cifar10_c?" in refusal(capsys, runs[0], "--test-set", "cifar10_x")


def test_a_later_test_set_that_fails_does_not_cost_the_earlier(runs, capsys, tmp_path):
    photos = class_folders(tmp_path / "photos", "01")
    with at_call("featmix.inference.eval_sets.EvalSet.outputs", 2, (photos / "0/0.jpg").unlink):
        printed, _ = evaluate(capsys, runs[0], "--test-set=test", f"--test-set={photos}", code=1)
    assert list(printed) == kept_names(runs[0]) == ["test"]


def test_a_run_that_is_trained_again_shows_no_earlier_scores(runs, capsys):
    run = runs[0]
    evaluate(capsys, run)
    (run / "result.json").unlink()
    assert train(run.parent, *SETTINGS) == run and kept_names(run) == ["test"]

    # As on a GPU, where a second training ends elsewhere.
    earlier = kept(run, "test") | {"training": "another"}
    (run / "scores/test/scores.json").write_text(json.dumps(earlier))
    (run / "result.json").unlink()
    train(run.parent, *SETTINGS)
    assert not kept_names(run) and len(list(run.glob("scores/.replaced-test-*/scores.json"))) == 1


def test_scores_are_not_kept_in_a_run_that_was_replaced_meanwhile(runs, capsys):
    def replace():
        shutil.copy(runs[1] / "result.json", runs[0])

    with at_call("featmix.inference.eval_sets.EvalSet.outputs", 1, replace):
        assert "trained again meanwhile" in evaluate(capsys, runs[0])[1]
    assert not kept_names(runs[0])


@pytest.mark.parametrize(
    ("target", "number"), [("tempfile.mkdtemp", errno.EROFS), ("csv.writer", errno.ENOSPC)]
)
def test_scores_that_cannot_be_kept_are_printed(runs, capsys, target, number):
    def fail():
        raise OSError(number, "no writing")

    printed = evaluate(capsys, runs[0])[0]
    before = {path: path.read_bytes() for path in runs[0].glob("scores/test/*")}
    with at_call(target, 1, fail):
        again, said = evaluate(capsys, runs[0])
    assert again == printed and "only printed" in said
    assert {path: path.read_bytes() for path in runs[0].glob("scores/test/*")} == before


def test_a_weights_file_writes_only_where_it_is_told(runs, capsys, tmp_path, monkeypatch):
    monkeypatch.undo()
    torch.save(weights(runs[0]), file := tmp_path / "bare.pt")
    photos = ("--test-set", class_folders(tmp_path / "photos", "27"))
    named = (file, "dataset=digits", "backbone=resnet20", "backbone.depth=8", *photos)
    printed = evaluate(capsys, *named, "--out", tmp_path / "out")[0]
    for plot in ("confusion.png", "reliability.png"):
        assert Image.open(tmp_path / "out/photos" / plot).width >= 600
    skip_plots(monkeypatch)
    assert printed == evaluate(capsys, runs[0], *photos)[0]
    assert "--weights is for runs" in refusal(capsys, *named, "--weights", "ema")
