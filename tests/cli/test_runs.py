"""The listing of `featmix runs`."""

import json
import os
import re
import shutil
import subprocess
import sys
import traceback
from pathlib import Path

import pytest

from featmix.cli.main import main
from featmix.errors import FeatmixError
from featmix.runs.folder import RunFolder, append_rows, relabel
from tests.data.test_contents import bitmaps
from tests.report.made_up import make_runs, read_csv
from tests.running import train

FORMAT_1 = Path(__file__).parents[1] / "runs" / "format-1.tar.gz"


@pytest.fixture
def listing(tmp_path, capsys):
    def rows(*options, root=tmp_path):
        """By folder name, its cells by heading, and the lines below it."""
        capsys.readouterr()
        assert main(["runs", str(root), *options]) == 0
        found, row = {}, {}
        for block in capsys.readouterr().out.split("\n\n")[:-1]:
            header, *lines = block.split("\n")
            heads = list(re.finditer(r"\S+( \S+)*", header))
            ends = [head.start() for head in heads[1:]] + [None]
            for line in lines:
                if line.startswith(" "):
                    row["notes"].append(line.strip())
                    continue
                cells = zip(heads, ends, strict=True)
                row = {head[0]: line[head.start() : end].strip() for head, end in cells}
                found[row[heads[0][0]]] = row = row | {"notes": []}
        return found

    return rows


def unfinished(folder, provenance=True):
    """Stopped within its third epoch, in the middle of a line."""
    if provenance:
        folder.provenance.write_text(json.dumps(folder.read_result()["provenance"]))
    folder.result.unlink()
    scores = {"train/loss": 1, "test/top1_error": 30, "test/loss": 2, "val/top1_error": 20}
    rows = [{"step": step, "epoch": 3} for step in range(11, 5000)]
    append_rows(folder.metrics, [{"step": 10, "epoch": 2, **scores}, *rows])
    with folder.metrics.open("a") as file:
        file.write('{"step": 5000, "epoch": 3, "test/top1_error": 1')
    return folder


def snapshot(root):
    return {path: (path.stat().st_mtime_ns, path.stat().st_size) for path in root.rglob("*")}


def test_states_progress_results_and_causes(tmp_path, listing):
    last = {"epoch": 3, "top1_error": 12.5, "val": {"top1_error": 11}}
    done, *others = make_runs(tmp_path, "aug=moex train.epochs=3", [1] * 4, last=last)
    running, stopped, failed = map(unfinished, others)
    try:
        raise FeatmixError("The loss is nan.\nLower it.") from KeyError("first")
    except FeatmixError:
        failed.error.write_text(traceback.format_exc())
    with stopped.claim("earlier", wait=False):
        pass
    with running.claim("now", wait=False):
        before = snapshot(tmp_path)
        rows = listing()
        assert snapshot(tmp_path) == before and running.is_running
    assert [rows[each.path.name]["state"] for each in (done, running, stopped, failed)] == [
        *("finished", "running", "stopped", "failed")
    ]
    done, stopped, failed = (rows[each.path.name] for each in (done, stopped, failed))
    assert (done["epochs"], done["result"]) == ("3/3", "top1_error: val 11.00, test 12.50")
    assert stopped["epochs"] == "2/3, step 4,999"
    assert stopped["result"] == "top1_error: val 20.00, test 30.00"
    assert failed["notes"] == ["The loss is nan."]


@pytest.mark.parametrize("provenance", [True, False])
def test_only_settings_that_differ_are_shown(tmp_path, listing, provenance):
    make_runs(tmp_path, "aug=none", [1])
    make_runs(tmp_path, "aug=moex aug.moex.p=0.25", [1])
    make_runs(tmp_path, "aug=moex aug.moex.p=0.25", [1], identity={"precision": "bfloat16"})
    unfinished(*make_runs(tmp_path, "aug=moex dataset.train_size=50", [1]), provenance)
    assert sorted(row["settings that differ"] for row in listing().values()) == [
        "aug=moex aug.moex.p=0.25 precision=bfloat16",
        "aug=moex aug.moex.p=0.25 precision=float32",
        "aug=moex aug.moex.p=0.5 dataset.train_size=50",
        "aug=none",
    ]


