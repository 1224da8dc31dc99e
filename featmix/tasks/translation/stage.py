"""The subwords are a stage, which all seeds, methods and networks on one training text share."""

import json
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

from featmix.errors import FeatmixError
from featmix.files import write_text
from featmix.runs.folder import RunFolder
from featmix.runs.identity import digest
from featmix.runs.job import Job, Result
from featmix.runs.tracker import Tracker
from featmix.tasks.translation.subwords import learn_subwords
from featmix.tasks.translation.text import TextSettings
from featmix.training.jobs import make_job
from featmix.training.run import Run, Workload
from featmix.training.trainer import Trainer, augmentations, make_trainer

STAGE, FILE = "subwords", "subwords.json"
# Raise it when the same text would give other subwords.
REVISION = 1


class SubwordRun(Run):
    @cached_property
    def stages(self) -> dict[str, Job]:
        config = self.context.config
        settings = config.dataset.recipe()
        identity = {
            "recipe": {"dataset": {key: settings.get(key) for key in ("name", "merges")}},
            "data": {"train": self.context.dataset.train.fingerprint()},
            "revisions": {STAGE: REVISION},
        }
        job = make_job(self.context, STAGE, STAGE, identity, self._learn)
        return {STAGE: replace(job, label=f"{config.dataset.name}-{STAGE}").as_stage()}

    def workload(self, stage: str) -> Workload:
        return Workload(None, 0) if stage == STAGE else super().workload(stage)

    def trainer(self) -> Trainer:
        task = self.blank_task()
        task.load_model_card({STAGE: self._learned()})
        return make_trainer(task, augmentations(self.context.config))

    def _learn(self, folder: RunFolder, tracker: Tracker) -> Result:
        context = self.context
        if not context.runtime.ranks.is_main:
            return {}
        merges = context.config.section(TextSettings).merges
        subwords = learn_subwords(context.dataset.train, merges)
        write_text(folder.path / FILE, json.dumps(subwords, ensure_ascii=False))
        sizes = {f"{side}_subwords": len(subwords[side]) for side in ("source", "target")}
        return {"digest": digest(subwords), **sizes}

    def _learned(self) -> dict[str, Any]:
        folder = self.stages[STAGE].folder
        with suppress(OSError, ValueError):
            subwords = json.loads((folder.path / FILE).read_bytes())
            if digest(subwords) == folder.read_result()["digest"]:
                return subwords
        raise FeatmixError(
            f"{folder.path / FILE} is missing or has changed. Remove its folder, and the subwords "
            "are learned again."
        )
