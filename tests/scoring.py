"""Runs `featmix eval`, and reads what it keeps."""

import csv
import gzip
import json

from featmix.cli.main import main


def evaluate(capsys, *arguments, code=0):
    """The printed JSON, and standard error."""
    capsys.readouterr()
    status = main(["eval", *map(str, arguments), "runtime.device=cpu", "runtime.workers=0"])
    out, err = capsys.readouterr()
    assert status == code, err
    return json.loads(out or "null"), err


def refusal(capsys, *arguments):
    printed, said = evaluate(capsys, *arguments, code=1)
    assert printed is None
    return said


def kept(run, name):
    return json.loads((run / "scores" / name / "scores.json").read_text())


def kept_names(run):
    return sorted(path.parent.name for path in run.glob("scores/[!.]*/scores.json"))


def table(path):
    with (gzip.open if path.suffix == ".gz" else open)(path, "rt", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def skip_plots(monkeypatch):
    """They take most of a tiny scoring's time."""
    for name in ("draw_confusion", "draw_reliability"):
        target = f"featmix.tasks.classification.score_files.{name}"
        monkeypatch.setattr(target, lambda *arguments: None)