def test_filters(tmp_path, listing, capsys):
    (plain,) = make_runs(tmp_path, "aug=none", [1])
    first, second = make_runs(tmp_path, "aug=moex optim.lr=0.001", [1, 2])
    relabel(plain, "base [v2], again", ["paper", "search"])
    relabel(first, "new\nidea", ["search"])
    unfinished(second)
    for options, expected in [
        (["--state", "stopped,failed"], [second]),
        (["--tag", "paper,search"], [plain, first]),
        (["--tag", "paper", "--tag", "search"], [plain]),
        (["--name", "base [v2], again"], [plain]),
        (["--name", f"new*,*{second.path.name[-10:]}"], [first, second]),
        (["--where", "optim.lr=1e-3", "--state", "finished"], [first]),
        (["--where", "aug=none,moex", "--where", "seed=0"], [plain, first]),
        (["--where", "run.tags=paper"], [plain]),
        (["--state", "running"], []),
    ]:
        assert listing(*options).keys() == {each.path.name for each in expected}, options
    assert listing(root=first.path)[first.path.name]["name"] == r"new\nidea"
    assert len(listing(root=first.path)) == 1
    for options, hint in [(["--state", "faild"], "failed"), (["--where", "optim.l=1"], "optim.lr")]:
        assert main(["runs", str(tmp_path), *options]) == 1
        assert f"Did you mean {hint}?" in capsys.readouterr().err


@pytest.mark.parametrize("epochs", [3, 300])
def test_damaged_and_stray_files(tmp_path, listing, epochs):
    history = [{"epoch": epoch, "test/top1_error": float("nan")} for epoch in range(epochs)]
    whole, *folders = make_runs(tmp_path, "aug=moex", [1] * 12, history=history)
    text = whole.result.read_text()
    results = ["", "[]", text[:-9], text.replace('"test/', "\0", 1), '{"format": 1}']
    results += [text.replace('"format": 1', '"format": 2'), text.replace('"last"', '"lost"')]
    for folder, damaged in zip(folders, results, strict=False):
        folder.result.write_text(damaged)
    no_config, bad_config, cut_checkpoint, bad_log = map(unfinished, folders[len(results) :])
    no_config.config.unlink()
    bad_config.config.write_bytes(b"seed: [\xff")
    cut_checkpoint.checkpoint.write_bytes(b"PK\3\4")
    bad_log.metrics.write_bytes(b"\0\xff}\n")
    bad_log.provenance.write_text('{"identity": {"recipe": 3}}')
    (tmp_path / "report").mkdir()
    (tmp_path / f"{whole.path.name}.tar").touch()
    (tmp_path / "link").symlink_to("nowhere")
    renamed = whole.path.rename(tmp_path / os.fsdecode(b"caf\xe9"))

    rows = listing()
    assert rows.pop(ascii(renamed.name)[1:-1])["state"] == "finished"
    assert rows.pop(bad_log.path.name)["state"] == "stopped"
    assert [row["state"] for row in rows.values()] == ["damaged"] * 10
    named = ["result.json"] * len(results) + ["config.yaml", "config.yaml", "checkpoint.pt"]
    for folder, name in zip(folders, named, strict=False):
        assert name in rows[folder.path.name]["notes"][0]


def test_a_path_that_is_not_unicode_does_not_damage_a_result(tmp_path, listing):
    root = os.fsdecode(b"/data/caf\xe9")
    (folder,) = make_runs(tmp_path, "dataset=folder dataset.root=/data", [1], dataset_root=root)
    row = listing()[folder.path.name]
    assert (row["state"], row["dataset"]) == ("finished", r"caf\udce9")


def test_a_link_to_a_run_that_is_gone_is_damaged(tmp_path, listing):
    (folder,) = make_runs(tmp_path, "aug=none", [1])
    shutil.rmtree(folder.path)
    folder.path.symlink_to("nowhere")
    assert listing()[folder.path.name]["state"] == "damaged"


def test_a_root_without_runs_is_an_error(tmp_path, capsys):
    make_runs(tmp_path / "inner", "aug=none", [1])
    assert main(["runs", str(tmp_path)]) == main(["runs", str(tmp_path / "absent")]) == 1
    errors = capsys.readouterr().err
    assert "inner is a folder of runs" in errors and "No such file" in errors


