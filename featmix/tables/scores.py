"""The scores that `featmix eval` keeps in a run's folder, as tables read them."""

import json
from pathlib import Path
from typing import NamedTuple

from featmix.errors import FeatmixError
from featmix.runs.folder import check_format


class Scores(NamedTuple):
    metrics: dict[str, float]
    directions: dict[str, str]
    examples: int | None
    digests: dict[str, str]  # of the test set, as far as the file has them
    shortfalls: list[str]


NO_SCORES = Scores({}, {}, None, {}, [])
DIGESTS = ("fingerprint", "contents")


def score_files(run: Path) -> dict[str, Path]:
    """By the test set's name."""
    return {path.parent.name: path for path in run.glob("scores/[!.]*/scores.json")}


def read_scores(path: Path) -> Scores:
    try:
        kept = json.loads(path.read_bytes())
        check_format(kept, path)
        metrics = {name: float(v) for name, v in kept["metrics"].items() if v is not None}
        return Scores(
            metrics,
            dict(kept.get("directions", {})),
            int(kept["examples"]) if "examples" in kept else None,
            {key: str(kept[key]) for key in DIGESTS if kept.get(key)},
            list(map(str, kept.get("shortfalls", []))),
        )
    except FeatmixError:
        raise
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise FeatmixError(
            f"{path} is damaged ({type(error).__name__}: {error}). Repeat its `featmix eval`."
        ) from error
