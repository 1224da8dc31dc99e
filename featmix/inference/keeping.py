"""Where a command's scores go, and when they must not be kept."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from featmix.console import complain, warn
from featmix.data.splits import has_uneven_classes
from featmix.errors import FeatmixError
from featmix.inference.eval_sets import OWN, EvalSet, Scored
from featmix.runs import scores
from featmix.runs.folder import RunFolder


@dataclass(frozen=True)
class Keeper:
    folder: Path | None  # holds a folder for each name; None if nothing is kept
    source: Path  # the run or the weights file
    weights: str = "last"
    result: dict[str, Any] | None = None  # if `folder` is the run's own: from before the scoring

    def check(self, name: str, eval_set: EvalSet, digests: dict[str, Any]) -> None:
        """Before the work: refuses to replace scores that a repeat would not bring back."""
        if self.folder is None or not (kept := scores.read_kept(self.folder / name)):
            return
        place, path = self.folder / name, _resolved(eval_set.folder)
        if self.result is None and kept.get("source") != _resolved(self.source):
            raise FeatmixError(
                f"{place} holds the scores of {kept.get('source')}. Give another --out, or "
                "delete that folder."
            )
        if not scores.is_other_data(kept, digests):
            return
        if kept.get("test_set") != path and eval_set.name != OWN:
            raise FeatmixError(
                f"{place} holds the scores on {kept.get('test_set')}, and {path} has other images. "
                "Delete that folder to replace them. A folder of your own can have another name: "
                "--test-set NAME=PATH."
            )
        warn(f"{path} has changed since {place} was written. The new scores replace those.")

    def keep(
        self, name: str, eval_set: EvalSet, scored: Scored, facts: dict[str, Any]
    ) -> Path | None:
        """Returns the folder, if they were kept. Scores that cannot be kept are still printed."""
        if self.folder is None:
            return None
        record = {
            "examples": len(eval_set.samples),
            "metrics": scored.metrics,
            "directions": eval_set.directions(scored.metrics),
            "source": _resolved(self.source),
            "weights": self.weights,
            "test_set": _resolved(eval_set.folder),
            "is_own": eval_set.name == OWN,
            "shortfalls": eval_set.shortfalls,
            "left_out": eval_set.left_out,
            "has_uneven_classes": has_uneven_classes(eval_set.samples.labels),
            **facts,
        }
        try:
            if self.result is not None:
                record["training"], run = scores.training_stamp(self.result), RunFolder(self.source)
                if not run.finished or run.read_result()["last"] != self.result["last"]:
                    warn(f"{run.path} was trained again meanwhile, so these scores are not kept.")
                    return None
                scores.set_aside_stale(self.source, self.result)
            scores.keep(self.folder / name, record, scored.write)
        except OSError as error:
            warn(
                f"Cannot write to {self.folder / name} ({error.strerror}), so these scores are "
                "only printed. --out names another folder."
            )
            return None
        except FeatmixError as error:
            warn(f"{error} These scores are only printed.")
            return None
        complain(f"Kept in {self.folder / name}")
        return self.folder / name


def _resolved(path: Path | None) -> str | None:
    return None if path is None else str(path.resolve())
