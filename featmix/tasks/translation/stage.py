"""The subwords are a stage, which all seeds, methods and networks on one training text share."""

import json
from contextlib import suppress
from typing import Any

from featmix.errors import FeatmixError
from featmix.files import write_text
from featmix.runs.folder import RunFolder
from featmix.runs.identity import digest
from featmix.runs.tracker import Tracker
from featmix.tasks.translation.subwords import learn_subwords
from featmix.training.context import RunContext
from featmix.training.stage import Stage, new_stage

FILE = "subwords.json"
# Raise it when the same text would give other subwords.
REVISION = 1


def subword_stage(context: RunContext, merges: int) -> Stage:
    def work(folder: RunFolder, _: Tracker) -> dict[str, Any]:
        if not context.runtime.ranks.is_main:
            return {}
        subwords = learn_subwords(context.dataset.train, merges)
        write_text(folder.path / FILE, json.dumps(subwords, ensure_ascii=False))
        sizes = {f"{side}_subwords": len(subwords[side]) for side in ("source", "target")}
        return {"digest": digest(subwords), **sizes}

    dataset = context.config.dataset
    identity = {
        "recipe": {"dataset": {key: dataset.recipe().get(key) for key in ("name", "merges")}},
        "data": {"train": context.dataset.train.fingerprint()},
        "revisions": {"subwords": REVISION},
    }
    return new_stage(context, "subwords", identity, work, label=f"{dataset.name}-subwords")


def read_subwords(folder: RunFolder) -> dict[str, Any]:
    with suppress(OSError, ValueError):
        subwords = json.loads((folder.path / FILE).read_bytes())
        if digest(subwords) == folder.read_result()["digest"]:
            return subwords
    raise FeatmixError(
        f"{folder.path / FILE} is missing or has changed. Remove its folder, and the subwords "
        "are learned again."
    )
