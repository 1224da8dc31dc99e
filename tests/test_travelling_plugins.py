"""A run's folder keeps the source of its plugins, and `--plugin RUN` runs that source."""

import json
import shlex
import shutil
import signal
import sys

import pytest

from featmix.cli.main import main
from tests import running
from tests.running import command, folders, same_weights, train
from tests.test_plugins import EXAMPLES, STEP, in_new_process, using

pytestmark = pytest.mark.slow

RECIPE = "# @package _global_\ndefaults:\n  - override /aug: gridmask\n"


def kept(run):
    folder = run / "plugins"
    files = (path for path in folder.rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


def given_away(run, to):
    """Move the run to another person, and delete all that its author had."""
    copy = shutil.copytree(run, to / run.name)
    shutil.rmtree(run.parents[1])
    return copy


@pytest.fixture
def author(tmp_path, monkeypatch):
    """A folder on Python's path, with the package `paper`, which imports a namespace package."""
    home = tmp_path / "author"
    files = {
        "paper/__init__.py": b"from . import method\n",
        "paper/method.py": b"import helpers.sizes\n" + (EXAMPLES / "gridmask.py").read_bytes(),
        "paper/conf/experiment/paper.yaml": RECIPE.encode(),
        "paper/token.txt": b"private",
        "helpers/sizes.py": b"# coding: latin-1\r\nNAME = '\xe9'\r\n",
    }
    for name, data in files.items():
        (home / name).parent.mkdir(parents=True, exist_ok=True)
        (home / name).write_bytes(data)
    monkeypatch.setattr(sys, "path", [str(home), *sys.path])
    return home


@pytest.mark.parametrize("is_installed", [False, True])
def test_a_given_run_trains_again(tmp_path, author, is_installed, forget_plugins, capsys):
    flags = [f"--plugin={author / 'paper'}"]
    if is_installed:
        flags, info = [], author / "paper-1.dist-info"
        info.mkdir()
        (info / "METADATA").write_text("Name: paper\nVersion: 1\n")
        (info / "entry_points.txt").write_text("[featmix.plugins]\nmine = paper\n")
    run = train(author / "runs", "experiment=paper", "train.epochs=1", *flags, *using("tiny.py"))
    package = "paper" if is_installed else "featmix_plugin_paper"
    names = ("__init__.py", "method.py", "conf/experiment/paper.yaml")
    expected = {f"{package}/{name}": (author / "paper" / name).read_bytes() for name in names}
    expected["helpers/sizes.py"] = (author / "helpers" / "sizes.py").read_bytes()
    files = kept(run)
    assert str(author).encode() not in files.pop("plugins-snapshot.json") and files == expected

    copy = given_away(run, tmp_path / "at 10:30")
    original = shutil.copytree(copy, tmp_path / "original")
    forget_plugins()
    sys.modules.pop("helpers", None)
    assert main(["train", "--config-path", str(copy), "run.fresh=true"]) == 1
    printed = capsys.readouterr().err
    assert "runs that code" in printed and not (copy.parent / ".replaced").exists()
    assert main(shlex.split(printed.splitlines()[-1])[1:]) == 0
    assert folders(copy.parent) == [copy] and (copy.parent / ".replaced").exists()
    assert same_weights(copy, original) and kept(copy) == kept(original)


def test_the_code_runs_only_on_request(tmp_path, forget_plugins, capsys):
    mark, plugin = tmp_path / "mark", tmp_path / "patch.py"
    plugin.write_text(f"open({str(mark)!r}, 'w').close()\n")
    run = train(tmp_path / "runs", "train.epochs=1", f"--plugin={plugin}")
    mark.unlink()
    forget_plugins()
    export = ["export", str(run), "--out", str(tmp_path / "export")]
    for arguments in (["train", f"--config-path={run}/config.yaml"], ["eval", str(run)], export):
        assert main(arguments) == 1
        expected = shlex.join(["featmix", *arguments, "--plugin", str(run)])
        assert capsys.readouterr().err.splitlines()[-1].strip() == expected
    assert main(["runs", str(run.parent)]) == 0 and not mark.exists()
    assert main([*export, "--plugin", str(run)]) == 0 and mark.exists()
    assert not list((tmp_path / "export").rglob("*.py"))


def test_a_resumed_run_travels_through_a_sweep_and_ranks(tmp_path):
    plugin = shutil.copy(EXAMPLES / "gridmask.py", tmp_path)
    typed = ("aug=gridmask", "run.checkpoint_minutes=0", f"--plugin={plugin}")
    assert running.signalled(command(tmp_path / "a/runs", *typed), STEP, 7, signal.SIGKILL) == -9
    copy = given_away(*folders(tmp_path / "a/runs"), tmp_path / "given")
    again = ("train", "--config-path", copy, "--plugin", copy)
    done = in_new_process(*again, "-m", "runtime.devices=1,2")
    assert done.returncode == 0, done.stderr
    assert [kept(run) for run in folders(copy.parent)] == [kept(copy)] * 2
    assert same_weights(copy, train(tmp_path / "unbroken", *typed))


def test_a_module_that_registers_is_kept_with_the_plugin_that_imports_it(author, forget_plugins):
    shutil.copy(EXAMPLES / "gridmask.py", author / "my_methods.py")
    (author / "all_mine.py").write_text("import my_methods\n")
    typed = ("train.epochs=1", f"--plugin={author / 'all_mine.py'}")
    plain = train(author / "runs", *typed)
    run = train(author / "runs", "aug=gridmask", *typed)
    assert not (plain / "plugins").exists()
    forget_plugins()
    (author / "my_methods.py").unlink()
    assert main(["train", "-cp", str(run), f"--plugin={run}", f"--plugin={plain}"]) == 0
    assert len(folders(author / "runs")) == 2


def test_an_edited_or_damaged_copy_never_passes_for_the_run(tmp_path, forget_plugins, capsys):
    run = train(tmp_path, "aug=gridmask", "train.epochs=1", *using("gridmask.py"))
    again = ["train", "--config-path", str(run), "--plugin", str(run)]
    source, index = (run / "plugins" / name for name in sorted(kept(run)))
    forget_plugins()
    assert main([*again, *using("gridmask.py")]) == 0 and folders(tmp_path) == [run]
    source.write_text(source.read_text().replace("], 0)", "], 1)"))
    forget_plugins()
    assert main([*again, *using("gridmask.py")]) == 1 and "same name" in capsys.readouterr().err
    forget_plugins()
    assert main(again) == 0 and len(folders(tmp_path)) == 2
    for text, named in [("{", str(run)), (json.dumps({"files": {"../x.py": None}}), "../x.py")]:
        forget_plugins()
        index.write_text(text)
        assert main(again) == 1 and named in capsys.readouterr().err
