"""How each job of a sweep ended. Jobs may run on other machines, so they report through files."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from featmix.files import write_text

OUTCOME_FILE = "outcome.json"
SUCCESSES = ("trained", "reused")


@dataclass
class Outcome:
    number: int
    overrides: list[str]
    # "trained", "reused", "failed", "stopped", "not started"; "unfinished" while it runs.
    status: str
    detail: str = ""
    folder: str = ""
    objective: float | None = None  # what a search minimises

    def write(self, job_folder: Path) -> None:
        write_text(job_folder / OUTCOME_FILE, json.dumps(asdict(self), indent=1) + "\n")


def read_outcomes(sweep_folder: Path, planned: Sequence[list[str]]) -> list[Outcome]:
    outcomes = {n: Outcome(n, overrides, "not started") for n, overrides in enumerate(planned)}
    for path in sweep_folder.rglob(OUTCOME_FILE):
        outcome = Outcome(**json.loads(path.read_bytes()))
        outcomes[outcome.number] = outcome
    return [outcomes[number] for number in sorted(outcomes)]


def summary(outcomes: Sequence[Outcome]) -> str:
    """A line for each job, named by the overrides that vary; then a count."""
    names = _names(outcomes)
    name_width = max(map(len, names))
    status_width = max(len(outcome.status) for outcome in outcomes)
    lines = [
        f"{'#' + str(outcome.number):>4}  {name:{name_width}}  {outcome.status:{status_width}}  "
        f"{outcome.detail}  {outcome.folder}".rstrip()
        for outcome, name in zip(outcomes, names, strict=True)
    ]
    statuses = [outcome.status for outcome in outcomes]
    counts = ", ".join(f"{statuses.count(status)} {status}" for status in dict.fromkeys(statuses))
    return "\n".join([*lines, f"{len(outcomes)} jobs: {counts}."])


def best_trial(outcomes: Sequence[Outcome]) -> str:
    """A line to append to a search's summary, or nothing if no trial has finished."""
    scored = [
        (each.objective, each.number, name, each.detail)
        for each, name in zip(outcomes, _names(outcomes), strict=True)
        if each.objective is not None
    ]
    if not scored:
        return ""
    _, number, name, detail = min(scored)
    return f"\nBest on the {detail.split()[0]} split: #{number}  {name}  {detail}"


def _names(outcomes: Sequence[Outcome]) -> list[str]:
    shared = set.intersection(*(set(outcome.overrides) for outcome in outcomes))
    return [" ".join(o for o in each.overrides if o not in shared) for each in outcomes]