def test_format_1_with_its_stages(tmp_path, listing):
    shutil.unpack_archive(FORMAT_1, tmp_path, filter="data")
    before = snapshot(tmp_path)
    rows = {name.split("-")[2]: row for name, row in listing(root=tmp_path / "runs").items()}
    assert snapshot(tmp_path) == before
    assert {label: ("stage" in row, row["state"]) for label, row in rows.items()} == {
        "attribute_mix+moex": (False, "finished"),
        "attribute_mix_plus+moex": (False, "stopped"),
        "mining": (True, "finished"),
        "pool": (True, "finished"),
    }
    chosen = listing("--where", "aug.moex.p=0.5", root=tmp_path / "runs")
    assert len(chosen) == 2
    assert rows["attribute_mix+moex"]["stage of"] == "1 other"
    assert rows["attribute_mix_plus+moex"]["epochs"] == "0/2, step 2"

    mining = RunFolder(tmp_path / "runs" / rows["mining"]["stage"])
    mining.result.unlink()
    assert listing(root=mining.path)[mining.path.name]["stage"] == mining.path.name


def test_it_needs_neither_torch_nor_a_plugin(tmp_path):
    (folder,) = make_runs(tmp_path, "aug=moex", [1])
    unfinished(folder, provenance=False)
    text = folder.config.read_text().replace("moex", "mine").replace("name: digits", "name: plants")
    folder.config.write_text(text)
    make_runs(tmp_path, "aug=none", [1])
    script = (
        "import sys; from featmix.cli.main import main;"
        f"assert main(['runs', {str(tmp_path)!r}]) == 0; assert 'torch' not in sys.modules"
    )
    variables = os.environ | {"FEATMIX_PLUGINS": str(tmp_path / "gone.py")}
    done = subprocess.run(
        [sys.executable, "-c", script], env=variables, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert re.search(r"plants +stopped .* aug=mine", done.stdout)


def own_runs(root, place, images, seed=0):
    overrides, data = f"dataset=folder dataset.root={place}", {"train": images, "test": images}
    (folder,) = make_runs(root, overrides, [10], seeds=[seed], identity={"data": data})
    return folder.path.name


@pytest.mark.slow
def test_own_datasets_are_called_by_their_folders(tmp_path, listing):
    expected = {
        own_runs(tmp_path, "/data/birds/images", "b"): "birds/images",
        own_runs(tmp_path, "/data/cars/images", "c"): "cars/images",
        own_runs(tmp_path, "/data/plants", "p"): "plants",
        own_runs(tmp_path, "/scratch/plants", "p", seed=1): "plants",
    }
    assert {name: row["dataset"] for name, row in listing().items()} == expected
    assert len(listing("--where", "dataset=plants")) == 2
    assert len(listing("--where", "dataset=folder")) == 4
    assert len(listing("--where", "dataset=cars/images")) == 1

    def tables(*options):
        assert main(["report", str(tmp_path), *options]) == 0
        return [(line["table"], line["n"]) for line in read_csv(tmp_path / "report")]

    own_runs(tmp_path, "/data/cars/images", "edited")
    assert tables() == [
        ("birds/images", "1"),
        ("cars/images, test split c", "1"),
        ("cars/images, test split edited", "1"),
        ("plants", "2"),
    ]
    assert tables("--where", "dataset=plants") == [("plants", "2")]


def test_a_moved_dataset_keeps_its_run_and_a_result_alone_names_it(tmp_path, listing):
    root, images = tmp_path / "runs", bitmaps(tmp_path / "plants")
    base = ("dataset=folder", "backbone=resnet20", "backbone.depth=8", "backbone.pretrained=false")
    base += ("dataset.image_size=8", "train.epochs=1", "runtime.device=cpu")
    run = train(root, f"dataset.root='{images}'", base=base)
    assert train(root, f"dataset.root='{images.rename(tmp_path / 'moved')}'", base=base) == run
    (run / "config.yaml").unlink()
    assert listing(root=root)[run.name]["dataset"] == "plants"
