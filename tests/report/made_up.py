"""Run folders with made-up metrics and real recipes, without training."""

import csv
import json
from copy import deepcopy
from dataclasses import asdict
from functools import cache

from featmix.cli.main import main
from featmix.config.compose import config_from
from featmix.report.fill import fill
from featmix.report.infer import infer_specs
from featmix.report.options import TableOptions
from featmix.report.results import read_runs
from featmix.runs.folder import RunFolder
from featmix.runs.identity import digest


@cache
def _config(overrides):
    return config_from(overrides.split())


def make_runs(root, overrides, errors, *, seeds=None, identity=(), **facts):
    """A run for each error, which is its last epoch's; its best epoch is one point better."""
    config, folders = deepcopy(_config(overrides)), []
    metric = facts.pop("metric", {"name": "top1_error", "direction": "min"})
    name, better = metric["name"], -1 if metric["direction"] == "min" else 1
    for config.seed, error in zip(seeds or range(len(errors)), errors, strict=True):
        whole = {
            "recipe": config.recipe(),
            "data": {"train": "aa", "test": "bb"},
            "weights": None,
            "precision": "float32",
            "revisions": config.revisions(),
            "batch_split": {"devices": 1, "accumulation": config.train.accumulation},
            "stages": {},
            **dict(identity),
        }
        folder = RunFolder(root / f"{config.dataset.name}-made-up-s{config.seed}-{digest(whole)}")
        folder.path.mkdir(parents=True, exist_ok=True)
        folder.write_config(asdict(config))
        curve = enumerate([error - 5 * better, error + better, error], 1)
        folder.write_result(
            {
                "kind": "train",
                "hash": digest(whole),
                "metric": metric,
                "last": {"epoch": 3, name: error},
                "best": {"epoch": 2, name: error + better},
                "history": [{"epoch": epoch, f"test/{name}": value} for epoch, value in curve],
                "provenance": {"identity": whole},
                **facts,
            }
        )
        folders.append(folder)
    return folders


def record(folder, **curves):
    """Rewrites a run's epochs as training records them. `val__loss=[2, 1]` gives val/loss."""
    result = folder.read_result()
    keys = [key.replace("__", "/") for key in curves]
    history = [
        {"epoch": epoch, **{key: v for key, v in zip(keys, row, strict=True) if v is not None}}
        for epoch, row in enumerate(zip(*curves.values(), strict=True), 1)
    ]

    def scored(row):
        def of(split):
            return {key.split("/")[1]: row[key] for key in row if key.startswith(split)}

        return {"epoch": row["epoch"], **of("test/"), **({"val": of("val/")} if of("val/") else {})}

    key = "val/top1_error" if "val/top1_error" in keys else "test/top1_error"
    best = min((row for row in history if key in row), key=lambda row: row[key])
    folder.write_result(
        result | {"history": history, "last": scored(history[-1]), "best": scored(best)}
    )


def keep_scores(folder, name, examples=100, directions=(), **metrics):
    """As `featmix eval` keeps them."""
    path = folder.path / "scores" / name / "scores.json"
    path.parent.mkdir(parents=True, exist_ok=True)
    kept = {"format": 1, "examples": examples, "metrics": metrics, "directions": dict(directions)}
    path.write_text(json.dumps(kept))
    return path


def read_csv(folder):
    with (folder / "table.csv").open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def reproduce(tmp_path, text, *arguments):
    """The exit code for a user's table, whose runs are in runs/ and whose files go to out/."""
    (tmp_path / "conf" / "table").mkdir(parents=True, exist_ok=True)
    (tmp_path / "conf" / "table" / "mine.yaml").write_text(text, encoding="utf-8")
    places = ["--config-dir", str(tmp_path / "conf"), "--out", str(tmp_path / "out")]
    return main(["reproduce", "mine", *places, f"run.root='{tmp_path / 'runs'}'", *arguments])


def inferred_table(root):
    """The one table that `featmix report` makes of these runs."""
    runs, left_out = read_runs(root)
    (table,) = fill(infer_specs(runs, left_out, TableOptions()), runs)
    return table
