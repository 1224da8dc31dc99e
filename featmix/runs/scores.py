"""The scores that `featmix eval` keeps in RUN/scores/NAME/. Imports no torch."""

import json
import re
import time
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from featmix.console import warn
from featmix.errors import FeatmixError
from featmix.files import write_text, writing_outputs
from featmix.runs.folder import check_format, describe_damage
from featmix.runs.identity import digest
from featmix.runs.result import FORMAT

FOLDER, FILE = "scores", "scores.json"
# Such a name is safe in a file's name, in a shell, and in the lists of `featmix report --metric`.
PLAIN = re.compile(r"\w[\w.-]{0,39}")
MAX_SUFFIX_LENGTH = 90
DIGESTS = ("fingerprint", "contents")  # of a test set


class Scores(BaseModel):
    """The keys of a scores.json that tables read."""

    metrics: dict[str, float | None]
    directions: dict[str, str] = {}
    examples: int | None = None
    fingerprint: str | None = None
    contents: str | None = None
    shortfalls: list[str] = []
    training: str | None = None  # the `training_stamp` of the result that was scored
    has_uneven_classes: bool = False
    left_out: int = 0  # the samples that the weights had seen


def scored_names(run: Path) -> list[str]:
    return [path.parent.name for path in run.glob(f"{FOLDER}/[!.]*/{FILE}")]


def read_scores(run: Path, name: str, training: str) -> Scores | None:
    """Return None if there are no such scores, or if they are another training's.

    The latter happens when a folder is copied over an older one.
    """
    if name not in scored_names(run):
        return None
    path = run / FOLDER / name / FILE
    try:
        kept = json.loads(path.read_bytes())
        check_format(kept, path)
        scores = Scores.model_validate(kept)
    except (OSError, json.JSONDecodeError, UnicodeError, ValidationError) as error:
        raise FeatmixError(
            f"{path} is damaged ({describe_damage(error)}). Repeat its `featmix eval`."
        ) from error
    if scores.training in (None, training):
        return scores
    warn(f"{path} is left out: it scores another training of this run. Repeat `featmix eval`.")
    return None


def scores_name(test_set: str, settings: Mapping[str, Any], weights: str) -> str:
    """Return a name such as test+image_size=288@ema, so that different scores never share one."""
    typed = {key.rpartition(".")[2]: _as_plain(settings[key]) for key in settings}
    suffix = "".join(f"+{key}={typed[key]}" for key in sorted(typed))
    if len(suffix) > MAX_SUFFIX_LENGTH or len(typed) < len(settings):
        suffix = f"+settings={digest(dict(settings))}"
    return test_set + suffix + ("" if weights == "last" else f"@{weights}")


def _as_plain(value: Any) -> str:
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if isinstance(value, list | tuple) and all(isinstance(item, int) for item in value):
        value = "x".join(map(str, value))
    text = value if isinstance(value, str) else json.dumps(value)
    return text if PLAIN.fullmatch(text) else digest({"value": value})


def training_stamp(result: Mapping[str, Any]) -> str:
    """Return a digest that tells two trainings of one run apart, by their last metrics."""
    return digest({"last": result.get("last")})


def read_kept(folder: Path) -> dict[str, Any]:
    """Return the folder's scores.json, or {} if it cannot be read."""
    try:
        kept = json.loads((folder / FILE).read_bytes())
    except (OSError, ValueError):
        return {}
    return kept if isinstance(kept, dict) else {}


def is_other_data(one: Mapping[str, Any], other: Mapping[str, Any]) -> bool:
    """Return True if two scorings read different test sets, by the digests that both have."""
    return any(one.get(key) and other.get(key) and one[key] != other[key] for key in DIGESTS)


def keep(folder: Path, record: Mapping[str, Any], write_more: Callable[[Path], None]) -> None:
    """Write scores.json, and the files that `write_more` makes.

    Earlier scores stay until the new files are whole, and the two are never mixed.
    """
    # Only the scores in a run's own folder have the stamp of its training.
    with writing_outputs(folder, last=FILE, is_own="training" in record) as scratch:
        write_more(scratch)
        write_text(scratch / FILE, json.dumps({"format": FORMAT, **record}, indent=1) + "\n")


def set_aside_stale(run: Path, result: Mapping[str, Any]) -> None:
    """Hide from tables the scores of an earlier training in this folder."""
    stamp = training_stamp(result)
    for folder in sorted(run.glob(f"{FOLDER}/[!.]*/")):
        if read_kept(folder).get("training", stamp) != stamp:
            moved = folder.rename(folder.with_name(f".replaced-{folder.name}-{time.time_ns()}"))
            warn(f"The scores of an earlier training of this run are now in {moved}.")


def warn_of_unlike_neighbours(folders: Iterable[Path]) -> None:
    """Warn if a RUN/scores/NAME read other images than that NAME in the root's other runs."""
    for (root, name), own in {(path.parents[2], path.name): path for path in folders}.items():
        record = read_kept(own)
        runs = sorted(root.glob("[!.]*/"))
        unlike = [run for run in runs if is_other_data(record, read_kept(run / FOLDER / name))]
        # Runs on different datasets have different test splits, and never share a table.
        if unlike and not record.get("is_own"):
            warn(
                f"In {len(unlike):,} of the runs in {root}, such as {unlike[0].name}, {name} was "
                f"scored on other images than in {own.parents[1].name}. Score them again on the "
                "same images before you compare them."
            )
